//! Classifies shards.

use std::collections::BTreeSet;

use nsq_peer::{Nanos, ReplicaSummary, ShardSummary};
use serde::Serialize;

/// The most severe condition of a shard. Variant names are printed, so scripts depend on them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum ShardState {
    /// Every desired replica is in sync.
    InSync,
    /// Writes commit, but a desired replica is unreachable or out of sync.
    Degraded,
    /// The leader reaches too few in-sync replicas to commit.
    NoQuorum,
    /// The shard has not started, or a reachable in-sync replica has yet to take it over.
    LeaderPending,
    /// No in-sync replica is reachable.
    NoLeader,
}

/// Returns the most severe condition of `shard`.
pub fn classify_shard(shard: &ShardSummary) -> ShardState {
    match shard.live_leader {
        None if shard.is_starting() => ShardState::LeaderPending,
        None if shard.leader.is_some() && list_in_sync_hubs(shard).is_empty() => {
            ShardState::NoLeader
        }
        None => ShardState::LeaderPending,
        Some(_) if !shard.has_quorum => ShardState::NoQuorum,
        Some(_) if list_missing_hubs(shard).is_empty() => ShardState::InSync,
        Some(_) => ShardState::Degraded,
    }
}

/// Returns the reachable hubs that have every committed write of `shard`.
pub fn list_in_sync_hubs(shard: &ShardSummary) -> BTreeSet<u32> {
    let replicas = shard.replicas.iter().filter(|replica| replica.is_in_sync);
    // A hub that does not support replication leads without reporting a replica.
    replicas.map(|replica| replica.hub).chain(shard.live_leader).collect()
}

/// Returns the hubs that should have an in-sync replica of `shard`, but report none.
pub(crate) fn list_missing_hubs(shard: &ShardSummary) -> BTreeSet<u32> {
    &BTreeSet::from_iter(shard.desired_hubs.iter().copied()) - &list_in_sync_hubs(shard)
}

/// Returns the time up to which the out-of-sync `replica` has every committed write, if known.
pub fn get_last_in_sync_time(replica: &ReplicaSummary) -> Option<Nanos> {
    replica.last_in_sync_time.filter(|_| replica.stored_bytes > 0)
}

/// Returns the reachable replica that was in sync most recently, or else the largest.
pub fn find_newest_replica(shard: &ShardSummary) -> Option<&ReplicaSummary> {
    let replicas = shard.replicas.iter();
    replicas.max_by_key(|replica| (get_last_in_sync_time(replica), replica.stored_bytes))
}

/// Formats hub ordinals as `hub 1`, `hubs 0, 2` or `no hub`.
pub fn format_hubs(hubs: &BTreeSet<u32>) -> String {
    let ordinals = Vec::from_iter(hubs.iter().map(u32::to_string)).join(", ");
    match hubs.len() {
        0 => "no hub".to_owned(),
        1 => format!("hub {ordinals}"),
        _ => format!("hubs {ordinals}"),
    }
}
