//! Retry backoff.

use std::time::{Duration, Instant};

use super::flow_limits::start_replicated_home;
use super::*;

const INITIAL_DELAY: Duration = Duration::from_millis(100);

/// Fails one message by a REQ, a disconnect and a timeout, each of which must double the delay.
fn assert_backs_off(broker: &Broker) {
    let subscribe = |settings| broker.connect().identify(settings).subscribe("t", "c", 1);
    let mut consumer = subscribe(json!({}));
    assert_eq!(consumer.round_trip(), []);
    broker.connect().publish("t", "failing");
    let message = consumer.read_message();
    let failure_time = Instant::now();
    consumer.requeue(&message, Duration::from_millis(1));
    assert_eq!(consumer.read_message().attempts, 2);
    assert_min_elapsed(failure_time, INITIAL_DELAY);

    let failure_time = Instant::now();
    drop(consumer);
    let mut consumer = subscribe(json!({ "msg_timeout": 1000 }));
    assert_eq!(consumer.read_message().attempts, 3);
    assert_min_elapsed(failure_time, 2 * INITIAL_DELAY);
    assert_eq!(consumer.read_message().attempts, 4);
    assert_min_elapsed(failure_time, 2 * INITIAL_DELAY + SECOND + 4 * INITIAL_DELAY);
}

#[test]
fn lone_broker_backs_off() {
    let manifests = format_topic_manifests("", &[("c", "retry: {initialDelay: 100ms}")]);
    let broker = ManifestBroker::start(manifests);
    assert_backs_off(&broker);
    // The last is the final disconnect.
    broker.wait_for_metric("nsq_channel_backed_off_total", 4);
}

#[test]
fn sidecar_backs_off_with_and_without_a_handoff() {
    for acks in ["Hub", "Local"] {
        let settings = json!({ "retry": { "initialDelay": "100ms" } });
        let cluster = start_cluster(1, json!({ "acks": acks }), settings);
        assert_backs_off(&cluster.start_linked_sidecar("pod"));
    }
}

#[test]
fn delay_survives_a_failover() {
    let mut cluster = start_replicated_home(json!({ "retry": { "initialDelay": "1h" } }));
    let sidecar = cluster.start_linked_sidecar("pod");
    sidecar.connect().publish("t", "failing");
    let mut consumer = sidecar.connect().subscribe("t", "c", 1);
    let message = consumer.read_message();
    consumer.requeue(&message, Duration::ZERO);
    let expected = json!({ "deferred_count": 1, "depth": 0 });
    wait_for_fields(expected.clone(), || cluster.hubs[0].fetch_channel_stats("t", "c"));
    // Unlike a kill, this waits for the checkpoint that has the REQ.
    cluster.hubs[0].terminate();
    cluster.hubs[0].wipe();

    wait_for_fields(expected, || cluster.hubs[1].fetch_channel_stats("t", "c"));
    sidecar.connect().publish("t", "fresh");
    assert_eq!(consumer.read_message().text(), "fresh");
}
