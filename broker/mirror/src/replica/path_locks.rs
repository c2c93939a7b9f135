//! Serializes the operations on one path, so that those on other paths need not wait for its I/O.

use std::path::Path;

use parking_lot::{Condvar, Mutex};

/// Exclusive locks on paths. The lock of a directory includes the paths within it.
#[derive(Debug, Default)]
pub(super) struct PathLocks {
    /// At most two for each thread.
    locked_paths: Mutex<Vec<String>>,
    unlocked: Condvar,
}

/// Unlocks its paths when it is dropped.
pub(super) struct PathGuard<'a, const N: usize> {
    locks: &'a PathLocks,
    paths: [&'a str; N],
}

impl PathLocks {
    /// Waits until all of `paths` are free, and locks them together, which cannot deadlock.
    pub fn lock<'a, const N: usize>(&'a self, paths: [&'a str; N]) -> PathGuard<'a, N> {
        let mut locked_paths = self.locked_paths.lock();
        self.unlocked.wait_while(&mut locked_paths, |locked_paths| {
            locked_paths.iter().any(|locked| paths.iter().any(|path| overlaps(locked, path)))
        });
        locked_paths.extend(paths.map(str::to_owned));
        PathGuard { locks: self, paths }
    }
}

impl<const N: usize> Drop for PathGuard<'_, N> {
    fn drop(&mut self) {
        self.locks.locked_paths.lock().retain(|locked| !self.paths.contains(&locked.as_str()));
        self.locks.unlocked.notify_all();
    }
}

/// Whether two paths are equal, or one is within the other.
fn overlaps(first: &str, second: &str) -> bool {
    Path::new(first).starts_with(second) || Path::new(second).starts_with(first)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::thread;

    use super::*;

    #[test]
    fn sibling_paths_are_locked_concurrently() {
        let locks = PathLocks::default();
        let paths = ["topics/a/1.log", "topics/a/1.log.new", "topics/ab", "catalog.json"];
        let guards = paths.map(|path| locks.lock([path]));
        assert_eq!(*locks.locked_paths.lock(), paths);
        drop(guards);
        assert!(locks.locked_paths.lock().is_empty());
    }

    #[test]
    fn overlapping_paths_exclude_each_other() {
        let (locks, is_locked) = (PathLocks::default(), AtomicBool::new(false));
        let run_locking_loop = |paths: [&str; 2]| {
            for _ in 0..200 {
                let _guard = locks.lock(paths);
                assert!(!is_locked.swap(true, Ordering::SeqCst), "{paths:?}");
                thread::yield_now();
                is_locked.store(false, Ordering::SeqCst);
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| run_locking_loop(["topics/a", "topics/b"]));
            scope.spawn(|| run_locking_loop(["topics/a/1.log", "topics/a/2.log"]));
            scope.spawn(|| run_locking_loop(["topics/a/3.log", "topics/a/1.log"]));
        });
    }
}
