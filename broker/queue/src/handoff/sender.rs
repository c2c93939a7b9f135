use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::task::Waker;

use nsq_peer::{
    DirectDelivery, Handoff, HandoffBatch, HandoffCursor, HandoffOptions, MessageFailure,
};

use super::batch_selection::{SendContext, find_handoff_time, take_next_batch};
use super::link_affinity::LinkAffinity;
use super::stream::Stream;
use super::{HubLink, LinkPriority, POLL_TIMEOUT, Payload, UnackedBatch};
use crate::block::DedupEntry;
use crate::cursor_set::CursorSet;
use crate::due::Due;
use crate::queue::Queue;
use crate::range::{Relocation, ScheduledRange, StoredRange};
use crate::{
    CursorId, HandoffTarget, MILLISECOND, NEVER, Nanos, Now, Route, Routing, TOPIC_CURSOR,
};

/// A frame ends once its batches reach this size.
const MAX_FRAME_BYTES: usize = 256 << 10;

/// How long to send nothing to a hub after a rejection or a read error.
const RETRY_BACKOFF: Nanos = 250 * MILLISECOND;

/// While no publisher waits for a handoff, a frame that is not full is followed by this pause,
/// so that a hub commits many single publishes together.
const LINGER_INTERVAL: Nanos = 4 * MILLISECOND;

/// A cursor with this many messages does not wait for [`LINGER_INTERVAL`].
const MAX_LINGERING_COUNT: u64 = 256;

/// The capacity for what a frame has besides its batches, so that it is rarely reallocated.
const FRAME_OVERHEAD_BYTES: usize = 512;

/// The sending side of handoff: one stream for each hub. Each link polls for a frame when it can
/// send one.
#[derive(Debug)]
pub(crate) struct HandoffSender {
    /// By the hub's ordinal.
    streams: BTreeMap<u32, Stream>,
    random: fastrand::Rng,
    affinity: LinkAffinity,
    has_pending_messages: bool,
    /// From when an outranked link takes messages too. [`NEVER`] unless one has left some waiting.
    priority_deadline: Nanos,
    /// When the last frame was sent, unless it was full.
    partial_frame_time: Option<Nanos>,
    /// The size of the previous frame's batches, as an estimate for the next.
    last_batches_len: usize,
    acked_count: u64,
    rejection_count: u64,
}

impl HandoffSender {
    /// Creates a sender whose stream ids come from `random`.
    pub fn new(random: fastrand::Rng) -> Self {
        Self {
            streams: BTreeMap::new(),
            random,
            affinity: LinkAffinity::default(),
            has_pending_messages: false,
            priority_deadline: NEVER,
            partial_frame_time: None,
            last_batches_len: 0,
            acked_count: 0,
            rejection_count: 0,
        }
    }

    /// Whether some messages should be handed off, and no link has taken them yet.
    pub fn has_pending_messages(&self) -> bool {
        self.has_pending_messages
    }

    /// Whether no message waits for a link or for an acknowledgement.
    pub fn is_idle(&self, cursors: &CursorSet, routing: &Routing, now: Now) -> bool {
        self.iter_batches().next().is_none()
            && !(self.has_pending_messages && has_due_messages(cursors, routing, now))
    }

    /// The number of messages that hubs have acknowledged.
    pub fn acked_count(&self) -> u64 {
        self.acked_count
    }

    /// The number of rejections.
    pub fn rejection_count(&self) -> u64 {
        self.rejection_count
    }

    /// Iterates over all unacknowledged messages.
    pub fn iter_unacked(&self) -> impl Iterator<Item = StoredRange> {
        self.iter_batches().filter_map(|batch| Some(batch.messages()?.range))
    }

    /// Iterates over the unacknowledged messages of the cursor `id`.
    pub fn iter_unacked_of(&self, id: CursorId) -> impl Iterator<Item = ScheduledRange> {
        let batches = self.iter_batches().filter(move |batch| batch.cursor_ids.contains(&id));
        batches.filter_map(UnackedBatch::messages)
    }

    /// Counts the unacknowledged messages of the cursor `id`.
    pub fn count_unacked(&self, id: CursorId) -> u64 {
        self.iter_unacked_of(id).map(|messages| messages.range.count()).sum()
    }

