//! The methods of [`DelayQueue`] that move entries from memory to runs, and merge runs.

use std::io;

use nsq_log::{AppendError, Position};

use super::pages::{ENTRIES_PER_PAGE, ENTRY_BYTES};
use super::{DelayEntry, DelayQueue, MAX_RUN_ENTRIES, Run, RunId, RunReader};
use crate::due::Due;
use crate::range::StoredRange;
use crate::{MILLISECOND, NEVER, Nanos};

/// The pause between two steps, which lets other work run.
const STEP_INTERVAL: Nanos = MILLISECOND;

/// When a delay queue spills.
#[derive(Debug, Default)]
pub(super) struct SpillSchedule {
    /// The number of entries beyond which the queue spills. It is 0 before the first step.
    pub threshold: u32,
    /// The entries that the last spill had to leave in memory. They do not count for `threshold`.
    pinned_count: usize,
    /// No step runs before this time.
    resume_time: Nanos,
    /// No entry leaves memory before this time, but existing runs are still written and merged.
    unpin_time: Nanos,
}

impl SpillSchedule {
    /// Records that `entry_count` entries remain in memory, so no more than those are pinned.
    pub fn limit_pinned_count(&mut self, entry_count: usize) {
        self.pinned_count = self.pinned_count.min(entry_count);
    }
}

impl DelayQueue {
    /// Returns when [`Self::run_spill_step`] is next needed, which may be in the past.
    pub fn find_spill_time(&self) -> Nanos {
        if self.runs().has_unwritten() || (self.runs().is_fragmented() && self.can_rewrite()) {
            self.schedule.resume_time
        } else if self.is_over_threshold() {
            self.schedule.resume_time.max(self.schedule.unpin_time)
        } else {
            NEVER
        }
    }

    /// Whether entries are in memory only until they are spilled and flushed.
    pub fn has_unflushed_spill(&self) -> bool {
        self.is_over_threshold() || self.runs().unflushed_entry_count() > 0
    }

    /// Returns the most bytes that [`Self::run_spill_step`] writes, apart from a merge.
    pub fn estimate_spill_bytes(&self) -> u64 {
        self.entry_count() * ENTRY_BYTES as u64
    }

    /// Sets the number of entries beyond which the queue spills.
    pub fn set_spill_threshold(&mut self, threshold: u32) {
        self.schedule.threshold = threshold;
    }

    /// Keeps the entries in memory, and so their keys valid, until `time`, which replaces that of
    /// an earlier call.
    pub fn pin_entries(&mut self, time: Nanos) {
        self.schedule.unpin_time = time;
    }

    /// Runs no step until `time`.
    pub fn suspend_spilling(&mut self, time: Nanos) {
        self.schedule.resume_time = self.schedule.resume_time.max(time);
    }

    /// Moves all but the first entries to runs if there are too many, merges some runs, and appends
    /// the new ones to the log. An entry for which `is_pinned` returns true stays in memory.
    pub fn run_spill_step(
        &mut self,
        is_pinned: impl Fn(&StoredRange) -> bool,
        reader: &mut RunReader,
        now: Nanos,
    ) -> Result<(), AppendError> {
        self.suspend_spilling(now + STEP_INTERVAL);
        let merge_result = self.merge_runs(reader);
        if self.is_over_threshold() && now >= self.schedule.unpin_time {
            let kept_count = self.schedule.threshold as usize / 4;
            let later = self.entries.iter().skip(kept_count).map(DelayEntry::from);
            let delayed = later.take_while(|entry| entry.key.due() != Due::DeadLetter);
            self.spill(delayed.filter(|entry| !is_pinned(&entry.range)).collect());
            self.schedule.pinned_count = self.entries.len().saturating_sub(kept_count);
        }
        self.runs_mut().write_runs(reader.log)?;
        Ok(merge_result?)
    }

    /// Moves the due entries for which `is_pinned` returns false to runs.
    pub fn spill_due(&mut self, is_pinned: impl Fn(&StoredRange) -> bool) {
        let is_suspended =
            self.schedule.resume_time > self.promoted_until.saturating_add(STEP_INTERVAL);
        if is_suspended || self.promoted_until < self.schedule.unpin_time {
            return;
        }
        let due = self.entries.range(..=self.max_due_key()).map(DelayEntry::from);
        self.spill(due.filter(|entry| !is_pinned(&entry.range)).collect());
    }

