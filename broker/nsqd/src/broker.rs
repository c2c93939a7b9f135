//! Holds a broker's services, and coordinates the operations that involve several of them.

mod admin;
mod authorization;
mod enqueue;
mod pending_ack;
mod publish;
mod report;
mod shutdown;

use std::io;
use std::sync::Arc;

use nsq_catalog::CatalogUpdate;
use nsq_log::Store;
use nsq_memory::MemoryBudget;
use nsq_queue::ConsumerKind;
use tokio::sync::{mpsc, watch};

use crate::config::Options;
use crate::limits::CompressionBudget;
use crate::metrics::BrokerMetrics;
use crate::services::{
    AccessControl, CatalogService, ClientRegistry, HubAddresses, Lifecycle, LookupdSet, NodeInfo,
    NodeRole, PeerSet, SharedServices, Subscription, TopicRegistry, TopicStorage,
    run_dead_letter_loop,
};
use crate::worker::{CommitGate, WorkerContext};
pub(crate) use authorization::Client;
pub(crate) use pending_ack::PendingAck;
pub(crate) use publish::{Delay, Publish, WrittenPublish};

/// A set of topics with their catalog and links. The transports serve connections on top of it.
#[derive(Debug)]
pub struct Broker {
    shared: Arc<SharedServices>,
    node: Arc<NodeInfo>,
    leadership: Option<Leadership>,
    lifecycle: Arc<Lifecycle>,
    topics: Arc<TopicRegistry>,
    catalog: Arc<CatalogService>,
    peers: Arc<PeerSet>,
}

/// What makes a broker the leader of a shard.
#[derive(Debug)]
pub(crate) struct Leadership {
    pub shard: u32,
    pub epoch: u64,
    pub gate: Arc<dyn CommitGate>,
}

impl Broker {
    /// Opens the topics in `store`, and starts the background tasks. The stored catalog is first
    /// merged with `inherited_catalog`. It blocks on the disk.
    pub(crate) fn open(
        shared: Arc<SharedServices>,
        store: Store,
        leadership: Option<Leadership>,
        inherited_catalog: CatalogUpdate,
    ) -> anyhow::Result<Arc<Self>> {
        let node = Arc::new(shared.node.with_role(match &leadership {
            Some(leadership) => NodeRole::Hub { ordinal: leadership.shard },
            None if shared.node.is_clustered() => NodeRole::Sidecar,
            None => NodeRole::Unclustered,
        }));
        let lifecycle = Arc::<Lifecycle>::default();
        let (dead_letter_sender, dead_letter_receiver) = mpsc::unbounded_channel();
        let worker_context = WorkerContext {
            commit_gate: leadership.as_ref().map(|leadership| leadership.gate.clone()),
            flush_scheduler: Arc::default(),
            clock: *node.clock(),
            metrics: shared.metrics.clone(),
            dead_letter_sender,
        };
        let storage = TopicStorage::new(store, shared.storage.clone());
        let topics = Arc::new(TopicRegistry::new(storage, worker_context));
        let catalog = CatalogService::open(
            &shared.options,
            inherited_catalog,
            node.clone(),
            lifecycle.clone(),
            topics.clone(),
            shared.memory.clone(),
        )?;
        lifecycle.spawn(run_dead_letter_loop(catalog.clone(), dead_letter_receiver));
        let peers = Arc::new(PeerSet::new(node.clone(), catalog.clone(), topics.clone()));
        Ok(Arc::new(Self { shared, node, leadership, lifecycle, topics, catalog, peers }))
    }

    /// The shard that the broker leads, if any.
    pub(crate) fn leadership(&self) -> Option<&Leadership> {
        self.leadership.as_ref()
    }

    /// Whether a flush can complete. It is false only for a shard that lacks in-sync replicas.
    pub(crate) fn has_quorum(&self) -> bool {
        self.leadership.as_ref().is_none_or(|leadership| leadership.gate.has_quorum())
    }

    /// The addresses to dial.
    pub(crate) fn hub_addresses(&self) -> &HubAddresses {
        &self.shared.hub_addresses
    }

    /// The configuration at startup.
    pub(crate) fn options(&self) -> &Options {
        &self.shared.options
    }

    /// The memory limit of the process.
    pub(crate) fn memory(&self) -> &Arc<MemoryBudget> {
        &self.shared.memory
    }

    /// The part of the memory limit that compressed connections reserve.
    pub(crate) fn compression_budget(&self) -> &CompressionBudget {
        &self.shared.compression_budget
    }

    /// The process-wide metrics.
    pub(crate) fn metrics(&self) -> &BrokerMetrics {
        &self.shared.metrics
    }

    /// The broker's name, role and clock.
    pub(crate) fn node(&self) -> &NodeInfo {
        &self.node
    }

    /// The shutdown phase.
    pub(crate) fn lifecycle(&self) -> &Lifecycle {
        &self.lifecycle
    }

    /// The open topics.
    pub(crate) fn topics(&self) -> &TopicRegistry {
        &self.topics
    }

    /// The catalog of topics and channels.
    pub(crate) fn catalog(&self) -> &CatalogService {
        &self.catalog
    }

    /// The links to hubs.
    pub(crate) fn peers(&self) -> &Arc<PeerSet> {
        &self.peers
    }

    /// The allowlist, AUTH and TLS.
    pub(crate) fn access(&self) -> &AccessControl {
        &self.shared.access
    }

    /// The connected TCP clients.
    pub(crate) fn clients(&self) -> &ClientRegistry {
        &self.shared.clients
    }

    /// The nsqlookupd servers that the broker registers with.
    pub(crate) fn lookupds(&self) -> &LookupdSet {
        &self.shared.lookupds
    }

    /// Returns a receiver for changes to the catalog, the topics, or which channels have clients.
    pub(crate) fn watch_changes(&self) -> watch::Receiver<()> {
        self.topics.changes().subscribe()
    }

    /// Subscribes a consumer to a channel. The topic and the channel are created if necessary.
    pub(crate) fn subscribe(
        &self,
        topic: &str,
        channel: &str,
        kind: ConsumerKind,
    ) -> io::Result<Subscription> {
        let changes = self.topics.changes().clone();
        Subscription::open(topic, channel, kind, &self.catalog, self.peers.clone(), changes)
    }
}
