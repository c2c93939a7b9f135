//! The file system interface of the storage layer, with a real and an in-memory implementation.

mod memory;
mod real;

use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::path::Path;

use crate::FollowerVolume;

pub use memory::MemoryDisk;
pub use real::RealDisk;

/// The page cache allocates folios as large as a write, and a later small write makes an fsync
/// process its whole folio.
const ZEROS: &[u8] = &[0; 16 << 10];

/// A file system.
pub trait Disk: Debug + Send + Sync {
    /// Whether a sync blocks the calling thread.
    fn is_blocking(&self) -> bool;
    /// Returns the name and the size in bytes of each entry in `directory`.
    fn list(&self, directory: &Path) -> io::Result<Vec<(String, u64)>>;
    /// Creates `directory` and its missing parents.
    fn create_directory(&self, directory: &Path) -> io::Result<()>;
    /// Removes `directory` recursively.
    fn remove_directory(&self, directory: &Path) -> io::Result<()>;
    /// Fsyncs `directory`, which makes the names of its entries durable.
    fn sync_directory(&self, directory: &Path) -> io::Result<()>;
    /// Opens `path` for reading and writing. Creates a missing file if `create` is set.
    fn open(&self, path: &Path, create: bool) -> io::Result<Box<dyn File>>;
    /// Atomically renames a file or directory.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Returns the free space of the file system that contains `directory`.
    fn read_available_bytes(&self, directory: &Path) -> io::Result<u64>;
    /// Returns the bytes that can be written before the kubelet's eviction threshold is near.
    fn measure_eviction_headroom(&self, _directory: &Path) -> io::Result<u64> {
        Ok(u64::MAX)
    }
    /// Returns the volume with the least available space among those that this disk is mirrored to.
    fn find_fullest_follower(&self) -> Option<FollowerVolume> {
        None
    }
    /// Called before a reader skips the invalid data at `offset` of the file `path`. An error fails
    /// the read instead, so that a replicated disk can repair the file before the retry.
    fn check_skip(&self, _path: &Path, _offset: u64, _cause: SkipCause) -> io::Result<()> {
        Ok(())
    }
}

/// Why a reader is about to skip data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SkipCause {
    /// A record that was once complete is corrupt, or its file is missing.
    Corruption,
    /// The file ends with invalid data, which is normal after a crash.
    InvalidTail,
}

/// An open file with positional I/O.
pub trait File: Debug + Send + Sync {
    /// Returns the file's size in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Fills `buffer` from `offset`, and returns the byte count. A short read means end of file.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    /// Writes all of `bytes` at `offset`.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// Fills `range` with zeros, which later writes overwrite. Unlike `fallocate`, this leaves no
    /// extent for their fsyncs to convert.
    fn write_zeros(&self, range: Range<u64>) -> io::Result<()> {
        let (mut offset, chunk_len) = (range.start, ZEROS.len() as u64);
        while offset < range.end {
            let len = (chunk_len - offset % chunk_len).min(range.end - offset);
            self.write_at(&ZEROS[..len as usize], offset)?;
            offset += len;
        }
        Ok(())
    }
    /// Sets the file's size to `size` bytes.
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Fsyncs the file's data.
    fn sync(&self) -> io::Result<()>;
    /// Takes an exclusive lock that lasts until this handle closes. Returns false if another handle
    /// holds it.
    fn try_lock(&self) -> io::Result<bool>;
}

/// Maps a `NotFound` error to `None`.
pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
