use std::sync::Arc;
use std::task::{Poll, Waker};

use nsq_memory::{MemoryBudget, MemoryPressure};
use nsq_peer::{ClientIdentity, Credit, HungConsumer, Outcome, PrefetchedBatch};
use nsq_protocol::{Bodies, MessageId, frame};

use super::in_flight_set::{Delivery, InFlightSet, Owner};
use super::memory_reservation::MemoryReservation;
use super::stall_detector::StallDetector;
use crate::range::Relocation;
use crate::waker_slot::WakerSlot;
use crate::{ConsumerStats, CursorId, MessageRange, NEVER, Nanos};

/// A consumer with this much unsent output gets no more messages, whatever its RDY count.
const MAX_OUTPUT_BYTES: usize = 256 << 10;

/// Identifies a subscription. It stays safe to use after the channel is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConsumerKey {
    pub(crate) cursor_id: CursorId,
    pub(crate) slot: usize,
}

/// What is subscribed to a channel.
#[derive(Clone, Copy, Debug)]
pub enum ConsumerKind {
    /// An NSQ client. Its output is message frames.
    Client(ConsumerOptions),
    /// A broker that prefetches, and applies the message timeout itself. Its output is for
    /// [`crate::Topic::handle_prefetched`].
    Downstream {
        /// Whether its link carries [`MessageRange::disconnect_count`] and shared disconnects.
        supports_isolation: bool,
    },
}

/// The settings of a client's subscription.
#[derive(Clone, Copy, Debug)]
pub struct ConsumerOptions {
    /// The caller's id for the connection, which is returned in [`ConsumerStats`].
    pub connection_id: u64,
    /// The message timeout.
    pub timeout: Nanos,
    /// The percentage of messages to deliver. The rest are discarded.
    pub sample_rate: Option<u8>,
}

/// One subscription: its flow control, its messages in flight, and its encoded output.
#[derive(Debug)]
pub(super) struct Consumer {
    kind: ConsumerKind,
    identity: Option<Arc<ClientIdentity>>,
    in_flight: InFlightSet,
    reservation: MemoryReservation,
    /// No delivery times out before this.
    earliest_deadline: Nanos,
    /// The broker has ended the subscription. The slot stays until the caller unsubscribes.
    is_cancelled: bool,
    ready_count: u64,
    credit: Credit,
    sent: Credit,
    finished_count: u64,
    requeued_count: u64,
    stall_detector: StallDetector,
    output: Vec<u8>,
    waker: WakerSlot,
}

impl Consumer {
    /// Creates a consumer with no RDY count and no credit.
    pub fn new(kind: ConsumerKind, memory: Arc<MemoryBudget>) -> Self {
        Self {
            kind,
            identity: None,
            in_flight: InFlightSet::default(),
            reservation: MemoryReservation::new(memory),
            earliest_deadline: NEVER,
            is_cancelled: false,
            ready_count: 0,
            credit: Credit::default(),
            sent: Credit::default(),
            finished_count: 0,
            requeued_count: 0,
            stall_detector: StallDetector::default(),
            output: Vec::new(),
            waker: WakerSlot::default(),
        }
    }

    /// What is subscribed.
    pub fn kind(&self) -> &ConsumerKind {
        &self.kind
    }

    /// The options, if this is a client.
    pub fn client_options(&self) -> Option<&ConsumerOptions> {
        match &self.kind {
            ConsumerKind::Client(options) => Some(options),
            ConsumerKind::Downstream { .. } => None,
        }
    }

    /// The client's names, for the dead letters that it causes.
    pub fn identity(&self) -> Option<&Arc<ClientIdentity>> {
        self.identity.as_ref()
    }

    /// Sets the client's names.
    pub fn set_identity(&mut self, identity: Arc<ClientIdentity>) {
        self.identity = Some(identity);
    }

    /// Whether this is a client, and not a downstream broker.
    pub fn is_client(&self) -> bool {
        self.client_options().is_some()
    }

    /// Whether [`Self::cancel`] was called.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }

    /// The unsettled deliveries.
    pub fn in_flight(&self) -> &InFlightSet {
        &self.in_flight
    }

    /// A time before which no delivery times out.
    pub fn earliest_deadline(&self) -> Nanos {
        self.earliest_deadline
    }

    /// See [`MemoryReservation::is_exceeded`].
    pub fn is_reservation_exceeded(&self) -> bool {
        self.reservation.is_exceeded()
    }

    /// The number of messages that it can receive now.
    pub fn capacity(&self) -> u64 {
        match self.kind {
            _ if self.output.len() >= MAX_OUTPUT_BYTES || self.is_cancelled => 0,
            _ if self.reservation.is_exceeded() => 0,
            ConsumerKind::Client(_) => {
                self.ready_count.saturating_sub(self.in_flight.message_count())
            }
            ConsumerKind::Downstream { .. } if self.sent.bytes >= self.credit.bytes => 0,
            ConsumerKind::Downstream { .. } => {
                self.credit.messages.saturating_sub(self.sent.messages)
            }
        }
    }

    /// Whether the messages in flight use up the RDY count, which is 0 for a downstream broker.
    pub fn is_full(&self) -> bool {
        self.in_flight.message_count() >= self.ready_count
    }

    /// Sets the RDY count, and returns the previous one.
    pub fn replace_ready_count(&mut self, ready_count: u64) -> u64 {
        std::mem::replace(&mut self.ready_count, ready_count)
    }

    /// Sets a downstream broker's cumulative credit.
    pub fn set_credit(&mut self, credit: Credit) {
        self.credit = credit;
    }

