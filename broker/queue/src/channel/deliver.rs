//! Moves messages from one source to one consumer.

use std::io;

use nsq_peer::Outcome;

use super::Channel;
use super::in_flight_set::Owner;
use super::selector::SelectContext;
use super::source_rotation::Source;
use crate::cursor::DelayEntry;
use crate::range::StoredRange;
use crate::topic_log::TopicLog;
use crate::{MILLISECOND, Nanos, Now};

/// How long to wait before checking the memory pressure again.
pub(super) const MEMORY_RETRY_DELAY: Nanos = 10 * MILLISECOND;

/// The arguments of one dispatch.
pub(super) struct DispatchContext<'a> {
    pub log: &'a mut TopicLog,
    /// How many more messages of the local log may be delivered. Prefetched ones have no limit.
    pub local_allowance: u64,
    pub now: Now,
}

/// What to take from the front of a source.
#[derive(Clone, Copy)]
pub(super) enum DeliveryLimit {
    /// At most this many messages, and no suspect.
    UpTo(u64),
    OneSuspect,
}

#[derive(Clone, Copy)]
struct DeliveryRequest {
    slot: usize,
    max_count: u64,
    expects_suspect: bool,
    /// If false, sampling discards the message.
    is_sampled: bool,
}

impl Channel {
    /// Takes messages from `source` for the consumer in `slot`, and returns their number.
    pub(super) fn deliver_from(
        &mut self,
        source: Source,
        slot: usize,
        limit: DeliveryLimit,
        context: &mut DispatchContext,
    ) -> io::Result<u64> {
        let client_options = self.consumers[slot].client_options().copied();
        let sample_rate = client_options.and_then(|options| options.sample_rate);
        let request = DeliveryRequest {
            slot,
            max_count: match limit {
                DeliveryLimit::UpTo(max_count) if sample_rate.is_none() => max_count,
                _ => 1,
            },
            expects_suspect: matches!(limit, DeliveryLimit::OneSuspect),
            is_sampled: sample_rate.is_none_or(|rate| fastrand::u8(..100) < rate),
        };
        let local_request = DeliveryRequest {
            max_count: request.max_count.min(context.local_allowance),
            ..request
        };
        let taken_count = match source {
            Source::Upstream(index) => {
                self.deliver_prefetched(index, request, context.now.monotonic)
            }
            _ if local_request.max_count == 0 => 0,
            Source::DelayQueue => self.deliver_delayed(local_request, context)?,
            Source::Backlog => self.deliver_backlog(local_request, context)?,
        };
        if taken_count > 0 && client_options.is_some() {
            self.prefetcher.record_deliveries(taken_count, context.now.monotonic);
        }
        Ok(taken_count)
    }

    /// Returns the next deliverable entry of the delay queue that matches `is_suspect`.
    pub(super) fn peek_due(
        &mut self,
        is_suspect: bool,
        context: &mut DispatchContext,
    ) -> io::Result<Option<DelayEntry>> {
        let delivery_end = self.lease_guard.get_delivery_end(context.log);
        let Self { selector, cursor, metrics, memory, .. } = self;
        selector.peek_due(
            &mut SelectContext {
                cursor,
                log: context.log,
                metrics,
                delivery_end,
                now: context.now,
            },
            memory,
            is_suspect,
        )
    }

    fn deliver_backlog(
        &mut self,
        request: DeliveryRequest,
        context: &mut DispatchContext,
    ) -> io::Result<u64> {
        if self.selector.is_throttled() {
            return Ok(0);
        }
        if self.cursor.delay_queue().is_under_pressure(&self.memory) {
            self.selector.schedule_wakeup(context.now.monotonic + MEMORY_RETRY_DELAY);
            return Ok(0);
        }
        let delivery_end = self.lease_guard.get_delivery_end(context.log);
        let (selector, select_context) = self.split_selector(context.log, context.now);
        let next = selector.peek_next(&mut SelectContext { delivery_end, ..select_context })?;
        let Some(mut range) = next else { return Ok(0) };
        let range = range.take_front(request.max_count);
        let is_in_flight = self.deliver_local(range, request, context)?;
        self.take_next(range.count(), context.log, context.now);
        if !is_in_flight {
            self.cursor.release_messages(range.messages);
        }
        Ok(range.count())
    }

    fn deliver_delayed(
        &mut self,
        request: DeliveryRequest,
        context: &mut DispatchContext,
    ) -> io::Result<u64> {
        while let Some(mut entry) = self.peek_due(request.expects_suspect, context)? {
            let (selector, mut select_context) = self.split_selector(context.log, context.now);
            if selector.try_sequence(entry, &mut select_context)? {
                // The sequencer is read as the backlog source, which this dispatch may have passed.
                selector.schedule_wakeup(select_context.now.monotonic);
                continue;
            }
            let range = entry.range.take_front(request.max_count);
            if !self.deliver_local(range, request, context)? {
                self.cursor.release_messages(range.messages);
            }
            self.cursor.take_delayed(entry.key, range.count());
            return Ok(range.count());
        }
        Ok(0)
    }

    /// Returns false if the messages were discarded, dead-lettered or lost instead.
    fn deliver_local(
        &mut self,
        range: StoredRange,
        request: DeliveryRequest,
        context: &mut DispatchContext,
    ) -> io::Result<bool> {
        if !request.is_sampled {
            self.metrics.counters_mut().discarded += range.count();
            return Ok(false);
        }
        if self.dead_letter_if_exhausted(range) {
            return Ok(false);
        }
        let cached =
            self.cursor.sequencer_mut().and_then(|sequencer| sequencer.take_cached_body(&range));
        let bodies = match cached {
            Some(bodies) => Some(bodies),
            None => context.log.read_bodies(&range)?,
        };
        let Some(bodies) = bodies else {
            self.metrics.record_lost(range.count());
            return Ok(false);
        };
        let (owner, max_attempts) =
            (Owner::Local(range.location), self.retry_policy.max_wire_attempts());
        self.consumers.deliver_to(request.slot, |consumer| {
            consumer.deliver(range.messages, bodies, owner, max_attempts, context.now.monotonic);
        });
        context.local_allowance -= range.count();
        Ok(true)
    }

    fn deliver_prefetched(
        &mut self,
        upstream_index: usize,
        request: DeliveryRequest,
        now: Nanos,
    ) -> u64 {
        let upstream = self.prefetcher.upstream_mut(upstream_index);
        if upstream.has_suspect() != request.expects_suspect {
            return 0;
        }
        let (owner, max_attempts) =
            (Owner::Upstream { id: upstream.id() }, self.retry_policy.max_wire_attempts());
        let taken = upstream.take_front(request.max_count, |messages, bodies| {
            if request.is_sampled {
                self.consumers.deliver_to(request.slot, |consumer| {
                    consumer.deliver(messages, bodies, owner, max_attempts, now);
                });
            }
        });
        let Some(messages) = taken else { return 0 };
        if !request.is_sampled {
            upstream.settle(messages, Outcome::Finished);
        }
        messages.count.into()
    }
}
