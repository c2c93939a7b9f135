use std::collections::VecDeque;
use std::task::Waker;

use super::{LinkPriority, Payload, UnackedBatch};
use crate::range::{Relocation, ScheduledRange};
use crate::waker_slot::WakerSlot;
use crate::{CursorId, MILLISECOND, NEVER, Nanos, Route, SECOND};

/// The most bytes that may await one hub's acknowledgement. It must cover the traffic of one flush.
const WINDOW_BYTES: u64 = 16 << 20;

/// After this long without an acknowledgement, another hub may get the batches.
const ACK_TIMEOUT: Nanos = 4 * SECOND;

/// Replaces [`ACK_TIMEOUT`] during shutdown, for which a pod may have only two seconds.
const SHUTDOWN_ACK_TIMEOUT: Nanos = 600 * MILLISECOND;

/// A hub that has made no progress for this long does not get the batches of another.
const STALL_TIMEOUT: Nanos = 500 * MILLISECOND;

/// The unacknowledged batches for one hub. They have consecutive sequence numbers, from 1.
#[derive(Debug, Default)]
pub(super) struct Stream {
    id: u64,
    connection_id: u64,
    /// The sequence number before that of the first batch.
    acked_sequence: u64,
    batches: VecDeque<UnackedBatch>,
    /// The number of `batches` that were sent on the current connection.
    sent_count: usize,
    window_bytes: u64,
    last_progress_time: Nanos,
    /// Nothing is sent before this. [`NEVER`] waits for a response or a new connection.
    backoff_end: Nanos,
    waker: WakerSlot,
    /// The newest connection that has had a priority, and that priority until it closes.
    priority: (u64, Option<LinkPriority>),
}

impl Stream {
    /// Creates an empty stream.
    pub fn new(id: u64) -> Self {
        Self { id, ..Self::default() }
    }

    /// The id under which the hub tracks the sequence numbers.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The unacknowledged batches.
    pub fn batches(&self) -> &VecDeque<UnackedBatch> {
        &self.batches
    }

    /// The sequence number of the next batch to send.
    pub fn next_sequence(&self) -> u64 {
        self.acked_sequence + self.sent_count as u64 + 1
    }

    /// When the backoff ends.
    pub fn backoff_end(&self) -> Nanos {
        self.backoff_end
    }

    /// Whether no more batches may be added.
    pub fn is_window_full(&self) -> bool {
        self.window_bytes >= WINDOW_BYTES
    }

    /// Whether batches have been waiting for an acknowledgement for [`STALL_TIMEOUT`].
    pub fn is_stalled(&self, now: Nanos) -> bool {
        !self.batches.is_empty() && self.last_progress_time + STALL_TIMEOUT <= now
    }

    /// The priority of the connection, or `None` if there is none.
    pub fn priority(&self) -> Option<LinkPriority> {
        self.priority.1
    }

    /// Sets the priority, unless a connection later than `connection_id` has done so.
    pub fn set_priority(&mut self, connection_id: u64, priority: Option<LinkPriority>) {
        if connection_id >= self.priority.0 {
            self.priority = (connection_id, priority);
        }
    }

    /// Returns the priority, or `None` if the hub should get no new batches at `now`.
    pub fn get_effective_priority(&self, now: Nanos) -> Option<LinkPriority> {
        let is_accepting =
            self.backoff_end <= now && !self.is_window_full() && !self.is_stalled(now);
        self.priority().filter(|_| is_accepting)
    }

    /// Returns the time from which another hub may get the batches, at the risk of duplicates.
    pub fn get_ack_deadline(&self, route: Route) -> Nanos {
        let timeout = if route == Route::Shutdown { SHUTDOWN_ACK_TIMEOUT } else { ACK_TIMEOUT };
        if self.batches.is_empty() { NEVER } else { self.last_progress_time + timeout }
    }

    /// Registers the task of a connection, and returns whether it may send. A new connection
    /// replaces the old one, and starts again from the first unacknowledged batch.
    pub fn register_connection(&mut self, connection_id: u64, waker: &Waker, now: Nanos) -> bool {
        if connection_id < self.connection_id {
            return false;
        }
        if connection_id > self.connection_id {
            (self.connection_id, self.sent_count, self.backoff_end) = (connection_id, 0, 0);
            self.last_progress_time = now;
        }
        self.waker.register(waker);
        let may_send = self.backoff_end <= now;
        if may_send && self.batches.is_empty() {
            self.last_progress_time = now;
        }
        may_send
    }

    /// Wakes the connection's task.
    pub fn wake(&mut self) {
        self.waker.wake();
    }

    /// Appends a batch.
    pub fn push(&mut self, batch: UnackedBatch) {
        self.window_bytes += batch.window_bytes();
        self.batches.push_back(batch);
    }

    /// Returns the first batch that the current connection has not sent.
    pub fn peek_unsent(&self) -> Option<&UnackedBatch> {
        self.batches.get(self.sent_count)
    }

    /// Iterates over the batches that the current connection has not sent.
    pub fn iter_unsent_mut(&mut self) -> impl Iterator<Item = &mut UnackedBatch> {
        self.batches.range_mut(self.sent_count..)
    }

    /// Records that the result of [`Self::peek_unsent`] was sent.
    pub fn mark_sent(&mut self) {
        self.sent_count += 1;
    }

    /// Sends nothing before `backoff_end`.
    pub fn back_off(&mut self, backoff_end: Nanos) {
        self.backoff_end = backoff_end;
    }

    /// Starts the sequence again under a new `id`, with the unacknowledged batches first.
    pub fn restart(&mut self, id: u64, backoff_end: Nanos) {
        (self.id, self.acked_sequence, self.sent_count, self.backoff_end) = (id, 0, 0, backoff_end);
    }

    /// Removes the batches up to `sequence`. Returns `None` if `stream_id` is not the current one.
    pub fn acknowledge(
        &mut self,
        stream_id: u64,
        sequence: u64,
        now: Nanos,
    ) -> Option<Vec<UnackedBatch>> {
        // Even a response for an old stream shows that the hub is available again.
        if self.backoff_end == NEVER {
            self.backoff_end = 0;
        }
        if stream_id != self.id {
            return None;
        }
        let count = (sequence.saturating_sub(self.acked_sequence) as usize).min(self.batches.len());
        self.last_progress_time = now;
        self.acked_sequence += count as u64;
        self.sent_count = self.sent_count.saturating_sub(count);
        Some(
            self.batches
                .drain(..count)
                .inspect(|batch| self.window_bytes -= batch.window_bytes())
                .collect(),
        )
    }

    /// Removes all batches.
    pub fn take_batches(&mut self) -> VecDeque<UnackedBatch> {
        (self.sent_count, self.window_bytes) = (0, 0);
        std::mem::take(&mut self.batches)
    }

    /// Removes the cursor `id` from the batches with a timestamp before `cutoff_time`.
    pub fn detach_cursor(&mut self, id: CursorId, cutoff_time: Nanos) {
        for batch in &mut self.batches {
            if batch.messages().is_some_and(|messages| messages.range.timestamp() < cutoff_time) {
                batch.cursor_ids.retain(|other| *other != id);
            }
        }
    }

    /// Points messages at the compacted copies of their blocks.
    pub fn relocate(&mut self, relocation: impl Relocation) {
        for batch in &mut self.batches {
            if let Payload::Messages(ScheduledRange { range, .. }) = &mut batch.payload {
                range.location = relocation(range.location);
            }
        }
        self.window_bytes = self.batches.iter().map(UnackedBatch::window_bytes).sum();
    }
}
