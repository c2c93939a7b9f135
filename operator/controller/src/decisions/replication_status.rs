//! Computes the `Replicated` condition, which names the shards' most severe problem and its fix.

use nsq_api::names::ClusterId;
use nsq_discovery::overview::{Convergence, ShardSummary};

use super::conditions::{ConditionUpdate, Reason};
use super::in_sync_replicas::has_in_sync_replica;

/// Returns the `Replicated` condition.
pub fn evaluate_replicated(id: &ClusterId, convergence: Option<&Convergence>) -> ConditionUpdate {
    let Some(convergence) = convergence.filter(|convergence| !convergence.shards.is_empty()) else {
        return Reason::NotReported.with_message("discovery has not reported the shards");
    };
    if convergence.are_records_lost {
        return Reason::RecordsLost.with_message(format!(
            "discovery rebuilds ConfigMap {} once every hub is running; until then no shard starts \
             or fails over",
            id.shards_config_map_name()
        ));
    }
    let checker = ShardChecker { id, convergence };
    let checks = [
        ShardChecker::check_in_sync_set,
        ShardChecker::check_replica_errors,
        ShardChecker::check_leader,
        ShardChecker::check_quorum,
        ShardChecker::check_followers,
    ];
    let problem = checks.iter().find_map(|check| {
        iter_active_shards(&convergence.shards).find_map(|shard| check(&checker, shard))
    });
    problem
        .unwrap_or_else(|| Reason::InSync.with_message("every replica of every shard is in sync"))
}

/// Returns a shard that accepts no writes, other than one that is changing its leader.
pub fn find_unavailable_shard(shards: &[ShardSummary]) -> Option<&ShardSummary> {
    iter_active_shards(shards).find(|shard| match shard.live_leader {
        Some(_) => lacks_quorum(shard),
        None => !shard.replicas.iter().any(|replica| replica.is_in_sync && replica.error.is_none()),
    })
}

/// Iterates over the shards, except those that a scale-down has removed.
pub fn iter_active_shards(shards: &[ShardSummary]) -> impl Iterator<Item = &ShardSummary> {
    shards.iter().filter(|shard| !shard.desired_hubs.is_empty())
}

/// A leader without a record does not replicate, and so needs no quorum.
fn lacks_quorum(shard: &ShardSummary) -> bool {
    shard.leader.is_some() && !shard.has_quorum
}

/// Each check assumes that every shard has passed the earlier ones.
struct ShardChecker<'a> {
    id: &'a ClusterId,
    convergence: &'a Convergence,
}

impl ShardChecker<'_> {
    fn check_in_sync_set(&self, shard: &ShardSummary) -> Option<ConditionUpdate> {
        let has_candidate = shard.replicas.iter().any(|replica| replica.is_in_sync);
        if shard.leader.is_none()
            || shard.live_leader.is_some()
            || has_candidate
            || shard.is_starting()
        {
            return None;
        }
        let ClusterId { namespace, name } = self.id;
        let newest = shard.replicas.iter().max_by_key(|replica| replica.last_in_sync_time);
        let alternative = newest.filter(|_| shard.should_suggest_promotion()).map(|replica| {
            format!(
                ". If they are permanently lost, promote an out-of-sync replica, which loses the \
                 messages that it lacks: nsqctl -n {namespace} --cluster {name} promote --shard {} \
                 --hub {}",
                shard.shard, replica.hub
            )
        });
        Some(Reason::NoLeader.with_message(format!(
            "shard {} has no leader, and resumes when an in-sync replica returns; they were \
             on {}{}",
            shard.shard,
            self.format_pod_names(shard.in_sync_hubs.iter().copied()),
            alternative.unwrap_or_default()
        )))
    }

    fn check_replica_errors(&self, shard: &ShardSummary) -> Option<ConditionUpdate> {
        let (hub, error) = shard
            .replicas
            .iter()
            .find_map(|replica| Some((replica.hub, replica.error.as_ref()?)))?;
        Some(Reason::ReplicaFailed.with_message(format!(
            "the replica of shard {} on {} has failed: {error}. If it does not fit, raise \
             spec.hubs.storage.size and any diskLimit, or consume the backlog, or lower \
             spec.hubs.replicationFactor",
            shard.shard,
            self.id.hub_pod_name(hub)
        )))
    }

    fn check_leader(&self, shard: &ShardSummary) -> Option<ConditionUpdate> {
        shard.live_leader.is_none().then(|| {
            Reason::LeaderPending.with_message(match shard.leader {
                Some(_) if !shard.is_starting() => {
                    format!("an in-sync replica is taking over shard {}", shard.shard)
                }
                _ => format!(
                    "waiting for {} to start shard {}",
                    self.id.hub_pod_name(shard.shard),
                    shard.shard
                ),
            })
        })
    }

    fn check_quorum(&self, shard: &ShardSummary) -> Option<ConditionUpdate> {
        lacks_quorum(shard).then(|| {
            Reason::NoQuorum.with_message(format!(
                "shard {} commits no writes until its leader reaches {} in-sync replicas{}",
                shard.shard,
                shard.min_in_sync,
                self.describe_missing_replica(shard).unwrap_or_default()
            ))
        })
    }

    fn check_followers(&self, shard: &ShardSummary) -> Option<ConditionUpdate> {
        let cause = self.describe_missing_replica(shard)?;
        Some(Reason::Degraded.with_message(format!(
            "shard {} is serving with fewer than {} in-sync replicas{cause}",
            shard.shard,
            shard.desired_hubs.len()
        )))
    }

    /// Returns a message suffix about a desired replica that is not in sync.
    fn describe_missing_replica(&self, shard: &ShardSummary) -> Option<String> {
        let hub = *shard.desired_hubs.iter().find(|hub| !has_in_sync_replica(shard, **hub))?;
        let pod = self.id.hub_pod_name(hub);
        Some(if self.convergence.replicating_hubs.contains(&pod) {
            format!("; {pod} is catching up")
        } else if self.convergence.serving_hubs.contains(&pod) {
            format!("; {pod} replicates once it is upgraded")
        } else {
            // Every rollout and failover has this message, so it suggests no destructive command.
            format!(
                "; {pod} is unreachable. If its node is permanently lost, see \"Replace a lost \
                 node\" in docs/operations.md"
            )
        })
    }

    fn format_pod_names(&self, hubs: impl Iterator<Item = u32>) -> String {
        hubs.map(|hub| self.id.hub_pod_name(hub)).collect::<Vec<_>>().join(", ")
    }
}

#[cfg(test)]
mod tests;
