//! The order of retries, and the isolation of messages that may crash a consumer.

use std::collections::BTreeSet;
use std::task::{Poll, Waker};

use nsq_peer::Outcome;
use nsq_queue::{ConsumerKey, ConsumerKind, MILLISECOND, SECOND, UpstreamKey};
use serde_json::{Value, json};

use crate::fixture::{CHANNEL, Fixture, Message, TIMEOUT};
use crate::for_each_seed;

fn publish_numbers(fixture: &mut Fixture, numbers: impl IntoIterator<Item = u64>) {
    fixture.publish(numbers.into_iter().map(|number| json!({ "n": number }).to_string()), 0);
}

fn collect_numbers(messages: &[Message]) -> Vec<u64> {
    messages.iter().map(|message| message.get_number("n")).collect()
}

/// A hub from which the broker under test prefetches.
struct Upstream {
    hub: Fixture,
    downstream_key: ConsumerKey,
    upstream_key: UpstreamKey,
}

impl Upstream {
    fn connect(sidecar: &mut Fixture, mut hub: Fixture, supports_isolation: bool) -> Self {
        let kind = ConsumerKind::Downstream { supports_isolation };
        let downstream_key = hub.topic.subscribe(CHANNEL, kind).unwrap();
        let upstream_key = sidecar.topic.add_upstream(CHANNEL, supports_isolation, sidecar.now);
        Self { hub, downstream_key, upstream_key: upstream_key.unwrap() }
    }

    /// Transfers one round of frames in each direction.
    fn exchange_frames(&mut self, sidecar: &mut Fixture) {
        let (Self { hub, downstream_key, upstream_key }, waker) = (self, Waker::noop());
        if let Poll::Ready(Some(flow_update)) = sidecar.topic.poll_flow_update(*upstream_key, waker)
        {
            hub.topic.handle_flow_update(*downstream_key, flow_update, hub.now);
        }
        let mut prefetched = Vec::new();
        if hub.topic.poll_output(*downstream_key, &mut prefetched, waker, hub.now).is_ready() {
            sidecar.topic.handle_prefetched(*upstream_key, &prefetched, sidecar.now).unwrap();
        }
    }
}

/// Runs a consumer that crashes at `poison`, and that like stock clients discards a message after
/// 5 attempts. Returns the messages that it has processed.
fn run_crashing_consumer(
    fixture: &mut Fixture,
    upstreams: &mut [Upstream],
    poison: u64,
) -> BTreeSet<u64> {
    let ready_count = fixture.rng.u64(2..80);
    let (mut key, mut in_flight) = (fixture.subscribe(ready_count), Vec::new());
    let mut processed = BTreeSet::new();
    let (start_time, mut last_active_time) = (fixture.now.monotonic, fixture.now.monotonic);
    while fixture.now.monotonic < last_active_time + 2 * SECOND {
        assert!(
            fixture.now.monotonic < start_time + TIMEOUT,
            "message {poison} is retried forever"
        );
        fixture.advance_clock(SECOND / 50);
        for upstream in upstreams.iter_mut() {
            upstream.hub.advance_clock(SECOND / 50);
            upstream.exchange_frames(fixture);
        }
        in_flight.extend(fixture.receive(key));
        if !in_flight.is_empty() {
            last_active_time = fixture.now.monotonic;
        }
        // Handlers run concurrently, so they end in any order.
        fixture.rng.shuffle(&mut in_flight);
        for message in in_flight.split_off(in_flight.len() / 2) {
            let accepted = (message.attempts <= 5).then(|| message.get_number("n"));
            if accepted == Some(poison) {
                fixture.topic.unsubscribe(key, fixture.now);
                (key, in_flight) = (fixture.subscribe(ready_count), Vec::new());
                break;
            }
            processed.extend(accepted);
            fixture.settle(key, &message, Outcome::Finished);
        }
    }
    processed
}

