use std::path::Path;
use std::task::Waker;
use std::time::Duration;

use futures::future::BoxFuture;
use nsq_log::{Directory, Quota};
use nsq_memory::MemoryBudget;
use nsq_peer::Handoff;
use nsq_queue::{DeferredQuota, HandoffTarget, HubLink, Route, Routing, TopicConfig};
use nsq_storage_tests::{DiskOperation, FaultyDisk};
use tokio::sync::mpsc;
use tokio::sync::oneshot::error::TryRecvError;

use super::*;
use crate::worker::LeadershipLost;

/// A gate whose requests the test completes.
#[derive(Debug, Default)]
struct ManualGate {
    commits: Mutex<Vec<oneshot::Sender<()>>>,
    /// `None` if no follower is on another node.
    replications: Mutex<Option<Vec<oneshot::Sender<()>>>>,
}

/// Returns a future that fails if the sender that is added to `requests` is dropped.
fn add_request(
    requests: &mut Vec<oneshot::Sender<()>>,
) -> BoxFuture<'static, Result<(), LeadershipLost>> {
    let (sender, receiver) = oneshot::channel();
    requests.push(sender);
    Box::pin(async { receiver.await.map_err(|_| LeadershipLost) })
}

impl CommitGate for ManualGate {
    fn request_commit(&self) -> BoxFuture<'static, Result<(), LeadershipLost>> {
        add_request(&mut self.commits.lock())
    }

    fn request_replication(&self) -> Option<BoxFuture<'static, Result<(), LeadershipLost>>> {
        self.replications.lock().as_mut().map(add_request)
    }

    fn has_quorum(&self) -> bool {
        true
    }

    fn lease_expiry_time(&self) -> Nanos {
        nsq_queue::NEVER
    }
}

impl ManualGate {
    /// Waits until all tasks are idle, and takes the only commit request.
    async fn take_commit(&self) -> oneshot::Sender<()> {
        run_until_idle().await;
        let [commit] = std::mem::take(&mut *self.commits.lock()).try_into().unwrap();
        commit
    }
}

/// The paused clock advances only once no task is runnable.
async fn run_until_idle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

fn create_context(commit_gate: Option<Arc<dyn CommitGate>>) -> WorkerContext {
    WorkerContext {
        commit_gate,
        clock: Clock::system(),
        metrics: Arc::default(),
        flush_scheduler: Arc::default(),
        dead_letter_sender: mpsc::unbounded_channel().0,
    }
}

fn spawn_topic(directory: Directory) -> Arc<TopicHandle> {
    spawn_named_topic("t", directory, create_context(None))
}

fn spawn_shard_topic(directory: Directory) -> (Arc<TopicHandle>, Arc<ManualGate>) {
    let gate = Arc::<ManualGate>::default();
    (spawn_named_topic("t", directory, create_context(Some(gate.clone()))), gate)
}

fn spawn_named_topic(name: &str, directory: Directory, context: WorkerContext) -> Arc<TopicHandle> {
    let (clock, memory) = (context.clock, Arc::new(MemoryBudget::unlimited()));
    let config = TopicConfig {
        quota: Arc::new(Quota::new(u64::MAX)),
        deferred_quota: Arc::new(DeferredQuota::new(1, &memory)),
        memory,
        segment_bytes: 1000,
        is_ephemeral: false,
        is_clustered: false,
        seed: 0,
    };
    let topic = Topic::open(directory, config, clock.now()).unwrap();
    TopicHandle::spawn(name, topic, DesiredTopic::default(), context)
}

fn write_message(topic: &TopicHandle) -> FlushGeneration {
    let generation = topic.flush_generation();
    topic.with_topic(|topic, now| topic.publish(&[Bodies(b"\0\0\0\x01x")], 0, now).unwrap());
    generation
}

