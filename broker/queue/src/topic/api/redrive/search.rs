//! Finds one channel's messages in a dead-letter topic: in the delay queues' runs, in their entries in
//! memory, and then in the backlogs.

use std::collections::BTreeSet;
use std::io;

use nsq_log::Position;

use super::found_ids::FoundIds;
use crate::block::{Block, Header};
use crate::cursor_set::CursorSet;
use crate::due::Due;
use crate::queue::Queue;
use crate::range::StoredRange;
use crate::topic::api::dead_letters::{EntryRef, MAX_BATCH_RANGES};
use crate::topic_log::TopicLog;
use crate::{DeadLetterBatch, Nanos, Now, Origin, RETENTION_CURSOR, SECOND};

/// A message that is being moved back is deferred by this, so that no consumer gets it meanwhile.
pub(super) const REDRIVE_DELAY: Nanos = 60 * SECOND;

/// Each gap in a backlog adds an extent, and every checkpoint stores all extents. Beyond this many,
/// messages move to the delay queue, which uses more memory but is saved incrementally.
const MAX_EXTENTS: usize = 1024;

/// What one call of [`Redrive::run_step`] has done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RedriveStep {
    /// It has brought the matches of one run into memory.
    LoadedRun,
    Searched,
    /// It has moved other messages to the delay queues.
    Defragmented,
    Complete,
}

/// The progress of a search of a dead-letter topic for one channel's messages.
#[derive(Debug)]
pub struct Redrive {
    topic: String,
    channel: String,
    /// Restricts the search to one message, by its current or its original id.
    only_id: Option<u64>,
    /// Whether the delay queues' runs have been searched. Their entries in memory come next.
    has_searched_runs: bool,
    /// The delay queues' entries in memory that have not been searched, last first.
    delayed_entries: Vec<EntryRef>,
    /// The backlogs have been searched up to here.
    position: Position,
    /// Messages that fail again during the redrive are written after this, and stay there.
    end: Position,
    /// Each channel of the dead-letter topic has its own copy of a message, which is moved once.
    found_ids: FoundIds,
}

impl Redrive {
    /// Starts a search of `cursors`, up to `end`. See [`crate::Topic::begin_redrive`].
    pub(super) fn new(
        cursors: &CursorSet,
        end: Position,
        topic: &str,
        channel: &str,
        only_id: Option<u64>,
    ) -> Self {
        let retention_start = cursors[RETENTION_CURSOR].cursor().backlog().find_start();
        let watermark = cursors.redrives().get_watermark(topic, channel);
        let retained_position = retention_start.map_or(end, |start| start.max(watermark));
        let queues = cursors.iter().filter(|queue| !queue.is_retention());
        let starts = queues.filter_map(|queue| queue.cursor().find_queued_start());
        Self {
            topic: topic.to_owned(),
            channel: channel.to_owned(),
            only_id,
            has_searched_runs: false,
            delayed_entries: Vec::new(),
            position: starts.fold(retained_position, Position::min),
            end,
            found_ids: FoundIds::default(),
        }
    }

    /// Whether it may yet record one dead letter in the ledger, for which no watermark follows.
    pub(super) fn needs_ledger_capacity(&self) -> bool {
        self.only_id.is_some() && self.found_ids.is_empty()
    }

    /// Does a bounded part of the search, and adds the matches to `batch`.
    pub(super) fn run_step(
        &mut self,
        cursors: &mut CursorSet,
        log: &mut TopicLog,
        batch: &mut DeadLetterBatch,
        now: Now,
    ) -> io::Result<RedriveStep> {
        if !self.delayed_entries.is_empty() {
            self.search_delay_queues(cursors, log, batch)?;
        } else if !self.has_searched_runs {
            self.search_next_run(cursors, log)?;
            if !self.has_searched_runs {
                return Ok(RedriveStep::LoadedRun);
            }
        } else if self.position >= self.end {
            return Ok(RedriveStep::Complete);
        } else if self.defragment_backlogs(cursors, log, now)? {
            return Ok(RedriveStep::Defragmented);
        } else {
            self.search_backlogs(cursors, log, batch, now)?;
        }
        Ok(RedriveStep::Searched)
    }

    fn is_from_channel(&self, origin: &Origin) -> bool {
        (&origin.topic, &origin.channel) == (&self.topic, &self.channel)
    }

    /// Returns the origin of a block with one message, if that is one to move back.
    fn match_origin(&self, cursors: &CursorSet, block: &Block) -> Option<Origin> {
        let Header { messages, origin, .. } = &block.header;
        let is_match = |origin: &&Origin| {
            messages.count == 1
                && self.is_from_channel(origin)
                && self.only_id.is_none_or(|id| id == messages.first_id || id == origin.id)
                // An earlier batch has marked it as redriven, but other channels may have copies.
                && (self.found_ids.contains(messages.first_id) || !cursors.is_redriven(block))
        };
        origin.as_deref().filter(is_match).cloned()
    }

