//! A cursor holds the messages that one reader of the log has not yet delivered or handed off.

mod annotations;
mod backlog;
mod delay_queue;
mod extent;
mod failure_log;
mod index_set;
mod prioritization;
mod priority_queue;
mod redrive_ledger;
mod scheduler;
mod selection;
mod spilled;
mod tombstones;
mod truncation;

use std::io;
use std::ops::RangeInclusive;

use nsq_log::Position;
use nsq_settings::{Filter, Ordering};
use serde::{Deserialize, Serialize};

use crate::block::{Block, Header};
use crate::clock_shift::ClockShift;
use crate::due::Due;
use crate::ordering::{QueueSize, Sequencer};
use crate::range::{BacklogHead, Relocation, ScheduledRange, StoredRange};
use crate::topic_log::TopicLog;
use crate::{CursorId, MessageRange, Nanos, Now, RETENTION_CURSOR};
pub(crate) use annotations::Annotations;
pub(crate) use backlog::{Backlog, TruncationBound};
use delay_queue::ReadCounters;
pub(crate) use delay_queue::{
    DelayChange, DelayEntry, DelayKey, DelayQueue, MAX_RUN_ENTRIES, Run, RunChange, SavedDelayQueue,
};
use failure_log::FailureLog;
use index_set::IndexSet;
pub(crate) use priority_queue::PriorityQueue;
pub(crate) use redrive_ledger::RedriveLedger;
use scheduler::Scheduler;
use selection::{AllMessages, Selection};
pub(crate) use tombstones::{RangePrefix, Tombstones};

/// How many due entries are sampled for the oldest timestamp. There can be millions, and those
/// that have been due longest are representative.
const TIMESTAMP_SAMPLE_SIZE: usize = 64;

/// The waiting messages of one reader of the log. Each is in the backlog, in the delay queue, in
/// the sequencer of an ordered channel, or in the priority queue of a channel with `priority`.
///
/// Every method that changes checkpointed state sets the dirty flag, and every method that removes
/// messages from the middle of the backlog tells the scheduler of the gap.
#[derive(Debug)]
pub(crate) struct Cursor {
    id: CursorId,
    state: CursorState,
    delay_queue: DelayQueue,
    annotations: Annotations,
    /// The channel's filter, for the delayed messages that it inherits.
    filter: Option<Box<Filter>>,
    read_counters: ReadCounters,
    is_dirty: bool,
}

/// The part of a cursor that each checkpoint stores in full. The order of its fields is fixed.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct CursorState {
    created: Nanos,
    emptied: Nanos,
    /// The time of the last applied rewind request, or 0 if there was none. `None` until the
    /// channel's `startFrom` has been applied.
    rewound: Option<Nanos>,
    backlog: Backlog,
    scheduler: Scheduler,
}

impl CursorState {
    /// Whether state from a checkpoint is consistent.
    pub fn is_valid(&self) -> bool {
        self.backlog.is_valid() && self.scheduler.is_valid()
    }

    /// Returns a copy with the `retained` messages, and by how many messages that is larger.
    /// Returns `None` if `retained` is empty.
    fn plan_rewind(
        &self,
        retained: &Backlog,
        log: &mut TopicLog,
    ) -> io::Result<Option<(Self, u64)>> {
        let Some(start) = retained.find_start() else { return Ok(None) };
        let mut state = self.clone();
        state.backlog.remove_retained(start, log)?;
        if let Some(queue) = state.scheduler.as_priority_queue_mut() {
            queue.remove_retained(start, log)?;
        }
        state.backlog.extend_from(retained);
        let added_count = state.count_messages().saturating_sub(self.count_messages());
        Ok(Some((state, added_count)))
    }

    fn count_messages(&self) -> u64 {
        self.backlog.count() + self.scheduler.compute_size().count
    }
}

impl Cursor {
    /// Creates an empty cursor.
    pub fn new(id: CursorId) -> Self {
        Self::restore(id, CursorState::default(), [])
    }

    /// Creates a cursor from checkpointed `state`, with `delayed` in its delay queue.
    pub fn restore(
        id: CursorId,
        state: CursorState,
        delayed: impl IntoIterator<Item = ScheduledRange>,
    ) -> Self {
        let mut cursor = Self {
            id,
            state,
            delay_queue: DelayQueue::default(),
            annotations: Annotations::default(),
            filter: None,
            read_counters: ReadCounters::default(),
            is_dirty: true,
        };
        delayed.into_iter().for_each(|entry| _ = cursor.schedule(entry.due, entry.range));
        cursor
    }