#[tokio::test]
async fn write_before_a_failed_flush_is_never_reported_as_durable() {
    let disk = FaultyDisk::new(0, None);
    let topic = spawn_topic(Directory::new(Arc::new(disk.clone()), ""));

    let stale_generation = write_message(&topic);
    disk.set_failure_rate(DiskOperation::Sync, 1.0);
    assert!(topic.request_flush(write_message(&topic)).await.is_err());
    disk.clear_faults();
    assert!(topic.request_flush(stale_generation).await.is_err());
    assert!(topic.request_flush(write_message(&topic)).await.is_ok());
}

#[tokio::test]
async fn topic_closes_only_if_the_last_action_succeeds() {
    let topic = spawn_topic(Directory::in_memory());
    assert!(topic.close_after(|| Err::<(), _>(io::Error::other("injected"))).is_err());
    assert!(topic.collect_stats().is_some());

    let flush = topic.request_flush(write_message(&topic));
    topic.close_after(|| Ok(())).unwrap();
    assert!(topic.collect_stats().is_none());
    assert!(flush.await.is_err());
}

#[tokio::test(start_paused = true)]
async fn tombstone_expires_after_45_seconds() {
    let topic = spawn_topic(Directory::in_memory());
    assert!(!topic.is_tombstoned());
    topic.set_tombstone();
    tokio::time::advance(Duration::from_secs(44)).await;
    assert!(topic.is_tombstoned());
    tokio::time::advance(Duration::from_secs(1)).await;
    assert!(!topic.is_tombstoned());
}

#[tokio::test(start_paused = true)]
async fn flush_on_a_shard_waits_for_a_commit_that_covers_the_write() {
    let (topic, gate) = spawn_shard_topic(Directory::in_memory());
    let mut first = topic.request_flush(write_message(&topic));
    let first_commit = gate.take_commit().await;
    let mut second = topic.request_flush(write_message(&topic));
    assert_eq!(first.try_recv(), Err(TryRecvError::Empty));

    first_commit.send(()).unwrap();
    let second_commit = gate.take_commit().await;
    assert_eq!((first.try_recv(), second.try_recv()), (Ok(()), Err(TryRecvError::Empty)));
    second_commit.send(()).unwrap();
    second.await.unwrap();

    topic.request_flush(topic.flush_generation()).await.unwrap();
    assert!(gate.commits.lock().is_empty(), "a flush without writes requested a commit");
}

