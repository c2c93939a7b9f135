use std::fs::{self, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use super::{Disk, File};
use crate::eviction::{Capacity, compute_headroom};

/// Free space that is not reported as available, so that checkpoints succeed when the log is full.
const RESERVE_BYTES: u64 = 64 << 20;

/// The operating system's file system.
#[derive(Debug)]
pub struct RealDisk;

impl Disk for RealDisk {
    fn is_blocking(&self) -> bool {
        true
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<(String, u64)>> {
        let to_entry = |entry: fs::DirEntry| {
            // One unreadable subdirectory must not fail the listing, so its metadata is not read.
            let size = if entry.file_type()?.is_dir() { 0 } else { entry.metadata()?.len() };
            Ok((entry.file_name().to_string_lossy().into_owned(), size))
        };
        fs::read_dir(directory)?.map(|entry| entry.and_then(to_entry)).collect()
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        fs::create_dir_all(directory)
    }

    fn remove_directory(&self, directory: &Path) -> io::Result<()> {
        fs::remove_dir_all(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        fs::File::open(directory)?.sync_all()
    }

    fn open(&self, path: &Path, create: bool) -> io::Result<Box<dyn File>> {
        // Group-writable, because a pod's user ID may change while its fsGroup stays the same.
        let mut options = fs::File::options();
        Ok(Box::new(options.read(true).write(true).create(create).mode(0o660).open(path)?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn read_available_bytes(&self, directory: &Path) -> io::Result<u64> {
        let volume = rustix::fs::statvfs(directory)?;
        let to_bytes = |blocks: u64| blocks.saturating_mul(volume.f_frsize);
        Ok(to_bytes(volume.f_bavail)
            .saturating_sub(RESERVE_BYTES.min(to_bytes(volume.f_blocks) / 16)))
    }

    fn measure_eviction_headroom(&self, directory: &Path) -> io::Result<u64> {
        let volume = rustix::fs::statvfs(directory)?;
        let [total, available] =
            [volume.f_blocks, volume.f_bavail].map(|blocks| blocks.saturating_mul(volume.f_frsize));
        let inodes = Capacity { total: volume.f_files, available: volume.f_ffree };
        Ok(compute_headroom(Capacity { total, available }, inodes))
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut filled_len = 0;
        while filled_len < buffer.len() {
            match FileExt::read_at(self, &mut buffer[filled_len..], offset + filled_len as u64)? {
                0 => break,
                len => filled_len += len,
            }
        }
        Ok(filled_len)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn try_lock(&self) -> io::Result<bool> {
        match fs::File::try_lock(self) {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}
