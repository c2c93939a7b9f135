//! Assignment and migration of a topic's home hub.

use std::collections::BTreeMap;

use nsq_broker_tests::Client;
use nsq_cluster_tests::{Body, Consumer, HUB_SELECTOR, Scenario, assert_holds_for, wait_until};

const TOPIC_SPEC: &str =
    "{cluster: main, homeHub: 1, retention: {maxAge: 1h}, deduplicate: {key: /id, window: 1h}}";

/// Groups message numbers by producer, preserving their order.
fn group_by_producer<'a>(bodies: impl IntoIterator<Item = &'a Body>) -> BTreeMap<String, Vec<u64>> {
    let mut numbers = BTreeMap::<_, Vec<_>>::new();
    for body in bodies {
        numbers.entry(body.producer.clone()).or_default().push(body.number);
    }
    numbers
}

/// Asserts per-producer order. A message that is in flight during a migration may be delivered
/// twice, but only consecutively.
#[track_caller]
fn assert_delivered_in_order(consumer: &Consumer, published: &[Body]) {
    let deliveries = consumer.wait_for_messages(published);
    let mut delivered = group_by_producer(deliveries.iter().map(|delivery| &delivery.body));
    delivered.values_mut().for_each(Vec::dedup);
    assert_eq!(delivered, group_by_producer(published));
    println!("{} published, {} delivered", published.len(), deliveries.len());
}

#[test]
#[ignore = "needs a cluster"]
fn home_hub_blocks_scale_down_until_ordering_deduplication_and_retention_migrate() {
    let scenario = Scenario::new();
    let ordered = "{topic: orders, ordering: {key: /producer}}";
    scenario.apply_resource("NsqCluster", "main", "{}");
    scenario.apply_resource("Topic", "orders", TOPIC_SPEC);
    scenario.apply_resource("Channel", "live", ordered);
    scenario.apply_resource("Channel", "backlog", ordered);
    scenario.wait_until_ready();
    scenario.wait_for_field("topic/orders", "/status/homeHub", 1);
    scenario.deploy_producers(3, "--json --interval 100ms");
    let live = scenario.start_consumer("live", "");
    scenario.verifier.wait_for_more_acks(100, 3);
    live.wait_for_all(&scenario.verifier);

    scenario.run("scale nsqcluster/main --replicas=1");
    let message = scenario.wait_for_reason("nsqcluster/main", "ScalingDown", "HoldsHomes");
    assert!(message.contains("main-hub-1 is the home of topic orders"), "{message}");
    assert_holds_for(3, "the home hub is not removed", || {
        scenario.get("statefulset/main-hub")["spec"]["replicas"] == 2
    });

    scenario.patch("topic/orders", "spec: {homeHub: 0}");
    let hub = scenario.wait_for_pods(HUB_SELECTOR, 1).remove(0);
    scenario.wait_for_field("topic/orders", "/status/homeHub", 0);
    scenario.wait_until_ready();
    scenario.verifier.wait_for_more_acks(30, 3);
    scenario.stop_producers();
    let published = scenario.verifier.list_acknowledged();
    assert_delivered_in_order(&live, &published);

    let duplicates: Vec<_> = published.iter().map(Body::to_json).collect();
    Client::connect(hub.address(4150)).publish_batch("orders", &duplicates);
    let expected_metric =
        format!("nsq_topic_duplicates_total{{topic=\"orders\"}} {}\n", duplicates.len());
    wait_until("every republished message is counted as a duplicate", || {
        hub.create_http_client().get("/metrics").body.contains(&expected_metric)
    });
    assert_delivered_in_order(&scenario.start_consumer("backlog", ""), &published);

    scenario.apply_resource(
        "Channel",
        "late",
        "{topic: orders, ordering: {}, startFrom: Beginning}",
    );
    scenario.wait("channel/late", "condition=Ready");
    assert_delivered_in_order(&scenario.start_consumer("late", ""), &published);
}
