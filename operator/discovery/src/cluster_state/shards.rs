//! Finds the leader of each shard among the hubs' reports, and summarizes its replicas.

use std::collections::BTreeSet;

use nsq_lookup::ReplicationSummary;
use nsq_peer::{
    Placement, ReplicaState, ReplicaStatus, ReplicaSummary, Report, ShardRecord, ShardRecords,
    ShardSummary,
};

use super::{ClusterState, LiveBroker, RecordStatus};

/// The broker that serves a shard.
pub struct ShardLeader<'a> {
    pub hub: LiveBroker<'a>,
    /// The report of this shard alone.
    pub report: &'a Report,
}

/// Whether `hub`, whose process has sent `report`, leads `shard` in the newest record. A hub that
/// was cut off goes on reporting a shard that another one leads at a higher epoch.
pub(super) fn is_leader(records: &ShardRecords, shard: u32, hub: u32, report: &Report) -> bool {
    records.get(&shard).is_none_or(|record| {
        let replica = find_replica(report, shard);
        record.leader == hub
            && !record.is_retired()
            && replica.is_none_or(|replica| record.contains(hub, replica.id))
    })
}

pub(super) fn find_replica(report: &Report, shard: u32) -> Option<&ReplicaStatus> {
    report.replicas.iter().find(|replica| replica.shard == shard)
}

impl ClusterState {
    /// Returns the leader of `shard`, if it is reachable. A hub that does not support replication
    /// leads the shard of its own ordinal.
    pub fn find_leader(&self, shard: u32) -> Option<ShardLeader<'_>> {
        self.iter_live_hubs().find_map(|hub| {
            let (ordinal, process) = (hub.endpoint.parse_hub_ordinal()?, &**hub.report);
            let report = match hub.supports_replication {
                true => process.iter_brokers().find(|broker| broker.shard == Some(shard))?,
                false => (ordinal == shard).then_some(process)?,
            };
            is_leader(&self.records, shard, ordinal, process).then_some(ShardLeader { hub, report })
        })
    }

    /// Returns the shards that are desired, have a record, or are served without one.
    pub fn list_shards(&self) -> BTreeSet<u32> {
        let ordinals = self.iter_live_hubs().filter_map(|hub| hub.endpoint.parse_hub_ordinal());
        let served = ordinals.filter(|shard| self.find_leader(*shard).is_some());
        (0..self.desired_state.hubs).chain(self.records.keys().copied()).chain(served).collect()
    }

    /// Returns the state of every shard.
    pub fn summarize_replication(&self) -> ReplicationSummary {
        let hubs = self.iter_live_hubs().filter(|hub| hub.supports_replication);
        ReplicationSummary {
            shards: self
                .list_shards()
                .into_iter()
                .map(|shard| self.summarize_shard(shard))
                .collect(),
            replicating_hubs: hubs.map(|hub| hub.endpoint.pod_name.clone()).collect(),
            are_records_lost: self
                .record_status
                .is_some_and(|status| status != RecordStatus::Current),
        }
    }

    /// Returns the state of `shard`.
    pub fn summarize_shard(&self, shard: u32) -> ShardSummary {
        let (record, leader) = (self.records.get(&shard), self.find_leader(shard));
        let leader_replica =
            leader.as_ref().and_then(|leader| find_replica(leader.hub.report, shard));
        let replicas = self.iter_live_hubs().filter_map(|hub| {
            let replica = find_replica(hub.report, shard)?;
            let hub = hub.endpoint.parse_hub_ordinal()?;
            Some(ReplicaSummary {
                hub,
                state: replica.state,
                is_in_sync: record.is_some_and(|record| record.contains(hub, replica.id)),
                stored_bytes: replica.stored_bytes,
                lag_bytes: leader_replica
                    .and_then(|replica| replica.follower_lag_bytes.get(&hub).copied()),
                last_in_sync_time: replica.last_in_sync_time,
                error: replica.error.clone(),
            })
        });
        let mut replicas: Vec<_> = replicas.collect();
        replicas.sort_by_key(|replica| replica.hub);
        let placement = Placement::from(&*self.desired_state);
        let is_retired = record.is_some_and(ShardRecord::is_retired);
        let is_desired = !is_retired || shard < placement.hub_count;
        ShardSummary {
            shard,
            version: record.map_or(0, |record| record.version),
            epoch: record.map_or(0, |record| record.epoch),
            leader: record.filter(|_| !is_retired).map(|record| record.leader),
            in_sync_hubs: record.iter().flat_map(|record| record.in_sync.keys()).copied().collect(),
            min_in_sync: record.map_or(0, |record| record.min_in_sync),
            is_retired,
            desired_hubs: placement.iter_replica_hubs(shard).filter(|_| is_desired).collect(),
            live_leader: leader.as_ref().and_then(|leader| leader.hub.endpoint.parse_hub_ordinal()),
            has_quorum: leader.is_some()
                && leader_replica.is_none_or(|replica| replica.state == ReplicaState::Leading),
            replicas,
        }
    }
}

