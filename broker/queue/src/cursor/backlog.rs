use std::collections::VecDeque;
use std::io;
use std::ops::RangeInclusive;

use nsq_log::Position;
use serde::{Deserialize, Serialize};

use super::extent::Extent;
use super::{AllMessages, IndexSet, Selection};
use crate::block::{Block, Header};
use crate::range::{BacklogHead, MAX_STORED_VALUE, StoredRange};
use crate::topic_log::TopicLog;
use crate::{CursorId, Nanos};

/// An extent may span one more segment for every this many extents before it. Their number and
/// their length then both grow as the square root of the backlog, and so do the costs of saving
/// them all and of reading through one.
const EXTENTS_PER_SEGMENT: usize = 16;

/// Enough for the blocks of a short backlog, in about 50 KiB.
const MAX_CACHED_SELECTIONS: usize = 1024;

/// The messages that a cursor has not yet taken from the log, as a list of extents. Of the blocks
/// in those, it holds the messages that `S` selects.
///
/// The first extent is never empty.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Backlog<S = AllMessages> {
    selection: S,
    extents: VecDeque<Extent>,
    count: u64,
    bytes: u64,
    #[serde(skip)]
    head: Option<HeadBlock>,
    /// The selected messages of some later blocks, oldest first. See [`Self::cache_selection`].
    #[serde(skip)]
    cached_selections: VecDeque<(Position, IndexSet)>,
    #[serde(skip)]
    lost_count: u64,
}

/// The first block of a backlog.
#[derive(Clone, Copy, Debug)]
struct HeadBlock {
    /// All of its messages.
    range: StoredRange,
    end: Position,
    /// Those that are in the backlog. It is never empty.
    remaining: IndexSet,
}

impl HeadBlock {
    fn new(block: &Block, remaining: IndexSet) -> Self {
        Self { range: block.to_range(), end: block.record.end(), remaining }
    }
}

/// The part of a backlog that a truncation keeps.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TruncationBound {
    MinTimestamp(Nanos),
    MaxBytes(u64),
    MinPosition(Position),
}

impl TruncationBound {
    /// Returns the bound for one part of a queue whose other parts have `other_bytes`.
    pub fn subtract_bytes(self, other_bytes: u64) -> Self {
        match self {
            Self::MaxBytes(max_bytes) => Self::MaxBytes(max_bytes.saturating_sub(other_bytes)),
            bound => bound,
        }
    }
}

impl<S: Selection> Backlog<S> {
    /// Creates an empty backlog.
    pub fn new(selection: S) -> Self {
        let (extents, cached_selections) = Default::default();
        Self {
            selection,
            extents,
            count: 0,
            bytes: 0,
            head: None,
            cached_selections,
            lost_count: 0,
        }
    }

    /// Decides which messages of a block are in this backlog.
    pub fn selection(&self) -> &S {
        &self.selection
    }

    /// The position of the first block, or of one shortly before it.
    pub fn head_position(&self) -> Option<Position> {
        self.extents.front().map(|extent| extent.start)
    }

    /// Whether a backlog from a checkpoint is consistent.
    pub fn is_valid(&self) -> bool {
        let sum_field = |get_field: fn(&Extent) -> u64| {
            self.extents.iter().map(get_field).fold(0, u64::saturating_add)
        };
        self.extents.iter().all(Extent::is_valid)
            && self.count == sum_field(|extent| extent.count)
            && self.bytes == sum_field(|extent| extent.bytes)
            && self.count.max(self.bytes) < MAX_STORED_VALUE
    }

    /// The number of messages.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The estimated size of the messages.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The number of extents, all of which every checkpoint stores.
    pub fn extent_count(&self) -> usize {
        self.extents.len()
    }

    /// Whether there are enough extents for [`Self::truncate_extents`] to be nearly exact.
    pub fn has_many_extents(&self) -> bool {
        self.extents.len() > EXTENTS_PER_SEGMENT
    }

    /// The approximate timestamp of the first message.
    pub fn oldest_timestamp(&self) -> Option<Nanos> {
        self.extents.front().map(|extent| extent.oldest_timestamp)
    }

    /// Returns the lowest log position that the backlog needs.
    pub fn find_start(&self) -> Option<Position> {
        self.extents.iter().map(|extent| extent.start).min()
    }

    /// Iterates over the segments that the backlog needs.
    pub fn iter_segments(&self) -> impl Iterator<Item = RangeInclusive<u64>> {
        self.extents.iter().map(|extent| extent.start.segment..=extent.end.segment)
    }

    /// Iterates over the messages of `block` that are still in the backlog.
    pub fn iter_queued(&self, block: &Block) -> impl Iterator<Item = StoredRange> + use<S> {
        let position = block.record.position;
        let extent = self.extents.iter().find(|extent| extent.contains(position, &block.header));
        let indexes = extent.map(|extent| extent.select_remaining(block, &self.selection));
        indexes.unwrap_or_default().iter_ranges(block.to_range())
    }

    /// Returns the number of messages found to be missing since the last call.
    pub fn take_lost_count(&mut self) -> u64 {
        std::mem::take(&mut self.lost_count)
    }

