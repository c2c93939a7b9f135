//! Channel `priority`.

use std::collections::BTreeMap;

use nsq_peer::Outcome;
use nsq_queue::{MILLISECOND, Nanos, Route, SECOND};
use serde_json::{Value, json};

use crate::fixture::{CHANNEL, Fixture, Message, SEGMENT_BYTES, create_query};
use crate::for_each_seed;

const KEYS: [&str; 2] = ["p", "q"];

fn create_fixture(topic_settings: Value) -> Fixture {
    Fixture::new(0, topic_settings, json!({ "priority": { "key": "/p" } }))
}

fn set_channel_settings(fixture: &mut Fixture, settings: Value) {
    fixture.desired.channels[0].settings = serde_json::from_value(settings).unwrap();
    fixture.reconcile();
}

fn format_body(number: u64, priority: u64) -> String {
    json!({ "n": number, "p": priority }).to_string()
}

/// Publishes the messages `0..count` in batches, with the last digit as the priority.
fn publish_mixed(fixture: &mut Fixture, count: u64, delay: Nanos) {
    for start in (0..count).step_by(100) {
        fixture.publish((start..count.min(start + 100)).map(|n| format_body(n, n % 10)), delay);
    }
}

fn sort_by_last_digit(numbers: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut numbers = Vec::from_iter(numbers);
    numbers.sort_by_key(|number| 9 - number % 10);
    numbers
}

fn consume_numbers(fixture: &mut Fixture) -> Vec<u64> {
    let key = fixture.subscribe(50);
    let messages = fixture.consume(key);
    fixture.topic.set_ready_count(key, 0, fixture.now);
    messages.iter().map(|message| message.get_number("n")).collect()
}

/// An unfinished message in the model.
struct Expected {
    /// The priority at each of [`KEYS`].
    priorities: [u64; 2],
    due_time: Nanos,
    /// Whether it has been in the delay queue, which exempts it from the order within a priority.
    was_delayed: bool,
}

/// The unfinished messages by number, and the index of the channel's key.
struct Model {
    fixture: Fixture,
    messages: BTreeMap<u64, Expected>,
    next_number: u64,
    key_index: Option<usize>,
    /// Messages before this number were classified by several keys, and keep their order only
    /// between blocks.
    first_ordered_number: u64,
}

impl Model {
    fn publish(&mut self) {
        let rng = &mut self.fixture.rng;
        let delay = if rng.u8(..5) == 0 { rng.u64(1..2 * SECOND) } else { 0 };
        let (max_count, max_priority) = (rng.choice([3, 300]).unwrap(), rng.u64(..10));
        let mut bodies = Vec::new();
        for _ in 0..rng.u32(1..=max_count) {
            let priorities = [(); 2].map(|()| rng.u64(..=max_priority));
            let (n, [p, q]) = (self.next_number, priorities);
            bodies.push(json!({ "n": n, "p": p, "q": q }).to_string());
            let due_time = self.fixture.now.monotonic + delay;
            self.messages.insert(n, Expected { priorities, due_time, was_delayed: delay > 0 });
            self.next_number += 1;
        }
        self.fixture.publish(bodies, delay);
    }

    fn iter_due(&self) -> impl Iterator<Item = (u64, &Expected)> {
        let messages = self.messages.iter().map(|(number, message)| (*number, message));
        messages.filter(|(_, message)| message.due_time <= self.fixture.now.monotonic)
    }

    fn check_delivery(&self, message: &Message) {
        let number = message.get_number("n");
        let delivered = self.messages.get(&number).expect("a finished message was delivered");
        assert!(delivered.due_time <= self.fixture.now.monotonic, "{number} is not due");
        let Some(index) = self.key_index else { return };
        for (other_number, other) in self.iter_due() {
            let priorities = (delivered.priorities[index], other.priorities[index]);
            assert!(priorities.0 >= priorities.1, "{number} preceded {other_number}");
            let is_earlier = (self.first_ordered_number..number).contains(&other_number);
            let is_ordered = priorities.0 == priorities.1 && !delivered.was_delayed;
            assert!(
                !(is_earlier && is_ordered && !other.was_delayed),
                "{number} preceded {other_number} at the same priority"
            );
        }
    }

    /// Receives up to `max_count` messages one at a time, and requeues some if `requeues` is set.
    fn consume(&mut self, max_count: usize, requeues: bool) {
        self.fixture.advance_clock(0);
        let key = self.fixture.subscribe(1);
        for index in 1..=max_count {
            let Some(message) = self.fixture.receive(key).pop() else {
                assert_eq!(self.iter_due().count(), 0);
                break;
            };
            self.check_delivery(&message);
            let number = message.get_number("n");
            let mut outcome = Outcome::Finished;
            let expected = self.messages.remove(&number).unwrap();
            if requeues && self.fixture.rng.u8(..8) == 0 {
                let delay = self.fixture.rng.choice([0, SECOND]).unwrap();
                let due_time = self.fixture.now.monotonic + delay;
                self.messages.insert(number, Expected { due_time, was_delayed: true, ..expected });
                outcome = Outcome::Requeued { delay };
            }
            if index == max_count {
                self.fixture.topic.set_ready_count(key, 0, self.fixture.now);
            }
            self.fixture.settle(key, &message, outcome);
        }
        self.fixture.topic.set_ready_count(key, 0, self.fixture.now);
    }

