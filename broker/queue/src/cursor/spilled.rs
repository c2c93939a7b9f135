//! The methods of [`Cursor`] that move its delay queue's entries between memory and the log.

use std::collections::BTreeSet;
use std::io;
use std::ops::RangeInclusive;

use nsq_log::{AppendError, Position};
use nsq_settings::Filter;

use super::delay_queue::RunReader;
use super::{Cursor, DelayQueue};
use crate::Nanos;
use crate::ordering::Sequencer;
use crate::range::StoredRange;
use crate::topic_log::TopicLog;

impl Cursor {
    /// Sets the channel's filter, which applies to the delayed messages that the cursor inherits.
    pub fn set_filter(&mut self, filter: Option<&Filter>) {
        self.filter = filter.cloned().map(Box::new);
    }

    /// Returns the number of delayed messages that the filter has excluded since the last call.
    pub fn take_filtered_count(&mut self) -> u64 {
        std::mem::take(&mut self.read_counters.filtered)
    }

    /// Brings the delay queue's first entry into memory if it is due. Call it before each peek.
    #[inline]
    pub fn load_due(&mut self, log: &mut TopicLog) {
        if !self.delay_queue.has_spilled_due() {
            return;
        }
        let (delay_queue, sequencer, mut reader) = self.split_delay_queue(log);
        if sequencer.is_none_or(Sequencer::has_delayed_capacity) {
            delay_queue.load_due(&mut reader);
        } else {
            // Later entries must not overtake the spilled ones that wait for the sequencer.
            delay_queue.spill_due(|range| is_outstanding(sequencer, range));
        }
        delay_queue.count_overdue(reader.log);
    }

    /// Brings the delay queue's first entry into memory, whether or not it is due.
    pub fn load_first_delayed(&mut self, log: &mut TopicLog) -> io::Result<()> {
        let (delay_queue, _, mut reader) = self.split_delay_queue(log);
        delay_queue.load_first(&mut reader)
    }

    /// Brings the delay queue's entries for the blocks at `offsets` of `segment` into memory. They
    /// stay there until the next [`crate::Topic::advance_time`].
    pub fn load_spilled(
        &mut self,
        segment: u64,
        offsets: RangeInclusive<u32>,
        log: &mut TopicLog,
    ) -> io::Result<()> {
        let (delay_queue, _, mut reader) = self.split_delay_queue(log);
        delay_queue.load_blocks(segment, offsets, &mut reader)
    }

    /// See [`DelayQueue::restart_search`].
    pub fn restart_search(&mut self) {
        self.delay_queue.restart_search();
    }

    /// See [`DelayQueue::load_search_matches`].
    pub fn load_search_matches(
        &mut self,
        message_ids: &BTreeSet<u64>,
        log: &mut TopicLog,
    ) -> io::Result<()> {
        let (delay_queue, _, mut reader) = self.split_delay_queue(log);
        delay_queue.load_search_matches(message_ids, &mut reader)
    }

    /// See [`DelayQueue::pin_entries`].
    pub fn pin_delayed_entries(&mut self, time: Nanos) {
        self.delay_queue.pin_entries(time);
    }

    /// See [`DelayQueue::rewrite_pages_in`].
    pub fn rewrite_pages_in(&mut self, segment: u64, log: &mut TopicLog) -> io::Result<()> {
        let (delay_queue, _, mut reader) = self.split_delay_queue(log);
        delay_queue.rewrite_pages_in(segment, &mut reader)
    }

    /// See [`DelayQueue::set_spill_threshold`].
    pub fn set_spill_threshold(&mut self, threshold: u32) {
        self.delay_queue.set_spill_threshold(threshold);
    }

    /// See [`DelayQueue::suspend_spilling`].
    pub fn suspend_spilling(&mut self, time: Nanos) {
        self.delay_queue.suspend_spilling(time);
    }

    /// See [`DelayQueue::run_spill_step`].
    pub fn run_spill_step(&mut self, log: &mut TopicLog, now: Nanos) -> Result<(), AppendError> {
        let (delay_queue, sequencer, mut reader) = self.split_delay_queue(log);
        delay_queue.run_spill_step(|range| is_outstanding(sequencer, range), &mut reader, now)
    }

    /// See [`DelayQueue::end_flush`].
    pub fn end_flush(&mut self, flushed_end: Option<Position>) {
        self.delay_queue.end_flush(flushed_end);
    }

    /// Borrows the parts that work on runs. The delay queue itself tracks whether those change.
    pub(super) fn split_delay_queue<'a>(
        &'a mut self,
        log: &'a mut TopicLog,
    ) -> (&'a mut DelayQueue, Option<&'a Sequencer>, RunReader<'a>) {
        let Self { id, state, delay_queue, filter, read_counters: counters, .. } = self;
        let reader = RunReader { log, cursor_id: *id, filter: filter.as_deref(), counters };
        (delay_queue, state.scheduler.as_sequencer(), reader)
    }
}

/// A retry that blocks its key stays in memory, so that dropping a run never has to unlock one.
fn is_outstanding(sequencer: Option<&Sequencer>, range: &StoredRange) -> bool {
    sequencer.is_some_and(|sequencer| sequencer.is_outstanding(range.messages.first_id))
}
