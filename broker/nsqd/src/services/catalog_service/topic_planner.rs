use std::collections::BTreeMap;
use std::sync::Arc;

use nsq_catalog::{Catalog, CatalogEntry, CatalogKey, Home};
use nsq_queue::{DesiredChannel, DesiredTopic, HandoffTarget, Nanos};
use nsq_settings::{Acks, TopicSettings};

use super::disk_quotas::DiskQuotas;
use crate::clock::to_nanos;
use crate::config::Options;
use crate::services::routing::{RoutingContext, compute_routing};
use crate::services::{FallbackHubs, Lifecycle, NodeInfo, NodeRole};

/// Computes the desired state of a topic from the catalog and from the broker's own state.
#[derive(Debug)]
pub(super) struct TopicPlanner {
    node: Arc<NodeInfo>,
    lifecycle: Arc<Lifecycle>,
    /// From `--acks`, by topic name. They apply until the catalog has a desired state.
    initial_acks: BTreeMap<String, Acks>,
    /// From `--default-acks`. It applies unless the catalog has the cluster's default.
    default_acks: Acks,
    /// From `--manifests`. The catalog's copy is not used, because it outlives the manifest.
    manifest_default_acks: Option<Acks>,
    handoff_age: Nanos,
    /// Whether a hub has sent its catalog to this process.
    has_hub_catalog: bool,
    fallback_hubs: Option<FallbackHubs>,
    target_override: Option<HandoffTarget>,
    disk_quotas: DiskQuotas,
}

impl TopicPlanner {
    pub fn new(options: &Options, node: Arc<NodeInfo>, lifecycle: Arc<Lifecycle>) -> Self {
        Self {
            node,
            lifecycle,
            initial_acks: options.cluster.acks.iter().cloned().collect(),
            default_acks: options.default_acks,
            manifest_default_acks: None,
            // 10% early, so that the handoff has completed by `--handoff-after`.
            handoff_age: to_nanos(options.cluster.handoff_after) / 10 * 9,
            has_hub_catalog: false,
            fallback_hubs: None,
            target_override: None,
            disk_quotas: DiskQuotas::default(),
        }
    }

    /// Records that a hub has sent its catalog, after which a sidecar fans out locally.
    pub fn record_hub_catalog(&mut self) {
        self.has_hub_catalog = true;
    }

    pub fn set_manifest_default_acks(&mut self, acks: Option<Acks>) {
        self.manifest_default_acks = acks;
    }

    pub fn set_fallback_hubs(&mut self, hubs: Option<FallbackHubs>) {
        self.fallback_hubs = hubs;
    }

    pub fn set_target_override(&mut self, target: Option<HandoffTarget>) {
        self.target_override = target;
    }

    /// Returns the routing inputs that all topics share. If they change, all must be reconciled.
    pub fn compute_routing_context(&self, catalog: &Catalog) -> RoutingContext {
        RoutingContext {
            role: self.node.role(),
            is_awaiting_catalog: match self.node.role() {
                NodeRole::Unclustered => false,
                // A Channel is Ready only once every hub has it, so a hub's stored catalog is
                // sufficient. Readiness does not wait for a sidecar that is down.
                NodeRole::Hub { .. } => !catalog.has_desired_state(),
                NodeRole::Sidecar => !self.has_hub_catalog,
            },
            is_decommissioning: self.node.is_decommissioning(catalog),
            has_stopped_delivery: self.lifecycle.has_stopped_delivery(),
            is_shutting_down: self.lifecycle.is_shutting_down(),
            fallback_hubs: self.fallback_hubs,
            target_override: self.target_override,
            handoff_age: self.handoff_age,
        }
    }

    /// Returns the settings, channels and routing that the topic `name` should have. It has a
    /// `saved_home` while the home in `catalog` is not durable.
    pub fn plan_topic(
        &mut self,
        catalog: &Catalog,
        name: &str,
        saved_home: Option<Option<Home>>,
    ) -> DesiredTopic {
        let entry = catalog.get(&CatalogKey::for_topic(name)).cloned().unwrap_or_default();
        let declared = entry.topic_settings().cloned().unwrap_or_default();
        let acks = self.resolve_acks(catalog, name, declared.acks);
        let settings = TopicSettings { acks: Some(acks), ..declared };
        let mut context = self.compute_routing_context(catalog);
        // New messages are queued until a first home applies.
        context.is_awaiting_catalog |= saved_home.is_some();
        let home = saved_home.unwrap_or(entry.home());
        // Only hubs retain messages, and only they serve other pods a restricted topic.
        let requires_hub = settings.retention.is_some() || catalog.is_restricted(name);
        let channels = catalog.iter_channels(name).map(|(name, entry)| plan_channel(name, entry));
        DesiredTopic {
            creation_time: entry.creation_time(),
            is_paused: entry.is_paused(),
            empty_cutoff_time: entry.cutoff_time(),
            channels: channels.collect(),
            routing: compute_routing(&context, home, requires_hub, acks),
            // A sidecar's disk is its own pod's.
            namespace_quota: match self.node.is_in_client_pod() {
                true => None,
                false => self.disk_quotas.find(catalog, name),
            },
            settings,
        }
    }

    /// Returns the level that a publish to the topic `name` waits for on this broker.
    fn resolve_acks(&self, catalog: &Catalog, name: &str, declared: Option<Acks>) -> Acks {
        if nsq_protocol::name::is_ephemeral(name) {
            return Acks::Local;
        }
        let initial = self.initial_acks.get(name).filter(|_| !catalog.has_desired_state());
        let acks = declared.or(initial.copied());
        if self.node.role() == NodeRole::Unclustered {
            acks.or(self.manifest_default_acks).unwrap_or(self.default_acks).min(Acks::Fsync)
        } else {
            acks.or(catalog.default_acks()).unwrap_or(self.default_acks)
        }
    }
}

fn plan_channel(name: &str, entry: &CatalogEntry) -> DesiredChannel {
    DesiredChannel {
        name: name.to_owned(),
        creation_time: entry.creation_time(),
        empty_cutoff_time: entry.cutoff_time(),
        last_rewind: entry.last_rewind(),
        is_paused: entry.is_paused(),
        is_orphaned: entry.is_orphaned(),
        settings: entry.channel_settings().cloned().unwrap_or_default(),
    }
}
