//! The only way to change a replica's files.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use nsq_log::{File, ignore_not_found};
use tokio_util::sync::CancellationToken;

use super::{Replica, Role, State};
use crate::blocking::{remove_in_background, run_blocking};
use crate::frame::{FileId, Operation};
use crate::path::{DELETED_SUFFIX, TOPICS, get_file_name, join_path};
use crate::summary::read_range;

/// The revocable, exclusive right to change a replica's files. Each successful mutation updates the
/// tree and is queued for the followers.
#[derive(Clone, Debug)]
pub(crate) struct Writer {
    pub(super) replica: Arc<Replica>,
    revocation: CancellationToken,
}

impl Writer {
    /// Revokes the previous writer. [`Self::recover`] must be called next.
    pub fn acquire(replica: &Arc<Replica>) -> Self {
        replica.update_state(|state| {
            state.revoke_writer();
            (state.needs_in_place_reconciliation, state.has_corrupt_write) = (false, false);
            (state.revocation, state.role) = (CancellationToken::new(), Role::Reconciling);
            Self { replica: replica.clone(), revocation: state.revocation.clone() }
        })
    }

    pub fn replica(&self) -> &Arc<Replica> {
        &self.replica
    }

    /// Makes every later mutation fail.
    pub fn revoke(&self) {
        let _ = self.update_state(State::revoke_writer);
    }

    /// Waits until this writer is revoked.
    pub async fn wait_for_revocation(&self) -> io::Error {
        self.revocation.cancelled().await;
        create_revocation_error()
    }

    /// Fails if this writer has been revoked.
    pub fn check_revocation(&self) -> io::Result<()> {
        if self.revocation.is_cancelled() { Err(create_revocation_error()) } else { Ok(()) }
    }

    /// Runs `update` on the state, unless this writer has been revoked.
    pub fn update_state<T>(&self, update: impl FnOnce(&mut State) -> T) -> io::Result<T> {
        self.replica.update_state(|state| self.check_revocation().map(|()| update(state)))
    }