    /// Replaces the delay queue with `saved`. The current entries stay, ahead of equal due times.
    pub fn restore_delay_queue(&mut self, saved: SavedDelayQueue) {
        let old = std::mem::replace(self.delay_queue_mut(), DelayQueue::from_saved(saved));
        for entry in old.iter_scheduled().collect::<Vec<_>>().into_iter().rev() {
            self.schedule_first(entry.due, entry.range);
        }
    }

    /// The id that block headers use for this cursor.
    pub fn id(&self) -> CursorId {
        self.id
    }

    /// The state for a checkpoint, apart from the delay queue.
    pub fn state(&self) -> &CursorState {
        &self.state
    }

    /// When the channel or topic was created.
    pub fn creation_time(&self) -> Nanos {
        self.state.created
    }

    /// The cutoff time of the last [`Self::empty`].
    pub fn empty_cutoff_time(&self) -> Nanos {
        self.state.emptied
    }

    /// The time of the last applied rewind request. `None` until `startFrom` has been applied.
    pub fn rewind_request_time(&self) -> Option<Nanos> {
        self.state.rewound
    }

    /// The messages that have not been taken from the log.
    pub fn backlog(&self) -> &Backlog {
        &self.state.backlog
    }

    /// The deferred and requeued messages, and the dead letters.
    pub fn delay_queue(&self) -> &DelayQueue {
        &self.delay_queue
    }

    /// What is recorded about single messages.
    pub fn annotations(&self) -> &Annotations {
        &self.annotations
    }

    /// The annotations, for a change that the next checkpoint must store.
    pub fn annotations_mut(&mut self) -> &mut Annotations {
        self.is_dirty = true;
        &mut self.annotations
    }

    /// The messages that wait for their key or sort window, if the channel is ordered.
    pub fn sequencer(&self) -> Option<&Sequencer> {
        self.state.scheduler.as_sequencer()
    }

    /// Whether the message `id` has left the sequencer, and blocks its successors until it is released.
    pub fn is_outstanding(&self, id: u64) -> bool {
        self.sequencer().is_some_and(|sequencer| sequencer.is_outstanding(id))
    }

    /// Whether anything has changed since [`Self::mark_saved`].
    pub fn is_dirty(&self) -> bool {
        self.is_dirty || self.delay_queue.has_unsaved_runs()
    }

    /// The number of messages that are due.
    pub fn depth(&self) -> u64 {
        self.state.count_messages() + self.delay_queue.due_count()
    }

    /// The number of messages, including deferred ones and dead letters.
    pub fn waiting_count(&self) -> u64 {
        self.depth() + self.delay_queue.deferred_count() + self.delay_queue.dead_letter_count()
    }

    /// The estimated size of all messages.
    pub fn waiting_bytes(&self) -> u64 {
        self.backlog().bytes()
            + self.delay_queue.bytes()
            + self.state.scheduler.compute_size().bytes
    }

    /// Iterates over the segments that the sequencer must scan again.
    pub fn iter_rescan_segments(&self) -> impl Iterator<Item = RangeInclusive<u64>> {
        self.sequencer().into_iter().flat_map(Sequencer::collect_rescan_segments)
    }

    /// Returns the approximate timestamp of the oldest due message, without reading the log.
    pub fn estimate_oldest_timestamp(&self) -> Option<Nanos> {
        let due =
            self.delay_queue.iter().take_while(|entry| self.delay_queue.is_due(entry.key.due()));
        due.take(TIMESTAMP_SAMPLE_SIZE)
            .map(|entry| entry.range.timestamp())
            .chain(self.estimate_oldest_undelayed())
            .min()
    }

    /// Like [`Self::estimate_oldest_timestamp`], but a delayed message counts from its due time. That
    /// is on the monotonic clock, so a jump of the system clock offsets it.
    pub fn estimate_due_since(&self) -> Option<Nanos> {
        let first_due = self.delay_queue.peek_due();
        let due_time =
            first_due.and_then(|entry| Some(entry.key.due().time()?.max(entry.range.timestamp())));
        due_time.into_iter().chain(self.estimate_oldest_undelayed()).min()
    }

    fn estimate_oldest_undelayed(&self) -> Option<Nanos> {
        let scheduled = self.state.scheduler.find_oldest_timestamp();
        self.backlog().oldest_timestamp().into_iter().chain(scheduled).min()
    }

