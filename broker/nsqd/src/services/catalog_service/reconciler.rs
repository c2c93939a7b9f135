//! Decides how the topics must change to match the catalog. It runs under the catalog's lock, so it
//! leaves every file operation to [`super::topic_operations`].

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use nsq_catalog::{Catalog, CatalogKey, CatalogUpdate};
use nsq_queue::{DesiredTopic, HandoffTarget, Topic};
use nsq_settings::Acks;

use super::catalog_file::CatalogFile;
use super::report_index::ReportIndex;
use super::topic_operations::TopicOperation;
use super::topic_planner::TopicPlanner;
use super::unsaved_homes::UnsavedHomes;
use crate::services::routing::RoutingContext;
use crate::services::{FallbackHubs, NodeInfo, TopicRegistry};
use crate::worker::LeadershipLost;

/// The state under the catalog's lock.
#[derive(Debug)]
pub struct Reconciler {
    catalog: Catalog,
    file: Arc<CatalogFile>,
    planner: TopicPlanner,
    /// The routing inputs at the last reconciliation.
    routing_context: RoutingContext,
    /// The topics to reconcile next, besides those whose entries have changed.
    pending_topics: BTreeSet<String>,
    unsaved_homes: UnsavedHomes,
    /// The catalog's revision when it last had no unsaved home.
    applied_revision: u64,
    report_index: ReportIndex,
    is_closed: bool,
    node: Arc<NodeInfo>,
    topics: Arc<TopicRegistry>,
}

