//! The live stream, commits, fencing and the limits of a session.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use nsq_log::{Directory, Quota, RealDisk, Store};
use nsq_mirror::{Progress, ReplicaFiles};
use nsq_storage_tests::DiskOperation;
use tokio::time::{Instant, sleep};

use crate::fixture::*;

#[tokio::test(start_paused = true)]
async fn committed_operations_survive_a_power_failure() {
    for seed in 0..20 {
        let (leader, mut follower) = (Node::new(0), Node::new(seed));
        let source = leader.files.lead().await.unwrap();
        let mut session = Session::connect(&source, &follower, UNPROTECTED).await;
        let store = Store::open_shard(source.directory()).unwrap();
        write_topic(&source, "kept", 0..20).free_segment(1);
        write_topic(&source, "deleted", 0..3);
        store.detach_topic("deleted").unwrap().unwrap().remove_all().unwrap();
        source.directory().replace("catalog.json", b"{}").unwrap();
        // A handle follows its file's rename, and is harmless after its removal.
        let handles = ["a", "b"].map(|name| source.directory().open_or_create(name).unwrap());
        source.directory().rename("a", "b").unwrap();
        handles.iter().zip([b"1", b"2"]).for_each(|(file, bytes)| file.write_at(bytes, 3).unwrap());

        let start_time = Instant::now();
        assert!(session.commit().await);
        assert_eq!(start_time.elapsed(), Duration::ZERO, "a commit must not wait for a timer");
        session.close().await;
        follower.restart(true);
        assert_eq!(follower.take_snapshot(), leader.take_snapshot());
        assert_eq!(follower.take_snapshot()["b"], b"\0\0\x001");
        assert_eq!(follower.quota.used(), follower.files.stored_bytes());
        assert_eq!(leader.quota.used(), 0, "a leader's logs count themselves");
    }
}

#[tokio::test(start_paused = true)]
async fn idle_follower_syncs_without_a_commit_and_then_does_no_io() {
    let (leader, follower) = (Node::new(0), Node::new(1));
    let source = leader.files.lead().await.unwrap();
    let session = Session::connect(&source, &follower, UNPROTECTED).await;
    write_topic(&source, "a", 0..1);
    sleep(Duration::from_secs(15)).await;
    let operation_count = follower.disk.stats().operation_count;
    sleep(Duration::from_secs(30)).await;
    let sequence = source.last_sequence();
    assert_eq!(
        *session.progress.borrow(),
        Some(Progress { written: sequence, durable: sequence, lag_bytes: 0 })
    );
    assert_eq!(follower.disk.stats().operation_count, operation_count);
}

#[tokio::test(start_paused = true)]
async fn fence_ends_sessions_and_fails_mutations() {
    let (leader, follower) = (Node::new(0), Node::new(1));
    let source = leader.files.lead().await.unwrap();
    let mut session = Session::connect(&source, &follower, UNPROTECTED).await;
    let mut log = write_topic(&source, "a", 0..1);
    let expected = leader.take_snapshot();
    source.fence();
    assert!((&mut session.leader).await.unwrap().to_string().contains("fenced"));
    let _new_source = leader.files.lead().await.unwrap();
    assert_eq!(append_record(&mut log, b"late"), None);
    assert!(source.directory().replace("catalog.json", b"{}").is_err());
    assert_eq!(leader.take_snapshot(), expected);
}

#[tokio::test(start_paused = true)]
async fn silent_peer_times_out() {
    let (leader, follower) = (Node::new(0), Node::new(1));
    let source = leader.files.lead().await.unwrap();
    let (stream, _peer) = tokio::io::duplex(1000);
    assert_eq!(source.send(stream, IN_SYNC, drop).await.kind(), ErrorKind::TimedOut);
    let (stream, _peer) = tokio::io::duplex(1000);
    assert_eq!(follower.files.receive(stream, || panic!()).await.kind(), ErrorKind::TimedOut);
}

