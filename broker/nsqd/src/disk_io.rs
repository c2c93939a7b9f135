//! Keeps blocking file operations off the threads that serve clients.

use std::io;

use nsq_log::Directory;

/// Runs `operation` on the blocking thread pool, or inline if `directory` is in memory.
pub async fn run_disk_io<T: Send + 'static>(
    directory: Directory,
    operation: impl FnOnce(&Directory) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    if directory.is_blocking() {
        tokio::task::spawn_blocking(move || operation(&directory)).await?
    } else {
        operation(&directory)
    }
}
