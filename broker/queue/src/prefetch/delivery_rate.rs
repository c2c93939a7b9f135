use super::{PREFETCH_TIMEOUT, STALL_TIMEOUT};
use crate::Nanos;

const INTERVAL: Nanos = PREFETCH_TIMEOUT / 2;

/// Counts the deliveries of about the last [`PREFETCH_TIMEOUT`], in two intervals of half its length.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DeliveryRate {
    last_delivery_time: Nanos,
    /// The deliveries in the interval of `last_delivery_time`.
    current_count: u64,
    previous_count: u64,
}

impl DeliveryRate {
    /// Records `count` deliveries at `now`.
    pub fn record(&mut self, count: u64, now: Nanos) {
        match (now / INTERVAL).wrapping_sub(self.last_delivery_time / INTERVAL) {
            0 => {}
            1 => self.previous_count = std::mem::take(&mut self.current_count),
            _ => *self = Self::default(),
        }
        self.last_delivery_time = now;
        self.current_count += count;
    }

    /// The time of the last delivery, or 0 if there was none.
    pub fn last_delivery_time(&self) -> Nanos {
        self.last_delivery_time
    }

    /// Counts the deliveries of the current and the previous interval.
    pub fn count_recent(mut self, now: Nanos) -> u64 {
        self.record(0, now);
        self.current_count + self.previous_count
    }

    /// Estimates the deliveries of the next [`STALL_TIMEOUT`] from the recent ones, rounded down.
    pub fn estimate_upcoming(self, now: Nanos) -> u64 {
        self.count_recent(now) * STALL_TIMEOUT / (INTERVAL + now % INTERVAL)
    }
}
