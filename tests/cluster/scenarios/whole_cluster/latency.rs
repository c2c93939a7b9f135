//! Latency limits of one second. These run exclusively, since other scenarios would compete for
//! CPU.

use std::time::{Duration, Instant};

use nsq_cluster_tests::{
    Consumer, DISCOVERY_SELECTOR, Delivery, HUB_SELECTOR, Scenario, wait_until,
};

const MAX_LATENCY: Duration = Duration::from_secs(1);

fn assert_within_max_latency(deliveries: &[Delivery]) {
    let slowest = deliveries.iter().map(Delivery::latency).max().unwrap();
    println!("the slowest of {} took {slowest:?}", deliveries.len());
    assert!(slowest < MAX_LATENCY, "{deliveries:#?}");
}

#[test]
#[ignore = "needs a cluster"]
fn long_default_consumer_receives_from_ten_producers_within_one_second() {
    let scenario = Scenario::exclusive().start("{}", &["billing"]);
    scenario.verifier.pause_producers();
    scenario.deploy_producers(10, "--count 12 --interval 1s --keep-running");
    let brokers =
        [scenario.wait_for_pods("app=producer", 10), scenario.wait_for_pods(HUB_SELECTOR, 2)]
            .concat();
    scenario.wait_until_listed(12);
    let consumer = scenario.start_default_consumer("billing", "");
    wait_until("the consumer is ready", || {
        brokers.iter().any(|broker| broker.count_ready_consumers("billing") == 1)
    });

    scenario.verifier.resume_producers();
    scenario.verifier.wait_for_ack_count(120);
    let mut deliveries = consumer.wait_for_all(&scenario.verifier);
    // Each producer's first message was published before the consumer started.
    deliveries.retain(|delivery| delivery.body.number > 0);
    assert_within_max_latency(&deliveries);
}

#[test]
#[ignore = "needs a cluster"]
fn long_new_pod_is_listed_and_its_message_delivered_within_one_second() {
    let scenario = Scenario::exclusive().start("{}", &["billing"]);
    let consumer =
        Consumer::start(&format!("--channel billing --nsqd main.{}:4150", scenario.namespace));
    let (hubs, discovery) =
        (scenario.wait_for_pods(HUB_SELECTOR, 2), scenario.wait_for_pods(DISCOVERY_SELECTOR, 2));
    wait_until("the consumer is ready", || {
        hubs.iter().any(|hub| hub.count_ready_consumers("billing") == 1)
    });

    scenario.deploy_producers(1, "--count 1 --keep-running");
    scenario.verifier.wait_for_ack_count(1);
    let publish_time = Instant::now();
    wait_until("lookup lists the new sidecar", || {
        discovery.iter().all(|pod| pod.list_brokers("orders").len() == 3)
    });
    println!("the sidecar was listed {:?} after its first publish", publish_time.elapsed());
    assert!(publish_time.elapsed() < MAX_LATENCY);
    assert_within_max_latency(&consumer.wait_for_all(&scenario.verifier));

    scenario.deploy(
        1,
        scenario.build_producer_template("other", "--topic undeclared --count 1 --keep-running"),
    );
    scenario.verifier.wait_for_ack_count(2);
    let publish_time = Instant::now();
    wait_until("lookup lists the new sidecar", || {
        discovery
            .iter()
            .all(|pod| pod.list_brokers("undeclared").iter().any(|name| name.starts_with("other")))
    });
    assert!(publish_time.elapsed() < MAX_LATENCY, "{:?}", publish_time.elapsed());
}