    /// Iterates over the unacknowledged deduplication keys.
    pub fn iter_unacked_keys(&self) -> impl Iterator<Item = DedupEntry> {
        let batches = self.iter_batches().filter_map(|batch| match &batch.payload {
            Payload::Keys(keys) => Some(keys.iter()),
            Payload::Messages(_) => None,
        });
        batches.flatten()
    }

    /// Returns the earliest future time at which a backoff or a timeout expires.
    pub fn find_deadline(&self, route: Route, now: Nanos) -> Nanos {
        let streams = self.streams.values();
        let times =
            streams.flat_map(|stream| [stream.backoff_end(), stream.get_ack_deadline(route)]);
        times
            .chain([self.priority_deadline, self.get_linger_end(route, || 0)])
            .filter(|time| *time > now)
            .min()
            .unwrap_or(NEVER)
    }

    /// Wakes the links if `queue` has messages to hand off now. Returns when to dispatch it again.
    pub fn wake_or_schedule(&mut self, queue: &Queue, routing: &Routing, now: Now) -> Nanos {
        let mut time = find_wake_time(queue, routing, now);
        if time != NEVER {
            time = time.max(self.get_linger_end(routing.route, || queue.cursor().waiting_count()));
        }
        if time > now.monotonic {
            return time;
        }
        self.has_pending_messages = true;
        match self.affinity.select_hub(now.monotonic).and_then(|hub| self.streams.get_mut(&hub)) {
            Some(stream) if stream.get_effective_priority(now.monotonic).is_some() => {
                stream.wake();
                // A busy link's socket may be full. An idle one is not worth a timer.
                if !stream.batches().is_empty() {
                    return now.monotonic + POLL_TIMEOUT;
                }
            }
            _ => self.wake_links(),
        }
        NEVER
    }

    /// Wakes all links. The first to poll takes all messages, so a random order spreads the load.
    pub fn wake_links(&mut self) {
        let first_index = self.random.usize(..self.streams.len().max(1));
        self.streams.values_mut().skip(first_index).for_each(Stream::wake);
        self.streams.values_mut().take(first_index).for_each(Stream::wake);
    }

    /// Sets the priority of `link`, or `None` once it has closed.
    pub fn set_link_priority(&mut self, link: HubLink, priority: Option<LinkPriority>) {
        self.get_stream(link.hub).set_priority(link.connection_id, priority);
    }

    /// Returns the route by which to dispatch: `route`, unless only quiescing shards could own its
    /// direct deliveries.
    pub fn restrict_route(&self, route: Route) -> Route {
        let find_max_priority = || self.streams.values().filter_map(Stream::priority).max();
        match route {
            Route::DirectWithHandoff if find_max_priority() == Some(LinkPriority::Quiescing) => {
                Route::ThroughHub
            }
            route => route,
        }
    }

    /// Registers the task of `link`, and returns whether it may send.
    pub fn register_link(&mut self, link: HubLink, waker: &Waker, now: Nanos) -> bool {
        self.get_stream(link.hub).register_connection(link.connection_id, waker, now)
    }

    /// Removes the batches of one stream whose ack timeout has expired, if `hub` is not stalled and
    /// may have them instead. The caller must requeue them.
    pub fn take_timed_out(
        &mut self,
        hub: u32,
        routing: &Routing,
        now: Nanos,
    ) -> Option<VecDeque<UnackedBatch>> {
        let is_target = routing.is_in_target(hub, routing.ingress_target)
            || routing.is_in_target(hub, routing.cursor_target);
        if !is_target || self.get_stream(hub).is_stalled(now) {
            return None;
        }
        let stream = self
            .streams
            .values_mut()
            .find(|stream| stream.get_ack_deadline(routing.route) <= now)?;
        stream.restart(self.random.u64(..), NEVER);
        Some(stream.take_batches())
    }

    /// Revokes the direct handoffs of the batches that must be sent to `hub` again. Returns whether
    /// there were any, in which case the caller must dispatch.
    pub fn revoke_unsent(&mut self, hub: u32, cursors: &mut CursorSet, now: Nanos) -> bool {
        let batches = self.get_stream(hub).iter_unsent_mut();
        batches.fold(false, |is_revoked, batch| {
            batch.revoke_direct_handoffs(cursors, now) | is_revoked
        })
    }

