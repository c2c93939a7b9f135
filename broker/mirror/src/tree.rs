//! What a replica knows about its files without reading them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Weak};

use nsq_log::File;

use crate::frame::{FileId, Listing};
use crate::path::{TOPICS, get_parent};
use crate::summary::Summary;

/// A logical time, which orders a file's changes relative to the fsyncs and scans of other threads.
pub(crate) type Tick = u64;

/// The state of one file. Only [`Tree`] changes it.
#[derive(Clone, Debug, Default)]
pub(crate) struct FileState {
    pub path: Arc<str>,
    pub len: u64,
    pub summary: Summary,
    pub change_tick: Tick,
    /// The last change that was not an append.
    pub rewrite_tick: Tick,
    /// The start of the last successful fsync.
    pub sync_tick: Tick,
    /// The start and the end of the scan that computed `summary`.
    pub scan_ticks: Range<Tick>,
    /// Where an append starts. In a reused or preallocated segment, that is before `len`.
    pub append_offset: u64,
    /// An fsync, a read or a verification has failed. The next reconciliation replaces the file
    /// whatever its digest is, since the page cache may hide what is on the disk.
    pub needs_replacement: bool,
    /// Any invalid data at the end has been compared with another replica's.
    pub is_tail_checked: bool,
    /// The invalid ranges for which no follower has valid records.
    pub unrepairable_ranges: Vec<Range<u64>>,
    /// The offsets of the corrupt writes that have ended a term.
    pub corrupt_write_offsets: BTreeSet<u64>,
    handle: Option<Weak<dyn File>>,
}

/// The files and topic directories of a replica, and which of them need an fsync.
#[derive(Debug, Default)]
pub(crate) struct Tree {
    /// A file's id is the tick of its creation.
    files: BTreeMap<FileId, FileState>,
    ids: BTreeMap<Arc<str>, FileId>,
    directories: BTreeSet<Arc<str>>,
    dirty_files: BTreeSet<FileId>,
    /// The tick of each directory's last change.
    dirty_directories: BTreeMap<String, Tick>,
    total_bytes: u64,
    last_tick: Tick,
}

