//! The sequencer, which is between a channel's backlog and its consumers if it has an `ordering`.
//!
//! It takes messages from the backlog, and emits each one when its predecessors are finished. An
//! emitted message is *outstanding* until it is released, and blocks its successors through any
//! requeues and timeouts.
//!
//! Checkpoints store these types, so the order of their fields and variants is fixed.

mod body_cache;
mod key_queue;
mod keyed;
mod queue_size;
mod scan_history;
mod sorted;

use std::io;
use std::ops::RangeInclusive;

use nsq_protocol::Bodies;
use nsq_settings::{Ordering, Pointer};
use serde::{Deserialize, Serialize};

use crate::block::Header;
use crate::range::{BacklogHead, MAX_STORED_VALUE, Relocation, StoredRange};
use crate::topic_log::TopicLog;
use crate::{CursorId, NEVER, Nanos, Now};
use keyed::KeyedSequencer;
pub(crate) use queue_size::QueueSize;
use sorted::SortedSequencer;

/// Orders a channel's messages by key or by a sort value.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) enum Sequencer {
    Keyed(KeyedSequencer),
    Sorted(SortedSequencer),
}

/// A message that has become outstanding.
pub(crate) struct EmittedMessage {
    pub id: u64,
    /// Whether a message with a greater sort value was emitted before it.
    pub is_late: bool,
}

/// Evaluates `$expression` for either kind of sequencer.
macro_rules! delegate {
    ($sequencer:expr, $inner:ident => $expression:expr) => {
        match $sequencer {
            Sequencer::Keyed($inner) => $expression,
            Sequencer::Sorted($inner) => $expression,
        }
    };
}

impl Sequencer {
    /// Creates an empty sequencer for `ordering`.
    pub fn new(ordering: &Ordering) -> Self {
        match (&ordering.sort_by, &ordering.window) {
            (Some(sort_by), Some(window)) => {
                Self::Sorted(SortedSequencer::new(sort_by.clone(), window.nanos()))
            }
            _ => Self::Keyed(KeyedSequencer::new(ordering.key.clone())),
        }
    }

    /// Applies the window of `ordering`. Returns false if that orders by another field.
    pub fn reconfigure(&mut self, ordering: &Ordering) -> bool {
        match (self, &ordering.window) {
            (Self::Keyed(keyed), None) => keyed.key() == ordering.key.as_ref(),
            (Self::Sorted(sorted), Some(window)) => {
                sorted.set_window(window.nanos());
                Some(sorted.sort_by()) == ordering.sort_by.as_ref()
            }
            _ => false,
        }
    }

    /// The size of the waiting messages, which excludes outstanding ones.
    pub fn size(&self) -> QueueSize {
        delegate!(self, inner => inner.size())
    }

    /// Whether a sequencer from a checkpoint is consistent.
    pub fn is_valid(&self) -> bool {
        let QueueSize { count, bytes } = self.size();
        count.max(bytes) < MAX_STORED_VALUE
            && self.collect_ranges().iter().all(|range| range.is_valid() && range.count() == 1)
            && delegate!(self, inner => inner.is_consistent())
    }

    /// Whether no message is waiting or outstanding.
    pub fn is_idle(&self) -> bool {
        self.size().count == 0
            && delegate!(self, inner => inner.iter_outstanding().next().is_none())
    }

    /// Whether the message `id` was emitted and not released.
    pub fn is_outstanding(&self, id: u64) -> bool {
        delegate!(self, inner => inner.is_outstanding(id))
    }

    /// The field whose value is the ordering key. Without one, all messages are in one sequence.
    pub fn key(&self) -> Option<&Pointer> {
        match self {
            Self::Keyed(keyed) => keyed.key(),
            Self::Sorted(_) => None,
        }
    }

    /// If the message `id` is outstanding, returns when it was emitted, if that is recorded, and how
    /// many messages wait for it, unless all do.
    pub fn inspect_outstanding(&self, id: u64) -> Option<(Option<Nanos>, Option<u64>)> {
        match self {
            Self::Keyed(keyed) => keyed.inspect_outstanding(id),
            Self::Sorted(sorted) => sorted.is_outstanding(id).then_some((None, None)),
        }
    }

    /// Whether `message` of the block with `header` waits here, but not in memory.
    pub fn is_overflowed(&self, header: &Header, message: &StoredRange, body: &[u8]) -> bool {
        matches!(self, Self::Keyed(keyed) if keyed.is_overflowed(header, message, body))
    }

    /// Whether more messages should be read from the backlog.
    pub fn has_capacity(&self) -> bool {
        delegate!(self, inner => inner.has_capacity())
    }

    /// Whether more spilled messages may be loaded for [`Self::push_delayed`]. The limits are above
    /// those of [`Self::has_capacity`], so that a backlog does not starve them.
    pub fn has_delayed_capacity(&self) -> bool {
        delegate!(self, inner => inner.has_delayed_capacity())
    }

    /// Whether the result of [`Self::peek_next`] can change when more of the backlog is read.
    pub fn requires_read_ahead(&self) -> bool {
        matches!(self, Self::Sorted(_))
    }

