//! A topic: one log, and the cursors that read it.
//!
//! [`Topic`] coordinates parts that own the state: [`TopicLog`], [`CursorSet`], [`Appender`],
//! [`Checkpointer`], [`Compactor`], [`HandoffSender`], [`HandoffReceiver`] and [`Timers`]. Its public
//! methods are grouped by use case in the modules of `api`.

mod api;
mod appender;
mod block_writer;
mod checkpoint;
mod checkpointer;
mod compactor;
mod dead_letter_counter;
mod dead_letter_retention;
mod deferred_quota;
mod errors;
mod gap;
mod limits;
mod recovery;
mod retention;
mod search;
mod segment_index;
mod timers;

use std::io;
use std::sync::Arc;

use nsq_log::{Position, Quota};
use nsq_memory::MemoryBudget;
use nsq_settings::TopicSettings;

use crate::channel::Channel;
use crate::cursor_set::CursorSet;
use crate::handoff::{HandoffReceiver, HandoffSender};
use crate::queue::Queue;
use crate::topic_log::TopicLog;
use crate::{CursorId, Lease, Nanos, Now, Routing};
pub use api::{
    DeadLetterBatch, EditError, ImportedMessage, PendingFlush, Redrive, RedriveError, SearchMatch,
};
use appender::Appender;
use checkpointer::{CheckpointSources, Checkpointer};
use compactor::Compactor;
use dead_letter_counter::DeadLetterCounter;
pub use dead_letter_counter::OriginCounts;
pub use deferred_quota::DeferredQuota;
use deferred_quota::DeferredReservation;
pub use errors::{PublishError, ReceiveError};
use recovery::UnclaimedMessages;
pub use search::{PageToken, SearchQuery};
use segment_index::SegmentIndex;
use timers::Timers;

/// The resources and the fixed properties of a topic.
#[derive(Clone, Debug)]
pub struct TopicConfig {
    /// The byte quota of the log.
    pub quota: Arc<Quota>,
    /// The broker's memory budget.
    pub memory: Arc<MemoryBudget>,
    /// The broker's limit on the delay queues' entries in memory.
    pub deferred_quota: Arc<DeferredQuota>,
    /// The size at which the log starts a new segment.
    pub segment_bytes: u32,
    /// Whether all of the topic's cursors discard messages when they fall too far behind.
    pub is_ephemeral: bool,
    /// In a cluster, the topic's own backlog waits for a durable channel.
    pub is_clustered: bool,
    /// Seeds message ids and handoff stream ids, so it must differ for every [`Topic::open`].
    pub seed: u64,
}

/// A topic and its channels on one broker.
#[derive(Debug)]
pub struct Topic {
    config: TopicConfig,
    settings: TopicSettings,
    routing: Routing,
    is_paused: bool,
    /// `None` unless the topic is replicated.
    lease: Option<Arc<dyn Lease>>,
    /// Whether the channels have the lease, and so deliver only flushed messages.
    delivers_after_flush: bool,
    log: TopicLog,
    cursors: CursorSet,
    appender: Appender,
    checkpointer: Checkpointer,
    compactor: Compactor,
    sender: HandoffSender,
    receiver: HandoffReceiver,
    timers: Timers,
    deferred: DeferredReservation,
    /// Empty after the first [`Self::reconcile`].
    unclaimed: UnclaimedMessages,
    counters: TopicCounters,
    /// Whether the latest check of the `limits` setting rejected a write.
    is_at_limit: bool,
    /// `None` unless [`Self::count_dead_letters`] is used.
    dead_letter_counter: Option<Box<DeadLetterCounter>>,
    /// Of the segment that [`Self::browse_backward`] has read last.
    segment_index: Option<Box<SegmentIndex>>,
}

/// The counters of [`crate::TopicStats`] that no part keeps.
#[derive(Debug, Default)]
struct TopicCounters {
    published: u64,
    published_bytes: u64,
    received: u64,
    dropped: u64,
}

