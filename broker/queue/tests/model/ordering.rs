//! Channels that are ordered by key or sorted by a field.

use std::collections::BTreeMap;

use nsq_peer::Outcome;
use nsq_queue::{ConsumerKey, MILLISECOND, SECOND};
use serde_json::json;

use crate::fixture::{Fixture, Message, TIMEOUT};
use crate::for_each_seed;

/// The expected delivery order. Each key's messages are numbered from 0.
#[derive(Default)]
struct Model {
    published: BTreeMap<u64, u64>,
    /// The only message of each key that may be delivered next.
    next: BTreeMap<u64, u64>,
    /// After a restart, each key may rewind once, at most to this number.
    min_after_restart: BTreeMap<u64, u64>,
    in_flight: Vec<(ConsumerKey, Message)>,
}

impl Model {
    fn publish(&mut self, fixture: &mut Fixture, keys: Vec<u64>) {
        let build_body = |key| {
            let count = self.published.entry(key).or_default();
            *count += 1;
            json!({ "k": key, "n": *count - 1 }).to_string()
        };
        fixture.publish(keys.into_iter().map(build_body).collect::<Vec<_>>(), 0);
    }

    fn receive(&mut self, fixture: &mut Fixture, consumers: &[ConsumerKey]) -> usize {
        let initial_count = self.in_flight.len();
        for consumer in consumers {
            for message in fixture.receive(*consumer) {
                let (key, number) = (message.get_number("k"), message.get_number("n"));
                let next = self.next.entry(key).or_default();
                let oldest = self.min_after_restart.remove(&key).unwrap_or(*next);
                assert!(
                    (oldest..=*next).contains(&number),
                    "key {key}: expected message {next}, received {number}"
                );
                *next = number;
                self.in_flight.push((*consumer, message));
            }
        }
        let mut keys: Vec<_> =
            self.in_flight.iter().map(|(_, message)| message.get_number("k")).collect();
        keys.sort_unstable();
        assert!(keys.is_sorted_by(|a, b| a < b), "a key has two messages in flight: {keys:?}");
        self.in_flight.len() - initial_count
    }

    fn settle_in_flight(
        &mut self,
        fixture: &mut Fixture,
        mut decide: impl FnMut(&mut Fixture, u64) -> Option<Outcome>,
    ) {
        self.in_flight.retain(|(consumer, message)| {
            let Some(outcome) = decide(fixture, message.get_number("k")) else { return true };
            *self.next.entry(message.get_number("k")).or_default() +=
                u64::from(outcome == Outcome::Finished);
            fixture.settle(*consumer, message, outcome);
            false
        });
    }

    fn finish_all(
        &mut self,
        fixture: &mut Fixture,
        consumers: &[ConsumerKey],
        is_excluded: impl Fn(u64) -> bool,
    ) {
        loop {
            self.settle_in_flight(fixture, |_, key| {
                (!is_excluded(key)).then_some(Outcome::Finished)
            });
            if self.receive(fixture, consumers) == 0 {
                return;
            }
        }
    }
}

fn create_keyed_fixture(seed: u64) -> Fixture {
    Fixture::new(seed, json!({}), json!({ "ordering": { "key": "/k" } }))
}

#[test]
fn key_order_survives_requeues_timeouts_and_restarts() {
    for_each_seed(12, |seed| {
        let (mut fixture, mut model) = (create_keyed_fixture(seed), Model::default());
        let (key_count, max_batch_size) =
            (fixture.rng.choice([1, 3, 40]).unwrap(), fixture.rng.choice([5, 150]).unwrap());
        let mut consumers = [1, 20].map(|ready_count| fixture.subscribe(ready_count));
        for _ in 0..150 {
            match fixture.rng.u8(..40) {
                0..12 => {
                    // Low keys are far more frequent, so they exceed the per-key memory limit.
                    let count = fixture.rng.u64(1..max_batch_size);
                    let keys = (0..count)
                        .map(|_| fixture.rng.u64(..key_count) * fixture.rng.u64(..=4) / 4)
                        .collect();
                    model.publish(&mut fixture, keys);
                }
                12..32 => {
                    model.settle_in_flight(&mut fixture, |fixture, _| match fixture.rng.u8(..10) {
                        0 => None,
                        1 => Some(Outcome::Requeued {
                            delay: fixture.rng.choice([0, 3 * SECOND]).unwrap(),
                        }),
                        _ => Some(Outcome::Finished),
                    })
                }
                32..37 => {
                    model.settle_in_flight(&mut fixture, |_, _| {
                        Some(Outcome::Requeued { delay: 2 * SECOND })
                    });
                    let duration = fixture.rng.u64(..1500 * MILLISECOND);
                    fixture.advance_clock(duration);
                }
                37 => {
                    consumers.iter().for_each(|consumer| {
                        fixture.topic.set_ready_count(*consumer, 0, fixture.now)
                    });
                    fixture.advance_clock(TIMEOUT + SECOND);
                    model.in_flight.clear();
                    consumers.iter().for_each(|consumer| {
                        fixture.topic.set_ready_count(*consumer, 10, fixture.now)
                    });
                }
                _ => {
                    fixture.restart();
                    model.in_flight.clear();
                    model.min_after_restart = model.published.keys().map(|key| (*key, 0)).collect();
                    consumers = [1, 20].map(|ready_count| fixture.subscribe(ready_count));
                }
            }
            model.receive(&mut fixture, &consumers);
        }
        for _ in 0..2 {
            model.finish_all(&mut fixture, &consumers, |_| false);
            fixture.advance_clock(4 * SECOND);
        }
        assert_eq!(model.next, model.published);
        fixture.assert_drained_and_compacted();
    });
}

