//! Opens, updates and deletes topics. These file operations run without the catalog's lock, so a
//! slow one holds no lock that another topic needs.

use std::io;
use std::sync::Arc;

use nsq_catalog::{CatalogKey, UNKNOWN_CREATION_TIME};

use super::CatalogService;
use crate::worker::TopicHandle;

/// What remains to be done for a topic after an edit of the catalog.
pub(super) enum TopicOperation {
    /// Applies the desired state that the topic has been given.
    Reconcile(Arc<TopicHandle>),
    Open(String),
    Delete(String),
}

impl CatalogService {
    /// Returns the topic `name`, which is created if it does not exist.
    pub fn get_or_create_topic(&self, name: &str) -> io::Result<Arc<TopicHandle>> {
        self.topics.get(name).map_or_else(|| self.create_and_open(&CatalogKey::for_topic(name)), Ok)
    }

    /// Creates the topic and the channel of `key` unless they exist, and returns the open topic.
    pub(in crate::services) fn create_and_open(
        &self,
        key: &CatalogKey,
    ) -> io::Result<Arc<TopicHandle>> {
        // It repeats only if another thread deletes the topic before it is opened.
        loop {
            let now = self.node.clock().now().wall;
            let is_created = self.edit_catalog(|catalog| {
                catalog.create(&CatalogKey::for_topic(&key.topic), now);
                catalog.create(key, now);
                catalog.contains(key)
            });
            if !is_created {
                let cause = format!("cannot recreate a deleted name of topic {}", key.topic);
                return Err(io::Error::other(cause));
            }
            if let Some(topic) = self.open_unless_failed(&key.topic)? {
                return Ok(topic);
            }
        }
    }

    /// Runs `action` while `key` cannot be removed. Returns `None` if it has been, or if `topic` is
    /// no longer its open topic.
    pub(in crate::services) fn run_while_present<R>(
        &self,
        key: &CatalogKey,
        topic: &Arc<TopicHandle>,
        action: impl FnOnce() -> Option<R>,
    ) -> Option<R> {
        self.read(|catalog| {
            let open_topic = self.topics.get(&key.topic)?;
            (catalog.contains(key) && Arc::ptr_eq(&open_topic, topic)).then(action)?
        })
    }

    /// Runs `operations`. One that fails does not affect the others, and a task retries it.
    pub(super) fn run_operations(&self, operations: Vec<TopicOperation>) {
        for operation in operations {
            let (name, result) = match &operation {
                TopicOperation::Reconcile(topic) => (topic.name(), topic.complete_reconciliation()),
                TopicOperation::Delete(name) => (name.as_str(), self.delete_topic(name)),
                TopicOperation::Open(name) => {
                    _ = self.open_unless_failed(name);
                    continue;
                }
            };
            if let Err(error) = result {
                tracing::error!(%error, topic = name, "cannot reconcile a topic; retrying");
                self.reconciler.lock().mark_pending(name);
                self.changes.notify();
            }
        }
    }

    /// Opens the stored topics. It blocks on the disk.
    pub(super) fn open_stored_topics(&self) -> io::Result<()> {
        let (storage, mut failures) = (self.topics.storage(), Vec::new());
        for name in storage.list_topic_names()? {
            let key = CatalogKey::for_topic(&name);
            if key.is_valid() {
                self.reconciler.lock().catalog_mut().restore_entry(&key, UNKNOWN_CREATION_TIME);
                match storage.open_topic(&name, self.node.clock().now()) {
                    Ok(topic) => self.reconciler.lock().insert_topic(&name, topic)?,
                    Err(error) => failures.push((name, error)),
                }
            }
        }
        // Failures are recorded afterwards, so that a tombstone does not delete an unreadable
        // directory, whose topic may have been created after the deletion.
        self.edit(|_| ());
        for (name, error) in failures.iter().filter(|(name, _)| !self.topics.contains(name)) {
            self.topics.record_startup_failure(name, error);
        }
        Ok(())
    }

    /// Like [`Self::open_topic`], but returns the error of the last attempt without making another.
    pub(super) fn open_unless_failed(&self, name: &str) -> io::Result<Option<Arc<TopicHandle>>> {
        match (self.topics.get(name), self.topics.get_open_error(name)) {
            (Some(topic), _) => Ok(Some(topic)),
            (None, Some(error)) => Err(error),
            (None, None) => self.open_topic(name),
        }
    }

    /// Opens the topic `name` unless it is open. Returns `None` if it is deleted.
    pub(super) fn open_topic(&self, name: &str) -> io::Result<Option<Arc<TopicHandle>>> {
        let name_guard = self.topics.lock_name(name);
        self.reconciler.lock().check_open()?;
        if self.topics.is_deletion_pending(name) {
            self.topics.delete_files(name)?;
        }
        let exists = self.read(|catalog| catalog.has_topic(name))
            || self.topics.get_open_error(name).is_some();
        // Another thread may have hidden the topic and created it again since the check above.
        let is_open =
            self.read(|_| self.topics.contains(name) || self.topics.is_deletion_pending(name));
        if exists && !is_open {
            let topic = (self.topics.storage().open_topic(name, self.node.clock().now()))
                .inspect_err(|error| self.topics.record_open_failure(name, error))?;
            let (result, operations) = self.plan_edit(|state| state.insert_topic(name, topic));
            drop(name_guard);
            self.run_operations(operations);
            result?;
        }
        Ok(self.topics.get(name))
    }

    /// Completes a pending deletion of the topic `name`, or deletes its files if they failed to open
    /// and it has not been created again.
    fn delete_topic(&self, name: &str) -> io::Result<()> {
        let _name_guard = self.topics.lock_name(name);
        let reconciler = self.reconciler.lock();
        let is_unreadable =
            self.topics.get_open_error(name).is_some() && !reconciler.catalog().has_topic(name);
        let should_delete = reconciler.check_open().is_ok()
            && (self.topics.is_deletion_pending(name) || is_unreadable);
        drop(reconciler);
        if should_delete { self.topics.delete_files(name) } else { Ok(()) }
    }
}