    fn change_key(&mut self) {
        self.key_index = self.fixture.rng.choice([None, Some(0), Some(1)]).unwrap();
        let priority = self.key_index.map(|index| json!({ "key": format!("/{}", KEYS[index]) }));
        set_channel_settings(&mut self.fixture, json!({ "priority": priority }));
        self.first_ordered_number = self.next_number;
    }

    fn check_depths(&mut self) {
        self.fixture.advance_clock(0);
        let stats = self.fixture.collect_channel_stats();
        assert_eq!(stats.depth, self.iter_due().count() as u64);
        if let Some(index) = self.key_index {
            let mut expected = [0; 10];
            self.iter_due().for_each(|(_, due)| expected[due.priorities[index] as usize] += 1);
            assert_eq!(stats.priority_depths, Some(nsq_settings::PriorityDepths(expected)));
        }
    }
}

#[test]
fn highest_due_priority_goes_first_across_retries_restarts_and_key_changes() {
    for_each_seed(12, |seed| {
        let mut model = Model {
            fixture: Fixture::new(seed, json!({}), json!({ "priority": { "key": "/p" } })),
            messages: BTreeMap::new(),
            next_number: 0,
            key_index: Some(0),
            first_ordered_number: 0,
        };
        for _ in 0..80 {
            match model.fixture.rng.u8(..16) {
                0..7 => model.publish(),
                7..11 => {
                    let max_count = model.fixture.rng.usize(1..150);
                    model.consume(max_count, true);
                }
                11..13 => model.fixture.advance_clock(700 * MILLISECOND),
                13 => {
                    // The checkpoint has every FIN, and the last publish is replayed from the log.
                    model.fixture.advance_clock(SECOND);
                    model.publish();
                    model.fixture.restart();
                }
                _ if seed % 2 == 1 => model.change_key(),
                _ => {}
            }
            model.check_depths();
        }
        model.fixture.advance_clock(2 * SECOND);
        model.consume(usize::MAX, false);
        assert!(model.messages.is_empty());
        model.fixture.assert_drained_and_compacted();
    });
}

#[test]
fn urgent_message_passes_more_due_messages_than_memory_holds() {
    let mut fixture = create_fixture(json!({}));
    for round in 0..3 {
        // The deferred quota admits one round at a time.
        publish_mixed(&mut fixture, 4000, SECOND);
        fixture.advance_clock(2 * SECOND);
        if round == 1 {
            fixture.restart();
        }
    }
    fixture.publish([json!({ "n": 4000, "p": 10 }).to_string(), format_body(4009, 9)], SECOND);
    fixture.advance_clock(2 * SECOND);
    let counters = fixture.collect_channel_stats().counters;
    assert_eq!((counters.messages, counters.invalid_priority), (4002, 1));

    let mut numbers = consume_numbers(&mut fixture);
    assert!(numbers.is_sorted_by_key(|number| 9 - number % 10));
    numbers.sort_unstable();
    let expected = (0..4000).flat_map(|number| [number; 3]).chain([4000, 4009]);
    assert_eq!(numbers, Vec::from_iter(expected));
    fixture.assert_drained_and_compacted();
}

#[test]
fn spill_waits_without_work_while_the_topic_is_at_a_limit() {
    let mut fixture = create_fixture(json!({}));
    for _ in 0..2 {
        publish_mixed(&mut fixture, 3000, 10 * SECOND);
        fixture.advance_clock(SECOND);
    }
    fixture.desired.settings =
        serde_json::from_value(json!({ "limits": { "maxSize": "1Ki", "whenFull": "Refuse" } }))
            .unwrap();
    fixture.reconcile();
    fixture.advance_clock(60 * SECOND);
    let state_size = fixture.sum_file_sizes(".state");
    for _ in 0..4 {
        fixture.topic.run_maintenance(fixture.now);
        assert_eq!(fixture.sum_file_sizes(".state"), state_size);
    }

    fixture.desired.settings = Default::default();
    fixture.reconcile();
    fixture.advance_clock(2 * SECOND);
    let numbers = consume_numbers(&mut fixture);
    assert_eq!(numbers.len(), 6000);
    assert!(numbers.is_sorted_by_key(|number| 9 - number % 10));
}

