//! Opens a replica, brings it to a defined state for each new writer, and clears it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use nsq_log::{Directory, Quota, ignore_not_found};

use super::{Replica, Writer};
use crate::blocking::remove_in_background;
use crate::path::{DELETED_SUFFIX, STAGED_SUFFIX, TOPICS, join_path};

const DATA_DIRECTORY: &str = "data";

/// Exists while the files are a mixture that no leader ever had.
const INCOMPLETE_FILE: &str = "incomplete";

impl Replica {
    /// Opens the replica in `directory`, and creates it if it is missing.
    pub fn open(directory: Directory, quota: Arc<Quota>) -> io::Result<Arc<Self>> {
        let data = directory.child(DATA_DIRECTORY);
        data.child(TOPICS).create()?;
        directory.sync_parent()?;
        let is_complete = directory.read(INCOMPLETE_FILE)?.is_none();
        let (mutation_lock, path_locks, sync_lock, index_hash, state) = Default::default();
        let replica = Arc::new(Self {
            directory,
            data,
            quota,
            mutation_lock,
            path_locks,
            sync_lock,
            index_hash,
            state,
        });
        // The previous process may have fsynced nothing, so every entry starts out dirty.
        replica.update_state(|state| {
            state.is_complete = is_complete;
            state.tree.mark_directory_dirty("");
            state.tree.mark_directory_dirty(TOPICS);
        });
        let writer = Writer::acquire(&replica);
        writer.recover()?;
        writer.revoke();
        replica.load_index()?;
        Ok(replica)
    }

    /// Adds the files of `directory` to `sizes`.
    fn list_files(&self, directory: &str, sizes: &mut BTreeMap<String, u64>) -> io::Result<()> {
        for (name, size) in self.data.child(directory).list_entries()? {
            let path = join_path(directory, &name);
            let is_directory = |error: io::Error| error.kind() == io::ErrorKind::IsADirectory;
            if path != TOPICS && (size > 0 || !self.data.open(&path).is_err_and(is_directory)) {
                sizes.insert(path, size);
            }
        }
        Ok(())
    }

    /// Makes the tree match the disk, and returns the directories of deleted topics.
    fn load_tree(&self) -> io::Result<Vec<String>> {
        let (mut directories, mut deleted_paths) = (BTreeSet::new(), Vec::new());
        let mut sizes = BTreeMap::new();
        self.list_files("", &mut sizes)?;
        for (name, _) in self.data.child(TOPICS).list_entries()? {
            let path = join_path(TOPICS, &name);
            if name.ends_with(DELETED_SUFFIX) {
                deleted_paths.push(path);
                continue;
            }
            match self.list_files(&path, &mut sizes) {
                Err(error) if error.kind() == io::ErrorKind::NotADirectory => {}
                result => _ = directories.insert(result.map(|()| path)?),
            }
        }
        self.update_state(|state| {
            let (old, tree) = (state.tree.to_listing(), &mut state.tree);
            for (id, path) in old.files {
                match sizes.remove(&*path) {
                    None => tree.remove_file(id),
                    Some(len) if len != tree.files()[&id].len => _ = tree.record_truncate(id, len),
                    Some(_) => {}
                }
            }
            let removed = old.directories.iter().filter(|path| !directories.contains(&***path));
            removed.for_each(|path| tree.remove_directory(path));
            directories.iter().for_each(|path| _ = tree.insert_directory(path));
            sizes.iter().for_each(|(path, len)| _ = tree.insert_file(path, *len));
        });
        Ok(deleted_paths)
    }
}

impl Writer {
    /// Waits for the previous writer's I/O, completes its install, and discards what it staged.
    pub fn recover(&self) -> io::Result<()> {
        drop(self.replica.sync_lock.lock());
        let deleted_paths = {
            let _guard = self.lock_exclusive()?;
            self.replica.load_tree()?
        };
        // A marker must not appear or disappear in a power failure after it has been acted on.
        self.replica.directory.sync()?;
        self.resume_install()?;
        if !deleted_paths.is_empty() {
            self.sync_directory(TOPICS)?;
        }
        deleted_paths.iter().for_each(|path| remove_in_background(self.replica.data.child(path)));
        self.remove_matching(|path| path.ends_with(STAGED_SUFFIX))
    }

    /// Removes the topic directories and the files whose paths satisfy `is_removed`.
    pub fn remove_matching(&self, is_removed: impl Fn(&str) -> bool) -> io::Result<()> {
        let listing = self.replica.lock_state().tree.to_listing();
        let mut directories = listing.directories.iter().filter(|path| is_removed(path));
        directories.try_for_each(|path| self.remove_directory(path))?;
        let mut files = listing.files.iter().filter(|(_, path)| is_removed(path));
        files.try_for_each(|(_, path)| self.remove_file(path))
    }

    /// Removes all data. The replica is incomplete until that is durable.
    pub fn clear(&self) -> io::Result<()> {
        self.mark_incomplete()?;
        self.remove_matching(|_| true)?;
        self.sync_dirty()?;
        self.mark_complete()?;
        self.update_state(|state| state.health.clear_errors())
    }

    /// Durably records that the files are about to be changed in place.
    pub fn mark_incomplete(&self) -> io::Result<()> {
        let _guard = self.lock_shared()?;
        self.replica.lock_state().is_complete = false;
        self.replica.directory.open_or_create(INCOMPLETE_FILE)?;
        self.replica.directory.sync()
    }

    /// Reverts [`Self::mark_incomplete`]. The files must be durable.
    pub fn mark_complete(&self) -> io::Result<()> {
        if !self.replica.lock_state().is_complete {
            self.remove_marker(INCOMPLETE_FILE)?;
        }
        self.update_state(|state| state.is_complete = true)
    }

    /// Durably removes the file `name` from the replica's own directory.
    pub(super) fn remove_marker(&self, name: &str) -> io::Result<()> {
        let _guard = self.lock_shared()?;
        ignore_not_found(self.replica.directory.remove(name))?;
        self.replica.directory.sync()
    }
}