    /// Appends the next [`Handoff`] for the context's link to `output`, if there is anything to send,
    /// and adds to its `options`. Returns when the topic must dispatch again.
    pub fn encode_frame(
        &mut self,
        output: &mut Vec<u8>,
        options: &mut HandoffOptions,
        context: &mut SendContext,
    ) -> Nanos {
        let hub = context.link.hub;
        let stream = self.get_stream(hub);
        let (stream_id, first_sequence) = (stream.id(), stream.next_sequence());
        let (mut batches, now) = (Vec::new(), context.now.monotonic);
        let is_outranked = self.is_outranked(hub, context.routing, now);
        let is_yielding = is_outranked && now < self.priority_deadline;
        let result = self.encode_batches(&mut batches, options, is_yielding, context);
        self.update_priority_deadline(is_outranked, !batches.is_empty(), context);
        let mut deadline = result.unwrap_or_else(|error| {
            tracing::error!(%error, hub, "failed to read the log for a handoff; retrying");
            self.get_stream(hub).back_off(now + RETRY_BACKOFF);
            NEVER
        });
        if batches.is_empty() {
            if self.affinity.record_empty_poll(hub, || has_waiting_messages(context)) {
                self.wake_links();
            }
        } else {
            self.affinity.record_frame(hub, now);
            if batches.len() >= MAX_FRAME_BYTES {
                // The other links take the rest if this frame fills the socket.
                deadline = deadline.min(now + POLL_TIMEOUT);
            }
            self.last_batches_len = batches.len();
            self.partial_frame_time = (batches.len() < MAX_FRAME_BYTES).then_some(now);
            let cursors = context.cursors.iter().map(|queue| {
                HandoffCursor::new(
                    queue.name(),
                    queue.cursor().creation_time(),
                    queue.cursor().empty_cutoff_time(),
                )
            });
            let (cursors, is_fallback) = (cursors.collect(), context.routing.is_fallback);
            let frame =
                Handoff { stream_id, first_sequence, is_fallback, cursors, batches: &batches };
            output.reserve(batches.len() + FRAME_OVERHEAD_BYTES);
            nsq_peer::encode(output, &frame);
        }
        deadline.min(self.find_deadline(context.routing.route, now))
    }

    /// Drops the batches up to `sequence`, which `hub` has flushed. Returns whether the caller must
    /// dispatch, or `None` for an old stream.
    pub fn handle_ack(
        &mut self,
        hub: u32,
        stream_id: u64,
        sequence: u64,
        cursors: &mut CursorSet,
        routing: &Routing,
        now: Nanos,
    ) -> Option<bool> {
        // Only in these cases can a link be waiting for this acknowledgement.
        let has_exclusive_target = [routing.ingress_target, routing.cursor_target]
            .iter()
            .any(|target| !matches!(target, HandoffTarget::AnyOtherHub | HandoffTarget::None));
        if has_exclusive_target || self.get_stream(hub).get_effective_priority(now).is_none() {
            self.wake_links();
        }
        let mut is_deliverable = false;
        for batch in self.get_stream(hub).acknowledge(stream_id, sequence, now)? {
            self.acked_count += batch.messages().map_or(0, |messages| messages.range.count());
            is_deliverable |= batch.complete(cursors, now);
        }
        Some(is_deliverable)
    }

    /// Restarts the stream after a backoff, and returns the batches that the caller must requeue.
    /// Returns `None` for an old stream.
    pub fn handle_rejection(
        &mut self,
        hub: u32,
        stream_id: u64,
        routing: &Routing,
        now: Nanos,
    ) -> Option<VecDeque<UnackedBatch>> {
        if self.get_stream(hub).id() != stream_id {
            return None;
        }
        self.rejection_count += 1;
        let new_id = self.random.u64(..);
        let stream = self.get_stream(hub);
        stream.restart(new_id, now + RETRY_BACKOFF);
        // Batches that no other hub may have stay in the stream, which keeps their order.
        let is_exclusive = |batch: &UnackedBatch| {
            routing.get_target(batch.cursor_ids.first().copied().unwrap_or(TOPIC_CURSOR))
                == HandoffTarget::Only(hub)
        };
        Some(if stream.batches().iter().all(is_exclusive) {
            VecDeque::new()
        } else {
            stream.take_batches()
        })
    }

