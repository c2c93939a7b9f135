//! The rule by which an arbiter accepts or rejects a proposed [`ShardRecord`].

use std::collections::BTreeMap;

use crate::ShardRecord;

/// The records of a cluster, by shard.
pub type ShardRecords = BTreeMap<u32, ShardRecord>;

/// Why an arbiter has rejected a proposal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProposalError {
    /// Another proposal has won, or this one was already accepted.
    #[error("version {proposed} does not follow the stored version {stored}")]
    VersionConflict { stored: u64, proposed: u64 },
    #[error("epoch {proposed} is invalid after epoch {stored}: only a promotion raises it, by 1")]
    InvalidEpoch { stored: u64, proposed: u64 },
    #[error("the leader, hub {leader}, is not in the in-sync set")]
    LeaderNotInSync { leader: u32 },
    #[error("minInSync is 0, and must be at least 1")]
    ZeroMinInSync,
}

impl ShardRecord {
    /// Checks that this record may replace `stored`, which is `None` for a shard without a record.
    pub fn check_successor_of(&self, stored: Option<&Self>) -> Result<(), ProposalError> {
        let (version, epoch) = stored.map_or((0, 0), |stored| (stored.version, stored.epoch));
        if self.version.checked_sub(1) != Some(version) {
            return Err(ProposalError::VersionConflict { stored: version, proposed: self.version });
        }
        let keeps_leader =
            stored.is_some_and(|stored| stored.leader == self.leader && !stored.is_retired());
        match self.epoch.checked_sub(epoch) {
            Some(1) => {}
            Some(0) if keeps_leader => {}
            _ => return Err(ProposalError::InvalidEpoch { stored: epoch, proposed: self.epoch }),
        }
        if !self.is_retired() && !self.in_sync.contains_key(&self.leader) {
            return Err(ProposalError::LeaderNotInSync { leader: self.leader });
        }
        if self.min_in_sync == 0 {
            return Err(ProposalError::ZeroMinInSync);
        }
        Ok(())
    }
}

/// Stores `record` for `shard` if it is a valid successor of the one in `records`.
pub fn apply_proposal(
    records: &mut ShardRecords,
    shard: u32,
    record: &ShardRecord,
) -> Result<(), ProposalError> {
    record.check_successor_of(records.get(&shard))?;
    records.insert(shard, record.clone());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::ProposalError::*;
    use super::*;
    use crate::ReplicaId;

    fn create_record(version: u64, epoch: u64, leader: u32, hubs: &[u32]) -> ShardRecord {
        let in_sync = hubs.iter().map(|hub| (*hub, ReplicaId(7))).collect();
        ShardRecord { version, epoch, leader, in_sync, min_in_sync: 1 }
    }

    #[test]
    fn accepts_bootstrap_expansion_promotion_retirement_and_restart() {
        let mut records = ShardRecords::new();
        for record in [
            ShardRecord { min_in_sync: 2, ..create_record(1, 1, 0, &[0]) },
            create_record(2, 1, 0, &[0, 1]),
            create_record(3, 2, 1, &[1]),
            create_record(4, 3, 1, &[]),
            create_record(5, 4, 0, &[0]),
        ] {
            assert_eq!(apply_proposal(&mut records, 0, &record), Ok(()));
            assert_eq!(records[&0], record);
        }
    }

    #[test]
    fn rejected_proposal_changes_nothing() {
        let stored = ShardRecords::from([(0, create_record(5, 2, 0, &[0, 1]))]);
        let without_minimum = ShardRecord { min_in_sync: 0, ..create_record(6, 2, 0, &[0]) };
        for (shard, record, expected) in [
            (0, create_record(5, 3, 1, &[1]), VersionConflict { stored: 5, proposed: 5 }),
            (0, create_record(7, 2, 0, &[0]), VersionConflict { stored: 5, proposed: 7 }),
            (1, create_record(6, 2, 0, &[0]), VersionConflict { stored: 0, proposed: 6 }),
            (1, create_record(0, 1, 1, &[1]), VersionConflict { stored: 0, proposed: 0 }),
            (1, create_record(1, 0, 1, &[1]), InvalidEpoch { stored: 0, proposed: 0 }),
            (0, create_record(6, 2, 1, &[1]), InvalidEpoch { stored: 2, proposed: 2 }),
            (0, create_record(6, 1, 0, &[0]), InvalidEpoch { stored: 2, proposed: 1 }),
            (0, create_record(6, 4, 1, &[1]), InvalidEpoch { stored: 2, proposed: 4 }),
            (0, create_record(6, 2, 0, &[1]), LeaderNotInSync { leader: 0 }),
            (0, without_minimum, ZeroMinInSync),
        ] {
            let mut records = stored.clone();
            assert_eq!(apply_proposal(&mut records, shard, &record), Err(expected));
            assert_eq!(records, stored);
        }
    }
}
