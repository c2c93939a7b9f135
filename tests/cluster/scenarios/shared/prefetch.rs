//! Prefetch from hubs to which a consumer is not connected.

use nsq_cluster_tests::{Consumer, HUB_SELECTOR, Scenario, wait_for};

#[test]
#[ignore = "needs a cluster"]
fn long_consumer_on_a_busy_hub_receives_the_backlog_of_another_hub() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    let flags =
        format!("--channel billing --nsqd main.{}:4150 --delay-seconds 0.02", scenario.namespace);
    let consumer = Consumer::start(&flags);
    let mut hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    let index = wait_for(|| {
        hubs.iter()
            .position(|hub| hub.count_ready_consumers("billing") == 1)
            .ok_or("no consumer".into())
    });
    let (connected_hub, other_hub) = (hubs.remove(index), hubs.remove(0));

    scenario.verifier.publish(connected_hub.address(4150), "own", 5000);
    let backlog = scenario.verifier.publish(other_hub.address(4150), "other", 50);
    let delivery_count = consumer.wait_for_messages(&backlog).len();
    assert!(
        delivery_count < 2500,
        "the other hub's backlog waited for {delivery_count} deliveries"
    );
    consumer.stop_delaying();
    assert_eq!(consumer.wait_for_all(&scenario.verifier).len(), 5050);
}