    /// Removes the cursor `id` from the batches with a timestamp before `cutoff_time`.
    pub fn detach_cursor(&mut self, id: CursorId, cutoff_time: Nanos) {
        self.streams.values_mut().for_each(|stream| stream.detach_cursor(id, cutoff_time));
    }

    /// Points messages at the compacted copies of their blocks.
    pub fn relocate(&mut self, relocation: impl Relocation) {
        self.streams.values_mut().for_each(|stream| stream.relocate(relocation));
    }

    fn get_stream(&mut self, hub: u32) -> &mut Stream {
        self.streams.entry(hub).or_insert_with(|| Stream::new(self.random.u64(..)))
    }

    fn iter_batches(&self) -> impl Iterator<Item = &UnackedBatch> {
        self.streams.values().flat_map(Stream::batches)
    }

    /// Returns the time before which a cursor with `count_messages` messages gets no new frame.
    fn get_linger_end(&self, route: Route, count_messages: impl FnOnce() -> u64) -> Nanos {
        let may_linger =
            matches!(route, Route::DirectFor(_)) && count_messages() < MAX_LINGERING_COUNT;
        self.partial_frame_time.filter(|_| may_linger).map_or(0, |time| time + LINGER_INTERVAL)
    }

    /// Whether another hub should get the messages for [`HandoffTarget::AnyOtherHub`] before `hub`.
    fn is_outranked(&self, hub: u32, routing: &Routing, now: Nanos) -> bool {
        let priority = self.streams[&hub].get_effective_priority(now);
        self.streams.iter().any(|(other, stream)| {
            stream.get_effective_priority(now) > priority
                && routing.is_in_target(*other, HandoffTarget::AnyOtherHub)
        })
    }

    /// Starts [`POLL_TIMEOUT`] after the poll of an outranked link that left messages waiting, and
    /// stops it after the poll of another link that has sent some or left none.
    fn update_priority_deadline(
        &mut self,
        is_outranked: bool,
        has_sent: bool,
        context: &SendContext,
    ) {
        let is_running = self.priority_deadline != NEVER;
        if is_outranked && !is_running && has_waiting_messages(context) {
            self.priority_deadline = context.now.monotonic + POLL_TIMEOUT;
        } else if !is_outranked && is_running && (has_sent || !has_waiting_messages(context)) {
            self.priority_deadline = NEVER;
        }
    }

    /// Whether `hub` may get the messages of the cursor `id` now. If it `is_yielding`, it gets only
    /// those that no other hub may have.
    fn is_eligible(&self, id: CursorId, hub: u32, is_yielding: bool, routing: &Routing) -> bool {
        let target = routing.get_target(id);
        // Batches for another hub must be acknowledged or requeued first, or they could be overtaken.
        let are_others_idle = || {
            self.streams.iter().all(|(other, stream)| *other == hub || stream.batches().is_empty())
        };
        routing.is_in_target(hub, target)
            && if target == HandoffTarget::AnyOtherHub { !is_yielding } else { are_others_idle() }
    }

    /// Encodes batches until the frame or the window is full, or no message is due for handoff.
    /// In the last case it returns when the topic must dispatch again.
    fn encode_batches(
        &mut self,
        output: &mut Vec<u8>,
        options: &mut HandoffOptions,
        is_yielding: bool,
        context: &mut SendContext,
    ) -> io::Result<Nanos> {
        let (hub, mut batch_index) = (context.link.hub, 0);
        let all_ids: Vec<_> = context.cursors.iter().map(Queue::id).collect();
        let eligible_ids: Vec<_> = all_ids
            .iter()
            .copied()
            .filter(|id| self.is_eligible(*id, hub, is_yielding, context.routing))
            .collect();
        // All cursors wait or none, since those that have the same messages share a batch.
        let counts = context.cursors.iter().map(|queue| queue.cursor().waiting_count());
        let linger_end = self.get_linger_end(context.routing.route, || counts.max().unwrap_or(0));
        let is_lingering = context.now.monotonic < linger_end;
        let expected_len = self.last_batches_len;
        let stream = self.get_stream(hub);
        let may_prefetch = context.routing.route == Route::DirectWithHandoff
            && stream.priority() != Some(LinkPriority::Quiescing);
        while output.len() < MAX_FRAME_BYTES {
            if let Some(batch) = stream.peek_unsent() {
                output.reserve(expected_len.saturating_sub(output.len()));
                encode_batch(batch, batch_index, &all_ids, output, options, context)?;
                options.direct_deliveries.extend(batch.direct_handoffs.iter().map(|handoff| {
                    DirectDelivery { batch_index, subscription_id: handoff.subscription_id }
                }));
                batch_index += 1;
                stream.mark_sent();
            } else if stream.is_window_full() || eligible_ids.is_empty() || is_lingering {
                break;
            } else if let Some(batch) = take_next_batch(&eligible_ids, may_prefetch, context)? {
                stream.push(batch);
            } else {
                self.has_pending_messages = false;
                return Ok(find_next_dispatch_time(context));
            }
        }
        Ok(NEVER)
    }
}