impl Tree {
    /// Returns a tick that is later than all earlier events.
    pub fn advance_tick(&mut self) -> Tick {
        self.last_tick += 1;
        self.last_tick
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    pub fn files(&self) -> &BTreeMap<FileId, FileState> {
        &self.files
    }

    pub fn directories(&self) -> &BTreeSet<Arc<str>> {
        &self.directories
    }

    pub fn find_file(&self, path: &str) -> Option<FileId> {
        self.ids.get(path).copied()
    }

    /// Returns the directories and files, ordered by path.
    pub fn to_listing(&self) -> Listing {
        Listing {
            directories: self.directories.iter().cloned().collect(),
            files: self.ids.iter().map(|(path, id)| (*id, path.clone())).collect(),
            total_bytes: self.total_bytes,
        }
    }

    /// Returns the files that need an fsync. A spare file's contents are irrelevant.
    pub fn iter_dirty_files(&self) -> impl Iterator<Item = FileId> {
        self.dirty_files.iter().copied().filter(|id| !nsq_log::is_spare_file(&self.files[id].path))
    }

    pub fn iter_dirty_directories(&self) -> impl Iterator<Item = &String> {
        self.dirty_directories.keys()
    }

    /// Adds a topic directory. Returns false if it exists.
    pub fn insert_directory(&mut self, path: &str) -> bool {
        let is_new = self.directories.insert(path.into());
        if is_new {
            self.mark_directory_dirty(path);
            self.mark_directory_dirty(TOPICS);
        }
        is_new
    }

    /// Removes a topic directory and its files.
    pub fn remove_directory(&mut self, path: &str) {
        self.list_files(path).into_iter().for_each(|id| self.remove_file(id));
        self.directories.remove(path);
        self.dirty_directories.remove(path);
        self.mark_directory_dirty(TOPICS);
    }

    /// Returns the files in the topic directory `path`.
    pub fn list_files(&self, path: &str) -> Vec<FileId> {
        let prefix: Arc<str> = format!("{path}/").into();
        let entries = self.ids.range(prefix.clone()..);
        entries.take_while(|(path, _)| path.starts_with(&*prefix)).map(|(_, id)| *id).collect()
    }

    /// Adds a file that does not exist in the tree.
    pub fn insert_file(&mut self, path: &str, len: u64) -> FileId {
        let (id, path) = (self.advance_tick(), Arc::<str>::from(path));
        self.mark_directory_dirty(get_parent(&path));
        self.ids.insert(path.clone(), id);
        self.files.insert(id, FileState { path, ..FileState::default() });
        self.record_truncate(id, len);
        id
    }

    pub fn remove_file(&mut self, id: FileId) {
        if let Some(file) = self.files.remove(&id) {
            self.ids.remove(&file.path);
            self.dirty_files.remove(&id);
            self.total_bytes -= file.len;
            self.mark_directory_dirty(get_parent(&file.path));
        }
    }

    /// Renames the file `id`, and returns the id of the file that it replaces.
    pub fn rename_file(&mut self, id: FileId, path: Arc<str>) -> Option<FileId> {
        let replaced_id = self.find_file(&path).filter(|other_id| *other_id != id);
        replaced_id.into_iter().for_each(|id| self.remove_file(id));
        self.mark_directory_dirty(get_parent(&path));
        // The positions in its records belong to the old name.
        self.discard_summary(id);
        let file = self.files.get_mut(&id)?;
        file.append_offset = 0;
        file.unrepairable_ranges.clear();
        file.corrupt_write_offsets.clear();
        self.ids.remove(&std::mem::replace(&mut file.path, path.clone()));
        self.ids.insert(path, id);
        replaced_id
    }

    /// Records a write. Returns false if the file has been removed.
    pub fn record_write(&mut self, id: FileId, range: Range<u64>) -> bool {
        let Some(file) = self.record_extension(id, range.clone()) else { return false };
        file.append_offset = file.append_offset.max(range.end);
        true
    }

    /// Records a change of `range`, which may end beyond the file, and leaves its append offset.
    pub fn record_extension(&mut self, id: FileId, range: Range<u64>) -> Option<&mut FileState> {
        self.total_bytes += range.end.saturating_sub(self.files.get(&id)?.len);
        let file = self.record_change(id, range.clone())?;
        file.len = file.len.max(range.end);
        Some(file)
    }

    /// Makes fsyncs of the file `id` use `handle` while it is open.
    pub fn set_handle(&mut self, id: FileId, handle: &Arc<dyn File>) {
        self.files.entry(id).and_modify(|file| file.handle = Some(Arc::downgrade(handle)));
    }

    /// Returns the handle of the file `id`, if one is open.
    pub fn find_handle(&self, id: FileId) -> Option<Arc<dyn File>> {
        self.files.get(&id)?.handle.as_ref()?.upgrade()
    }

    /// Records a new length. Returns false if the file has been removed.
    pub fn record_truncate(&mut self, id: FileId, len: u64) -> bool {
        let Some(file) = self.record_change(id, len..u64::MAX) else { return false };
        let old_len = std::mem::replace(&mut file.len, len);
        (file.append_offset, file.rewrite_tick) = (len, file.change_tick);
        file.needs_replacement &= len > 0;
        self.total_bytes = self.total_bytes + len - old_len;
        true
    }

    /// Records that the bytes in `range` may have changed.
    pub fn record_change(&mut self, id: FileId, range: Range<u64>) -> Option<&mut FileState> {
        let tick = self.advance_tick();
        let file = self.files.get_mut(&id)?;
        if range.start < file.append_offset.max(file.summary.valid_len()) {
            file.rewrite_tick = tick;
        }
        if range.start < file.summary.valid_len() {
            file.summary = Summary::default();
        }
        file.unrepairable_ranges
            .retain(|other| other.end <= range.start || range.end <= other.start);
        (file.change_tick, file.is_tail_checked) = (tick, false);
        self.dirty_files.insert(id);
        Some(file)
    }

    /// Sets [`FileState::needs_replacement`]. Returns false if it was set, or the file is removed.
    pub fn request_replacement(&mut self, id: FileId) -> bool {
        let file = self.files.get_mut(&id);
        file.is_some_and(|file| !std::mem::replace(&mut file.needs_replacement, true))
    }

    /// Records a successful fsync that started at `start_tick`.
    pub fn record_file_sync(&mut self, id: FileId, start_tick: Tick) {
        let Some(file) = self.files.get_mut(&id) else { return };
        file.sync_tick = file.sync_tick.max(start_tick);
        if file.change_tick < start_tick {
            self.dirty_files.remove(&id);
        }
    }

    /// Records a successful fsync of a directory, which started at `start_tick`.
    pub fn record_directory_sync(&mut self, path: &str, start_tick: Tick) {
        if self.dirty_directories.get(path).is_some_and(|tick| *tick < start_tick) {
            self.dirty_directories.remove(path);
        }
    }

    pub fn mark_directory_dirty(&mut self, path: &str) {
        let tick = self.advance_tick();
        self.dirty_directories.insert(path.to_owned(), tick);
    }

    /// Stores the result of a scan, unless the file was rewritten after `start_tick`.
    pub fn record_scan(&mut self, id: FileId, start_tick: Tick, summary: Summary) {
        let end_tick = self.advance_tick();
        if let Some(file) = self.files.get_mut(&id)
            && file.rewrite_tick.max(file.scan_ticks.start) < start_tick
        {
            (file.summary, file.scan_ticks) = (summary, start_tick..end_tick);
        }
    }

    /// Stores a summary that the next scan must extend.
    pub fn restore_partial_summary(&mut self, id: FileId, summary: Summary) {
        self.files.entry(id).and_modify(|file| file.summary = summary);
    }

    /// Makes the next scan of the file start from its beginning.
    pub fn discard_summary(&mut self, id: FileId) {
        let tick = self.advance_tick();
        if let Some(file) = self.files.get_mut(&id) {
            (file.summary, file.scan_ticks, file.rewrite_tick) = (Summary::default(), 0..0, tick);
        }
    }

    /// Sets [`FileState::is_tail_checked`] where the summary is current. Any other file can still
    /// become corrupt before its first scan, which would then look like a checked tail.
    pub fn mark_scanned_tails_checked(&mut self) {
        for file in self.files.values_mut() {
            file.is_tail_checked = file.change_tick < file.scan_ticks.start;
        }
    }

    /// Sets [`FileState::is_tail_checked`].
    pub fn mark_tail_checked(&mut self, id: FileId) {
        self.files.entry(id).and_modify(|file| file.is_tail_checked = true);
    }

    /// Adds to [`FileState::corrupt_write_offsets`].
    pub fn record_corrupt_write(&mut self, id: FileId, offset: u64) {
        self.files.entry(id).and_modify(|file| _ = file.corrupt_write_offsets.insert(offset));
    }

    /// Adds to [`FileState::unrepairable_ranges`].
    pub fn mark_unrepairable(&mut self, id: FileId, ranges: impl Iterator<Item = Range<u64>>) {
        self.files.entry(id).and_modify(|file| file.unrepairable_ranges.extend(ranges));
    }
}
