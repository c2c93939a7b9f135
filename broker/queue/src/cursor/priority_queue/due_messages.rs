use std::collections::VecDeque;

use nsq_log::Position;
use nsq_settings::PRIORITY_COUNT;
use serde::{Deserialize, Serialize};

use crate::ordering::QueueSize;
use crate::range::{Relocation, StoredRange};

/// The number of ranges at which no more are accepted. Every checkpoint stores all of them.
const MAX_RANGE_COUNT: usize = 4096;

/// The bytes after which one spill takes no further range, which bounds its pause.
const MAX_SPILL_BYTES: u64 = 4 << 20;

/// The retries and deferred messages that have become due, by priority.
///
/// It is bounded. When it is full and more are due, its messages are *spilled*: appended to the log
/// again, where they join the backlog of their priority.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct DueMessages {
    queues: [DueQueue; PRIORITY_COUNT],
    /// The originals of a spill, which stay until a flush has made the copies durable.
    spilled: Vec<StoredRange>,
    /// The end of those copies. It is `None` if they may be lost, as they may after a restart.
    #[serde(skip)]
    spill_end: Option<Position>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct DueQueue {
    ranges: VecDeque<StoredRange>,
    count: u64,
    bytes: u64,
}

impl DueMessages {
    /// Whether messages from a checkpoint are consistent.
    pub(super) fn is_valid(&self) -> bool {
        self.iter_ranges().all(|range| range.is_valid())
            && self.queues.iter().all(|queue| {
                queue.count == queue.ranges.iter().map(StoredRange::count).sum::<u64>()
                    && queue.bytes == queue.ranges.iter().map(StoredRange::bytes).sum::<u64>()
            })
    }

    /// Whether no more ranges are accepted.
    pub fn is_full(&self) -> bool {
        self.queues.iter().map(|queue| queue.ranges.len()).sum::<usize>() >= MAX_RANGE_COUNT
    }

    /// Whether a spill waits for [`Self::end_spill`].
    pub fn has_spill(&self) -> bool {
        !self.spilled.is_empty()
    }

    /// Iterates over the size of each priority, from 0 on.
    pub(super) fn iter_sizes(&self) -> impl Iterator<Item = QueueSize> {
        self.queues.iter().map(|queue| QueueSize { count: queue.count, bytes: queue.bytes })
    }

    /// Iterates over all ranges whose blocks must stay in the log.
    pub(super) fn iter_ranges(&self) -> impl Iterator<Item = StoredRange> {
        self.queues.iter().flat_map(|queue| &queue.ranges).chain(&self.spilled).copied()
    }

    /// Iterates over the first range of each priority that has one, from 0 on.
    pub(super) fn iter_heads(&self) -> impl DoubleEndedIterator<Item = (u8, StoredRange)> {
        let queues = (0..PRIORITY_COUNT as u8).zip(&self.queues);
        queues.filter_map(|(priority, queue)| Some((priority, *queue.ranges.front()?)))
    }

    /// Adds `range` after the others with `priority`.
    pub(super) fn push(&mut self, priority: u8, range: StoredRange) {
        let queue = &mut self.queues[usize::from(priority)];
        queue.count += range.count();
        queue.bytes += range.bytes();
        queue.ranges.push_back(range);
    }

    /// Removes up to `max_count` messages of the first range with `priority`.
    pub(super) fn take_front(&mut self, priority: u8, max_count: u64) -> Option<StoredRange> {
        let queue = &mut self.queues[usize::from(priority)];
        let taken = queue.ranges.front_mut()?.take_front(max_count);
        queue.ranges.pop_front_if(|range| range.count() == 0);
        queue.count -= taken.count();
        queue.bytes -= taken.bytes();
        Some(taken)
    }

    /// Removes and returns all waiting ranges.
    pub fn take_all(&mut self) -> Vec<StoredRange> {
        std::mem::take(&mut self.queues).into_iter().flat_map(|queue| queue.ranges).collect()
    }

    /// Replaces each range with the result of `map_range`, or removes it if that is `None`.
    pub(super) fn filter_map_ranges(
        &mut self,
        mut map_range: impl FnMut(StoredRange) -> Option<StoredRange>,
    ) {
        for (priority, queue) in (0..).zip(std::mem::take(&mut self.queues)) {
            let ranges = queue.ranges.into_iter().filter_map(&mut map_range);
            ranges.for_each(|range| self.push(priority, range));
        }
    }

    /// Points messages at the compacted copies of their blocks.
    pub fn relocate(&mut self, relocation: impl Relocation) {
        self.filter_map_ranges(|range| {
            Some(StoredRange { location: relocation(range.location), ..range })
        });
        self.spilled.iter_mut().for_each(|range| range.location = relocation(range.location));
    }

    /// Returns the size of the ranges that [`Self::begin_spill`] would take.
    pub fn measure_spill_bytes(&self) -> u64 {
        let ranges = self.queues.iter().flat_map(|queue| &queue.ranges);
        ranges
            .fold(0, |bytes, range| bytes + if bytes < MAX_SPILL_BYTES { range.bytes() } else { 0 })
    }

    /// Takes the ranges to copy to the log, lowest priority first.
    pub fn begin_spill(&mut self) -> Vec<StoredRange> {
        let mut bytes = 0;
        for priority in 0..PRIORITY_COUNT as u8 {
            while bytes < MAX_SPILL_BYTES
                && let Some(range) = self.take_front(priority, u64::MAX)
            {
                bytes += range.bytes();
                self.spilled.push(range);
            }
        }
        self.spilled.clone()
    }

    /// Records that the copies end at `end`, or that they may be lost if that is `None`.
    pub fn set_spill_end(&mut self, end: Option<Position>) {
        self.spill_end = end;
    }

    /// Ends the spill, unless its copies are after `flushed`. Returns the originals that must be
    /// requeued because the copies may be lost.
    pub fn end_spill(&mut self, flushed: Position) -> Vec<StoredRange> {
        if self.spill_end.is_none() {
            return std::mem::take(&mut self.spilled);
        }
        if self.spill_end.take_if(|end| *end <= flushed).is_some() {
            self.spilled = Vec::new();
        }
        Vec::new()
    }
}
