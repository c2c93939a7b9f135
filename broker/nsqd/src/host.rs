//! The brokers of one process, and the services that they share.
//!
//! A sidecar or a lone broker has only its local broker. A hub also has a broker for each shard that
//! it leads, and its local broker routes like a sidecar.

mod combined_stats;
mod report;
mod shards;
mod stats;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nsq_catalog::{CatalogUpdate, DesiredState};
use nsq_diagnosis::History;
use nsq_log::{Directory, Store};
use nsq_memory::MemoryBudget;
use nsq_peer::ShardDirectory;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::broker::Broker;
use crate::clock::Clock;
use crate::config::Options;
use crate::services::{NodeInfo, ReplicationPort, SharedServices, TerminationLog, UnsentMessages};
pub(crate) use combined_stats::{CombinedChannel, CombinedTopic};
pub(crate) use stats::BulkQueryGuard;

/// The broker of each shard that a hub leads.
pub(crate) type LedShards = BTreeMap<u32, Arc<Broker>>;

/// A process without its listeners. The transports serve connections on top of it.
#[derive(Debug)]
pub struct Host {
    shared: Arc<SharedServices>,
    local: Arc<Broker>,
    shards: watch::Sender<LedShards>,
    /// The newest one, for the shards that open later.
    desired_state: Mutex<Option<Arc<DesiredState>>>,
    /// Orders the application of revisions with each other.
    apply_lock: tokio::sync::Mutex<()>,
    /// The last statistics of the shards that have closed, by topic name. Only the counters are used.
    closed_topics: Mutex<BTreeMap<String, CombinedTopic>>,
    /// Lets one query of all topics run at a time, since each holds all their statistics.
    bulk_query_lock: Arc<tokio::sync::Mutex<()>>,
    /// `None` unless the process is a hub.
    replication: Option<ReplicationPort>,
    /// Recorded only outside a cluster.
    history: Mutex<History>,
    is_shutting_down: AtomicBool,
}

impl Host {
    /// Opens the local broker in `directory`, and starts the background tasks. `seed` must differ on
    /// every start, since message ids are derived from it.
    pub fn open(
        options: Options,
        directory: Directory,
        clock: Clock,
        memory: Arc<MemoryBudget>,
        seed: u64,
    ) -> anyhow::Result<Arc<Self>> {
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let node = Arc::new(NodeInfo::new(&options, hostname, clock)?);
        let store = match node.hub_ordinal() {
            Some(ordinal) => Store::open_hub(directory, ordinal)?,
            None => Store::open(directory)?,
        };
        let shared = Arc::new(SharedServices::open(options, node, memory, seed)?);
        Ok(Arc::new(Self {
            local: Broker::open(shared.clone(), store, None, CatalogUpdate::default())?,
            shards: watch::Sender::default(),
            desired_state: Mutex::default(),
            apply_lock: Default::default(),
            closed_topics: Mutex::default(),
            bulk_query_lock: Arc::default(),
            replication: shared.node.is_hub().then(ReplicationPort::default),
            history: Mutex::default(),
            is_shutting_down: AtomicBool::new(false),
            shared,
        }))
    }

    /// Returns the broker for new clients: that of a hub's own shard while it delivers
    /// here, and otherwise the local broker.
    pub fn front(&self) -> Arc<Broker> {
        (self.shared.node.hub_ordinal())
            .and_then(|ordinal| self.get_shard(ordinal))
            .filter(|broker| !broker.lifecycle().has_stopped_delivery())
            .unwrap_or_else(|| self.local.clone())
    }

    /// Applies the desired state of the cluster's Topic and Channel resources to every broker.
    pub async fn apply_desired_state(&self, desired_state: Arc<DesiredState>) {
        // A discovery of release 0.1.0 relays a revision without `default_acks`.
        let get_rank = |state: &DesiredState| (state.revision, state.default_acks.is_some());
        {
            let mut newest = self.desired_state.lock();
            let is_newer =
                newest.as_ref().is_none_or(|newest| get_rank(newest) < get_rank(&desired_state));
            *newest = is_newer.then_some(desired_state).or(newest.take());
        }
        let _apply_guard = self.apply_lock.lock().await;
        let newest = self.find_desired_state().expect("a desired state was stored");
        for broker in self.list_brokers() {
            broker.catalog().apply_desired_state(&newest).await;
        }
    }

    /// Returns the newest desired state that this process has received.
    pub(crate) fn find_desired_state(&self) -> Option<Arc<DesiredState>> {
        self.desired_state.lock().clone()
    }

    /// Bounds a hub's disk limit by the capacity of its volume in `directory`.
    pub(crate) fn apply_volume_size(&self, directory: &ShardDirectory) {
        let location = self.shared.node.hub_ordinal().and_then(|hub| directory.hubs.get(&hub));
        if let Some(volume_bytes) = location.and_then(|location| location.volume_bytes) {
            self.shared.storage.disk_quota().set_volume_bytes(volume_bytes);
        }
    }

    /// Makes the readiness probe fail and lookups omit the process, while its brokers go on.
    pub fn begin_shutdown(&self) {
        self.is_shutting_down.store(true, Ordering::Relaxed);
        self.local.topics().changes().notify();
    }

    /// Shuts the local broker down. A hub must have drained or closed its shards before.
    pub async fn shut_down(&self) -> Result<(), UnsentMessages> {
        self.begin_shutdown();
        self.local.shut_down().await?;
        if self.shared.node.is_hub() {
            TerminationLog::open(&self.shared.options.cluster.termination_log)
                .record_unreplicated_count(self.local.topics().count_unfinished());
        }
        Ok(())
    }

    /// Whether the process is shutting down, or is a hub that a scale-down is removing.
    pub(crate) fn is_draining(&self) -> bool {
        self.is_shutting_down.load(Ordering::Relaxed)
            || self.local.catalog().read(|catalog| self.shared.node.is_decommissioning(catalog))
    }

    /// The services that the brokers share.
    pub(crate) fn shared(&self) -> &SharedServices {
        &self.shared
    }

    /// The broker that exists for the life of the process.
    pub(crate) fn local(&self) -> &Arc<Broker> {
        &self.local
    }

    /// The channels to a hub's replication driver.
    pub(crate) fn replication(&self) -> Option<&ReplicationPort> {
        self.replication.as_ref()
    }

    /// Returns the local broker, and then those of the shards.
    pub(crate) fn list_brokers(&self) -> Vec<Arc<Broker>> {
        [&self.local].into_iter().chain(self.shards.borrow().values()).cloned().collect()
    }

    /// Returns a receiver for the changes of any broker, and for shards that open or close.
    pub(crate) fn watch_changes(&self) -> watch::Receiver<()> {
        self.local.watch_changes()
    }
}
