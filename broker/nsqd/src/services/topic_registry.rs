mod name_locks;
mod open_failures;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use futures::future::join_all;
use nsq_queue::{DesiredTopic, Now, Topic};
use parking_lot::{Mutex, RwLock};

use super::{ChangeNotifier, TopicStorage};
use crate::worker::{TopicHandle, WorkerContext};
use name_locks::{NameGuard, NameLocks};
use open_failures::OpenFailures;

/// The open topics by name, and the topics that failed to open.
///
/// A topic becomes visible only with its desired state, so a publish never finds it
/// without its channels. Only [`super::CatalogService`] adds and removes topics, under its lock.
#[derive(Debug)]
pub struct TopicRegistry {
    topics: RwLock<BTreeMap<String, Arc<TopicHandle>>>,
    /// Topics that are hidden, and whose files have yet to be deleted.
    pending_deletions: Mutex<BTreeMap<String, Arc<TopicHandle>>>,
    open_failures: Mutex<OpenFailures>,
    name_locks: NameLocks,
    storage: TopicStorage,
    worker_context: WorkerContext,
    changes: ChangeNotifier,
}

impl TopicRegistry {
    /// Creates a registry with no open topic.
    pub fn new(storage: TopicStorage, worker_context: WorkerContext) -> Self {
        Self {
            topics: RwLock::default(),
            pending_deletions: Mutex::default(),
            open_failures: Mutex::default(),
            name_locks: NameLocks::default(),
            storage,
            worker_context,
            changes: ChangeNotifier::default(),
        }
    }

    /// The data directory and its quotas.
    pub fn storage(&self) -> &TopicStorage {
        &self.storage
    }

    /// Signals changes to the topics and to the catalog.
    pub fn changes(&self) -> &ChangeNotifier {
        &self.changes
    }

    /// Returns the topic `name`, if it is open.
    pub fn get(&self, name: &str) -> Option<Arc<TopicHandle>> {
        self.topics.read().get(name).cloned()
    }

    /// Whether the topic `name` is open.
    pub fn contains(&self, name: &str) -> bool {
        self.topics.read().contains_key(name)
    }

    /// Returns the open topics, sorted by name.
    pub fn list(&self) -> Vec<Arc<TopicHandle>> {
        self.topics.read().values().cloned().collect()
    }

    /// Describes the first disk error that makes the broker unhealthy, if there is one.
    pub fn find_disk_error(&self) -> Option<String> {
        let open_error = self.open_failures.lock().find_disk_error();
        open_error.or_else(|| self.list().iter().find_map(|topic| topic.find_disk_error()))
    }

    /// Counts the messages that are neither finished nor handed off. A stored topic that failed
    /// to open counts as one, so that the broker does not appear to be drained.
    pub fn count_unfinished(&self) -> u64 {
        // Read first, since a reopened topic is inserted before its failure is removed.
        let unreadable_count = self.open_failures.lock().count_stored_topics();
        unreadable_count + self.map_topics(|topic, _| topic.count_unfinished()).sum::<u64>()
    }

    /// Whether any consumer has a message in flight.
    pub fn has_messages_in_flight(&self) -> bool {
        self.map_topics(|topic, _| topic.count_in_flight()).any(|count| count > 0)
    }

    /// Whether any client has a message in flight whose outcome a connected hub waits for.
    pub fn has_hub_deliveries(&self) -> bool {
        self.map_topics(|topic, _| topic.has_hub_deliveries()).any(|is_waiting| is_waiting)
    }

    /// Whether any topic awaits a hub's acknowledgement of a handoff.
    pub fn has_unacked_handoffs(&self) -> bool {
        self.map_topics(|topic, _| topic.has_unacked_handoffs()).any(|is_waiting| is_waiting)
    }

    /// Hides this broker from lookups of the topic `name` for a limited time.
    pub fn set_tombstone(&self, name: &str) {
        if let Some(topic) = self.get(name) {
            topic.set_tombstone();
            self.changes.notify();
        }
    }

