//! Prefetch: a channel consumes from hubs with credit, on behalf of its local clients.
//!
//! The hub keeps ownership of the messages. FINs and REQs are forwarded to it, and it takes the
//! messages back if the link closes.

mod delivery_rate;
mod fairness;
mod upstream;

use nsq_peer::Outcome;

use crate::{CursorId, HubLink, MILLISECOND, MessageRange, NEVER, Nanos};
use delivery_rate::DeliveryRate;
pub(crate) use upstream::Upstream;

/// How long prefetched messages may wait here while the clients receive others.
pub(crate) const PREFETCH_TIMEOUT: Nanos = 100 * MILLISECOND;

/// Clients that are full and have received nothing for this long are *stalled*, and get no messages
/// in advance. Nor do *slow* ones, whose deliveries are on average further apart. Those wait a round
/// trip to the hub for each message, which is a small part of this time.
pub(crate) const STALL_TIMEOUT: Nanos = 10 * MILLISECOND;

/// Identifies one channel's prefetch from one hub. It stays safe to use after the channel is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UpstreamKey {
    pub(crate) cursor_id: CursorId,
    pub(crate) upstream_id: u64,
}

/// A channel's upstream hubs, and the delivery rate that determines their credit.
#[derive(Debug, Default)]
pub(crate) struct Prefetcher {
    upstreams: Vec<Upstream>,
    last_upstream_id: u64,
    delivery_rate: DeliveryRate,
}

impl Prefetcher {
    /// Adds an upstream, and returns its id, which is never reused.
    pub fn add_upstream(&mut self, supports_isolation: bool) -> u64 {
        self.last_upstream_id += 1;
        self.upstreams.push(Upstream::new(self.last_upstream_id, supports_isolation));
        self.last_upstream_id
    }

    /// Removes an upstream and its buffered messages.
    pub fn remove_upstream(&mut self, id: u64) {
        self.upstreams.retain(|upstream| upstream.id() != id);
    }

    /// The number of upstreams.
    pub fn upstream_count(&self) -> usize {
        self.upstreams.len()
    }

    /// The upstream at `index`.
    pub fn upstream_mut(&mut self, index: usize) -> &mut Upstream {
        &mut self.upstreams[index]
    }

    /// Returns the upstream with `id`.
    pub fn find_upstream(&mut self, id: u64) -> Option<&mut Upstream> {
        self.upstreams.iter_mut().find(|upstream| upstream.id() == id)
    }

    /// Whether the upstream with `id` still exists.
    pub fn has_upstream(&self, id: u64) -> bool {
        self.upstreams.iter().any(|upstream| upstream.id() == id)
    }

    /// Whether some hub accepts messages that are in flight here.
    pub fn supports_direct_delivery(&self) -> bool {
        self.upstreams.iter().any(|upstream| upstream.direct_subscription().is_some())
    }

    /// Returns the id of the upstream on `link` and that of its subscription, if its hub accepts
    /// messages that are in flight here.
    pub fn find_direct_upstream(&self, link: HubLink) -> Option<(u64, u64)> {
        self.upstreams.iter().find_map(|upstream| {
            let (upstream_link, subscription_id) = upstream.direct_subscription()?;
            (upstream_link == link).then_some((upstream.id(), subscription_id))
        })
    }

    /// Returns the index of an upstream whose next message is a suspect.
    pub fn find_suspect(&self) -> Option<usize> {
        self.upstreams.iter().position(Upstream::has_suspect)
    }

    /// Returns the number and the size of the messages that are prefetched locally and not delivered.
    pub fn measure_local_batches(&self) -> (u64, u64) {
        let sizes = self.upstreams.iter().map(Upstream::local_size);
        sizes.fold((0, 0), |(count, bytes), size| (count + size.messages, bytes + size.bytes))
    }

    /// Counts the messages that are buffered and not yet delivered.
    pub fn count_buffered(&self) -> u64 {
        self.upstreams.iter().map(Upstream::buffered_count).sum()
    }

    /// When [`Self::expire_priorities`] or [`Self::renew_credit`] is next needed.
    pub fn deadline(&self) -> Nanos {
        self.upstreams.iter().map(Upstream::deadline).fold(NEVER, Nanos::min)
    }

    /// Records that `count` messages of any source were delivered to clients.
    pub fn record_deliveries(&mut self, count: u64, now: Nanos) {
        self.delivery_rate.record(count, now);
    }

    /// The clients' recent deliveries from any source.
    pub fn delivery_rate(&self) -> DeliveryRate {
        self.delivery_rate
    }

    /// Whether [`Self::release`] would return messages.
    pub fn has_returnable_messages(&self) -> bool {
        self.upstreams.iter().any(Upstream::has_returnable_messages)
    }

    /// Whether some hub may send more messages.
    pub fn has_credit(&self) -> bool {
        self.upstreams.iter().any(Upstream::has_credit)
    }

