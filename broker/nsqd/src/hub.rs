//! The operations of a hub that its replication driver uses.

#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use nsq_catalog::Catalog;
use nsq_link::Link;
use nsq_log::{Directory, Quota, Store};
use nsq_memory::MemoryBudget;

use crate::broker::{Broker, Leadership};
use crate::clock::Clock;
use crate::config::Options;
use crate::host::Host;
use crate::listener::Stream;
use crate::peer::{self, Connector};
use crate::services::ReplicationPort;
use crate::worker::CommitGate;

/// A [`Host`] with `--role=hub`. The operations on one shard must not run concurrently.
pub struct Hub {
    ordinal: u32,
    host: Arc<Host>,
    connector: Arc<dyn Connector>,
}

impl Hub {
    /// The longest that [`Self::drain_shard`] waits for FINs, if `--drain-timeout` is not shorter.
    pub const MAX_FIN_TIMEOUT: Duration = Broker::MAX_QUIESCE_TIMEOUT;

    /// Returns `None` unless `host` is a hub. Its links to other hubs are opened by `connector`.
    pub fn new(host: Arc<Host>, connector: Arc<dyn Connector>) -> Option<Arc<Self>> {
        Some(Arc::new(Self { ordinal: host.shared().node.hub_ordinal()?, host, connector }))
    }

    /// The process.
    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    /// The hub's index in the StatefulSet, and the number of its own shard.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// The configuration at startup.
    pub fn options(&self) -> &Options {
        &self.host.shared().options
    }

    /// The clock of all brokers.
    pub fn clock(&self) -> &Clock {
        self.host.shared().node.clock()
    }

    /// The memory limit of the process.
    pub fn memory(&self) -> &Arc<MemoryBudget> {
        &self.host.shared().memory
    }

    /// The quota of the volume, which all brokers and replicas share.
    pub fn disk_quota(&self) -> &Arc<Quota> {
        self.host.shared().storage.disk_quota()
    }

    /// The volume.
    pub fn store(&self) -> &Store {
        self.host.local().topics().storage().store()
    }

    /// See [`Host::front`].
    pub fn front(&self) -> Arc<Broker> {
        self.host.front()
    }

    /// The channels to the transports.
    pub fn replication(&self) -> &ReplicationPort {
        self.host.replication().expect("a hub has a replication port")
    }

    /// Opens a link to the replication driver of the hub `ordinal`. The error has the kind
    /// `Unsupported` if that hub's release has none.
    pub async fn connect(&self, ordinal: u32) -> io::Result<Link<Stream>> {
        peer::connect_to_driver(self.host.local(), &*self.connector, ordinal).await
    }

    /// Opens the broker of `shard` in `directory`, starts its links, and announces it. Clients prefer
    /// the leader with the highest `epoch`. If it is cancelled, the topics may be written for some
    /// time, and are then closed.
    pub async fn open_shard(
        &self,
        shard: u32,
        epoch: u64,
        directory: Directory,
        gate: Arc<dyn CommitGate>,
    ) -> anyhow::Result<()> {
        let broker = self.host.open_shard(Leadership { shard, epoch, gate }, directory).await?;
        let links =
            peer::run_broker_links(self.host.clone(), broker.clone(), self.connector.clone());
        broker.lifecycle().spawn(links);
        Ok(())
    }

    /// Stops the deliveries of `shard`, and waits up to [`Self::MAX_FIN_TIMEOUT`] for FINs. Then it
    /// rejects writes, commits a checkpoint, sends the last acknowledgements, and closes the shard. The
    /// commit has no timeout. If it is cancelled, the shard must be drained again or closed.
    pub async fn drain_shard(&self, shard: u32) {
        if let Some(broker) = self.host.get_shard(shard) {
            // Only a sidecar has unsent messages.
            _ = broker.shut_down().await;
            self.close_shard(shard);
        }
    }

    /// Closes the topics, links and client connections of `shard` without writing, if it is open.
    /// Call it before the shard's directory or gate fails, which clients would see as a rejection.
    pub fn close_shard(&self, shard: u32) {
        self.host.close_shard(shard);
    }

    /// Whether a scale-down has left `shard` with no message, and as no topic's home.
    pub fn is_shard_drained(&self, shard: u32) -> bool {
        let has_home = |catalog: &Catalog| {
            (catalog.iter_existing_keys().filter_map(|key| catalog.get(key)?.home()))
                .any(|home| home.hub == shard || home.moving_from == Some(shard))
        };
        self.host.get_shard(shard).is_some_and(|broker| {
            broker.catalog().is_decommissioning()
                && !broker.catalog().read(has_home)
                && broker.catalog().applied_revision() == broker.catalog().read(Catalog::revision)
                && broker.topics().count_unfinished() == 0
        })
    }
}
