//! The operations other than delivery that must reach spilled messages.

use nsq_peer::{EditAction, EditCounts};
use nsq_queue::{HandoffTarget, PageToken, Route, SECOND, SearchQuery};
use nsq_settings::Filter;
use serde_json::{Value, json};

use super::{DelayModel, HOUR, create_model};
use crate::fixture::{CHANNEL, Fixture};
use crate::link::Link;

#[test]
fn empty_drops_exactly_the_messages_before_its_cutoff() {
    let mut model = create_model(1);
    model.publish_scattered(1000, HOUR..2 * HOUR);
    model.due_times.clear();
    let cutoff_time = model.fixture.now.wall;
    model.publish_scattered(1000, HOUR..2 * HOUR);
    model.fixture.desired.channels[0].empty_cutoff_time = cutoff_time;
    model.fixture.reconcile();
    model.fixture.restart();
    assert_eq!(model.fixture.collect_channel_stats().deferred, 1000);
    model.assert_delivers_on_time(HOUR / 10);
}

#[test]
fn first_channel_inherits_the_messages_that_match_its_filter() {
    let settings = json!({ "filter": [{ "matches": r#""odd":1"# }] });
    let mut model = DelayModel::new(Fixture::new(1, json!({}), settings));
    let channels = std::mem::take(&mut model.fixture.desired.channels);
    model.fixture.reconcile();
    model.publish_scattered(2000, HOUR..2 * HOUR);
    model.due_times.retain(|number, _| number % 2 == 1);
    model.fixture.desired.channels = channels;
    model.fixture.reconcile();
    assert_eq!(model.fixture.topic.collect_stats().depth, 0);
    model.assert_delivers_on_time(HOUR / 10);
    assert_eq!(model.fixture.collect_channel_stats().counters.filtered, 1000);
}

#[test]
fn size_limit_drops_the_messages_that_are_due_first() {
    let mut model = create_model(1);
    model.publish_scattered(2000, HOUR..2 * HOUR);
    let settings = json!({ "limits": { "maxSize": "32Ki", "whenFull": "DropOldest" } });
    model.fixture.desired.settings = serde_json::from_value(settings).unwrap();
    model.fixture.reconcile();
    // Compaction changes the messages' estimated sizes.
    model.fixture.advance_clock(20 * SECOND);
    let stats = model.fixture.collect_channel_stats();
    assert!((400..600).contains(&stats.deferred), "{}", stats.deferred);
    let mut due_times: Vec<_> = model.due_times.values().copied().collect();
    due_times.sort_unstable();
    model.due_times.retain(|_, time| *time >= due_times[stats.counters.dropped as usize]);
    model.assert_delivers_on_time(HOUR / 10);
}

fn create_query(filter: Value, limit: usize) -> SearchQuery {
    let filter = Filter::new(&serde_json::from_value::<Vec<_>>(filter).unwrap()).unwrap();
    let channel = Some(CHANNEL.to_owned());
    SearchQuery {
        channel,
        id: None,
        timestamps: 0..=u64::MAX,
        filter,
        state: None,
        origin: None,
        limit,
    }
}

/// Applies `action` to the messages that match `pattern`, and returns their number.
fn edit_matching(fixture: &mut Fixture, action: EditAction, pattern: &str) -> u64 {
    let query = create_query(json!([{ "matches": pattern }]), usize::MAX);
    let (mut counts, mut next_token) = (EditCounts::default(), Some(PageToken::default()));
    while let Some(token) = next_token {
        next_token =
            fixture.topic.edit_messages(action, &query, token, &mut counts, fixture.now).unwrap();
    }
    fixture.topic.save_changes(fixture.now).unwrap();
    counts.edited
}

#[test]
fn spilled_messages_can_be_deleted_and_made_due() {
    let mut model = create_model(1);
    model.publish_scattered(2000, HOUR..2 * HOUR);
    model.fixture.advance_clock(SECOND);
    assert_eq!(edit_matching(&mut model.fixture, EditAction::Delete, r#"7,"odd""#), 200);
    model.due_times.retain(|number, _| number % 10 != 7);
    assert_eq!(edit_matching(&mut model.fixture, EditAction::Retry, r#""n":1234,"#), 1);
    model.due_times.insert(1234, 0);
    model.fixture.restart();
    model.assert_delivers_on_time(HOUR / 10);
}

#[test]
fn only_an_edit_of_spilled_messages_needs_a_flush_between_its_batches() {
    let mut model = create_model(1);
    model.publish_scattered(2000, HOUR..2 * HOUR);
    model.fixture.publish(vec![r#"{"queued":1}"#.to_owned(); 10], 0);
    model.fixture.advance_clock(SECOND);
    assert_eq!(edit_matching(&mut model.fixture, EditAction::Delete, "queued"), 10);
    assert!(!model.fixture.topic.has_unflushed_spill());

    assert_eq!(edit_matching(&mut model.fixture, EditAction::Delete, r#"7,"odd""#), 200);
    assert!(model.fixture.topic.has_unflushed_spill());
    model.fixture.advance_clock(SECOND);
    assert!(!model.fixture.topic.has_unflushed_spill());
}

#[test]
fn browse_finds_every_spilled_message() {
    let mut model = create_model(1);
    model.publish_scattered(2000, SECOND..20 * SECOND);
    let key = model.fixture.subscribe(100);
    model.fixture.advance_clock(5 * SECOND);
    let finished = model.fixture.consume(key);
    model.assert_are_due(&finished);

    let query = create_query(json!([]), usize::MAX);
    let (mut page, mut next_token) = (Vec::new(), Some(PageToken::default()));
    while let Some(token) = next_token {
        next_token =
            model.fixture.topic.browse(&query, token, &mut page, model.fixture.now).unwrap();
    }
    let get_number = |body| serde_json::from_slice::<Value>(body).unwrap()["n"].as_u64();
    let mut numbers: Vec<_> = page.iter().filter_map(|found| get_number(&found.body)).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(model.due_times.into_keys()));
}

#[test]
fn handoff_moves_spilled_messages_with_their_due_times() {
    let mut model = create_model(1);
    model.fixture.desired.routing.route = Route::ThroughHub;
    model.fixture.desired.routing.cursor_target = HandoffTarget::AnyOtherHub;
    model.fixture.reconcile();
    model.publish_scattered(2000, HOUR..2 * HOUR);
    assert!(model.fixture.topic.find_handed_off_position() < model.fixture.topic.log_end());

    let mut hub = Fixture::new(2, json!({}), json!({}));
    (hub.desired.routing.ordinal, hub.now) = (Some(0), model.fixture.now);
    hub.reconcile();
    let mut link = Link::new(&mut model.fixture, hub, false);
    link.exchange_frames(&mut model.fixture);
    link.disconnect(&mut model.fixture);
    assert_eq!(model.fixture.topic.find_handed_off_position(), model.fixture.topic.log_end());
    model.fixture.assert_drained_and_compacted();
    DelayModel { fixture: link.hub, ..model }.assert_delivers_on_time(HOUR / 10);
}

#[test]
fn priority_channel_delivers_spilled_messages_on_time() {
    let settings = json!({ "priority": { "key": "/priority" } });
    let mut model = DelayModel::new(Fixture::new(1, json!({}), settings));
    model.publish_scattered(2000, SECOND..3 * SECOND);
    model.assert_delivers_on_time(SECOND / 2);
}

#[test]
fn ordered_channel_delivers_more_overdue_messages_than_its_sequencer_takes_in_due_order() {
    let mut model = DelayModel::new(Fixture::new(1, json!({}), json!({ "ordering": {} })));
    let key = model.fixture.subscribe(10);
    model.publish_scattered(18_000, 2 * SECOND..4 * SECOND);
    // These are still in memory when they become due, behind the spilled ones.
    model.fixture.advance_clock(5 * SECOND);
    model.publish_scattered(5, 1..2);
    let messages = model.fixture.consume(key);
    model.assert_are_due(&messages);
    model.fixture.assert_drained_and_compacted();
}
