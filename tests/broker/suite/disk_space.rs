//! Freeing segments, and rejecting publishes at the disk quota.

use nsq_broker_tests::{Broker, Client, wait_until, wire};
use serde_json::json;

use crate::support::*;

const QUOTA_BYTES: u64 = 2 << 20;

/// The size of a few small segments, which a broker may keep after it has freed the rest.
const MAX_RESIDUAL_BYTES: u64 = 300_000;

fn start_broker_with_quota() -> Broker {
    create_nsqd()
        .with_flag(SMALL_SEGMENTS)
        .with_flag(format!("--max-disk-bytes={QUOTA_BYTES}"))
        .start()
}

/// Publishes two megabytes to `t`.
fn publish_two_megabytes(broker: &Broker) -> Vec<String> {
    let bodies = generate_large_bodies(2000);
    let mut producer = broker.connect();
    bodies.chunks(20).for_each(|batch| producer.publish_batch("t", batch));
    bodies
}

#[track_caller]
fn wait_until_segments_freed(broker: &Broker) {
    wait_until("segments to be freed", || measure_stored_bytes(broker) < MAX_RESIDUAL_BYTES);
}

#[test]
fn segments_are_freed_once_every_channel_has_finished_them() {
    let mut broker = create_nsqd().with_flag(SMALL_SEGMENTS).start();
    broker.create_channel("t", "fast");
    broker.create_channel("t", "slow");
    let bodies = publish_two_megabytes(&broker);
    assert_delivers(&broker, "t", "fast", &bodies);
    broker.terminate();
    broker.restart();
    assert_delivers(&broker, "t", "slow", &bodies);
    wait_until_segments_freed(&broker);
}

#[test]
fn old_deferred_message_does_not_pin_later_segments() {
    let mut broker = create_nsqd().with_flag(SMALL_SEGMENTS).start();
    let mut consumer = broker.connect().subscribe("t", "c", 100);
    broker.connect().publish_deferred("t", HOUR, "long-lived");
    consumer.consume(publish_two_megabytes(&broker).len());
    wait_until_segments_freed(&broker);

    broker.restart();
    wait_for_fields(json!({ "deferred_count": 1 }), || broker.fetch_channel_stats("t", "c"));
    assert!(find_stored_text(&broker, "long-lived").is_some());
}

#[test]
fn old_in_flight_message_survives_compaction() {
    let mut broker = create_nsqd().with_flag(SMALL_SEGMENTS).start();
    let mut consumer = broker.connect().subscribe("t", "c", 100);
    publish_each(&broker, "t", &["long-lived"]);
    let in_flight = consumer.read_message();
    consumer.consume(publish_two_megabytes(&broker).len());
    wait_until_segments_freed(&broker);

    broker.terminate();
    broker.restart();
    let redelivered = &assert_delivers(&broker, "t", "c", &["long-lived"])[0];
    assert_eq!(
        (&redelivered.id, redelivered.timestamp_ns),
        (&in_flight.id, in_flight.timestamp_ns)
    );
}

/// Publishes and consumes 2 MB per round on `t`, while an ephemeral channel consumes nothing.
/// Returns that channel's consumer.
fn publish_past_stalled_ephemeral_channel(broker: &Broker, round_count: usize) -> Client {
    let mut consumer = broker.connect().subscribe("t", "c", 100);
    let stalled = broker.connect().subscribe("t", "stalled#ephemeral", 0);
    let body = "x".repeat(50_000);
    for _ in 0..40 * round_count {
        wait_until("a publish to be accepted", || {
            broker.http().post("/pub?topic=t", &body).status == 200
        });
        consumer.consume(1);
    }
    stalled
}

#[test]
fn ephemeral_channel_retains_only_its_newest_8_mib() {
    let broker = create_nsqd().with_flag(SMALL_SEGMENTS).start();
    let _stalled = publish_past_stalled_ephemeral_channel(&broker, 8);
    wait_until("segments to be freed", || {
        measure_stored_bytes(&broker) < (8 << 20) + MAX_RESIDUAL_BYTES
    });
}