impl Topic {
    /// When [`Self::advance_time`] is next needed. Any other call may make it earlier.
    pub fn deadline(&self) -> Nanos {
        self.timers.deadline()
    }

    /// Handles timeouts, delivers messages that have become due, and runs maintenance if it is due.
    pub fn advance_time(&mut self, now: Now) {
        if !self.timers.clear_dispatch_if_due(now.monotonic) {
            return;
        }
        self.update_cursors(now, |topic| {
            topic
                .cursors
                .iter_channels_mut()
                .for_each(|channel| channel.handle_timeouts(now.monotonic));
            topic.spill_delay_queues(now);
        });
        if self.timers.is_maintenance_due(now.monotonic) {
            self.run_maintenance(now);
        }
        self.wake_links(now);
    }

    /// The position at which the next message will be written.
    pub fn log_end(&self) -> Position {
        self.log.end()
    }

    /// The newest timestamp of any message that may still be in the topic.
    pub fn newest_timestamp(&self) -> Nanos {
        self.log.newest_timestamp()
    }

    /// Changes the channel `id`, then dispatches it and rearms the timers. Returns `None` if the
    /// channel was deleted.
    ///
    /// Every change that can make a message deliverable goes through this or [`Self::update_cursors`].
    fn update_channel<T>(
        &mut self,
        id: CursorId,
        now: Now,
        update: impl FnOnce(&mut Channel) -> T,
    ) -> Option<T> {
        let queue = self.cursors.get_mut(id)?;
        let result = update(queue.as_channel_mut()?);
        dispatch_queue(
            queue,
            &mut self.log,
            &mut self.sender,
            &mut self.timers,
            &self.routing,
            now,
        );
        Some(result)
    }

    /// Changes any number of cursors, then dispatches all of them and rearms the timers.
    fn update_cursors<T>(&mut self, now: Now, update: impl FnOnce(&mut Self) -> T) -> T {
        let result = update(self);
        for queue in self.cursors.iter_mut() {
            dispatch_queue(
                queue,
                &mut self.log,
                &mut self.sender,
                &mut self.timers,
                &self.routing,
                now,
            );
        }
        result
    }

    /// Makes the links poll for handoffs, and schedules their backoffs and timeouts.
    fn wake_links(&mut self, now: Now) {
        self.sender.wake_links();
        self.timers.schedule_dispatch(self.sender.find_deadline(self.routing.route, now.monotonic));
    }

    /// Writes a checkpoint if there is a change that a replay of the log would not repeat.
    fn write_required_checkpoint(&mut self, now: Now) -> io::Result<()> {
        if self.checkpointer.is_required(&self.cursors) {
            self.write_checkpoint(now)
        } else {
            Ok(())
        }
    }

    /// Writes a checkpoint, and schedules the maintenance that flushes it.
    fn write_checkpoint(&mut self, now: Now) -> io::Result<()> {
        self.timers.schedule_periodic_maintenance(now.monotonic);
        let sources = CheckpointSources {
            log: &self.log,
            cursors: &mut self.cursors,
            dedup_window: self.appender.dedup_window_mut(),
            sender: &self.sender,
            receiver: &self.receiver,
        };
        self.checkpointer.write(sources, now)?;
        self.compactor.record_checkpoint();
        self.compactor.record_pages(&self.cursors);
        Ok(())
    }
}

/// Delivers what `queue` can deliver, offers the rest for handoff, and rearms `timers`.
fn dispatch_queue(
    queue: &mut Queue,
    log: &mut TopicLog,
    sender: &mut HandoffSender,
    timers: &mut Timers,
    routing: &Routing,
    now: Now,
) {
    queue.dispatch(log, sender.restrict_route(routing.route), now);
    timers.schedule_dispatch(queue.deadline().min(sender.wake_or_schedule(queue, routing, now)));
    timers.schedule_dispatch(queue.cursor().delay_queue().find_spill_time());
    if queue.cursor().is_dirty() {
        timers.schedule_periodic_maintenance(now.monotonic);
    }
}
