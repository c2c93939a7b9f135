//! The fault injection API. `operations` implements the traits that a broker calls.

mod contents;
mod operations;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;

use contents::FileContents;
use tree::{DirectoryTree, Inode};

/// A class of disk operations that share a failure rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DiskOperation {
    Read,
    Write,
    Sync,
    Open,
    /// List, rename, remove, truncate and size queries.
    Other,
}

/// A disk misbehavior that is equivalent to a bug in the caller. The simulation must detect each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskBug {
    /// Sync is a no-op for files and directories whose paths have this suffix.
    NoSync(&'static str),
    /// Failed operations of this class report success.
    IgnoredFailure(DiskOperation),
    /// Removal is a no-op for files whose paths have this suffix.
    NoRemoval(&'static str),
}

/// Cumulative statistics of disk operations.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DiskStats {
    pub operation_count: u64,
    /// The extensions of rename targets.
    pub renamed_extensions: BTreeSet<String>,
    /// The extensions of removed files.
    pub removed_extensions: BTreeSet<String>,
}

/// An in-memory disk with injectable faults. Clones share the same state.
#[derive(Clone, Debug)]
pub struct FaultyDisk(Arc<Mutex<DiskState>>);

#[derive(Clone, Debug)]
struct DiskState {
    tree: DirectoryTree,
    files: BTreeMap<Inode, FileContents>,
    rng: Rng,
    failure_rates: BTreeMap<DiskOperation, f32>,
    failures: BTreeSet<DiskOperation>,
    capacity: Option<usize>,
    /// The number of the operation during which the process is killed.
    kill_at_operation: u64,
    bug: Option<DiskBug>,
    stats: DiskStats,
}

impl FaultyDisk {
    /// Creates an empty disk with no failures enabled.
    pub fn new(seed: u64, bug: Option<DiskBug>) -> Self {
        Self(Arc::new(Mutex::new(DiskState {
            tree: DirectoryTree::default(),
            files: BTreeMap::new(),
            rng: Rng::with_seed(seed),
            failure_rates: BTreeMap::new(),
            failures: BTreeSet::new(),
            capacity: None,
            kill_at_operation: u64::MAX,
            bug,
            stats: DiskStats::default(),
        })))
    }

    /// Returns an independent copy, as a power cut would leave it.
    pub fn create_snapshot(&self) -> Self {
        let snapshot = Self(Arc::new(Mutex::new(self.0.lock().clone())));
        snapshot.cut_power();
        snapshot
    }

    /// Makes subsequent operations of this class fail with probability `rate`.
    pub fn set_failure_rate(&self, operation: DiskOperation, rate: f32) {
        self.0.lock().failure_rates.insert(operation, rate);
    }

    /// Limits the free space to `bytes`, as if another process had filled the disk.
    pub fn limit_free_space(&self, bytes: usize) {
        let mut state = self.0.lock();
        state.capacity = Some(state.used_bytes() + bytes);
    }

    /// Returns whether the free space is limited.
    pub fn has_space_limit(&self) -> bool {
        self.0.lock().capacity.is_some()
    }

    /// Clears all failure rates and the free space limit.
    pub fn clear_faults(&self) {
        let mut state = self.0.lock();
        state.failure_rates.clear();
        state.capacity = None;
    }

    /// Returns the classes of operation that have reported a failure since the last call.
    pub fn take_failures(&self) -> BTreeSet<DiskOperation> {
        std::mem::take(&mut self.0.lock().failures)
    }

    /// Simulates a process kill during the operation that follows `operation_count` more. Later
    /// operations have no effect.
    pub fn kill_after(&self, operation_count: u64) {
        let mut state = self.0.lock();
        state.kill_at_operation = state.stats.operation_count + operation_count + 1;
    }

    /// Returns whether the scheduled kill has occurred.
    pub fn is_process_killed(&self) -> bool {
        self.0.lock().is_process_killed()
    }

    /// Cancels [`Self::kill_after`], so that the next process can use the disk.
    pub fn cancel_kill(&self) {
        self.0.lock().kill_at_operation = u64::MAX;
    }

    /// Discards a random subset of the unsynced sectors, file sizes and directory entries.
    pub fn cut_power(&self) {
        let DiskState { tree, files, rng, .. } = &mut *self.0.lock();
        let choose_persist_probability = |rng: &mut Rng| rng.choice([0.0, 0.5, 0.9, 1.0]).unwrap();
        tree.cut_power(choose_persist_probability(rng), rng);
        files.values_mut().for_each(|file| file.cut_power(choose_persist_probability(rng), rng));
    }

    /// Returns the names and sizes of the files in `directory`, bypassing fault injection.
    pub fn list_file_sizes(&self, directory: &Path) -> Vec<(String, u64)> {
        self.0.lock().list(directory).unwrap_or_default()
    }

    /// Returns the cached contents of the file at `path`, bypassing fault injection.
    pub fn read_file(&self, path: &Path) -> Vec<u8> {
        self.0.lock().get_file_at(path).cached.clone()
    }

    /// Syncs the file and its directory, then overwrites it at `offset`, bypassing fault injection.
    pub fn corrupt(&self, path: &Path, offset: usize, bytes: &[u8]) {
        let mut state = self.0.lock();
        let directory = state.tree.find(path.parent().unwrap()).unwrap();
        state.tree.sync(directory);
        state.get_file_at(path).sync();
        state.get_file_at(path).corrupt(offset, bytes);
    }

    /// Returns the statistics of all operations so far.
    pub fn stats(&self) -> DiskStats {
        self.0.lock().stats.clone()
    }
}

impl DiskState {
    fn is_process_killed(&self) -> bool {
        self.stats.operation_count >= self.kill_at_operation
    }

    fn get_file(&mut self, inode: Inode) -> &mut FileContents {
        self.files.entry(inode).or_default()
    }

    fn get_file_at(&mut self, path: &Path) -> &mut FileContents {
        self.get_file(self.tree.find(path).unwrap())
    }

    fn size(&self, inode: Inode) -> usize {
        self.files.get(&inode).map_or(0, |file| file.cached.len())
    }

    fn used_bytes(&self) -> usize {
        self.tree.inodes().map(|inode| self.size(*inode)).sum()
    }

    fn available_bytes(&self) -> usize {
        self.capacity.map_or(usize::MAX, |capacity| capacity.saturating_sub(self.used_bytes()))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<(String, u64)>> {
        let entries = self.tree.entries(self.tree.find(directory)?);
        Ok(entries.map(|(name, inode)| (name.clone(), self.size(*inode) as u64)).collect())
    }
}
