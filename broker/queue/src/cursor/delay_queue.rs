//! Deferred and requeued messages, by due time.
//!
//! The first entries are in memory. Once there are too many, the later ones *spill* to the log, as
//! one [`Run`] for each segment that has their messages, and return when they are the next due. A
//! segment's entries can therefore be searched, compacted or rebuilt without reading any others.

mod load;
mod pages;
mod run;
mod run_reader;
mod run_set;
mod search;
mod spill;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::RangeBounds;
use std::sync::LazyLock;

use nsq_memory::{MemoryBudget, MemoryPressure};
use serde::{Deserialize, Serialize};

use crate::clock_shift::ClockShift;
use crate::due::Due;
use crate::range::{MAX_STORED_VALUE, ScheduledRange, StoredRange};
use crate::{NEVER, Nanos};
pub(crate) use run::Run;
pub(crate) use run_reader::{ReadCounters, RunReader};
use run_set::RunSet;
pub(crate) use run_set::{RunChange, RunId};
use spill::SpillSchedule;

/// The most entries in a run, and in memory between two spills. Processing them takes a few
/// milliseconds, which bounds the pause of each step.
pub(crate) const MAX_RUN_ENTRIES: u32 = 16 << 10;

/// A delay queue with at most this many entries is too small to be the cause of memory pressure.
const MAX_NEGLIGIBLE_ENTRIES: u64 = 1000;

/// Identifies an entry of a [`DelayQueue`]. Keys sort by due time, with dead letters last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct DelayKey {
    /// A [`Due`] in its encoded form, which is half the size.
    encoded_due: u64,
    /// Keeps equal due times in insertion order. It is negative for an insertion at the front.
    serial: i64,
}

impl DelayKey {
    fn new(due: Due, serial: i64) -> Self {
        // Decoding maps a time beyond the encodable range to a dead letter, so all of those sort together.
        Self { encoded_due: Due::from(u64::from(due)).into(), serial }
    }

    /// When the entry can be delivered.
    pub fn due(self) -> Due {
        self.encoded_due.into()
    }

    /// Whether a stored key is within bounds.
    pub fn is_valid(self) -> bool {
        self.serial.unsigned_abs() < MAX_STORED_VALUE
    }

    fn shift(self, shift: ClockShift) -> Self {
        Self::new(self.due().shift(shift), self.serial)
    }
}

/// An entry of a [`DelayQueue`].
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct DelayEntry {
    pub key: DelayKey,
    pub range: StoredRange,
}

impl DelayEntry {
    /// Whether a stored entry is within bounds.
    pub fn is_valid(&self) -> bool {
        self.key.is_valid() && self.range.is_valid()
    }
}

impl From<(&DelayKey, &StoredRange)> for DelayEntry {
    fn from((&key, &range): (&DelayKey, &StoredRange)) -> Self {
        Self { key, range }
    }
}

/// The state of an entry in a checkpoint.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct DelayChange {
    pub key: DelayKey,
    /// `None` if the entry was removed.
    pub range: Option<StoredRange>,
}

/// What a journal has of a [`DelayQueue`].
#[derive(Default)]
pub(crate) struct SavedDelayQueue {
    pub entries: BTreeMap<DelayKey, StoredRange>,
    pub runs: BTreeMap<RunId, Run>,
    /// At least the serial of every spilled entry.
    pub last_serial: u64,
}

/// A cursor's deferred and requeued messages by due time, and its dead letters. Their bodies stay
/// in the log.
///
/// The counts include spilled messages. Iterators and lookups see only the entries in memory.
#[derive(Debug, Default)]
pub(crate) struct DelayQueue {
    /// The entries that are not suspects.
    entries: BTreeMap<DelayKey, StoredRange>,
    /// Suspects wait for an isolated consumer. A separate map lets other entries pass without a scan.
    suspects: BTreeMap<DelayKey, StoredRange>,
    /// Entries that are due by this time count in `due_count`, and later ones in `deferred_count`.
    promoted_until: Nanos,
    due_count: u64,
    deferred_count: u64,
    dead_letter_count: u64,
    bytes: u64,
    bytes_by_segment: BTreeMap<u64, u64>,
    last_serial: i64,
    first_unsaved_serial: i64,
    changed_keys: BTreeSet<DelayKey>,
    /// The spilled entries, which the counters above exclude.
    runs: Option<Box<RunSet>>,
    schedule: SpillSchedule,
    /// No run is loaded before this time.
    next_load_time: Nanos,
}

impl DelayQueue {
    /// Creates a queue from a checkpoint.
    pub fn from_saved(saved: SavedDelayQueue) -> Self {
        let mut queue = Self { last_serial: saved.last_serial as i64, ..Self::default() };
        saved.entries.iter().for_each(|entry| queue.restore(entry.into()));
        for mut run in saved.runs.into_values() {
            run.discard_unflushed_pages();
            queue.runs_mut().add(run);
        }
        queue
    }

