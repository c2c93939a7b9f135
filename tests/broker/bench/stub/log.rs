//! The floor server's file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

const RING_LEN: u64 = 16 << 20;

/// Without fsync it appends. With fsync it overwrites a ring of allocated blocks, which is the
/// cheapest durable write because no metadata changes.
pub struct Log {
    file: File,
    offset: u64,
    uses_fsync: bool,
}

impl Log {
    /// Creates the file at `path`.
    pub fn create(path: &Path, uses_fsync: bool) -> io::Result<Self> {
        let file = File::create(path)?;
        if uses_fsync {
            // Small writes keep the page cache's folios small, and so each fsync short.
            (0..RING_LEN)
                .step_by(4096)
                .try_for_each(|offset| file.write_all_at(&[0; 4096], offset))?;
            file.sync_all()?;
        }
        Ok(Self { file, offset: 0, uses_fsync })
    }

    /// Writes `bytes` with at most one system call.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.uses_fsync && self.offset + bytes.len() as u64 > RING_LEN {
            self.offset = 0;
        }
        self.file.write_all_at(bytes, self.offset)?;
        self.offset += bytes.len() as u64;
        Ok(())
    }

    /// Fsyncs the file, if the load requires that.
    pub fn flush(&self) -> io::Result<()> {
        if self.uses_fsync { self.file.sync_data() } else { Ok(()) }
    }
}
