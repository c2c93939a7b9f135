//! Shared scenarios that wait for a minute or more. `run --skip long` matches this module's name.

use std::time::Duration;

use nsq_cluster_tests::{HUB_SELECTOR, Scenario, wait_until};

use crate::load::{CHANNELS, Load};

#[test]
#[ignore = "needs a cluster"]
fn deferred_messages_arrive_on_time_after_their_pod_is_deleted() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    scenario.deploy_producers(1, "--count 100 --interval 10ms --defer 60s --keep-running");
    let consumer = scenario.start_consumer("billing", "");
    scenario.verifier.wait_for_ack_count(100);
    scenario.stop_producers();

    let expected_delay = Duration::from_secs(60)..Duration::from_secs(62);
    let mut delays: Vec<_> = consumer
        .wait_for_all(&scenario.verifier)
        .iter()
        .map(|delivery| delivery.latency())
        .collect();
    delays.sort();
    println!("delays ranged from {:?} to {:?}", delays[0], delays[99]);
    assert!(delays.len() == 100 && delays.iter().all(|delay| expected_delay.contains(delay)));
}

#[test]
#[ignore = "needs a cluster"]
fn sidecar_at_its_disk_limit_rejects_publishes_and_is_not_evicted() {
    let scenario = Scenario::new();
    scenario.apply_resource(
        "NsqCluster",
        "main",
        "{defaultAcks: Local, hubs: {nodeSelector: {no-such: node}}}",
    );
    // The Job publishes more than the volume's limit within seconds, and runs for longer than the
    // kubelet's volume measurement interval of one minute.
    let mut producer =
        scenario.build_producer_template("job", "--count 400 --interval 200ms --padding 900000");
    producer["metadata"]["annotations"]["kube-nsq.dev/sidecar-disk-limit"] = "16Mi".into();
    producer["spec"]["terminationGracePeriodSeconds"] = 4.into();
    scenario.start_job(producer);
    scenario.wait("job/job", "condition=Complete");

    let (accepted_count, rejections) =
        (scenario.verifier.count_acknowledged(), scenario.verifier.list_failures());
    assert!((5..=18).contains(&accepted_count), "the sidecar accepted {accepted_count} publishes");
    assert_eq!(rejections, vec!["E_PUB_FAILED"; 400 - accepted_count]);
    let log = scenario.run("logs job/job -c nsqd");
    let contains_count =
        |line: &&str| line.split([' ', '=']).any(|word| word == accepted_count.to_string());
    assert!(log.lines().filter(contains_count).any(|line| line.contains("no hub")), "{log}");
}

#[test]
#[ignore = "needs a cluster"]
fn hubs_load_certificates_from_a_new_ca_without_a_restart() {
    let scenario = Scenario::new().start("{}", CHANNELS);
    let load = Load::start(&scenario);
    let list_statuses = || {
        scenario
            .wait_for_pods(HUB_SELECTOR, 2)
            .into_iter()
            .map(|mut hub| hub.object["status"]["containerStatuses"].take())
    };
    let read_trusted_ca = || scenario.get("secret/main-sidecars")["data"]["ca.crt"].take();
    let (containers, old_ca): (Vec<_>, _) = (list_statuses().collect(), read_trusted_ca());

    scenario.run("delete secret/main-ca --wait=false");
    wait_until("there is a new CA", || read_trusted_ca() != old_ca);
    // A new pod trusts only the new CA, and receives its channels only over a link.
    scenario.deploy(1, scenario.build_producer_template("new", "--count 1 --keep-running"));
    let new_pod = scenario.wait_for_pods("app=new", 1).remove(0);
    wait_until("the new pod has linked to a hub", || {
        new_pod.get_channel_stats("audit").is_object()
    });

    load.assert_no_message_loss();
    assert_eq!(list_statuses().collect::<Vec<_>>(), containers);
}
