//! A follower's volume limits its leader's appends, and a full one does not block the shard.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use nsq_log::{AppendError, Directory, Log, Position, QuotaPolicy};
use nsq_mirror::SessionOptions;
use tokio::time::sleep;

use crate::fixture::*;

const LIMIT_BYTES: u64 = 100_000;
const OTHER_SHARD_BYTES: u64 = 90_000;

fn append_within_quota(log: &mut Log) -> Result<Position, AppendError> {
    log.append(116, QuotaPolicy::Enforce, |writer| _ = writer.push(|bytes| bytes.extend([0; 100])))
}

/// Returns a follower whose volume is mostly filled by another shard.
fn create_nearly_full_follower() -> Node {
    let follower = Node::open(Node::new(1).disk, LIMIT_BYTES).unwrap();
    follower.quota.add_usage(OTHER_SHARD_BYTES);
    follower
}

#[tokio::test(start_paused = true)]
async fn fullest_follower_limits_only_its_shards_appends() {
    for commits_each_append in [false, true] {
        let (leader, follower, empty_follower) =
            (Node::new(0), create_nearly_full_follower(), Node::new(2));
        let source = leader.files.lead().await.unwrap();
        let mut session = Session::connect(&source, &follower, UNPROTECTED).await;
        let options = SessionOptions { hub: 2, ..UNPROTECTED };
        let _other_session = Session::connect(&source, &empty_follower, options).await;
        let mut log = write_topic(&source, "a", 0..0);
        while append_within_quota(&mut log).is_ok() {
            assert!(log.used_bytes() < LIMIT_BYTES - OTHER_SHARD_BYTES);
            assert!(!commits_each_append || session.commit().await);
        }
        let message = append_within_quota(&mut log).unwrap_err().to_string();
        assert!(message.starts_with("disk full"), "{message}");
        assert!(message.contains("97.7 KiB on the volume of hub 1, a follower"), "{message}");
        assert!(log.used_bytes() > 4000, "{}", log.used_bytes());

        let directory = Directory::new(Arc::new(leader.disk.clone()), "shards");
        let other_log = Log::open(directory, leader.quota.clone(), 1000, Position::default());
        append_within_quota(&mut other_log.unwrap()).unwrap();
        append_record(&mut log, b"a write that frees space").unwrap();
        assert!(session.commit().await);

        follower.quota.remove_usage(OTHER_SHARD_BYTES);
        sleep(Duration::from_secs(1)).await;
        append_within_quota(&mut log).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn disconnected_follower_limits_appends_while_it_is_in_sync() {
    let (leader, follower) = (Node::new(0), create_nearly_full_follower());
    let source = leader.files.lead().await.unwrap();
    source.set_in_sync_hubs([1]);
    Session::connect(&source, &follower, IN_SYNC).await.close().await;
    let mut log = write_topic(&source, "a", 0..80);
    assert!(matches!(append_within_quota(&mut log), Err(AppendError::Full { .. })));
    source.set_in_sync_hubs([]);
    append_within_quota(&mut log).unwrap();
}

#[tokio::test(start_paused = true)]
async fn follower_without_space_to_stage_frees_it_and_can_reconcile_in_place() {
    let (leader, follower) = (Node::new(0), Node::new(1));
    let source = leader.files.lead().await.unwrap();
    let mut logs = ["a", "b", "c"].map(|topic| write_topic(&source, topic, 0..7));
    Session::connect(&source, &follower, UNPROTECTED).await.close().await;
    logs.iter_mut().for_each(|log| _ = append_record(log, b"next").unwrap());
    let old = follower.take_snapshot();
    for (free_bytes, fits_in_place) in [(10, false), (1000, true)] {
        follower.disk.limit_free_space(free_bytes);
        let mut session = Session::start(&source, &follower.files, IN_SYNC);
        assert_eq!((&mut session.leader).await.unwrap().kind(), ErrorKind::StorageFull);
        assert_eq!(follower.take_snapshot(), old);
        assert_eq!(follower.files.needs_in_place_reconciliation(), fits_in_place);
        assert!(!follower.files.is_unreliable());
    }

    let _session = Session::connect(&source, &follower, UNPROTECTED).await;
    assert_eq!(follower.take_snapshot(), leader.take_snapshot());
    assert!(!follower.files.needs_in_place_reconciliation());
}

#[tokio::test(start_paused = true)]
async fn follower_at_its_limit_can_rejoin() {
    let (leader, follower) = (Node::new(0), create_nearly_full_follower());
    follower.quota.add_usage(LIMIT_BYTES - OTHER_SHARD_BYTES);
    let source = leader.files.lead().await.unwrap();
    write_topic(&source, "a", 0..1);
    Session::connect(&source, &follower, UNPROTECTED).await;
}

#[tokio::test(start_paused = true)]
async fn quota_counts_a_replica_once_after_each_role_change() {
    let (node, other) = (Node::new(0), Node::new(1));
    let other_source = other.files.lead().await.unwrap();
    write_topic(&other_source, "a", 0..10);
    for _ in 0..2 {
        Session::connect(&other_source, &node, PROTECTED).await.close().await;
        assert_eq!(node.quota.used(), 1160);
        let source = node.files.lead().await.unwrap();
        let directory = source.directory().child("topics/a");
        let log = Log::open(directory, node.quota.clone(), 1000, Position::default()).unwrap();
        assert_eq!(node.quota.used(), 1160);
        source.fence();
        drop(log);
        assert_eq!(node.quota.used(), 1160);
    }
}