    /// Returns the approximate timestamp of the oldest message that could be taken now.
    pub fn estimate_oldest_available(&self, now: Now) -> Option<Nanos> {
        let undelivered = match self.sequencer().filter(|sequencer| !sequencer.is_idle()) {
            Some(sequencer) if sequencer.needs_refill() => Some(now.wall),
            Some(sequencer) => sequencer.peek_next(now, true).map(|range| range.timestamp()),
            None => {
                (self.state.scheduler.find_oldest_timestamp()).or(self.backlog().oldest_timestamp())
            }
        };
        let due = self.delay_queue.peek_due().map(|entry| entry.range.timestamp());
        undelivered.into_iter().chain(due).min()
    }

    /// Records that a checkpoint has the current state.
    pub fn mark_saved(&mut self) {
        self.delay_queue.mark_saved();
        self.is_dirty = false;
    }

    /// Sets the creation time.
    pub fn set_created(&mut self, created: Nanos) {
        if self.state.created != created {
            self.state_mut().created = created;
        }
    }

    /// Records that the rewind request of `request_time` has been applied.
    pub fn set_rewind_request_time(&mut self, request_time: Nanos) {
        self.state_mut().rewound = Some(request_time);
    }

    /// Adds a block that has just been written. Unless `keeps_dead_letters` is set, a dead letter
    /// becomes due.
    pub fn add_block(&mut self, block: &Block, keeps_dead_letters: bool) {
        let id = self.id;
        match block.header.due.filter(|_| id != RETENTION_CURSOR) {
            Some(Due::DeadLetter) if !keeps_dead_letters => {
                self.schedule(Due::IMMEDIATELY, block.to_range());
            }
            Some(due) => _ = self.schedule(due, block.to_range()),
            None => {
                let CursorState { backlog, scheduler, .. } = self.state_mut();
                match scheduler.as_priority_queue_mut() {
                    Some(queue) if queue.has_key() && backlog.count() == 0 => queue.push(id, block),
                    _ => backlog.push(id, block),
                }
            }
        }
    }

    /// Adds a copy of the messages of `source`. The delayed ones in memory are filtered now, and the
    /// others as they are read.
    pub fn copy_messages_from(&mut self, source: &Self, log: &mut TopicLog) {
        self.state_mut().backlog.extend_from(source.backlog());
        self.annotations.tombstones.extend_from(&source.annotations.tombstones);
        let (delay_queue, _, mut reader) = self.split_delay_queue(log);
        for ScheduledRange { due, range } in source.delay_queue.iter_scheduled() {
            reader.filter_range(range, |range| _ = delay_queue.schedule(due, range));
        }
        delay_queue.inherit_runs(&source.delay_queue);
    }

    /// Adds the `retained` messages to the backlog. Returns by how many messages that grew.
    pub fn rewind(&mut self, retained: &Backlog, log: &mut TopicLog) -> io::Result<u64> {
        let Some((state, added_count)) = self.state.plan_rewind(retained, log)? else {
            return Ok(0);
        };
        self.state = state;
        self.record_backlog_gap();
        Ok(added_count)
    }

    /// Returns what [`Self::rewind`] would.
    pub fn preview_rewind(&self, retained: &Backlog, log: &mut TopicLog) -> io::Result<u64> {
        Ok(self.state.plan_rewind(retained, log)?.map_or(0, |(_, added_count)| added_count))
    }

    /// Returns the next messages of the priority queue if there is one, and else of the backlog.
    /// They stay until [`Self::advance_backlog`].
    pub fn peek_backlog(&mut self, log: &mut TopicLog) -> io::Result<Option<BacklogHead>> {
        self.peek_backlog_before(None, log)
    }

    /// Like [`Self::peek_backlog`], but skips a priority whose next block is not before `end`.
    pub fn peek_backlog_before(
        &mut self,
        end: Option<Position>,
        log: &mut TopicLog,
    ) -> io::Result<Option<BacklogHead>> {
        match self.state.scheduler.as_priority_queue_mut() {
            Some(queue) => queue.peek_head(self.id, end, log),
            None => self.state.backlog.peek_head(log),
        }
    }

