mod metadata;
mod reconciliation;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, anyhow};
use futures::TryFutureExt;
use nsq_log::Position;
use nsq_protocol::{Bodies, name::is_ephemeral};
use nsq_queue::{DesiredTopic, HubLink, Nanos, Now, Topic, TopicStats};
use parking_lot::Mutex;
use tokio::sync::futures::Notified;
use tokio::sync::{Notify, oneshot};

use super::commit_gate::{CommitGate, ShardLease};
use super::flush::{Flush, FlushError, FlushGeneration, FlushState};
use super::group_commit::{GroupCommit, GroupMember};
use super::topic_loop::{WorkerContext, run_topic_loop};
use super::waiter_queue::WaiterQueue;
use crate::clock::Clock;
use metadata::TopicMetadata;
use reconciliation::PendingDesired;

/// The only way to access an open topic. Every access wakes the topic's task if it needs to run.
#[derive(Debug)]
pub struct TopicHandle {
    name: String,
    clock: Clock,
    /// `None` unless the topic's files belong to a shard.
    commit_gate: Option<Arc<dyn CommitGate>>,
    /// `None` once the topic is deleted.
    state: Mutex<Option<TopicState>>,
    pending_desired: PendingDesired,
    wakeup: Notify,
    /// Written only while `state` is locked.
    failed_flush_count: AtomicU64,
    metadata: Mutex<TopicMetadata>,
    group_commit: Mutex<GroupCommit>,
    redrive_lock: tokio::sync::Mutex<()>,
}

#[derive(Debug)]
struct TopicState {
    topic: Topic,
    /// The deadline that the task sleeps until, or `None` if it is about to run.
    timer_deadline: Option<Nanos>,
    flush: FlushState,
    /// The publishes that wait for a hub's acknowledgement, by the end of their write in the log.
    handoff_waiters: WaiterQueue<Position>,
    accepts_handoff_waiters: bool,
    is_moving_dead_letters: bool,
    /// The error of the last reconciliation, until it is reported.
    reconcile_error: Option<io::Error>,
}

impl TopicState {
    fn resolve_handoff_waiters(&mut self) {
        if !self.handoff_waiters.is_empty() {
            self.handoff_waiters.fail_up_to(self.topic.loss_position());
            self.handoff_waiters.complete_up_to(self.topic.find_handed_off_position());
        }
    }
}

/// What the topic's task must do next.
pub(super) struct TopicWork {
    /// A flush to run.
    pub flush: Option<Flush>,
    /// Whether to start moving dead letters.
    pub has_dead_letters: bool,
    /// When to call [`TopicHandle::advance_time`] again.
    pub deadline: Nanos,
}

impl TopicHandle {
    /// Takes ownership of `topic`, and starts its task. Its first access applies `desired`.
    pub fn spawn(
        name: &str,
        mut topic: Topic,
        desired: DesiredTopic,
        context: WorkerContext,
    ) -> Arc<Self> {
        let commit_gate = context.commit_gate.clone().filter(|_| !is_ephemeral(name));
        if let Some(gate) = &commit_gate {
            topic.set_lease(Arc::new(ShardLease(gate.clone())));
        }
        let handle = Arc::new(Self {
            name: name.to_owned(),
            clock: context.clock,
            commit_gate,
            state: Mutex::new(Some(TopicState {
                topic,
                timer_deadline: None,
                flush: FlushState::default(),
                handoff_waiters: WaiterQueue::default(),
                accepts_handoff_waiters: true,
                is_moving_dead_letters: false,
                reconcile_error: None,
            })),
            pending_desired: PendingDesired::default(),
            wakeup: Notify::new(),
            failed_flush_count: AtomicU64::new(0),
            metadata: Mutex::default(),
            group_commit: Mutex::default(),
            redrive_lock: Default::default(),
        });
        handle.set_desired(desired);
        tokio::spawn(run_topic_loop(handle.clone(), context));
        handle
    }