/// Spreads 200 messages over `hub_count` hubs or else one broker, and checks that only the poison
/// message is dead-lettered or discarded.
fn assert_only_poison_fails(seed: u64, hub_count: u64, supports_isolation: bool) {
    let max_attempts = [None, Some(1), Some(2), Some(3), Some(8)][seed as usize % 5];
    let dead_letter = max_attempts.map_or(Value::Null, |max| json!({ "maxAttempts": max }));
    let create_fixture = |seed| Fixture::new(seed, json!({}), json!({ "deadLetter": dead_letter }));
    let (mut fixture, mut upstreams) = (create_fixture(seed), Vec::new());
    for index in 0..hub_count {
        let mut hub = create_fixture(fixture.rng.u64(..));
        publish_numbers(&mut hub, (index..200).step_by(hub_count as usize));
        upstreams.push(Upstream::connect(&mut fixture, hub, supports_isolation));
    }
    if hub_count == 0 {
        publish_numbers(&mut fixture, 0..200);
    }
    let poison = fixture.rng.u64(..200);
    let processed = run_crashing_consumer(&mut fixture, &mut upstreams, poison);
    assert_eq!(processed, (0..200).filter(|number| *number != poison).collect());

    let (mut dead_letter_count, mut unfinished_count) = (0, 0);
    for owner in upstreams.iter_mut().map(|upstream| &mut upstream.hub).chain([&mut fixture]) {
        dead_letter_count += count_dead_letters(owner);
        unfinished_count += owner.topic.count_unfinished();
    }
    let expected_count = u64::from(max_attempts.is_some());
    assert_eq!((dead_letter_count, unfinished_count), (expected_count, expected_count));
}

#[test]
fn only_the_poison_message_fails_on_a_standalone_broker() {
    for_each_seed(30, |seed| assert_only_poison_fails(seed, 0, true));
}

#[test]
fn only_the_poison_message_fails_when_prefetched_from_two_hubs() {
    for_each_seed(30, |seed| assert_only_poison_fails(seed, 2, true));
}

#[test]
fn only_the_poison_message_fails_over_a_link_without_isolation_support() {
    for_each_seed(30, |seed| assert_only_poison_fails(seed, 1, false));
}

#[test]
fn isolation_starts_after_two_disconnects_and_alternates_with_full_batches() {
    let mut fixture = Fixture::new(1, json!({}), json!({}));
    publish_numbers(&mut fixture, 0..50);
    disconnect_twice(&mut fixture, 50);
    publish_numbers(&mut fixture, 50..1000);
    let key = fixture.subscribe(50);
    for _ in 0..5 {
        for expected_count in [1, 50] {
            let messages = fixture.receive(key);
            assert_eq!(messages.len(), expected_count);
            // Nothing is delivered between the FINs.
            fixture.topic.set_ready_count(key, 0, fixture.now);
            messages.iter().for_each(|message| fixture.settle(key, message, Outcome::Finished));
            fixture.topic.set_ready_count(key, 50, fixture.now);
        }
    }
}

#[test]
fn retry_follows_the_current_backlog_and_precedes_later_publishes() {
    for requeue_delay in [None, Some(0), Some(SECOND)] {
        let mut fixture = Fixture::new(1, json!({}), json!({}));
        publish_numbers(&mut fixture, 0..10);
        publish_numbers(&mut fixture, 10..20);
        let key = fixture.subscribe(1);
        let first = fixture.receive(key).remove(0);
        fixture.topic.set_ready_count(key, 0, fixture.now);
        if let Some(delay) = requeue_delay {
            fixture.settle(key, &first, Outcome::Requeued { delay });
        }
        fixture.advance_clock(TIMEOUT + SECOND);
        publish_numbers(&mut fixture, 20..40);
        fixture.topic.set_ready_count(key, 1, fixture.now);
        let expected: Vec<_> = (1..20).chain([0]).chain(20..40).collect();
        assert_eq!(collect_numbers(&fixture.consume(key)), expected);
    }
}

/// Makes the `message_count` queued messages suspects, by disconnecting twice with all in flight.
fn disconnect_twice(fixture: &mut Fixture, message_count: usize) {
    for _ in 0..2 {
        let key = fixture.subscribe(message_count as u64);
        assert_eq!(fixture.receive(key).len(), message_count);
        fixture.topic.unsubscribe(key, fixture.now);
    }
}

fn count_dead_letters(fixture: &mut Fixture) -> u64 {
    fixture.topic.read_dead_letters("t", CHANNEL).unwrap().count()
}

#[test]
fn shared_disconnects_leave_a_message_all_of_its_attempts() {
    let mut fixture = Fixture::new(1, json!({}), json!({ "deadLetter": { "maxAttempts": 3 } }));
    publish_numbers(&mut fixture, 0..2);
    disconnect_twice(&mut fixture, 2);
    let key = fixture.subscribe(1);
    let mut deliveries = Vec::new();
    while let Some(message) = fixture.receive(key).pop() {
        deliveries.push((message.get_number("n"), message.attempts));
        fixture.settle(key, &message, Outcome::Requeued { delay: 0 });
    }
    deliveries.sort_unstable();
    assert_eq!(deliveries, [(0, 1), (0, 2), (0, 3), (1, 1), (1, 2), (1, 3)]);
}

