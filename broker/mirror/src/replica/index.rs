//! Stores the summaries of durable records, so that a restart does not read the backlog again.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::Replica;
use crate::blocking::run_parallel;
use crate::frame::{decode_file, encode_file};
use crate::summary::Summary;
use crate::tree::FileState;

const INDEX_FILE: &str = "digests";

/// One file's entry in the stored index, which is a `Vec` of these.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub struct IndexEntry {
    path: Arc<str>,
    summary: Summary,
}

impl Replica {
    /// Returns the summaries whose records have been fsynced.
    fn collect_index(&self) -> Vec<IndexEntry> {
        let is_durable = |file: &&FileState| {
            file.summary.valid_len() > 0
                && !file.needs_replacement
                && file.sync_tick > file.change_tick.min(file.scan_ticks.end)
        };
        let to_entry =
            |file: &FileState| IndexEntry { path: file.path.clone(), summary: file.summary };
        self.lock_state().tree.files().values().filter(is_durable).map(to_entry).collect()
    }

    /// Stores the index if it has changed. It is a cache, so a failure is only logged.
    pub(crate) fn store_index(&self) {
        let mut stored_hash = self.index_hash.lock();
        let bytes = encode_file(&self.collect_index());
        let hash = xxh3_128(&bytes);
        if hash != *stored_hash {
            match self.directory.replace(INDEX_FILE, &bytes) {
                Ok(()) => *stored_hash = hash,
                Err(error) => tracing::warn!(%error, "cannot store a replica's digests"),
            }
        }
    }

    /// Restores the summaries that still describe their files. A corrupt or unreadable index is
    /// ignored.
    pub(super) fn load_index(self: &Arc<Self>) -> io::Result<()> {
        let bytes = self.directory.read(INDEX_FILE).ok().flatten().unwrap_or_default();
        let entries: Vec<IndexEntry> = decode_file(&bytes).unwrap_or_default();
        *self.index_hash.lock() = xxh3_128(&encode_file(&entries));
        run_parallel(&self.data, &entries, |entry| self.restore_summary(entry))
    }

    fn restore_summary(
        self: &Arc<Self>,
        IndexEntry { path, summary }: &IndexEntry,
    ) -> io::Result<()> {
        let Some(id) = self.lock_state().tree.find_file(path) else { return Ok(()) };
        let Some(reader) = self.open_reader(id)? else { return Ok(()) };
        let len = reader.state().len;
        // An unreadable file must not fail the open: a reconciliation replaces it.
        if len >= summary.valid_len() && summary.has_same_tail(reader.file()).unwrap_or(false) {
            let tree = &mut self.lock_state().tree;
            if len == summary.valid_len() {
                tree.record_scan(id, reader.open_tick(), *summary);
                tree.record_file_sync(id, reader.open_tick());
            } else {
                tree.restore_partial_summary(id, *summary);
            }
        }
        Ok(())
    }
}