    /// Applies a flush of the log up to `flushed_end`, which is `None` if it failed.
    pub fn end_flush(&mut self, flushed_end: Option<Position>) {
        self.runs.iter_mut().for_each(|runs| runs.end_flush(flushed_end));
    }

    /// Replaces runs that have pages in `segment` with unwritten ones, so that it can be freed.
    pub fn rewrite_pages_in(&mut self, segment: u64, reader: &mut RunReader) -> io::Result<()> {
        for id in self.select_runs(|run| run.pages_end().is_some_and(|end| end.segment == segment))
        {
            if self.can_rewrite() {
                self.rewrite_run(id, reader, |_| true)?;
            }
        }
        Ok(())
    }

    /// Drops the spilled messages with a timestamp before `cutoff_time`.
    pub fn drop_spilled_before(
        &mut self,
        cutoff_time: Nanos,
        reader: &mut RunReader,
    ) -> io::Result<()> {
        self.remove_runs(|run| *run.timestamps().end() < cutoff_time);
        for id in self.select_runs(|run| *run.timestamps().start() < cutoff_time) {
            self.rewrite_run(id, reader, |entry| entry.range.timestamp() >= cutoff_time)?;
        }
        Ok(())
    }

    /// Adds the runs of `source`, without reading them.
    pub fn inherit_runs(&mut self, source: &Self) {
        self.last_serial = self.last_serial.max(source.last_serial);
        source.iter_runs().for_each(|run| _ = self.runs_mut().add(run.to_inherited()));
    }

    pub(super) fn select_runs(&self, predicate: impl Fn(&Run) -> bool) -> Vec<RunId> {
        self.runs().iter().filter(|(_, run)| predicate(run)).map(|(id, _)| id).collect()
    }

    pub(super) fn remove_runs(&mut self, predicate: impl Fn(&Run) -> bool) {
        self.select_runs(predicate).into_iter().for_each(|id| _ = self.runs_mut().remove(id));
    }

    /// Replaces the run `id` with its entries for which `is_kept` returns true. Returns the others.
    pub(super) fn rewrite_run(
        &mut self,
        id: RunId,
        reader: &mut RunReader,
        is_kept: impl Fn(&DelayEntry) -> bool,
    ) -> io::Result<Vec<DelayEntry>> {
        let (kept, others) = self.take_run(id, reader)?.into_iter().partition(is_kept);
        self.add_runs(kept);
        Ok(others)
    }

    fn is_over_threshold(&self) -> bool {
        self.entries.len() > self.schedule.threshold as usize + self.schedule.pinned_count
    }

    /// Whether few enough entries wait for a flush that more may be read back into memory.
    fn can_rewrite(&self) -> bool {
        self.runs().unflushed_entry_count() <= 2 * u64::from(self.schedule.threshold)
    }

    fn merge_runs(&mut self, reader: &mut RunReader) -> io::Result<()> {
        let (max_entry_count, mut read_count) =
            (MAX_RUN_ENTRIES.min(4 * self.schedule.threshold), 0);
        while read_count < MAX_RUN_ENTRIES as usize
            && self.can_rewrite()
            && let Some(ids) = self.runs_mut().select_merge(max_entry_count)
        {
            let mut merged = Vec::new();
            let result = ids.iter().try_for_each(|id| {
                self.take_run(*id, reader).map(|entries| merged.extend(entries))
            });
            read_count += merged.len() + ids.len() * ENTRIES_PER_PAGE as usize;
            self.add_runs(merged);
            result?;
        }
        Ok(())
    }

    pub(super) fn take_run(
        &mut self,
        id: RunId,
        reader: &mut RunReader,
    ) -> io::Result<Vec<DelayEntry>> {
        let entries = reader.read_all(self.runs().get(id))?;
        self.runs_mut().remove(id);
        Ok(entries)
    }

    fn spill(&mut self, entries: Vec<DelayEntry>) {
        entries.iter().for_each(|entry| _ = self.remove(entry.key));
        self.add_runs(entries);
    }

    fn add_runs(&mut self, mut entries: Vec<DelayEntry>) {
        entries.sort_by_key(|entry| (entry.range.segment(), entry.key));
        let segments = entries.chunk_by(|a, b| a.range.segment() == b.range.segment());
        for chunk in segments.flat_map(|entries| entries.chunks(MAX_RUN_ENTRIES as usize)) {
            let run = Run::new(chunk.to_vec(), self.promoted_until);
            self.runs_mut().add(run);
        }
    }
}