    /// The number of entries in memory.
    pub fn entry_count(&self) -> u64 {
        (self.entries.len() + self.suspects.len()) as u64 + self.runs().unflushed_entry_count()
    }

    /// Whether the queue has anything that could spill or has spilled.
    pub fn is_used(&self) -> bool {
        !self.entries.is_empty() || self.runs.is_some()
    }

    /// Whether memory pressure is high, and this queue is a significant part of the heap.
    pub fn is_under_pressure(&self, memory: &MemoryBudget) -> bool {
        self.entry_count() > MAX_NEGLIGIBLE_ENTRIES && memory.has_reached(MemoryPressure::High)
    }

    /// The number of messages that are due.
    pub fn due_count(&self) -> u64 {
        self.due_count + self.runs().overdue_count()
    }

    /// The number of messages that will become due.
    pub fn deferred_count(&self) -> u64 {
        self.deferred_count + self.runs().message_count() - self.runs().overdue_count()
    }

    /// The number of dead letters.
    pub fn dead_letter_count(&self) -> u64 {
        self.dead_letter_count
    }

    /// Whether there are deferred messages or dead letters.
    pub fn has_not_due(&self) -> bool {
        self.deferred_count() + self.dead_letter_count > 0
    }

    /// The estimated size of all messages.
    pub fn bytes(&self) -> u64 {
        self.bytes + self.runs().bytes()
    }

    /// Iterates over the segments that the queue needs, each with an estimate of the bytes that it
    /// needs there. A segment can occur more than once.
    pub fn iter_segment_bytes(&self) -> impl Iterator<Item = (u64, u64)> {
        let in_memory = self.bytes_by_segment.iter().map(|(segment, bytes)| (*segment, *bytes));
        let spilled = self.iter_runs().map(|run| (run.segment(), run.bytes()));
        in_memory.chain(spilled).chain(self.iter_runs().filter_map(Run::measure_pages))
    }

    /// Iterates over the entries in key order.
    pub fn iter(&self) -> impl Iterator<Item = DelayEntry> {
        self.iter_within(..)
    }

    /// Iterates over the ranges in key order.
    pub fn iter_ranges(&self) -> impl Iterator<Item = StoredRange> {
        self.iter().map(|entry| entry.range)
    }

    /// Iterates over the ranges and their due times in key order.
    pub fn iter_scheduled(&self) -> impl Iterator<Item = ScheduledRange> {
        self.iter().map(|DelayEntry { key, range }| ScheduledRange { due: key.due(), range })
    }

    /// Iterates over the dead letters.
    pub fn iter_dead_letters(&self) -> impl Iterator<Item = DelayEntry> {
        self.iter_within(DelayKey::new(Due::DeadLetter, i64::MIN)..)
    }

    /// Returns the range with `key`.
    pub fn get(&self, key: DelayKey) -> Option<StoredRange> {
        self.entries.get(&key).or_else(|| self.suspects.get(&key)).copied()
    }

    /// Returns the first entry, if it is due.
    pub fn peek_due(&self) -> Option<DelayEntry> {
        if self.due_count > 0 { self.iter().next() } else { None }
    }

    /// Returns the first due suspect if `is_suspect` is set, or else the first other due entry.
    pub fn peek_due_matching(&self, is_suspect: bool) -> Option<DelayEntry> {
        let entries = if is_suspect { &self.suspects } else { &self.entries };
        entries.first_key_value().map(DelayEntry::from).filter(|entry| self.is_due(entry.key.due()))
    }

    /// Returns the last entry, if it is deferred or a dead letter.
    pub fn peek_last_not_due(&self) -> Option<DelayEntry> {
        self.find_last_within(..).filter(|entry| !self.is_due(entry.key.due()))
    }

    /// Returns the keys from the first due entry to the last.
    pub fn get_due_key_range(&self) -> Option<std::ops::RangeInclusive<DelayKey>> {
        let first_key = self.peek_due()?.key;
        if self.has_spilled_due() {
            return Some(first_key..=self.max_due_key());
        }
        Some(first_key..=self.find_last_within(..=self.max_due_key())?.key)
    }

    /// Whether `due` had passed at the last [`Self::promote_due`].
    pub fn is_due(&self, due: Due) -> bool {
        due.time().is_some_and(|time| time <= self.promoted_until)
    }

    /// Returns the time at which the next deferred entry becomes due. While spilled entries are
    /// overdue, it is the time at which further ones are counted.
    pub fn find_next_due_time(&self) -> Nanos {
        if self.deferred_count == 0 {
            return self.find_next_load_time();
        }
        let next_time = self.iter_not_due().next().and_then(|entry| entry.key.due().time());
        next_time.unwrap_or(NEVER).min(self.find_next_load_time())
    }