#[test]
fn ephemeral_channel_does_not_keep_a_topic_at_the_quota() {
    publish_past_stalled_ephemeral_channel(&start_broker_with_quota(), 3);
}

#[test]
fn emptying_or_deleting_an_abandoned_channel_frees_its_segments() {
    for action in ["empty", "delete"] {
        let broker = create_nsqd().with_flag(SMALL_SEGMENTS).start();
        broker.create_channel("t", "c");
        broker.create_channel("t", "abandoned");
        assert_delivers(&broker, "t", "c", &publish_two_megabytes(&broker));
        broker.post_admin_request(&format!("/channel/{action}?topic=t&channel=abandoned"));
        wait_until_segments_freed(&broker);
    }
}

/// Returns a broker whose topic `t` has reached the disk quota, and the accepted bodies.
fn start_full_broker() -> (Broker, Vec<String>) {
    let broker = start_broker_with_quota();
    broker.create_channel("t", "c");
    let accepted =
        publish_until_rejected(&mut broker.connect(), "t", &generate_large_bodies(3000)).to_vec();
    assert!(
        (QUOTA_BYTES / 2..QUOTA_BYTES).contains(&(accepted.len() as u64 * 1000)),
        "accepted {} messages",
        accepted.len()
    );
    assert!(measure_stored_bytes(&broker) <= QUOTA_BYTES);
    (broker, accepted)
}

#[test]
fn publishes_at_the_quota_are_rejected_and_not_counted() {
    let (mut broker, accepted) = start_full_broker();
    let body = "x".repeat(200_000);
    let assert_rejects = |broker: &Broker| {
        let send_command =
            |line, body: &[u8]| broker.connect().call(wire::encode_command(line, body));
        assert_eq!(send_command("PUB t", body.as_bytes()).summary(), "E_PUB_FAILED");
        assert_eq!(send_command("DPUB t 1", body.as_bytes()).summary(), "E_DPUB_FAILED");
        assert_eq!(
            send_command("MPUB t", &wire::encode_batch(&["small", &body])).summary(),
            "E_MPUB_FAILED"
        );
        assert_eq!(broker.http().post("/pub?topic=t", &body).status, 503);
        assert_eq!(broker.http().post("/mpub?topic=t", format!("small\n{body}")).status, 503);
        // A liveness probe must not fail on a full disk.
        broker.http().get("/ping").assert_ok();
    };
    assert_rejects(&broker);
    assert_eq!(broker.fetch_topic_stats("t")["message_count"], accepted.len());
    broker.restart();
    assert_rejects(&broker);
    assert_delivers(&broker, "t", "c", &accepted);
}

#[test]
fn full_broker_accepts_publishes_after_its_backlog_is_consumed() {
    let (broker, accepted) = start_full_broker();
    assert_delivers(&broker, "t", "c", &accepted);
    let body = "x".repeat(500_000);
    wait_until("a publish to be accepted", || {
        broker.http().post("/pub?topic=t", &body).status == 200
    });
    assert_delivers(&broker, "t", "c", &[body]);
}

#[test]
fn finished_messages_never_fill_the_quota() {
    let broker = start_broker_with_quota();
    let (mut producer, mut consumer) = (broker.connect(), broker.connect().subscribe("t", "c", 1));
    // Two of these fill the quota, and leave no time for a flush.
    let body = "x".repeat(QUOTA_BYTES as usize * 2 / 5);
    for _ in 0..20 {
        producer.publish("t", &body);
        assert_eq!(consumer.consume(1)[0].text(), body);
        consumer.round_trip();
    }
}

#[test]
fn one_full_topic_does_not_starve_another() {
    let (broker, _) = start_full_broker();
    let bodies = generate_large_bodies(100);
    publish_each(&broker, "other", &bodies);
    assert_delivers(&broker, "other", "c", &bodies);
}