    /// Runs `operation` on a thread that may block.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Writer) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let writer = self.clone();
        run_blocking(self.replica.data(), move || operation(&writer)).await
    }

    /// Creates the topic directory `path`, if it is missing.
    pub fn create_directory(&self, path: &str) -> io::Result<()> {
        let _guard = self.lock_paths([path])?;
        self.replica.disk().create_directory(&self.replica.resolve_path(path))?;
        self.replica.update_state(|state| {
            if state.tree.insert_directory(path) {
                state.outbox.push_operation(Operation::CreateDirectory { path: path.into() });
            }
        });
        Ok(())
    }

    /// Renames the topic directory `path` to `deleted_path`, which is outside the mirrored tree.
    pub fn detach_directory(&self, path: &str, deleted_path: &str) -> io::Result<()> {
        let _guard = self.lock_paths([path, deleted_path])?;
        self.rename_on_disk(path, deleted_path)?;
        self.replica.update_state(|state| {
            state.tree.remove_directory(path);
            state.outbox.push_operation(Operation::RemoveDirectory { path: path.into() });
        });
        Ok(())
    }

    /// Removes the topic directory `path` atomically, if it exists.
    pub fn remove_directory(&self, path: &str) -> io::Result<()> {
        if self.replica.lock_state().tree.directories().contains(path) {
            let deleted_path = format!("{TOPICS}/{:x}{DELETED_SUFFIX}", fastrand::u64(..));
            self.detach_directory(path, &deleted_path)?;
            self.sync_directory(TOPICS)?;
            remove_in_background(self.replica.data.child(&deleted_path));
        }
        Ok(())
    }

    /// Renames a follower's topic directory, if it exists.
    pub(super) fn rename_directory(&self, from: &str, to: &str) -> io::Result<()> {
        let _guard = self.lock_paths([from, to])?;
        if self.replica.lock_state().tree.directories().contains(from) {
            self.rename_on_disk(from, to)?;
            let tree = &mut self.replica.lock_state().tree;
            tree.insert_directory(to);
            for id in tree.list_files(from) {
                tree.rename_file(id, join_path(to, get_file_name(&tree.files()[&id].path)).into());
            }
            tree.remove_directory(from);
        }
        Ok(())
    }

    /// Opens the file `path`. With `create`, creates it if it is missing.
    pub fn open_file(&self, path: &str, create: bool) -> io::Result<(FileId, Box<dyn File>)> {
        let _guard = self.lock_paths([path])?;
        let file = self.replica.disk().open(&self.replica.resolve_path(path), create)?;
        let id = self.replica.update_state(|state| {
            state.tree.find_file(path).unwrap_or_else(|| {
                let id = state.tree.insert_file(path, 0);
                state.outbox.push_operation(Operation::CreateFile { id, path: path.into() });
                id
            })
        });
        Ok((id, self.replica.monitor_file(id, file)))
    }

    /// Writes to `file`, whose id is `id`. What a failed write leaves behind is not mirrored, as if
    /// a crash had discarded it.
    pub fn write_file(
        &self,
        id: FileId,
        file: &dyn File,
        bytes: &[u8],
        offset: u64,
    ) -> io::Result<()> {
        let _guard = self.lock_shared()?;
        self.write_locked(id, file, bytes, offset)
    }

    /// Writes `bytes` at `offset`, unless a concurrent write has replaced `old_bytes` there or a
    /// broker relies on the file's length. Returns whether it wrote.
    pub fn patch_file(
        &self,
        id: FileId,
        file: &dyn File,
        offset: u64,
        old_bytes: &[u8],
        bytes: &[u8],
    ) -> io::Result<bool> {
        let _guard = self.lock_exclusive()?;
        if offset + bytes.len() as u64 > self.get_max_patch_end(Some(id))
            || read_range(Some(file), offset, bytes.len() as u64)? != old_bytes
        {
            return Ok(false);
        }
        self.write_locked(id, file, bytes, offset).map(|()| true)
    }

    /// Returns the offset up to which the file `id`, or a missing file, may be repaired.
    pub fn get_max_patch_end(&self, id: Option<FileId>) -> u64 {
        let state = self.replica.lock_state();
        match state.role {
            Role::Recovering => u64::MAX,
            _ => id.and_then(|id| state.tree.files().get(&id)).map_or(0, |file| file.len),
        }
    }

    /// Fills `range` of `file`, whose id is `id`, with zeros that later appends overwrite.
    pub fn preallocate_file(
        &self,
        id: FileId,
        file: &dyn File,
        range: Range<u64>,
    ) -> io::Result<()> {
        let _guard = self.lock_shared()?;
        let (result, Range { start, end }) = (file.write_zeros(range.clone()), range);
        self.replica.update_state(|state| {
            if result.is_err() {
                state.tree.record_change(id, start..end);
            } else if state.tree.record_extension(id, start..end).is_some() {
                state.outbox.push_operation(Operation::Preallocate { id, start, end });
            }
        });
        result
    }

    /// Sets the length of `file`, whose id is `id`.
    pub fn truncate_file(&self, id: FileId, file: &dyn File, len: u64) -> io::Result<()> {
        let _guard = self.lock_shared()?;
        file.truncate(len)?;
        self.replica.update_state(|state| {
            if state.tree.record_truncate(id, len) {
                state.outbox.push_operation(Operation::Truncate { id, len });
            }
        });
        Ok(())
    }

    /// Renames a file within its directory.
    pub fn rename_file(&self, from: &str, to: &str) -> io::Result<()> {
        let _guard = self.lock_paths([from, to])?;
        let id = self.replica.lock_state().tree.find_file(from).ok_or(io::ErrorKind::NotFound)?;
        self.rename_on_disk(from, to)?;
        self.replica.update_state(|state| {
            let path = Arc::<str>::from(to);
            let replaced_id = state.tree.rename_file(id, path.clone());
            state.outbox.push_operation(Operation::Rename { id, path, replaced_id });
        });
        Ok(())
    }

    /// Removes the file `path`, if it exists.
    pub fn remove_file(&self, path: &str) -> io::Result<()> {
        let _guard = self.lock_paths([path])?;
        ignore_not_found(self.replica.disk().remove(&self.replica.resolve_path(path)))?;
        self.replica.update_state(|state| {
            if let Some(id) = state.tree.find_file(path) {
                state.tree.remove_file(id);
                state.outbox.push_operation(Operation::RemoveFile { id });
            }
        });
        Ok(())
    }

    /// Keeps the next writer from starting until the guard is dropped.
    pub(super) fn lock_shared(&self) -> io::Result<impl Sized> {
        let guard = self.replica.mutation_lock.read();
        self.check_revocation().map(|()| guard)
    }

    /// Like [`Self::lock_shared`], and also waits for all other mutations.
    pub(super) fn lock_exclusive(&self) -> io::Result<impl Sized> {
        let guard = self.replica.mutation_lock.write();
        self.check_revocation().map(|()| guard)
    }

    /// Like [`Self::lock_shared`], and also waits for the other operations on `paths`.
    fn lock_paths<'a, const N: usize>(&'a self, paths: [&'a str; N]) -> io::Result<impl Sized> {
        let guard = self.lock_shared()?;
        Ok((self.replica.path_locks.lock(paths), guard))
    }

    fn write_locked(
        &self,
        id: FileId,
        file: &dyn File,
        bytes: &[u8],
        offset: u64,
    ) -> io::Result<()> {
        let (result, range) = (file.write_at(bytes, offset), offset..offset + bytes.len() as u64);
        self.replica.update_state(|state| {
            if result.is_err() {
                state.tree.record_change(id, range);
            } else if !bytes.is_empty() && state.tree.record_write(id, range) {
                state.outbox.push_write(id, offset, bytes);
            }
        });
        result
    }

    fn rename_on_disk(&self, from: &str, to: &str) -> io::Result<()> {
        self.replica.disk().rename(&self.replica.resolve_path(from), &self.replica.resolve_path(to))
    }
}

fn create_revocation_error() -> io::Error {
    io::Error::other("the replica was fenced, changed its role, or found a disk error")
}
