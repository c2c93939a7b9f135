//! Decides which hubs a rollout must keep running, and which it must replace out of order.
//!
//! The StatefulSet controller replaces pods from the highest ordinal down. It waits for the
//! ordinals above the next pod, but with `Parallel` pods it ignores those below. So it would delete
//! the last live hub, and never reach a broken hub below that one. It also knows nothing of
//! replicas that fall out of sync on a ready hub.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use nsq_discovery::overview::{Convergence, ShardSummary};

use super::in_sync_replicas::InSyncReplicas;

/// The health of a hub's pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HubHealth {
    Live,
    /// The pod is ready, but discovery has no link to it, as when its node has just failed.
    Unreachable,
    /// The pod is not ready, and may recover by itself.
    Unready,
    /// The pod is pending, or its container is in a crash loop.
    Failing,
    Terminating,
}

impl HubHealth {
    /// Whether Kubernetes regards the pod as ready.
    pub fn is_ready(self) -> bool {
        matches!(self, Self::Live | Self::Unreachable)
    }
}

/// The input to [`plan_rollout`] for one pod.
#[derive(Clone, Copy, Debug)]
pub struct HubState {
    pub health: HubHealth,
    /// Whether the pod has the latest template. `None` until the StatefulSet's status is current.
    pub is_updated: Option<bool>,
    /// Whether the pod supports replication.
    pub is_replicating: bool,
    /// Whether the previous plan protected the pod.
    pub is_protected: bool,
}

/// The actions for the hubs' pods, by ordinal.
#[derive(Debug, Default, PartialEq)]
pub struct RolloutPlan {
    /// The StatefulSet controller must not delete these pods.
    pub protected: BTreeSet<u32>,
    /// The operator deletes these pods, which are down or out of sync, so that they get the latest
    /// template.
    pub replaced: BTreeSet<u32>,
}

/// Returns the pods to protect and to replace. `hubs` has the existing pods by ordinal. Those from
/// `desired_count` up are being decommissioned, and are protected only for their replicas. While
/// `shards` is unknown, a running hub keeps its protection.
pub fn plan_rollout(
    hubs: &BTreeMap<u32, HubState>,
    desired_count: u32,
    shards: Option<&[ShardSummary]>,
) -> RolloutPlan {
    use HubHealth::{Failing, Live, Unreachable, Unready};

    let get_health = |ordinal| hubs.get(&ordinal).map(|hub| hub.health);
    let is_live = |ordinal| get_health(ordinal) == Some(Live);
    let is_ready = |ordinal| get_health(ordinal).is_some_and(HubHealth::is_ready);
    // The StatefulSet controller takes an unreachable hub for available, and moves on.
    let has_unreachable_hub =
        (0..desired_count).any(|ordinal| get_health(ordinal) == Some(Unreachable));
    let has_live_hub = (0..desired_count).any(is_live);
    let are_all_live = (0..desired_count).all(is_live);
    let desired_hubs = hubs.range(..desired_count);
    // The latest template may be the cause, so a hub that can recover keeps its old one.
    let is_update_suspect =
        desired_hubs.clone().any(|(_, hub)| hub.is_updated == Some(true) && hub.health != Live);

    let running_hubs = list_running_hubs(hubs);
    let mut replicas = InSyncReplicas::new(shards.unwrap_or_default(), running_hubs.clone());
    let is_replicating = |ordinal| hubs.get(&ordinal).is_some_and(|hub| hub.is_replicating);
    let must_keep_running = |replicas: &InSyncReplicas, ordinal| {
        let hub = &hubs[&ordinal];
        match (shards, hub.is_updated) {
            (None, _) => hub.is_protected && hub.is_replicating,
            // The rollout may be what lets a failed replica catch up, so it does not wait for one.
            (_, Some(false)) => replicas.awaits_recoverable_replica(ordinal, is_replicating),
            _ => replicas.is_required(ordinal),
        }
    };

    let mut plan = RolloutPlan::default();
    for (&ordinal, hub) in desired_hubs {
        let is_outdated = hub.is_updated == Some(false);
        let may_replace = is_outdated && !is_update_suspect;
        let is_replaced = match hub.health {
            Live if are_all_live && may_replace && plan.replaced.is_empty() => {
                hub.is_replicating && replicas.is_lagging(ordinal) && !replicas.is_required(ordinal)
            }
            // Also if it is updated: `kubectl rollout restart` bypasses the operator.
            Live if has_unreachable_hub || !(0..ordinal).all(is_live) => {
                plan.protected.insert(ordinal);
                false
            }
            // It may be the last live hub, if the fault is discovery's.
            Unreachable if !(0..ordinal).all(is_ready) => {
                plan.protected.insert(ordinal);
                false
            }
            Unreachable => may_replace && has_live_hub && !must_keep_running(&replicas, ordinal),
            Unready => may_replace && !must_keep_running(&replicas, ordinal),
            Failing => is_outdated,
            _ => false,
        };
        if is_replaced {
            plan.replaced.insert(ordinal);
            replicas.remove_hub(ordinal);
        }
    }
    let remaining_hubs = running_hubs.difference(&plan.replaced).copied();
    plan.protected.extend(remaining_hubs.filter(|ordinal| must_keep_running(&replicas, *ordinal)));
    plan
}

/// Returns the ordinals of the hubs whose broker is running and is not shutting down.
pub fn list_running_hubs(hubs: &BTreeMap<u32, HubState>) -> BTreeSet<u32> {
    let running =
        hubs.iter().filter(|(_, hub)| hub.health.is_ready() || hub.health == HubHealth::Unready);
    running.map(|(ordinal, _)| *ordinal).collect()
}

/// Classifies a hub's `pod`. Without `convergence`, a ready pod counts as live.
pub fn get_hub_health(pod: &Pod, convergence: Option<&Convergence>) -> HubHealth {
    if pod.metadata.deletion_timestamp.is_some() {
        return HubHealth::Terminating;
    }
    let Some(status) =
        pod.status.as_ref().filter(|status| status.phase.as_deref() == Some("Running"))
    else {
        return HubHealth::Failing;
    };
    let is_ready = status
        .conditions
        .iter()
        .flatten()
        .any(|condition| condition.type_ == "Ready" && condition.status == "True");
    let is_crash_looping = (status.container_statuses.iter().flatten())
        .filter_map(|container| container.state.as_ref()?.waiting.as_ref()?.reason.as_deref())
        .any(|reason| reason == "CrashLoopBackOff");
    let is_linked =
        convergence.is_none_or(|convergence| convergence.serving_hubs.contains(&pod.name_any()));
    match is_ready {
        true if is_linked => HubHealth::Live,
        true => HubHealth::Unreachable,
        false if is_crash_looping => HubHealth::Failing,
        false => HubHealth::Unready,
    }
}

#[cfg(test)]
mod tests;
