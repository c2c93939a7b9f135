//! Disk errors make a replica unreliable, and a reconciliation heals it.

use std::time::Duration;

use nsq_log::Position;
use nsq_storage_tests::DiskOperation;
use tokio::time::sleep;

use crate::fixture::*;

#[tokio::test(start_paused = true)]
async fn leader_is_unreliable_after_a_failed_mutation_unless_it_is_full_or_fenced() {
    for operation in [DiskOperation::Write, DiskOperation::Open, DiskOperation::Other] {
        let node = Node::new(0);
        let fenced_source = node.files.lead().await.unwrap();
        let directory = node.files.lead().await.unwrap().directory();
        assert!(fenced_source.directory().replace("a", b"1").is_err());
        assert!(directory.rename("missing", "a").is_err());
        node.disk.limit_free_space(0);
        assert!(directory.replace("a", b"1").is_err());
        assert!(!node.files.is_unreliable());

        node.disk.clear_faults();
        node.disk.set_failure_rate(operation, 1.0);
        assert!(directory.replace("a", b"1").is_err());
        assert!(node.files.is_unreliable(), "{operation:?}");
        node.disk.clear_faults();
        directory.replace("a", b"1").unwrap();
        sleep(Duration::from_secs(1)).await;
        assert_eq!(node.files.measure_sync_stall(), Duration::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn former_leader_replaces_each_file_whose_fsync_failed() {
    for seed in 0..20 {
        let (mut leader, follower) = (Node::new(seed), Node::new(0));
        let source = leader.files.lead().await.unwrap();
        let mut session = Session::connect(&source, &follower, UNPROTECTED).await;
        let mut log = write_topic(&source, "a", 0..0);
        append_record(&mut log, &[1; 900]).unwrap();
        leader.disk.set_failure_rate(DiskOperation::Sync, 1.0);
        assert!(log.begin_flush(|_| false).run().is_err() && leader.files.is_unreliable());
        leader.disk.clear_faults();
        assert!(session.commit().await);

        let source = follower.files.lead().await.unwrap();
        Session::connect(&source, &leader, PROTECTED).await.close().await;
        assert!(!leader.files.is_unreliable());
        leader.restart(true);
        assert_eq!(leader.take_snapshot(), follower.take_snapshot(), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn unreadable_files_are_replaced_without_being_read() {
    for options in [IN_SYNC, UNPROTECTED] {
        let (leader, follower) = (Node::new(0), Node::new(1));
        let source = leader.files.lead().await.unwrap();
        let session = Session::connect(&source, &follower, UNPROTECTED).await;
        let mut log = write_topic(&source, "a", 0..20);
        sleep(Duration::from_secs(15)).await;
        follower.disk.set_failure_rate(DiskOperation::Read, 1.0);
        sleep(SCRUB_TIME).await;
        assert!(session.follower.is_finished() && follower.files.is_unreliable());

        // Only a replacement removes this difference, since the file's digest is cached.
        follower.flip_bit("topics/a/0000000001.log", 20);
        let mut session = Session::start_with_buffer(&source, &follower.files, options, 200);
        for _ in 0..4 {
            append_record(&mut log, b"live").unwrap();
            tokio::task::yield_now().await;
        }
        assert!(session.commit().await && !follower.files.is_unreliable());
        follower.disk.clear_faults();
        assert_eq!(follower.take_snapshot(), leader.take_snapshot());
    }
}

#[tokio::test(start_paused = true)]
async fn leader_is_unreliable_after_a_failed_read_until_it_follows() {
    let (leader, follower) = (Node::new(0), Node::new(1));
    let source = leader.files.lead().await.unwrap();
    let mut session = Session::connect(&source, &follower, UNPROTECTED).await;
    let mut log = write_topic(&source, "a", 0..5);
    log.clear_cache();
    leader.disk.set_failure_rate(DiskOperation::Read, 1.0);
    assert!(log.read_from(Position::default()).is_err());
    assert!(leader.files.is_unreliable() && leader.files.has_read_error());
    assert!(session.commit().await, "a handover needs the session");

    let _session = Session::connect(&follower.files.lead().await.unwrap(), &leader, IN_SYNC).await;
    assert!(!leader.files.is_unreliable() && !leader.files.has_read_error());
    leader.disk.clear_faults();
    assert_eq!(leader.take_snapshot(), follower.take_snapshot());
}
