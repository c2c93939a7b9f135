//! Ordered delivery, by key and by sort value.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nsq_broker_tests::Frame;

use super::*;

const BY_KEY: &str = "ordering: {key: /key}";

fn start_with_ordering(ordering: &str) -> ManifestBroker {
    ManifestBroker::start(format_topic_manifests("", &[("c", ordering)]))
}

#[test]
fn keys_are_delivered_in_parallel_and_stay_ordered_across_requeues_and_timeouts() {
    let broker = start_with_ordering(BY_KEY);
    broker.publish(&generate_keyed_bodies(0..4, 2));
    let mut short_timeout_consumer =
        broker.connect().identify(json!({ "msg_timeout": 1000 })).subscribe("t", "c", 0);
    let mut consumer = broker.subscribe("c", 1);
    let first = consumer.read_message();
    short_timeout_consumer.send("RDY 1\n");
    assert_eq!(
        [
            parse_sequence_number(&first),
            parse_sequence_number(&short_timeout_consumer.read_message())
        ],
        [0, 1]
    );
    short_timeout_consumer.send_ready(0);

    consumer.send_ready(10);
    let timed_out = consumer.read_message();
    assert_eq!(parse_sequence_number(&timed_out), 1);
    consumer.requeue(&first, Duration::from_millis(100));
    let requeued = consumer.read_message();
    assert_eq!((parse_sequence_number(&requeued), requeued.attempts), (0, 2));
    assert_eq!(consumer.round_trip(), []);
    for (message, next) in [(timed_out, 3), (requeued, 2)] {
        consumer.finish(&message);
        assert_eq!(parse_sequence_number(&consumer.read_message()), next);
    }
}

#[test]
fn per_key_order_survives_sigkill() {
    const KEY_COUNT: u64 = 7;
    let mut broker = ManifestBroker::start_with(
        create_standalone_nsqd().with_flag(SMALL_SEGMENTS),
        format_topic_manifests("", &[("c", BY_KEY)]),
    );
    generate_keyed_bodies(0..4000, KEY_COUNT).chunks(100).for_each(|batch| broker.publish(batch));
    // SIGKILL can lose the last FINs. A key then resumes from an earlier message, but skips none.
    let mut next_by_key: Vec<_> = (0..KEY_COUNT).collect();
    for remaining_kills in (0..3).rev() {
        let (mut consumer, mut previous) = (broker.subscribe("c", 100), HashMap::new());
        let target_number = 4000 - 1200 * remaining_kills;
        while next_by_key.iter().any(|next| *next < target_number) {
            let n = parse_sequence_number(&consumer.consume(1)[0]);
            let next = &mut next_by_key[(n % KEY_COUNT) as usize];
            assert!(n <= *next, "{n} was delivered before {next}");
            assert!(
                previous.insert(n % KEY_COUNT, n).is_none_or(|previous| previous + KEY_COUNT == n),
                "{n}"
            );
            *next = (n + KEY_COUNT).max(*next);
        }
        broker.restart();
    }
}

