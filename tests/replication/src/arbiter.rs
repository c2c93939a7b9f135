//! The store of the shard's record, and the network between it and the hubs.

use nsq_peer::{ProposalError, ShardRecord};

/// Accepted records and proposals in transit. Either may arrive late, repeatedly or never.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Arbiter {
    /// The current record, preceded by the older ones that some hub has yet to learn.
    records: Vec<ShardRecord>,
    /// Sorted, so that the order of sending does not distinguish states.
    proposals: Vec<ShardRecord>,
}

impl Arbiter {
    pub fn current_record(&self) -> Option<&ShardRecord> {
        self.records.last()
    }

    pub fn records(&self) -> &[ShardRecord] {
        &self.records
    }

    pub fn proposals(&self) -> &[ShardRecord] {
        &self.proposals
    }

    pub fn add_proposal(&mut self, proposal: ShardRecord) {
        if !self.proposals.contains(&proposal) {
            self.proposals.push(proposal);
            self.proposals.sort_by_cached_key(|proposal| {
                (
                    proposal.version,
                    proposal.epoch,
                    proposal.leader,
                    proposal.min_in_sync,
                    proposal.in_sync.clone(),
                )
            });
        }
    }

    /// Makes the proposal at `index` the current record.
    pub fn accept_proposal(&mut self, index: usize) {
        self.records.push(self.proposals.remove(index));
    }

    /// Drops the proposals that have lost their compare-and-swap. No other rejection may occur.
    pub fn remove_conflicting_proposals(&mut self) {
        self.proposals.retain(|proposal| match proposal.check_successor_of(self.records.last()) {
            Ok(()) => true,
            Err(ProposalError::VersionConflict { .. }) => false,
            Err(error) => panic!("the arbiter rejects {proposal:?}: {error}"),
        });
    }

    /// Gives each promotion the version and epoch that follow the current record.
    pub fn rebase_promotions(&mut self) {
        let Some(current) = self.records.last() else { return };
        for proposal in
            self.proposals.iter_mut().filter(|proposal| proposal.leader != current.leader)
        {
            (proposal.version, proposal.epoch) = (current.version + 1, current.epoch + 1);
        }
    }

    pub fn clear_proposals(&mut self) {
        self.proposals.clear();
    }

    /// Drops the superseded records up to `version`.
    pub fn remove_records_through(&mut self, version: u64) {
        let current_version = self.current_record().map_or(0, |record| record.version);
        self.records.retain(|record| record.version > version || record.version == current_version);
    }
}
