use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use nsq_peer::{Credit, FlowUpdate, Outcome, PrefetchedBatch, Settlement};
use nsq_protocol::Bodies;

use super::PREFETCH_TIMEOUT;
use super::fairness::Fairness;
use crate::waker_slot::WakerSlot;
use crate::{HubLink, MessageRange, NEVER, Nanos};

/// The most bytes that are buffered or in transit from one hub for one channel.
const WINDOW_BYTES: u64 = 1 << 20;

/// One channel's prefetch from one hub. Credit is cumulative over the life of the subscription.
#[derive(Debug)]
pub(crate) struct Upstream {
    id: u64,
    /// Whether the link carries [`MessageRange::disconnect_count`] and shared disconnects.
    supports_isolation: bool,
    /// The link and the subscription's id on it, if the hub accepts direct deliveries.
    direct_subscription: Option<(HubLink, u64)>,
    batches: VecDeque<BufferedBatch>,
    /// The part of `batches` that the hub has sent.
    buffered: Credit,
    /// Batches that are prefetched locally, and that the hub has not acknowledged.
    unacked_batches: VecDeque<BufferedBatch>,
    /// The size of those, and of the rest of `batches`. They need no credit.
    local_size: Credit,
    /// The total that has been delivered or returned.
    consumed: Credit,
    granted: Credit,
    has_unsent_grant: bool,
    settlements: Vec<Settlement>,
    fairness: Fairness,
    waker: WakerSlot,
}

#[derive(Debug)]
struct BufferedBatch {
    messages: MessageRange,
    bodies: Arc<[u8]>,
    /// The offset in `bodies` of the first message that has not been taken.
    offset: usize,
    expiry_time: Nanos,
    is_local: bool,
}

impl Upstream {
    pub(super) fn new(id: u64, supports_isolation: bool) -> Self {
        Self {
            id,
            supports_isolation,
            direct_subscription: None,
            batches: VecDeque::new(),
            buffered: Credit::default(),
            unacked_batches: VecDeque::new(),
            local_size: Credit::default(),
            consumed: Credit::default(),
            granted: Credit::default(),
            has_unsent_grant: false,
            settlements: Vec::new(),
            fairness: Fairness::default(),
            waker: WakerSlot::default(),
        }
    }

    /// The id within the channel.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Records that the hub accepts direct deliveries for the subscription `subscription_id` on `link`.
    pub fn enable_direct_delivery(&mut self, link: HubLink, subscription_id: u64) {
        self.direct_subscription = Some((link, subscription_id));
    }

    /// Whether the next message must be delivered in isolation.
    pub fn has_suspect(&self) -> bool {
        self.batches.front().is_some_and(|batch| batch.messages.is_suspect())
    }

    /// Buffers the batches in the hub's `output`. Returns false, and buffers nothing, if it is malformed.
    pub fn try_receive(&mut self, output: &[u8], now: Nanos) -> bool {
        let Some(batches) = PrefetchedBatch::decode_all(output, self.supports_isolation) else {
            return false;
        };
        for PrefetchedBatch { messages: batch, disconnect_count } in batches {
            let messages = MessageRange { disconnect_count, ..MessageRange::from_batch(&batch) };
            self.buffered.messages += u64::from(batch.count);
            self.buffered.bytes += batch.bodies.len() as u64;
            // A suspect waits for a client to drain, which the message timeout bounds.
            let expiry_time = if messages.is_suspect() { NEVER } else { now + PREFETCH_TIMEOUT };
            let (bodies, is_local) = (batch.bodies.into(), false);
            self.batches.push_back(BufferedBatch {
                messages,
                bodies,
                offset: 0,
                expiry_time,
                is_local,
            });
        }
        true
    }

    /// Keeps `messages`, which are being handed off as prefetched, until the hub acknowledges them.
    pub fn add_local_batch(&mut self, messages: MessageRange, bodies: Arc<[u8]>) {
        self.local_size.messages += u64::from(messages.count);
        self.local_size.bytes += bodies.len() as u64;
        let batch =
            BufferedBatch { messages, bodies, offset: 0, expiry_time: NEVER, is_local: true };
        self.unacked_batches.push_back(batch);
    }

    /// Makes the local batch at `first_id` deliverable. Returns false if it has been returned.
    pub fn buffer_local_batch(&mut self, first_id: u64, now: Nanos) -> bool {
        let Some(batch) = self.take_unacked_batch(first_id) else { return false };
        self.batches.push_back(BufferedBatch { expiry_time: now + PREFETCH_TIMEOUT, ..batch });
        true
    }

    /// Returns the local batch at `first_id` to the hub, which may have stored it.
    pub fn return_local_batch(&mut self, first_id: u64) {
        if let Some(BufferedBatch { messages, bodies, .. }) = self.take_unacked_batch(first_id) {
            self.local_size.messages -= u64::from(messages.count);
            self.local_size.bytes -= bodies.len() as u64;
            self.settle(messages, Outcome::Unused);
        }
    }

    /// Removes up to `max_count` messages of the first batch, and passes them to `deliver`.
    pub fn take_front(
        &mut self,
        max_count: u64,
        deliver: impl FnOnce(MessageRange, Bodies),
    ) -> Option<MessageRange> {
        let messages = self.remove_front(max_count, deliver)?;
        self.fairness = Fairness::default();
        Some(messages)
    }