    /// Whether an unlocked key waits for [`Self::refill`].
    pub fn needs_refill(&self) -> bool {
        matches!(self, Self::Keyed(keyed) if keyed.needs_refill())
    }

    /// Returns the delay after which time alone may let it emit or accept a message.
    pub fn find_retry_delay(&self, has_backlog: bool, now: Now) -> Option<Nanos> {
        match self {
            Self::Keyed(keyed) => {
                (has_backlog && !keyed.has_capacity()).then_some(keyed::BLOCKED_KEY_CHECK_INTERVAL)
            }
            Self::Sorted(sorted) => {
                sorted.find_window_end()?.checked_sub(now.wall).filter(|delay| *delay > 0)
            }
        }
    }

    /// Returns the message to emit next. `ignores_window` skips the wait for the sort window.
    pub fn peek_next(&self, now: Now, ignores_window: bool) -> Option<StoredRange> {
        match self {
            Self::Keyed(keyed) => keyed.peek_next(),
            Self::Sorted(sorted) => sorted.peek_next(if ignores_window { NEVER } else { now.wall }),
        }
    }

    /// Makes the result of [`Self::peek_next`] outstanding.
    pub fn emit_next(&mut self, now: Now) -> Option<EmittedMessage> {
        match self {
            Self::Keyed(keyed) => keyed.emit_next(now.monotonic),
            Self::Sorted(sorted) => sorted.emit_next(),
        }
    }

    /// Removes and returns the encoded body of `message`, if that is next and cached.
    pub fn take_cached_body(&mut self, message: &StoredRange) -> Option<Bodies<'_>> {
        match self {
            Self::Keyed(keyed) => keyed.take_cached_body(message),
            Self::Sorted(_) => None,
        }
    }

    /// Records that the message `id` has left the channel, which unblocks its successor.
    pub fn release(&mut self, id: u64) {
        delegate!(self, inner => inner.release(id));
    }

    /// Releases every outstanding message.
    pub fn release_all(&mut self) {
        let ids: Vec<_> = delegate!(self, inner => inner.iter_outstanding().collect());
        ids.into_iter().for_each(|id| self.release(id));
    }

    /// Adds the head of the backlog. Returns the number of messages without the ordering field.
    pub fn push_backlog(&mut self, head: &BacklogHead, bodies: Bodies, now: Now) -> u64 {
        match self {
            Self::Keyed(keyed) => keyed.push_backlog(head, bodies),
            Self::Sorted(_) => self.push_delayed(head.range, bodies, now),
        }
    }

    /// Adds messages from the delay queue. Returns the number without the ordering field.
    pub fn push_delayed(&mut self, mut range: StoredRange, bodies: Bodies, now: Now) -> u64 {
        let mut push_message = |body| match self {
            Self::Keyed(keyed) => keyed.push_delayed(range.take_front(1), body),
            Self::Sorted(sorted) => sorted.push(range.take_front(1), body, now.wall),
        };
        bodies.map(|body| u64::from(!push_message(body))).sum()
    }

    /// Scans the log again for the messages of an unlocked key. `is_selected` repeats the channel's
    /// filter for a body and its block's target. Returns the number of missing messages.
    pub fn refill(
        &mut self,
        log: &mut TopicLog,
        is_selected: impl Fn(&[u8], CursorId) -> bool,
    ) -> io::Result<u64> {
        match self {
            Self::Keyed(keyed) => keyed.refill(log, is_selected),
            Self::Sorted(_) => Ok(0),
        }
    }

    /// Records that messages were removed from the backlog, so that no scan finds them again.
    pub fn record_gap(&mut self) {
        if let Self::Keyed(keyed) = self {
            keyed.record_gap();
        }
    }

    /// Frees memory that blocked keys or finished messages use.
    pub fn trim_memory(&mut self, now: Nanos) {
        if let Self::Keyed(keyed) = self {
            keyed.trim_memory(now);
        }
    }

    /// Returns the waiting messages whose locations are in memory.
    pub fn collect_ranges(&self) -> Vec<StoredRange> {
        delegate!(self, inner => inner.iter_ranges().collect())
    }

    /// Returns the segments that hold the other waiting messages.
    pub fn collect_rescan_segments(&self) -> Vec<RangeInclusive<u64>> {
        match self {
            Self::Keyed(keyed) => keyed.iter_rescan_segments().collect(),
            Self::Sorted(_) => Vec::new(),
        }
    }

    /// Returns the approximate timestamp of the oldest waiting message.
    pub fn find_oldest_timestamp(&self) -> Option<Nanos> {
        delegate!(self, inner => inner.find_oldest_timestamp())
    }

    /// Drops the waiting messages with a timestamp before `cutoff_time`, and returns their number.
    pub fn drop_before(&mut self, cutoff_time: Nanos) -> u64 {
        delegate!(self, inner => inner.drop_before(cutoff_time))
    }

    /// Drops one or more of the oldest waiting messages, and returns their number.
    pub fn drop_oldest(&mut self) -> u64 {
        delegate!(self, inner => inner.drop_oldest())
    }

    /// Points messages at the compacted copies of their blocks.
    pub fn relocate(&mut self, relocation: impl Relocation) {
        delegate!(self, inner => inner.relocate(relocation));
    }
}
