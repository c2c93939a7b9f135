//! Decides which messages are handed off, and when.

use std::io;
use std::sync::Arc;

use super::{Payload, UnackedBatch};
use crate::channel::{Channel, DirectCandidate};
use crate::cursor::DelayKey;
use crate::cursor_set::CursorSet;
use crate::dedup_window::DedupWindow;
use crate::due::Due;
use crate::queue::Queue;
use crate::range::ScheduledRange;
use crate::topic_log::TopicLog;
use crate::{
    CursorId, HandoffTarget, HubLink, MILLISECOND, NEVER, Nanos, Now, Route, Routing, TOPIC_CURSOR,
};

/// The most deduplication keys in one batch.
const MAX_KEYS_PER_BATCH: usize = 1024;

/// The keys of a batch share one time, which extends their windows by less than this.
const MAX_KEY_TIME_SPREAD: Nanos = 100 * MILLISECOND;

/// The parts of a topic that a handoff takes its batches from.
pub(crate) struct SendContext<'a> {
    pub cursors: &'a mut CursorSet,
    pub log: &'a mut TopicLog,
    pub dedup_window: &'a mut DedupWindow,
    pub routing: &'a Routing,
    pub link: HubLink,
    pub now: Now,
}

/// The messages that a queue would hand off next.
struct Candidate {
    messages: ScheduledRange,
    source: CandidateSource,
}

enum CandidateSource {
    Backlog,
    DelayQueue(DelayKey),
    InFlight(DirectCandidate),
}

/// Returns the time at which the due messages of `queue` should be handed off.
pub(super) fn find_handoff_time(queue: &Queue, routing: &Routing, now: Now) -> Nanos {
    if routing.get_target(queue.id()) == HandoffTarget::None {
        return NEVER;
    }
    if routing.route.hands_off_all()
        && queue.as_channel().is_some_and(Channel::has_direct_candidate)
    {
        return now.monotonic;
    }
    if routing.route == Route::ThroughHub
        && queue.as_channel().is_some_and(Channel::has_limited_deliveries)
    {
        return NEVER;
    }
    let Some(oldest_timestamp) = queue.cursor().estimate_oldest_available(now) else {
        return NEVER;
    };
    match (routing.route, queue.as_channel()) {
        (Route::DirectFor(max_age), Some(channel)) if channel.has_ready_client() => {
            let max_age = channel.compute_handoff_age(max_age, now.monotonic);
            now.monotonic + max_age.saturating_sub(now.wall.abs_diff(oldest_timestamp))
        }
        _ => now.monotonic,
    }
}

/// Takes the next batch from the cursors `eligible_ids`, which must be sorted.
///
/// Cursors that have the same messages next share one batch, so that the bodies are sent once. The
/// cursors that are furthest behind go first, and so catch up with the others. With
/// `may_prefetch`, a channel whose clients will soon receive the messages prefetches them locally.
pub(super) fn take_next_batch(
    eligible_ids: &[CursorId],
    may_prefetch: bool,
    context: &mut SendContext,
) -> io::Result<Option<UnackedBatch>> {
    let SendContext { cursors, log, dedup_window, routing, link, now } = context;
    if eligible_ids.contains(&TOPIC_CURSOR)
        && let Some(keys) = dedup_window.pop_batch(MAX_KEYS_PER_BATCH, MAX_KEY_TIME_SPREAD)
    {
        let (cursor_ids, direct_handoffs) = Default::default();
        return Ok(Some(UnackedBatch {
            payload: Payload::Keys(keys),
            cursor_ids,
            direct_handoffs,
        }));
    }
    let mut candidates = Vec::new();
    for queue in cursors.iter_mut().filter(|queue| eligible_ids.binary_search(&queue.id()).is_ok())
    {
        if let Some(candidate) = peek_candidate(queue, log, routing, *link, *now)? {
            candidates.push((queue, candidate));
        }
    }
    let earliest = candidates.iter().map(|(_, candidate)| candidate.messages).min_by_key(
        |ScheduledRange { range, .. }| (range.position(), range.messages.first_id, range.count()),
    );
    let Some(messages) = earliest else { return Ok(None) };

    let should_prefetch = |queue: &Queue, source: &CandidateSource| {
        may_prefetch
            && matches!(source, CandidateSource::Backlog)
            && (queue.as_channel()).is_some_and(|channel| {
                channel.should_prefetch_locally(*link, &messages.range, now.monotonic)
            })
    };
    let mut bodies: Option<Arc<[u8]>> = None;
    if candidates.iter().any(|(queue, candidate)| should_prefetch(queue, &candidate.source)) {
        bodies = log.read_bodies(&messages.range)?.map(|bodies| bodies.0.into());
    }

    let (mut cursor_ids, mut direct_handoffs) = (Vec::new(), Vec::new());
    let count = messages.range.count();
    for (queue, Candidate { messages: ScheduledRange { due, mut range }, source }) in candidates {
        if (ScheduledRange { due, range: range.take_front(count) }) != messages {
            continue;
        }
        if let Some(bodies) = bodies.as_ref().filter(|_| should_prefetch(queue, &source))
            && let Some(channel) = queue.as_channel_mut()
        {
            let handoff =
                channel.begin_local_prefetch(*link, messages.range.messages, bodies.clone());
            direct_handoffs.extend(handoff);
        }
        match source {
            CandidateSource::Backlog => queue.take_next(count, log, *now),
            CandidateSource::DelayQueue(key) => _ = queue.cursor_mut().take_delayed(key, count),
            CandidateSource::InFlight(candidate) => direct_handoffs.extend(
                queue
                    .as_channel_mut()
                    .map(|channel| channel.begin_direct_handoff(candidate, count)),
            ),
        }
        queue.cursor_mut().release_messages(messages.range.messages);
        cursor_ids.push(queue.id());
    }
    Ok(Some(UnackedBatch { payload: Payload::Messages(messages), cursor_ids, direct_handoffs }))
}

/// Deferred messages and dead letters are handed off at once, and others at their handoff time.
fn peek_candidate(
    queue: &mut Queue,
    log: &mut TopicLog,
    routing: &Routing,
    link: HubLink,
    now: Now,
) -> io::Result<Option<Candidate>> {
    if routing.route.hands_off_all()
        && let Some(direct) =
            queue.as_channel().and_then(|channel| channel.find_direct_candidate(link))
    {
        let messages = ScheduledRange { due: Due::IMMEDIATELY, range: direct.range };
        return Ok(Some(Candidate { messages, source: CandidateSource::InFlight(direct) }));
    }
    queue.cursor_mut().promote_due(now.monotonic);
    queue.cursor_mut().load_first_delayed(log)?;
    let undelivered = queue.peek_next(log, now)?;
    let is_handoff_due = find_handoff_time(queue, routing, now) <= now.monotonic;
    let (cursor, delay_queue) = (queue.cursor(), queue.cursor().delay_queue());
    let delayed =
        delay_queue.peek_due().filter(|_| is_handoff_due).or(delay_queue.peek_last_not_due());
    let range = delayed.map(|entry| entry.range).or(undelivered.filter(|_| is_handoff_due));
    let Some(range) = range else { return Ok(None) };
    let delay_key = delayed.map(|entry| entry.key);
    let due = match delay_key {
        // A delay would let the later messages of an ordered key overtake this one at the hub.
        Some(key) if !cursor.is_outstanding(range.messages.first_id) => key.due(),
        _ => Due::IMMEDIATELY,
    };
    let source = delay_key.map_or(CandidateSource::Backlog, CandidateSource::DelayQueue);
    Ok(Some(Candidate { messages: ScheduledRange { due, range }, source }))
}
