//! Runs disk I/O on other threads, unless the disk is simulated and must stay deterministic.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use nsq_log::Directory;

/// Concurrent fsyncs share the file system's journal commit. More threads than this gain little.
const MAX_THREAD_COUNT: usize = 16;

/// Runs `operation`, on a blocking thread if `directory` needs one.
pub(crate) async fn run_blocking<T: Send + 'static>(
    directory: &Directory,
    operation: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    if directory.is_blocking() {
        tokio::task::spawn_blocking(operation).await?
    } else {
        operation()
    }
}

/// Runs `operation` on each item, in parallel if `directory` blocks. Returns one of the errors.
pub(crate) fn run_parallel<T: Sync>(
    directory: &Directory,
    items: &[T],
    operation: impl Fn(&T) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let thread_count = if directory.is_blocking() { items.len().min(MAX_THREAD_COUNT) } else { 1 };
    let next_index = AtomicUsize::new(0);
    let run_worker = || {
        std::iter::from_fn(|| items.get(next_index.fetch_add(1, Ordering::Relaxed)))
            .try_for_each(&operation)
    };
    thread::scope(|scope| {
        // If a thread cannot start, the others take its items.
        let workers: Vec<_> = (1..thread_count)
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, run_worker).ok())
            .collect();
        run_worker()?;
        workers.into_iter().try_for_each(|worker| worker.join().expect("a disk thread panicked"))
    })
}

/// Removes `directory` without waiting, since that takes seconds for a large backlog.
pub(crate) fn remove_in_background(directory: Directory) {
    let is_blocking = directory.is_blocking();
    let remove = move || {
        if let Err(error) = nsq_log::ignore_not_found(directory.remove_all()) {
            tracing::warn!(%error, "cannot remove a deleted topic's files");
        }
    };
    if !is_blocking {
        remove();
    } else if let Err(error) = thread::Builder::new().spawn(remove) {
        tracing::warn!(%error, "cannot start a thread to remove a deleted topic's files");
    }
}
