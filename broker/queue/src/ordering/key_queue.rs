use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::QueueSize;
use super::body_cache::CacheSlot;
use super::scan_history::ScanPosition;
use crate::Nanos;
use crate::range::StoredRange;

/// The messages that wait behind a key's current one. They are emitted in the order of the fields.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct KeyQueue {
    /// Messages that a scan would not find again, because they were deferred or relocated.
    pub pinned: VecDeque<StoredRange>,
    pub buffered: VecDeque<BufferedMessage>,
    pub overflow: Option<Overflow>,
    /// When the key's current message was emitted, if it is outstanding.
    pub emit_time: Option<Nanos>,
}

/// A message from the backlog whose location is in memory.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct BufferedMessage {
    /// The number of the scan range in which it was read.
    pub range_number: u64,
    pub message: StoredRange,
    #[serde(skip)]
    pub cache_slot: CacheSlot,
}

/// Messages of one key that are only counted. A scan of the log finds them again.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct Overflow {
    pub start: ScanPosition,
    pub size: QueueSize,
    pub oldest_timestamp: Nanos,
    pub newest_timestamp: Nanos,
}

impl KeyQueue {
    /// Iterates over the messages whose locations are in memory.
    pub fn iter_ranges(&self) -> impl Iterator<Item = &StoredRange> {
        self.pinned.iter().chain(self.buffered.iter().map(|buffered| &buffered.message))
    }

    /// Counts the messages, including the overflow.
    pub fn count_messages(&self) -> u64 {
        let overflow_count = self.overflow.map_or(0, |overflow| overflow.size.count);
        (self.pinned.len() + self.buffered.len()) as u64 + overflow_count
    }

    /// Returns the timestamp of the first message.
    pub fn find_oldest_timestamp(&self) -> Option<Nanos> {
        let in_memory = self.iter_ranges().next().map(StoredRange::timestamp);
        in_memory.or(self.overflow.map(|overflow| overflow.oldest_timestamp))
    }

    /// Returns the number of the first scan range that this key may need.
    pub fn find_first_range_number(&self) -> Option<u64> {
        let buffered = self.buffered.front().map(|buffered| buffered.range_number);
        buffered.or(self.overflow.map(|overflow| overflow.start.range_number))
    }

    /// Counts a message in the overflow.
    pub fn add_to_overflow(&mut self, range_number: u64, message: StoredRange) {
        let (start, timestamp) = (ScanPosition::new(range_number, &message), message.timestamp());
        let overflow = self.overflow.get_or_insert(Overflow {
            start,
            size: QueueSize::default(),
            oldest_timestamp: timestamp,
            newest_timestamp: timestamp,
        });
        overflow.start = overflow.start.min(start);
        overflow.oldest_timestamp = overflow.oldest_timestamp.min(timestamp);
        overflow.newest_timestamp = overflow.newest_timestamp.max(timestamp);
        overflow.size.add(&message);
    }

    /// Drops the messages with a timestamp before `cutoff_time`, and returns their size. The
    /// overflow is dropped entirely or not at all.
    pub fn drop_before(&mut self, cutoff_time: Nanos) -> QueueSize {
        let overflow = self.overflow.take_if(|overflow| overflow.newest_timestamp < cutoff_time);
        let mut dropped = overflow.map(|overflow| overflow.size).unwrap_or_default();
        let is_kept = |message: &StoredRange| message.timestamp() >= cutoff_time;
        self.iter_ranges()
            .filter(|message| !is_kept(message))
            .for_each(|message| dropped.add(message));
        self.pinned.retain(is_kept);
        self.buffered.retain(|buffered| is_kept(&buffered.message));
        dropped
    }
}
