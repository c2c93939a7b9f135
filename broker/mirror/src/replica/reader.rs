//! Reads, hashes and verifies a replica's files while they change.

use std::io;
use std::sync::Arc;

use nsq_log::{File, ignore_not_found};

use super::Replica;
use crate::frame::FileId;
use crate::path::parse_segment_number;
use crate::summary::{Summary, read_range};
use crate::tree::{FileState, Tick};

/// An open file, and its state when it was opened.
#[derive(Debug)]
pub(crate) struct FileReader {
    state: FileState,
    open_tick: Tick,
    /// `None` if the file is in the tree but missing from the disk.
    file: Option<Box<dyn File>>,
}

impl FileReader {
    pub fn state(&self) -> &FileState {
        &self.state
    }

    pub fn open_tick(&self) -> Tick {
        self.open_tick
    }

    pub fn file(&self) -> Option<&dyn File> {
        self.file.as_deref()
    }

    /// Reads up to `max_len` bytes at `offset`, within the length that the file had when opened.
    pub fn read_range(&self, offset: u64, max_len: u64) -> io::Result<Vec<u8>> {
        read_range(self.file(), offset, max_len.min(self.state.len.saturating_sub(offset)))
    }

    /// Extends `summary` over the valid records that end at or before `max_len`.
    pub fn scan_records(&self, summary: Summary, max_len: u64) -> io::Result<Summary> {
        parse_segment_number(&self.state.path)
            .map_or(Ok(summary), |segment| summary.extend(self.file(), segment, max_len))
    }
}

impl Replica {
    /// Returns the state of the file `id`, or `None` if it has been removed.
    pub fn get_file_state(&self, id: FileId) -> Option<FileState> {
        self.lock_state().tree.files().get(&id).cloned()
    }

    /// Opens the file `id`. Returns `None` if it has been removed.
    pub fn open_reader(self: &Arc<Self>, id: FileId) -> io::Result<Option<FileReader>> {
        let _guard = self.mutation_lock.read();
        while let Some(FileState { path, .. }) = self.get_file_state(id) {
            let _guard = self.path_locks.lock([&path]);
            let open_tick = self.lock_state().tree.advance_tick();
            // The file may have been renamed or removed before the lock was taken.
            if let Some(state) = self.get_file_state(id).filter(|state| state.path == path) {
                let file = ignore_not_found(self.data.open(&path))?;
                let file = file.map(|file| self.monitor_file(id, file));
                return Ok(Some(FileReader { state, open_tick, file }));
            }
        }
        Ok(None)
    }

    /// Extends the summary of the file `id` to its last valid record.
    pub fn extend_summary(self: &Arc<Self>, id: FileId) -> io::Result<()> {
        if let Some(reader) = self.open_reader(id)? {
            let summary = reader.scan_records(reader.state.summary, reader.state.len)?;
            self.lock_state().tree.record_scan(id, reader.open_tick, summary);
        }
        Ok(())
    }

    /// Returns the digest of the first `len` bytes of the file `id`, or `None` if it is shorter. It
    /// does not read what the file's summary covers.
    pub fn compute_digest(self: &Arc<Self>, id: FileId, len: u64) -> io::Result<Option<u128>> {
        let Some(state) = self.get_file_state(id).filter(|state| state.len >= len) else {
            return Ok(None);
        };
        if state.summary.valid_len() == len {
            return state.summary.compute_digest(None, len).map(Some);
        }
        let Some(reader) = self.open_reader(id)? else { return Ok(None) };
        let known = Some(reader.state.summary).filter(|summary| summary.valid_len() <= len);
        let summary = reader.scan_records(known.unwrap_or_default(), len)?;
        if len == reader.state.len {
            self.lock_state().tree.record_scan(id, reader.open_tick, summary);
        }
        summary.compute_digest(reader.file(), len).map(Some)
    }

    /// Reads the records that the summary of the file `id` covers again. If they have changed,
    /// returns the length of those that are still valid.
    pub fn find_corruption(self: &Arc<Self>, id: FileId) -> io::Result<Option<u64>> {
        let Some(reader) = self.open_reader(id)? else { return Ok(None) };
        let expected = reader.state.summary;
        let actual = reader.scan_records(Summary::default(), expected.valid_len())?;
        let is_unchanged = |state: FileState| state.rewrite_tick < reader.open_tick;
        let is_corrupt = actual != expected && self.get_file_state(id).is_some_and(is_unchanged);
        Ok(is_corrupt.then_some(actual.valid_len()))
    }
}
