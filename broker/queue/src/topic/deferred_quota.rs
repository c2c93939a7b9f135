//! Limits the deferred and requeued ranges in memory. Delay queues spill long before the limit, so
//! it is reached only while the disk takes no pages, or by ranges that cannot spill.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nsq_memory::{MemoryBudget, MemoryPressure};

use super::{PublishError, TopicConfig};
use crate::cursor::MAX_RUN_ENTRIES;
use crate::cursor_set::CursorSet;

/// When the quota is exhausted, a channel is throttled if it has more than the limit divided by this.
const THROTTLE_DIVISOR: u64 = 64;

/// One range is allowed for each this many bytes of the memory limit. A range takes up to 300
/// bytes at a restart, and the rest is for everything else.
const BYTES_PER_RANGE: usize = 512;

/// A queue spills at the limit divided by this, which leaves room for entries that await a flush.
const SPILL_DIVISOR: u64 = 16;

/// The spill threshold of every queue while memory is short, or the broker's queues together hold
/// [`CROWDED_QUEUE_COUNT`] times the usual threshold.
const REDUCED_SPILL_THRESHOLD: u32 = 128;
const CROWDED_QUEUE_COUNT: u64 = 4;

/// A spill has one entry for each this many bytes of a segment, and so fills a tenth of one.
const SEGMENT_BYTES_PER_ENTRY: u32 = 512;

/// The number of ranges that all delay queues of a broker may hold in memory together.
#[derive(Debug)]
pub struct DeferredQuota {
    limit: u64,
    used: AtomicU64,
}

impl DeferredQuota {
    /// Creates a quota of `limit` ranges, or fewer if `memory` is too small for that.
    pub fn new(limit: u64, memory: &MemoryBudget) -> Self {
        let limit = limit.min((memory.limit() / BYTES_PER_RANGE) as u64);
        Self { limit, used: AtomicU64::new(0) }
    }

    /// The most ranges in memory.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The ranges in memory, as of each topic's last maintenance or deferred publish.
    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }
}

/// One topic's share of a [`DeferredQuota`].
#[derive(Debug)]
pub(super) struct DeferredReservation {
    quota: Arc<DeferredQuota>,
    range_count: u64,
}

impl DeferredReservation {
    /// Creates an empty reservation.
    pub fn new(quota: Arc<DeferredQuota>) -> Self {
        Self { quota, range_count: 0 }
    }

    /// Fails if the quota is exhausted.
    pub fn check_quota(&mut self, cursors: &CursorSet) -> Result<(), PublishError> {
        if self.update_reservation(cursors) {
            Err(PublishError::TooManyDeferred(self.quota.limit))
        } else {
            Ok(())
        }
    }

    /// The highest result of [`Self::compute_spill_threshold`].
    pub fn max_spill_threshold(&self) -> u32 {
        (self.quota.limit / SPILL_DIVISOR).clamp(1, MAX_RUN_ENTRIES.into()) as u32
    }

    /// Returns the number of entries beyond which each of `cursors` spills.
    pub fn compute_spill_threshold(&mut self, cursors: &CursorSet, config: &TopicConfig) -> u32 {
        self.update_reservation(cursors);
        let max_threshold = self.max_spill_threshold();
        let is_reduced = config.memory.has_reached(MemoryPressure::Moderate)
            || self.quota.used() > CROWDED_QUEUE_COUNT * u64::from(max_threshold);
        let threshold = (config.segment_bytes / SEGMENT_BYTES_PER_ENTRY).clamp(1, max_threshold);
        if is_reduced { threshold.min(REDUCED_SPILL_THRESHOLD) } else { threshold }
    }

    /// A requeue cannot be rejected, so a channel with many requeued messages gets no new ones until
    /// some are finished. Returns whether any cursor is held back, by the quota or by `memory`.
    pub fn throttle_channels(&mut self, cursors: &mut CursorSet, memory: &MemoryBudget) -> bool {
        let (is_exhausted, mut is_any_throttled) = (self.update_reservation(cursors), false);
        for queue in cursors.iter_mut() {
            let delay_queue = queue.cursor().delay_queue();
            let is_throttled =
                is_exhausted && delay_queue.entry_count() > self.quota.limit / THROTTLE_DIVISOR;
            is_any_throttled |= is_throttled || delay_queue.is_under_pressure(memory);
            if let Some(channel) = queue.as_channel_mut() {
                channel.set_throttled(is_throttled);
            }
        }
        is_any_throttled
    }

    /// Reserves the ranges of `cursors`, and returns whether the quota is exhausted.
    fn update_reservation(&mut self, cursors: &CursorSet) -> bool {
        let range_count =
            cursors.iter().map(|queue| queue.cursor().delay_queue().entry_count()).sum();
        self.reserve(range_count) >= self.quota.limit
    }

    /// Sets the reservation to `range_count`, and returns the total of all topics.
    fn reserve(&mut self, range_count: u64) -> u64 {
        let change =
            range_count.wrapping_sub(std::mem::replace(&mut self.range_count, range_count));
        // The topics of all threads call this, so it writes to the shared total only on a change.
        if change == 0 {
            return self.quota.used();
        }
        self.quota.used.fetch_add(change, Relaxed).wrapping_add(change)
    }
}

impl Drop for DeferredReservation {
    fn drop(&mut self) {
        self.reserve(0);
    }
}
