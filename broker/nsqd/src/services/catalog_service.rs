mod admin_changes;
mod catalog_file;
mod delta_cache;
mod desired_state;
mod disk_quotas;
mod entity_limit;
mod reconciler;
mod report_index;
mod retry_loops;
#[cfg(test)]
mod tests;
mod topic_operations;
mod topic_planner;
mod unopened_topics;
mod unsaved_homes;

use std::io;
use std::sync::Arc;

use anyhow::Context;
use nsq_catalog::{Catalog, CatalogKey, CatalogUpdate, DesiredState};
use nsq_memory::{MemoryBudget, MemoryPressure};
use nsq_queue::HandoffTarget;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{ChangeNotifier, FallbackHubs, Lifecycle, NodeInfo, TopicRegistry};
use crate::config::Options;
use catalog_file::{CatalogFile, CatalogSnapshot};
use delta_cache::DeltaCache;
pub use delta_cache::EncodedPart;
pub use entity_limit::EntityLimitError;
pub(super) use reconciler::Reconciler;
use topic_operations::TopicOperation;
use topic_planner::TopicPlanner;

/// The broker's catalog and its file. Every edit is applied to the open topics before it returns.
///
/// No file operation runs under the catalog's lock.
#[derive(Debug)]
pub struct CatalogService {
    reconciler: Mutex<Reconciler>,
    file: Arc<CatalogFile>,
    /// Lets concurrent saves share one snapshot.
    save_lock: tokio::sync::Mutex<()>,
    /// Signals that topics wait for their homes to be saved.
    save_request: Notify,
    delta_cache: DeltaCache,
    /// The last desired state that was applied, and the catalog's sequence number before that.
    applied_state: Mutex<Option<(Arc<DesiredState>, u64)>>,
    /// The desired state that `--manifests` declares.
    manifests: Mutex<Arc<DesiredState>>,
    max_entity_count: usize,
    node: Arc<NodeInfo>,
    topics: Arc<TopicRegistry>,
    memory: Arc<MemoryBudget>,
    changes: ChangeNotifier,
    access_changes: ChangeNotifier,
}

impl CatalogService {
    /// Loads the catalog, opens the stored topics, and starts the retry tasks.
    /// A shard's stored catalog is first merged with `inherited_catalog`. It blocks on the disk.
    pub fn open(
        options: &Options,
        inherited_catalog: CatalogUpdate,
        node: Arc<NodeInfo>,
        lifecycle: Arc<Lifecycle>,
        topics: Arc<TopicRegistry>,
        memory: Arc<MemoryBudget>,
    ) -> anyhow::Result<Arc<Self>> {
        let directory = topics.storage().store().root().clone();
        let file = Arc::new(CatalogFile::new(directory, node.clone()));
        let mut catalog = file.read()?;
        let stored_revision = catalog.revision();
        catalog.merge(inherited_catalog);
        let planner = TopicPlanner::new(options, node.clone(), lifecycle.clone());
        let mut reconciler = Reconciler::new(
            catalog,
            stored_revision,
            file.clone(),
            planner,
            node.clone(),
            topics.clone(),
        );
        if reconciler.has_unsaved_homes()
            && let Some(snapshot) = file.take_snapshot(reconciler.catalog_mut())
            && let Err(error) = file.write(&snapshot)
        {
            tracing::error!(%error, "cannot save the catalog; retrying");
        }
        let service = Arc::new(Self {
            reconciler: Mutex::new(reconciler),
            file,
            save_lock: Default::default(),
            save_request: Notify::new(),
            delta_cache: DeltaCache::default(),
            applied_state: Mutex::default(),
            manifests: Mutex::default(),
            max_entity_count: options.max_topics_and_channels,
            changes: topics.changes().clone(),
            access_changes: ChangeNotifier::default(),
            node,
            topics,
            memory,
        });
        service.open_stored_topics()?;
        lifecycle.spawn(service.clone().run_save_loop());
        lifecycle.spawn(service.clone().run_home_save_loop());
        lifecycle.spawn(service.clone().run_reopen_loop());
        Ok(service)
    }

    /// Runs `query` with the catalog locked.
    pub fn read<R>(&self, query: impl FnOnce(&Catalog) -> R) -> R {
        query(self.reconciler.lock().catalog())
    }

    /// Copies the durable entries. The lock is released between parts, so it suits a thread that
    /// serves no clients.
    pub fn copy_in_parts(&self) -> CatalogUpdate {
        let mut snapshot = self.read(CatalogSnapshot::begin_full);
        while self.read(|catalog| snapshot.copy_next_part(catalog)) {}
        snapshot.into_update()
    }

    /// The newest revision that the topics follow. It is below the catalog's while a home is saved.
    pub fn applied_revision(&self) -> u64 {
        self.reconciler.lock().applied_revision()
    }

    /// The encoded deltas that the broker's links share.
    pub fn delta_cache(&self) -> &DeltaCache {
        &self.delta_cache
    }

    /// Returns a receiver for the edits that may change an access decision.
    pub fn watch_access_changes(&self) -> watch::Receiver<()> {
        self.access_changes.subscribe()
    }

    /// Whether this broker is a hub that a scale-down is removing.
    pub fn is_decommissioning(&self) -> bool {
        self.read(|catalog| self.node.is_decommissioning(catalog))
    }

