//! Makes a replica's files durable, and records which of them are.

use std::io;

use nsq_log::{File, ignore_not_found};

use super::Writer;
use crate::blocking::run_parallel;
use crate::frame::FileId;
use crate::tree::Tick;

enum SyncTarget {
    File(FileId),
    Directory(String),
}

impl Writer {
    /// Fsyncs `file`, whose id is `id`.
    pub fn sync_file(&self, id: FileId, file: &dyn File) -> io::Result<()> {
        let start_tick = self.begin_sync()?;
        let result = file.sync();
        self.replica.update_state(|state| {
            state.health.end_sync();
            if result.is_ok() {
                state.tree.record_file_sync(id, start_tick);
            } else {
                state.tree.discard_summary(id);
                state.request_replacement(id);
            }
        });
        result
    }

    /// Fsyncs the directory `path`.
    pub fn sync_directory(&self, path: &str) -> io::Result<()> {
        let start_tick = self.begin_sync()?;
        let result = self.replica.disk().sync_directory(&self.replica.resolve_path(path));
        self.replica.update_state(|state| {
            state.health.end_sync();
            match &result {
                Ok(()) => state.tree.record_directory_sync(path, start_tick),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(_) => state.mark_unreliable(),
            }
        });
        result
    }

    fn begin_sync(&self) -> io::Result<Tick> {
        self.update_state(|state| {
            state.health.begin_sync();
            state.tree.advance_tick()
        })
    }

    /// Whether [`Self::sync_dirty`] has anything to do.
    pub fn is_dirty(&self) -> bool {
        let tree = &self.replica.lock_state().tree;
        tree.iter_dirty_files().next().is_some() || tree.iter_dirty_directories().next().is_some()
    }

    /// Fsyncs every file and directory that has changed. A failure revokes this writer.
    pub fn sync_dirty(&self) -> io::Result<()> {
        let targets: Vec<_> = {
            let tree = &self.replica.lock_state().tree;
            let directories = tree.iter_dirty_directories().cloned().map(SyncTarget::Directory);
            tree.iter_dirty_files().map(SyncTarget::File).chain(directories).collect()
        };
        self.sync_or_revoke(&targets)
    }

    /// Fsyncs the file `id` if it has changed. A failure revokes this writer.
    pub fn sync_file_if_dirty(&self, id: FileId) -> io::Result<()> {
        let is_dirty = self.replica.lock_state().tree.iter_dirty_files().any(|other| other == id);
        if is_dirty { self.sync_or_revoke(&[SyncTarget::File(id)]) } else { Ok(()) }
    }

    /// The kernel reports a write-back error once, so no later fsync may count as a success.
    fn sync_or_revoke(&self, targets: &[SyncTarget]) -> io::Result<()> {
        let _guard = self.replica.sync_lock.lock();
        run_parallel(&self.replica.data, targets, |target| self.sync_target(target))
            .map_err(|error| {
                let path = self.replica.data.path().display();
                io::Error::new(error.kind(), format!("cannot fsync the replica in {path}: {error}"))
            })
            .inspect_err(|_| self.revoke())?;
        self.check_revocation()
    }

    fn sync_target(&self, target: &SyncTarget) -> io::Result<()> {
        match target {
            SyncTarget::File(id) => {
                let handle = self.replica.lock_state().tree.find_handle(*id);
                if let Some(file) = handle {
                    return self.sync_file(*id, &*file);
                }
                let Some(reader) = self.replica.open_reader(*id)? else { return Ok(()) };
                self.sync_file(*id, reader.file().ok_or(io::ErrorKind::NotFound)?)
            }
            SyncTarget::Directory(path) => ignore_not_found(self.sync_directory(path)).map(drop),
        }
    }
}
