//! The task that runs a topic's timers and starts its flushes.

use std::sync::Arc;

use nsq_queue::NEVER;
use tokio::sync::mpsc;
use tokio::time::timeout_at;

use super::flush_scheduler::FlushScheduler;
use super::{CommitGate, TopicHandle};
use crate::clock::Clock;
use crate::metrics::BrokerMetrics;

/// The dependencies that all topic tasks share.
#[derive(Clone, Debug)]
pub struct WorkerContext {
    pub clock: Clock,
    pub metrics: Arc<BrokerMetrics>,
    /// `None` unless the topics belong to a shard.
    pub commit_gate: Option<Arc<dyn CommitGate>>,
    pub flush_scheduler: Arc<FlushScheduler>,
    /// Receives each topic that has dead letters to move. The topic is not sent again before
    /// [`TopicHandle::end_dead_letter_move`].
    pub dead_letter_sender: mpsc::UnboundedSender<Arc<TopicHandle>>,
}

/// Runs until the topic is deleted. An idle topic has no timer.
pub(super) async fn run_topic_loop(topic: Arc<TopicHandle>, context: WorkerContext) {
    while let Some(work) = topic.advance_time() {
        if work.has_dead_letters {
            // The receiver is dropped only when the runtime shuts down.
            _ = context.dead_letter_sender.send(topic.clone());
        }
        if let Some(flush) = work.flush {
            FlushScheduler::spawn_flush(topic.clone(), flush, &context);
        }
        match work.deadline {
            NEVER => topic.wait_for_wakeup().await,
            time => _ = timeout_at(context.clock.to_instant(time), topic.wait_for_wakeup()).await,
        }
    }
}