    /// The desired state that `--manifests` declares.
    pub fn manifests(&self) -> Arc<DesiredState> {
        self.manifests.lock().clone()
    }

    /// Creates the topics and channels in `keys` in one edit, so no publish sees only some of them.
    pub fn create_all(&self, keys: impl IntoIterator<Item = CatalogKey>) {
        let now = self.node.clock().now().wall;
        self.edit(|reconciler| {
            keys.into_iter().for_each(|key| reconciler.catalog_mut().create(&key, now));
        });
    }

    /// Checks that a client may use `key`, which creates it if it is new. An entry that a resource
    /// or another broker has created is rejected only for lack of memory.
    /// A new one is charged to `namespace`.
    pub fn admit_creation(
        &self,
        key: &CatalogKey,
        namespace: Option<&str>,
    ) -> Result<(), EntityLimitError> {
        let mut reconciler = self.reconciler.lock();
        let is_new = !reconciler.catalog().contains(key);
        if is_new {
            let cutoff_time = self.file.compute_tombstone_cutoff();
            entity_limit::check_count(
                reconciler.catalog_mut(),
                self.max_entity_count,
                cutoff_time,
            )?;
        }
        if is_new || !self.topics.contains(&key.topic) {
            self.memory.check_below(MemoryPressure::Moderate).map_err(EntityLimitError::Memory)?;
        }
        if let Some(namespace) = namespace.filter(|_| is_new) {
            reconciler.catalog_mut().charge_creation(
                key,
                namespace,
                1,
                self.node.clock().now().wall,
            )?;
        }
        Ok(())
    }

    /// Runs `edit` with the catalog locked.
    pub fn edit_catalog<R>(&self, edit: impl FnOnce(&mut Catalog) -> R) -> R {
        self.edit(|reconciler| edit(reconciler.catalog_mut()))
    }

    /// Merges an update from another broker.
    pub fn merge(&self, update: CatalogUpdate) {
        self.edit_catalog(|catalog| catalog.merge(update));
    }

    /// Applies the `state` that `--manifests` declares as a new revision, and saves the catalog.
    pub async fn apply_manifests(&self, state: DesiredState) -> anyhow::Result<()> {
        let revision = (self.read(Catalog::revision) + 1).max(self.node.clock().now().wall);
        let desired_state = Arc::new(DesiredState { revision, ..state });
        self.edit(|reconciler| {
            reconciler.set_manifest_default_acks(desired_state.default_acks);
            reconciler.catalog_mut().apply_desired_state(&desired_state);
        });
        *self.manifests.lock() = desired_state;
        self.save().await.context("cannot save the catalog")
    }

    /// Reconciles the topics after the [`Lifecycle`] has advanced, which changes their routing.
    pub fn update_routing(&self) {
        self.edit(|_| ());
        self.changes.notify();
    }

    /// Lets a shutdown hand off to `hubs` the topics whose home hub does not respond.
    pub fn set_fallback_hubs(&self, hubs: Option<FallbackHubs>) {
        self.edit(|reconciler| reconciler.set_fallback_hubs(hubs));
    }

    /// Starts no further handoff, so that a shutdown can wait for those in progress.
    pub fn stop_handoffs(&self) {
        self.edit(|reconciler| reconciler.set_target_override(Some(HandoffTarget::None)));
    }

    /// Closes the topics without writing. No later edit opens a topic or changes a file.
    pub fn close(&self) {
        self.edit(Reconciler::close);
    }

    /// Stores the catalog, unless its files are up to date.
    pub async fn save(&self) -> io::Result<()> {
        let _save_guard = self.save_lock.lock().await;
        let snapshot = self.file.begin_snapshot(self.reconciler.lock().catalog_mut());
        if let Some(mut snapshot) = snapshot {
            while self.read(|catalog| snapshot.copy_next_part(catalog)) {
                tokio::task::yield_now().await;
            }
            self.file.clone().write_in_background(snapshot).await?;
        }
        if self.reconciler.lock().has_unsaved_homes() {
            self.edit(|_| ());
        }
        Ok(())
    }

    /// Runs `edit` with the catalog locked, reconciles the topics, and notifies of any change.
    pub(super) fn edit<R>(&self, edit: impl FnOnce(&mut Reconciler) -> R) -> R {
        let (result, operations) = self.plan_edit(edit);
        self.run_operations(operations);
        result
    }

    /// The part of [`Self::edit`] that needs the lock. The caller must run the operations.
    fn plan_edit<R>(&self, edit: impl FnOnce(&mut Reconciler) -> R) -> (R, Vec<TopicOperation>) {
        let mut reconciler = self.reconciler.lock();
        let previous_sequence = reconciler.catalog().sequence();
        let previous_access_version = reconciler.catalog().access_version();
        let result = edit(&mut reconciler);
        if reconciler.catalog().access_version() != previous_access_version {
            self.access_changes.notify();
        }
        let operations = reconciler.plan_operations();
        if reconciler.catalog().sequence() != previous_sequence {
            self.changes.notify();
        }
        if reconciler.has_unsaved_homes() {
            self.save_request.notify_one();
        }
        (result, operations)
    }
}
