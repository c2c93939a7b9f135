//! A channel delivers the messages of one cursor to its consumers.
//!
//! A message's path: the [`Selector`] picks it from the [`Cursor`], `dispatch` pairs it with a
//! consumer of the [`ConsumerGroup`], `deliver` encodes it, and `subscriptions` applies its FIN.

mod backoff;
mod blockers;
mod consumer;
mod consumer_group;
mod deliver;
mod direct_delivery;
mod dispatch;
mod failures;
mod flow_limiter;
mod in_flight_set;
mod lease_guard;
mod local_prefetch;
mod memory_reservation;
mod message_filter;
mod metrics;
mod prefetch_credit;
mod prioritizer;
mod retry_barriers;
mod retry_policy;
mod selector;
mod source_rotation;
mod stall_detector;
mod subscriptions;
mod token_bucket;

use std::io;
use std::sync::Arc;

use nsq_memory::MemoryBudget;
use nsq_settings::Filter;

use crate::block::Block;
use crate::cursor::{Cursor, PriorityQueue};
use crate::ordering::Sequencer;
use crate::prefetch::{PREFETCH_TIMEOUT, Prefetcher};
use crate::range::{BacklogHead, Relocation, StoredRange};
use crate::topic_log::TopicLog;
use crate::{ChannelStats, DesiredChannel, NEVER, Nanos, Now};
use backoff::Backoff;
use blockers::CachedKey;
use consumer::Consumer;
pub use consumer::{ConsumerKey, ConsumerKind, ConsumerOptions};
use consumer_group::ConsumerGroup;
use direct_delivery::UnackedOutcomes;
pub(crate) use direct_delivery::{DirectCandidate, DirectHandoff};
use flow_limiter::FlowLimiter;
use lease_guard::LeaseGuard;
pub(crate) use metrics::{ChannelMetrics, log_lost_messages};
use retry_policy::RetryPolicy;
use selector::{SelectContext, Selector};
use source_rotation::SourceRotation;

/// A named cursor with consumers. It coordinates its parts, which hold the state.
#[derive(Debug)]
pub(crate) struct Channel {
    name: String,
    is_ephemeral: bool,
    is_paused: bool,
    is_orphaned: bool,
    retry_policy: RetryPolicy,
    flow_limiter: Option<Box<FlowLimiter>>,
    memory: Arc<MemoryBudget>,
    cursor: Cursor,
    selector: Selector,
    consumers: ConsumerGroup,
    prefetcher: Prefetcher,
    lease_guard: LeaseGuard,
    unacked_outcomes: UnackedOutcomes,
    metrics: ChannelMetrics,
    cached_key: Option<Box<CachedKey>>,
    /// One for each tier of consumers.
    source_rotations: [SourceRotation; 2],
    /// How many other messages may be delivered before the next suspect. A full RDY window between
    /// two suspects keeps about half of the consumer's throughput.
    isolation_cooldown: u64,
}

impl Channel {
    /// Creates a channel with default settings over `cursor`.
    pub fn new(name: &str, cursor: Cursor, memory: Arc<MemoryBudget>) -> Self {
        Self {
            name: name.to_owned(),
            is_ephemeral: nsq_protocol::name::is_ephemeral(name),
            is_paused: false,
            is_orphaned: false,
            retry_policy: RetryPolicy::default(),
            flow_limiter: None,
            memory,
            cursor,
            selector: Selector::new(),
            consumers: ConsumerGroup::new(),
            prefetcher: Prefetcher::default(),
            lease_guard: LeaseGuard::default(),
            unacked_outcomes: UnackedOutcomes::default(),
            metrics: ChannelMetrics::new(name),
            cached_key: None,
            source_rotations: Default::default(),
            isolation_cooldown: 0,
        }
    }

    /// The channel's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the name ends in `#ephemeral`. Such a channel is not checkpointed.
    pub fn is_ephemeral(&self) -> bool {
        self.is_ephemeral
    }

    /// Whether the channel receives no new messages.
    pub fn is_orphaned(&self) -> bool {
        self.is_orphaned
    }

    /// The filter, unless the channel receives every message.
    pub fn filter(&self) -> Option<&Filter> {
        self.selector.filter()
    }

    /// The waiting messages.
    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    /// The waiting messages, to add or drop some.
    pub fn cursor_mut(&mut self) -> &mut Cursor {
        &mut self.cursor
    }

    /// The upstream hubs.
    pub fn prefetcher_mut(&mut self) -> &mut Prefetcher {
        &mut self.prefetcher
    }