    /// Appends a block that targets the cursor `target_id`, and is later than all others here.
    pub fn push(&mut self, target_id: CursorId, block: &Block) {
        self.push_selected(target_id, block, self.selection.select_messages(block, 0), true);
    }

    /// Like [`Self::push`], for the selected messages `indexes`. `is_contiguous` says that the log has
    /// no selected message between the last one here and those.
    pub fn push_selected(
        &mut self,
        target_id: CursorId,
        block: &Block,
        indexes: IndexSet,
        is_contiguous: bool,
    ) {
        let extent = Extent::new(target_id, block, indexes);
        if extent.count == 0 {
            return;
        } else if self.count == 0 {
            self.head = Some(HeadBlock::new(block, indexes));
        }
        self.count += extent.count;
        self.bytes += extent.bytes;
        let max_segment_offset = (self.extents.len() / EXTENTS_PER_SEGMENT) as u64;
        let last = self.extents.back_mut().filter(|_| is_contiguous);
        if !last.is_some_and(|last| last.try_merge(&extent, max_segment_offset)) {
            self.extents.push_back(extent);
        }
    }

    /// Records that `indexes` are all the selected messages of the block at `position`, which is pushed
    /// next, so that reading it need not evaluate its bodies again.
    pub fn cache_selection(&mut self, position: Position, indexes: IndexSet) {
        if self.count > 0 && self.cached_selections.len() < MAX_CACHED_SELECTIONS {
            self.cached_selections.push_back((position, indexes));
        }
    }

    /// Appends a copy of `other`.
    pub fn extend_from(&mut self, other: &Self) {
        other.extents.iter().for_each(|extent| self.push_extent(*extent));
    }

    /// Returns the next messages. They stay in the backlog until [`Self::advance`].
    pub fn peek_head(&mut self, log: &mut TopicLog) -> io::Result<Option<BacklogHead>> {
        while self.head.is_none()
            && let Some(extent) = self.extents.front_mut()
        {
            let Some(block) = log.read_next(extent.start, extent.end)? else {
                self.lost_count += self.pop_extent();
                log.record_loss();
                continue;
            };
            if block.record.position != extent.start {
                (extent.start, extent.taken_count) = (block.record.position, 0);
            }
            let cache = &mut self.cached_selections;
            while cache.pop_front_if(|(position, _)| *position < extent.start).is_some() {}
            let remaining = match cache.pop_front_if(|(position, _)| *position == extent.start) {
                Some((_, indexes)) if extent.contains(extent.start, &block.header) => {
                    indexes.subtract((0..extent.taken_count).into())
                }
                _ => extent.select_remaining(&block, &self.selection),
            };
            if remaining.find_first().is_some() {
                extent.oldest_timestamp = block.header.messages.timestamp;
                self.head = Some(HeadBlock::new(&block, remaining));
            } else {
                (extent.start, extent.taken_count) = (block.record.end(), 0);
            }
        }
        Ok(self.head.zip(self.extents.front()).and_then(|(head, extent)| {
            let range = head.remaining.find_first_range(head.range)?;
            Some(BacklogHead { range, block_end: head.end, target_id: extent.target_id })
        }))
    }

    /// Removes up to `max_count` messages of the head, and returns their number.
    pub fn advance(&mut self, max_count: u64) -> u64 {
        let (Some(head), Some(extent)) = (&mut self.head, self.extents.front_mut()) else {
            return 0;
        };
        let Some(mut range) = head.remaining.find_first_range(head.range) else { return 0 };
        let taken = range.take_front(max_count.min(extent.count));
        let (count, bytes) = (taken.count(), taken.bytes().min(extent.bytes));
        extent.taken_count = head.remaining.remove_first(taken.messages.count);
        (extent.count, extent.bytes) = (extent.count - count, extent.bytes - bytes);
        (self.count, self.bytes) = (self.count - count, self.bytes - bytes);
        if extent.count == 0 {
            self.pop_extent();
        } else if head.remaining.find_first().is_none() {
            (extent.start, extent.taken_count) = (head.end, 0);
            self.head = None;
        }
        count
    }

