//! Message timeouts, requeues and deferred messages.

use std::thread::sleep;
use std::time::{Duration, Instant};

use nsq_broker_tests::{Broker, Client, Message};
use serde_json::json;

use crate::support::*;

/// Publishes a message, subscribes `client`, and returns it with that message in flight.
fn receive_one_message(broker: &Broker, client: Client) -> (Client, Message) {
    publish_each(broker, "t", &["x"]);
    let mut consumer = client.subscribe("t", "c", 1);
    let message = consumer.read_message();
    (consumer, message)
}

fn assert_times_out_after_a_second(broker: &Broker, client: Client) {
    let start = Instant::now();
    let (mut consumer, first) = receive_one_message(broker, client);
    assert_eq!(consumer.read_message(), Message { attempts: 2, ..first });
    assert_min_elapsed(start, SECOND);
    assert!(broker.fetch_channel_stats("t", "c")["timeout_count"].as_u64() >= Some(1));
}

#[test]
fn message_times_out_after_the_msg_timeout_flag() {
    let broker = create_nsqd().with_flag("--msg-timeout=1s").start();
    assert_times_out_after_a_second(&broker, broker.connect());
}

#[test]
fn message_times_out_after_the_identify_msg_timeout() {
    let broker = create_nsqd().start();
    assert_times_out_after_a_second(
        &broker,
        broker.connect().identify(json!({ "msg_timeout": 1000 })),
    );
}

#[test]
fn fin_fails_after_the_message_timeout() {
    let broker = create_nsqd().with_flag("--msg-timeout=1s").start();
    let (mut consumer, message) = receive_one_message(&broker, broker.connect());
    consumer.send_ready(0);
    consumer.round_trip();
    wait_for_fields(json!({ "depth": 1, "in_flight_count": 0 }), || {
        broker.fetch_channel_stats("t", "c")
    });
    consumer.finish(&message);
    while consumer.read_frame().unwrap().summary() != "E_FIN_FAILED" {}
    assert_eq!(broker.count_unfinished("t", "c"), 1);
}

#[test]
fn touch_resets_the_message_timeout() {
    let broker = create_nsqd().with_flag("--msg-timeout=1s").start();
    let (mut consumer, message) = receive_one_message(&broker, broker.connect());
    // On a slow machine TOUCH can arrive after the timeout, so retry with the next delivery.
    for _ in 0..10 {
        consumer.send_ready(0);
        sleep(SECOND / 2);
        let touch_time = Instant::now();
        consumer.send(format!("TOUCH {}\n", message.id));
        let was_accepted = consumer.round_trip().is_empty();
        consumer.send_ready(1);
        assert_eq!(consumer.read_message().id, message.id);
        if was_accepted {
            return assert_min_elapsed(touch_time, SECOND);
        }
    }
    panic!("no TOUCH succeeded");
}

#[test]
fn each_requeue_increments_attempts() {
    let broker = create_nsqd().start();
    let (mut consumer, first) = receive_one_message(&broker, broker.connect());
    for attempts in 2..=6 {
        consumer.requeue(&first, Duration::ZERO);
        assert_eq!(consumer.read_message(), Message { attempts, ..first.clone() });
    }
    assert_eq!(broker.fetch_channel_stats("t", "c")["requeue_count"], 5);
}

#[test]
fn requeue_delay_applies_without_blocking_other_messages() {
    let broker = create_nsqd().start();
    let (mut consumer, first) = receive_one_message(&broker, broker.connect());
    let start = Instant::now();
    consumer.requeue(&first, SECOND / 2);
    assert_eq!(consumer.read_message().id, first.id);
    assert_min_elapsed(start, SECOND / 2);

    consumer.requeue(&first, HOUR);
    publish_each(&broker, "t", &["next"]);
    assert_eq!(consumer.read_message().text(), "next");
    assert_eq!(broker.fetch_channel_stats("t", "c")["deferred_count"], 1);
}

#[test]
fn requeue_delay_is_clamped_to_max_req_timeout() {
    let broker = create_nsqd().with_flag("--max-req-timeout=1s").start();
    let (mut consumer, first) = receive_one_message(&broker, broker.connect());
    let start = Instant::now();
    consumer.requeue(&first, 24 * HOUR);
    assert_eq!(consumer.read_message().id, first.id);
    assert_min_elapsed(start, SECOND);
}

#[test]
fn deferred_message_is_delayed_on_every_channel() {
    let broker = create_nsqd().start();
    let mut consumers = ["a", "b"].map(|channel| broker.connect().subscribe("t", channel, 10));
    broker.connect().publish_deferred("t", HOUR, "much later");

    let start = Instant::now();
    broker.connect().publish_deferred("t", SECOND / 2, "by TCP");
    assert_eq!(collect_sorted_bodies(&consumers[0].consume(1)), ["by TCP"]);
    assert_min_elapsed(start, SECOND / 2);
    assert_eq!(consumers[1].consume(1)[0].attempts, 1);

    let start = Instant::now();
    broker.http().post("/pub?topic=t&defer=500", "by HTTP").assert_ok();
    assert_eq!(collect_sorted_bodies(&consumers[1].consume(1)), ["by HTTP"]);
    assert_min_elapsed(start, SECOND / 2);
    wait_for_fields(json!({ "deferred_count": 1 }), || broker.fetch_channel_stats("t", "b"));
}

#[test]
fn deferred_message_stays_delayed_within_a_large_backlog() {
    let broker = create_nsqd().start();
    let bodies = generate_bodies(30_000);
    let mut producer = broker.connect();
    producer.publish_batch("t", &bodies[..20_000]);
    producer.publish_deferred("t", HOUR, "later");
    producer.publish_batch("t", &bodies[20_000..]);

    let mut consumer = broker.connect().subscribe("t", "c", 2500);
    assert!(
        collect_sorted_bodies(&consumer.consume(bodies.len())) == bodies,
        "unexpected bodies were delivered"
    );
    let expected = json!({ "depth": 0, "in_flight_count": 0, "deferred_count": 1 });
    wait_for_fields(expected, || broker.fetch_channel_stats("t", "c"));
}