    /// Removes `count` messages of the result of [`Self::peek_backlog`].
    pub fn advance_backlog(&mut self, count: u64) {
        if let Some(queue) = self.state_mut().scheduler.as_priority_queue_mut() {
            return queue.advance(count);
        }
        let backlog = &mut self.state_mut().backlog;
        let old_extent_count = backlog.extent_count();
        backlog.advance(count);
        // The blocks between two extents may have been removed.
        if old_extent_count > 1 && backlog.extent_count() < old_extent_count {
            self.record_backlog_gap();
        }
    }

    /// Returns the number of messages found to be missing since the last call.
    pub fn take_lost_count(&mut self) -> u64 {
        let queue = self.state.scheduler.as_priority_queue_mut();
        self.state.backlog.take_lost_count()
            + queue.map_or(0, PriorityQueue::take_lost_count)
            + std::mem::take(&mut self.read_counters.lost)
    }

    /// Moves `head` from the backlog to the front of the delay queue.
    pub fn move_head_to_delay_queue(&mut self, head: &BacklogHead) {
        self.schedule_live(Due::IMMEDIATELY, head.range);
        self.advance_backlog(head.range.count());
        self.record_backlog_gap();
    }

    /// Moves the block at `position` from the backlog to the delay queue, if the backlog has it.
    /// Returns the key of its last range.
    pub fn defer_block(
        &mut self,
        position: Position,
        header: &Header,
        due: Due,
        log: &mut TopicLog,
    ) -> io::Result<Option<DelayKey>> {
        let mut ranges = self.state.backlog.remove_block(position, header, log)?;
        let mut result = Ok(());
        if let Some(queue) = self.state.scheduler.as_priority_queue_mut() {
            result = queue.remove_block(position, header, log, &mut ranges);
        }
        let mut last_key = None;
        for range in ranges {
            self.record_backlog_gap();
            last_key = Some(self.schedule(due, range));
        }
        result.map(|()| last_key)
    }

    /// Adds `range` to the delay queue, after the entries with the same due time.
    pub fn schedule(&mut self, due: Due, range: StoredRange) -> DelayKey {
        self.delay_queue_mut().schedule(due, range)
    }

    /// Adds `range` to the delay queue, before the entries with the same due time.
    pub fn schedule_first(&mut self, due: Due, range: StoredRange) {
        self.delay_queue_mut().schedule_first(due, range);
    }

    /// Removes up to `max_count` messages from the delay queue's entry `key`.
    pub fn take_delayed(&mut self, key: DelayKey, max_count: u64) -> Option<StoredRange> {
        self.delay_queue_mut().take_front(key, max_count)
    }

    /// Counts the deferred messages whose due time is at most `now` as due.
    pub fn promote_due(&mut self, now: Nanos) {
        self.delay_queue.promote_due(now);
    }

    /// Converts every due time to this process's clock.
    pub fn shift_due_times(&mut self, shift: ClockShift) {
        self.delay_queue_mut().shift_due_times(shift);
    }

    /// Makes all dead letters due.
    pub fn requeue_dead_letters(&mut self) {
        for DelayEntry { key, range } in self.delay_queue.iter_dead_letters().collect::<Vec<_>>() {
            self.take_delayed(key, range.count());
            self.schedule(Due::IMMEDIATELY, range);
        }
    }

    /// Records that `messages`, which were taken earlier, will not return. The next checkpoint
    /// omits them, and the sequencer unlocks their keys.
    pub fn release_messages(&mut self, messages: MessageRange) {
        if let Some(sequencer) = self.state_mut().scheduler.as_sequencer_mut() {
            (messages.first_id..messages.end_id()).for_each(|id| sequencer.release(id));
        }
    }

    /// Records a change to the messages in flight or in handoff, which the next checkpoint must store.
    pub fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    /// The sequencer, for a change that the next checkpoint must store.
    pub fn sequencer_mut(&mut self) -> Option<&mut Sequencer> {
        self.is_dirty |= self.sequencer().is_some();
        self.state.scheduler.as_sequencer_mut()
    }

    /// See [`Scheduler::apply_ordering`].
    pub fn apply_ordering(&mut self, ordering: Option<&Ordering>) -> bool {
        self.state.scheduler.apply_ordering(ordering)
    }

    /// Frees the sequencer's memory. No message changes its state, so no checkpoint is needed.
    pub fn trim_sequencer(&mut self, now: Nanos) {
        if let Some(sequencer) = self.state.scheduler.as_sequencer_mut() {
            sequencer.trim_memory(now);
        }
    }

