//! Hands messages off while a local client has them in flight.
//!
//! The hub stores them as in flight to the sender's subscription, as if they had been prefetched, and
//! the sender forwards their outcomes at once. It also records those outcomes until the hub
//! acknowledges the batch, so that it can take the messages back if the hub never does.

use std::collections::BTreeMap;

use nsq_peer::Outcome;

use super::Channel;
use super::in_flight_set::{Delivery, Owner};
use crate::block::Block;
use crate::range::StoredRange;
use crate::{CursorId, HubLink, NEVER, Nanos};

/// Messages in flight to a client, which can be handed off on one link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DirectCandidate {
    pub range: StoredRange,
    slot: usize,
    upstream_id: u64,
    subscription_id: u64,
}

/// Identifies one channel's direct delivery of a batch that no hub has acknowledged.
#[derive(Debug)]
pub(crate) struct DirectHandoff {
    pub cursor_id: CursorId,
    /// The subscription at the hub.
    pub subscription_id: u64,
    upstream_id: u64,
    holder: Holder,
}

/// Where the sender has the messages of a [`DirectHandoff`].
#[derive(Clone, Copy, Debug)]
enum Holder {
    Client {
        slot: usize,
        serial: u64,
    },
    /// See `local_prefetch`.
    Upstream {
        first_id: u64,
    },
}

impl DirectHandoff {
    pub(super) fn for_prefetch(
        cursor_id: CursorId,
        subscription_id: u64,
        upstream_id: u64,
        first_id: u64,
    ) -> Self {
        Self { cursor_id, subscription_id, upstream_id, holder: Holder::Upstream { first_id } }
    }
}

/// The outcomes of each [`DirectHandoff`] so far, by its serial number.
#[derive(Debug, Default)]
pub(super) struct UnackedOutcomes {
    outcomes: BTreeMap<u64, Vec<(Delivery, Outcome)>>,
    last_serial: u64,
}

impl UnackedOutcomes {
    /// Records the end of `delivery`, unless its batch has been acknowledged.
    pub fn record(&mut self, serial: u64, delivery: Delivery, outcome: Outcome) {
        if let Some(outcomes) = self.outcomes.get_mut(&serial) {
            outcomes.push((delivery, outcome));
        }
    }

    fn begin(&mut self) -> u64 {
        self.last_serial += 1;
        self.outcomes.insert(self.last_serial, Vec::new());
        self.last_serial
    }

    fn end(&mut self, serial: u64) -> Vec<(Delivery, Outcome)> {
        self.outcomes.remove(&serial).unwrap_or_default()
    }
}

/// The sender's side.
impl Channel {
    /// Whether some link can hand off messages that are in flight now.
    pub fn has_direct_candidate(&self) -> bool {
        self.prefetcher.supports_direct_delivery() && self.find_first_local_delivery().is_some()
    }

    /// Returns the earliest local messages in flight, if `link` can hand them off.
    pub fn find_direct_candidate(&self, link: HubLink) -> Option<DirectCandidate> {
        let (upstream_id, subscription_id) = self.prefetcher.find_direct_upstream(link)?;
        let (slot, range) = self.find_first_local_delivery()?;
        Some(DirectCandidate { range, slot, upstream_id, subscription_id })
    }

    /// Makes the hub the owner of the first `count` messages of `candidate`.
    pub fn begin_direct_handoff(
        &mut self,
        candidate: DirectCandidate,
        count: u64,
    ) -> DirectHandoff {
        let DirectCandidate { range, slot, upstream_id, subscription_id } = candidate;
        let serial = self.unacked_outcomes.begin();
        self.consumers.update_in_flight(slot, |in_flight| {
            if let Some(delivery) = in_flight.remove(range.messages.first_id, count) {
                in_flight.insert(Delivery {
                    owner: Owner::HandedOff { upstream_id, serial },
                    ..delivery
                });
            }
        });
        let holder = Holder::Client { slot, serial };
        DirectHandoff { cursor_id: self.cursor.id(), subscription_id, upstream_id, holder }
    }

    /// Records that a hub has acknowledged `handoff`. Returns whether that has made messages
    /// deliverable, in which case the caller must dispatch.
    pub fn complete_direct_handoff(&mut self, handoff: DirectHandoff, now: Nanos) -> bool {
        match handoff.holder {
            Holder::Client { serial, .. } => {
                self.unacked_outcomes.end(serial);
                false
            }
            Holder::Upstream { first_id } => (self.prefetcher.find_upstream(handoff.upstream_id))
                .is_some_and(|upstream| upstream.buffer_local_batch(first_id, now)),
        }
    }

    /// Forgets `handoff` without taking its messages back.
    pub fn cancel_direct_handoff(&mut self, handoff: DirectHandoff) {
        match handoff.holder {
            Holder::Client { serial, .. } => drop(self.unacked_outcomes.end(serial)),
            Holder::Upstream { first_id } => (self.prefetcher.find_upstream(handoff.upstream_id))
                .into_iter()
                .for_each(|upstream| upstream.return_local_batch(first_id)),
        }
    }

    /// Takes the messages `range` of `handoff` back, and applies their outcomes so far. Returns false
    /// if no client has had them, so that they stay in their batch.
    pub fn revoke_direct_handoff(
        &mut self,
        handoff: DirectHandoff,
        range: StoredRange,
        now: Nanos,
    ) -> bool {
        let DirectHandoff { upstream_id, holder: Holder::Client { slot, serial }, .. } = handoff
        else {
            self.cancel_direct_handoff(handoff);
            return false;
        };
        let owner = Owner::Local(range.location);
        self.consumers.update_in_flight(slot, |in_flight| {
            let old_owner = Owner::HandedOff { upstream_id, serial };
            for delivery in in_flight.remove_owned_by(old_owner, range.messages) {
                // If the hub did store them, it would wait for their outcome indefinitely.
                self.prefetcher.settle(upstream_id, delivery.messages, Outcome::Unused);
                in_flight.insert(Delivery { owner, ..delivery });
            }
        });
        for (delivery, outcome) in self.unacked_outcomes.end(serial) {
            self.apply_outcome(Delivery { owner, ..delivery }, outcome, now);
        }
        true
    }

    /// A sequencer's messages stay, since the hub would not block their keys.
    fn find_first_local_delivery(&self) -> Option<(usize, StoredRange)> {
        self.consumers.find_first_client_range().filter(|_| self.cursor.sequencer().is_none())
    }
}

/// The hub's side.
impl Channel {
    /// Whether the consumer in `slot` is a downstream broker whose subscription has not ended.
    pub fn is_active_downstream(&self, slot: usize) -> bool {
        !self.consumers[slot].is_client() && !self.consumers[slot].is_cancelled()
    }

    /// Whether the memory budget allows the consumer in `slot` more messages in flight.
    pub fn has_memory_for(&self, slot: usize) -> bool {
        !self.consumers[slot].is_reservation_exceeded()
    }

    /// Adds a block that has just been written, as in flight to the downstream broker in `slot`.
    pub fn accept_direct(&mut self, block: &Block, slot: usize, now: Nanos) {
        let StoredRange { messages, location } = block.to_range();
        let owner = Owner::Local(location);
        let delivery =
            Delivery { messages, owner, delivery_time: now, deadline: NEVER, is_unsolicited: true };
        self.consumers.update_in_flight(slot, |in_flight| in_flight.insert(delivery));
        self.cursor.mark_dirty();
        self.metrics.counters_mut().messages += u64::from(messages.count);
    }
}
