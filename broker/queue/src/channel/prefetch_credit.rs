//! Decides how many messages the hubs may send in advance, so that none waits here for a busy client
//! while a consumer elsewhere is ready.

use nsq_memory::MemoryPressure;

use super::Channel;
use super::consumer::Consumer;
use super::consumer_group::Tier;
use super::deliver::MEMORY_RETRY_DELAY;
use super::memory_reservation::is_output_throttled;
use crate::Nanos;
use crate::prefetch::STALL_TIMEOUT;

impl Channel {
    /// Adjusts the hubs' credit after a dispatch, and returns the messages that would wait too long.
    pub(super) fn update_prefetch_credit(&mut self, has_delivered_local: bool, now: Nanos) {
        if self.consumers.total_ready_count() == 0 {
            return self.prefetcher.suspend();
        } else if self.prefetcher.upstream_count() == 0 {
            return;
        }
        let is_memory_low = self.memory.has_reached(MemoryPressure::High);
        if is_memory_low {
            self.prefetcher.return_buffered();
        }
        let ready_slots = self.consumers.ready_slots(Tier::Clients).iter();
        let capacity: u64 = ready_slots.map(|slot| self.consumers[*slot].capacity()).sum();
        let rate = self.prefetcher.delivery_rate();
        let stall_time = rate.last_delivery_time() + STALL_TIMEOUT;
        let is_stalled = stall_time <= now;
        let upcoming_count = if is_stalled { 0 } else { rate.estimate_upcoming(now) };

        // Unused credit stays until the clients stall, so that a fast one causes no flow updates.
        let should_release = (upcoming_count == 0 && self.prefetcher.has_returnable_messages())
            || (is_stalled && self.prefetcher.has_credit());
        if capacity == 0 && should_release && self.consumers.iter().all(Consumer::is_full) {
            self.prefetcher.release(now);
        }

        let demand = if is_output_throttled(&self.memory) {
            self.selector.schedule_wakeup(now + MEMORY_RETRY_DELAY);
            0
        } else if is_memory_low || self.has_flow_limit() {
            // The home counts a message against a flow limit as it sends it, so it must not wait here.
            capacity
        } else {
            // If local messages take all capacity, a hub needs credit to get priority for its own.
            let min_demand = u64::from(has_delivered_local && !is_stalled);
            (capacity + upcoming_count).clamp(min_demand, self.consumers.total_ready_count())
        };
        self.prefetcher.renew_credit(demand, now);
        if capacity == 0
            && !is_stalled
            && (self.prefetcher.has_credit() || self.prefetcher.has_returnable_messages())
        {
            self.selector.schedule_wakeup(stall_time);
        }
    }
}
