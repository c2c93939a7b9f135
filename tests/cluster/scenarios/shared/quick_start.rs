//! The quick start's examples and basic delivery guarantees.

use nsq_cluster_tests::{
    Body, Consumer, HUB_SELECTOR, Scenario, assert_holds_for, get_busybox_image,
    get_repository_path, wait_until,
};

use super::nsqctl::start_nsqctl;

fn read_example(name: &str) -> String {
    let text =
        std::fs::read_to_string(get_repository_path(&format!("deploy/examples/{name}.yaml")));
    text.unwrap().replace("busybox:1.37", &get_busybox_image())
}

#[test]
#[ignore = "needs a cluster"]
fn examples_deliver_every_message_to_three_channels() {
    let scenario = Scenario::new();
    for name in ["consumer", "production"] {
        scenario.run_with_input("apply --dry-run=server -f -", &read_example(name));
    }
    scenario.apply(&read_example("cluster"));
    scenario.wait_until_ready();
    let wait_for_published = |pod_count| {
        scenario.wait_for_pods("app=producer", pod_count);
        let mut bodies = Vec::new();
        wait_until("each pod has published", || {
            let log = scenario.run("logs -l app=producer --tail=-1");
            bodies = log
                .lines()
                .map(|line| Body::parse(line.strip_prefix("published ").expect(line)))
                .collect();
            bodies.iter().filter(|body| body.number == 2).count() == pod_count
        });
        assert_eq!(bodies.iter().filter(|body| body.number == 0).count(), pod_count);
        bodies
    };

    scenario.apply(&read_example("producer"));
    let bodies = wait_for_published(3);
    let consumers = ["billing", "shipping", "audit"]
        .map(|channel| scenario.start_default_consumer(channel, ""));
    consumers.iter().for_each(|consumer| drop(consumer.wait_for_messages(&bodies)));

    scenario.run("scale deployment/producer --replicas=4");
    let bodies = wait_for_published(4);
    consumers.iter().for_each(|consumer| drop(consumer.wait_for_messages(&bodies)));
}

#[test]
#[ignore = "needs a cluster"]
fn long_cron_job_example_completes_and_its_messages_outlive_its_pod() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    scenario.apply(&read_example("cronjob"));
    scenario.patch("cronjob/report", "spec: {suspend: true}");
    scenario.run("create job report --from=cronjob/report");
    scenario.finish_job("report");
    scenario.wait_for_pods("app=report", 0);
    let line = format!("tail -n {} --topic orders --channel billing --count 3", scenario.namespace);
    let output = start_nsqctl(&format!("nsqctl {line}")).wait_for_output();
    let mut numbers = Vec::from_iter(output.lines().map(|line| Body::parse(line).number));
    numbers.sort();
    assert_eq!(numbers, [0, 1, 2]);
}

#[test]
#[ignore = "needs a cluster"]
fn long_messages_are_distributed_evenly_among_consumers() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    scenario.verifier.pause_producers();
    scenario.deploy_producers(1, "--count 7 --interval 100ms --keep-running");
    let producer = scenario.wait_for_pods("app=producer", 1).remove(0);
    scenario.wait_until_listed(3);
    let consumers = [(); 3].map(|()| scenario.start_consumer("billing", ""));
    wait_until("all three consumers are ready", || producer.count_ready_consumers("billing") == 3);

    scenario.verifier.resume_producers();
    let count_after_first = |consumer: &Consumer| {
        consumer.list_finished().iter().filter(|delivery| delivery.body.number > 0).count()
    };
    let collect_counts = || consumers.each_ref().map(count_after_first);
    wait_until("six messages are delivered", || collect_counts().iter().sum::<usize>() >= 6);
    assert_eq!(collect_counts(), [2, 2, 2]);
}

#[test]
#[ignore = "needs a cluster"]
fn long_without_faults_each_message_is_delivered_once_on_the_first_attempt() {
    let scenario = Scenario::new().start("{}", &["billing", "audit", "shipping", "archive"]);
    scenario.verifier.pause_producers();
    scenario.deploy_producers(3, "--count 400 --interval 5ms --keep-running");
    scenario.verifier.wait_for_producers(3);
    scenario.wait_until_listed(5);
    // These consumers cover direct, delayed, prefetched and backlog delivery.
    let direct = scenario.start_consumer("billing", "");
    let busy = scenario.start_consumer("shipping", "--max-in-flight 20 --delay-seconds 0.1");
    let prefetching = scenario.start_default_consumer("archive", "");
    let producers = scenario.wait_for_pods("app=producer", 3);
    wait_until("the consumers are connected to every sidecar", || {
        producers.iter().all(|pod| pod.count_ready_consumers("shipping") == 1)
    });

    scenario.verifier.resume_producers();
    scenario.verifier.wait_for_producers(0);
    assert_eq!(
        (scenario.verifier.count_acknowledged(), scenario.verifier.list_failures()),
        (1200, vec![])
    );
    busy.stop_delaying();
    let consumers = [direct, busy, prefetching, scenario.start_consumer("audit", "")];
    for consumer in &consumers {
        assert!(
            consumer.wait_for_all(&scenario.verifier).iter().all(|delivery| delivery.attempts == 1)
        );
    }
    scenario.wait_for_field("nsqcluster/main", "/status/sidecars", 3);
    scenario.wait_for_field("nsqcluster/main", "/status/depth", 0);
    assert_holds_for(2, "there is no duplicate", || {
        consumers.iter().all(|consumer| consumer.list_finished().len() == 1200)
    });
    assert!(
        scenario
            .wait_for_pods(HUB_SELECTOR, 2)
            .iter()
            .all(|hub| hub.get_channel_stats("audit")["depth"] == 0)
    );
}