#[test]
fn blocked_key_does_not_block_other_keys_and_stays_ordered_across_sigkill() {
    let mut broker = ManifestBroker::start_with(
        create_standalone_nsqd().with_flag(SMALL_SEGMENTS),
        format_topic_manifests("", &[("c", BY_KEY)]),
    );
    let blocked_bodies = generate_keyed_bodies(0..10_000, 1);
    blocked_bodies.chunks(500).for_each(|batch| broker.publish(batch));
    broker.publish(&[r#"{"key":"free"}"#]);
    let mut consumer = broker.subscribe("c", 100);
    assert_eq!(
        collect_bodies(&[(); 2].map(|()| consumer.read_message())),
        [&blocked_bodies[0], r#"{"key":"free"}"#]
    );

    broker.restart();
    let mut redelivered =
        collect_bodies(&broker.subscribe("c", 100).consume(blocked_bodies.len() + 1));
    redelivered.retain(|body| !body.contains("free"));
    assert!(redelivered == blocked_bodies);
}

#[test]
fn ordering_without_a_key_orders_the_entire_channel() {
    let mut broker = start_with_ordering("ordering: {}");
    let bodies = generate_bodies(50);
    broker.publish(&bodies);
    let mut consumer = broker.subscribe("c", 100);
    assert_eq!(consumer.read_message().text(), bodies[0]);
    assert_eq!(consumer.round_trip(), []);
    broker.restart();
    assert_eq!(collect_bodies(&broker.subscribe("c", 100).consume(50)), bodies);
    broker.wait_for_metric("nsq_channel_keyless_total", 0);
}

#[test]
fn keyless_bodies_share_one_key_and_are_counted() {
    let broker = start_with_ordering(BY_KEY);
    let bodies: [&[u8]; 4] = [b"plain", b"{}", b"\xff\xfe", br#"{"key":null}"#];
    broker.publish(&bodies);
    let mut consumer = broker.subscribe("c", 100);
    for body in bodies {
        let message = consumer.read_message();
        assert_eq!((&message.body[..], consumer.round_trip()), (body, vec![]));
        consumer.finish(&message);
    }
    broker.wait_for_metric("nsq_channel_keyless_total", 4);
}

#[test]
fn deferred_message_is_queued_behind_its_key_when_due() {
    let broker = start_with_ordering(BY_KEY);
    let bodies = generate_keyed_bodies(0..2, 1);
    broker.publish(&bodies[..1]);
    let mut consumer = broker.subscribe("c", 100);
    let in_flight = consumer.read_message();
    broker.connect().publish_deferred("t", Duration::from_millis(50), &bodies[1]);
    broker.wait_for_metric("nsq_channel_deferred", 0);
    assert_eq!(consumer.round_trip(), []);
    consumer.finish(&in_flight);
    assert_eq!(consumer.read_message().text(), bodies[1]);
}

#[test]
fn changing_the_key_drains_the_old_order_and_removing_it_unblocks_all() {
    let broker = start_with_ordering(BY_KEY);
    broker.publish(&generate_keyed_bodies(0..2, 1));
    let mut consumer = broker.subscribe("c", 100);
    let in_flight = consumer.read_message();
    broker.apply_manifests(&format_topic_manifests("", &[("c", "ordering: {key: /n}")]));
    broker.publish(&generate_keyed_bodies(2..4, 1));
    assert_eq!(consumer.round_trip(), []);
    consumer.finish(&in_flight);
    assert_eq!(parse_sequence_number(&consumer.consume(1)[0]), 1);
    assert_eq!([(); 2].map(|()| parse_sequence_number(&consumer.read_message())), [2, 3]);

    broker.publish(&generate_keyed_bodies(2..4, 1));
    assert_eq!(consumer.round_trip(), []);
    broker.apply_manifests(&format_topic_manifests("", &[("c", "")]));
    assert_eq!(collect_sorted_bodies(&consumer.consume(2)), generate_keyed_bodies(2..4, 1));
}

fn generate_timestamped_bodies(times: &[u64]) -> Vec<String> {
    times.iter().map(|time| json!({ "create_at": time }).to_string()).collect()
}

#[test]
fn messages_are_sorted_within_the_window_across_sigkill() {
    let format_ordering =
        |duration| format!("ordering: {{sortBy: /create_at, window: {duration}}}");
    let mut broker = start_with_ordering(&format_ordering("2s"));
    let publish_time = Instant::now();
    broker.publish(&generate_timestamped_bodies(&[1560262051, 1560262060]));
    broker.restart();
    broker.publish(&generate_timestamped_bodies(&[1560262053]));
    let mut consumer = broker.subscribe("c", 100);
    let mut delivered = consumer.consume(1);
    assert_min_elapsed(publish_time, 2 * SECOND);
    delivered.extend(consumer.consume(2));
    assert_eq!(
        collect_bodies(&delivered),
        generate_timestamped_bodies(&[1560262051, 1560262053, 1560262060])
    );

    broker.apply_manifests(&format_topic_manifests("", &[("c", &format_ordering("10ms"))]));
    for late_body in generate_timestamped_bodies(&[1560262052, 1560262055])
        .into_iter()
        .chain(["plain".to_owned()])
    {
        broker.publish(&[&late_body]);
        assert_eq!(collect_bodies(&consumer.consume(1)), [late_body]);
    }
    assert_eq!(consumer.round_trip(), [] as [Frame; 0]);
    broker.wait_for_metric("nsq_channel_late_total", 2);
    broker.wait_for_metric("nsq_channel_keyless_total", 1);
}