    /// Requeues the messages in flight that no hub owns.
    pub fn requeue_local_deliveries(&self) {
        self.map_topics(Topic::requeue_local_deliveries).for_each(drop);
    }

    /// Ends every subscription, and requeues its messages.
    pub fn cancel_consumers(&self) {
        self.map_topics(Topic::cancel_consumers).for_each(drop);
    }

    /// Checkpoints and flushes every topic.
    pub async fn flush_all(&self) {
        let topics = self.list();
        let flushes = topics.iter().map(|topic| {
            topic.with_topic(Topic::run_maintenance);
            topic.request_flush(topic.flush_generation())
        });
        join_all(flushes).await;
        // A checkpoint that records the flush lets the next start skip the tail of the log.
        topics.iter().for_each(|topic| _ = topic.with_topic(Topic::run_maintenance));
    }

    /// Excludes other threads from opening or deleting the files of the topic `name`.
    pub(super) fn lock_name<'a>(&'a self, name: &'a str) -> NameGuard<'a> {
        self.name_locks.lock(name)
    }

    /// Starts the task of `topic`, and makes it visible. Its first access applies `desired`.
    pub(super) fn insert(&self, name: &str, topic: Topic, desired: DesiredTopic) {
        let handle = TopicHandle::spawn(name, topic, desired, self.worker_context.clone());
        self.topics.write().insert(name.to_owned(), handle);
        self.open_failures.lock().remove(name);
        self.changes.notify();
    }

    /// Hides the topic `name` if it is open. Its deletion can no longer be undone by a creation.
    pub(super) fn begin_deletion(&self, name: &str) {
        let entry = self.topics.write().remove_entry(name);
        self.pending_deletions.lock().extend(entry);
    }

    /// Whether [`Self::begin_deletion`] has hidden the topic `name`, and its files remain.
    pub(super) fn is_deletion_pending(&self, name: &str) -> bool {
        self.pending_deletions.lock().contains_key(name)
    }

    /// Closes every topic without writing, which ends its task and releases its quotas.
    pub(super) fn close_all(&self) {
        let mut topics = std::mem::take(&mut *self.topics.write());
        topics.append(&mut self.pending_deletions.lock());
        topics.values().for_each(|topic| _ = topic.close_after(|| Ok(())));
    }

    /// Deletes the files of the topic `name`, and closes it if its deletion is pending.
    pub(super) fn delete_files(&self, name: &str) -> io::Result<()> {
        let topic = self.pending_deletions.lock().get(name).cloned();
        match topic {
            // Under the topic's lock, so that it cannot write to the renamed directory.
            Some(topic) => topic.close_after(|| self.storage.delete_topic(name))?,
            None => self.storage.delete_topic(name)?,
        }
        self.pending_deletions.lock().remove(name);
        self.open_failures.lock().remove(name);
        self.changes.notify();
        Ok(())
    }

    /// Records a failure to open the topic `name`, whose directory existed at startup.
    pub(super) fn record_startup_failure(&self, name: &str, error: &io::Error) {
        self.record_open_failure(name, error);
        self.open_failures.lock().mark_stored(name);
    }

    /// Records a failure to open the topic `name`, and logs it unless it is a repetition.
    pub(super) fn record_open_failure(&self, name: &str, error: &io::Error) {
        if self.open_failures.lock().insert(name, error) {
            tracing::error!(%error, topic = name, "cannot open a topic; retrying");
            self.changes.notify();
        }
    }

    /// Returns the error of the last attempt to open the topic `name`, if that failed.
    pub(super) fn get_open_error(&self, name: &str) -> Option<io::Error> {
        self.open_failures.lock().get_error(name)
    }

    /// Returns the names of the topics that failed to open.
    pub(super) fn list_failed_names(&self) -> Vec<String> {
        self.open_failures.lock().list_names()
    }

    fn map_topics<R>(&self, action: impl Fn(&mut Topic, Now) -> R) -> impl Iterator<Item = R> {
        self.list().into_iter().filter_map(move |topic| topic.with_topic(&action))
    }
}
