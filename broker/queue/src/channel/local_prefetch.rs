//! Hands messages off as prefetched if the local clients are full but will soon receive them.
//!
//! The hub stores them like a direct delivery. Once it acknowledges them, they are buffered from the
//! sender's own copy, so their bodies do not cross the link again.

use std::sync::Arc;

use nsq_memory::MemoryPressure;

use super::{Channel, DirectHandoff};
use crate::range::StoredRange;
use crate::{HubLink, MessageRange, Nanos};

/// The most bytes that one channel keeps.
const MAX_BYTES: u64 = 2 << 20;

/// Bounds the messages that clients with a low RDY withhold from consumers elsewhere.
const MAX_COUNT_PER_READY: u64 = 4;

/// The messages wait for a commit and then for a client, so the bound is twice that of credit.
const MAX_COUNT_PER_UPCOMING: u64 = 2;

impl Channel {
    /// Whether `range`, the next of the backlog, should be handed off on `link` as prefetched.
    pub fn should_prefetch_locally(&self, link: HubLink, range: &StoredRange, now: Nanos) -> bool {
        let upcoming_count = self.prefetcher.delivery_rate().estimate_upcoming(now);
        let max_count = (MAX_COUNT_PER_UPCOMING * upcoming_count)
            .min(MAX_COUNT_PER_READY * self.consumers.total_ready_count());
        let (count, bytes) = self.prefetcher.measure_local_batches();
        count + range.count() <= max_count
            && bytes + range.bytes() <= MAX_BYTES
            && self.prefetcher.find_direct_upstream(link).is_some()
            // The hub decides what such a channel delivers next.
            && self.cursor.sequencer().is_none()
            && !self.selector.has_priority()
            && !self.has_flow_limit()
            && !self.memory.has_reached(MemoryPressure::Low)
    }

    /// Keeps `messages` until the hub of `link` acknowledges them.
    pub fn begin_local_prefetch(
        &mut self,
        link: HubLink,
        messages: MessageRange,
        bodies: Arc<[u8]>,
    ) -> Option<DirectHandoff> {
        let (upstream_id, subscription_id) = self.prefetcher.find_direct_upstream(link)?;
        self.prefetcher.find_upstream(upstream_id)?.add_local_batch(messages, bodies);
        let cursor_id = self.cursor.id();
        Some(DirectHandoff::for_prefetch(
            cursor_id,
            subscription_id,
            upstream_id,
            messages.first_id,
        ))
    }
}
