//! A discovery pod that uses the real control link, and the Kubernetes API behind it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use nsq_catalog::DesiredState;
use nsq_link::{IDLE_TIMEOUT, Link};
use nsq_peer::{
    FromBroker, HubLocation, Placement, ReplicaId, ShardDirectory, ShardRecord, ShardRecords,
    ToBroker, apply_proposal,
};
use nsq_protocol::LINK_PORT;
use serde_json::{from_value, json};
use tokio::time::{sleep, timeout};

use crate::node::Node;
use crate::process::get_elapsed_time;
use crate::shared_state::{CHANNELS, Config, ORDERED_TOPIC, SharedState};

/// No scenario has more hubs.
pub const MAX_HUB_COUNT: u32 = 4;
/// The scrubbers have repaired all corruption this long after the last restart of a hub.
const REPAIR_DURATION: Duration = Duration::from_secs(70);
const REDIAL_DELAY: Duration = Duration::from_millis(200);

/// What Kubernetes stores.
pub struct ApiState {
    pub desired_state: DesiredState,
    pub records: ShardRecords,
    /// The hubs' pods, by ordinal.
    pub hubs: BTreeMap<u32, HubLocation>,
}

impl ApiState {
    /// Declares the topics of `config`.
    pub fn new(config: &Config) -> Self {
        let declare_topic = |name: &&str| {
            let topic = match *name {
                ORDERED_TOPIC => json!({
                    "settings": {
                        "acks": config.acks,
                        "deduplicate": { "key": "/once", "window": "1h" },
                        "retention": { "maxAge": "1h" },
                    },
                    "channels": { CHANNELS[0]: { "ordering": { "key": "/key" } }, CHANNELS[1]: {} },
                    "home": { "hub": 0 },
                }),
                _ => json!({
                    "settings": { "acks": config.acks },
                    "channels": { CHANNELS[0]: {}, CHANNELS[1]: {} },
                }),
            };
            (name.to_string(), from_value(topic).unwrap())
        };
        let desired_state = DesiredState {
            revision: 1,
            hubs: config.hub_count,
            replication_factor: config.hub_count.min(3),
            default_acks: Some(config.acks),
            topics: config.topics.iter().map(declare_topic).collect(),
            ..Default::default()
        };
        Self { desired_state, records: ShardRecords::new(), hubs: BTreeMap::new() }
    }

    /// Where the replicas should be.
    pub fn get_placement(&self) -> Placement {
        Placement::from(&self.desired_state)
    }

    fn build_frames(&self) -> [ToBroker; 3] {
        let (records, hubs) = (Some(self.records.clone()), self.hubs.clone());
        [
            ToBroker::SetDesiredState(Arc::new(self.desired_state.clone())),
            ToBroker::HubAddresses(hubs.keys().copied().map(Node::get_hub_address).collect()),
            ToBroker::Shards(Arc::new(ShardDirectory {
                placement: self.get_placement(),
                records,
                hubs,
            })),
        ]
    }
}

/// What goes wrong with a compare-and-swap.
#[derive(Clone, Debug, Default)]
pub struct ArbiterFaults {
    /// The probability that a proposal is dropped. It is 1 while the API is down.
    pub proposal_loss_rate: f32,
    /// The probability that the link closes in place of sending a new directory.
    pub reply_loss_rate: f32,
    /// The longest delay of a proposal, and of a directory.
    pub max_delay: Duration,
    /// The replicas that are wiped or corrupt. A proposal of an in-sync set with no other member is
    /// dropped, since no guarantee covers the loss of every in-sync replica.
    pub faulty_replicas: BTreeSet<ReplicaId>,
    /// From this time on, the faulty replicas must have been repaired, and count as intact.
    pub repair_deadline: Option<Duration>,
}

impl ArbiterFaults {
    /// Ends the losses and delays.
    pub fn clear_transient(&mut self) {
        *self = Self {
            faulty_replicas: std::mem::take(&mut self.faulty_replicas),
            repair_deadline: Some(get_elapsed_time() + REPAIR_DURATION),
            ..Self::default()
        };
    }
}

/// Maintains a link from `node` to the hub `ordinal` while that has a pod.
pub async fn run_link_loop(shared: Arc<SharedState>, node: Node, ordinal: u32, mut rng: Rng) {
    loop {
        _ = shared.api.subscribe().wait_for(|api| api.hubs.contains_key(&ordinal)).await;
        let Err(_) = serve_link(&shared, node, ordinal, &mut rng).await;
        sleep(REDIAL_DELAY).await;
    }
}

async fn serve_link(
    shared: &Arc<SharedState>,
    node: Node,
    ordinal: u32,
    rng: &mut Rng,
) -> io::Result<!> {
    let socket = shared.network.connect(node, Node::Hub(ordinal), LINK_PORT);
    let mut link = timeout(IDLE_TIMEOUT, Link::handshake(socket, &node.to_string())).await??;
    let (mut api, mut sent_revision) = (shared.api.subscribe(), None);
    api.mark_changed();
    loop {
        tokio::select! {
            biased;
            _ = api.changed() => {
                let (frames, revision) = {
                    let api = api.borrow_and_update();
                    (api.build_frames(), api.desired_state.revision)
                };
                let faults = shared.arbiter_faults.lock().clone();
                if rng.f32() < faults.reply_loss_rate {
                    return Err(io::ErrorKind::ConnectionReset.into());
                }
                sleep(faults.max_delay.mul_f32(rng.f32().powi(3))).await;
                let has_desired_state = sent_revision.replace(revision) == Some(revision);
                for frame in &frames[usize::from(has_desired_state)..] {
                    link.send(frame).await?;
                }
            }
            frame = timeout(IDLE_TIMEOUT, link.receive()) => {
                if let FromBroker::ProposeRecord { shard, record } = frame?? {
                    tokio::spawn(handle_proposal(shared.clone(), shard, record, rng.fork()));
                }
            }
        }
    }
}

async fn handle_proposal(shared: Arc<SharedState>, shard: u32, record: ShardRecord, mut rng: Rng) {
    let max_delay = shared.arbiter_faults.lock().max_delay;
    sleep(max_delay.mul_f32(rng.f32())).await;
    let faults = shared.arbiter_faults.lock();
    let has_intact_replica = record.in_sync.values().any(|id| !faults.faulty_replicas.contains(id))
        || faults.repair_deadline.is_some_and(|deadline| deadline <= get_elapsed_time());
    if rng.f32() >= faults.proposal_loss_rate && (has_intact_replica || record.is_retired()) {
        shared.api.send_modify(|api| {
            if apply_proposal(&mut api.records, shard, &record).is_ok() {
                let in_sync = Vec::from_iter(record.in_sync.keys());
                let ShardRecord { version, epoch, leader, min_in_sync, .. } = record;
                tracing::info!(
                    shard,
                    version,
                    epoch,
                    leader,
                    ?in_sync,
                    min_in_sync,
                    "stored a record"
                );
                shared.delivery_monitor.lock().record_leader(shard, leader, epoch);
            }
        });
    }
}