#[cfg(test)]
mod tests {
    use nsq_peer::ReplicaId;

    use super::super::fixtures::{create_hub_report, create_record, create_state};
    use super::*;

    #[test]
    fn deposed_leader_neither_serves_nor_counts_its_shard() {
        let (old, new) = (create_record(3, &[0, 1]), create_record(4, &[1]));
        let state = create_state([
            create_hub_report(0, &[(0, 100)], &[(0, &old)]),
            create_hub_report(1, &[(1, 2), (0, 5)], &[(0, &new)]),
        ]);
        let leader = state.find_leader(0).unwrap();
        assert_eq!((&*leader.hub.endpoint.pod_name, leader.report.unfinished), ("main-hub-1", 5));
        let stats = state.build_overview(true).stats;
        assert_eq!((stats.cluster.depth, stats.topics["t"].stats.brokers), (7, 1));
    }

    #[test]
    fn only_a_hub_with_a_shard_has_the_declared_topics_that_it_does_not_report() {
        let record = create_record(3, &[0, 1]);
        let mut state = create_state([
            create_hub_report(0, &[(0, 5)], &[(0, &record)]),
            create_hub_report(1, &[], &[(0, &record)]),
        ]);
        let topic = serde_json::json!({ "settings": {}, "channels": { "c": {} } });
        let desired_state = serde_json::json!({ "revision": 8, "hubs": 2, "topics": { "t": topic, "unused": topic } });
        let endpoints =
            state.iter_connections().map(|(endpoint, _)| (endpoint.clone(), Default::default()));
        let endpoints = endpoints.collect();
        let desired_state = serde_json::from_value(desired_state).unwrap();
        state.update_from_kubernetes(desired_state, &endpoints, Vec::new());
        let topics = state.build_overview(true).stats.topics;
        assert_eq!(topics["t"].stats.depth, 5);
        assert_eq!((topics["unused"].stats.brokers, topics["unused"].stats.channels), (1, 1));
    }

    #[test]
    fn summary_has_the_lag_and_recognizes_a_replaced_volume() {
        let record = create_record(3, &[0, 1]);
        let mut leader = create_hub_report(0, &[(0, 0)], &[(0, &record)]);
        leader.replicas[0].follower_lag_bytes.insert(1, 4096);
        leader.replicas[0].state = ReplicaState::LeadingWithoutQuorum;
        let mut follower = create_hub_report(1, &[], &[(0, &record)]);
        follower.replicas[0].id = ReplicaId(99);
        let shards = create_state([leader, follower]).summarize_replication().shards;
        let replicas = shards[0]
            .replicas
            .iter()
            .map(|replica| (replica.hub, replica.is_in_sync, replica.lag_bytes));
        assert_eq!(Vec::from_iter(replicas), [(0, true, None), (1, false, Some(4096))]);
        assert_eq!((shards[0].live_leader, shards[0].has_quorum), (Some(0), false));
        let expected = ShardSummary { shard: 1, desired_hubs: vec![1, 0], ..Default::default() };
        assert_eq!(shards[1..], [expected]);
    }
}
