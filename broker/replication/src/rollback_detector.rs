use nsq_peer::{CommitMark, Term};
use serde::{Deserialize, Serialize};

/// Detects that a leader's volume was rolled back in place, which keeps its replica id.
///
/// A rollback needs a new pod, and looks like a power failure to the replica itself. So in a new pod
/// it leads only if no in-sync follower knows of a later commit. The marks trail the commits, and a
/// false positive only causes a handover.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct RollbackDetector {
    commit_mark: CommitMark,
    /// The replica has not reconciled with another since its pod was created.
    may_be_rolled_back: bool,
}

impl RollbackDetector {
    /// The last commit that the replica is known to have.
    pub fn commit_mark(self) -> CommitMark {
        self.commit_mark
    }

    /// Whether the replica, as leader, must compare marks before it changes a follower's files.
    pub fn may_be_rolled_back(self) -> bool {
        self.may_be_rolled_back
    }

    /// Records that a new pod has mounted the volume.
    pub fn handle_new_pod(&mut self) {
        self.may_be_rolled_back = true;
    }

    /// Records that the files have reconciled in `term`: with its leader, or as that with all followers.
    pub fn handle_reconciliation(&mut self, term: Term) {
        self.may_be_rolled_back = false;
        self.handle_commit(CommitMark { term, sequence: 0 });
    }

    /// Records a commit. The replica must be in sync.
    pub fn handle_commit(&mut self, commit_mark: CommitMark) {
        if !self.may_be_rolled_back {
            self.commit_mark = self.commit_mark.max(commit_mark);
        }
    }

    /// Whether an in-sync follower with `follower_mark` must lead instead of this replica.
    pub fn is_behind(self, follower_mark: CommitMark) -> bool {
        self.may_be_rolled_back && self.commit_mark < follower_mark
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_mark(epoch: u64, sequence: u64) -> CommitMark {
        CommitMark { term: Term { epoch, restart_count: 1 }, sequence }
    }

    #[test]
    fn replica_is_behind_only_between_a_new_pod_and_a_reconciliation() {
        let (mut detector, mark) = (RollbackDetector::default(), create_mark(1, 5));
        let follower_marks = [mark, create_mark(1, 6), create_mark(2, 0)];
        let compare =
            |detector: RollbackDetector| follower_marks.map(|mark| detector.is_behind(mark));
        [mark, create_mark(1, 4)].into_iter().for_each(|mark| detector.handle_commit(mark));
        assert_eq!(compare(detector), [false; 3]);

        detector.handle_new_pod();
        detector.handle_commit(create_mark(1, 9));
        assert_eq!(compare(detector), [false, true, true]);

        detector.handle_reconciliation(mark.term);
        assert_eq!((compare(detector), detector.commit_mark()), ([false; 3], mark));
    }
}