    /// Encodes `messages` into the output. A client sees at most `max_wire_attempts` attempts.
    pub fn deliver(
        &mut self,
        messages: MessageRange,
        bodies: Bodies,
        owner: Owner,
        max_wire_attempts: u16,
        now: Nanos,
    ) {
        let attempts = messages.attempts.min(max_wire_attempts - 1);
        let deadline = match self.kind {
            ConsumerKind::Client(options) => {
                let (first_id, timestamp) = (MessageId(messages.first_id), messages.timestamp);
                frame::encode_messages(&mut self.output, first_id, timestamp, attempts + 1, bodies);
                now + options.timeout
            }
            ConsumerKind::Downstream { supports_isolation } => {
                let batch = PrefetchedBatch {
                    messages: MessageRange { attempts, ..messages }.to_batch(bodies.0),
                    disconnect_count: messages.disconnect_count,
                };
                batch.encode(&mut self.output, supports_isolation);
                NEVER
            }
        };
        self.reservation.raise_output_bytes(self.output.len());
        self.sent.messages += u64::from(messages.count);
        self.sent.bytes += bodies.0.len() as u64;
        let delivery =
            Delivery { messages, owner, delivery_time: now, deadline, is_unsolicited: false };
        self.update_in_flight(|in_flight| in_flight.insert(delivery));
        self.earliest_deadline = self.earliest_deadline.min(deadline);
        self.waker.wake();
    }

    /// Removes up to `max_count` messages of one delivery from `id` on, and counts their `outcome`.
    pub fn settle(&mut self, id: u64, max_count: u64, outcome: Outcome) -> Option<Delivery> {
        let delivery = self.update_in_flight(|in_flight| in_flight.remove(id, max_count))?;
        match outcome {
            Outcome::Finished => self.finished_count += u64::from(delivery.messages.count),
            Outcome::Requeued { .. } => self.requeued_count += u64::from(delivery.messages.count),
            _ => {}
        }
        Some(delivery)
    }

    /// Restarts the timeout of the message `id`, but not beyond `max_timeout` from its delivery.
    /// Returns false if it is not in flight.
    pub fn touch(&mut self, id: u64, max_timeout: Nanos, now: Nanos) -> bool {
        let Some(&ConsumerOptions { timeout, .. }) = self.client_options() else { return false };
        self.update_in_flight(|in_flight| {
            let Some(delivery) = in_flight.remove(id, 1) else { return false };
            let deadline = (now + timeout).min(delivery.delivery_time + max_timeout);
            in_flight.insert(Delivery { deadline, ..delivery });
            true
        })
    }

    /// Removes the deliveries that match `predicate`.
    pub fn remove_deliveries(&mut self, predicate: impl FnMut(&Delivery) -> bool) -> Vec<Delivery> {
        self.update_in_flight(|in_flight| in_flight.remove_if(predicate))
    }

    /// Removes the deliveries whose deadline is at most `now`.
    pub fn remove_timed_out(&mut self, now: Nanos) -> Vec<Delivery> {
        let timed_out = self.remove_deliveries(|delivery| delivery.deadline <= now);
        self.earliest_deadline = self.in_flight.find_earliest_deadline();
        timed_out
    }

    /// Ends the subscription, and removes all deliveries.
    pub fn cancel(&mut self) -> Vec<Delivery> {
        self.is_cancelled = true;
        self.waker.wake();
        self.remove_deliveries(|_| true)
    }

    /// Points messages at the compacted copies of their blocks.
    pub fn relocate(&mut self, relocation: impl Relocation) {
        self.in_flight.relocate(relocation);
    }

    /// Swaps the output into `buffer`, which must be empty.
    pub fn poll_output(&mut self, buffer: &mut Vec<u8>, waker: &Waker) -> Poll<()> {
        debug_assert!(buffer.is_empty());
        self.reservation.set_output_bytes(self.output.len());
        if self.output.is_empty() {
            if self.reservation.budget().has_reached(MemoryPressure::Low) {
                self.free_idle_buffer();
            }
            self.waker.register(waker);
            return Poll::Pending;
        }
        std::mem::swap(&mut self.output, buffer);
        Poll::Ready(())
    }

    /// The waker of the task that polls the output.
    pub fn waker_mut(&mut self) -> &mut WakerSlot {
        &mut self.waker
    }

    /// Frees the output buffer if it is empty.
    pub fn free_idle_buffer(&mut self) {
        if self.output.is_empty() {
            self.output = Vec::new();
        }
    }

    /// Returns the statistics, if this is a client.
    pub fn collect_stats(&self) -> Option<ConsumerStats> {
        Some(ConsumerStats {
            connection_id: self.client_options()?.connection_id,
            ready_count: self.ready_count,
            in_flight: self.in_flight.message_count(),
            delivered: self.sent.messages,
            finished: self.finished_count,
            requeued: self.requeued_count,
        })
    }

    /// Samples a client's progress, and describes it if it is hung.
    pub fn sample_stall(&mut self, now: Nanos) -> Option<HungConsumer> {
        let (timeout, in_flight) = (self.client_options()?.timeout, self.in_flight.message_count());
        let settled_count = self.finished_count + self.requeued_count;
        let since = self.stall_detector.record_sample(in_flight, settled_count, timeout, now)?;
        let ClientIdentity { client_id, hostname, address, .. } = self.identity.as_deref()?.clone();
        Some(HungConsumer { client_id, hostname, address, in_flight, since })
    }

    /// Changes the set of deliveries, and keeps the memory reservation equal to it.
    pub fn update_in_flight<T>(&mut self, update: impl FnOnce(&mut InFlightSet) -> T) -> T {
        let result = update(&mut self.in_flight);
        self.reservation.set_range_count(self.in_flight.range_count());
        result
    }
}
