//! The operations of a leader. On a follower they have no effect.

use std::collections::BTreeSet;

use nsq_peer::{ShardRecord, Term};

use super::Replica;
use crate::leader::Leader;
use crate::record_planner::{plan_membership, plan_retirement};
use crate::{Member, Progress, StoredState, Watermarks};

impl Replica {
    /// The term that this replica leads.
    pub fn leading_term(&self) -> Option<Term> {
        self.leader.as_ref().map(|_| self.stored.term)
    }

    /// Starts a new term if the record names this replica as the leader. Sequence numbers and the
    /// followers' progress start again.
    pub fn restart_term(&mut self) {
        let record = self.record().filter(|record| record.leader == self.hub && self.is_in_sync());
        self.leader = record.map(Leader::new);
        self.stored.term.restart_count += u64::from(self.leader.is_some());
        self.update_leader(|_| ());
    }

    /// How far the followers have replicated this term's writes. The leader's own fsync is separate.
    pub fn watermarks(&self) -> Watermarks {
        self.leader.as_ref().map(Leader::watermarks).unwrap_or_default()
    }

    /// Records that the leader has written everything up to `sequence`.
    pub fn handle_write(&mut self, sequence: u64) {
        self.update_leader(|leader| leader.set_last_sequence(sequence));
    }

    /// Records a new stream to `member`, which has accepted the term. Returns whether it may be in
    /// sync, in which case its files must stay fit for a promotion throughout.
    pub fn begin_session(&mut self, member: Member) -> bool {
        self.update_leader(|leader| leader.begin_session(member));
        self.iter_wait_set().any(|other| other == member)
    }

    /// Records an acknowledgement on the current stream to `hub`.
    pub fn handle_progress(&mut self, hub: u32, progress: Progress) {
        self.update_leader(|leader| leader.set_progress(hub, progress));
    }

    /// Records the end of the stream to `hub`.
    pub fn end_session(&mut self, hub: u32) {
        self.update_leader(|leader| leader.end_session(hub));
    }

    /// Sets whether the follower on `hub` keeps up, and so belongs in the in-sync set.
    pub fn set_responsive(&mut self, hub: u32, is_responsive: bool) {
        self.update_leader(|leader| leader.set_responsive(hub, is_responsive));
    }

    /// Whether the follower on `hub` keeps up.
    pub fn is_responsive(&self, hub: u32) -> bool {
        self.leader.as_ref().is_some_and(|leader| leader.is_responsive(hub))
    }

    /// Iterates over the followers that are in sync or may become so without the leader's knowledge.
    /// A follower may appear twice.
    pub fn iter_wait_set(&self) -> impl Iterator<Item = Member> {
        iter_wait_set(&self.stored, self.hub)
    }

    /// Returns the hubs to which the leader must stream.
    pub fn list_follower_hubs(&self) -> BTreeSet<u32> {
        let desired =
            self.placement.iter().flat_map(|placement| placement.iter_replica_hubs(self.shard));
        let hubs = self.iter_wait_set().map(|(hub, _)| hub).chain(desired);
        hubs.filter(|hub| *hub != self.hub).collect()
    }

    /// Whether the files of `member` match the leader's, apart from recent writes.
    pub fn is_reconciled(&self, member: Member) -> bool {
        self.leader.as_ref().is_some_and(|leader| leader.get_progress(member).is_some())
    }

    /// Whether the whole wait set [is reconciled](Self::is_reconciled).
    pub fn are_followers_reconciled(&self) -> bool {
        self.iter_wait_set().all(|member| self.is_reconciled(member))
    }

    /// Whether commits can complete, now or once the unhealthy followers are removed.
    pub fn has_quorum(&self) -> bool {
        self.record().zip(self.leader.as_ref()).is_some_and(|(record, leader)| {
            let members = record.in_sync.iter().map(|(hub, id)| (*hub, *id));
            members.filter(|member| leader.is_healthy(*member)).count()
                >= record.min_in_sync as usize
        })
    }

    /// Returns the hub that should take over in a planned handover: the shard's own, or else any
    /// other that is in sync and connected.
    pub fn find_successor(&self) -> Option<u32> {
        let (record, leader) = self.record().zip(self.leader.as_ref())?;
        let members = record.in_sync.iter().map(|(hub, id)| (*hub, *id));
        let candidates =
            members.filter(|member| leader.is_healthy(*member) && self.is_reconciled(*member));
        // The order rotates with the shard, which spreads a hub's shards over the others.
        candidates.map(|(hub, _)| hub).min_by_key(|hub| hub.wrapping_sub(self.shard))
    }

    /// Asks for a new version of the unchanged record, whose arrival shows that the arbiter works.
    pub fn request_new_version(&mut self) {
        self.request_as_leader(|record| ShardRecord {
            version: record.version + 1,
            ..record.clone()
        });
    }

    /// Asks to end the shard, which must have no messages. No further write commits meanwhile.
    pub fn request_retirement(&mut self) {
        self.request_as_leader(plan_retirement);
        self.stored.is_retiring |= self.leader.is_some();
    }

    /// Returns the next record, if the in-sync set should change or an earlier proposal must be
    /// withdrawn. Commits wait for its new members from now on.
    pub(super) fn plan_membership_change(&mut self) -> Option<ShardRecord> {
        let (record, leader) = self.stored.record.as_ref().zip(self.leader.as_ref())?;
        let next = plan_membership(record, self.shard, leader, self.placement);
        let members = next.in_sync.iter().map(|(hub, id)| (*hub, *id));
        self.stored.proposed.extend(members.filter(|(hub, id)| !record.contains(*hub, *id)));
        let is_unchanged =
            (&next.in_sync, next.min_in_sync) == (&record.in_sync, record.min_in_sync);
        let must_withdraw = !self.stored.proposed.is_empty() || self.stored.is_retiring;
        (!is_unchanged || must_withdraw).then_some(next)
    }

    /// Applies `update` to the leader's state, and then advances its watermarks.
    pub(super) fn update_leader(&mut self, update: impl FnOnce(&mut Leader)) {
        if let Some((leader, record)) = self.leader.as_mut().zip(self.stored.record.as_ref()) {
            update(leader);
            let may_commit =
                record.in_sync.len() >= record.min_in_sync as usize && !self.stored.is_retiring;
            leader.advance(may_commit.then(|| iter_wait_set(&self.stored, self.hub)));
        }
    }

    fn request_as_leader(&mut self, plan: impl FnOnce(&ShardRecord) -> ShardRecord) {
        if self.leader.is_some() {
            self.request = self.record().map(plan);
        }
    }
}

fn iter_wait_set(stored: &StoredState, own_hub: u32) -> impl Iterator<Item = Member> {
    let in_sync = stored.record.iter().flat_map(|record| &record.in_sync);
    let members = in_sync.map(|(hub, id)| (*hub, *id)).chain(stored.proposed.iter().copied());
    members.filter(move |(hub, _)| *hub != own_hub)
}