    /// Inserts `range` after the entries with the same due time.
    pub fn schedule(&mut self, due: Due, range: StoredRange) -> DelayKey {
        self.last_serial += 1;
        let key = DelayKey::new(due, self.last_serial);
        self.insert(key, range);
        key
    }

    /// Inserts `range` before the entries with the same due time.
    pub fn schedule_first(&mut self, due: Due, range: StoredRange) {
        self.last_serial += 1;
        self.insert(DelayKey::new(due, -self.last_serial), range);
    }

    /// Removes up to `max_count` messages from the front of the entry `key`.
    pub fn take_front(&mut self, key: DelayKey, max_count: u64) -> Option<StoredRange> {
        let mut range = self.remove(key)?;
        let taken = range.take_front(max_count);
        if range.count() > 0 {
            self.insert(key, range);
        }
        Some(taken)
    }

    /// Replaces each range with the result of `map_range`, or removes it if that is `None`.
    pub fn filter_map_ranges(
        &mut self,
        mut map_range: impl FnMut(StoredRange) -> Option<StoredRange>,
    ) {
        let changes = self.iter().filter_map(|entry| {
            let range = map_range(entry.range);
            (range != Some(entry.range)).then_some(DelayChange { key: entry.key, range })
        });
        for DelayChange { key, range } in changes.collect::<Vec<_>>() {
            self.remove(key);
            range.into_iter().for_each(|range| self.insert(key, range));
        }
    }

    /// Removes every entry, including the spilled ones.
    pub fn clear(&mut self) {
        self.filter_map_ranges(|_| None);
        self.remove_runs(|_| true);
    }

    /// Converts every due time to this process's clock.
    pub fn shift_due_times(&mut self, shift: ClockShift) {
        let entries: Vec<_> = self.iter().collect();
        self.filter_map_ranges(|_| None);
        for DelayEntry { key, range } in entries {
            self.restore(DelayEntry { key: key.shift(shift), range });
        }
        for id in self.select_runs(|_| true) {
            self.runs_mut().update(id, |run| run.shift_due_times(shift));
        }
    }

    /// Counts the deferred entries whose due time is at most `now` as due.
    pub fn promote_due(&mut self, now: Nanos) {
        if self.deferred_count > 0 {
            let promoted = self.iter_not_due().take_while(|entry| entry.key.encoded_due <= now);
            let count: u64 = promoted.map(|entry| entry.range.count()).sum();
            self.deferred_count -= count;
            self.due_count += count;
        }
        self.promoted_until = self.promoted_until.max(now);
    }

    /// Returns every entry for a snapshot, or else those that changed since [`Self::mark_saved`].
    pub fn collect_changes(&self, is_snapshot: bool) -> Vec<DelayChange> {
        if is_snapshot {
            let entries = self.iter();
            return entries
                .map(|entry| DelayChange { key: entry.key, range: Some(entry.range) })
                .collect();
        }
        self.changed_keys.iter().map(|&key| DelayChange { key, range: self.get(key) }).collect()
    }

    /// Like [`Self::collect_changes`], for the runs.
    pub fn collect_run_changes(&self, is_snapshot: bool) -> Vec<RunChange> {
        self.runs().collect_changes(is_snapshot)
    }

    /// The highest serial of any entry so far.
    pub fn last_serial(&self) -> u64 {
        self.last_serial.unsigned_abs()
    }

    /// Whether a run has changed since [`Self::mark_saved`].
    pub fn has_unsaved_runs(&self) -> bool {
        self.runs().is_dirty()
    }

    /// Records that a checkpoint has all changes so far.
    pub fn mark_saved(&mut self) {
        self.changed_keys.clear();
        self.first_unsaved_serial = self.last_serial + 1;
        self.runs.take_if(|runs| runs.run_count() == 0);
        self.runs.iter_mut().for_each(|runs| runs.mark_saved());
    }

    fn runs(&self) -> &RunSet {
        static EMPTY: LazyLock<RunSet> = LazyLock::new(RunSet::default);
        self.runs.as_deref().unwrap_or_else(|| &EMPTY)
    }

    fn runs_mut(&mut self) -> &mut RunSet {
        self.runs.get_or_insert_default()
    }

    /// Inserts a stored entry. It keeps its key, unless an inherited or rebuilt entry has the same.
    fn restore(&mut self, DelayEntry { key, range }: DelayEntry) {
        let key = DelayKey::new(key.due(), key.serial);
        self.last_serial = self.last_serial.max(key.serial.abs());
        match self.get(key) {
            Some(_) => _ = self.schedule(key.due(), range),
            None => self.insert(key, range),
        }
    }

