//! `rateLimit` and `maxInFlight`.

use nsq_broker_tests::ConsumerGroup;

use super::*;

/// Starts two hubs that replicate each other. The topic `t` has its home in shard 0, and the
/// channel `c` with `settings`.
pub(super) fn start_replicated_home(settings: Value) -> Cluster {
    let topic = serde_json::from_value(json!({ "acks": "Hub" })).unwrap();
    start_cluster_with_home(create_nsqd(), 2, topic, settings)
}

/// Runs `check` with a consumer at each of two sidecars and each live hub, before and after the
/// home's leader is destroyed.
fn check_through_failover(settings: Value, check: fn(ConsumerGroup)) {
    let mut cluster = start_replicated_home(settings);
    let sidecars = ["pod-0", "pod-1"].map(|name| cluster.start_linked_sidecar(name));
    sidecars
        .iter()
        .for_each(|sidecar| sidecar.connect().publish_batch("t", &generate_bodies(5000)));
    let subscribe_all = |hubs: &[Broker]| {
        let brokers = sidecars.iter().chain(hubs);
        ConsumerGroup::new(brokers.map(|broker| broker.connect().subscribe("t", "c", 0)).collect())
    };
    check(subscribe_all(&cluster.hubs));
    cluster.hubs[0].wipe();
    check(subscribe_all(&cluster.hubs[1..]));
}

#[test]
fn rate_limit_holds_across_brokers_and_a_failover() {
    let settings = json!({ "rateLimit": { "messagesPerSecond": 100 } });
    check_through_failover(settings, |consumers| consumers.assert_rate_limit(100, 100));
}

#[test]
fn max_in_flight_holds_across_brokers_and_a_failover() {
    check_through_failover(json!({ "maxInFlight": 3 }), |consumers| {
        consumers.assert_max_in_flight(3)
    });
}

#[test]
fn lone_broker_names_the_limit_and_applies_a_new_one() {
    let format_manifests = |settings| format_topic_manifests("", &[("c", settings)]);
    let broker = ManifestBroker::start(format_manifests("rateLimit: {messagesPerSecond: 0.001}"));
    let wait_for_limit = |limit: Value, in_flight_count: u64| {
        let expected = json!({ "limited_by": limit, "in_flight_count": in_flight_count });
        wait_for_fields(expected, || broker.fetch_channel_stats("t", "c"));
    };
    broker.publish(&generate_bodies(10));
    let _consumer = broker.subscribe("c", 100);
    wait_for_limit(json!("rateLimit"), 1);
    broker.wait_for_metric("nsq_channel_rate_limited", 1);

    broker.apply_manifests(&format_manifests("maxInFlight: 4"));
    wait_for_limit(json!("maxInFlight"), 4);
    broker.wait_for_metric("nsq_channel_in_flight_limited", 1);

    broker.apply_manifests(&format_manifests(""));
    wait_for_limit(Value::Null, 10);
}
