//! The actions between the hubs and the arbiter.

use std::sync::Arc;

use nsq_replication::Replica;

use super::Cluster;
use crate::config::{Config, InjectedBug};
use crate::hub::Hub;

impl Cluster {
    pub(super) fn send_proposal(&mut self, config: &Config, hub: u32) {
        let proposal = if config.has_bug(InjectedBug::LateWaitSetExpansion) {
            Replica::clone(&self.get_hub(hub).replica).plan_proposal()
        } else {
            self.update_replica(hub, Replica::plan_proposal)
        };
        let Some(proposal) = proposal else { return };
        if config.has_bug(InjectedBug::EarlyWaitSetShrink)
            && self.get_hub(hub).replica.record().is_some_and(|record| {
                proposal.epoch == record.epoch && proposal.in_sync.len() < record.in_sync.len()
            })
        {
            self.update_replica(hub, |replica| replica.handle_record(&proposal));
        }
        Arc::make_mut(&mut self.arbiter).add_proposal(proposal);
        self.remove_rejected_proposals(config);
    }

    pub(super) fn request_promotion(&mut self, config: &Config, hub: u32, keeps_leader: bool) {
        if config.is_reduced
            && let Some(record) = self.arbiter.current_record()
        {
            self.deliver_record(hub, record.version);
        }
        self.update_replica(hub, |replica| replica.request_promotion(keeps_leader));
        self.send_proposal(config, hub);
    }

    pub(super) fn accept_proposal(&mut self, config: &Config, index: usize) {
        let proposal = &self.arbiter.proposals()[index];
        if let Some(record) = self.arbiter.current_record() {
            self.history.has_expanded |=
                proposal.in_sync.iter().any(|(hub, id)| !record.contains(*hub, *id));
            self.history.has_shrunk |=
                proposal.epoch == record.epoch && proposal.in_sync.len() < record.in_sync.len();
        }
        Arc::make_mut(&mut self.arbiter).accept_proposal(index);
        self.budget.records -= 1;
        self.remove_rejected_proposals(config);
    }

    pub(super) fn deliver_record(&mut self, hub: u32, version: u64) {
        let arbiter = Arc::clone(&self.arbiter);
        let record = arbiter.records().iter().find(|record| record.version == version);
        let record = record.expect("the action names a retained version");
        self.update_replica(hub, |replica| replica.handle_record(record));
    }

    /// Drops the superseded records that are new to no hub, which merges equivalent states.
    pub(super) fn remove_known_records(&mut self) {
        let version = self.hubs.iter().map(Hub::get_known_version).min().unwrap_or(0);
        if matches!(self.arbiter.records(), [oldest, _, ..] if oldest.version <= version) {
            Arc::make_mut(&mut self.arbiter).remove_records_through(version);
        }
    }

    /// Keeps only the proposals that the arbiter can still accept.
    fn remove_rejected_proposals(&mut self, config: &Config) {
        let arbiter = Arc::make_mut(&mut self.arbiter);
        if self.budget.records == 0 {
            arbiter.clear_proposals();
        } else if config.has_bug(InjectedBug::RetryAfterConflict) {
            arbiter.rebase_promotions();
        }
        arbiter.remove_conflicting_proposals();
    }
}
