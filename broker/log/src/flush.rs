use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::disk::ignore_not_found;
use crate::{Directory, File};

/// The pending fsyncs and file removals of a directory's log and journal. It borrows neither, so it
/// can run on another thread.
#[derive(Debug)]
pub struct Flush {
    directory: Directory,
    file_names: Vec<String>,
    /// The log's active segment, which need not be opened again.
    open_file: Option<Arc<dyn File>>,
    has_new_files: bool,
    /// Whether the directory's own name may not be durable yet.
    is_first: bool,
    /// The files to remove. Those whose removal fails remain, for the log to retry.
    pending_deletes: Mutex<Vec<String>>,
}

impl Flush {
    /// Creates a flush that syncs nothing yet. `is_first` is set for the first flush of a log.
    pub(crate) fn new(directory: Directory, is_first: bool, pending_deletes: Vec<String>) -> Self {
        let pending_deletes = Mutex::new(pending_deletes);
        Self {
            directory,
            file_names: Vec::new(),
            open_file: None,
            has_new_files: false,
            is_first,
            pending_deletes,
        }
    }

    /// Adds files to fsync. With `has_new_files`, the directory is synced too.
    pub(crate) fn add_files(&mut self, names: impl Iterator<Item = String>, has_new_files: bool) {
        self.file_names.extend(names);
        self.has_new_files |= has_new_files;
    }

    /// Adds a file to fsync through an existing handle.
    pub(crate) fn set_open_file(&mut self, file: Arc<dyn File>) {
        self.open_file = Some(file);
    }

    /// Returns the files that have not been removed.
    pub(crate) fn into_pending_deletes(self) -> Vec<String> {
        self.pending_deletes.into_inner()
    }

    /// Whether there is anything to fsync.
    pub fn has_writes(&self) -> bool {
        !self.file_names.is_empty()
            || self.open_file.is_some()
            || self.has_new_files
            || self.is_first
    }

    /// Whether [`Self::run`] would block on the disk.
    pub fn is_blocking(&self) -> bool {
        self.directory.is_blocking()
            && (self.has_writes() || !self.pending_deletes.lock().is_empty())
    }

    /// Removes the freed files and fsyncs the modified ones. Blocks until they are durable.
    pub fn run(&self) -> io::Result<()> {
        self.pending_deletes.lock().retain(|name| {
            ignore_not_found(self.directory.remove(name))
                .inspect_err(|error| tracing::warn!(%error, "cannot remove a freed segment"))
                .is_err()
        });
        self.open_file.as_ref().map_or(Ok(()), |file| file.sync())?;
        for name in &self.file_names {
            ignore_not_found(self.directory.open(name))?.map_or(Ok(()), |file| file.sync())?;
        }
        if self.has_new_files {
            self.directory.sync()?;
        }
        if self.is_first {
            self.directory.sync_parent()?;
        }
        Ok(())
    }
}
