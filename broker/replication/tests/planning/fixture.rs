use nsq_peer::{Placement, ReplicaId, ShardRecord};
use nsq_replication::{Member, Progress, Replica, StoredState};

pub fn to_member(hub: u32) -> Member {
    (hub, ReplicaId(100 + u64::from(hub)))
}

pub fn create_placement(hub_count: u32, replication_factor: u32) -> Placement {
    Placement { revision: 1, hub_count, replication_factor }
}

/// Returns a record of version 1 and epoch 1, whose leader is the first of `hubs`.
pub fn create_record(hubs: &[u32], min_in_sync: u32) -> ShardRecord {
    let in_sync = hubs.iter().copied().map(to_member).collect();
    ShardRecord { version: 1, epoch: 1, leader: hubs[0], in_sync, min_in_sync }
}

/// Returns a replica that knows no record.
pub fn create_replica(hub: u32, shard: u32, placement: Placement) -> Replica {
    let mut replica = Replica::new(hub, shard, StoredState::new(to_member(hub).1));
    replica.handle_placement(placement);
    replica
}

/// Returns the leader of [`create_record`], with a stream to each in-sync follower.
pub fn create_leader(shard: u32, placement: Placement, hubs: &[u32], min_in_sync: u32) -> Replica {
    let mut leader = create_replica(hubs[0], shard, placement);
    leader.handle_record(&create_record(hubs, min_in_sync));
    hubs[1..].iter().for_each(|hub| connect_follower(&mut leader, to_member(*hub)));
    leader
}

/// Opens a stream to `member`, which then has the files of earlier terms.
pub fn connect_follower(leader: &mut Replica, member: Member) {
    leader.begin_session(member);
    leader.set_responsive(member.0, true);
    report_progress(leader, member.0, 0);
}

pub fn report_progress(leader: &mut Replica, hub: u32, sequence: u64) {
    leader.handle_progress(hub, Progress { written: sequence, durable: sequence });
}

/// Applies the replica's proposal, which the arbiter's rule must accept, and returns it.
#[track_caller]
pub fn accept_proposal(replica: &mut Replica) -> ShardRecord {
    let proposal = replica.plan_proposal().expect("the replica has a proposal");
    assert_eq!(proposal.check_successor_of(replica.record()), Ok(()));
    assert!(replica.handle_record(&proposal));
    proposal
}

/// Accepts the leader's proposal, which must have these values and be its last.
#[track_caller]
pub fn assert_membership_change(leader: &mut Replica, hubs: &[u32], min_in_sync: u32) {
    let (record, expected) = (accept_proposal(leader), create_record(hubs, min_in_sync));
    assert_eq!((record.in_sync, record.min_in_sync), (expected.in_sync, min_in_sync));
    assert_eq!(leader.plan_proposal(), None);
}
