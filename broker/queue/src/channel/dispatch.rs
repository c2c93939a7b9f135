//! The dispatch loop, which pairs ready consumers with sources of messages.
//!
//! It also identifies a message that crashes its consumers. A suspect (see
//! [`crate::MessageRange::is_suspect`]) goes to a consumer with nothing else in flight, which gets
//! nothing more until the suspect is settled. One consumer per tier is isolated at a time.

use std::io;

use super::Channel;
use super::consumer_group::Tier;
use super::deliver::{DeliveryLimit, DispatchContext, MEMORY_RETRY_DELAY};
use super::memory_reservation::is_output_throttled;
use super::source_rotation::{LOCAL_SOURCE_COUNT, Source};
use crate::topic_log::TopicLog;
use crate::{MILLISECOND, Nanos, Now, Route};

/// How long to wait after a read error.
const READ_RETRY_DELAY: Nanos = 500 * MILLISECOND;

/// The source of the next suspect, and the slot of the consumer to isolate for it.
struct SuspectAssignment {
    source: Source,
    slot: usize,
}

impl Channel {
    /// Delivers all messages that can be delivered, and prefetches for the remaining capacity.
    pub fn dispatch(&mut self, log: &mut TopicLog, route: Route, now: Now) {
        self.cursor.promote_due(now.monotonic);
        self.cursor.load_due(log);
        self.metrics.counters_mut().filtered += self.cursor.take_filtered_count();
        self.classify_messages(log, now);
        self.selector.update_retry_barriers(&self.cursor, log.end());
        self.consumers.end_drained_isolations();
        let has_lease = self.check_lease(now.monotonic);
        if self.is_paused || route == Route::Shutdown {
            return self.prefetcher.suspend();
        }
        self.prefetcher.expire_priorities(now.monotonic);

        let delivers_local = match route {
            Route::Direct | Route::DirectFor(_) => true,
            Route::DirectWithHandoff => self.prefetcher.supports_direct_delivery(),
            Route::ThroughHub | Route::Shutdown => false,
        };
        let local_allowance =
            self.compute_local_allowance(has_lease && delivers_local, now.monotonic);
        let context = &mut DispatchContext { log, local_allowance, now };
        if let Err(error) = self.serve_tiers(context) {
            tracing::error!(%error, channel = self.name, "failed to read the log for a delivery; retrying");
            self.selector.schedule_wakeup(now.monotonic + READ_RETRY_DELAY);
        }
        let local_count = local_allowance - context.local_allowance;
        self.record_allowance_use(local_count, context.local_allowance);
        self.metrics.record_lost(self.cursor.take_lost_count());
        self.update_prefetch_credit(local_count > 0, now.monotonic);
    }

    fn classify_messages(&mut self, log: &mut TopicLog, now: Now) {
        let (selector, mut context) = self.split_selector(log, now);
        if let Err(error) = selector.classify_messages(&mut context) {
            tracing::error!(%error, channel = self.name, "failed to read the log for priorities; retrying");
            self.selector.schedule_wakeup(now.monotonic + READ_RETRY_DELAY);
        }
    }

    fn serve_tiers(&mut self, context: &mut DispatchContext) -> io::Result<()> {
        if self.isolation_cooldown == 0 {
            self.dispatch_suspect(context)?;
        }
        loop {
            if self.has_flow_limit() {
                self.serve_allowance(context)?;
            }
            self.serve_tier(Tier::Clients, context)?;
            self.serve_tier(Tier::Downstreams, context)?;
            // A consumer that is still ready has no other deliverable message, so no cooldown applies.
            if !self.dispatch_suspect(context)? {
                return Ok(());
            }
        }
    }