    /// The name of the topic.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs `action` with the topic locked. Returns `None` if the topic is deleted.
    pub fn with_topic<R>(&self, action: impl FnOnce(&mut Topic, Now) -> R) -> Option<R> {
        self.with_state(|state, now| action(&mut state.topic, now))
    }

    /// Returns the topic's statistics, or `None` if it is deleted.
    pub fn collect_stats(&self) -> Option<TopicStats> {
        self.with_topic(|topic, _| topic.collect_stats())
    }

    /// Whether the topic exists and has a channel named `channel`.
    pub fn has_channel(&self, channel: &str) -> bool {
        self.with_topic(|topic, _| topic.has_channel(channel)) == Some(true)
    }

    /// Describes the failure of the last write or flush. The topic retries both until they succeed.
    pub fn find_disk_error(&self) -> Option<String> {
        let state = self.state.lock();
        let TopicState { topic, flush, .. } = state.as_ref()?;
        match topic.write_error() {
            Some(error) => Some(format!("cannot write to topic {}: {error}", self.name)),
            None => Some(format!("cannot flush topic {}: {}", self.name, flush.error_message()?)),
        }
    }

    /// Runs `action` with the topic locked. If it succeeds, drops the topic, which ends its
    /// subscriptions and its task.
    pub fn close_after<R>(&self, action: impl FnOnce() -> io::Result<R>) -> io::Result<R> {
        let mut state = self.state.lock();
        let result = action()?;
        *state = None;
        self.wakeup.notify_one();
        Ok(result)
    }

    /// Adds a publish to a group commit, unless a separate write is expected to be faster.
    pub fn join_group_commit(&self, client: SocketAddr, batches: &[Bodies]) -> Option<GroupMember> {
        self.group_commit.lock().join(client, batches)
    }

    /// The value to read before a write, and to pass to [`Self::request_flush`] after it.
    pub fn flush_generation(&self) -> FlushGeneration {
        FlushGeneration(self.failed_flush_count.load(Ordering::Relaxed))
    }

    /// Requests a flush. The receiver completes once every write since `generation` was read is
    /// durable, and on a shard committed, or fails if one of them may have been lost.
    pub fn request_flush(&self, generation: FlushGeneration) -> oneshot::Receiver<()> {
        let (waiter, receiver) = oneshot::channel();
        self.with_state(|state, _| {
            if generation == self.flush_generation() {
                state.flush.add_waiter(waiter);
            }
            state.topic.request_flush();
        });
        receiver
    }

    /// Writes a checkpoint, and waits until it is durable, and on a shard committed.
    pub async fn commit_changes(&self) -> anyhow::Result<()> {
        let (name, generation) = (&self.name, self.flush_generation());
        (self
            .with_topic(Topic::save_changes)
            .with_context(|| format!("topic {name} was closed"))?)
        .with_context(|| format!("cannot write a checkpoint of topic {name}"))?;
        (self.request_flush(generation).await).map_err(|_| anyhow!("cannot flush topic {name}"))
    }

    /// Waits until no other redrive reads this topic, so that no dead letter is returned twice.
    pub async fn lock_redrive(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.redrive_lock.lock().await
    }

    /// Like [`Self::request_flush`], but waits for no fsync if a follower on another node can hold
    /// the writes: the receiver then completes once every in-sync follower has written them.
    pub fn request_replication(
        self: &Arc<Self>,
        generation: FlushGeneration,
    ) -> oneshot::Receiver<()> {
        let gate = self.commit_gate().filter(|_| generation == self.flush_generation());
        let Some(replication) = gate.and_then(|gate| gate.request_replication()) else {
            return self.request_flush(generation);
        };
        let (mut waiter, receiver) = oneshot::channel();
        let topic = self.clone();
        // The last follower on another node can leave the in-sync set while the leader stays.
        let replication = replication.or_else(move |_| topic.request_flush(generation));
        tokio::spawn(async move {
            tokio::select! {
                biased;
                result = replication => drop(result.map(|()| waiter.send(()))),
                () = waiter.closed() => {}
            }
        });
        receiver
    }

