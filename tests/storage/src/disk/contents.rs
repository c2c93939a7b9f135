//! The contents of one file, in the page cache and on durable storage.

use fastrand::Rng;

/// The unit of atomic writes. It is small so that even small records can be torn.
pub(super) const SECTOR_BYTES: usize = 128;

/// A file's cached bytes, durable bytes and the unsynced changes between them.
#[derive(Clone, Debug, Default)]
pub(super) struct FileContents {
    pub cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
}

#[derive(Clone, Debug)]
enum Change {
    Sector { offset: usize, bytes: Vec<u8> },
    Size(usize),
}

fn write_extending(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    file.resize(file.len().max(offset + bytes.len()), 0);
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}

impl FileContents {
    /// Writes `bytes` to the cache and marks the affected sectors dirty.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        write_extending(&mut self.cached, offset, bytes);
        for offset in (offset - offset % SECTOR_BYTES..offset + bytes.len()).step_by(SECTOR_BYTES) {
            let bytes = self.cached[offset..self.cached.len().min(offset + SECTOR_BYTES)].to_vec();
            self.unsynced.push(Change::Sector { offset, bytes });
        }
    }

    /// Changes the cached file size.
    pub fn resize(&mut self, size: usize) {
        self.cached.resize(size, 0);
        self.unsynced.push(Change::Size(size));
    }

    /// Makes all changes durable.
    pub fn sync(&mut self) {
        self.persist_changes(|_| true);
    }

    /// Simulates a failed fsync on Linux: unwritten sectors are marked clean. They stay readable
    /// until they are evicted, which may happen immediately.
    pub fn fail_sync(&mut self, rng: &mut Rng) {
        self.persist_changes(|change| matches!(change, Change::Size(_)) || rng.bool());
        self.durable.resize(self.cached.len(), 0);
        if rng.bool() {
            self.cached.clone_from(&self.durable);
        }
    }

    /// Simulates a power loss, in which each unsynced change persists with `persist_probability`.
    pub fn cut_power(&mut self, persist_probability: f32, rng: &mut Rng) {
        self.persist_changes(|_| rng.f32() < persist_probability);
        if rng.f32() < persist_probability {
            self.durable.resize(self.durable.len().max(self.cached.len()), 0);
        }
        self.cached.clone_from(&self.durable);
    }

    /// Overwrites both the cached and the durable bytes at `offset`.
    pub fn corrupt(&mut self, offset: usize, bytes: &[u8]) {
        write_extending(&mut self.cached, offset, bytes);
        write_extending(&mut self.durable, offset, bytes);
    }

    fn persist_changes(&mut self, mut should_persist: impl FnMut(&Change) -> bool) {
        for change in self.unsynced.drain(..).filter(|change| should_persist(change)) {
            match change {
                Change::Sector { offset, bytes } => {
                    write_extending(&mut self.durable, offset, &bytes)
                }
                Change::Size(size) => self.durable.resize(size, 0),
            }
        }
    }
}
