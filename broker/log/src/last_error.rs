use std::fmt::Display;
use std::io::{self, ErrorKind};

/// Whether `error` means that the disk is full. That does not make a broker unhealthy: consuming
/// frees space, and a restart does not.
pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// The error of an operation's last attempt, if that failed.
#[derive(Debug, Default)]
pub struct LastError {
    message: Option<String>,
    is_disk_full: bool,
}

impl LastError {
    /// Records an attempt at `operation`, and logs `error` unless it repeats the previous one.
    pub fn record(&mut self, operation: impl Display, error: Option<&io::Error>) {
        let message = error.map(io::Error::to_string);
        if let Some(error) = error.filter(|_| message != self.message) {
            tracing::error!("cannot {operation}: {error}");
        }
        *self = Self { message, is_disk_full: error.is_some_and(is_disk_full) };
    }

    /// The error's text, or `None` if the last attempt succeeded or the disk was full.
    pub fn message(&self) -> Option<&str> {
        self.message.as_deref().filter(|_| !self.is_disk_full)
    }
}