    /// Returns a receiver that completes once hubs have acknowledged the log up to `log_end`. It
    /// fails if a read finds messages to be lost meanwhile.
    pub fn wait_for_handoff(&self, log_end: Position) -> oneshot::Receiver<()> {
        let (waiter, receiver) = oneshot::channel();
        self.with_state(|state, _| {
            if state.accepts_handoff_waiters {
                state.handoff_waiters.add(log_end, waiter);
            }
        });
        receiver
    }

    /// Drops the batches up to `sequence`, which the hub of `link` has acknowledged.
    pub fn handle_handoff_ack(&self, link: HubLink, stream_id: u64, sequence: u64) {
        self.with_state(|state, now| {
            state.topic.handle_handoff_ack(link, stream_id, sequence, now);
            // The task checks the waiters once for all acknowledgements that precede its next run.
            if !state.handoff_waiters.is_empty() && !state.topic.is_handoff_idle(now) {
                self.wakeup.notify_one();
            }
        });
    }

    /// Fails every current and future [`Self::wait_for_handoff`].
    pub fn fail_handoff_waiters(&self) {
        self.with_state(|state, _| {
            (state.handoff_waiters, state.accepts_handoff_waiters) =
                (WaiterQueue::default(), false);
        });
    }

    /// Allows the topic to be sent to [`WorkerContext::dead_letter_sender`] again.
    pub fn end_dead_letter_move(&self) {
        self.with_state(|state, _| state.is_moving_dead_letters = false);
        self.wakeup.notify_one();
    }

    /// The gate through which flushes commit, if the topic's files belong to a shard.
    pub(super) fn commit_gate(&self) -> Option<&Arc<dyn CommitGate>> {
        self.commit_gate.as_ref()
    }

    /// Runs the timers that are due, and completes handoff waiters. Returns `None` if the topic is deleted.
    pub(super) fn advance_time(&self) -> Option<TopicWork> {
        let mut state = self.state.lock();
        let state = state.as_mut()?;
        self.apply_pending_desired(state);
        state.topic.advance_time(self.clock.now());
        state.resolve_handoff_waiters();
        let deadline = *state.timer_deadline.insert(state.topic.deadline());
        let has_dead_letters = !state.is_moving_dead_letters
            && state.topic.iter_channels_with_dead_letters().next().is_some();
        state.is_moving_dead_letters |= has_dead_letters;
        Some(TopicWork { flush: state.flush.begin(&mut state.topic), has_dead_letters, deadline })
    }

    /// Completes when [`Self::advance_time`] must be called before its deadline.
    pub(super) fn wait_for_wakeup(&self) -> Notified<'_> {
        self.wakeup.notified()
    }

    /// Reports the `result` of `flush` to the topic, and then to the flush's waiters.
    pub(super) fn end_flush(&self, flush: Flush, result: Result<(), FlushError>) {
        let Flush { pending, mut waiters } = flush;
        self.with_state(|state, now| {
            state.flush.end(&mut state.topic, &self.name, pending, result.as_ref().err(), now);
            if result.is_err() {
                self.failed_flush_count.fetch_add(1, Ordering::Relaxed);
            }
        });
        if result.is_ok() {
            waiters.complete_up_to(());
        }
    }

    fn with_state<R>(&self, action: impl FnOnce(&mut TopicState, Now) -> R) -> Option<R> {
        let mut state = self.state.lock();
        let state = state.as_mut()?;
        self.apply_pending_desired(state);
        let now = self.clock.now();
        let result = action(state, now);
        // Otherwise a link's poll or an acknowledgement follows.
        if !state.handoff_waiters.is_empty() && state.topic.is_handoff_idle(now) {
            state.resolve_handoff_waiters();
        }
        if let Some(deadline) = state.timer_deadline
            && (state.topic.deadline() < deadline || state.flush.can_begin(&state.topic))
        {
            state.timer_deadline = None;
            self.wakeup.notify_one();
        }
        Some(result)
    }
}
