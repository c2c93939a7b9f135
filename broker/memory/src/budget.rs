use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::MemoryPressure;

/// The headroom above each pressure level is for the largest command and the largest reply, so it
/// does not grow with a limit above this.
const MAX_SCALED_LIMIT: usize = 128 << 20;

/// The error of an operation that was rejected for lack of memory.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the broker is near its memory limit of {} MiB", limit >> 20)]
pub struct MemoryLimitExceeded {
    limit: usize,
}

/// A memory limit, and a way to measure the heap against it.
///
/// It never fails an allocation: code that can grow checks the budget first. It also counts what
/// the consumers of all topics hold, by which delivery is throttled.
pub struct MemoryBudget {
    limit: usize,
    measure_heap: Box<dyn Fn() -> usize + Send + Sync>,
    buffering_consumer_count: AtomicUsize,
    in_flight_range_count: AtomicUsize,
}

impl MemoryBudget {
    /// Creates a budget of `limit` bytes. `measure_heap` returns the bytes that are allocated.
    pub fn new(limit: usize, measure_heap: impl Fn() -> usize + Send + Sync + 'static) -> Self {
        Self {
            limit,
            measure_heap: Box::new(measure_heap),
            buffering_consumer_count: AtomicUsize::new(0),
            in_flight_range_count: AtomicUsize::new(0),
        }
    }

    /// Creates a budget that never reaches any pressure level.
    pub fn unlimited() -> Self {
        Self::new(usize::MAX, || 0)
    }

    /// The limit in bytes.
    #[inline]
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Returns the size of the heap in bytes.
    #[inline]
    pub fn measure_heap(&self) -> usize {
        (self.measure_heap)()
    }

    /// Whether the heap can grow by `bytes`.
    pub fn can_allocate(&self, bytes: usize) -> bool {
        self.measure_heap().saturating_add(bytes) <= self.max_heap_bytes()
    }

    /// Whether the heap is at or above the threshold of `pressure`.
    #[inline]
    pub fn has_reached(&self, pressure: MemoryPressure) -> bool {
        let headroom_unit = self.limit.min(MAX_SCALED_LIMIT) / 32;
        let threshold = match pressure {
            MemoryPressure::Low => self.limit / 4,
            MemoryPressure::Moderate => self.max_heap_bytes() - 11 * headroom_unit,
            MemoryPressure::High => self.max_heap_bytes() - 9 * headroom_unit,
            MemoryPressure::Critical => self.max_heap_bytes() - 5 * headroom_unit,
            MemoryPressure::Exhausted => self.max_heap_bytes() - 3 * headroom_unit,
        };
        self.measure_heap() >= threshold
    }

    /// Fails if the heap has reached `pressure`.
    pub fn check_below(&self, pressure: MemoryPressure) -> Result<(), MemoryLimitExceeded> {
        if self.has_reached(pressure) { Err(self.create_error()) } else { Ok(()) }
    }

    /// Returns the error that names this budget's limit.
    pub fn create_error(&self) -> MemoryLimitExceeded {
        MemoryLimitExceeded { limit: self.limit }
    }

    /// The number of consumers that have a significant amount of unsent output.
    #[inline]
    pub fn buffering_consumer_count(&self) -> usize {
        self.buffering_consumer_count.load(Relaxed)
    }

    /// Changes one consumer's share of [`Self::buffering_consumer_count`].
    #[inline]
    pub fn update_buffering_consumer_count(&self, old_share: usize, new_share: usize) {
        replace_share(&self.buffering_consumer_count, old_share, new_share);
    }

    /// The number of message ranges in flight that consumers have reserved.
    #[inline]
    pub fn in_flight_range_count(&self) -> usize {
        self.in_flight_range_count.load(Relaxed)
    }

    /// Changes one consumer's share of [`Self::in_flight_range_count`].
    #[inline]
    pub fn update_in_flight_range_count(&self, old_share: usize, new_share: usize) {
        replace_share(&self.in_flight_range_count, old_share, new_share);
    }

    /// Three sixteenths of the limit are left for code, stacks, sockets and fragmentation.
    #[inline]
    fn max_heap_bytes(&self) -> usize {
        self.limit / 16 * 13
    }
}

/// Writes to `total` only if the share has changed, which is rare on the delivery path.
#[inline]
fn replace_share(total: &AtomicUsize, old_share: usize, new_share: usize) {
    if old_share != new_share {
        total.fetch_add(new_share.wrapping_sub(old_share), Relaxed);
    }
}

impl fmt::Debug for MemoryBudget {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("MemoryBudget").field("limit", &self.limit).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pressure_thresholds_match_the_manual() {
        use MemoryPressure::*;
        for (limit_mib, thresholds_mib) in
            [(128, [32, 60, 68, 84, 92]), (512, [128, 372, 380, 396, 404])]
        {
            for (pressure, mib) in
                [Low, Moderate, High, Critical, Exhausted].into_iter().zip(thresholds_mib)
            {
                let create_budget =
                    |heap_bytes| MemoryBudget::new(limit_mib << 20, move || heap_bytes);
                assert!(create_budget(mib << 20).has_reached(pressure));
                assert!(!create_budget((mib << 20) - 1).has_reached(pressure));
            }
        }
    }

    #[test]
    fn allocations_must_fit_in_thirteen_sixteenths_of_the_limit() {
        let budget = MemoryBudget::new(1600, || 1000);
        assert!(budget.can_allocate(300));
        assert!(!budget.can_allocate(301));
    }
}
