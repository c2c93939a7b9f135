//! The metrics of the replicas on a hub's volume.

use nsq_metrics::MetricsEncoder;
use nsq_peer::{ReplicaState, ReplicaStatus, ShardRecord};

/// A gauge's name, help text and accessor, which returns `None` if a replica has no such series.
type ReplicaMetric = (&'static str, &'static str, fn(&ReplicaStatus) -> Option<u64>);

const REPLICA_METRICS: &[ReplicaMetric] = &[
    ("nsq_shard_leader", "1 while this hub leads the shard.", |replica| {
        Some(is_leader(replica).into())
    }),
    ("nsq_shard_has_quorum", "On the leader, 1 while writes can commit.", |replica| {
        is_leader(replica).then(|| (replica.state == ReplicaState::Leading).into())
    }),
    ("nsq_shard_in_sync_replicas", "On the leader, the size of the in-sync set.", |replica| {
        Some(get_leader_record(replica)?.in_sync.len() as u64)
    }),
    (
        "nsq_shard_min_in_sync_replicas",
        "On the leader, the in-sync replicas that a commit requires.",
        |replica| Some(get_leader_record(replica)?.min_in_sync.into()),
    ),
    ("nsq_shard_epoch", "Increases with each change of the shard's leader.", |replica| {
        Some(replica.record.as_ref()?.epoch)
    }),
    ("nsq_replica_in_sync", "1 while this hub's replica has every committed write.", |replica| {
        Some((is_leader(replica) || replica.state == ReplicaState::InSync).into())
    }),
    ("nsq_replica_stored_bytes", "The size of the replica's files.", |replica| {
        Some(replica.stored_bytes)
    }),
];

/// Adds the series of each of `replicas`, labelled by its shard.
pub fn add_metrics(encoder: &mut MetricsEncoder, replicas: &[ReplicaStatus]) {
    let shards: Vec<_> = replicas.iter().map(|replica| replica.shard.to_string()).collect();
    let iter_replicas = || shards.iter().map(String::as_str).zip(replicas);
    for (name, help, read) in REPLICA_METRICS {
        let samples =
            iter_replicas().filter_map(|(shard, replica)| Some(([shard], read(replica)? as f64)));
        encoder.add(name, help, ["shard"], samples);
    }
    let lags = Vec::from_iter(iter_replicas().flat_map(|(shard, replica)| {
        let lags = replica.follower_lag_bytes.iter();
        lags.map(move |(follower, bytes)| (shard, follower.to_string(), *bytes as f64))
    }));
    encoder.add(
        "nsq_replica_lag_bytes",
        "On the leader, the bytes that a connected follower has yet to fsync.",
        ["shard", "follower"],
        lags.iter().map(|(shard, follower, bytes)| ([*shard, follower], *bytes)),
    );
}

fn is_leader(replica: &ReplicaStatus) -> bool {
    matches!(replica.state, ReplicaState::Leading | ReplicaState::LeadingWithoutQuorum)
}

fn get_leader_record(replica: &ReplicaStatus) -> Option<&ShardRecord> {
    replica.record.as_ref().filter(|_| is_leader(replica))
}

#[cfg(test)]
mod tests {
    use nsq_peer::ReplicaId;

    use super::*;

    #[test]
    fn only_a_leader_exports_quorum_and_lag() {
        let in_sync = [(0, ReplicaId(1)), (1, ReplicaId(2))].into();
        let record = ShardRecord { version: 9, epoch: 4, leader: 0, in_sync, min_in_sync: 2 };
        let leader = ReplicaStatus {
            shard: 0,
            id: ReplicaId(1),
            state: ReplicaState::LeadingWithoutQuorum,
            record: Some(record),
            stored_bytes: 100,
            last_in_sync_time: None,
            follower_lag_bytes: [(1, 30)].into(),
            error: None,
        };
        let follower = ReplicaStatus {
            shard: 1,
            state: ReplicaState::CatchingUp,
            follower_lag_bytes: [].into(),
            ..leader.clone()
        };
        let mut encoder = MetricsEncoder::with_process_metrics();
        add_metrics(&mut encoder, &[leader, follower]);
        let text = encoder.take_text();
        let series = text.lines().filter(|line| line.contains("{shard="));
        assert_eq!(
            Vec::from_iter(series),
            [
                r#"nsq_shard_leader{shard="0"} 1"#,
                r#"nsq_shard_leader{shard="1"} 0"#,
                r#"nsq_shard_has_quorum{shard="0"} 0"#,
                r#"nsq_shard_in_sync_replicas{shard="0"} 2"#,
                r#"nsq_shard_min_in_sync_replicas{shard="0"} 2"#,
                r#"nsq_shard_epoch{shard="0"} 4"#,
                r#"nsq_shard_epoch{shard="1"} 4"#,
                r#"nsq_replica_in_sync{shard="0"} 1"#,
                r#"nsq_replica_in_sync{shard="1"} 0"#,
                r#"nsq_replica_stored_bytes{shard="0"} 100"#,
                r#"nsq_replica_stored_bytes{shard="1"} 100"#,
                r#"nsq_replica_lag_bytes{shard="0",follower="1"} 30"#,
            ]
        );
    }
}
