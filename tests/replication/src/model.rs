//! The initial state and the properties that stateright checks.

use nsq_peer::ShardRecord;
use stateright::{Model, Property};

use crate::action::{Action, list_actions};
use crate::cluster::{Cluster, History};
use crate::config::Config;
use crate::hub::Hub;

pub const IN_SYNC_DURABILITY: &str = "each in-sync replica has fsynced every acknowledged write";
const LEADER_COMPLETENESS: &str = "the leader of the newest epoch has every acknowledged write";
const EMPTY_RETIREMENT: &str = "a retired shard has no acknowledged write";
const UNIQUE_LEADER: &str = "a term has one leader, and starts once";

pub const SAFETY_PROPERTIES: [&str; 4] =
    [IN_SYNC_DURABILITY, LEADER_COMPLETENESS, EMPTY_RETIREMENT, UNIQUE_LEADER];

pub const SHRINK: &str = "the in-sync set shrinks, and a write commits without some hub";
pub const EXPANSION: &str = "a replica joins the in-sync set, which has an acknowledged write";
pub const FAILOVER: &str = "a new leader inherits an acknowledged write";
pub const COMMIT_AFTER_FAILOVER: &str = "a new leader commits a write of its own";
pub const RETIREMENT: &str = "the shard retires";

impl Model for Config {
    type State = Cluster;
    type Action = Action;

    fn init_states(&self) -> Vec<Cluster> {
        let mut cluster = Cluster::new(self);
        while self.starts_in_sync
            && let Some(next) = run_setup_step(self, &cluster)
        {
            cluster = next;
        }
        cluster.reset_bounds(self.budget);
        vec![cluster]
    }

    fn actions(&self, cluster: &Cluster, actions: &mut Vec<Action>) {
        list_actions(self, cluster, actions);
    }

    fn next_state(&self, cluster: &Cluster, action: Action) -> Option<Cluster> {
        cluster.apply_action(self, action)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(IN_SYNC_DURABILITY, |_, cluster: &Cluster| {
                let Some(record) = cluster.arbiter().current_record() else { return true };
                cluster.iter_hubs().all(|(ordinal, hub)| {
                    !record.contains(ordinal, hub.replica.stored().id)
                        || hub.durable_files.is_superset(cluster.history().acked_writes)
                })
            }),
            Property::always(LEADER_COMPLETENESS, |_, cluster: &Cluster| {
                find_newest_leader(cluster)
                    .is_none_or(|(_, hub)| hub.files.is_superset(cluster.history().acked_writes))
            }),
            Property::always(EMPTY_RETIREMENT, |_, cluster: &Cluster| {
                !is_retired(cluster) || cluster.history().acked_writes.is_empty()
            }),
            Property::always(UNIQUE_LEADER, |_, cluster: &Cluster| {
                let iter_epochs =
                    || cluster.iter_hubs().filter_map(|(_, hub)| Some(hub.last_led_term?.epoch));
                !cluster.history().has_reused_term
                    && iter_epochs()
                        .all(|epoch| iter_epochs().filter(|other| *other == epoch).count() == 1)
            }),
            Property::sometimes(RETIREMENT, |_, cluster: &Cluster| is_retired(cluster)),
            Property::sometimes(SHRINK, |config: &Config, cluster: &Cluster| {
                let History { has_shrunk, acked_writes, .. } = cluster.history();
                let mut initial_hubs =
                    cluster.iter_hubs().take(config.placement.hub_count as usize);
                has_shrunk && initial_hubs.any(|(_, hub)| !hub.files.is_superset(acked_writes))
            }),
            Property::sometimes(EXPANSION, |_, cluster: &Cluster| {
                cluster.history().has_expanded && !cluster.history().acked_writes.is_empty()
            }),
            Property::sometimes(FAILOVER, |_, cluster: &Cluster| {
                matches!(find_newest_leader(cluster), Some((2.., hub))
                    if hub.inherited_count > 0 && !cluster.history().acked_writes.is_empty())
            }),
            Property::sometimes(COMMIT_AFTER_FAILOVER, |_, cluster: &Cluster| {
                matches!(find_newest_leader(cluster), Some((2.., hub))
                    if hub.get_committed_writes().len() > hub.inherited_count)
            }),
        ]
    }
}

/// Applies the first action that brings the shard closer to having all replicas in sync.
fn run_setup_step(config: &Config, cluster: &Cluster) -> Option<Cluster> {
    let mut actions = Vec::new();
    list_actions(config, cluster, &mut actions);
    actions.retain(|action| {
        !action.is_timeout(cluster)
            && !matches!(
                action,
                Action::Write(_)
                    | Action::Fail(..)
                    | Action::CancelPromotion(_)
                    | Action::RequestRetirement(_)
                    | Action::LearnPlacement(_)
            )
    });
    actions.into_iter().find_map(|action| cluster.apply_action(config, action))
}

fn is_retired(cluster: &Cluster) -> bool {
    cluster.arbiter().current_record().is_some_and(ShardRecord::is_retired)
}

/// Returns the epoch of the arbiter's record and the hub that leads it, if one does.
fn find_newest_leader(cluster: &Cluster) -> Option<(u64, &Hub)> {
    let epoch = cluster.arbiter().current_record()?.epoch;
    let mut hubs = cluster.iter_hubs().map(|(_, hub)| hub);
    Some((
        epoch,
        hubs.find(|hub| hub.replica.leading_term().is_some_and(|term| term.epoch == epoch))?,
    ))
}