#[test]
fn only_the_poison_message_fails_when_one_process_consumes_from_two_brokers() {
    const POISON: u64 = 0;
    for_each_seed(12, |seed| {
        let settings = json!({ "deadLetter": { "maxAttempts": 1 + seed % 3 } });
        let mut brokers = [0, 1].map(|index| {
            let mut broker = Fixture::new(2 * seed + index, json!({}), settings.clone());
            publish_numbers(&mut broker, 2 * index..2 * index + 2);
            disconnect_twice(&mut broker, 2);
            broker
        });
        let mut keys = brokers.each_mut().map(|broker| broker.subscribe(10));
        let mut processed = Vec::new();
        for _ in 0..5000 {
            let batches = [0, 1].map(|index| brokers[index].receive(keys[index]));
            let has_crashed = collect_numbers(&batches[0]).contains(&POISON);
            for ((broker, key), messages) in brokers.iter_mut().zip(&mut keys).zip(batches) {
                if has_crashed {
                    broker.topic.unsubscribe(*key, broker.now);
                    *key = broker.subscribe(10);
                } else {
                    for message in messages {
                        processed.push((message.get_number("n"), message.attempts));
                        broker.settle(*key, &message, Outcome::Finished);
                    }
                }
                broker.advance_clock(MILLISECOND);
            }
        }
        processed.sort_unstable();
        assert_eq!(processed, [(1, 1), (2, 1), (3, 1)]);
        assert_eq!(brokers.each_mut().map(count_dead_letters), [1, 0]);
    });
}

#[test]
fn message_that_was_always_alone_is_charged_and_retried_without_delay() {
    let mut fixture = Fixture::new(1, json!({}), json!({ "deadLetter": { "maxAttempts": 4 } }));
    publish_numbers(&mut fixture, [0]);
    for expected_attempts in 1..=4 {
        let key = fixture.subscribe(10);
        assert_eq!(fixture.receive(key)[0].attempts, expected_attempts);
        fixture.topic.unsubscribe(key, fixture.now);
    }
    assert_eq!(count_dead_letters(&mut fixture), 1);
}

#[test]
fn retries_and_deferred_messages_pass_waiting_suspects() {
    let mut fixture = Fixture::new(1, json!({}), json!({}));
    publish_numbers(&mut fixture, 0..10);
    disconnect_twice(&mut fixture, 10);
    let isolated_key = fixture.subscribe(10);
    assert_eq!(collect_numbers(&fixture.receive(isolated_key)), [0]);

    let idle_key = fixture.subscribe(10);
    publish_numbers(&mut fixture, [10]);
    let message = fixture.receive(idle_key).remove(0);
    fixture.settle(idle_key, &message, Outcome::Requeued { delay: 0 });
    fixture.publish([json!({ "n": 11 }).to_string()], SECOND);
    fixture.advance_clock(SECOND);
    assert_eq!(collect_numbers(&fixture.consume(idle_key)), [10, 11]);
    assert_eq!(fixture.collect_channel_stats().depth, 9);
}

#[test]
fn deferred_message_passes_only_the_suspects_of_other_keys() {
    let mut fixture = Fixture::new(1, json!({}), json!({ "ordering": { "key": "/k" } }));
    let build_body = |(number, key): (u64, &str)| json!({ "n": number, "k": key }).to_string();
    fixture.publish([(0, "a"), (1, "b")].map(build_body), 0);
    disconnect_twice(&mut fixture, 2);
    let isolated_key = fixture.subscribe(10);
    let suspect = fixture.receive(isolated_key).remove(0);

    let idle_key = fixture.subscribe(10);
    fixture.publish([(2, "b"), (3, "c")].map(build_body), SECOND);
    fixture.advance_clock(SECOND);
    assert_eq!(collect_numbers(&fixture.consume(idle_key)), [3]);
    fixture.topic.set_ready_count(idle_key, 0, fixture.now);
    fixture.settle(isolated_key, &suspect, Outcome::Finished);
    assert_eq!(collect_numbers(&fixture.consume(isolated_key)), [1, 2]);
}
