//! The first and the last record of a shard.

use nsq_peer::ShardRecord;
use nsq_replication::Replica;

use crate::fixture::*;

#[test]
fn empty_shard_commits_only_once_min_in_sync_is_met() {
    let mut leader = create_replica(1, 1, create_placement(3, 3));
    leader.request_bootstrap(false);
    assert_eq!(accept_proposal(&mut leader), create_record(&[1], 2));
    leader.handle_write(1);
    connect_follower(&mut leader, to_member(2));
    report_progress(&mut leader, 2, 1);
    assert_eq!((leader.has_quorum(), leader.watermarks().committed), (false, None));

    assert_membership_change(&mut leader, &[1, 2], 2);
    assert_eq!((leader.has_quorum(), leader.watermarks().committed), (true, Some(1)));
}

#[test]
fn shard_with_data_commits_without_followers() {
    let mut leader = create_replica(1, 1, create_placement(3, 3));
    leader.request_bootstrap(true);
    assert_eq!(accept_proposal(&mut leader), create_record(&[1], 1));
    leader.handle_write(1);
    assert_eq!(leader.watermarks().committed, Some(1));
}

#[test]
fn bootstrap_requires_the_shards_own_hub_and_no_active_record() {
    let mut other_hub = create_replica(1, 0, create_placement(3, 3));
    other_hub.request_bootstrap(true);
    assert_eq!(other_hub.plan_proposal(), None);

    let mut wiped_hub = create_replica(0, 0, create_placement(3, 3));
    wiped_hub.handle_record(&create_record(&[1, 2], 2));
    wiped_hub.request_bootstrap(true);
    assert_eq!(wiped_hub.plan_proposal(), None);
}

#[test]
fn decommissioned_shard_bootstraps_only_with_data() {
    let mut replica = create_replica(2, 2, create_placement(2, 2));
    replica.request_bootstrap(false);
    assert_eq!(replica.plan_proposal(), None);
    replica.request_bootstrap(true);
    assert_eq!(replica.plan_proposal(), Some(create_record(&[2], 1)));
}

#[test]
fn retired_shard_has_no_leader_until_a_scale_up() {
    let mut replica = create_leader(2, create_placement(2, 2), &[2, 1], 1);
    replica.request_retirement();
    assert!(accept_proposal(&mut replica).is_retired());
    assert_eq!(replica.leading_term(), None);
    replica.request_bootstrap(false);
    assert_eq!(replica.plan_proposal(), None);

    replica.handle_placement(create_placement(3, 2));
    replica.request_bootstrap(false);
    let expected = ShardRecord { version: 3, epoch: 3, ..create_record(&[2], 1) };
    assert_eq!(accept_proposal(&mut replica), expected);
    assert_eq!(replica.watermarks().committed, Some(0));
}

#[test]
fn restarted_leader_withdraws_its_retirement_before_it_commits() {
    let mut leader = create_leader(2, create_placement(2, 1), &[2], 1);
    leader.request_retirement();
    assert!(leader.plan_proposal().is_some_and(|proposal| proposal.is_retired()));

    let mut leader = Replica::new(2, 2, leader.stored().clone());
    leader.handle_write(1);
    assert_eq!(leader.watermarks().committed, None);
    assert_membership_change(&mut leader, &[2], 1);
    assert_eq!(leader.watermarks().committed, Some(1));
}

#[test]
fn follower_cannot_retire_the_shard() {
    let mut follower = create_replica(1, 2, create_placement(2, 2));
    follower.handle_record(&create_record(&[2, 1], 1));
    follower.request_retirement();
    assert_eq!(follower.plan_proposal(), None);
}
