use std::collections::VecDeque;

use hashbrown::HashTable;

use crate::Nanos;
use crate::block::{DedupEntry, DedupKeys, Fingerprint};

/// The deduplication keys that a topic has seen recently.
///
/// Keys are numbered in the order of their insertion.
#[derive(Debug, Default)]
pub(crate) struct DedupWindow {
    entries: VecDeque<DedupEntry>,
    /// The number of the first entry.
    first_number: u64,
    /// The low 32 bits of each entry's number, by fingerprint.
    index: HashTable<u32>,
    /// The messages of the keys before this number are on the disk. Only those keys are saved: a key
    /// that outlived its message would make the publisher's retry a duplicate.
    flushed_end: u64,
    /// The keys before this number are in a checkpoint.
    saved_end: u64,
}

fn hash_fingerprint(fingerprint: &Fingerprint) -> u64 {
    u128::from_le_bytes(*fingerprint) as u64
}

/// Returns the function with which the index rehashes its values.
fn create_hasher(entries: &VecDeque<DedupEntry>, first_number: u64) -> impl Fn(&u32) -> u64 {
    move |number| {
        hash_fingerprint(&entries[number.wrapping_sub(first_number as u32) as usize].fingerprint)
    }
}

impl DedupWindow {
    /// Creates a window with the keys of a checkpoint.
    pub fn from_saved(entries: impl IntoIterator<Item = DedupEntry>) -> Self {
        let mut window = Self::default();
        window.restore(entries);
        (window.flushed_end, window.saved_end) = (window.end_number(), window.end_number());
        window
    }

    /// The number of keys.
    pub fn key_count(&self) -> usize {
        self.entries.len()
    }

    /// Whether the next keys are likely to cause a reallocation.
    pub fn is_nearly_full(&self) -> bool {
        self.entries.len() > self.entries.capacity() / 4 * 3
    }

    /// The number that the next key will have.
    pub fn end_number(&self) -> u64 {
        self.first_number + self.entries.len() as u64
    }

    /// When the first key was seen.
    pub fn oldest_time(&self) -> Option<Nanos> {
        self.entries.front().map(|entry| entry.time)
    }

    /// Adds a key. Returns false if it is a duplicate.
    pub fn insert(&mut self, fingerprint: Fingerprint, time: Nanos) -> bool {
        let is_new = self.find_time(&fingerprint).is_none();
        if is_new {
            self.push(DedupEntry { time, fingerprint });
        }
        is_new
    }

    /// Adds keys from the log, the journal or a handoff. These can repeat a key that had expired in
    /// between, so a later time is added too.
    pub fn restore(&mut self, entries: impl IntoIterator<Item = DedupEntry>) {
        for entry in entries {
            if self.find_time(&entry.fingerprint).is_none_or(|time| time < entry.time) {
                self.push(entry);
            }
        }
    }

    /// Removes the keys that were seen before `cutoff_time`.
    pub fn expire(&mut self, cutoff_time: Nanos) {
        while self.oldest_time().is_some_and(|time| time < cutoff_time) {
            self.pop_oldest();
        }
    }

    /// Removes the first key.
    pub fn pop_oldest(&mut self) -> Option<DedupEntry> {
        let entry = self.entries.pop_front()?;
        self.remove_from_index(&entry.fingerprint, self.first_number);
        self.first_number += 1;
        if self.entries.len() <= self.entries.capacity() / 4 {
            let capacity = 2 * self.entries.len();
            self.entries.shrink_to(capacity);
            self.index.shrink_to(capacity, create_hasher(&self.entries, self.first_number));
        }
        Some(entry)
    }

    /// Removes up to `max_count` of the first keys whose times differ by less than `max_spread`.
    /// They get the latest of those times.
    pub fn pop_batch(&mut self, max_count: usize, max_spread: Nanos) -> Option<DedupKeys> {
        let (first_time, mut keys) = (self.oldest_time()?, DedupKeys::default());
        while keys.fingerprints.len() < max_count * size_of::<Fingerprint>()
            && self.oldest_time().is_some_and(|time| time.abs_diff(first_time) < max_spread)
            && let Some(entry) = self.pop_oldest()
        {
            keys.time = keys.time.max(entry.time);
            keys.fingerprints.extend(entry.fingerprint);
        }
        Some(keys)
    }

    /// Removes the keys from `end_number` on, whose messages did not reach the log.
    pub fn truncate(&mut self, end_number: u64) {
        while self.end_number() > end_number
            && let Some(entry) = self.entries.pop_back()
        {
            self.remove_from_index(&entry.fingerprint, self.end_number());
        }
    }

    /// Records that the messages of the keys before `end_number` are on the disk.
    pub fn mark_flushed(&mut self, end_number: u64) {
        self.flushed_end = end_number;
    }

    /// Removes the keys whose messages may not be on the disk.
    pub fn discard_unflushed(&mut self) {
        self.truncate(self.flushed_end);
    }

    /// Iterates over the flushed keys: all for a snapshot, or else those that no checkpoint has.
    pub fn iter_unsaved(&self, is_snapshot: bool) -> impl Iterator<Item = DedupEntry> {
        let to_index = |number: u64| {
            (number.saturating_sub(self.first_number) as usize).min(self.entries.len())
        };
        let start_index = if is_snapshot { 0 } else { to_index(self.saved_end) };
        self.entries.range(start_index..to_index(self.flushed_end)).copied()
    }

    /// Records that a checkpoint has all flushed keys.
    pub fn mark_saved(&mut self) {
        self.saved_end = self.flushed_end;
    }

    fn find_time(&self, fingerprint: &Fingerprint) -> Option<Nanos> {
        let get_entry =
            |number: &u32| &self.entries[number.wrapping_sub(self.first_number as u32) as usize];
        let candidates = self.index.iter_hash(hash_fingerprint(fingerprint)).map(get_entry);
        candidates.filter(|entry| entry.fingerprint == *fingerprint).map(|entry| entry.time).max()
    }

    fn push(&mut self, entry: DedupEntry) {
        let number = self.end_number() as u32;
        self.entries.push_back(entry);
        let hasher = create_hasher(&self.entries, self.first_number);
        self.index.insert_unique(hash_fingerprint(&entry.fingerprint), number, hasher);
    }

    fn remove_from_index(&mut self, fingerprint: &Fingerprint, number: u64) {
        let is_match = |other: &u32| *other == number as u32;
        if let Ok(entry) = self.index.find_entry(hash_fingerprint(fingerprint), is_match) {
            entry.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expiry_frees_capacity_and_then_memory() {
        let hash_time = |time: u64| xxhash_rust::xxh3::xxh3_128(&time.to_le_bytes()).to_le_bytes();
        let entries = (0..1000).map(|time| DedupEntry { time, fingerprint: hash_time(time) });
        let mut window = DedupWindow::from_saved(entries);
        assert!(window.is_nearly_full());
        window.expire(300);
        assert!(!window.is_nearly_full());
        window.expire(990);
        assert!(window.entries.capacity() < 50 && window.index.capacity() < 100);
        assert!((990..1000).all(|time| !window.insert(hash_time(time), 2000)));
        assert!(window.insert(hash_time(989), 2000));
    }
}
