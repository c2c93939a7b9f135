//! Channel `priority`.

use std::ops::Range;
use std::time::Duration;

use nsq_catalog::Home;

use super::*;

const BY_KEY: &str = "priority: {key: /key}";

/// Generates bodies whose priority is the last digit of their number.
fn generate_mixed_bodies(numbers: Range<u64>) -> Vec<String> {
    generate_keyed_bodies(numbers, 10)
}

/// Asserts that `broker` delivers the bodies of [`generate_mixed_bodies`] by priority, and in order
/// within each.
#[track_caller]
fn assert_delivers_by_priority(broker: &Broker, numbers: Range<u64>) {
    let mut expected = Vec::from_iter(numbers);
    expected.sort_by_key(|number| 9 - number % 10);
    let mut consumer = broker.connect().subscribe("t", "c", 100);
    let messages = consumer.consume(expected.len());
    assert_eq!(Vec::from_iter(messages.iter().map(parse_sequence_number)), expected);
    assert_eq!(consumer.round_trip(), []);
}

fn start_replicated_cluster() -> Cluster {
    let channel = json!({ "priority": { "key": "/key" } });
    start_cluster_with_home(create_nsqd(), 2, Some(Default::default()), channel)
}

#[test]
fn mixed_batches_are_delivered_by_priority_across_sigkill_and_only_on_that_channel() {
    let mut broker =
        ManifestBroker::start(format_topic_manifests("", &[("c", BY_KEY), ("plain", "")]));
    let bodies = generate_mixed_bodies(0..2000);
    broker.publish(&bodies[..1000]);
    broker.restart();
    broker.publish(&bodies[1000..]);
    assert_delivers_by_priority(&broker, 0..2000);
    assert_eq!(collect_bodies(&broker.subscribe("plain", 100).consume(2000)), bodies);
}

#[test]
fn missing_and_invalid_values_have_priority_0_and_depths_are_reported() {
    let broker = ManifestBroker::start(format_topic_manifests("", &[("c", BY_KEY)]));
    let bodies = ["plain text", "{}", r#"{"key":10}"#, r#"{"key":"high"}"#, r#"{"key":"1"}"#];
    broker.publish(&bodies);
    broker.wait_for_metric("nsq_channel_invalid_priority_total", 2);
    for (priority, expected) in [("0", 4.0), ("1", 1.0), ("9", 0.0)] {
        let labels = [("topic", "t"), ("channel", "c"), ("priority", priority)];
        assert_eq!(fetch_metric(&broker, "nsq_channel_priority_depth", &labels), Some(expected));
    }
    let stats = broker.http().get("/stats?format=json").assert_ok().json();
    let expected_depths = json!([4, 1, 0, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(stats["topics"][0]["channels"][0]["priority_depths"], expected_depths);
    let messages = broker.subscribe("c", 100).consume(5);
    assert_eq!(collect_bodies(&messages), [4, 0, 1, 2, 3].map(|index| bodies[index]));
}

#[test]
fn added_and_corrected_key_applies_to_the_existing_backlog() {
    let broker = ManifestBroker::start(format_topic_manifests("", &[("c", "")]));
    broker.publish(&generate_mixed_bodies(0..500));
    broker.apply_manifests(&format_topic_manifests("", &[("c", "priority: {key: /typo}")]));
    broker.publish(&generate_mixed_bodies(500..1000));
    broker.apply_manifests(&format_topic_manifests("", &[("c", BY_KEY)]));
    broker.publish(&generate_mixed_bodies(1000..1500));
    assert_delivers_by_priority(&broker, 0..1500);
}

#[test]
fn due_messages_are_delivered_by_their_own_priority() {
    let broker = ManifestBroker::start(format_topic_manifests("", &[("c", BY_KEY)]));
    let bodies = generate_mixed_bodies(0..10);
    broker.publish(&bodies[..1]);
    let mut consumer = broker.subscribe("c", 1);
    let retry = consumer.read_message();
    consumer.send_ready(0);
    consumer.requeue(&retry, Duration::ZERO);
    assert_eq!(consumer.round_trip(), []);
    broker.publish(&bodies[1..9]);
    broker.connect().publish_deferred("t", Duration::from_millis(10), &bodies[9]);
    broker.wait_for_metric("nsq_channel_depth", 10);
    assert_delivers_by_priority(&broker, 0..10);
}

#[test]
fn priorities_from_several_sidecars_survive_a_failover() {
    let mut cluster = start_replicated_cluster();
    let sidecars = ["first", "second"].map(|name| cluster.start_linked_sidecar(name));
    sidecars[0].connect().publish_batch("t", &generate_mixed_bodies(0..500));
    sidecars[1].connect().publish_batch("t", &generate_mixed_bodies(500..1000));
    cluster.hubs[0].wipe();
    sidecars[0].connect().publish_batch("t", &generate_mixed_bodies(1000..1500));
    drop(sidecars);
    assert_delivers_by_priority(&cluster.hubs[1], 0..1500);
}

#[test]
fn priorities_survive_a_move_of_the_home() {
    let mut cluster = start_replicated_cluster();
    cluster.hubs[0].connect().publish_batch("t", &generate_mixed_bodies(0..1000));
    cluster.set_home("t", Home { hub: 1, moving_from: Some(0) });
    wait_until("the backlog to reach the new home", || {
        let labels = [("topic", "t"), ("channel", "c")];
        let depths = cluster.hubs.iter().map(|hub| fetch_metric(hub, "nsq_channel_depth", &labels));
        depths.map(Option::unwrap_or_default).eq([0.0, 1000.0])
    });
    cluster.set_home("t", Home { hub: 1, moving_from: None });
    assert_delivers_by_priority(&cluster.hubs[1], 0..1000);
}

#[test]
fn prefetch_delays_an_urgent_message_by_few_messages() {
    let cluster = start_replicated_cluster();
    let sidecar = cluster.start_linked_sidecar("pod");
    sidecar.connect().publish_batch("t", &generate_keyed_bodies(0..1000, 1));
    let mut consumer = sidecar.connect().subscribe("t", "c", 1);
    consumer.consume(100);
    let in_flight = consumer.read_message();
    let urgent = json!({ "key": 9 }).to_string();
    cluster.hubs[0].connect().publish("t", &urgent);
    consumer.finish(&in_flight);
    // One message may be buffered, and one more in transit after that one's return.
    assert!(collect_bodies(&consumer.consume(3)).contains(&urgent));
}