/// Returns when `queue` has messages to hand off. Deferred ones are handed off at once.
fn find_wake_time(queue: &Queue, routing: &Routing, now: Now) -> Nanos {
    let has_deferred = queue.cursor().delay_queue().has_not_due()
        && routing.get_target(queue.id()) != HandoffTarget::None;
    if has_deferred { now.monotonic } else { find_handoff_time(queue, routing, now) }
}

fn has_waiting_messages(SendContext { cursors, routing, now, .. }: &SendContext) -> bool {
    has_due_messages(cursors, routing, *now)
}

fn has_due_messages(cursors: &CursorSet, routing: &Routing, now: Now) -> bool {
    cursors.iter().any(|queue| find_wake_time(queue, routing, now) <= now.monotonic)
}

fn find_next_dispatch_time(context: &SendContext) -> Nanos {
    let handoff_times =
        context.cursors.iter().map(|queue| find_handoff_time(queue, context.routing, context.now));
    let future_times = handoff_times.filter(|time| *time > context.now.monotonic);
    future_times.chain(context.cursors.iter().map(Queue::deadline)).fold(NEVER, Nanos::min)
}

/// Reads the bodies of `batch` and encodes it. If they are lost or no cursor needs them, an empty
/// batch takes its sequence number. `all_ids` are the ids of the frame's cursors.
fn encode_batch(
    batch: &UnackedBatch,
    batch_index: u32,
    all_ids: &[CursorId],
    output: &mut Vec<u8>,
    options: &mut HandoffOptions,
    context: &mut SendContext,
) -> io::Result<()> {
    let indexes = batch.cursor_ids.iter().filter_map(|id| all_ids.binary_search(id).ok());
    let cursor_indexes = indexes.map(|index| index as u32).collect();
    let mut encoded = HandoffBatch { cursor_indexes, ..HandoffBatch::default() };
    match &batch.payload {
        Payload::Keys(keys) => encoded.keys = Some(keys.clone().into()),
        Payload::Messages(_) if batch.cursor_ids.is_empty() => {}
        Payload::Messages(ScheduledRange { due, range }) => match context.log.read_range(range)? {
            Some((header, bodies)) => {
                encoded.delay = due.to_delay(context.now.monotonic);
                if let Some(mut origin) = header.origin {
                    // The ledger stays here, so a dead letter without a failure marks a redriven one.
                    let is_redriven =
                        context.cursors.redrives().contains(range.position(), &origin);
                    let failure = origin.failure.take().filter(|_| !is_redriven);
                    options.origin_failures.extend(failure.map(|failure| (batch_index, failure)));
                    encoded.origin = Some(Box::new((*origin).into()));
                }
                if *due == Due::DeadLetter {
                    for &index in &encoded.cursor_indexes {
                        let failures = &context.cursors[all_ids[index as usize]]
                            .cursor()
                            .annotations()
                            .failures;
                        let ids = range.messages.first_id..range.messages.end_id();
                        options.channel_failures.extend(ids.filter_map(|id| {
                            Some((index, MessageFailure { id, failure: failures.get(id)?.clone() }))
                        }));
                    }
                }
                encoded.messages = range.messages.to_batch(bodies.0);
            }
            None => {
                for id in &batch.cursor_ids {
                    context
                        .cursors
                        .get_mut(*id)
                        .into_iter()
                        .for_each(|queue| queue.record_lost(range.count()));
                }
            }
        },
    }
    nsq_peer::encode(output, &encoded);
    Ok(())
}

#[cfg(test)]
mod tests;
