use std::collections::BTreeMap;
use std::io;

use nsq_log::is_disk_full;

/// The last error of each topic that cannot be opened, by topic name.
#[derive(Debug, Default)]
pub(super) struct OpenFailures(BTreeMap<String, OpenFailure>);

#[derive(Debug)]
struct OpenFailure {
    error: io::Error,
    /// Whether the topic's directory existed at startup, and so may contain messages.
    is_stored: bool,
}

impl OpenFailures {
    /// Records a failure. Returns whether its error kind differs from the topic's previous one.
    pub fn insert(&mut self, name: &str, error: &io::Error) -> bool {
        let is_stored = self.0.get(name).is_some_and(|previous| previous.is_stored);
        let failure = OpenFailure { error: clone_error(error), is_stored };
        let previous = self.0.insert(name.to_owned(), failure);
        previous.is_none_or(|previous| previous.error.kind() != error.kind())
    }

    /// Records that the directory of a failed topic existed at startup.
    pub fn mark_stored(&mut self, name: &str) {
        if let Some(failure) = self.0.get_mut(name) {
            failure.is_stored = true;
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn get_error(&self, name: &str) -> Option<io::Error> {
        self.0.get(name).map(|failure| clone_error(&failure.error))
    }

    pub fn list_names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    /// Counts the failed topics that may contain messages.
    pub fn count_stored_topics(&self) -> u64 {
        self.0.values().filter(|failure| failure.is_stored).count() as u64
    }

    /// Describes the first failure that is not due to a full disk, which is a healthy state.
    pub fn find_disk_error(&self) -> Option<String> {
        let (name, failure) = self.0.iter().find(|(_, failure)| !is_disk_full(&failure.error))?;
        Some(format!("cannot open topic {name}: {}", failure.error))
    }
}

fn clone_error(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}
