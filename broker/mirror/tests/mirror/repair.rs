//! Corruption on one replica is repaired from another.

use std::sync::Arc;
use std::time::Duration;

use nsq_log::{Journal, Log, Position, add_json_checksum};
use nsq_mirror::{SessionOptions, Source};
use tokio::time::sleep;

use crate::fixture::*;

const FIRST_SEGMENT: &str = "topics/a/0000000001.log";
const LAST_SEGMENT: &str = "topics/a/0000000003.log";
const JOURNAL: &str = "topics/a/0000000001.state";
const RECORD_COUNT: usize = 20;

/// A flipped bit at this offset of the catalog leaves valid JSON.
const CATALOG_VALUE_OFFSET: usize = 28;

/// Long enough for the scrubber to store its index, and too short for it to verify the files.
const INDEX_TIME: Duration = Duration::from_secs(15);

struct Pair {
    leader: Node,
    follower: Node,
    source: Arc<Source>,
    session: Session,
    log: Log,
    expected: Snapshot,
}

async fn create_pair(idle_time: Duration) -> Pair {
    let (leader, follower) = (Node::new(0), Node::new(1));
    let source = leader.files.lead().await.unwrap();
    let mut session = Session::connect(&source, &follower, UNPROTECTED).await;
    let mut log = write_topic(&source, "a", 0..RECORD_COUNT as u8);
    let mut journal =
        Journal::open(source.directory().child("topics/a"), 1000, |_| Ok(())).unwrap();
    journal.append(|buffer| buffer.extend(b"checkpoint")).unwrap();
    let mut flush = log.begin_flush(|_| false);
    journal.begin_flush(&mut flush);
    flush.run().unwrap();
    source.directory().replace("catalog.json", &add_json_checksum(br#"{"a":"0"}"#)).unwrap();
    assert!(session.commit().await);
    sleep(idle_time).await;
    Pair { expected: leader.take_snapshot(), leader, follower, source, session, log }
}

fn inject_corruption(node: &Node, path: &str, offset: Option<usize>) {
    match offset {
        Some(offset) => node.flip_bit(path, offset),
        None => node.get_raw_directory().remove(path).unwrap(),
    }
}

#[tokio::test(start_paused = true)]
async fn restarted_leader_takes_what_it_lost_from_a_follower() {
    let offsets = [None, Some(0), Some(9), Some(13), Some(20)];
    let corruptions =
        [FIRST_SEGMENT, JOURNAL].into_iter().flat_map(|path| offsets.map(|offset| (path, offset)));
    for (path, offset) in corruptions.chain([
        (LAST_SEGMENT, Some(463)),
        ("catalog.json", Some(0)),
        ("catalog.json", Some(CATALOG_VALUE_OFFSET)),
    ]) {
        for idle_time in [Duration::ZERO, INDEX_TIME] {
            let Pair { mut leader, follower, session, expected, .. } = create_pair(idle_time).await;
            session.close().await;
            inject_corruption(&leader, path, offset);
            leader.restart(false);
            let source = leader.files.lead().await.unwrap();
            let mut session = Session::connect(&source, &follower, IN_SYNC).await;

            let directory = source.directory().child("topics/a");
            retry_during_repair(|| Journal::open(directory.clone(), 1000, |_| Ok(()))).await;
            let mut log = retry_during_repair(|| open_log(&source, "a", Position::default())).await;
            assert_eq!(read_records(&mut log).await.len(), RECORD_COUNT);
            assert!(session.commit().await);
            let context = format!("{path} at {offset:?} after {idle_time:?}");
            assert!(leader.take_snapshot() == expected, "{context}");
            assert!(follower.take_snapshot() == expected, "{context}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn in_sync_follower_of_another_term_repairs_a_record_instead_of_copying_it() {
    for (path, offset) in [(FIRST_SEGMENT, 20), (JOURNAL, 20), (LAST_SEGMENT, 463)] {
        let Pair { mut leader, follower, session, expected, .. } =
            create_pair(Duration::ZERO).await;
        session.close().await;
        leader.flip_bit(path, offset);
        leader.restart(false);
        let source = leader.files.lead().await.unwrap();
        assert!(Session::connect(&source, &follower, PROTECTED).await.commit().await);
        assert!(leader.take_snapshot() == expected, "{path}");
        assert!(follower.take_snapshot() == expected, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn reader_waits_for_a_repair() {
    for offset in [None, Some(0), Some(500)] {
        let mut pair = create_pair(Duration::ZERO).await;
        inject_corruption(&pair.leader, FIRST_SEGMENT, offset);
        assert_eq!(read_records(&mut pair.log).await.len(), RECORD_COUNT);
        assert_eq!(pair.leader.take_snapshot(), pair.expected);
    }
}

#[tokio::test(start_paused = true)]
async fn reader_skips_only_what_no_follower_has() {
    let mut pair = create_pair(Duration::ZERO).await;
    pair.follower.flip_bit(FIRST_SEGMENT, 20);
    [20, 500].into_iter().for_each(|offset| pair.leader.flip_bit(FIRST_SEGMENT, offset));
    assert_eq!(read_records(&mut pair.log).await.len(), RECORD_COUNT - 1);

    pair.session.close().await;
    pair.leader.flip_bit(LAST_SEGMENT, 20);
    assert_eq!(read_records(&mut pair.log).await.len(), RECORD_COUNT - 2);
}

#[tokio::test(start_paused = true)]
async fn scrubber_repairs_a_leader() {
    for idle_time in [Duration::ZERO, INDEX_TIME] {
        let pair = create_pair(idle_time).await;
        pair.leader.flip_bit(FIRST_SEGMENT, 500);
        sleep(SCRUB_TIME).await;
        assert_eq!(pair.leader.take_snapshot(), pair.expected);
    }
}

#[tokio::test(start_paused = true)]
async fn scrubber_makes_a_follower_reconcile() {
    for idle_time in [Duration::ZERO, INDEX_TIME] {
        let pair = create_pair(idle_time).await;
        pair.follower.flip_bit(FIRST_SEGMENT, 500);
        sleep(SCRUB_TIME).await;
        assert!(pair.session.follower.is_finished());
        assert_eq!(pair.follower.files.is_unreliable(), idle_time == INDEX_TIME);
        let _session = Session::connect(&pair.source, &pair.follower, IN_SYNC).await;
        assert_eq!(pair.follower.take_snapshot(), pair.expected);
        assert!(!pair.follower.files.is_unreliable());
    }
}

#[tokio::test(start_paused = true)]
async fn scrubber_detects_corruption_right_after_a_catch_up() {
    let (pair, new_follower) = (create_pair(Duration::ZERO).await, Node::new(2));
    let session = Session::connect(&pair.source, &new_follower, UNPROTECTED).await;
    new_follower.flip_bit(FIRST_SEGMENT, 500);
    sleep(SCRUB_TIME).await;
    assert!(session.follower.is_finished());
}

#[tokio::test(start_paused = true)]
async fn catch_up_does_not_copy_corruption() {
    for idle_time in [Duration::ZERO, INDEX_TIME] {
        let (pair, new_follower) = (create_pair(idle_time).await, Node::new(2));
        pair.leader.flip_bit(FIRST_SEGMENT, 500);
        let _session = Session::connect(&pair.source, &new_follower, UNPROTECTED).await;
        assert_eq!(new_follower.take_snapshot(), pair.expected);
    }
}

#[tokio::test(start_paused = true)]
async fn recreated_topic_takes_no_records_of_its_predecessor() {
    let Pair { mut leader, follower, source, session, .. } = create_pair(Duration::ZERO).await;
    session.close().await;
    source.directory().child("topics/a").remove_all().unwrap();
    write_topic(&source, "a", 100..101);
    leader.restart(false);
    let expected = leader.take_snapshot();
    let _session = Session::connect(&leader.files.lead().await.unwrap(), &follower, IN_SYNC).await;
    assert_eq!([leader.take_snapshot(), follower.take_snapshot()], [expected.clone(), expected]);
}

#[tokio::test(start_paused = true)]
async fn reconnecting_follower_repairs_a_running_leader() {
    let Pair { leader, follower, source, session, expected, .. } =
        create_pair(Duration::ZERO).await;
    session.close().await;
    leader.flip_bit("catalog.json", 0);
    leader.get_raw_directory().open(FIRST_SEGMENT).unwrap().truncate(200).unwrap();
    let _session = Session::connect(&source, &follower, IN_SYNC).await;
    assert_eq!([leader.take_snapshot(), follower.take_snapshot()], [expected.clone(), expected]);
}

#[tokio::test(start_paused = true)]
async fn reader_skips_nothing_until_every_in_sync_follower_was_asked() {
    for (has_other_follower, does_follower_return) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        let Pair { leader, follower, session, .. } = create_pair(INDEX_TIME).await;
        session.close().await;
        // A corrupt write of the current term would end it.
        let source = leader.files.lead().await.unwrap();
        source.set_in_sync_hubs([IN_SYNC.hub]);
        let mut log = open_log(&source, "a", Position::default()).unwrap();
        let (other, options) = (Node::new(2), SessionOptions { hub: 2, ..UNPROTECTED });
        let mut sessions = Vec::new();
        if has_other_follower {
            sessions.push(Session::connect(&source, &other, options).await);
            other.flip_bit(FIRST_SEGMENT, 20);
        }
        leader.flip_bit(FIRST_SEGMENT, 20);
        log.clear_cache();
        for _ in 0..10 {
            assert!(log.read_from(Position::default()).is_err());
            sleep(Duration::from_secs(2)).await;
        }
        if does_follower_return {
            sessions.push(Session::connect(&source, &follower, IN_SYNC).await);
        } else {
            source.set_in_sync_hubs([]);
        }
        let expected_count = RECORD_COUNT - usize::from(!does_follower_return);
        assert_eq!(read_records(&mut log).await.len(), expected_count);
    }
}

#[tokio::test(start_paused = true)]
async fn restarted_leader_restores_a_missing_or_empty_topic_directory() {
    for keeps_directory in [false, true] {
        let Pair { mut leader, follower, session, expected, .. } = create_pair(INDEX_TIME).await;
        session.close().await;
        let directory = leader.get_raw_directory().child("topics/a");
        directory.remove_all().unwrap();
        if keeps_directory {
            directory.create().unwrap();
        }
        leader.restart(false);
        Session::connect(&leader.files.lead().await.unwrap(), &follower, IN_SYNC).await;
        leader.restart(true);
        assert_eq!(
            [leader.take_snapshot(), follower.take_snapshot()],
            [expected.clone(), expected]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn running_leader_does_not_restore_a_deleted_topic() {
    let Pair { leader, follower, source, session, .. } = create_pair(Duration::ZERO).await;
    session.close().await;
    source.directory().child("topics/a").remove_all().unwrap();
    let _session = Session::connect(&source, &follower, IN_SYNC).await;
    assert!(leader.files.is_empty() && follower.files.is_empty());
}

#[tokio::test(start_paused = true)]
async fn scrubber_repairs_a_catalog_that_still_parses() {
    for is_leader_corrupt in [false, true] {
        let pair = create_pair(Duration::ZERO).await;
        let node = if is_leader_corrupt { &pair.leader } else { &pair.follower };
        node.flip_bit("catalog.json", CATALOG_VALUE_OFFSET);
        serde_json::from_slice::<serde_json::Value>(&node.take_snapshot()["catalog.json"]).unwrap();
        sleep(SCRUB_TIME).await;
        assert_eq!(pair.session.follower.is_finished(), !is_leader_corrupt);
        if !is_leader_corrupt {
            Session::connect(&pair.source, &pair.follower, IN_SYNC).await;
        }
        assert_eq!(node.take_snapshot(), pair.expected);
    }
}

#[tokio::test(start_paused = true)]
async fn write_that_is_corrupt_before_its_replication_ends_one_term() {
    let Pair { leader, follower, source, session, mut log, .. } = create_pair(Duration::ZERO).await;
    session.close().await;
    let position = append_record(&mut log, &[7; 100]).unwrap();
    append_record(&mut log, &[8; 100]).unwrap();
    leader.flip_bit(LAST_SEGMENT, position.offset as usize + 20);
    for _ in 0..2 {
        assert!(!Session::start(&source, &follower.files, IN_SYNC).commit().await);
        assert!(source.has_corrupt_write());
    }

    let source = leader.files.lead().await.unwrap();
    open_log(&source, "a", Position::default()).unwrap().rewrite_unflushed().unwrap();
    let _session = Session::connect(&source, &follower, IN_SYNC).await;
    assert!(!source.has_corrupt_write());
}

#[tokio::test(start_paused = true)]
async fn corrupt_last_record_is_not_truncated_before_an_in_sync_follower_was_asked() {
    let Pair { mut leader, follower, session, .. } = create_pair(Duration::ZERO).await;
    session.close().await;
    leader.flip_bit(LAST_SEGMENT, 463);
    leader.restart(false);
    let source = leader.files.lead().await.unwrap();
    source.set_in_sync_hubs([IN_SYNC.hub]);
    sleep(INDEX_TIME).await;
    assert!(open_log(&source, "a", Position::default()).is_err());

    let _session = Session::connect(&source, &follower, IN_SYNC).await;
    let mut log = open_log(&source, "a", Position::default()).unwrap();
    assert_eq!(read_records(&mut log).await.len(), RECORD_COUNT);
}

#[tokio::test(start_paused = true)]
async fn follower_that_is_out_of_sync_does_not_undo_a_truncation() {
    let Pair { mut leader, follower, session, mut log, .. } = create_pair(Duration::ZERO).await;
    session.close().await;
    log.truncate(Position { segment: 2, offset: 116 }).unwrap();
    leader.restart(false);
    let (expected, options) =
        (leader.take_snapshot(), SessionOptions { is_protected: false, ..IN_SYNC });
    let _session = Session::connect(&leader.files.lead().await.unwrap(), &follower, options).await;
    assert_eq!([leader.take_snapshot(), follower.take_snapshot()], [expected.clone(), expected]);
}

#[tokio::test(start_paused = true)]
async fn new_follower_waits_for_the_in_sync_one_that_can_repair_the_leader() {
    for (path, offset) in [(FIRST_SEGMENT, 0), (LAST_SEGMENT, 463)] {
        for is_follower_wiped in [false, true] {
            let Pair { mut leader, follower, session, expected, .. } =
                create_pair(Duration::ZERO).await;
            session.close().await;
            leader.flip_bit(path, offset);
            leader.restart(false);
            let source = leader.files.lead().await.unwrap();
            source.set_in_sync_hubs([IN_SYNC.hub]);
            let (other, options) = (Node::new(2), SessionOptions { hub: 2, ..UNPROTECTED });
            let mut session = Session::start(&source, &other.files, options);
            sleep(INDEX_TIME).await;
            assert_eq!(*session.progress.borrow(), None);

            let (follower, options) =
                if is_follower_wiped { (Node::new(3), UNPROTECTED) } else { (follower, IN_SYNC) };
            let _session = Session::connect(&source, &follower, options).await;
            assert!(session.commit().await);
            assert_eq!(other.take_snapshot() == expected, !is_follower_wiped);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn rolled_back_leader_takes_files_that_share_no_record_with_its_own() {
    let Pair { leader, follower, source, mut session, mut log, .. } =
        create_pair(Duration::ZERO).await;
    let rolled_back = Node::open(leader.disk.create_snapshot(), u64::MAX).unwrap();
    (0..20).for_each(|_| _ = append_record(&mut log, &[99; 100]).unwrap());
    (1..=3).for_each(|segment| log.free_segment(segment));
    source.directory().child("topics/a").remove("0000000001.state").unwrap();
    assert!(session.commit().await);
    session.close().await;

    let (path, options) =
        ("topics/a/0000000004.log", SessionOptions { may_be_ahead: true, ..IN_SYNC });
    Session::connect(&rolled_back.files.lead().await.unwrap(), &follower, options).await;
    assert_eq!(rolled_back.take_snapshot().get(path), Some(&leader.take_snapshot()[path]));
}
