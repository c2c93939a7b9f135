//! Keeps the memory that all consumers of a broker use within its [`MemoryBudget`].

use std::sync::Arc;

use nsq_memory::{MemoryBudget, MemoryPressure};

/// The unsent output that a consumer may have at any memory pressure.
const EXEMPT_OUTPUT_BYTES: usize = 4 << 10;

/// In-flight ranges are reserved in multiples of this, rounded down. So a consumer with fewer
/// reserves nothing, and the shared counter rarely changes.
const RANGE_GRANULARITY: usize = 64;

/// One range may be in flight for each this many bytes of the memory limit. Like a deferred range,
/// it takes up to 300 bytes at a restart.
const BYTES_PER_RANGE: usize = 2048;

/// The number of consumers with unsent output at which high memory pressure stops all delivery.
const MAX_BUFFERING_CONSUMERS: usize = 8;

/// One consumer's contribution to the counters of the shared [`MemoryBudget`].
#[derive(Debug)]
pub(super) struct MemoryReservation {
    budget: Arc<MemoryBudget>,
    is_buffering: bool,
    range_count: usize,
}

/// Whether all delivery must wait until some consumers' output is written. Stalled clients and
/// links are closed, so the wait ends.
#[inline]
pub(super) fn is_output_throttled(budget: &MemoryBudget) -> bool {
    match budget.buffering_consumer_count() {
        0 => false,
        1..MAX_BUFFERING_CONSUMERS => budget.has_reached(MemoryPressure::Critical),
        _ => budget.has_reached(MemoryPressure::High),
    }
}

impl MemoryReservation {
    /// Creates an empty reservation.
    pub fn new(budget: Arc<MemoryBudget>) -> Self {
        Self { budget, is_buffering: false, range_count: 0 }
    }

    /// The shared budget.
    pub fn budget(&self) -> &MemoryBudget {
        &self.budget
    }

    /// Records that the consumer has `bytes` of unsent output.
    #[inline]
    pub fn set_output_bytes(&mut self, bytes: usize) {
        let is_buffering = bytes > EXEMPT_OUTPUT_BYTES;
        let was_buffering = std::mem::replace(&mut self.is_buffering, is_buffering);
        self.budget.update_buffering_consumer_count(was_buffering.into(), is_buffering.into());
    }

    /// Like [`Self::set_output_bytes`], but never lowers the reservation, since the socket may
    /// still be writing earlier output.
    #[inline]
    pub fn raise_output_bytes(&mut self, bytes: usize) {
        if !self.is_buffering {
            self.set_output_bytes(bytes);
        }
    }

    /// Records that the consumer has `range_count` ranges in flight.
    #[inline]
    pub fn set_range_count(&mut self, range_count: usize) {
        let new_count = range_count / RANGE_GRANULARITY * RANGE_GRANULARITY;
        let old_count = std::mem::replace(&mut self.range_count, new_count);
        self.budget.update_in_flight_range_count(old_count, new_count);
    }

    /// Whether this consumer must read or settle messages before it gets more.
    #[inline]
    pub fn is_exceeded(&self) -> bool {
        let has_ranges = self.range_count > 0;
        (has_ranges && self.budget.in_flight_range_count() >= self.budget.limit() / BYTES_PER_RANGE)
            || ((has_ranges || self.is_buffering) && self.budget.has_reached(MemoryPressure::High))
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.set_output_bytes(0);
        self.set_range_count(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_of_all_consumers_count_against_one_limit() {
        let budget = Arc::new(MemoryBudget::new(2 * RANGE_GRANULARITY * BYTES_PER_RANGE, || 0));
        let [mut first, mut second, mut small] =
            [(); 3].map(|()| MemoryReservation::new(budget.clone()));
        small.set_range_count(RANGE_GRANULARITY - 1);
        first.set_range_count(RANGE_GRANULARITY);
        assert!(!first.is_exceeded());
        second.set_range_count(RANGE_GRANULARITY);
        assert!(first.is_exceeded() && !small.is_exceeded());
        drop(second);
        assert!(!first.is_exceeded());
    }

    #[test]
    fn unsent_output_stops_delivery_under_critical_pressure() {
        let budget = Arc::new(MemoryBudget::new(1 << 20, || 1 << 20));
        let mut reservation = MemoryReservation::new(budget.clone());
        reservation.raise_output_bytes(EXEMPT_OUTPUT_BYTES);
        assert!(!is_output_throttled(&budget));
        reservation.raise_output_bytes(EXEMPT_OUTPUT_BYTES + 1);
        assert!(is_output_throttled(&budget));
        drop(reservation);
        assert!(!is_output_throttled(&budget));
    }
}
