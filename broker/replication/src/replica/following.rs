//! The operations of a follower.

use nsq_peer::{ReplicaId, ShardRecord, Term};

use super::Replica;
use crate::record_planner::plan_promotion;

impl Replica {
    /// Handles a request from a leader that knows `record`. Returns false if its `term` is over.
    pub fn accept_leader(&mut self, term: Term, record: &ShardRecord) -> bool {
        self.handle_record(record);
        let is_accepted = self.leader.is_none() && term >= self.stored.term;
        if is_accepted {
            self.stored.term = term;
        }
        is_accepted
    }

    /// Records that the leader of the stored term may now change the files.
    pub fn begin_reconciliation(&mut self) {
        self.stored.data_term.take_if(|term| *term != self.stored.term);
    }

    /// Records that the files now derive from the writes of `term`, if that is still the stored one.
    pub fn set_data_term(&mut self, term: Term) {
        if term == self.stored.term {
            self.stored.data_term = Some(term);
        }
    }

    /// Asks to replace the leader, if this replica is in sync. With `keeps_leader`, the old leader
    /// stays in sync.
    pub fn request_promotion(&mut self, keeps_leader: bool) {
        let Some(record) = self.record().filter(|_| self.leader.is_none()) else { return };
        if self.is_in_sync() {
            self.request = Some(plan_promotion(record, self.hub, keeps_leader));
        } else if record.in_sync.keys().eq([&self.hub])
            && self.placement.is_some_and(|placement| placement.replication_factor == 1)
        {
            // This volume has replaced the only copy, so there is no replica to choose instead.
            self.force_promotion(record.version);
        }
    }

    /// Stops repeating a promotion, because the leader has responded. It may still succeed.
    pub fn cancel_promotion(&mut self) {
        self.request = None;
    }

    /// Makes this follower a new replica, before its files are deleted. Returns false, and changes
    /// nothing, if it leads or has asked to.
    pub fn replace_id(&mut self, id: ReplicaId) -> bool {
        let is_follower = self.leader.is_none() && self.request.is_none();
        if is_follower {
            self.stored.replace_id(id);
        }
        is_follower
    }

    /// Whether the placement has no replica of the shard on this hub, and those that it has are all
    /// in sync without this one.
    pub fn is_surplus(&self) -> bool {
        self.record().zip(self.placement).is_some_and(|(record, placement)| {
            !record.in_sync.contains_key(&self.hub)
                && placement
                    .iter_replica_hubs(self.shard)
                    .all(|hub| record.in_sync.contains_key(&hub))
        })
    }
}
