//! Computes `status.shards` of an NsqCluster, and describes its changes of leader.

use nsq_api::ShardStatus;
use nsq_discovery::overview::ShardSummary;

use super::observed_state::ObservedState;
use super::replication_status::iter_active_shards;

/// A smaller lag is normal under load, and would rewrite the status with every update.
const MIN_REPORTED_LAG_BYTES: u64 = 1 << 20;

/// Returns the status of each shard, or `None` while the shards are unknown.
pub fn compute_shard_statuses(observed: &ObservedState) -> Option<Vec<ShardStatus>> {
    let stats = observed.discovery_report.stats.iter().flat_map(|stats| &stats.shards);
    let statuses = iter_active_shards(observed.shards()?).map(|shard| ShardStatus {
        shard: shard.shard.cast_signed(),
        leader: shard.leader.or(shard.live_leader).map(u32::cast_signed),
        in_sync_hubs: shard.in_sync_hubs.iter().map(|hub| hub.cast_signed()).collect(),
        lag_bytes: stats
            .clone()
            .find(|summary| summary.shard == shard.shard)
            .map_or(0, compute_rounded_lag),
    });
    Some(statuses.collect())
}

fn compute_rounded_lag(shard: &ShardSummary) -> i64 {
    let max_lag = shard.replicas.iter().filter_map(|replica| replica.lag_bytes).max();
    max_lag.filter(|lag| *lag >= MIN_REPORTED_LAG_BYTES).map_or(0, |lag| 1 << lag.ilog2().min(62))
}

/// Returns an Event's note for each shard whose leader differs between `previous` and `current`.
pub fn describe_leader_changes(previous: &[ShardStatus], current: &[ShardStatus]) -> Vec<String> {
    let describe_change = |status: &ShardStatus| {
        let old = previous.iter().find(|old| old.shard == status.shard)?.leader?;
        let new = status.leader.filter(|new| *new != old)?;
        Some(format!("hub {new} has taken over shard {} from hub {old}", status.shard))
    };
    current.iter().filter_map(describe_change).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use nsq_discovery::overview::Stats;

    use super::*;
    use crate::decisions::in_sync_replicas::create_shards;
    use crate::decisions::parse_yaml;

    fn compute_statuses(layouts: &[&str], lag_bytes: u64) -> Vec<ShardStatus> {
        let (mut observed, mut shards) = (ObservedState::example(), create_shards(layouts));
        observed.convergence_mut().shards = shards.clone();
        shards[0].replicas.last_mut().unwrap().lag_bytes = Some(lag_bytes);
        observed.discovery_report.stats = Some(Arc::new(Stats { shards, ..Stats::default() }));
        compute_shard_statuses(&observed).unwrap()
    }

    #[test]
    fn status_lists_the_active_shards() {
        let expected: Vec<ShardStatus> = parse_yaml(
            "[{shard: 0, leader: 0, inSyncHubs: [0], lagBytes: 2097152}, \
              {shard: 1, leader: 1, inSyncHubs: [0, 1]}]",
        );
        assert_eq!(compute_statuses(&["Lc", "SL", ".."], 3 << 20), expected);
    }

    #[test]
    fn lag_is_rounded_down_to_a_power_of_two() {
        for (lag_bytes, expected) in [((1 << 20) - 1, 0), (1 << 20, 1 << 20), (u64::MAX, 1 << 62)] {
            assert_eq!(compute_statuses(&["Lc"], lag_bytes)[0].lag_bytes, expected);
        }
    }

    #[test]
    fn only_a_change_between_two_leaders_is_described() {
        let previous = compute_statuses(&["LSS", "SLS", "---"], 0);
        let current = compute_statuses(&["L-S", "S-L", "S-L", "L.."], 0);
        assert_eq!(
            describe_leader_changes(&previous, &current),
            ["hub 2 has taken over shard 1 from hub 1"]
        );
    }
}
