//! A channel's messages by priority.
//!
//! Each priority has a *partition*: a [`Backlog`] of the messages with that priority. Partitions
//! share the blocks of the log, so a message is written once, and a backlog needs no memory. In
//! return, each partition evaluates every body in its extents when it reads them.
//!
//! Checkpoints store these types, so the order of their fields is fixed.

mod classification;
mod classifier;
mod due_messages;
mod prefilter;
mod truncation;

use std::cmp::Reverse;
use std::io;

use nsq_log::Position;
use nsq_settings::{PRIORITY_COUNT, Pointer, PriorityDepths};
use serde::{Deserialize, Serialize};

use super::Backlog;
use crate::ordering::QueueSize;
use crate::range::{BacklogHead, StoredRange};
use crate::topic_log::TopicLog;
use crate::{CursorId, MessageRange, Nanos};
use classification::PriorityClass;
use due_messages::DueMessages;

/// Yields the messages with the highest priority first, and those of one priority in log order.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct PriorityQueue {
    /// `None` once the setting is removed.
    key: Option<Pointer>,
    partitions: Vec<Partition>,
    due: DueMessages,
    /// The source of the last result of [`Self::peek_head`].
    #[serde(skip)]
    peeked: Option<Source>,
    /// How many more messages partitions have supplied than `due`. At equal priority the source
    /// that is behind goes first, so that neither starves the other.
    #[serde(skip)]
    partition_lead: i64,
    #[serde(skip)]
    invalid_count: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Partition {
    backlog: Backlog<PriorityClass>,
    priority: u8,
    /// The key has changed, and the messages must be classified again.
    is_stale: bool,
    /// Messages of this class after the last extent were removed, so that must not grow.
    has_gap: bool,
}

#[derive(Clone, Copy, Debug)]
enum Source {
    Partition { index: usize },
    Due { priority: u8 },
}

impl PriorityQueue {
    /// Whether a queue from a checkpoint is consistent.
    pub fn is_valid(&self) -> bool {
        self.due.is_valid()
            && self.partitions.iter().all(|Partition { backlog, priority, .. }| {
                backlog.is_valid()
                    && backlog.selection().is_valid()
                    && usize::from(*priority) < PRIORITY_COUNT
            })
    }

    /// The location of the priority in a body, unless the setting was removed.
    pub fn key(&self) -> Option<&Pointer> {
        self.key.as_ref()
    }

    /// Whether the queue takes new messages.
    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Whether the queue has neither a key nor messages.
    pub fn is_drained(&self) -> bool {
        !self.has_key() && self.compute_size().count == 0 && !self.due.has_spill()
    }

    /// Whether [`Self::push_due`] may be called.
    pub fn accepts_due(&self) -> bool {
        self.has_key() && !self.due.is_full()
    }

    /// The retries and deferred messages that are due.
    pub fn due_messages(&self) -> &DueMessages {
        &self.due
    }

    /// The retries and deferred messages that are due.
    pub fn due_messages_mut(&mut self) -> &mut DueMessages {
        &mut self.due
    }

    /// Iterates over the backlogs of the partitions.
    pub fn iter_backlogs(&self) -> impl Iterator<Item = &Backlog<PriorityClass>> {
        self.partitions.iter().map(|partition| &partition.backlog)
    }

    /// Iterates over the messages whose locations are in memory.
    pub fn iter_ranges(&self) -> impl Iterator<Item = StoredRange> {
        self.due.iter_ranges()
    }

    /// Returns the size of the waiting messages.
    pub fn compute_size(&self) -> QueueSize {
        let queued = self
            .iter_backlogs()
            .map(|backlog| QueueSize { count: backlog.count(), bytes: backlog.bytes() });
        queued.chain(self.due.iter_sizes()).fold(QueueSize::default(), |total, size| QueueSize {
            count: total.count + size.count,
            bytes: total.bytes + size.bytes,
        })
    }

    /// Counts the waiting messages of each priority.
    pub fn count_by_priority(&self) -> PriorityDepths {
        let mut depths = [0; PRIORITY_COUNT];
        depths.iter_mut().zip(self.due.iter_sizes()).for_each(|(depth, size)| *depth = size.count);
        for partition in &self.partitions {
            depths[usize::from(partition.priority)] += partition.backlog.count();
        }
        PriorityDepths(depths)
    }

    /// Returns the lowest log position that the queue needs.
    pub fn find_start(&self) -> Option<Position> {
        let due = self.iter_ranges().map(|range| range.position());
        self.iter_backlogs().filter_map(Backlog::find_start).chain(due).min()
    }

    /// Returns the approximate timestamp of the oldest message.
    pub fn find_oldest_timestamp(&self) -> Option<Nanos> {
        let due = self.due.iter_heads().map(|(_, range)| range.timestamp());
        self.iter_backlogs().filter_map(Backlog::oldest_timestamp).chain(due).min()
    }

    /// Returns the number of messages found to be missing since the last call.
    pub fn take_lost_count(&mut self) -> u64 {
        self.partitions.iter_mut().map(|partition| partition.backlog.take_lost_count()).sum()
    }

    /// Returns the next messages of the cursor `cursor_id`, among those before `end`. They stay
    /// until [`Self::advance`].
    pub fn peek_head(
        &mut self,
        cursor_id: CursorId,
        end: Option<Position>,
        log: &mut TopicLog,
    ) -> io::Result<Option<BacklogHead>> {
        let is_deliverable = |position| end.is_none_or(|end| position < end);
        let due = self.due.iter_heads().rfind(|(_, range)| is_deliverable(range.position()));
        let outranks_due = |priority| {
            due.is_none_or(|(due_priority, _)| {
                priority > due_priority || (priority == due_priority && self.partition_lead < 0)
            })
        };
        loop {
            // `min` would copy the tuple's padding, which takes several times as long.
            let mut first = None;
            for (index, partition) in self.partitions.iter().enumerate() {
                if let Some(position) = partition.backlog.head_position()
                    && let rank = (Reverse(partition.priority), position)
                    && first.is_none_or(|(first_rank, _)| rank < first_rank)
                    && !partition.is_stale
                    && is_deliverable(position)
                    && outranks_due(partition.priority)
                {
                    first = Some((rank, index));
                }
            }
            let Some((_, index)) = first else { break };
            let head = self.partitions[index].backlog.peek_head(log)?;
            if head.is_some_and(|head| is_deliverable(head.range.position())) {
                self.peeked = Some(Source::Partition { index });
                return Ok(head);
            }
        }
        self.peeked = due.map(|(priority, _)| Source::Due { priority });
        Ok(due.map(|(_, range)| BacklogHead {
            range,
            block_end: range.position(),
            target_id: cursor_id,
        }))
    }

    /// Removes `count` messages of the result of [`Self::peek_head`].
    pub fn advance(&mut self, count: u64) {
        match self.peeked.take() {
            Some(Source::Partition { index }) => {
                self.partition_lead += self.partitions[index].backlog.advance(count) as i64;
            }
            Some(Source::Due { priority }) => {
                self.due.take_front(priority, count);
                self.partition_lead -= count as i64;
            }
            None => {}
        }
        let max_lead = i64::from(MessageRange::MAX_COUNT);
        self.partition_lead = self.partition_lead.clamp(-max_lead, max_lead);
    }
}