    /// Returns the index of the upstream for which the next delivery is reserved, and starts the
    /// timeout of that reservation.
    #[inline]
    pub fn claim_priority(&mut self, now: Nanos) -> Option<usize> {
        let index = self.find_priority_index()?;
        self.upstreams[index].fairness_mut().start_timeout(now);
        Some(index)
    }

    /// Ends the priorities whose timeout has expired.
    pub fn expire_priorities(&mut self, now: Nanos) {
        self.upstreams.iter_mut().for_each(|upstream| upstream.fairness_mut().expire(now));
    }

    /// Forwards the outcome of a delivery. If the upstream is gone, its hub has already requeued
    /// the messages.
    pub fn settle(&mut self, upstream_id: u64, messages: MessageRange, outcome: Outcome) {
        if let Some(upstream) = self.find_upstream(upstream_id) {
            upstream.settle(messages, outcome);
        }
    }

    /// Returns the messages whose timeout has expired, and lets each hub have `demand` messages
    /// buffered here or in transit. If the clients are slow, only a hub with priority gets credit.
    pub fn renew_credit(&mut self, demand: u64, now: Nanos) {
        let expired = self.upstreams.iter_mut().filter(|upstream| upstream.expiry_time() <= now);
        expired.for_each(|upstream| upstream.release(now));
        match self.find_priority_index() {
            Some(index) if self.delivery_rate.estimate_upcoming(now) == 0 => {
                self.upstreams[index].renew_credit(demand);
            }
            _ => self.upstreams.iter_mut().for_each(|upstream| upstream.renew_credit(demand)),
        }
    }

    /// Like [`Self::suspend`], but keeps suspects, and gives priority to the hubs that get messages back.
    pub fn release(&mut self, now: Nanos) {
        self.upstreams.iter_mut().for_each(|upstream| upstream.release(now));
    }

    /// Returns all buffered messages to their hubs.
    pub fn return_buffered(&mut self) {
        self.upstreams.iter_mut().for_each(Upstream::return_buffered);
    }

    /// Returns all buffered messages, and revokes the unused credit.
    pub fn suspend(&mut self) {
        self.upstreams.iter_mut().for_each(Upstream::suspend);
    }

    /// Returns the index of the upstream that has had priority for longest.
    fn find_priority_index(&self) -> Option<usize> {
        let start_times = (self.upstreams.iter().enumerate())
            .filter_map(|(index, upstream)| Some((upstream.priority_start_time()?, index)));
        start_times.min().map(|(_, index)| index)
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Poll, Waker};

    use nsq_peer::{FlowUpdate, PrefetchedBatch, Settlement};

    use super::*;
    use crate::test_support::{create_range, encode_bodies};

    /// Creates a prefetcher that has requested 10 messages, and received ids 7 and 8 at time 0.
    fn create_prefetcher() -> Prefetcher {
        let mut prefetcher = Prefetcher::default();
        prefetcher.add_upstream(true);
        prefetcher.renew_credit(10, 0);
        let (bodies, mut output) = (encode_bodies(&["a", "b"]), Vec::new());
        let messages = create_range(7, 2).messages.to_batch(&bodies);
        PrefetchedBatch { messages, disconnect_count: 0 }.encode(&mut output, true);
        assert!(prefetcher.upstream_mut(0).try_receive(&output, 0));
        assert!(poll_flow_update(&mut prefetcher).is_ready());
        prefetcher
    }

    fn poll_flow_update(prefetcher: &mut Prefetcher) -> Poll<FlowUpdate> {
        prefetcher.upstream_mut(0).poll_flow_update(Waker::noop())
    }

    #[test]
    fn credit_is_renewed_only_once_half_of_it_is_used() {
        let mut prefetcher = create_prefetcher();
        prefetcher.upstream_mut(0).take_front(2, |_, _| {});
        prefetcher.renew_credit(16, 0);
        assert!(poll_flow_update(&mut prefetcher).is_pending());
        prefetcher.renew_credit(17, 0);
        let credit = poll_flow_update(&mut prefetcher).map(|update| update.credit.messages);
        assert_eq!(credit, Poll::Ready(2 + 17));
    }

    #[test]
    fn expired_messages_are_returned_and_their_hub_gets_priority() {
        let mut prefetcher = create_prefetcher();
        assert_eq!((prefetcher.count_buffered(), prefetcher.deadline()), (2, PREFETCH_TIMEOUT));
        prefetcher.renew_credit(1, PREFETCH_TIMEOUT);
        let expected = vec![Settlement { first_id: 7, count: 2, outcome: Outcome::Unused }];
        let settlements = poll_flow_update(&mut prefetcher).map(|update| update.settlements);
        assert_eq!(settlements, Poll::Ready(expected));
        assert_eq!(prefetcher.claim_priority(PREFETCH_TIMEOUT), Some(0));
    }
}