    /// Returns the block and the origin of a delayed `range`, if it is a message to move back.
    fn match_range<'a>(
        &self,
        cursors: &CursorSet,
        log: &'a mut TopicLog,
        range: &StoredRange,
    ) -> io::Result<Option<(Block<'a>, Origin)>> {
        let block = if range.count() == 1 { log.read_at(range.position())? } else { None };
        let block = block.filter(|block| block.header.messages.first_id == range.messages.first_id);
        Ok(block.and_then(|block| self.match_origin(cursors, &block).map(|origin| (block, origin))))
    }

    /// Searches one run of a delay queue, and brings only its matches into memory. After the last
    /// run, it selects the entries in memory.
    fn search_next_run(&mut self, cursors: &mut CursorSet, log: &mut TopicLog) -> io::Result<()> {
        let next_run = cursors.iter().find_map(|queue| {
            let ranges = queue.cursor().delay_queue().read_unsearched_run(log).transpose()?;
            Some((queue.id(), ranges))
        });
        self.has_searched_runs = next_run.is_none();
        let mut message_ids = BTreeSet::new();
        if let Some((cursor_id, ranges)) = next_run {
            for range in ranges? {
                if self.match_range(cursors, log, &range)?.is_some() {
                    message_ids.insert(range.messages.first_id);
                }
            }
            if let Some(queue) = cursors.get_mut(cursor_id) {
                queue.cursor_mut().load_search_matches(&message_ids, log)?;
            }
        }
        let is_selected = |range: &StoredRange| {
            self.has_searched_runs || message_ids.contains(&range.messages.first_id)
        };
        let entries = cursors.iter().flat_map(|queue| {
            let entries = queue.cursor().delay_queue().iter();
            (entries.filter(|entry| is_selected(&entry.range)))
                .map(|entry| EntryRef { cursor_id: queue.id(), key: entry.key })
        });
        self.delayed_entries = entries.collect();
        self.delayed_entries.reverse();
        Ok(())
    }

    fn search_delay_queues(
        &mut self,
        cursors: &CursorSet,
        log: &mut TopicLog,
        batch: &mut DeadLetterBatch,
    ) -> io::Result<()> {
        for _ in 0..MAX_BATCH_RANGES {
            let Some(entry) = self.delayed_entries.pop_if(|_| !batch.is_full()) else { break };
            if let Some(queue) = cursors.get(entry.cursor_id)
                && let Some(range) = queue.cursor().delay_queue().get(entry.key)
                && let Some((mut block, origin)) = self.match_range(cursors, log, &range)?
            {
                // Without the record, only a redrive that stops before its watermark repeats it.
                let can_record = self.only_id.is_some()
                    || cursors.redrives().can_insert(batch.redriven_positions.len() + 1);
                if can_record && cursors.is_retained_dead_letter(&block) {
                    batch.redriven_positions.push(range.position());
                }
                if self.found_ids.insert(range.messages.first_id) {
                    batch.push_message(origin, block.bodies.next().unwrap_or_default());
                }
                batch.push_source_entry(entry);
            }
        }
        Ok(())
    }

    /// Moves the messages that it finds to the delay queues, and leaves the others in the backlogs.
    fn search_backlogs(
        &mut self,
        cursors: &mut CursorSet,
        log: &mut TopicLog,
        batch: &mut DeadLetterBatch,
        now: Now,
    ) -> io::Result<()> {
        let due = Due::At(now.monotonic + REDRIVE_DELAY);
        for _ in 0..MAX_BATCH_RANGES {
            let block = log.read_next(self.position, self.end)?;
            self.position = block.as_ref().map_or(self.end, |block| block.record.end());
            let Some(block) = block else { break };
            let origin = block.header.origin.as_deref();
            if !origin.is_some_and(|origin| self.is_from_channel(origin)) {
                self.found_ids.skip_unrelated(block.header.messages);
            } else if self.only_id.is_none() {
                batch.watermarked_positions.push(block.record.position);
            }
            let Some(origin) = self.match_origin(cursors, &block) else { continue };
            let (is_retained, range) = (cursors.is_retained_dead_letter(&block), block.to_range());
            let Block { header, mut bodies, record } = block;
            let (position, body) = (record.position, bodies.next().unwrap_or_default().to_vec());
            let mut is_unfinished = false;
            let is_searched = |queue: &&mut Queue| {
                !queue.is_retention() && !queue.cursor().annotations().tombstones.contains(&range)
            };
            for queue in cursors.iter_mut().filter(is_searched) {
                if let Some(key) = queue.cursor_mut().defer_block(position, &header, due, log)? {
                    batch.push_source_entry(EntryRef { cursor_id: queue.id(), key });
                    is_unfinished = true;
                }
            }
            if is_retained && self.only_id.is_some() {
                batch.redriven_positions.push(position);
            }
            if (is_unfinished || is_retained) && self.found_ids.insert(header.messages.first_id) {
                batch.push_message(origin, &body);
            }
            if batch.is_full() {
                break;
            }
        }
        if self.only_id.is_none() {
            batch.watermark = Some((self.topic.clone(), self.channel.clone(), self.position));
        }
        Ok(())
    }

    /// Moves searched messages out of backlogs with more than [`MAX_EXTENTS`]. Returns whether it did.
    fn defragment_backlogs(
        &self,
        cursors: &mut CursorSet,
        log: &mut TopicLog,
        now: Now,
    ) -> io::Result<bool> {
        let mut has_moved = false;
        for queue in cursors.iter_mut().filter(|queue| !queue.is_retention()) {
            for _ in 0..MAX_BATCH_RANGES {
                if queue.cursor().backlog().extent_count() <= MAX_EXTENTS {
                    break;
                }
                let head = queue.peek_filtered(log, now)?;
                let Some(head) = head.filter(|head| head.block_end <= self.position) else { break };
                queue.cursor_mut().move_head_to_delay_queue(&head);
                has_moved = true;
            }
        }
        Ok(has_moved)
    }
}