#[test]
fn blocked_keys_use_bounded_memory_and_do_not_block_other_keys() {
    // One hot key exceeds the per-key memory limit. Many keys together exceed the channel's.
    for blocked_key_count in [1, 100] {
        let (mut fixture, mut model) = (create_keyed_fixture(1), Model::default());
        for _ in 0..120 {
            model.publish(
                &mut fixture,
                (0..100).map(|key| key % blocked_key_count).chain(1000..1010).collect(),
            );
        }
        let consumers = [fixture.subscribe(200)];
        for _ in 0..4 {
            model.finish_all(&mut fixture, &consumers, |key| key < blocked_key_count);
            fixture.advance_clock(SECOND);
        }
        assert!((1000..1010).all(|key| model.next[&key] == 120), "{:?}", model.next);
        assert_eq!(fixture.collect_channel_stats().depth, 12_000 - blocked_key_count);

        // A snapshot holds the channel's whole in-memory state, so its size measures memory use.
        fixture.restart();
        fixture.advance_clock(SECOND);
        assert!(
            fixture.sum_file_sizes(".state") < 200 << 10,
            "{} bytes",
            fixture.sum_file_sizes(".state")
        );
        model.in_flight.clear();
        let consumers = [fixture.subscribe(200)];
        model.finish_all(&mut fixture, &consumers, |_| false);
        assert_eq!(model.next, model.published);
        fixture.assert_drained_and_compacted();
    }
}

#[test]
fn changing_or_removing_ordering_loses_no_messages() {
    for channel in [
        json!({}),
        json!({ "ordering": {} }),
        json!({ "ordering": { "sortBy": "/n", "window": "1s" } }),
    ] {
        let (mut fixture, mut model) = (create_keyed_fixture(1), Model::default());
        let consumers = [fixture.subscribe(5)];
        model.publish(&mut fixture, [0, 0, 1].repeat(400));
        model.receive(&mut fixture, &consumers);
        fixture.desired.channels[0].settings = serde_json::from_value(channel).unwrap();
        fixture.reconcile();
        model.publish(&mut fixture, vec![0, 1, 2]);
        model.settle_in_flight(&mut fixture, |_, _| Some(Outcome::Finished));
        fixture.advance_clock(2 * SECOND);
        assert_eq!(fixture.consume(consumers[0]).len(), 1201);
        fixture.assert_drained_and_compacted();
    }
}

#[test]
fn messages_are_delivered_sorted_when_a_window_expires() {
    for_each_seed(40, |seed| {
        let mut fixture = Fixture::new(
            seed,
            json!({}),
            json!({ "ordering": { "sortBy": "/v", "window": "2s" } }),
        );
        let mut key = fixture.subscribe(10);
        let (mut buffered, mut max_value, mut late_count) = (Vec::<(u64, u64)>::new(), 0, 0);
        for step in 0..200 {
            if step < 190 {
                let value = step * 10 + fixture.rng.u64(..100);
                fixture.publish([json!({ "v": value }).to_string()], 0);
                buffered.push((value, fixture.now.wall + 2 * SECOND));
                buffered.sort_by_key(|(value, _)| *value);
            }
            fixture.topic.set_ready_count(key, 0, fixture.now);
            fixture.advance_clock(300 * MILLISECOND);
            if fixture.rng.u8(..20) == 0 {
                fixture.restart();
                (key, late_count) = (fixture.subscribe(0), 0);
            }
            fixture.topic.set_ready_count(key, 10, fixture.now);

            let count = buffered
                .iter()
                .rposition(|(_, release_time)| *release_time <= fixture.now.wall)
                .map_or(0, |last| last + 1);
            let expected: Vec<_> = buffered.drain(..count).map(|(value, _)| value).collect();
            for value in &expected {
                max_value = max_value.max(*value);
                late_count += u64::from(*value < max_value);
            }
            assert_eq!(
                fixture
                    .consume(key)
                    .iter()
                    .map(|message| message.get_number("v"))
                    .collect::<Vec<_>>(),
                expected
            );
            assert_eq!(fixture.collect_channel_stats().counters.late, late_count);
        }
        fixture.assert_drained_and_compacted();
    });
}
