//! The state of a shard as discovery shows it to the operator, `nsqctl` and the admin UI.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Nanos, ReplicaState};

/// A shard's record, its desired placement, and the replicas that reachable hubs report. Hubs are
/// identified by ordinal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct ShardSummary {
    pub shard: u32,
    /// The record's version, or 0 if the shard has no record.
    pub version: u64,
    /// The record's epoch, or 0 if the shard has no record.
    pub epoch: u64,
    /// The record's leader, which may be down. `None` if the shard has no record or is retired.
    pub leader: Option<u32>,
    /// The record's in-sync set, whose hubs may be down.
    pub in_sync_hubs: BTreeSet<u32>,
    /// The record's minimum size of `in_sync_hubs`, or 0 if the shard has no record.
    pub min_in_sync: u32,
    /// Whether a scale-down has drained the shard.
    pub is_retired: bool,
    /// The hubs that should have a replica, starting with the preferred leader. It is empty for a
    /// shard that a scale-down has retired.
    pub desired_hubs: Vec<u32>,
    /// The reachable hub that serves the shard. A hub that does not support replication serves the
    /// shard of its own ordinal, without a record.
    pub live_leader: Option<u32>,
    /// Whether `live_leader` reports that writes commit.
    pub has_quorum: bool,
    /// The replicas on reachable hubs, by ascending ordinal.
    pub replicas: Vec<ReplicaSummary>,
}

/// One replica of a shard.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct ReplicaSummary {
    pub hub: u32,
    pub state: ReplicaState,
    /// Whether the record has this very replica in sync, and not a lost predecessor on `hub`.
    pub is_in_sync: bool,
    /// The size of its files.
    pub stored_bytes: u64,
    /// The bytes that it has yet to fsync, if it is a follower that is connected to the leader.
    pub lag_bytes: Option<u64>,
    /// See [`crate::ReplicaStatus::last_in_sync_time`].
    pub last_in_sync_time: Option<Nanos>,
    /// Why the replica cannot catch up or lead.
    pub error: Option<String>,
}

impl ShardSummary {
    /// Whether the shard has its first record, which no follower has joined yet. Discovery can read
    /// that record before the leader's report.
    pub fn is_starting(&self) -> bool {
        self.version == 1
            && self.in_sync_hubs.len() < self.desired_hubs.len()
            && !self.has_replaced_replica()
    }

    /// Whether to suggest a forced promotion if no in-sync replica is reachable. It is false while
    /// the reachable replicas may all be in their first catch-up.
    pub fn should_suggest_promotion(&self) -> bool {
        self.epoch > 1
            || self.has_replaced_replica()
            || self.replicas.iter().any(|replica| replica.last_in_sync_time.is_some())
    }

    /// Whether a hub of the in-sync set has returned with an empty or a restored volume.
    fn has_replaced_replica(&self) -> bool {
        self.replicas
            .iter()
            .any(|replica| !replica.is_in_sync && self.in_sync_hubs.contains(&replica.hub))
    }

    /// Resets `stored_bytes` and `lag_bytes`, the fields that message traffic changes.
    pub fn without_stats(mut self) -> Self {
        for replica in &mut self.replicas {
            (replica.stored_bytes, replica.lag_bytes) = (0, None);
        }
        self
    }
}
