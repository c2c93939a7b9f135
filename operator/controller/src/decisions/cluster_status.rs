//! Computes the status of an NsqCluster.

use k8s_openapi::jiff::Timestamp;
use nsq_api::names::{ClusterId, LOOKUP_PORT};
use nsq_api::{NsqCluster, NsqClusterStatus, READY_CONDITION};

use super::conditions::{ConditionUpdate, Reason, derive_progress_condition, find_condition};
use super::homes::find_homes_on_removed_hubs;
use super::observed_state::{DiscoveryStatus, ObservedState};
use super::replication_status::{evaluate_replicated, find_unavailable_shard};
use super::shard_status::compute_shard_statuses;
use super::spread::evaluate_spread;
use crate::api_error::is_conflict;

const SYNCED_CONDITION: &str = "Synced";
const SCALING_DOWN_CONDITION: &str = "ScalingDown";
/// Whether every desired replica is in sync.
pub const REPLICATED_CONDITION: &str = "Replicated";
/// Whether the replicas of each shard are on different nodes.
pub const SPREAD_CONDITION: &str = "Spread";
/// Whether every hub's volume has `storage.size`.
pub const PROVISIONED_CONDITION: &str = "Provisioned";
/// Whether every member namespace has the operator's objects.
pub const MEMBERS_READY_CONDITION: &str = "MembersReady";
/// Keeps a message about many members short.
const MAX_LISTED_MEMBERS: usize = 5;

/// Returns the new status, or `None` if `observed` is inconclusive and the stored status should
/// stay. `is_propagating` is whether any Topic or Channel of the cluster is waiting for a broker.
pub fn compute_cluster_status(
    cluster: &NsqCluster,
    observed: &ObservedState,
    is_propagating: bool,
    now: Timestamp,
) -> Option<NsqClusterStatus> {
    let id = ClusterId::from_cluster(cluster);
    let previous = cluster.status.clone().unwrap_or_default();
    let desired_count = cluster.spec.hubs.replicas.unsigned_abs();
    let (hub_count, ready_count) = match observed.hub_workload {
        Some(hubs) => (hubs.replica_count, hubs.ready_count),
        None => (previous.hubs.unsigned_abs(), previous.ready_hubs.unsigned_abs()),
    };
    let spread =
        observed.shards().and_then(|shards| evaluate_spread(&id, shards, &observed.topology));
    let updates = [
        (READY_CONDITION, Some(evaluate_ready(&id, desired_count, observed)?)),
        (SYNCED_CONDITION, Some(evaluate_synced(observed, is_propagating))),
        (
            SCALING_DOWN_CONDITION,
            Some(evaluate_scaling_down(&id, desired_count, hub_count, observed)),
        ),
        (REPLICATED_CONDITION, Some(evaluate_replicated(&id, observed.convergence()))),
        (SPREAD_CONDITION, spread),
        (PROVISIONED_CONDITION, observed.volumes.as_ref().map(|volumes| volumes.update.clone())),
        (MEMBERS_READY_CONDITION, Some(evaluate_members(observed))),
    ];
    let conditions = updates.into_iter().filter_map(|(condition_type, update)| match update {
        Some(update) => Some(update.into_condition(
            condition_type,
            &cluster.metadata,
            &previous.conditions,
            now,
        )),
        None => find_condition(&previous.conditions, condition_type).cloned(),
    });
    let mut conditions = Vec::from_iter(conditions);
    conditions.extend(derive_progress_condition(&conditions[0], &previous.conditions, now));
    let lookup_host = format!("{}.{}", id.lookup_service_name(), id.namespace);
    Some(NsqClusterStatus {
        observed_generation: cluster.metadata.generation,
        conditions,
        lookup_address: Some(format!("{lookup_host}:{}", LOOKUP_PORT.number)),
        hubs: hub_count.cast_signed(),
        ready_hubs: ready_count.cast_signed(),
        min_storage_size: (observed.volumes.as_ref())
            .map_or(previous.min_storage_size, |volumes| volumes.min_size.clone()),
        shards: compute_shard_statuses(observed).unwrap_or(previous.shards),
        stats: (observed.discovery_report.stats.as_ref())
            .map_or(previous.stats, |stats| stats.cluster),
    })
}

/// Whether the stored status says that the volumes match the current spec.
pub fn is_provisioned(cluster: &NsqCluster) -> bool {
    let conditions = cluster.status.as_ref().map_or(&[][..], |status| &status.conditions);
    find_condition(conditions, PROVISIONED_CONDITION).is_some_and(|condition| {
        Reason::Provisioned.matches(condition)
            && condition.observed_generation == cluster.metadata.generation
    })
}