    fn max_due_key(&self) -> DelayKey {
        DelayKey::new(Due::At(self.promoted_until), i64::MAX)
    }

    fn iter_not_due(&self) -> impl Iterator<Item = DelayEntry> {
        self.iter_within((Excluded(self.max_due_key()), Unbounded))
    }

    /// Merges the entries of both maps whose keys are within `bounds`, in key order.
    fn iter_within(
        &self,
        bounds: impl RangeBounds<DelayKey> + Clone,
    ) -> impl Iterator<Item = DelayEntry> {
        let mut entries = self.entries.range(bounds.clone()).peekable();
        let mut suspects = self.suspects.range(bounds).peekable();
        std::iter::from_fn(move || {
            suspects
                .next_if(|(suspect_key, _)| entries.peek().is_none_or(|(key, _)| suspect_key < key))
                .or_else(|| entries.next())
                .map(DelayEntry::from)
        })
    }

    fn find_last_within(&self, bounds: impl RangeBounds<DelayKey> + Clone) -> Option<DelayEntry> {
        let maps = [&self.entries, &self.suspects].into_iter();
        let last_entries = maps.filter_map(|map| map.range(bounds.clone()).next_back());
        last_entries.map(DelayEntry::from).max_by_key(|entry| entry.key)
    }

    fn select_counter(&mut self, key: DelayKey) -> &mut u64 {
        match key.due() {
            Due::At(time) if time <= self.promoted_until => &mut self.due_count,
            Due::At(_) => &mut self.deferred_count,
            Due::DeadLetter => &mut self.dead_letter_count,
        }
    }

    fn insert(&mut self, key: DelayKey, range: StoredRange) {
        *self.select_counter(key) += range.count();
        self.bytes += range.bytes();
        *self.bytes_by_segment.entry(range.segment()).or_default() += range.bytes();
        let map = if range.messages.is_suspect() { &mut self.suspects } else { &mut self.entries };
        map.insert(key, range);
        self.changed_keys.insert(key);
    }

    fn remove(&mut self, key: DelayKey) -> Option<StoredRange> {
        let range = self.entries.remove(&key).or_else(|| self.suspects.remove(&key))?;
        self.schedule.limit_pinned_count(self.entries.len());
        *self.select_counter(key) -= range.count();
        self.bytes -= range.bytes();
        let segment_bytes = self.bytes_by_segment.entry(range.segment()).or_default();
        *segment_bytes -= range.bytes();
        if *segment_bytes == 0 {
            self.bytes_by_segment.remove(&range.segment());
        }
        if key.serial.abs() >= self.first_unsaved_serial {
            self.changed_keys.remove(&key);
        } else {
            self.changed_keys.insert(key);
        }
        Some(range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::create_range;

    #[test]
    fn key_is_two_words() {
        assert_eq!(size_of::<DelayKey>(), 16);
    }

    #[test]
    fn deferred_messages_become_due_and_dead_letters_do_not() {
        let mut queue = DelayQueue::default();
        queue.schedule(Due::DeadLetter, create_range(0, 1));
        queue.schedule(Due::At(20), create_range(1, 2));
        assert_eq!((queue.due_count(), queue.find_next_due_time()), (0, 20));
        queue.promote_due(20);
        assert_eq!(
            (queue.due_count(), queue.deferred_count(), queue.dead_letter_count()),
            (2, 0, 1)
        );
        assert_eq!(queue.find_next_due_time(), NEVER);
    }

    #[test]
    fn suspects_and_other_entries_are_iterated_in_key_order() {
        let mut queue = DelayQueue::default();
        let keys = [(1, 2), (2, 0), (3, 2), (4, 0), (5, 2)].map(|(time, disconnect_count)| {
            let mut range = create_range(time, 1);
            range.messages.disconnect_count = disconnect_count;
            queue.schedule(Due::At(time), range)
        });
        queue.promote_due(3);
        assert_eq!(queue.iter().map(|entry| entry.key).collect::<Vec<_>>(), keys);
        assert_eq!(queue.get_due_key_range(), Some(keys[0]..=keys[2]));
        assert_eq!(queue.peek_due_matching(false).unwrap().key, keys[1]);
        assert_eq!(queue.peek_last_not_due().unwrap().key, keys[4]);
    }

    #[test]
    fn changes_omit_entries_that_no_checkpoint_has() {
        let mut queue = DelayQueue::default();
        let saved_key = queue.schedule(Due::At(5), create_range(0, 1));
        queue.mark_saved();
        let unsaved_key = queue.schedule(Due::At(5), create_range(1, 1));
        queue.take_front(saved_key, 1);
        queue.take_front(unsaved_key, 1);
        let changes = queue.collect_changes(false);
        std::assert_matches!(changes[..], [DelayChange { key, range: None }] if key == saved_key);
    }
}
