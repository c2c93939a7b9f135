//! The methods of [`DelayQueue`] that search its runs one at a time, for a redrive.

use std::collections::BTreeSet;
use std::io;

use super::{DelayQueue, Run, RunReader};
use crate::range::StoredRange;
use crate::topic_log::TopicLog;

impl DelayQueue {
    /// Makes every run unsearched.
    pub fn restart_search(&mut self) {
        self.runs.iter_mut().for_each(|runs| runs.clear_searched());
    }

    /// Returns the ranges of the next unsearched run in log order, or `None` if there is none.
    pub fn read_unsearched_run(&self, log: &mut TopicLog) -> io::Result<Option<Vec<StoredRange>>> {
        let Some(id) = self.runs().find_unsearched() else { return Ok(None) };
        let mut ranges = Vec::new();
        self.runs().get(id).scan(0, log, |entry| {
            ranges.push(entry.range);
            true
        })?;
        ranges.sort_unstable_by_key(StoredRange::position);
        Ok(Some(ranges))
    }

    /// Ends the search of the run that [`Self::read_unsearched_run`] has just read, and brings its
    /// entries that start with one of `message_ids` into memory.
    pub fn load_search_matches(
        &mut self,
        message_ids: &BTreeSet<u64>,
        reader: &mut RunReader,
    ) -> io::Result<()> {
        let Some(mut id) = self.runs().find_unsearched() else { return Ok(()) };
        if !message_ids.is_empty() {
            let mut entries = self.take_run(id, reader)?;
            entries
                .extract_if(.., |entry| message_ids.contains(&entry.range.messages.first_id))
                .for_each(|entry| self.restore(entry));
            if entries.is_empty() {
                return Ok(());
            }
            entries.sort_by_key(|entry| entry.key);
            let run = Run::new(entries, self.promoted_until);
            id = self.runs_mut().add(run);
        }
        self.runs_mut().mark_searched(id);
        Ok(())
    }
}
