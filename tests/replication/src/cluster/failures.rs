//! The failures of a hub. It restarts at once, since being down equals taking no step.

use std::sync::Arc;

use nsq_peer::ReplicaId;
use nsq_replication::{Replica, StoredState};

use super::Cluster;
use crate::action::Failure;
use crate::config::{Config, InjectedBug, MAX_HUB_COUNT};
use crate::hub::start_replica;
use crate::write_set::WriteSet;

impl Cluster {
    pub(super) fn inject_failure(&mut self, config: &Config, ordinal: u32, failure: Failure) {
        let hub = self.get_hub_mut(ordinal);
        let mut stored = hub.replica.stored().clone();
        // A hub's ids are congruent to its ordinal, so they are unique in the cluster.
        let new_id = ReplicaId(stored.id.0 + MAX_HUB_COUNT as u64);
        match failure {
            Failure::Crash => {}
            Failure::PowerCut => hub.files = hub.durable_files,
            Failure::WipeVolume => {
                let keeps_id = config.has_bug(InjectedBug::OrdinalAsReplicaId);
                stored = StoredState::new(if keeps_id { stored.id } else { new_id });
                hub.replace_files(WriteSet::default());
            }
            Failure::ReplaceId => {
                if Arc::make_mut(&mut hub.replica).replace_id(new_id) {
                    hub.replace_files(WriteSet::default());
                    hub.stream = None;
                }
                return;
            }
            Failure::RestartTerm => return self.update_replica(ordinal, Replica::restart_term),
        }
        if config.has_bug(InjectedBug::WaitSetNotStored) {
            stored.proposed.clear();
        }
        hub.replica = Arc::new(start_replica(ordinal, stored, config.placement));
        self.reset_role(ordinal);
    }
}
