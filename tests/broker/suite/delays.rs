//! Long delays, absolute due times, and more delayed messages than `--max-deferred`.

use std::time::{Duration, SystemTime};

use nsq_broker_tests::{Broker, Message, Nsqd, wait_until, wire};
use serde_json::json;

use crate::support::*;

const DAY: Duration = Duration::from_hours(24);
const MAX_DEFERRED: usize = 1000;
const MESSAGE_COUNT: usize = 3 * MAX_DEFERRED;

fn read_unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

fn create_spilling_nsqd() -> Nsqd {
    create_nsqd().with_flag(SMALL_SEGMENTS).with_flag(format!("--max-deferred={MAX_DEFERRED}"))
}

/// Returns a delay of days for an even `index`, and of a few seconds for an odd one.
fn choose_delay(index: usize) -> Duration {
    let jitter = Duration::from_millis(index as u64 * 7919 % 2000);
    jitter + if index.is_multiple_of(2) { 20 * DAY } else { Duration::from_secs(2) }
}

/// Publishes [`MESSAGE_COUNT`] messages whose bodies are their indexes, with their delays.
fn publish_scattered(broker: &Broker) {
    let mut producer = broker.connect();
    for indexes in Vec::from_iter(0..MESSAGE_COUNT).chunks(50) {
        for index in indexes {
            let line = format!("DPUB t {}", choose_delay(*index).as_millis());
            producer.send(wire::encode_command(&line, index.to_string()));
        }
        indexes.iter().for_each(|_| assert_eq!(producer.read_frame().unwrap().summary(), "OK"));
    }
}

/// Asserts that the messages with short delays arrive, none of them early, and the others remain.
fn assert_delivers_short_delays(broker: &Broker) {
    let mut consumer = broker.connect().subscribe("t", "c", 100);
    let mut indexes = Vec::new();
    while indexes.len() < MESSAGE_COUNT / 2 {
        let message = consumer.read_message();
        let index = message.text().parse().unwrap();
        let due_time = Duration::from_nanos(message.timestamp_ns) + choose_delay(index);
        assert!(read_unix_time() + Duration::from_millis(10) >= due_time, "{index} is early");
        consumer.finish(&message);
        indexes.push(index);
    }
    indexes.sort_unstable();
    assert_eq!(indexes, Vec::from_iter((1..MESSAGE_COUNT).step_by(2)));
    let expected = json!({ "depth": 0, "in_flight_count": 0, "deferred_count": MESSAGE_COUNT / 2 });
    wait_for_fields(expected, || broker.fetch_channel_stats("t", "c"));
    assert_no_quarantined_files(broker);
}

#[test]
fn pub_and_mpub_take_a_delay_or_a_due_time() {
    let broker = create_nsqd().start();
    let mut consumer = broker.connect().subscribe("t", "c", 10);
    let due_time = read_unix_time() + Duration::from_millis(500);
    let deliver_at = format!("deliver_at={:.6}", due_time.as_secs_f64());
    let in_a_month = format!("deliver_at={}", (read_unix_time() + 29 * DAY).as_secs());
    for query in ["defer=500", &deliver_at, "defer=2592000000", &in_a_month] {
        broker.http().post(&format!("/pub?topic=t&{query}"), "x").assert_ok();
        broker.http().post(&format!("/mpub?topic=t&{query}"), "x\ny").assert_ok();
    }
    consumer.consume(1);
    assert!(read_unix_time() + Duration::from_millis(10) >= due_time);
    consumer.consume(5);

    broker.http().post("/pub?topic=t&deliver_at=2020-01-31T09:00:00%2B02:00", "past").assert_ok();
    assert_eq!(consumer.read_message().text(), "past");
    assert_eq!(broker.fetch_channel_stats("t", "c")["deferred_count"], 6);
}

#[test]
fn invalid_delay_is_rejected_with_its_cause() {
    let broker = create_nsqd().start();
    let too_late = format!("deliver_at={}", (read_unix_time() + 31 * DAY).as_secs());
    for (query, expected) in [
        ("defer=2592000001", "INVALID_DEFER"),
        ("defer=soon", "INVALID_DEFER"),
        (&too_late, "the maximum delay is 2592000 s"),
        ("deliver_at=tomorrow", "is not a time"),
        ("deliver_at=2030-01-31T09:00:00", "is not a time"),
        ("deliver_at=1900000000000", "is not a time"),
        ("defer=1&deliver_at=1", "not both"),
    ] {
        for path in ["pub", "mpub"] {
            let response = broker.http().post(&format!("/{path}?topic=t&{query}"), "x");
            assert!(
                response.status == 400 && response.body.contains(expected),
                "{}",
                response.body
            );
        }
    }
}

#[test]
fn delays_beyond_max_deferred_survive_a_kill() {
    let mut broker = create_spilling_nsqd().start();
    broker.create_channel("t", "c");
    publish_scattered(&broker);
    let read_range_count = || fetch_metric(&broker, "nsq_deferred_ranges", &[]).unwrap();
    wait_until("the index to spill", || {
        (1.0..MAX_DEFERRED as f64 / 4.0).contains(&read_range_count())
    });
    broker.kill();
    broker.restart();
    assert_delivers_short_delays(&broker);
}

#[test]
fn delays_beyond_max_deferred_survive_a_failover() {
    let channel = json!({ "ordering": { "key": "/key" } });
    let mut cluster =
        start_cluster_with_home(create_spilling_nsqd(), 2, Some(Default::default()), channel);
    publish_scattered(&cluster.start_linked_sidecar("pod"));
    cluster.hubs[0].wipe();
    assert_delivers_short_delays(&cluster.hubs[1]);
}

#[test]
fn requeues_beyond_max_deferred_do_not_hold_back_fresh_messages() {
    let broker = create_spilling_nsqd().start();
    let mut consumer = broker.connect().subscribe("t", "c", 50);
    let bodies = generate_bodies(MESSAGE_COUNT);
    broker.connect().publish_batch("t", &bodies);
    let requeue_next = |_| {
        let message = consumer.read_message();
        consumer.requeue(&message, Duration::from_hours(1));
        message
    };
    let messages = Vec::from_iter((0..MESSAGE_COUNT).map(requeue_next));
    assert_eq!(Vec::from_iter(messages.iter().map(Message::text)), bodies);
    wait_for_fields(json!({ "deferred_count": MESSAGE_COUNT }), || {
        broker.fetch_channel_stats("t", "c")
    });
    publish_each(&broker, "t", &["fresh"]);
    assert_eq!(consumer.read_message().text(), "fresh");
}
