//! Decides how many hubs a node drain may evict.
//!
//! A hub stays ready when its replicas fall out of sync, so a budget of one pod is not enough.

use std::collections::BTreeMap;

use nsq_discovery::overview::ShardSummary;

use super::in_sync_replicas::InSyncReplicas;
use super::rollout::{HubState, list_running_hubs};

/// What a PodDisruptionBudget allows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum EvictionLimit {
    /// Any unready pod, or one ready pod if all are ready.
    #[default]
    OneReadyPod,
    UnreadyPods,
    NoPod,
}

/// Returns the limit under which no eviction stops a hub that a shard depends on. A shard that
/// should have one replica sets no limit, since it would block every drain.
pub fn plan_eviction_limit(
    hubs: &BTreeMap<u32, HubState>,
    shards: &[ShardSummary],
) -> EvictionLimit {
    let replicas = InSyncReplicas::new(shards, list_running_hubs(hubs));
    let mut required_hubs = (hubs.iter())
        .filter(|(ordinal, _)| {
            replicas.is_required(**ordinal) || replicas.has_last_replica(**ordinal)
        })
        .peekable();
    if required_hubs.peek().is_none() {
        EvictionLimit::OneReadyPod
    } else if required_hubs.all(|(_, hub)| hub.health.is_ready()) {
        EvictionLimit::UnreadyPods
    } else {
        EvictionLimit::NoPod
    }
}

#[cfg(test)]
mod tests {
    use super::EvictionLimit::*;
    use super::*;
    use crate::decisions::in_sync_replicas::create_shards;
    use crate::decisions::rollout::HubHealth::{self, *};

    fn plan_limit(healths: &[HubHealth], layouts: &[&str]) -> EvictionLimit {
        let states = healths.iter().map(|health| HubState::example(*health, Some(true)));
        plan_eviction_limit(&(0..).zip(states).collect(), &create_shards(layouts))
    }

    #[test]
    fn one_hub_may_be_evicted_while_every_desired_replica_is_in_sync() {
        assert_eq!(plan_limit(&[Live, Live], &["LS", "SL"]), OneReadyPod);
        assert_eq!(plan_limit(&[Live, Live], &["L.", ".L"]), OneReadyPod);
        assert_eq!(plan_limit(&[Live], &["L"]), OneReadyPod);
    }

    #[test]
    fn ready_hub_that_is_out_of_sync_blocks_evictions() {
        assert_eq!(plan_limit(&[Live, Live], &["Lc", "SL"]), UnreadyPods);
        assert_eq!(plan_limit(&[Live, Live], &["Lf", "SL"]), UnreadyPods);
        assert_eq!(plan_limit(&[Live, Live, Live], &["LSc", "SLS", "SSL"]), UnreadyPods);
    }

    #[test]
    fn unready_hub_is_evicted_unless_a_shard_depends_on_it() {
        assert_eq!(plan_limit(&[Live, Unready], &["Lc", "Lc"]), UnreadyPods);
        assert_eq!(plan_limit(&[Live, Unready], &["Lc", "cL"]), NoPod);
        assert_eq!(plan_limit(&[Live, Failing], &["L-", "c?"]), NoPod);
    }
}