    /// Gives each ready consumer of `tier` an equal share of the available messages, in rotation.
    fn serve_tier(&mut self, tier: Tier, context: &mut DispatchContext) -> io::Result<()> {
        let available_count = self.cursor.depth() + self.prefetcher.count_buffered();
        let share = (available_count / self.consumers.ready_slots(tier).len().max(1) as u64).max(1);
        while let Some(&slot) = self.consumers.ready_slots(tier).front() {
            let mut remaining_count = share;
            while let max_count @ 1.. = self.consumers[slot].capacity().min(remaining_count) {
                if available_count > 0 && is_output_throttled(&self.memory) {
                    self.selector.schedule_wakeup(context.now.monotonic + MEMORY_RETRY_DELAY);
                    return Ok(());
                }
                let taken_count = self.deliver_next(tier, slot, max_count, context)?;
                if taken_count == 0 {
                    // A consumer that got nothing stays first.
                    if remaining_count < share {
                        self.consumers.rotate(tier);
                    }
                    return Ok(());
                }
                remaining_count -= taken_count;
            }
            self.consumers.rotate(tier);
        }
        Ok(())
    }

    /// Takes up to `max_count` messages from the next source that has any, and returns their number.
    pub(super) fn deliver_next(
        &mut self,
        tier: Tier,
        slot: usize,
        max_count: u64,
        context: &mut DispatchContext,
    ) -> io::Result<u64> {
        let limit = DeliveryLimit::UpTo(max_count);
        let mut taken_count = 0;
        // Prefetched messages are never passed on to another broker.
        let upstream_count =
            if tier == Tier::Clients { self.prefetcher.upstream_count() } else { 0 };
        if upstream_count > 0
            && let Some(index) = self.prefetcher.claim_priority(context.now.monotonic)
        {
            taken_count = self.deliver_from(Source::Upstream(index), slot, limit, context)?;
        } else {
            let source_count = LOCAL_SOURCE_COUNT + upstream_count;
            for _ in 0..source_count {
                let source = self.source_rotations[tier as usize].select_source(source_count);
                taken_count = self.deliver_from(source, slot, limit, context)?;
                self.source_rotations[tier as usize].advance(taken_count);
                if taken_count > 0 {
                    break;
                }
            }
        }
        self.isolation_cooldown = self.isolation_cooldown.saturating_sub(taken_count);
        Ok(taken_count)
    }

    /// Starts to drain a consumer for the next suspect, or delivers the suspect to a drained one.
    /// Returns true if a suspect left its queue.
    fn dispatch_suspect(&mut self, context: &mut DispatchContext) -> io::Result<bool> {
        let Some(SuspectAssignment { source, slot }) = self.assign_suspect(context)? else {
            return Ok(false);
        };
        let capacity = self.consumers[slot].capacity();
        let is_taken = self.consumers[slot].in_flight().is_drained()
            && self.deliver_from(source, slot, DeliveryLimit::OneSuspect, context)? > 0;
        self.isolation_cooldown = if is_taken { capacity } else { 0 };
        if !self.consumers[slot].in_flight().is_drained() {
            self.consumers.isolate(slot);
        }
        Ok(is_taken)
    }

    fn assign_suspect(
        &mut self,
        context: &mut DispatchContext,
    ) -> io::Result<Option<SuspectAssignment>> {
        if self.consumers.has_isolated(Tier::Clients) {
            return Ok(None);
        }
        // A prefetched suspect must not wait for the downstream tier: two hubs that prefetch
        // suspects from each other would deadlock.
        if let Some(index) = self.prefetcher.find_suspect()
            && let Some(slot) = self.consumers.find_least_loaded(Tier::Clients)
        {
            return Ok(Some(SuspectAssignment { source: Source::Upstream(index), slot }));
        }
        let has_local_suspect = context.local_allowance > 0
            && !self.consumers.has_isolated(Tier::Downstreams)
            && self.peek_due(true, context)?.is_some();
        if !has_local_suspect {
            return Ok(None);
        }
        let slot = Tier::ALL.into_iter().find_map(|tier| self.consumers.find_least_loaded(tier));
        Ok(slot.map(|slot| SuspectAssignment { source: Source::DelayQueue, slot }))
    }
}
