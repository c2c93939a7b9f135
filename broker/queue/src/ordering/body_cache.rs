use nsq_protocol::Bodies;
use slab::Slab;

use crate::Nanos;
use crate::range::StoredRange;

/// Enough for a full sequencer with bodies of the usual size.
const MAX_BYTES: usize = 4 << 20;

/// Buffers have a multiple of this capacity, so that one fits other bodies of a similar size.
const CAPACITY_STEP: usize = 64;

/// Where a message's body may be cached. Any value is safe to use, since an entry names its message.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CacheSlot(usize);

/// Copies of the bodies that wait for their keys. Busy keys fall behind the log's cache, and each
/// of their messages would otherwise cost the read of an entire block.
#[derive(Debug, Default)]
pub(super) struct BodyCache {
    entries: Slab<CacheEntry>,
    /// The buffers of removed bodies, for the next ones.
    spare_buffers: Vec<Vec<u8>>,
    /// The capacity of all buffers, including the spare ones.
    bytes: usize,
}

#[derive(Debug)]
struct CacheEntry {
    /// With `id`, it identifies the message independently of its location, which compaction changes.
    timestamp: Nanos,
    id: u64,
    /// One length-prefixed body.
    encoded: Vec<u8>,
}

/// A copy is empty, because every checkpoint copies the sequencer and stores no body.
impl Clone for BodyCache {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl BodyCache {
    /// Caches the body of `message`, unless the cache is full.
    pub fn insert(&mut self, message: &StoredRange, body: &[u8]) -> CacheSlot {
        let capacity = (4 + body.len()).next_multiple_of(CAPACITY_STEP);
        let spare = self.spare_buffers.pop().inspect(|spare| self.bytes -= spare.capacity());
        let spare = spare.filter(|spare| (capacity..2 * capacity).contains(&spare.capacity()));
        if spare.is_none() && self.bytes + capacity > MAX_BYTES {
            return CacheSlot::default();
        }
        let mut encoded = spare.unwrap_or_else(|| Vec::with_capacity(capacity));
        encoded.clear();
        Bodies::push(&mut encoded, body);
        self.bytes += encoded.capacity();
        let (timestamp, id) = (message.timestamp(), message.messages.first_id);
        CacheSlot(self.entries.insert(CacheEntry { timestamp, id, encoded }))
    }

    /// Removes and returns the body of `range`, if that is one message and `slot` has it.
    pub fn remove(
        &mut self,
        CacheSlot(slot): CacheSlot,
        range: &StoredRange,
    ) -> Option<Bodies<'_>> {
        let expected = (range.timestamp(), range.messages.first_id, range.count());
        self.entries.get(slot).filter(|entry| (entry.timestamp, entry.id, 1) == expected)?;
        Some(Bodies(self.spare_buffers.push_mut(self.entries.remove(slot).encoded)))
    }

    /// Clears the cache if it has more than `waiting_count` bodies, since some are then stale.
    pub fn clear_if_stale(&mut self, waiting_count: usize) {
        if self.entries.len() > waiting_count || waiting_count == 0 {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::create_range;

    #[test]
    fn buffer_is_reused_for_a_body_of_a_similar_size() {
        let mut cache = BodyCache::default();
        let addresses = [&b"first"[..], b"the second"].map(|body| {
            let slot = cache.insert(&create_range(0, 1), body);
            let bodies = cache.remove(slot, &create_range(0, 1)).unwrap();
            assert!(bodies.eq([body]));
            bodies.0.as_ptr()
        });
        assert_eq!((addresses[0], cache.bytes), (addresses[1], CAPACITY_STEP));
    }

    #[test]
    fn stale_slot_does_not_yield_another_body() {
        let mut cache = BodyCache::default();
        let stale_slot = cache.insert(&create_range(0, 1), b"old");
        cache.clear_if_stale(0);
        let slot = cache.insert(&create_range(1, 1), b"new");
        assert!(cache.remove(stale_slot, &create_range(0, 1)).is_none());
        assert!(cache.remove(slot, &create_range(1, 2)).is_none());
        assert!(cache.remove(slot, &create_range(1, 1)).is_some());
    }

    #[test]
    fn spare_buffers_of_large_bodies_do_not_displace_small_ones() {
        let (mut cache, large_body) = (BodyCache::default(), vec![0; MAX_BYTES / 4 - 4]);
        let ranges = (0..8).map(|id| create_range(id, 1));
        let slots = Vec::from_iter(ranges.clone().map(|range| cache.insert(&range, &large_body)));
        let cached = ranges.zip(slots).filter(|(range, slot)| cache.remove(*slot, range).is_some());
        assert_eq!(cached.count(), 4);
        (0..100).for_each(|id| _ = cache.insert(&create_range(id, 1), b"small"));
        assert_eq!((cache.entries.len(), cache.bytes), (100, 100 * CAPACITY_STEP));
    }
}
