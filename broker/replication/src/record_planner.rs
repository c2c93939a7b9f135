//! Computes the successor of a shard's record. Each function raises the version by 1.

use std::collections::BTreeMap;

use nsq_peer::{Placement, ShardRecord};

use crate::Member;
use crate::leader::Leader;

/// Makes `member` the leader and the only in-sync replica, whatever it lacks.
pub(crate) fn plan_reset(
    previous: Option<&ShardRecord>,
    (hub, id): Member,
    min_in_sync: u32,
) -> ShardRecord {
    ShardRecord {
        version: previous.map_or(0, |record| record.version) + 1,
        epoch: previous.map_or(0, |record| record.epoch) + 1,
        leader: hub,
        in_sync: [(hub, id)].into(),
        min_in_sync,
    }
}

/// Makes the in-sync `hub` the leader. The old leader stays in sync if `keeps_leader` is set, or if
/// the set would become too small.
pub(crate) fn plan_promotion(previous: &ShardRecord, hub: u32, keeps_leader: bool) -> ShardRecord {
    let mut in_sync = previous.in_sync.clone();
    if !keeps_leader && in_sync.len() > previous.min_in_sync as usize {
        in_sync.remove(&previous.leader);
    }
    let (version, epoch) = (previous.version + 1, previous.epoch + 1);
    ShardRecord { version, epoch, leader: hub, in_sync, ..*previous }
}

/// Ends a drained shard.
pub(crate) fn plan_retirement(previous: &ShardRecord) -> ShardRecord {
    let (version, epoch) = (previous.version + 1, previous.epoch + 1);
    ShardRecord { version, epoch, in_sync: BTreeMap::new(), ..*previous }
}

/// Adds the followers that have caught up. Removes those that are unhealthy, and, once every replica
/// of `placement` is in sync, those that it does not include.
pub(crate) fn plan_membership(
    previous: &ShardRecord,
    shard: u32,
    leader: &Leader,
    placement: Option<Placement>,
) -> ShardRecord {
    let desired_hubs: Vec<u32> = match placement {
        Some(placement) => placement.iter_replica_hubs(shard).collect(),
        None => previous.in_sync.keys().copied().collect(),
    };
    let mut in_sync = previous.in_sync.clone();
    in_sync.extend(leader.iter_caught_up().filter(|(hub, _)| desired_hubs.contains(hub)));
    let mut healthy = in_sync.clone();
    healthy.retain(|hub, id| leader.is_healthy((*hub, *id)));

    // The minimum rises only once it is met, so that a shard with fewer replicas keeps committing.
    let min_in_sync = match placement.map(Placement::min_in_sync) {
        Some(desired) if desired <= previous.min_in_sync.max(healthy.len() as u32) => desired,
        _ => previous.min_in_sync,
    };
    let is_complete = desired_hubs.iter().all(|hub| healthy.contains_key(hub));
    let mut removable_count = in_sync.len().saturating_sub(min_in_sync as usize);
    in_sync.retain(|hub, _| {
        let is_needed = healthy.contains_key(hub) && (desired_hubs.contains(hub) || !is_complete);
        let is_removed = !is_needed && *hub != previous.leader && removable_count > 0;
        removable_count -= usize::from(is_removed);
        !is_removed
    });
    ShardRecord { version: previous.version + 1, in_sync, min_in_sync, ..*previous }
}
