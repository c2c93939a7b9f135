//! The state of replication that hubs and discovery exchange, in JSON.

use std::collections::BTreeMap;

use nsq_catalog::DesiredState;
use serde::{Deserialize, Serialize};

use crate::Nanos;

/// The random identity of one copy of a shard. A hub whose volume is empty, restored or unreliable
/// has a new one, so it cannot be mistaken for the copy that was in sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct ReplicaId(pub u64);

/// The leader and the in-sync set of a shard. It changes only by compare-and-swap on `version`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ShardRecord {
    /// Starts at 1, and increases by 1 with each change.
    pub version: u64,
    /// Starts at 1, and increases by 1 with each promotion.
    pub epoch: u64,
    /// The ordinal of the hub that leads the shard.
    pub leader: u32,
    /// The replicas that have every committed write, by hub ordinal. It includes the leader, unless
    /// the shard [is retired](Self::is_retired).
    pub in_sync: BTreeMap<u32, ReplicaId>,
    /// No write commits while `in_sync` is smaller than this, and it never shrinks below it.
    pub min_in_sync: u32,
}

impl ShardRecord {
    /// Whether a scale-down has drained the shard, so that it has no leader and no data.
    pub fn is_retired(&self) -> bool {
        self.in_sync.is_empty()
    }

    /// Whether the replica `id` on `hub` is in sync.
    pub fn contains(&self, hub: u32, id: ReplicaId) -> bool {
        self.in_sync.get(&hub) == Some(&id)
    }
}

/// Where the replicas of each shard should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Placement {
    /// The revision of the desired state from which the other fields come.
    pub revision: u64,
    /// The desired number of hubs, and so of shards. It is at least 1.
    pub hub_count: u32,
    /// The desired number of replicas of a shard, from 1 to `hub_count`.
    pub replication_factor: u32,
}

impl From<&DesiredState> for Placement {
    fn from(state: &DesiredState) -> Self {
        let hub_count = state.hubs.max(1);
        let replication_factor = state.replication_factor.clamp(1, hub_count);
        Self { revision: state.revision, hub_count, replication_factor }
    }
}

impl Placement {
    /// The hubs that should have a replica of `shard`, starting with its preferred leader. A shard
    /// that a scale-down is draining has its other replicas on hubs that remain.
    pub fn iter_replica_hubs(self, shard: u32) -> impl Iterator<Item = u32> {
        let followers = (1..self.replication_factor).map(move |i| (shard + i) % self.hub_count);
        std::iter::once(shard).chain(followers)
    }

    /// The desired value of [`ShardRecord::min_in_sync`].
    pub fn min_in_sync(self) -> u32 {
        self.replication_factor.saturating_sub(1).max(1)
    }
}

/// What discovery knows about replication. Each frame is complete, but may be older than that of
/// another discovery pod.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct ShardDirectory {
    pub placement: Placement,
    /// By shard. A shard without a record has never started. It is `None` while the records are
    /// lost and not yet rebuilt from the hubs' reports.
    pub records: Option<BTreeMap<u32, ShardRecord>>,
    /// By ordinal, for each hub whose pod is scheduled.
    pub hubs: BTreeMap<u32, HubLocation>,
}

/// Where a hub runs and stores its data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct HubLocation {
    /// The UID of the pod. A hub ignores a location that describes its predecessor.
    pub pod_uid: String,
    /// The name of the pod's node.
    pub node: String,
    /// The UID of the volume claim, to which replica ids are bound.
    pub volume_uid: String,
    /// The capacity of that claim, which bounds the hub's disk limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume_bytes: Option<u64>,
}

/// The state of one replica, as its hub reports it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct ReplicaStatus {
    pub shard: u32,
    pub id: ReplicaId,
    pub state: ReplicaState,
    /// The newest record that the replica has stored.
    pub record: Option<ShardRecord>,
    /// The size of its files.
    pub stored_bytes: u64,
    /// A wall time at which it had every committed write. It is only reported while the replica is
    /// out of sync, and is `None` if that never was so, or if a catch-up has since changed its files.
    pub last_in_sync_time: Option<Nanos>,
    /// On the leader, the bytes that each connected follower has yet to fsync, by hub ordinal.
    pub follower_lag_bytes: BTreeMap<u32, u64>,
    /// Why the replica cannot catch up or lead, such as a volume that is too small.
    pub error: Option<String>,
}

/// What a replica is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum ReplicaState {
    /// It leads the shard, and writes commit.
    Leading,
    /// It leads the shard, but too few in-sync replicas are reachable for a write to commit.
    LeadingWithoutQuorum,
    /// It is in the in-sync set, and may be promoted.
    InSync,
    /// It is copying the leader's files.
    CatchingUp,
    /// It is not in the in-sync set, and has no connection from a leader.
    OutOfSync,
}
