//! State that must persist across broker restarts.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nsq_broker_tests::{Broker, Message};
use serde_json::json;

use crate::support::*;

/// Waits for the one second within which a crash may lose a FIN or REQ. A descheduled broker cannot
/// write a checkpoint, so only time in which it responds counts.
fn wait_for_checkpoint_window(broker: &Broker) {
    for _ in 0..20 {
        sleep(SECOND / 20);
        broker.http().get("/stats").assert_ok();
    }
}

#[test]
fn restart_preserves_ids_and_timestamps_of_queued_and_in_flight_messages() {
    let mut broker = create_nsqd().start();
    broker.create_channel("t", "queued");
    let mut consumer = broker.connect().subscribe("t", "in-flight", 10);
    let bodies = generate_bodies(10);
    broker.connect().publish_batch("t", &bodies[..5]);
    publish_each(&broker, "t", &bodies[5..]);
    let collect_identities = |messages: &[Message]| -> HashSet<_> {
        messages
            .iter()
            .map(|message| (message.text(), message.id.clone(), message.timestamp_ns))
            .collect()
    };
    let before = collect_identities(&[(); 10].map(|()| consumer.read_message()));

    broker.restart();
    assert_eq!(collect_identities(&assert_delivers(&broker, "t", "in-flight", &bodies)), before);
    let queued = assert_delivers(&broker, "t", "queued", &bodies);
    assert_eq!(collect_identities(&queued), before);
    assert!(queued.iter().all(|message| message.attempts == 1), "{queued:?}");
}

#[test]
fn fin_and_req_older_than_one_second_survive_sigkill() {
    let mut broker = create_nsqd().start();
    broker.connect().publish_batch("t", &generate_bodies(100));
    let mut consumer = broker.connect().subscribe("t", "c", 100);
    let messages = [(); 100].map(|()| consumer.read_message());
    consumer.send_ready(0);
    let mut unfinished = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        match index % 10 {
            0 => unfinished.push(message.text()),
            1 => {
                consumer.requeue(message, Duration::ZERO);
                unfinished.push(message.text());
            }
            2 => consumer.requeue(message, HOUR),
            _ => consumer.finish(message),
        }
    }
    assert_eq!(consumer.round_trip(), []);
    wait_for_checkpoint_window(&broker);

    broker.restart();
    let stats = broker.fetch_channel_stats("t", "c");
    assert_eq!((&stats["depth"], &stats["deferred_count"]), (&json!(20), &json!(10)));
    let redelivered = broker.connect().subscribe("t", "c", 100).consume(20);
    unfinished.sort();
    assert_eq!(collect_sorted_bodies(&redelivered), unfinished);
    for message in redelivered {
        // A delivery that SIGKILL interrupted does not count as an attempt.
        let was_requeued =
            messages.iter().skip(1).step_by(10).any(|requeued| requeued.id == message.id);
        assert_eq!(message.attempts, 1 + u16::from(was_requeued), "{message:?}");
    }
}

#[test]
fn finished_messages_are_not_redelivered_after_sigterm() {
    let mut broker = create_nsqd().start();
    publish_each(&broker, "t", &["finished", "in-flight"]);
    let mut consumer = broker.connect().subscribe("t", "c", 1);
    consumer.consume(1);
    let in_flight = consumer.read_message();
    broker.terminate();
    broker.restart();
    assert_delivers(&broker, "t", "c", &[in_flight.text()]);
}

#[test]
fn restart_does_not_shorten_a_delay() {
    let mut broker = create_nsqd().start();
    broker.create_channel("t", "c");
    let start = Instant::now();
    broker.connect().publish_deferred("t", 2 * SECOND, "soon");
    broker.connect().publish_deferred("t", HOUR, "much later");
    broker.restart();
    assert_eq!(broker.connect().subscribe("t", "c", 10).read_message().text(), "soon");
    assert_min_elapsed(start, 2 * SECOND);
    assert_eq!(broker.fetch_channel_stats("t", "c")["deferred_count"], 1);
}

#[test]
fn restart_does_not_extend_a_delay() {
    let mut broker = create_nsqd().start();
    broker.create_channel("t", "c");
    broker.connect().publish_deferred("t", 3 * SECOND, "overdue");
    broker.kill();
    sleep(3 * SECOND);
    broker.restart();
    // This message would be delivered first if the restart had reset the delay of the other.
    broker.connect().publish_deferred("t", SECOND, "recent");
    assert_eq!(broker.connect().subscribe("t", "c", 1).read_message().text(), "overdue");
}

#[test]
fn ids_are_unique_across_restarts_and_brokers() {
    let mut ids = HashSet::new();
    for mut broker in [create_nsqd().start(), create_nsqd().start()] {
        for _ in 0..5 {
            broker.connect().publish_batch("t", &generate_bodies(1000));
            for message in assert_delivers(&broker, "t", "c", &generate_bodies(1000)) {
                assert!(ids.insert(message.id.clone()), "{message:?}");
            }
            // Deletes all data from which the last id could be recovered.
            broker.post_admin_request("/topic/delete?topic=t");
            broker.restart();
        }
    }
}

#[test]
fn restarts_across_many_segments_lose_and_quarantine_nothing() {
    let mut broker = create_nsqd().with_flag(SMALL_SEGMENTS).start();
    let bodies = generate_large_bodies(1500);
    let mut received = Vec::new();
    for chunk in bodies.chunks(100) {
        publish_each(&broker, "t", chunk);
        let mut consumer = broker.connect().subscribe("t", "c", 10);
        received.extend(consumer.consume(60));
        consumer.round_trip();
        drop(consumer);
        broker.terminate();
        broker.restart();
    }
    let received = collect_sorted_bodies(&received);
    let remaining: Vec<_> =
        bodies.iter().filter(|body| received.binary_search(body).is_err()).collect();
    assert_eq!(
        remaining.len() + received.len(),
        bodies.len(),
        "a finished message was redelivered"
    );
    assert_delivers(&broker, "t", "c", &remaining);
    assert_no_quarantined_files(&broker);
}
