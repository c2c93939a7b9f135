use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use nsq_link::IDLE_TIMEOUT;
use nsq_peer::{LeaderRequest, ReplicaStatus, RequestKind, ShardDirectory};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::ReplicationLink;
use super::replica_task::{Event, Inputs, TaskStatus};
use super::startup::{read_initial_status, run_replica};
use crate::Hub;

/// A leader has one request outstanding on each link, so only a stalled replica reaches this.
const EVENT_QUEUE_LEN: usize = 16;

/// The tasks of a hub's replicas, by shard. A task starts when its shard is first mentioned.
pub struct ReplicaSet {
    hub: Arc<Hub>,
    tasks: Mutex<BTreeMap<u32, TaskHandle>>,
    directory: watch::Sender<Option<Arc<ShardDirectory>>>,
    is_shutting_down: watch::Sender<bool>,
}

struct TaskHandle {
    events: mpsc::Sender<Event>,
    status: watch::Receiver<TaskStatus>,
    _task: AbortOnDropHandle<()>,
}

impl ReplicaSet {
    /// Starts the replicas that are on the hub's volume, and that of its own shard.
    pub fn new(hub: Arc<Hub>) -> Self {
        let stored_shards = hub.store().list_shards().unwrap_or_else(|error| {
            tracing::error!(%error, "cannot list the stored shards; waiting for discovery");
            Vec::new()
        });
        let (directory, is_shutting_down) = Default::default();
        let set = Self { hub, tasks: Mutex::default(), directory, is_shutting_down };
        for shard in stored_shards.into_iter().chain([set.hub.ordinal()]) {
            set.get_or_start(shard);
        }
        set
    }

    /// Passes `directory` to every replica, and starts those that it places on this hub.
    pub fn apply_directory(&self, directory: Arc<ShardDirectory>) {
        let (placement, ordinal) = (directory.placement, self.hub.ordinal());
        let recorded_shards = directory.records.iter().flatten();
        let live_shards = recorded_shards.filter(|(_, record)| !record.is_retired());
        for shard in (0..placement.hub_count).chain(live_shards.map(|(shard, _)| *shard)) {
            if placement.iter_replica_hubs(shard).any(|hub| hub == ordinal) {
                self.get_or_start(shard);
            }
        }
        self.directory.send_replace(Some(directory));
    }

    /// See [`nsq_peer::ToBroker::ForcePromotion`]. Its sender reports a failure after a timeout.
    pub fn force_promotion(&self, shard: u32, version: u64) {
        _ = self.get_or_start(shard).try_send(Event::ForcePromotion { version });
    }

    /// Passes the requests on a link from a leader to their replica, until the link fails or becomes
    /// a stream.
    pub async fn serve_leader(&self, mut link: Box<ReplicationLink>) -> io::Result<()> {
        let create_error = || io::Error::other("the replica cannot respond");
        loop {
            let request: LeaderRequest = timeout(IDLE_TIMEOUT, link.receive()).await??;
            let events = self.get_or_start(request.shard);
            if request.kind == RequestKind::Stream {
                return events.try_send(Event::Stream(request, link)).map_err(|_| create_error());
            }
            let (sender, response) = oneshot::channel();
            events.try_send(Event::Request(request, sender)).map_err(|_| create_error())?;
            link.send(&response.await.map_err(|_| create_error())?).await?;
        }
    }

    /// Describes the replicas.
    pub fn collect_statuses(&self) -> Vec<ReplicaStatus> {
        let tasks = self.tasks.lock();
        tasks.values().filter_map(|task| task.status.borrow().replica.clone()).collect()
    }

    /// Whether every replica is in sync, or waiting would not help it to be.
    pub fn are_settled(&self) -> bool {
        self.tasks.lock().values().all(|task| task.status.borrow().is_settled)
    }

    /// Hands over the shards that this hub leads, and leaves the in-sync sets of the others.
    pub async fn shut_down(&self) {
        self.is_shutting_down.send_replace(true);
        let senders: Vec<_> = self.tasks.lock().values().map(|task| task.events.clone()).collect();
        for sender in senders {
            sender.closed().await;
        }
    }

    fn get_or_start(&self, shard: u32) -> mpsc::Sender<Event> {
        let mut tasks = self.tasks.lock();
        let handle = tasks.entry(shard).or_insert_with(|| {
            let (events, receiver) = mpsc::channel(EVENT_QUEUE_LEN);
            let (sender, status) = watch::channel(read_initial_status(&self.hub, shard));
            let inputs = Inputs {
                events: receiver,
                directory: self.directory.subscribe(),
                is_shutting_down: self.is_shutting_down.subscribe(),
            };
            let task = tokio::spawn(run_replica(self.hub.clone(), shard, inputs, sender));
            TaskHandle { events, status, _task: AbortOnDropHandle::new(task) }
        });
        handle.events.clone()
    }
}
