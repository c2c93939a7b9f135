//! Decides which hubs the shards depend on, from the in-sync replicas on running hubs.

use std::collections::BTreeSet;

use nsq_discovery::overview::{ReplicaSummary, ShardSummary};

/// The shards' in-sync replicas, without those on hubs that are stopping, which discovery's summary
/// may still list.
pub struct InSyncReplicas<'a> {
    shards: &'a [ShardSummary],
    running_hubs: BTreeSet<u32>,
}

impl<'a> InSyncReplicas<'a> {
    /// `running_hubs` has the ordinals of the pods whose broker runs.
    pub fn new(shards: &'a [ShardSummary], running_hubs: BTreeSet<u32>) -> Self {
        Self { shards, running_hubs }
    }

    /// Discounts the replicas on `hub`, whose pod is about to be deleted.
    pub fn remove_hub(&mut self, hub: u32) {
        self.running_hubs.remove(&hub);
    }

    /// Whether `hub` has an in-sync replica of a shard that lacks one of its desired replicas.
    pub fn is_required(&self, hub: u32) -> bool {
        self.iter_awaited_replicas(hub).next().is_some()
    }

    /// Whether a replica for which `hub` is required can still catch up. One that has failed
    /// cannot, nor can one on a running hub for which `is_replicating` is false.
    pub fn awaits_recoverable_replica(
        &self,
        hub: u32,
        is_replicating: impl Fn(u32) -> bool,
    ) -> bool {
        self.iter_awaited_replicas(hub).any(|(shard, other)| {
            let has_failed =
                find_replica(shard, other).is_some_and(|replica| replica.error.is_some());
            !self.running_hubs.contains(&other) || is_replicating(other) && !has_failed
        })
    }

    /// Whether `hub` lacks an in-sync replica that it should have, and that another hub has.
    pub fn is_lagging(&self, hub: u32) -> bool {
        let mut awaited = self.running_hubs.iter().flat_map(|hub| self.iter_awaited_replicas(*hub));
        awaited.any(|(_, other)| other == hub)
    }

    /// Whether `hub`, running or not, is the whole in-sync set of a shard that should have more.
    pub fn has_last_replica(&self, hub: u32) -> bool {
        self.shards
            .iter()
            .any(|shard| shard.desired_hubs.len() > 1 && shard.in_sync_hubs.iter().eq([&hub]))
    }

    /// Iterates over the desired replicas that are not in sync, in the shards where `hub` is.
    fn iter_awaited_replicas(&self, hub: u32) -> impl Iterator<Item = (&'a ShardSummary, u32)> {
        let shards = self.shards.iter().filter(move |shard| self.contains(shard, hub));
        shards.flat_map(move |shard| {
            let missing = shard
                .desired_hubs
                .iter()
                .filter(move |desired_hub| !self.contains(shard, **desired_hub));
            missing.map(move |other| (shard, *other))
        })
    }

    fn contains(&self, shard: &ShardSummary, hub: u32) -> bool {
        self.running_hubs.contains(&hub) && has_in_sync_replica(shard, hub)
    }
}

/// Whether `hub` is reachable, and has the very replica of `shard` that the record has in sync.
pub fn has_in_sync_replica(shard: &ShardSummary, hub: u32) -> bool {
    find_replica(shard, hub).is_some_and(|replica| replica.is_in_sync)
}

fn find_replica(shard: &ShardSummary, hub: u32) -> Option<&ReplicaSummary> {
    shard.replicas.iter().find(|replica| replica.hub == hub)
}

/// Creates the shards of a cluster. `layouts` has one string per shard, and in it one character per
/// hub: `L` leads, `S` is in sync, `c` is catching up, `f` has failed, `?` is unreachable and in
/// the in-sync set, `-` is unreachable and not in it, and `.` should have no replica.
#[cfg(test)]
pub fn create_shards(layouts: &[&str]) -> Vec<ShardSummary> {
    use nsq_discovery::overview::ReplicaState;

    let create_shard = |(shard, layout): (u32, &&str)| {
        let iter_hubs = |symbols: &'static str| {
            (0..).zip(layout.chars()).filter(move |(_, symbol)| symbols.contains(*symbol))
        };
        let list_hubs = |symbols| iter_hubs(symbols).map(|(hub, _)| hub).collect::<Vec<u32>>();
        let replicas = iter_hubs("LScf").map(|(hub, symbol)| ReplicaSummary {
            hub,
            state: match symbol {
                'L' => ReplicaState::Leading,
                'S' => ReplicaState::InSync,
                'c' => ReplicaState::CatchingUp,
                _ => ReplicaState::OutOfSync,
            },
            is_in_sync: matches!(symbol, 'L' | 'S'),
            stored_bytes: 0,
            lag_bytes: None,
            last_in_sync_time: None,
            error: (symbol == 'f').then(|| "the volume is full".to_owned()),
        });
        let live_leader = list_hubs("L").pop();
        let leader = live_leader.or(list_hubs("?").pop());
        ShardSummary {
            shard,
            version: leader.is_some().into(),
            epoch: leader.is_some().into(),
            leader,
            in_sync_hubs: list_hubs("LS?").into_iter().collect(),
            min_in_sync: leader.is_some().into(),
            is_retired: false,
            desired_hubs: list_hubs("LScf?-"),
            live_leader,
            has_quorum: live_leader.is_some(),
            replicas: replicas.collect(),
        }
    };
    (0..).zip(layouts).map(create_shard).collect()
}
