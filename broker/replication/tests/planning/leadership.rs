//! Promotions, and the choice of a successor.

use nsq_peer::{ReplicaId, ShardRecord};

use crate::fixture::*;

/// Returns the record that follows [`create_record`] when the first of `hubs` is promoted.
fn create_promotion(hubs: &[u32], min_in_sync: u32) -> ShardRecord {
    ShardRecord { version: 2, epoch: 2, ..create_record(hubs, min_in_sync) }
}

#[test]
fn promotion_removes_the_old_leader_unless_it_is_kept_or_required() {
    for (hubs, keeps_leader, expected) in [
        (&[0, 1, 2][..], false, &[1, 2][..]),
        (&[0, 1, 2], true, &[1, 0, 2]),
        (&[0, 1], false, &[1, 0]),
    ] {
        let mut follower = create_replica(1, 0, create_placement(3, 3));
        follower.handle_record(&create_record(hubs, 2));
        follower.request_promotion(keeps_leader);
        assert_eq!(accept_proposal(&mut follower), create_promotion(expected, 2));
        assert_eq!(follower.leading_term().map(|term| term.epoch), Some(2));
    }
}

#[test]
fn out_of_sync_replica_is_promoted_only_by_force_at_the_current_version() {
    let mut follower = create_replica(2, 0, create_placement(3, 3));
    follower.handle_record(&create_record(&[0, 1], 2));
    follower.request_promotion(false);
    follower.force_promotion(2);
    assert_eq!(follower.plan_proposal(), None);
    follower.force_promotion(1);
    assert_eq!(accept_proposal(&mut follower), create_promotion(&[2], 1));
}

#[test]
fn wiped_sole_replica_restarts_the_shard_only_at_replication_factor_1() {
    for (replication_factor, expected) in [(1, Some(create_promotion(&[0], 1))), (2, None)] {
        let mut replica = create_replica(0, 0, create_placement(2, replication_factor));
        let in_sync = [(0, ReplicaId(7))].into();
        replica.handle_record(&ShardRecord { in_sync, ..create_record(&[0], 1) });
        assert_eq!(replica.leading_term(), None);
        replica.request_promotion(false);
        assert_eq!(replica.plan_proposal(), expected);
    }
}

#[test]
fn sole_replica_commits_alone_and_has_no_successor() {
    let mut leader = create_leader(1, create_placement(3, 1), &[1], 1);
    leader.handle_write(3);
    assert_eq!(leader.watermarks().committed, Some(3));
    assert!(leader.list_follower_hubs().is_empty());
    assert_eq!((leader.find_successor(), leader.plan_proposal()), (None, None));
}

#[test]
fn successor_is_the_shards_own_hub_and_otherwise_the_next_one() {
    for (shard, hubs, expected) in
        [(0, [0, 1, 2], 1), (1, [1, 0, 2], 2), (2, [2, 0, 1], 0), (2, [0, 1, 2], 2)]
    {
        let leader = create_leader(shard, create_placement(3, 3), &hubs, 2);
        assert_eq!(leader.find_successor(), Some(expected), "shard {shard}, leader {}", hubs[0]);
    }
}

#[test]
fn successor_is_responsive_reconciled_and_in_sync() {
    let mut leader = create_leader(0, create_placement(3, 3), &[0, 1, 2], 2);
    leader.set_responsive(1, false);
    assert_eq!(leader.find_successor(), Some(2));
    leader.begin_session(to_member(2));
    assert_eq!(leader.find_successor(), None);
    connect_follower(&mut leader, (2, ReplicaId(7)));
    assert_eq!(leader.find_successor(), None);
}

#[test]
fn leader_and_candidate_keep_their_ids() {
    let mut replica = create_replica(1, 0, create_placement(2, 2));
    replica.handle_record(&create_record(&[0, 1], 1));
    replica.request_promotion(false);
    assert!(!replica.replace_id(ReplicaId(7)));
    accept_proposal(&mut replica);
    assert!(!replica.replace_id(ReplicaId(7)));
    assert!(replica.is_in_sync());
}