#[tokio::test(start_paused = true)]
async fn concurrent_flushes_of_many_topics_share_one_commit() {
    let gate = Arc::<ManualGate>::default();
    let context = create_context(Some(gate.clone()));
    let spawn = |_| spawn_named_topic("t", Directory::in_memory(), context.clone());
    let topics: Vec<_> = (0..200).map(spawn).collect();
    let flushes: Vec<_> =
        topics.iter().map(|topic| topic.request_flush(write_message(topic))).collect();
    gate.take_commit().await.send(()).unwrap();
    futures::future::try_join_all(flushes).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn lost_leadership_fails_waiters_and_is_no_disk_error() {
    let (topic, gate) = spawn_shard_topic(Directory::in_memory());
    let first = topic.request_flush(write_message(&topic));
    let commit = gate.take_commit().await;
    let second = topic.request_flush(write_message(&topic));
    drop(commit);
    assert!(first.await.is_err() && second.await.is_err());
    assert_eq!(topic.find_disk_error(), None);
}

#[tokio::test(start_paused = true)]
async fn commit_does_not_hide_a_failed_local_fsync() {
    let disk = FaultyDisk::new(0, None);
    let (topic, gate) = spawn_shard_topic(Directory::new(Arc::new(disk.clone()), ""));
    disk.set_failure_rate(DiskOperation::Sync, 1.0);
    let flush = topic.request_flush(write_message(&topic));
    gate.take_commit().await.send(()).unwrap();
    assert!(flush.await.is_err());
    assert!(topic.find_disk_error().is_some());
}

#[tokio::test(start_paused = true)]
async fn ephemeral_topic_on_a_shard_needs_no_commit() {
    let gate = Arc::<ManualGate>::default();
    let context = create_context(Some(gate.clone()));
    let topic = spawn_named_topic("t#ephemeral", Directory::in_memory(), context);
    let mut flush = topic.request_flush(write_message(&topic));
    run_until_idle().await;
    assert_eq!((flush.try_recv(), gate.commits.lock().len()), (Ok(()), 0));
}

#[tokio::test(start_paused = true)]
async fn replication_replaces_the_commit_only_with_a_follower_on_another_node() {
    let (topic, gate) = spawn_shard_topic(Directory::in_memory());
    let fallback = topic.request_replication(write_message(&topic));
    gate.take_commit().await.send(()).unwrap();
    fallback.await.unwrap();

    *gate.replications.lock() = Some(Vec::new());
    let [replicated, mut interrupted, _] =
        [(); 3].map(|()| topic.request_replication(write_message(&topic)));
    run_until_idle().await;
    let [first, second, cancelled] = gate.replications.lock().take().unwrap().try_into().unwrap();
    assert!(cancelled.is_closed() && gate.commits.lock().is_empty());
    first.send(()).unwrap();
    replicated.await.unwrap();

    // The last follower on another node leaves.
    drop(second);
    let commit = gate.take_commit().await;
    assert_eq!(interrupted.try_recv(), Err(TryRecvError::Empty));
    commit.send(()).unwrap();
    interrupted.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn replication_fails_when_the_shard_closes() {
    let (topic, gate) = spawn_shard_topic(Directory::in_memory());
    *gate.replications.lock() = Some(Vec::new());
    let replication = topic.request_replication(write_message(&topic));
    topic.close_after(|| Ok(())).unwrap();
    gate.replications.lock().take();
    assert!(replication.await.is_err());
}

#[tokio::test(start_paused = true)]
async fn handoff_of_a_corrupt_block_fails_its_waiter_and_no_later_one() {
    let disk = FaultyDisk::new(0, None);
    let directory = Directory::new(Arc::new(disk.clone()), "t");
    directory.create().unwrap();
    let topic = spawn_topic(directory);
    let cursor_target = HandoffTarget::AnyOtherHub;
    let routing = Routing { route: Route::ThroughHub, cursor_target, ..Routing::default() };
    topic.set_desired(DesiredTopic { routing, ..DesiredTopic::default() });
    let publish = || {
        write_message(&topic);
        topic.wait_for_handoff(topic.with_topic(|topic, _| topic.log_end()).unwrap())
    };
    let hand_off = || {
        topic.with_topic(|topic, now| {
            let (link, mut frame) = (HubLink { hub: 0, connection_id: 1 }, Vec::new());
            assert!(topic.poll_handoff(link, &mut frame, Waker::noop(), now).is_ready());
            let (handoff, _) = Handoff::decode_payload(&frame).unwrap();
            topic.handle_handoff_ack(link, handoff.stream_id, handoff.first_sequence, now);
        })
    };

    let lost = publish();
    // The idle log releases its cache.
    tokio::time::sleep(Duration::from_secs(5)).await;
    let files = disk.list_file_sizes(Path::new("t"));
    let (name, _) = files.iter().find(|(name, _)| name.ends_with(".log")).unwrap();
    disk.corrupt(&Path::new("t").join(name), 16, b"corrupt");
    hand_off();
    assert!(lost.await.is_err());

    let intact = publish();
    hand_off();
    intact.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn steady_flush_is_one_disk_operation_and_a_new_segment_syncs_no_parent() {
    let disk = FaultyDisk::new(0, None);
    let topic = spawn_topic(Directory::new(Arc::new(disk.clone()), ""));
    let count_flush_operations = async || {
        let generation = write_message(&topic);
        let old_count = disk.stats().operation_count;
        topic.request_flush(generation).await.unwrap();
        disk.stats().operation_count - old_count
    };
    count_flush_operations().await;
    for _ in 0..10 {
        assert_eq!(count_flush_operations().await, 1);
    }

    // The idle log seals its segment.
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(topic.with_topic(|topic, _| topic.log_end().offset), Some(0));
    assert_eq!(count_flush_operations().await, 2, "expected fsyncs of the file and its directory");
}