#[test]
fn existing_backlog_is_classified_and_its_checkpoint_stays_small() {
    let mut fixture = Fixture::new(0, json!({}), json!({}));
    publish_mixed(&mut fixture, 30_000, 0);
    set_channel_settings(&mut fixture, json!({ "priority": { "key": "/p" } }));
    // The classification is incomplete at this restart.
    fixture.topic.run_maintenance(fixture.now);
    fixture.restart();
    fixture.advance_clock(SECOND);
    fixture.restart();
    assert!(fixture.sum_file_sizes(".state") < 4 * u64::from(SEGMENT_BYTES));
    assert_eq!(consume_numbers(&mut fixture), sort_by_last_digit(0..30_000));
    fixture.assert_drained_and_compacted();
}

#[test]
fn shutdown_with_many_due_messages_duplicates_none() {
    let mut fixture = create_fixture(json!({}));
    publish_mixed(&mut fixture, 5000, SECOND);
    fixture.now.wall += SECOND;
    fixture.now.monotonic += SECOND;
    let route = std::mem::replace(&mut fixture.desired.routing.route, Route::Shutdown);
    fixture.reconcile();
    fixture.topic.run_maintenance(fixture.now);

    fixture.desired.routing.route = route;
    fixture.restart();
    fixture.advance_clock(SECOND);
    let mut numbers = consume_numbers(&mut fixture);
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..5000));
}

#[test]
fn ordering_and_priority_replace_each_other_without_loss() {
    let mut fixture = create_fixture(json!({}));
    publish_mixed(&mut fixture, 20, 0);
    set_channel_settings(&mut fixture, json!({ "ordering": {} }));
    fixture.publish((20..40).map(|n| format_body(n, n % 10)), 0);
    let mut expected = sort_by_last_digit(0..20);
    expected.extend(20..40);
    assert_eq!(consume_numbers(&mut fixture), expected);

    publish_mixed(&mut fixture, 20, 0);
    set_channel_settings(&mut fixture, json!({ "priority": { "key": "/p" } }));
    assert_eq!(consume_numbers(&mut fixture), sort_by_last_digit(0..20));
    fixture.assert_drained_and_compacted();
}

#[test]
fn rewind_adds_each_finished_message_once_with_its_priority() {
    let mut fixture = create_fixture(json!({ "retention": { "maxAge": "1h" } }));
    publish_mixed(&mut fixture, 500, 0);
    for request_time in [1, 2] {
        let key = fixture.subscribe(120);
        let messages = fixture.receive(key);
        fixture.topic.set_ready_count(key, 0, fixture.now);
        messages.iter().for_each(|message| fixture.settle(key, message, Outcome::Finished));
        fixture.desired.channels[0].last_rewind =
            Some(nsq_catalog::Rewind { request_time, target_time: 0 });
        fixture.reconcile();
    }
    assert_eq!(consume_numbers(&mut fixture), sort_by_last_digit(0..500));
}

#[test]
fn drop_oldest_drops_the_lowest_priority_first() {
    let limits = json!({ "maxSize": "8Ki", "whenFull": "DropOldest" });
    let mut fixture = create_fixture(json!({ "limits": limits }));
    publish_mixed(&mut fixture, 1000, 0);
    let numbers = consume_numbers(&mut fixture);
    let dropped_count = fixture.collect_channel_stats().counters.dropped;
    assert!(dropped_count > 500 && dropped_count + numbers.len() as u64 == 1000);
    assert_eq!(numbers[..300], sort_by_last_digit(0..1000)[..300]);
}

#[test]
fn emptying_and_max_age_apply_to_every_priority() {
    let limits = json!({ "maxAge": "10s", "whenFull": "DropOldest" });
    for topic_settings in [json!({}), json!({ "limits": limits })] {
        let is_emptied = topic_settings == json!({});
        let mut fixture = create_fixture(topic_settings);
        publish_mixed(&mut fixture, 300, 0);
        publish_mixed(&mut fixture, 300, SECOND);
        fixture.advance_clock(8 * SECOND);
        fixture.publish((300..320).map(|n| format_body(n, n % 10)), 0);
        if is_emptied {
            fixture.desired.channels[0].empty_cutoff_time = fixture.now.wall;
            fixture.reconcile();
        }
        fixture.advance_clock(4 * SECOND);
        assert_eq!(consume_numbers(&mut fixture), sort_by_last_digit(300..320));
        fixture.assert_drained_and_compacted();
    }
}

#[test]
fn browse_lists_exactly_the_unfinished_messages() {
    let mut fixture = create_fixture(json!({}));
    publish_mixed(&mut fixture, 30, 0);
    let key = fixture.subscribe(4);
    let messages = fixture.receive(key);
    fixture.topic.set_ready_count(key, 0, fixture.now);
    fixture.settle(key, &messages[0], Outcome::Requeued { delay: 0 });
    messages[1..].iter().for_each(|message| fixture.settle(key, message, Outcome::Finished));

    let page = fixture.browse(&create_query(Some(CHANNEL)));
    let expected = (0..30).filter(|n| ![19, 29, 8].contains(n)).map(|n| format_body(n, n % 10));
    assert!(
        page.iter()
            .map(|found| found.body.as_slice())
            .eq(Vec::from_iter(expected).iter().map(String::as_bytes))
    );
}
