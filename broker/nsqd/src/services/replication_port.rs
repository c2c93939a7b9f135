//! The channels between a hub's transports and its replication driver.

use std::collections::BTreeSet;
use std::fmt::{self, Debug};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nsq_link::Link;
use nsq_peer::{FromBroker, ReplicaStatus, ShardDirectory, ShardRecord};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use crate::listener::Stream;

/// Proposals are repeated, so those for a discovery link that has stalled can be dropped.
const MAX_QUEUED_PROPOSALS: usize = 256;

/// An input of the replication driver.
pub enum ReplicationEvent {
    /// From one of the discovery pods, so it may be older than the previous one.
    Directory(Arc<ShardDirectory>),
    /// See [`nsq_peer::ToBroker::ForcePromotion`].
    ForcePromotion { shard: u32, version: u64 },
    /// A link that the driver of the hub with the ordinal `hub` has opened.
    Link { hub: u32, link: Box<Link<Stream>> },
}

/// The inputs and outputs of the replication driver.
pub struct ReplicationPort {
    event_sender: mpsc::UnboundedSender<ReplicationEvent>,
    event_receiver: tokio::sync::Mutex<mpsc::UnboundedReceiver<ReplicationEvent>>,
    /// One for each link from discovery.
    proposal_senders: Mutex<Vec<mpsc::Sender<FromBroker>>>,
    /// `None` until the driver has loaded the stored replicas.
    statuses: watch::Sender<Option<Vec<ReplicaStatus>>>,
    /// `None` until discovery has sent the records. A restarted leader opens its shard before that.
    started_shards: watch::Sender<Option<BTreeSet<u32>>>,
    is_ready: AtomicBool,
}

impl Default for ReplicationPort {
    fn default() -> Self {
        let (event_sender, event_receiver) = mpsc::unbounded_channel();
        Self {
            event_sender,
            event_receiver: event_receiver.into(),
            proposal_senders: Mutex::default(),
            statuses: watch::Sender::default(),
            started_shards: watch::Sender::default(),
            is_ready: AtomicBool::new(false),
        }
    }
}

impl Debug for ReplicationPort {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("ReplicationPort").finish_non_exhaustive()
    }
}

impl ReplicationPort {
    /// Waits for the driver's next input. It is cancel safe.
    pub async fn receive_event(&self) -> ReplicationEvent {
        self.event_receiver.lock().await.recv().await.expect("the port owns the sender")
    }

    /// Sends a proposal on every link from discovery, since a failover cannot wait to learn which
    /// discovery pod has died with the leader. It may be lost.
    pub fn propose(&self, shard: u32, record: ShardRecord) {
        let mut senders = self.proposal_senders.lock();
        senders.retain(|sender| !sender.is_closed());
        for sender in senders.iter() {
            _ = sender.try_send(FromBroker::ProposeRecord { shard, record: record.clone() });
        }
    }

    /// Publishes the state of every replica. The hub sends no report before the first call.
    pub fn set_statuses(&self, statuses: Vec<ReplicaStatus>) {
        let statuses = Some(statuses);
        self.statuses.send_if_modified(|current| {
            let is_changed = *current != statuses;
            *current = statuses;
            is_changed
        });
    }

    /// Lets the hub's readiness probe succeed from now on.
    pub fn set_ready(&self) {
        self.is_ready.store(true, Ordering::Relaxed);
    }

    /// Whether [`Self::set_ready`] has been called.
    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    /// Returns a receiver of the last [`Self::set_statuses`].
    pub fn watch_statuses(&self) -> watch::Receiver<Option<Vec<ReplicaStatus>>> {
        self.statuses.subscribe()
    }

    /// Records the `shards` that have had a leader and are not retired.
    pub fn set_started_shards(&self, shards: BTreeSet<u32>) {
        self.started_shards.send_replace(Some(shards));
    }

    /// Returns a receiver of the last argument of [`Self::set_started_shards`].
    pub fn watch_started_shards(&self) -> watch::Receiver<Option<BTreeSet<u32>>> {
        self.started_shards.subscribe()
    }

    /// Queues `event` for the driver.
    pub fn send_event(&self, event: ReplicationEvent) {
        if let ReplicationEvent::Directory(directory) = &event
            && let Some(records) = &directory.records
        {
            let started = records.iter().filter(|(_, record)| !record.is_retired());
            self.set_started_shards(started.map(|(shard, _)| *shard).collect());
        }
        // It cannot fail, since `self` holds the receiver.
        _ = self.event_sender.send(event);
    }

    /// Adds a link from discovery, which receives proposals until the receiver is dropped.
    pub fn subscribe_to_proposals(&self) -> mpsc::Receiver<FromBroker> {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_PROPOSALS);
        let mut senders = self.proposal_senders.lock();
        senders.retain(|sender| !sender.is_closed());
        senders.push(sender);
        receiver
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proposals_go_to_every_open_link() {
        let port = ReplicationPort::default();
        let [first, closed, last] = [(); 3].map(|()| port.subscribe_to_proposals());
        drop(closed);
        let record =
            ShardRecord { version: 1, epoch: 1, leader: 0, in_sync: [].into(), min_in_sync: 1 };
        (0..4).for_each(|_| port.propose(0, record.clone()));
        assert_eq!([first.len(), last.len()], [4, 4]);
    }
}
