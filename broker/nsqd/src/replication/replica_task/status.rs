//! Describes a replica for reports, metrics and the readiness probe.

use nsq_peer::{ReplicaState, ReplicaStatus, ShardRecord};

use super::ReplicaTask;
use crate::worker::CommitGate;

/// The state of a [`ReplicaTask`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskStatus {
    /// `None` if the hub neither has nor should have a replica of the shard.
    pub replica: Option<ReplicaStatus>,
    /// Whether the replica no longer delays the hub's readiness.
    pub is_settled: bool,
}

impl ReplicaTask {
    pub(super) fn publish_status(&self) {
        let (shared, files) = (&self.shared, self.shared.files());
        let (stored, is_in_sync, placement) = shared.with_replica(|replica| {
            (replica.stored().clone(), replica.is_in_sync(), replica.placement())
        });
        let leadership = self.term.as_ref().map(|term| &term.leadership);
        let state = match leadership {
            Some(leadership) if leadership.has_quorum() => ReplicaState::Leading,
            Some(_) => ReplicaState::LeadingWithoutQuorum,
            None if is_in_sync => ReplicaState::InSync,
            None if self.session.is_some() => ReplicaState::CatchingUp,
            None => ReplicaState::OutOfSync,
        };
        let (ordinal, shard, error) = (shared.hub().ordinal(), shared.shard(), shared.error());
        let is_desired = placement
            .is_some_and(|placement| placement.iter_replica_hubs(shard).any(|hub| hub == ordinal));
        // A rebuild of lost records must not omit a retired one, whose version a new shard continues.
        let is_retired = stored.record.as_ref().is_some_and(ShardRecord::is_retired);
        // A hub's clients are served by its own shard, so following that one is not enough.
        let is_following = is_in_sync && stored.data_term == Some(stored.term) && shard != ordinal;
        let is_settled = leadership.map_or(is_following, |leadership| leadership.is_open())
            || error.is_some()
            || self.leader_detector.is_timed_out();
        let replica =
            (is_desired || is_retired || is_in_sync || !files.is_empty()).then(|| ReplicaStatus {
                shard,
                id: stored.id,
                state,
                record: stored.record,
                stored_bytes: files.stored_bytes(),
                last_in_sync_time: shared.last_in_sync_time().filter(|_| !is_in_sync),
                follower_lag_bytes: leadership
                    .map(|leadership| leadership.follower_lag_bytes())
                    .unwrap_or_default(),
                error,
            });
        let status = TaskStatus { replica, is_settled };
        self.status.send_if_modified(|old| std::mem::replace(old, status.clone()) != status);
    }
}