    /// Queues the outcome of `messages` for the next [`FlowUpdate`].
    pub fn settle(&mut self, messages: MessageRange, outcome: Outcome) {
        let outcome = match outcome {
            Outcome::DisconnectedWithOthers if !self.supports_isolation => Outcome::Disconnected,
            outcome => outcome,
        };
        let MessageRange { first_id, count, .. } = messages;
        Settlement { first_id, count, outcome }.append_to(&mut self.settlements);
        self.waker.wake();
    }

    /// Returns the settlements and the credit that the hub has not been sent.
    pub fn poll_flow_update(&mut self, waker: &Waker) -> Poll<FlowUpdate> {
        if !std::mem::take(&mut self.has_unsent_grant) && self.settlements.is_empty() {
            self.waker.register(waker);
            return Poll::Pending;
        }
        let settlements = std::mem::take(&mut self.settlements);
        Poll::Ready(FlowUpdate { settlements, credit: self.granted })
    }

    pub(super) fn direct_subscription(&self) -> Option<(HubLink, u64)> {
        self.direct_subscription
    }

    /// It includes local batches whose acknowledgement is pending.
    pub(super) fn buffered_count(&self) -> u64 {
        self.buffered.messages + self.local_size.messages
    }

    pub(super) fn local_size(&self) -> Credit {
        self.local_size
    }

    /// Whether messages are buffered, and the first is not a suspect.
    pub(super) fn has_returnable_messages(&self) -> bool {
        !self.batches.is_empty() && !self.has_suspect()
    }

    /// Whether the hub may send more messages.
    pub(super) fn has_credit(&self) -> bool {
        self.granted.messages > self.consumed.messages + self.buffered.messages
    }

    /// Since when the hub has had priority. A suspect is delivered without one.
    pub(super) fn priority_start_time(&self) -> Option<Nanos> {
        self.fairness.start_time().filter(|_| !self.has_suspect())
    }

    pub(super) fn fairness_mut(&mut self) -> &mut Fairness {
        &mut self.fairness
    }

    pub(super) fn deadline(&self) -> Nanos {
        self.expiry_time().min(self.fairness.deadline())
    }

    pub(super) fn expiry_time(&self) -> Nanos {
        self.batches.front().map_or(NEVER, |batch| batch.expiry_time)
    }

    /// Returns the messages for which no client was ready, and revokes the unused credit.
    pub(super) fn release(&mut self, now: Nanos) {
        if self.has_returnable_messages() {
            self.return_buffered();
            self.fairness.record_return(now);
        }
        self.revoke_credit();
    }

    pub(super) fn return_buffered(&mut self) {
        while let Some(messages) = self.remove_front(u64::MAX, |_, _| {}) {
            self.settle(messages, Outcome::Unused);
        }
    }

    /// Credit is renewed only once half of it is used, so that an idle hub costs a busy channel nothing.
    pub(super) fn renew_credit(&mut self, demand: u64) {
        let remaining_count = self.granted.messages.saturating_sub(self.consumed.messages);
        let remaining_bytes = self.granted.bytes.saturating_sub(self.consumed.bytes);
        if remaining_count * 2 < demand || (demand > 0 && remaining_bytes * 2 < WINDOW_BYTES) {
            self.grant_credit(demand);
        }
    }

    pub(super) fn suspend(&mut self) {
        while let Some(batch) = self.unacked_batches.front() {
            self.return_local_batch(batch.messages.first_id);
        }
        self.return_buffered();
        self.fairness = Fairness::default();
        self.revoke_credit();
    }

    fn take_unacked_batch(&mut self, first_id: u64) -> Option<BufferedBatch> {
        let mut batches = self.unacked_batches.iter();
        let index = batches.position(|batch| batch.messages.first_id == first_id)?;
        self.unacked_batches.remove(index)
    }

    fn revoke_credit(&mut self) {
        if self.has_credit() {
            self.grant_credit(0);
        }
    }

    fn grant_credit(&mut self, demand: u64) {
        let Credit { messages, bytes } = self.consumed;
        self.granted = Credit { messages: messages + demand, bytes: bytes + WINDOW_BYTES };
        self.has_unsent_grant = true;
        self.waker.wake();
    }

    fn remove_front(
        &mut self,
        max_count: u64,
        visit: impl FnOnce(MessageRange, Bodies),
    ) -> Option<MessageRange> {
        let batch = self.batches.front_mut()?;
        let messages = batch.messages.take_front(max_count);
        let mut bodies = Bodies(&batch.bodies[batch.offset..]);
        if batch.messages.count > 0 {
            bodies = bodies.split_at(messages.count.into()).0;
        }
        visit(messages, bodies);

        let (count, bytes) = (u64::from(messages.count), bodies.0.len() as u64);
        batch.offset += bytes as usize;
        let size = if batch.is_local { &mut self.local_size } else { &mut self.buffered };
        size.messages -= count;
        size.bytes -= bytes;
        if !batch.is_local {
            self.consumed.messages += count;
            self.consumed.bytes += bytes;
        }
        self.batches.pop_front_if(|batch| batch.messages.count == 0);
        Some(messages)
    }
}
