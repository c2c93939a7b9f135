//! The `Disk` and `File` implementations, which apply the injected faults.

use std::io;
use std::path::{Path, PathBuf};

use nsq_log::{Disk, File};
use parking_lot::MutexGuard;

use super::contents::SECTOR_BYTES;
use super::tree::Inode;
use super::{DiskBug, DiskOperation, DiskState, FaultyDisk};

#[derive(Debug)]
struct FileHandle {
    disk: FaultyDisk,
    inode: Inode,
    path: PathBuf,
}

fn has_suffix(path: &Path, suffix: &str) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(suffix.as_bytes())
}

fn get_extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().into_owned()
}

impl DiskState {
    /// Counts an operation and returns whether it should succeed. Fails if the process was killed.
    fn count_operation(
        &mut self,
        operation: DiskOperation,
        operation_name: &str,
        path: &Path,
    ) -> io::Result<bool> {
        if self.is_process_killed() {
            return Err(io::Error::other("the process was killed"));
        }
        self.stats.operation_count += 1;
        let should_fail =
            self.failure_rates.get(&operation).is_some_and(|rate| self.rng.f32() < *rate);
        tracing::trace!(
            should_fail,
            is_last = self.is_process_killed(),
            "{operation_name} {}",
            path.display()
        );
        Ok(!should_fail)
    }

    fn report_failure(&mut self, operation: DiskOperation, error: io::ErrorKind) -> io::Result<()> {
        if self.bug == Some(DiskBug::IgnoredFailure(operation)) {
            return Ok(());
        }
        self.failures.insert(operation);
        Err(error.into())
    }

    fn skips_sync(&self, path: &Path) -> bool {
        matches!(self.bug, Some(DiskBug::NoSync(suffix)) if has_suffix(path, suffix))
    }
}

impl FaultyDisk {
    /// Begins an operation that has no effect if it fails.
    fn begin_operation(
        &self,
        operation: DiskOperation,
        operation_name: &str,
        path: &Path,
    ) -> io::Result<MutexGuard<'_, DiskState>> {
        let mut state = self.0.lock();
        if !state.count_operation(operation, operation_name, path)? {
            state.report_failure(operation, io::ErrorKind::Other)?;
        }
        Ok(state)
    }
}

impl Disk for FaultyDisk {
    fn is_blocking(&self) -> bool {
        false
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<(String, u64)>> {
        self.begin_operation(DiskOperation::Other, "list", directory)?.list(directory)
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        let mut state = self.begin_operation(DiskOperation::Other, "create", directory)?;
        let mut ancestors: Vec<_> = directory.ancestors().collect();
        ancestors.reverse();
        ancestors
            .into_iter()
            .try_for_each(|directory| state.tree.find_or_create(directory).map(drop))
    }

    fn remove_directory(&self, directory: &Path) -> io::Result<()> {
        self.remove(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        let mut state = self.begin_operation(DiskOperation::Sync, "sync", directory)?;
        let inode = state.tree.find(directory)?;
        if !state.skips_sync(directory) {
            state.tree.sync(inode);
        }
        Ok(())
    }

    fn open(&self, path: &Path, create: bool) -> io::Result<Box<dyn File>> {
        let tree = &mut self.begin_operation(DiskOperation::Open, "open", path)?.tree;
        let inode = if create { tree.find_or_create(path) } else { tree.find(path) }?;
        Ok(Box::new(FileHandle { disk: self.clone(), inode, path: path.to_owned() }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.begin_operation(DiskOperation::Other, "rename", from)?;
        state.stats.renamed_extensions.insert(get_extension(to));
        state.tree.rename(from, Some(to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.begin_operation(DiskOperation::Other, "remove", path)?;
        state.stats.removed_extensions.insert(get_extension(path));
        match state.bug {
            Some(DiskBug::NoRemoval(suffix)) if has_suffix(path, suffix) => Ok(()),
            _ => state.tree.rename(path, None),
        }
    }

    fn read_available_bytes(&self, directory: &Path) -> io::Result<u64> {
        let mut state = self.begin_operation(DiskOperation::Other, "stat", directory)?;
        // Another process may consume the free space right after this query.
        Ok(if state.rng.bool() { state.available_bytes() as u64 } else { u64::MAX })
    }
}

impl File for FileHandle {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.begin_operation(DiskOperation::Other, "stat", &self.path)?.size(self.inode)
            as u64)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut state = self.disk.0.lock();
        if !state.count_operation(DiskOperation::Read, "read", &self.path)? {
            return state.report_failure(DiskOperation::Read, io::ErrorKind::Other).map(|()| 0);
        }
        let rest = state.get_file(self.inode).cached.get(offset as usize..);
        io::Read::read(&mut rest.unwrap_or_default(), buffer)
    }

    /// A write that fails or is interrupted by a kill still stores its leading sectors.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (mut state, offset) = (self.disk.0.lock(), offset as usize);
        let succeeds = state.count_operation(DiskOperation::Write, "write", &self.path)?
            && !state.is_process_killed();
        let max_len =
            state.size(self.inode).saturating_add(state.available_bytes()).saturating_sub(offset);
        let len = if succeeds { bytes.len() } else { state.rng.usize(..bytes.len().max(1)) };
        let mut written_len = len.min(max_len);
        if written_len < bytes.len() {
            written_len = written_len.saturating_sub((offset + written_len) % SECTOR_BYTES);
        }
        state.get_file(self.inode).write(offset, &bytes[..written_len]);
        tracing::trace!("  {written_len} of {} bytes at {offset}", bytes.len());
        match succeeds {
            true if len <= max_len => Ok(()),
            true => state.report_failure(DiskOperation::Write, io::ErrorKind::StorageFull),
            false if state.is_process_killed() => Err(io::Error::other("the process was killed")),
            false => state.report_failure(DiskOperation::Write, io::ErrorKind::Other),
        }
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let mut state = self.disk.begin_operation(DiskOperation::Other, "truncate", &self.path)?;
        state.get_file(self.inode).resize(size as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.disk.0.lock();
        if !state.count_operation(DiskOperation::Sync, "sync", &self.path)? {
            state.files.entry(self.inode).or_default().fail_sync(&mut state.rng);
            return state.report_failure(DiskOperation::Sync, io::ErrorKind::Other);
        }
        if !state.skips_sync(&self.path) {
            state.get_file(self.inode).sync();
        }
        Ok(())
    }

    fn try_lock(&self) -> io::Result<bool> {
        Ok(true)
    }
}
