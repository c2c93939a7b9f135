//! Runs the flushes of all topics of one broker.

use std::io;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture, Shared};
use nsq_queue::PendingFlush;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::flush::{Flush, FlushError};
use super::{CommitGate, LeadershipLost, TopicHandle, WorkerContext};

/// A file system serves concurrent fsyncs with one journal commit, and a slow topic occupies only
/// one of these threads. The limit leaves the rest of the blocking pool to other work.
const MAX_FLUSH_THREADS: usize = 16;

type SharedCommit = Shared<BoxFuture<'static, Result<(), LeadershipLost>>>;

/// Fsyncs topics concurrently, and makes flushes that begin together share one commit.
#[derive(Debug)]
pub struct FlushScheduler {
    thread_permits: Semaphore,
    /// A commit that has not been requested yet, and so will cover every write so far.
    next_commit: Mutex<Option<SharedCommit>>,
}

impl Default for FlushScheduler {
    fn default() -> Self {
        Self { thread_permits: Semaphore::new(MAX_FLUSH_THREADS), next_commit: Mutex::default() }
    }
}

impl FlushScheduler {
    /// Runs `flush` in the background, and reports its result to `topic`. On a shard, it ends only
    /// once both the local fsync and the commit have.
    pub(super) fn spawn_flush(topic: Arc<TopicHandle>, flush: Flush, context: &WorkerContext) {
        let Flush { pending, waiters } = flush;
        let gate = topic.commit_gate().filter(|_| pending.has_writes());
        let commit = gate.map(|gate| context.flush_scheduler.join_commit(gate.clone()));
        let context = context.clone();
        tokio::spawn(async move {
            let Some((pending, sync_result)) = sync_files(pending, context).await else { return };
            // A fenced shard's file operations fail too, which is no disk error.
            let result = match OptionFuture::from(commit).await {
                Some(Err(LeadershipLost)) => Err(FlushError::LeadershipLost),
                Some(Ok(())) | None => sync_result.map_err(FlushError::Io),
            };
            topic.end_flush(Flush { pending, waiters }, result);
        });
    }

    /// Returns a commit that covers every write so far. A new task requests it, so the topics whose
    /// tasks are already runnable join it too.
    fn join_commit(self: &Arc<Self>, gate: Arc<dyn CommitGate>) -> SharedCommit {
        let spawn_commit = || {
            let scheduler = self.clone();
            let task = tokio::spawn(async move {
                scheduler.next_commit.lock().take();
                gate.request_commit().await
            });
            task.map(|result| result.unwrap_or(Err(LeadershipLost))).boxed().shared()
        };
        self.next_commit.lock().get_or_insert_with(spawn_commit).clone()
    }
}

/// Runs `pending`, on the blocking pool if it blocks. Returns `None` if the runtime shuts down.
async fn sync_files(
    pending: PendingFlush,
    context: WorkerContext,
) -> Option<(PendingFlush, io::Result<()>)> {
    if !pending.is_blocking() {
        let result = pending.run();
        return Some((pending, result));
    }
    let WorkerContext { clock, metrics, flush_scheduler, .. } = context;
    let _permit = flush_scheduler.thread_permits.acquire().await.ok()?;
    let task = tokio::task::spawn_blocking(move || {
        let start_time = clock.now().monotonic;
        let result = pending.run();
        metrics.record_flush(clock.now().monotonic.saturating_sub(start_time));
        (pending, result)
    });
    task.await.ok()
}
