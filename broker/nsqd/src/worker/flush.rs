//! Tracks a topic's flushes, and the tasks that wait for them.

use std::io;

use nsq_log::LastError;
use nsq_queue::{Now, PendingFlush, Topic};
use tokio::sync::oneshot;

use super::waiter_queue::WaiterQueue;

/// The number of flushes of a topic that had failed before a write.
///
/// The kernel reports a write-back error only once, so a successful flush proves nothing about a
/// write from before a failed one. A writer reads this before it writes, and passes it to
/// [`super::TopicHandle::request_flush`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlushGeneration(pub(super) u64);

/// The cause of a failed flush.
#[derive(Debug)]
pub(super) enum FlushError {
    Io(io::Error),
    /// The writes may not be committed. This says nothing about the disk.
    LeadershipLost,
}

/// Allows one flush at a time, and assigns each waiter to the next flush that begins.
#[derive(Debug, Default)]
pub(super) struct FlushState {
    is_flushing: bool,
    /// The waiters of the next flush.
    waiters: WaiterQueue<()>,
    last_error: LastError,
}

/// A flush in progress. It runs without the topic's lock.
pub(super) struct Flush {
    pub pending: PendingFlush,
    /// The waiters whose writes this flush includes.
    pub waiters: WaiterQueue<()>,
}

impl FlushState {
    /// Adds a waiter for the next flush, since one in progress may not include its write.
    pub fn add_waiter(&mut self, waiter: oneshot::Sender<()>) {
        self.waiters.add((), waiter);
    }

    /// Whether `topic` has requested a flush and none is in progress.
    #[inline]
    pub fn can_begin(&self, topic: &Topic) -> bool {
        topic.is_flush_requested() && !self.is_flushing
    }

    /// Begins a flush, if [`Self::can_begin`].
    pub fn begin(&mut self, topic: &mut Topic) -> Option<Flush> {
        self.can_begin(topic).then(|| {
            self.is_flushing = true;
            Flush { pending: topic.begin_flush(), waiters: std::mem::take(&mut self.waiters) }
        })
    }

    /// Reports the end of a flush to `topic`.
    pub fn end(
        &mut self,
        topic: &mut Topic,
        topic_name: &str,
        pending: PendingFlush,
        error: Option<&FlushError>,
        now: Now,
    ) {
        topic.end_flush(pending, error.is_none(), now);
        self.is_flushing = false;
        let operation = format_args!("flush topic {topic_name}");
        match error {
            None => self.last_error.record(operation, None),
            Some(FlushError::Io(error)) => self.last_error.record(operation, Some(error)),
            Some(FlushError::LeadershipLost) => {}
        }
        if error.is_some() {
            // The error may concern their writes, and the next flush would not report it again.
            self.waiters = WaiterQueue::default();
        }
    }

    /// The error of the last flush, if it failed.
    pub fn error_message(&self) -> Option<&str> {
        self.last_error.message()
    }
}
