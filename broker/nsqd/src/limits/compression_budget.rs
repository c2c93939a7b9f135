//! Limits the number of compressed connections.

use std::sync::Arc;

use nsq_memory::{MemoryBudget, MemoryPressure};
use nsq_protocol::Compression;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The maximum size of one stream's codec state and buffers.
const SNAPPY_KIB: u32 = 200;
const DEFLATE_KIB: u32 = 600;

/// One connection's reservation, which is released on drop.
pub type CompressionPermit = OwnedSemaphorePermit;

/// The third of the memory limit that compressed streams may use. A stream's buffers grow only
/// after IDENTIFY, so each connection reserves its maximum size in advance.
#[derive(Debug)]
pub struct CompressionBudget {
    available_kib: Arc<Semaphore>,
    memory: Arc<MemoryBudget>,
}

impl CompressionBudget {
    /// Creates a budget with no reservations.
    pub fn new(memory: Arc<MemoryBudget>) -> Self {
        Self { available_kib: Arc::new(Semaphore::new((memory.limit() / 3) >> 10)), memory }
    }

    /// Reserves memory for one stream. Fails if the budget is exhausted or under memory pressure.
    pub fn try_reserve(&self, compression: Compression) -> Option<CompressionPermit> {
        let size_kib = if compression == Compression::Snappy { SNAPPY_KIB } else { DEFLATE_KIB };
        let permit = self.available_kib.clone().try_acquire_many_owned(size_kib).ok();
        permit.filter(|_| !self.memory.has_reached(MemoryPressure::Moderate))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_are_limited_to_a_third_of_the_memory_limit() {
        let budget = CompressionBudget::new(Arc::new(MemoryBudget::new(3000 << 10, || 0)));
        let reserve_all =
            || Vec::from_iter(std::iter::from_fn(|| budget.try_reserve(Compression::Snappy)));
        assert_eq!(reserve_all().len(), 5);
        assert_eq!(reserve_all().len(), 5, "dropped permits are available again");
    }
}