#[tokio::test(start_paused = true)]
async fn queue_admits_one_large_write_but_is_bounded() {
    let open =
        || ReplicaFiles::open(Directory::in_memory(), Arc::new(Quota::new(u64::MAX))).unwrap();
    let (source, follower) = (open().lead().await.unwrap(), open());
    let mut session = Session::start(&source, &follower, UNPROTECTED);
    assert!(session.commit().await);
    let (file, bytes) = (source.directory().open_or_create("large").unwrap(), vec![1; 34 << 20]);
    file.write_at(&bytes, 0).unwrap();
    file.write_at(b"next", 0).unwrap();
    assert!(session.commit().await);
    assert_eq!(follower.stored_bytes(), 34 << 20);

    (0..34).for_each(|_| file.write_at(&bytes[..1 << 20], 0).unwrap());
    assert!((&mut session.leader).await.unwrap().to_string().contains("lags by more than"));
}

#[tokio::test(start_paused = true)]
async fn failed_fsync_is_never_acked_and_its_file_is_sent_again() {
    for seed in 0..20 {
        let (leader, mut follower) = (Node::new(0), Node::new(seed));
        let source = leader.files.lead().await.unwrap();
        let mut session = Session::connect(&source, &follower, UNPROTECTED).await;
        follower.disk.set_failure_rate(DiskOperation::Sync, 1.0);
        write_topic(&source, "a", 0..5);
        assert!(!session.commit().await && follower.files.is_unreliable());
        follower.disk.clear_faults();
        Session::connect(&source, &follower, IN_SYNC).await.close().await;
        assert!(!follower.files.is_unreliable());
        follower.restart(true);
        assert_eq!(follower.take_snapshot(), leader.take_snapshot());
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn real_disks_converge_while_threads_write() {
    let root = tempfile::tempdir().unwrap();
    let get_directory = |name| Directory::new(Arc::new(RealDisk), root.path().join(name));
    let open =
        |name| ReplicaFiles::open(get_directory(name), Arc::new(Quota::new(u64::MAX))).unwrap();
    let (source, follower) = (open("leader").lead().await.unwrap(), open("follower"));
    for options in [UNPROTECTED, IN_SYNC] {
        let writers = ["a", "b"].map(|topic| {
            let source = source.clone();
            tokio::task::spawn_blocking(move || {
                let mut log = write_topic(&source, topic, 0..30);
                for value in 0..=u8::MAX {
                    append_record(&mut log, &[value; 300]).unwrap();
                    let segment = log.sealed_segments().nth(5);
                    segment.into_iter().for_each(|(number, _)| log.free_segment(number));
                }
            })
        });
        let mut session = Session::start(&source, &follower, options);
        for writer in writers {
            writer.await.unwrap();
        }
        assert!(session.commit().await);
        let [expected, actual] =
            ["leader", "follower"].map(|name| take_snapshot(&get_directory(name).child("data")));
        assert_eq!(actual, expected);
        session.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn replaced_file_is_never_torn_on_a_follower() {
    for seed in 0..20 {
        let (leader, mut follower) = (Node::new(0), Node::new(seed));
        let source = leader.files.lead().await.unwrap();
        source.directory().replace("catalog.json", &[1; 500]).unwrap();
        let session = Session::connect(&source, &follower, UNPROTECTED).await;
        source.directory().replace("catalog.json", &[2; 500]).unwrap();
        sleep(Duration::from_millis(1)).await;
        session.close().await;
        follower.restart(true);
        let contents = &follower.take_snapshot()["catalog.json"];
        assert!(*contents == [1; 500] || *contents == [2; 500], "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn preallocated_zeros_are_mirrored_and_are_no_corrupt_write() {
    let (leader, followers) = (Node::new(0), [Node::new(1), Node::new(2)]);
    let source = leader.files.lead().await.unwrap();
    let early_session = Session::connect(&source, &followers[0], UNPROTECTED).await;
    let mut log = open_log(&source, "a", nsq_log::Position::default()).unwrap();
    let mut append_and_flush = |value| {
        append_record(&mut log, &[value; 4]).unwrap();
        flush_log(&mut log);
    };
    (0..20).for_each(&mut append_and_flush);
    let late_session = Session::connect(&source, &followers[1], UNPROTECTED).await;
    append_and_flush(20);

    assert_eq!(leader.take_snapshot()["topics/a/0000000001.log"].len(), 1000);
    for (mut session, follower) in [early_session, late_session].into_iter().zip(followers) {
        assert!(session.commit().await);
        assert_eq!(follower.take_snapshot(), leader.take_snapshot());
    }
    assert!(!source.has_corrupt_write());
}