    /// Points messages at the compacted copies of their blocks.
    pub fn relocate(&mut self, relocation: impl Relocation) {
        self.state_mut().scheduler.relocate(relocation);
        self.annotations.tombstones.relocate(relocation);
        self.delay_queue_mut().filter_map_ranges(|range| {
            Some(StoredRange { location: relocation(range.location), ..range })
        });
    }

    fn sequenced_size(&self) -> QueueSize {
        self.sequencer().map(Sequencer::size).unwrap_or_default()
    }

    fn record_backlog_gap(&mut self) {
        self.state_mut().scheduler.record_gap();
    }

    fn state_mut(&mut self) -> &mut CursorState {
        self.is_dirty = true;
        &mut self.state
    }

    fn delay_queue_mut(&mut self) -> &mut DelayQueue {
        self.is_dirty = true;
        &mut self.delay_queue
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FIRST_CHANNEL_CURSOR;
    use crate::test_support::{NOW, append_block, create_log, create_range};

    fn create_saved_cursor(log: &mut TopicLog) -> Cursor {
        let mut cursor = Cursor::new(FIRST_CHANNEL_CURSOR);
        cursor.add_block(&append_block(log, &["a", "b"]), false);
        cursor.schedule(Due::DeadLetter, create_range(0, 1));
        cursor.mark_saved();
        cursor
    }

    #[test]
    fn mutators_set_the_dirty_flag() {
        let mutators: [fn(&mut Cursor, &mut TopicLog); 9] = [
            |cursor, log| cursor.add_block(&append_block(log, &["c"]), false),
            |cursor, _| cursor.advance_backlog(1),
            |cursor, _| _ = cursor.schedule(Due::At(1), create_range(1, 1)),
            |cursor, _| cursor.requeue_dead_letters(),
            |cursor, _| cursor.release_messages(create_range(1, 1).messages),
            |cursor, _| cursor.set_created(1),
            |cursor, _| cursor.clear(),
            |cursor, log| cursor.empty(1, log).unwrap(),
            |cursor, log| _ = cursor.truncate_front(TruncationBound::MaxBytes(0), log).unwrap(),
        ];
        for (index, mutate) in mutators.into_iter().enumerate() {
            let mut log = create_log();
            let mut cursor = create_saved_cursor(&mut log);
            mutate(&mut cursor, &mut log);
            assert!(cursor.is_dirty(), "mutator {index}");
        }
    }

    #[test]
    fn calls_without_effect_leave_the_cursor_clean() {
        let mut log = create_log();
        let mut cursor = create_saved_cursor(&mut log);
        cursor.peek_backlog(&mut log).unwrap();
        cursor.promote_due(NOW.monotonic);
        cursor.set_created(0);
        cursor.truncate_front(TruncationBound::MaxBytes(u64::MAX), &mut log).unwrap();
        assert!(!cursor.is_dirty());
        assert_eq!((cursor.depth(), cursor.waiting_count()), (2, 3));
    }

    #[test]
    fn removed_dead_letters_do_not_postpone_the_next_spill() {
        let (mut log, mut cursor) = (create_log(), Cursor::new(FIRST_CHANNEL_CURSOR));
        cursor.set_spill_threshold(8);
        (0..100).for_each(|id| _ = cursor.schedule(Due::DeadLetter, create_range(id, 1)));
        cursor.run_spill_step(&mut log, 0).unwrap();
        assert_eq!(cursor.delay_queue().find_spill_time(), crate::NEVER);

        cursor.clear();
        (0..9).for_each(|id| _ = cursor.schedule(Due::At(1), create_range(id, 1)));
        assert!(cursor.delay_queue().find_spill_time() < crate::NEVER);
    }

    #[test]
    fn defer_block_keeps_the_rest_of_the_backlog_in_order() {
        let (mut log, mut cursor) = (create_log(), Cursor::new(FIRST_CHANNEL_CURSOR));
        let [first, second, third] = ["a", "b", "c"].map(|body| {
            let block = append_block(&mut log, &[body]);
            cursor.add_block(&block, false);
            (block.to_range(), block.header)
        });
        let key = cursor.defer_block(second.0.position(), &second.1, Due::At(9), &mut log);
        assert_eq!(cursor.delay_queue().get(key.unwrap().unwrap()), Some(second.0));
        for (expected, _) in [first, third] {
            assert_eq!(cursor.peek_backlog(&mut log).unwrap().unwrap().range, expected);
            cursor.advance_backlog(1);
        }
        assert_eq!(cursor.backlog().count(), 0);
    }
}