fn evaluate_ready(
    id: &ClusterId,
    desired_count: u32,
    observed: &ObservedState,
) -> Option<ConditionUpdate> {
    if let Some(error) = observed.errors.iter().find(|error| !is_conflict(error)) {
        return Some(
            Reason::ApplyFailed.with_message(nsq_flags::format_error_chain(error.as_ref())),
        );
    }
    if !observed.errors.is_empty() {
        return None;
    }
    let (hubs, discovery) = (observed.hub_workload?, observed.discovery_workload?);
    let (stateful_set, deployment) = (id.hub_name(), id.discovery_name());
    if discovery.ready_count < discovery.replica_count {
        return Some(Reason::DiscoveryNotReady.with_message(format!(
            "{} of {} discovery pods are ready; see Deployment {deployment}",
            discovery.ready_count, discovery.replica_count,
        )));
    }
    let convergence = match &observed.discovery_report.status {
        DiscoveryStatus::Unknown => return None,
        DiscoveryStatus::Reachable(convergence) => convergence,
        DiscoveryStatus::Unreachable { cause } => {
            return Some(Reason::DiscoveryUnreachable.with_message(format!(
                "the operator cannot reach Service {} on port {}: {cause}",
                id.lookup_service_name(),
                LOOKUP_PORT.number
            )));
        }
    };
    let serving = (0..desired_count)
        .filter(|ordinal| convergence.serving_hubs.contains(&id.hub_pod_name(*ordinal)));
    let ready_count = hubs.ready_count.min(serving.count() as u32);
    let unavailable_shard = find_unavailable_shard(&convergence.shards);
    let volumes = observed.volumes.as_ref().map(|volumes| &volumes.update);
    let failed_growth = volumes.filter(|update| update.reason() == Reason::ProvisioningFailed);
    let incomplete_growth = volumes.filter(|update| update.reason() != Reason::Provisioned);
    Some(if let Some(update) = failed_growth {
        update.clone()
    } else if ready_count < desired_count {
        let is_serving = observed.shards().is_some() && unavailable_shard.is_none();
        Reason::HubsNotReady.with_message(format!(
            "{ready_count} of {desired_count} hubs are ready{}; see the pods and volume claims of \
             StatefulSet {stateful_set}",
            if is_serving { ", and every shard is serving" } else { "" }
        ))
    } else if observed.is_hub_upgrade_deferred {
        Reason::RollingOut.with_message(format!(
            "the hubs are upgraded once Deployment {deployment} is updated and has read \
             ConfigMap {}",
            id.shards_config_map_name()
        ))
    } else if hubs.updated_count? < desired_count {
        Reason::RollingOut.with_message(format!("StatefulSet {stateful_set} is replacing its pods"))
    } else if discovery.updated_count? < discovery.replica_count {
        Reason::RollingOut.with_message(format!("Deployment {deployment} is replacing its pods"))
    } else if let Some(shard) = unavailable_shard {
        Reason::ShardUnavailable.with_message(format!(
            "shard {} accepts no writes; see the condition {REPLICATED_CONDITION}",
            shard.shard
        ))
    } else if let Some(update) = incomplete_growth {
        update.clone()
    } else {
        Reason::Available.with_message("all hub and discovery pods are ready")
    })
}

fn evaluate_members(observed: &ObservedState) -> ConditionUpdate {
    let Some(cause) = observed.member_errors.values().next() else {
        return Reason::MembersReady
            .with_message("every member namespace has the operator's objects");
    };
    let count = observed.member_errors.len();
    let names = observed.member_errors.keys().take(MAX_LISTED_MEMBERS).map(String::as_str);
    Reason::MemberBlocked.with_message(format!(
        "the operator's objects are rejected in {count} of the member namespaces ({}), and no \
         other is affected: {cause}",
        Vec::from_iter(names).join(", ")
    ))
}

fn evaluate_synced(observed: &ObservedState, is_propagating: bool) -> ConditionUpdate {
    if !is_propagating {
        return Reason::Synced.with_message("no Topic or Channel is waiting for a broker");
    }
    let lagging = observed.convergence().map(|convergence| &convergence.lagging_brokers);
    Reason::Propagating.with_message(match lagging.filter(|names| !names.is_empty()) {
        Some(names) => format!("waiting for {}", names.join(", ")),
        None => "waiting for discovery".to_owned(),
    })
}

fn evaluate_scaling_down(
    id: &ClusterId,
    desired_count: u32,
    hub_count: u32,
    observed: &ObservedState,
) -> ConditionUpdate {
    if hub_count <= desired_count {
        return Reason::Scaled.with_message("no hub is being decommissioned");
    }
    let mut blocking_topics = (observed.desired_state.iter())
        .flat_map(|state| find_homes_on_removed_hubs(&state.topics, desired_count));
    if let Some((topic, ordinal)) = blocking_topics.next() {
        return Reason::HoldsHomes.with_message(format!(
            "{} is the home of topic {topic}, and cannot be removed until the topic has migrated; \
             set the Topic's spec.homeHub below {desired_count}",
            id.hub_pod_name(ordinal)
        ));
    }
    Reason::Draining.with_message(format!(
        "waiting until {} has handed off all its messages and replicas; it must be running, and \
         the remaining hubs must have free disk space",
        id.hub_pod_name(hub_count - 1)
    ))
}

#[cfg(test)]
mod tests;