    /// The counters and histograms.
    pub fn metrics(&self) -> &ChannelMetrics {
        &self.metrics
    }

    /// The counters and histograms, to record events.
    pub fn metrics_mut(&mut self) -> &mut ChannelMetrics {
        &mut self.metrics
    }

    /// The number of clients and downstream brokers.
    pub fn consumer_count(&self) -> usize {
        self.consumers.consumer_count()
    }

    /// Counts the clients.
    pub fn count_clients(&self) -> usize {
        self.consumers.iter().filter(|consumer| consumer.is_client()).count()
    }

    /// Counts the messages in flight, including prefetched ones.
    pub fn count_in_flight(&self) -> u64 {
        self.consumers.iter().map(|consumer| consumer.in_flight().message_count()).sum()
    }

    /// Whether a local client would receive a message once it has capacity.
    pub fn has_ready_client(&self) -> bool {
        !self.is_paused && self.consumers.total_ready_count() > 0
    }

    /// Returns the age at which a waiting message is handed off. It exceeds `max_age` if the local
    /// clients' recent rate empties the channel within `max_age`, so that a fast client keeps its
    /// messages through a brief pause. Otherwise it is 0 once they have received nothing for `max_age`.
    pub fn compute_handoff_age(&self, max_age: Nanos, now: Nanos) -> Nanos {
        let rate = self.prefetcher.delivery_rate();
        let recent_count = rate.count_recent(now).max(1);
        let expected_wait = self.cursor.depth().saturating_mul(PREFETCH_TIMEOUT) / recent_count;
        if expected_wait <= max_age {
            max_age.max(PREFETCH_TIMEOUT)
        } else if now.saturating_sub(rate.last_delivery_time()) < max_age {
            max_age
        } else {
            0
        }
    }

    /// When [`Self::handle_timeouts`] and [`Self::dispatch`] are next needed.
    pub fn deadline(&self) -> Nanos {
        let next_due_time = self.cursor.delay_queue().find_next_due_time();
        next_due_time
            .min(self.selector.deadline())
            .min(self.consumers.deadline())
            .min(self.prefetcher.deadline())
    }

    /// Iterates over the local messages in flight. `attempts` excludes the current delivery.
    pub fn iter_in_flight(&self) -> impl Iterator<Item = StoredRange> {
        self.consumers.iter_in_flight()
    }

    /// Like [`Self::iter_in_flight`], but `attempts` includes a current delivery to a client. It
    /// excludes one to a broker, which may return it unused.
    pub fn iter_delivered(&self) -> impl Iterator<Item = StoredRange> {
        self.consumers.iter().flat_map(|consumer| {
            consumer.in_flight().iter_local_ranges().map(|range| match consumer.is_client() {
                true => StoredRange { messages: range.messages.add_attempt(), ..range },
                false => range,
            })
        })
    }

    /// Iterates over the local messages in flight, and those in the scheduler's memory.
    pub fn iter_taken(&self) -> impl Iterator<Item = StoredRange> {
        self.iter_in_flight()
            .chain(self.cursor.sequencer().into_iter().flat_map(Sequencer::collect_ranges))
            .chain(self.cursor.priority_queue().into_iter().flat_map(PriorityQueue::iter_ranges))
    }

    /// Applies the settings of `desired`. `is_handed_off` says that the messages go to a hub,
    /// which then does the ordering.
    pub fn configure(&mut self, desired: &DesiredChannel, is_handed_off: bool) {
        let settings = &desired.settings;
        self.cursor.set_created(desired.creation_time);
        (self.is_paused, self.is_orphaned) = (desired.is_paused, desired.is_orphaned);
        if is_handed_off {
            self.selector.set_ordering(None);
            self.selector.set_priority_key(None, &mut self.cursor);
        } else if !desired.is_orphaned {
            // An orphan's settings were deleted with its resource, but it keeps its ordering.
            self.selector.set_ordering(settings.ordering.clone());
            let priority_key = settings.priority.as_ref().map(|priority| priority.key.clone());
            self.selector.set_priority_key(priority_key, &mut self.cursor);
            if settings.ordering.is_none() {
                self.cursor.sequencer_mut().into_iter().for_each(Sequencer::release_all);
            }
        }
        let max_attempts = settings.dead_letter.as_ref().map(|policy| policy.max_attempts as u16);
        let backoff = settings.retry.as_ref().map(Backoff::new);
        self.retry_policy = RetryPolicy { max_attempts, backoff };
        self.flow_limiter = FlowLimiter::configure(self.flow_limiter.take(), settings);
        if max_attempts.is_none() {
            self.cursor.requeue_dead_letters();
        }
        self.selector.set_filter(&settings.filter, &self.name);
        self.cursor.set_filter(self.selector.filter());
    }

