//! Reconciliation: its atomicity, its cost and its capacity check.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use nsq_log::{Directory, Quota};
use nsq_mirror::{ReplicaFiles, SessionOptions};
use tokio::time::sleep;

use crate::fixture::*;

/// Returns a leader and a follower that have kept, changed, extra and missing files and topics.
async fn create_diverged_nodes(seed: u64) -> [Node; 2] {
    let nodes = [Node::new(0), Node::new(seed)];
    for (node, value) in nodes.iter().zip([0, 1]) {
        let source = node.files.lead().await.unwrap();
        write_topic(&source, "equal", 0..10);
        write_topic(&source, "same-length", value..value + 10);
        write_topic(&source, "longer", 0..20 - 9 * value);
        write_topic(&source, "shorter", 0..3 + 9 * value);
        write_topic(&source, &format!("only-{value}"), 0..2);
        source.directory().replace("catalog.json", &[b'0' + value]).unwrap();
        source.fence();
    }
    nodes
}

/// Kills the follower at each of its disk operations, and again while it recovers.
async fn check_crash_points(options: SessionOptions) {
    let mut incomplete_count = 0;
    for operation_count in 0.. {
        let [leader, mut follower] = create_diverged_nodes(operation_count).await;
        let (old, new) = (follower.take_snapshot(), leader.take_snapshot());
        let source = leader.files.lead().await.unwrap();
        follower.disk.kill_after(operation_count);
        let mut session = Session::start(&source, &follower.files, options);
        let is_committed = session.commit().await;
        session.close().await;
        if operation_count % 3 > 0 {
            follower.disk.cut_power();
        }
        follower.disk.kill_after(operation_count % 41);
        let _ = Node::open(follower.disk.clone(), u64::MAX);
        follower.restart(true);

        let actual = follower.take_snapshot();
        if follower.files.is_complete() {
            assert!(
                actual == new || (actual == old && !is_committed),
                "operation {operation_count}"
            );
        } else {
            assert!(!options.is_protected && !is_committed, "operation {operation_count}");
            incomplete_count += 1;
        }
        let _session = Session::connect(&source, &follower, options).await;
        assert!(follower.files.is_complete() && follower.take_snapshot() == new);
        if is_committed {
            break;
        }
    }
    assert_eq!(incomplete_count == 0, options.is_protected);
}

#[tokio::test(start_paused = true)]
async fn protected_follower_has_its_old_files_or_the_leaders_at_every_crash_point() {
    check_crash_points(PROTECTED).await;
}

#[tokio::test(start_paused = true)]
async fn unprotected_follower_is_incomplete_while_its_files_are_mixed() {
    check_crash_points(UNPROTECTED).await;
}

#[tokio::test(start_paused = true)]
async fn interrupted_clear_leaves_an_incomplete_replica() {
    for operation_count in 0.. {
        let [_, mut node] = create_diverged_nodes(operation_count).await;
        let old = node.take_snapshot();
        node.disk.kill_after(operation_count);
        let is_cleared = node.files.clear().await.is_ok();
        node.restart(true);
        let is_empty = node.files.is_empty() && node.files.stored_bytes() == 0;
        assert!(!node.files.is_complete() || is_empty || node.take_snapshot() == old);
        if is_cleared {
            return assert!(is_empty && node.files.is_complete());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn failover_reads_no_indexed_file_even_after_a_restart() {
    let (mut leader, mut follower) = (Node::new(0), Node::new(1));
    let source = leader.files.lead().await.unwrap();
    let session = Session::connect(&source, &follower, UNPROTECTED).await;
    write_topic(&source, "a", 0..100);
    sleep(Duration::from_secs(15)).await;
    session.close().await;
    for node in [&mut leader, &mut follower] {
        node.restart(true);
    }
    // A read would find these differences, and the files would be repaired or sent again.
    follower.flip_bit("topics/a/0000000002.log", 20);
    leader.flip_bit("topics/a/0000000003.log", 20);
    let expected = [&leader, &follower].map(Node::take_snapshot);
    let _session = Session::connect(&follower.files.lead().await.unwrap(), &leader, IN_SYNC).await;
    assert_eq!([&leader, &follower].map(Node::take_snapshot), expected);
}

#[tokio::test(start_paused = true)]
async fn stored_digest_is_ignored_for_another_file_of_the_same_name_and_length() {
    let [leader, mut follower] = create_diverged_nodes(1).await;
    sleep(Duration::from_secs(15)).await;
    let path = "topics/equal/0000000002.log";
    let other_contents = &follower.take_snapshot()["topics/same-length/0000000002.log"];
    follower.get_raw_directory().open(path).unwrap().write_at(other_contents, 0).unwrap();
    follower.restart(false);
    let _session =
        Session::connect(&leader.files.lead().await.unwrap(), &follower, PROTECTED).await;
    assert_eq!(follower.take_snapshot(), leader.take_snapshot());
}

#[tokio::test(start_paused = true)]
async fn replica_that_does_not_fit_is_rejected_unless_it_only_rejoins() {
    let leader = Node::new(0);
    let source = leader.files.lead().await.unwrap();
    write_topic(&source, "a", 0..80);
    let follower = Node::open(Node::new(1).disk, 10_000).unwrap();
    let mut session = Session::start(&source, &follower.files, UNPROTECTED);
    for error in [(&mut session.leader).await.unwrap(), (&mut session.follower).await.unwrap()] {
        assert_eq!(error.kind(), ErrorKind::StorageFull);
        for text in ["9280 bytes", "limit of 10000", "hubs.replicationFactor"] {
            assert!(error.to_string().contains(text), "{error}");
        }
    }
    assert!(follower.files.is_complete() && follower.files.is_empty());

    Session::connect(&source, &follower, PROTECTED).await.close().await;
    write_topic(&source, "a", 0..1);
    Session::connect(&source, &follower, UNPROTECTED).await;
}

#[tokio::test(start_paused = true)]
async fn catch_up_reports_its_remaining_bytes() {
    let open =
        || ReplicaFiles::open(Directory::in_memory(), Arc::new(Quota::new(u64::MAX))).unwrap();
    let (source, follower) = (open().lead().await.unwrap(), open());
    ["a", "b"].iter().for_each(|name| source.directory().replace(name, &[1; 2 << 20]).unwrap());
    let session = Session::start_with_buffer(&source, &follower, UNPROTECTED, 1024);
    let mut estimates = Vec::new();
    while session.progress.borrow().is_none() {
        estimates.extend(source.estimate_catch_up_bytes(UNPROTECTED.hub));
        tokio::task::yield_now().await;
    }
    estimates.dedup();
    assert!(estimates.ends_with(&[3 << 20, 2 << 20, 1 << 20, 0]), "{estimates:?}");
    assert_eq!(source.estimate_catch_up_bytes(UNPROTECTED.hub), None);
}

#[tokio::test(start_paused = true)]
async fn reconciliation_discards_the_stored_digest_of_a_replaced_file() {
    let [mut leader, mut follower] = create_diverged_nodes(1).await;
    let path = "topics/equal/0000000001.log";
    leader.flip_bit(path, 20);
    sleep(Duration::from_secs(15)).await;
    let source = leader.files.lead().await.unwrap();
    Session::connect(&source, &follower, PROTECTED).await.close().await;
    follower.restart(true);

    // The leader's file is valid again, and matches the digest that the follower had stored.
    leader.flip_bit(path, 20);
    leader.restart(true);
    Session::connect(&leader.files.lead().await.unwrap(), &follower, PROTECTED).await;
    assert_eq!(follower.take_snapshot(), leader.take_snapshot());
}
