use std::collections::{BTreeMap, BTreeSet};

use nsq_log::{AppendError, Position};
use serde::{Deserialize, Serialize};

use super::pages::ENTRIES_PER_PAGE;
use super::{DelayKey, MAX_RUN_ENTRIES, Run};
use crate::topic_log::TopicLog;
use crate::{MILLISECOND, NEVER, Nanos};

/// This many runs of one segment are merged once their sizes are within the same power of it. An
/// entry is therefore rewritten at most seven times.
const MERGE_FACTOR: u32 = 4;

/// How far the count of overdue messages may lag. Each count reads a page of every affected run.
const COUNT_INTERVAL: Nanos = 250 * MILLISECOND;

/// Identifies a run of one cursor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct RunId {
    segment: u64,
    number: u32,
}

/// The state of a run in a checkpoint.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct RunChange {
    pub id: RunId,
    /// `None` if the run was removed.
    pub run: Option<Run>,
}

/// The runs of one delay queue, indexed by segment and by their first keys.
#[derive(Debug, Default)]
pub(super) struct RunSet {
    runs: BTreeMap<RunId, Run>,
    heads: BTreeSet<(DelayKey, RunId)>,
    unwritten_ids: BTreeSet<RunId>,
    unflushed_ids: BTreeSet<RunId>,
    changed_ids: BTreeSet<RunId>,
    /// The runs that the current redrive has searched. An id may outlive its run.
    searched_ids: BTreeSet<RunId>,
    /// The segments that may have runs to merge.
    fragmented_segments: BTreeSet<u64>,
    unflushed_entry_count: u64,
    message_count: u64,
    overdue_count: u64,
    bytes: u64,
    /// When, and at which run, [`Self::count_overdue`] continues.
    next_count_time: Nanos,
    next_counted_id: RunId,
}

impl RunSet {
    /// The number of runs.
    pub fn run_count(&self) -> usize {
        self.runs.len()
    }

    /// The number of entries that are still in memory.
    pub fn unflushed_entry_count(&self) -> u64 {
        self.unflushed_entry_count
    }

    /// The number of messages.
    pub fn message_count(&self) -> u64 {
        self.message_count
    }

    /// The number of messages that count as due.
    pub fn overdue_count(&self) -> u64 {
        self.overdue_count
    }

    /// The estimated size of the messages.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// When [`Self::count_overdue`] is next needed, once the first key is due.
    pub fn next_count_time(&self) -> Nanos {
        self.next_count_time
    }

    /// Whether [`Self::write_runs`] has anything to write.
    pub fn has_unwritten(&self) -> bool {
        !self.unwritten_ids.is_empty()
    }

    /// Whether [`Self::select_merge`] may find runs.
    pub fn is_fragmented(&self) -> bool {
        !self.fragmented_segments.is_empty()
    }

    /// Returns the lowest key of all runs, and its run.
    pub fn peek_head(&self) -> Option<(DelayKey, RunId)> {
        self.heads.first().copied()
    }

    /// Returns the run `id`, which must exist.
    pub fn get(&self, id: RunId) -> &Run {
        &self.runs[&id]
    }

    /// Iterates over the runs in segment order.
    pub fn iter(&self) -> impl Iterator<Item = (RunId, &Run)> {
        self.runs.iter().map(|(id, run)| (*id, run))
    }

    /// Iterates over the runs whose messages are in `segment`.
    pub fn iter_segment(&self, segment: u64) -> impl DoubleEndedIterator<Item = (RunId, &Run)> {
        let ids = RunId { segment, number: 0 }..=RunId { segment, number: u32::MAX };
        self.runs.range(ids).map(|(id, run)| (*id, run))
    }

    /// Adds `run` under the lowest unused id of its segment, and returns that id.
    pub fn add(&mut self, run: Run) -> RunId {
        let segment = run.segment();
        let numbers = self.iter_segment(segment).map(|(id, _)| id.number);
        let number = (0..).zip(numbers).take_while(|(index, number)| index == number).count();
        self.next_count_time = self.next_count_time.min(run.next_overdue_time());
        let id = RunId { segment, number: number as u32 };
        self.searched_ids.remove(&id);
        self.insert(id, run);
        if self.iter_segment(segment).nth(MERGE_FACTOR as usize - 1).is_some() {
            self.fragmented_segments.insert(segment);
        }
        id
    }

    /// Returns a run that is new, or was not marked since [`Self::clear_searched`].
    pub fn find_unsearched(&self) -> Option<RunId> {
        self.runs.keys().copied().find(|id| !self.searched_ids.contains(id))
    }

    /// Records that the run `id` was searched.
    pub fn mark_searched(&mut self, id: RunId) {
        self.searched_ids.insert(id);
    }