    /// Removes the first block, and returns it with its target and the messages that were here.
    pub fn pop_block<'a>(
        &mut self,
        log: &'a mut TopicLog,
    ) -> io::Result<Option<(CursorId, Block<'a>, IndexSet)>> {
        let Some((BacklogHead { target_id, .. }, head)) = self.peek_head(log)?.zip(self.head)
        else {
            return Ok(None);
        };
        let Some(block) = log.read_at(head.range.position())? else {
            // The block has become unreadable since it was cached. The next call skips it.
            self.head = None;
            return Ok(None);
        };
        while self.advance(u64::MAX) > 0 {}
        Ok(Some((target_id, block, head.remaining)))
    }

    /// Removes the block at `position` from anywhere in the backlog, and returns its remaining
    /// messages.
    pub fn remove_block(
        &mut self,
        position: Position,
        header: &Header,
        log: &mut TopicLog,
    ) -> io::Result<Vec<StoredRange>> {
        let Some(index) = self.extents.iter().position(|extent| extent.contains(position, header))
        else {
            return Ok(Vec::new());
        };
        let extent = self.extents[index];
        let mut prefix = Extent { end: position, count: 0, bytes: 0, ..extent };
        let mut start = extent.start;
        let (removed, ranges) = loop {
            let block = log.read_next(start, extent.end)?;
            let Some(block) = block.filter(|block| block.record.position <= position) else {
                return Ok(Vec::new());
            };
            let indexes = extent.select_remaining(&block, &self.selection);
            let part = Extent::new(extent.target_id, &block, indexes);
            start = part.end;
            if part.start == position {
                break (part, indexes.iter_ranges(block.to_range()));
            }
            prefix.count += part.count;
            prefix.bytes += part.bytes;
        };
        let (Some(count), Some(bytes), 1..) = (
            extent.count.checked_sub(prefix.count + removed.count),
            extent.bytes.checked_sub(prefix.bytes + removed.bytes),
            removed.count,
        ) else {
            return Ok(Vec::new());
        };
        let oldest_timestamp = removed.oldest_timestamp;
        self.extents[index] =
            Extent { start, taken_count: 0, count, bytes, oldest_timestamp, ..extent };
        if prefix.count > 0 {
            self.extents.insert(index, prefix);
        }
        self.count -= removed.count;
        self.bytes -= removed.bytes;
        self.head = None;
        self.pop_empty_extents();
        Ok(ranges.collect())
    }

    /// Drops the leading extents that are entirely outside `bound`, without reading the log.
    /// Returns the number of dropped messages.
    pub fn truncate_extents(&mut self, bound: TruncationBound) -> u64 {
        let mut dropped_count = 0;
        while self.extents.front().is_some_and(|first| match bound {
            TruncationBound::MinTimestamp(cutoff_time) => first.newest_timestamp < cutoff_time,
            TruncationBound::MaxBytes(max_bytes) => self.bytes - first.bytes >= max_bytes,
            TruncationBound::MinPosition(position) => first.end <= position,
        }) {
            dropped_count += self.pop_extent();
        }
        dropped_count
    }

    /// Drops messages up to the first one within `bound`, and returns their number.
    pub fn truncate_front(
        &mut self,
        bound: TruncationBound,
        log: &mut TopicLog,
    ) -> io::Result<u64> {
        let mut dropped_count = self.truncate_extents(bound);
        while let Some(first) = self.extents.front() {
            let bytes_per_message =
                self.head.map_or(1, |head| head.range.location.bytes_per_message.into());
            let excess_count = match bound {
                TruncationBound::MinTimestamp(time) if first.oldest_timestamp < time => u64::MAX,
                TruncationBound::MinPosition(position) if first.start < position => u64::MAX,
                TruncationBound::MaxBytes(max_bytes) if self.bytes > max_bytes => {
                    (self.bytes - max_bytes).div_ceil(bytes_per_message)
                }
                _ => break,
            };
            if self.head.is_some() {
                dropped_count += self.advance(excess_count) + self.truncate_extents(bound);
            } else {
                self.peek_head(log)?;
            }
        }
        Ok(dropped_count)
    }

    /// Drops every extent, at any index, whose messages are all older than `cutoff_time`.
    pub fn drop_extents_before(&mut self, cutoff_time: Nanos) {
        let old = std::mem::replace(self, self.clone_without_messages());
        let kept = old.extents.into_iter().filter(|extent| extent.newest_timestamp >= cutoff_time);
        kept.for_each(|extent| self.push_extent(extent));
    }

    /// Removes the messages from `retained_start` on that the retention cursor has too.
    pub fn remove_retained(
        &mut self,
        retained_start: Position,
        log: &mut TopicLog,
    ) -> io::Result<()> {
        let mut kept = self.clone_without_messages();
        for extent in &self.extents {
            if !extent.is_retained || extent.end <= retained_start {
                kept.push_extent(*extent);
                continue;
            }
            let (mut position, mut prefix) = (extent.start, self.clone_without_messages());
            while let Some(block) = log.read_next(position, retained_start)? {
                position = block.record.end();
                let indexes = extent.select_remaining(&block, &self.selection);
                prefix.push_selected(extent.target_id, &block, indexes, true);
            }
            kept.extend_from(&prefix);
        }
        *self = kept;
        Ok(())
    }

    fn clone_without_messages(&self) -> Self {
        Self { lost_count: self.lost_count, ..Self::new(self.selection.clone()) }
    }

    fn push_extent(&mut self, extent: Extent) {
        self.count += extent.count;
        self.bytes += extent.bytes;
        self.extents.push_back(extent);
        self.pop_empty_extents();
    }

    /// Removes the first extent, and returns its message count.
    fn pop_extent(&mut self) -> u64 {
        let Some(extent) = self.extents.pop_front() else { return 0 };
        self.count -= extent.count;
        self.bytes -= extent.bytes;
        self.head = None;
        self.pop_empty_extents();
        if self.count == 0 {
            self.cached_selections = VecDeque::new();
        }
        extent.count
    }

    fn pop_empty_extents(&mut self) {
        while self.extents.pop_front_if(|first| first.count == 0).is_some() {}
    }
}