    /// Sets whether only retries are delivered.
    pub fn set_throttled(&mut self, is_throttled: bool) {
        self.selector.set_throttled(is_throttled);
    }

    /// Adds a block that has just been written.
    pub fn accept(&mut self, block: &Block) {
        self.cursor.add_block(block, self.retry_policy.max_attempts.is_some());
        self.metrics.counters_mut().messages += u64::from(block.header.messages.count);
    }

    /// Adds a copy of the messages of `source`.
    pub fn inherit(&mut self, source: &Cursor, log: &mut TopicLog) {
        self.cursor.copy_messages_from(source, log);
        self.metrics.counters_mut().messages += source.waiting_count();
    }

    /// Drops all messages with a timestamp before `cutoff_time`, including those in flight.
    pub fn empty(&mut self, cutoff_time: Nanos, log: &mut TopicLog) -> io::Result<()> {
        self.cursor.empty(cutoff_time, log)?;
        let dropped = self.consumers.remove_deliveries(|delivery| {
            delivery.to_local_range().is_some_and(|range| range.timestamp() < cutoff_time)
        });
        dropped.into_iter().for_each(|delivery| self.cursor.release_messages(delivery.messages));
        self.prefetcher.return_buffered();
        Ok(())
    }

    /// See [`Selector::peek_next`].
    pub fn peek_next(&mut self, log: &mut TopicLog, now: Now) -> io::Result<Option<StoredRange>> {
        let (selector, mut context) = self.split_selector(log, now);
        selector.peek_next(&mut context)
    }

    /// See [`Selector::take_next`].
    pub fn take_next(&mut self, count: u64, log: &mut TopicLog, now: Now) {
        let (selector, mut context) = self.split_selector(log, now);
        selector.take_next(count, &mut context);
    }

    /// See [`Selector::peek_filtered`].
    pub fn peek_filtered(
        &mut self,
        log: &mut TopicLog,
        now: Now,
    ) -> io::Result<Option<BacklogHead>> {
        let (selector, mut context) = self.split_selector(log, now);
        selector.peek_filtered(&mut context)
    }

    /// Points messages at the compacted copies of their blocks.
    pub fn relocate(&mut self, relocation: impl Relocation) {
        self.cursor.relocate(relocation);
        self.consumers.relocate(relocation);
    }

    /// Frees the consumers' empty output buffers.
    pub fn free_idle_buffers(&mut self) {
        self.consumers.free_idle_buffers();
    }

    /// Returns the statistics, without the messages in unacknowledged handoffs.
    pub fn collect_stats(&self) -> ChannelStats {
        let iter_active = || self.consumers.iter().filter(|consumer| !consumer.is_cancelled());
        let in_flight_timestamps = self.iter_in_flight().map(|range| range.timestamp());
        ChannelStats {
            name: self.name.clone(),
            creation_time: self.cursor.creation_time(),
            empty_cutoff_time: self.cursor.empty_cutoff_time(),
            depth: (self.cursor.depth() + self.cursor.delay_queue().dead_letter_count())
                .saturating_sub(self.cursor.annotations().tombstones.count()),
            in_flight: self.iter_in_flight().map(|range| range.count()).sum(),
            deferred: self.cursor.delay_queue().deferred_count(),
            priority_depths: self.cursor.priority_queue().map(PriorityQueue::count_by_priority),
            oldest_timestamp: in_flight_timestamps
                .chain(self.cursor.estimate_oldest_timestamp())
                .min(),
            due_since: self.cursor.estimate_due_since(),
            next_due_time: Some(self.cursor.delay_queue().find_next_due_time())
                .filter(|time| *time != NEVER),
            limited_by: self.limited_by(),
            counters: self.metrics.counters(),
            finish_latencies: self.metrics.finish_times(),
            is_paused: self.is_paused,
            is_orphaned: self.is_orphaned,
            consumers: iter_active().filter_map(Consumer::collect_stats).collect(),
            downstream_count: iter_active().filter(|consumer| !consumer.is_client()).count(),
        }
    }

    /// Borrows the selector, and the parts that it works on.
    fn split_selector<'a>(
        &'a mut self,
        log: &'a mut TopicLog,
        now: Now,
    ) -> (&'a mut Selector, SelectContext<'a>) {
        let Self { selector, cursor, metrics, .. } = self;
        (selector, SelectContext { cursor, log, metrics, delivery_end: None, now })
    }
}