    /// Makes every run unsearched.
    pub fn clear_searched(&mut self) {
        self.searched_ids.clear();
    }

    /// Removes the run `id`, which must exist.
    pub fn remove(&mut self, id: RunId) -> Run {
        let run = self.runs.remove(&id).expect("run ids come from this set");
        self.heads.remove(&(run.next_key(), id));
        self.unwritten_ids.remove(&id);
        self.unflushed_ids.remove(&id);
        self.changed_ids.insert(id);
        self.unflushed_entry_count -= run.unflushed_count();
        self.message_count -= run.message_count();
        self.overdue_count -= run.overdue_count();
        self.bytes -= run.bytes();
        run
    }

    /// Changes the run `id`, which must exist.
    pub fn update<T>(&mut self, id: RunId, update: impl FnOnce(&mut Run) -> T) -> T {
        let mut run = self.remove(id);
        let result = update(&mut run);
        self.insert(id, run);
        result
    }

    /// Appends the unwritten runs to `log`.
    pub fn write_runs(&mut self, log: &mut TopicLog) -> Result<(), AppendError> {
        while let Some(&id) = self.unwritten_ids.first() {
            self.update(id, |run| run.write(log))?;
        }
        Ok(())
    }

    /// Applies a flush of the log up to `flushed_end`, which is `None` if it failed.
    pub fn end_flush(&mut self, flushed_end: Option<Position>) {
        for id in self.unflushed_ids.clone() {
            match (self.get(id).pages_end(), flushed_end) {
                (Some(_), None) => self.update(id, Run::discard_unflushed_pages),
                (Some(end), Some(flushed)) if end <= flushed => self.update(id, Run::mark_flushed),
                _ => {}
            }
        }
    }

    /// Returns the next runs to merge, which together have fewer than `max_entry_count` entries.
    pub fn select_merge(&mut self, max_entry_count: u32) -> Option<Vec<RunId>> {
        while let Some(&segment) = self.fragmented_segments.first() {
            let mut tiers = BTreeMap::<_, Vec<_>>::new();
            for (id, run) in self.iter_segment(segment) {
                if run.remaining_count() < max_entry_count / MERGE_FACTOR {
                    let tier = tiers.entry(run.remaining_count().ilog(MERGE_FACTOR)).or_default();
                    tier.push(id);
                    if tier.len() == MERGE_FACTOR as usize {
                        return Some(std::mem::take(tier));
                    }
                }
            }
            self.fragmented_segments.pop_first();
        }
        None
    }

    /// Counts the messages whose due time is at most `now` as due, in bounded steps. They stay on
    /// disk, so a channel without consumers has its true depth and no more entries in memory.
    pub fn count_overdue(&mut self, now: Nanos, log: &mut TopicLog) {
        if now < self.next_count_time {
            return;
        }
        let mut read_count = 0;
        for (id, run) in self.runs.range_mut(std::mem::take(&mut self.next_counted_id)..) {
            if read_count >= MAX_RUN_ENTRIES {
                (self.next_count_time, self.next_counted_id) = (now + MILLISECOND, *id);
                return;
            }
            if run.next_overdue_time() <= now {
                self.overdue_count -= run.overdue_count();
                read_count += run.count_overdue(now, log) + ENTRIES_PER_PAGE;
                self.overdue_count += run.overdue_count();
            }
        }
        let next_time = self.runs.values().map(Run::next_overdue_time).min().unwrap_or(NEVER);
        self.next_count_time = next_time.max(now + COUNT_INTERVAL);
    }

    /// Returns every run for a snapshot, or else those that changed since [`Self::mark_saved`].
    pub fn collect_changes(&self, is_snapshot: bool) -> Vec<RunChange> {
        let get_change = |&id| RunChange { id, run: self.runs.get(&id).cloned() };
        match is_snapshot {
            true => self.runs.keys().map(get_change).collect(),
            false => self.changed_ids.iter().map(get_change).collect(),
        }
    }

    /// Whether a run has changed since [`Self::mark_saved`].
    pub fn is_dirty(&self) -> bool {
        !self.changed_ids.is_empty()
    }

    /// Records that a checkpoint has all changes so far.
    pub fn mark_saved(&mut self) {
        self.changed_ids.clear();
    }

    fn insert(&mut self, id: RunId, run: Run) {
        self.heads.insert((run.next_key(), id));
        self.unwritten_ids.extend(run.pages_end().is_none().then_some(id));
        self.unflushed_ids.extend((run.unflushed_count() > 0).then_some(id));
        self.changed_ids.insert(id);
        self.unflushed_entry_count += run.unflushed_count();
        self.message_count += run.message_count();
        self.overdue_count += run.overdue_count();
        self.bytes += run.bytes();
        self.runs.insert(id, run);
    }
}