impl Reconciler {
    /// Creates the state of a `catalog` that was read from `file` at `stored_revision`, and may have
    /// changed since.
    pub(super) fn new(
        catalog: Catalog,
        stored_revision: u64,
        file: Arc<CatalogFile>,
        planner: TopicPlanner,
        node: Arc<NodeInfo>,
        topics: Arc<TopicRegistry>,
    ) -> Self {
        let mut reconciler = Self {
            routing_context: planner.compute_routing_context(&catalog),
            catalog,
            file,
            planner,
            pending_topics: BTreeSet::new(),
            unsaved_homes: UnsavedHomes::default(),
            applied_revision: stored_revision,
            report_index: ReportIndex::default(),
            is_closed: false,
            node,
            topics,
        };
        reconciler.record_home_changes();
        reconciler
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn catalog_mut(&mut self) -> &mut Catalog {
        &mut self.catalog
    }

    pub(super) fn report_index(&self) -> &ReportIndex {
        &self.report_index
    }

    pub(super) fn applied_revision(&self) -> u64 {
        self.applied_revision
    }

    pub(super) fn has_unsaved_homes(&self) -> bool {
        !self.unsaved_homes.is_empty()
    }

    /// Merges an update from a hub that this broker has connected to.
    pub fn merge_from_hub(&mut self, update: CatalogUpdate) {
        self.catalog.merge(update);
        self.planner.record_hub_catalog();
    }

    pub(super) fn set_fallback_hubs(&mut self, hubs: Option<FallbackHubs>) {
        self.planner.set_fallback_hubs(hubs);
    }

    /// Replaces the handoff targets of all topics with `target`, or restores them.
    pub fn set_target_override(&mut self, target: Option<HandoffTarget>) {
        self.planner.set_target_override(target);
    }

    /// Sets the default level that `--manifests` declares, for all topics.
    pub(super) fn set_manifest_default_acks(&mut self, acks: Option<Acks>) {
        self.planner.set_manifest_default_acks(acks);
        self.mark_open_topics_pending();
    }

    /// Closes the topics and the catalog's file.
    pub(super) fn close(&mut self) {
        (self.is_closed, self.unsaved_homes) = (true, UnsavedHomes::default());
        self.file.close();
        self.topics.close_all();
    }

    /// Fails after [`Self::close`].
    pub(super) fn check_open(&self) -> io::Result<()> {
        (!self.is_closed).ok_or_else(|| io::Error::other(LeadershipLost))
    }

    /// Makes the next edit reconcile the topic `name`.
    pub(super) fn mark_pending(&mut self, name: &str) {
        self.pending_topics.insert(name.to_owned());
    }

    /// Whether an operation on the topic `name` has failed, and awaits a retry.
    pub(super) fn is_pending(&self, name: &str) -> bool {
        self.pending_topics.contains(name)
    }

    /// Adds the opened `topic` to the registry, and what it has stored to the catalog.
    pub(super) fn insert_topic(&mut self, name: &str, topic: Topic) -> io::Result<()> {
        self.check_open()?;
        // A topic stores its channels on creation, and the catalog may not have been saved since.
        let stats = topic.collect_stats();
        if stats.creation_time > 0 {
            self.catalog.restore_entry(&CatalogKey::for_topic(name), stats.creation_time);
        }
        for channel in &stats.channels {
            let key = CatalogKey::for_channel(name, &channel.name);
            self.catalog.restore_entry(&key, channel.creation_time);
        }
        self.release_saved_homes();
        let desired = self.plan_topic(name);
        self.topics.insert(name, topic, desired);
        self.mark_pending(name);
        Ok(())
    }

    /// Gives each open topic that may differ from the catalog its desired state. Returns the file
    /// operations that complete the change.
    pub(super) fn plan_operations(&mut self) -> Vec<TopicOperation> {
        if self.is_closed {
            return Vec::new();
        }
        self.catalog.update_charges();
        self.record_home_changes();
        self.release_saved_homes();
        if self.unsaved_homes.is_empty() {
            self.applied_revision = self.catalog.revision();
        }
        let context = self.planner.compute_routing_context(&self.catalog);
        let has_context_changed = std::mem::replace(&mut self.routing_context, context) != context;
        if self.catalog.take_shared_settings_changed() || has_context_changed {
            self.mark_open_topics_pending();
        }
        let mut names = self.catalog.take_changed_topics();
        names.append(&mut self.pending_topics);
        if !names.is_empty() {
            self.topics.changes().notify();
        }
        names.into_iter().filter_map(|name| self.plan_operation(name)).collect()
    }

    fn plan_operation(&mut self, name: String) -> Option<TopicOperation> {
        if self.node.ordinal().is_some() {
            self.report_index.update_topic(&self.catalog, &name);
        }
        match (self.topics.get(&name), self.catalog.has_topic(&name)) {
            (Some(topic), true) => {
                topic.set_desired(self.plan_topic(&name));
                Some(TopicOperation::Reconcile(topic))
            }
            (Some(_), false) => {
                // Under the catalog's lock, so that no later creation gets the old messages.
                self.topics.begin_deletion(&name);
                Some(TopicOperation::Delete(name))
            }
            (None, _) if self.topics.is_deletion_pending(&name) => {
                Some(TopicOperation::Delete(name))
            }
            // The brokers of a cluster open only the topics that they use.
            (None, true) => (!self.node.is_clustered()).then_some(TopicOperation::Open(name)),
            (None, false) => {
                self.topics.get_open_error(&name).map(|_| TopicOperation::Delete(name))
            }
        }
    }

    fn plan_topic(&mut self, name: &str) -> DesiredTopic {
        self.planner.plan_topic(&self.catalog, name, self.unsaved_homes.find_saved_home(name))
    }

    fn mark_open_topics_pending(&mut self) {
        self.pending_topics.extend(self.topics.list().iter().map(|topic| topic.name().to_owned()));
    }

    fn record_home_changes(&mut self) {
        match self.node.ordinal() {
            Some(_) => self.unsaved_homes.record_changes(&mut self.catalog),
            None => _ = self.catalog.take_previous_homes(),
        }
    }

    fn release_saved_homes(&mut self) {
        self.pending_topics.extend(self.unsaved_homes.extract_saved(&self.file));
    }
}
