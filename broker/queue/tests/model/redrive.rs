//! Redrive of messages from a dead-letter topic.

use std::collections::BTreeMap;

use nsq_peer::{EditAction, EditCounts, MessageState, Outcome, Settlement};
use nsq_queue::{
    DesiredChannel, EditError, HandoffTarget, MILLISECOND, Nanos, PageToken, RedriveError, Route,
    Routing, SECOND, SearchQuery,
};
use serde_json::json;

use crate::fixture::{CHANNEL, Fixture, MAX_DEFERRED, Message, create_query};
use crate::for_each_seed;
use crate::link::Link;

const DAY: Nanos = 24 * 3600 * SECOND;
const SOURCES: [&str; 2] = ["a", "b"];

/// A dead-letter topic and its expected contents: each message's source topic and original id, by
/// message number.
struct DeadLetterModel {
    fixture: Fixture,
    expected: BTreeMap<u64, (&'static str, u64)>,
    /// Those that were read, and are still redrivable.
    read: BTreeMap<u64, (&'static str, u64)>,
    last_number: u64,
}

impl DeadLetterModel {
    fn new(seed: u64, channel: serde_json::Value) -> Self {
        Self {
            fixture: Fixture::new(seed, json!({}), channel),
            expected: BTreeMap::new(),
            read: BTreeMap::new(),
            last_number: 0,
        }
    }

    /// Fails `count` messages in the source topic `name` and moves them to the dead-letter topic.
    fn add_dead_letters(&mut self, source: &mut Fixture, name: &'static str, count: u64) {
        let numbers = self.last_number + 1..=self.last_number + count;
        self.last_number += count;
        source.publish(numbers.map(|n| json!({ "n": n, "k": n % 2 }).to_string()), 0);
        let consumer = source.subscribe(count);
        for message in source.receive(consumer) {
            self.expected.insert(message.get_number("n"), (name, message.id));
            source.settle(consumer, &message, Outcome::Requeued { delay: 0 });
        }
        source.topic.unsubscribe(consumer, source.now);
        source.move_dead_letters(name, &mut self.fixture);
    }

    fn redrive(&mut self, name: &str, id: Option<u64>) -> u64 {
        let fixture = &mut self.fixture;
        let (mut redrive, mut count) = (fixture.topic.begin_redrive(name, CHANNEL, id), 0);
        while let Some(batch) = fixture.topic.read_redrive_batch(&mut redrive, fixture.now).unwrap()
        {
            count += batch.count();
            // The flush of the other topic takes time, in which delay queues may spill.
            fixture.advance_clock(2 * MILLISECOND);
            fixture.topic.remove_dead_letters(&batch, fixture.now);
        }
        let is_redriven = |_: &u64, origin: &mut (&str, u64)| {
            origin.0 == name && id.is_none_or(|id| id == origin.1)
        };
        let read_count = self.read.extract_if(.., is_redriven).count();
        assert_eq!((self.expected.extract_if(.., is_redriven).count() + read_count) as u64, count);
        count
    }

    /// Finishes every dead letter, as an archiver does.
    fn read_all(&mut self) {
        let consumer = self.fixture.subscribe(100);
        assert_eq!(self.fixture.consume(consumer).len(), self.expected.len());
        self.fixture.topic.unsubscribe(consumer, self.fixture.now);
        self.read.append(&mut self.expected);
    }

    fn assert_delivers_remaining(&mut self, received: Vec<Message>) {
        let consumer = self.fixture.subscribe(100);
        let messages = received.into_iter().chain(self.fixture.consume(consumer));
        let mut numbers: Vec<_> = messages.map(|message| message.get_number("n")).collect();
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(self.expected.keys().copied()));
        self.fixture.advance_clock(8 * DAY);
        self.fixture.assert_drained_and_compacted();
    }
}

fn create_source(seed: u64) -> Fixture {
    Fixture::new(seed, json!({}), json!({ "deadLetter": { "maxAttempts": 1 } }))
}

#[test]
fn redrive_removes_only_the_selected_messages() {
    for_each_seed(20, |seed| {
        let (mut model, mut source) = (DeadLetterModel::new(seed, json!({})), create_source(!seed));
        for _ in 0..100 {
            let rng = &mut model.fixture.rng;
            let (name, count) = (rng.choice(SOURCES).unwrap(), rng.u64(1..20));
            match rng.u8(..12) {
                0..5 => model.add_dead_letters(&mut source, name, count),
                5..9 => {
                    let mut expected = model
                        .read
                        .values()
                        .chain(model.expected.values())
                        .copied()
                        .collect::<Vec<_>>()
                        .into_iter();
                    let chosen =
                        if count < 7 { expected.next_back() } else { rng.choice(expected) };
                    chosen.into_iter().for_each(|(name, id)| _ = model.redrive(name, Some(id)));
                }
                9 => _ = model.redrive(name, None),
                10 => {
                    let fixture = &mut model.fixture;
                    let consumer = fixture.subscribe(count);
                    let messages = fixture.receive(consumer);
                    fixture.topic.set_ready_count(consumer, 0, fixture.now);
                    for message in messages {
                        let (number, origin) = model.expected.pop_first().unwrap();
                        assert_eq!(number, message.get_number("n"));
                        model.read.insert(number, origin);
                        fixture.settle(consumer, &message, Outcome::Finished);
                    }
                }
                _ => {
                    model.fixture.advance_clock(SECOND);
                    model.fixture.restart();
                }
            }
            assert_eq!(model.fixture.collect_channel_stats().depth, model.expected.len() as u64);
        }
        model.assert_delivers_remaining(Vec::new());
    });
}

#[test]
fn checkpoints_stay_small_with_many_redrive_gaps() {
    let (mut model, mut source) = (DeadLetterModel::new(1, json!({})), create_source(2));
    for name in SOURCES.into_iter().cycle().take(7000) {
        model.add_dead_letters(&mut source, name, 1);
    }
    assert_eq!(model.redrive("a", None), 3500);
    model.fixture.advance_clock(SECOND);
    let initial_size = model.fixture.sum_file_sizes(".state");
    model.add_dead_letters(&mut source, "a", 1);
    model.fixture.advance_clock(SECOND / 4);
    assert!(model.fixture.sum_file_sizes(".state") - initial_size < 80 << 10);
    model.assert_delivers_remaining(Vec::new());
}

#[test]
fn redrive_searches_a_delay_index_that_exceeds_the_deferred_quota() {
    let (mut model, mut source) = (DeadLetterModel::new(1, json!({})), create_source(2));
    let consumer = model.fixture.subscribe(100);
    for name in SOURCES.into_iter().cycle().take(3 * MAX_DEFERRED as usize / 100) {
        model.add_dead_letters(&mut source, name, 50);
        model.add_dead_letters(&mut source, "c", 50);
        for message in model.fixture.receive(consumer) {
            model.fixture.settle(consumer, &message, Outcome::Requeued { delay: DAY });
        }
        model.fixture.advance_clock(2 * MILLISECOND);
    }
    model.fixture.topic.unsubscribe(consumer, model.fixture.now);
    assert_eq!(model.fixture.collect_channel_stats().deferred, 3 * MAX_DEFERRED);

    assert_eq!(model.redrive("b", Some(model.expected[&101].1)), 1);
    assert_eq!([model.redrive("a", None), model.redrive("a", None)], [3750, 0]);
    model.fixture.advance_clock(SECOND);
    model.fixture.restart();
    assert_eq!(model.redrive("c", None), 7500);
    model.fixture.advance_clock(DAY);
    model.assert_delivers_remaining(Vec::new());
}

#[test]
fn only_single_removals_behind_a_redrivable_dead_letter_are_limited() {
    let (mut model, mut source) = (DeadLetterModel::new(1, json!({})), create_source(2));
    model.add_dead_letters(&mut source, "a", 1);
    model.fixture.advance_clock(SECOND);
    let query = SearchQuery { timestamps: model.fixture.now.wall..=u64::MAX, ..create_query(None) };
    (0..51).for_each(|_| model.add_dead_letters(&mut source, "b", 1000));
    model.read_all();
    let first_messages =
        SearchQuery { limit: 50_000, timestamps: query.timestamps.clone(), ..create_query(None) };
    assert_eq!(model.fixture.edit(EditAction::Delete, &first_messages).edited, 50_000);
    model.read.retain(|number, _| !(2..=50_001).contains(number));

    let Fixture { topic, now, .. } = &mut model.fixture;
    let (mut counts, mut result) = (EditCounts::default(), Ok(Some(PageToken::default())));
    while let Ok(Some(token)) = result {
        result = topic.edit_messages(EditAction::Delete, &query, token, &mut counts, *now);
    }
    std::assert_matches!((result, counts.edited), (Err(EditError::LedgerFull), 0));
    let mut redrive = topic.begin_redrive("a", CHANNEL, Some(model.read[&1].1));
    std::assert_matches!(
        topic.read_redrive_batch(&mut redrive, *now),
        Err(RedriveError::LedgerFull)
    );

    assert_eq!(model.redrive("b", None), 1000);
    assert_eq!(model.redrive("a", Some(model.read[&1].1)), 1);
}

#[test]
fn deletion_of_more_dead_letters_than_the_ledger_holds_succeeds_from_the_oldest() {
    let (mut model, mut source) = (DeadLetterModel::new(1, json!({})), create_source(2));
    (0..52).for_each(|_| model.add_dead_letters(&mut source, "a", 1000));
    assert_eq!(model.fixture.edit(EditAction::Delete, &create_query(None)).edited, 52_000);
    model.fixture.assert_drained_and_compacted();
}

#[test]
fn deletion_during_a_move_duplicates_no_other_dead_letter() {
    let (mut source, mut destination) = (create_source(1), Fixture::new(2, json!({}), json!({})));
    source.publish((0..5).map(|n| json!({ "n": n }).to_string()), 0);
    let consumer = source.subscribe(5);
    let first_id = source.receive(consumer)[0].id;
    let requeue = Settlement { first_id, count: 5, outcome: Outcome::Requeued { delay: 0 } };
    source
        .topic
        .settle_deliveries(consumer, &[requeue], source.now, |_, _| panic!("not in flight"));

    let batch = source.topic.read_dead_letters("a", CHANNEL).unwrap();
    destination.topic.publish_dead_letters(&batch, destination.now).unwrap();
    let query = SearchQuery { id: Some(first_id + 2), ..create_query(Some(CHANNEL)) };
    assert_eq!(source.edit(EditAction::Delete, &query).edited, 1);
    source.topic.remove_dead_letters(&batch, source.now);

    source.move_dead_letters("a", &mut destination);
    assert_eq!(destination.collect_channel_stats().depth, 5);
    assert_eq!(source.collect_channel_stats().counters.dead_lettered, 4);
}

#[test]
fn lagging_key_does_not_redeliver_redriven_messages() {
    let mut model = DeadLetterModel::new(1, json!({ "ordering": { "key": "/k" } }));
    model.add_dead_letters(&mut create_source(2), "a", 1500);
    for number in [1001, 1500] {
        model.redrive("a", Some(model.expected[&number].1));
    }
    model.add_dead_letters(&mut create_source(3), "b", 10);
    let consumer = model.fixture.subscribe(10);
    let received = model.fixture.receive(consumer);
    model.fixture.topic.set_ready_count(consumer, 0, model.fixture.now);
    received.iter().for_each(|message| model.fixture.settle(consumer, message, Outcome::Finished));
    model.assert_delivers_remaining(received);
}

#[test]
fn dead_letter_expires_a_week_after_it_is_read_and_never_before() {
    let (mut model, mut source) = (DeadLetterModel::new(1, json!({})), create_source(2));
    SOURCES.into_iter().for_each(|name| model.add_dead_letters(&mut source, name, 200));
    model.fixture.advance_clock(400 * DAY);
    model.read_all();
    model.add_dead_letters(&mut source, "b", 3);
    model.fixture.advance_clock(7 * DAY - SECOND);
    model.fixture.restart();
    assert_eq!([model.redrive("a", None), model.redrive("a", None)], [200, 0]);

    model.fixture.advance_clock(DAY / 12);
    model.read.clear();
    assert_eq!(model.redrive("b", None), 3);
    model.fixture.assert_drained_and_compacted();
}

#[test]
fn dead_letter_that_a_reader_requeues_is_redriven_once() {
    let mut model = DeadLetterModel::new(1, json!({}));
    model.add_dead_letters(&mut create_source(2), "a", 2);
    let consumer = model.fixture.subscribe(2);
    assert_eq!(model.fixture.receive(consumer).len(), 2);
    assert_eq!(model.redrive("a", None), 2);
    model.fixture.advance_clock(SECOND);
    model.fixture.restart();
    assert_eq!(model.redrive("a", None), 0);
}

#[test]
fn dead_letter_that_one_of_two_channels_defers_is_redriven_once() {
    let mut model = DeadLetterModel::new(1, json!({}));
    let fixture = &mut model.fixture;
    fixture
        .desired
        .channels
        .push(DesiredChannel { name: "archive".to_owned(), ..Default::default() });
    fixture.reconcile();
    model.add_dead_letters(&mut create_source(2), "a", 1);
    let consumer = model.fixture.subscribe(1);
    let message = model.fixture.receive(consumer).remove(0);
    model.fixture.settle(consumer, &message, Outcome::Requeued { delay: DAY });

    assert_eq!(model.redrive("a", None), 1);
    model.fixture.advance_clock(SECOND);
    assert_eq!(model.fixture.topic.count_unfinished(), 0);
    assert_eq!(model.redrive("a", None), 0);
}

#[test]
fn deleted_dead_letter_is_not_redriven() {
    for is_read in [false, true] {
        let mut model = DeadLetterModel::new(1, json!({}));
        model.add_dead_letters(&mut create_source(2), "a", 3);
        let query = SearchQuery { id: Some(model.expected[&2].1), ..create_query(None) };
        if is_read {
            model.read_all();
        }
        let expected_state = if is_read { MessageState::Retained } else { MessageState::Waiting };
        assert_eq!(model.fixture.browse(&query)[0].state, expected_state);
        assert_eq!(model.fixture.edit(EditAction::Delete, &query).edited, 1);
        assert!(model.fixture.browse(&query).is_empty());
        _ = (model.expected.remove(&2), model.read.remove(&2));
        assert_eq!(model.redrive("a", None), 2);
        model.fixture.assert_drained_and_compacted();
    }
}

#[test]
fn decommissioning_moves_what_is_redrivable() {
    let mut model = DeadLetterModel::new(1, json!({}));
    model.add_dead_letters(&mut create_source(2), "a", 3);
    model.read_all();
    assert_eq!(model.redrive("a", Some(model.read[&2].1)), 1);
    let mut hub = Fixture::new(3, json!({}), json!({}));
    hub.desired.routing.ordinal = Some(0);
    hub.reconcile();
    model.fixture.desired.routing = Routing {
        route: Route::ThroughHub,
        cursor_target: HandoffTarget::AnyOtherHub,
        ..Routing::default()
    };
    model.fixture.reconcile();
    let mut link = Link::new(&mut model.fixture, hub, false);
    link.exchange_frames(&mut model.fixture);
    assert_eq!(model.fixture.topic.count_unfinished(), 0);
    model.fixture = link.hub;
    model.fixture.advance_clock(DAY);
    assert_eq!(model.redrive("a", None), 2);
}
