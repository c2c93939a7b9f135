use std::collections::VecDeque;
use std::ops::Index;
use std::sync::Arc;
use std::task::{Poll, Waker};

use nsq_peer::{ClientIdentity, Credit, HungConsumer, Outcome};
use slab::Slab;

use super::consumer::Consumer;
use super::in_flight_set::{Delivery, InFlightSet};
use crate::range::{Relocation, StoredRange};
use crate::{MILLISECOND, NEVER, Nanos};

/// The minimum interval between two searches for timeouts, each of which visits every delivery.
const TIMEOUT_CHECK_INTERVAL: Nanos = 50 * MILLISECOND;

/// A class of consumers. Clients are served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tier {
    Clients,
    Downstreams,
}

impl Tier {
    /// All tiers, in the order of their priority.
    pub const ALL: [Self; 2] = [Self::Clients, Self::Downstreams];
}

/// The consumers of one tier that have capacity, in the order in which they are served.
#[derive(Debug, Default)]
struct RoundRobin {
    slots: VecDeque<usize>,
    /// The consumer that has a suspect in flight, or is being drained for one. It is not in `slots`.
    isolated_slot: Option<usize>,
}

#[derive(Debug)]
struct Member {
    consumer: Consumer,
    tier: Tier,
    /// Whether its slot is in its tier's [`RoundRobin::slots`].
    is_enqueued: bool,
}

/// A channel's consumers, each identified by its slot, and the order in which they are served.
#[derive(Debug)]
pub(super) struct ConsumerGroup {
    members: Slab<Member>,
    /// Indexed by [`Tier`].
    round_robins: [RoundRobin; 2],
    /// The sum of the consumers' RDY counts.
    total_ready_count: u64,
    next_timeout_check: Nanos,
}

impl Index<usize> for ConsumerGroup {
    type Output = Consumer;

    fn index(&self, slot: usize) -> &Consumer {
        &self.members[slot].consumer
    }
}

impl ConsumerGroup {
    /// Creates a group without consumers.
    pub fn new() -> Self {
        Self {
            members: Slab::new(),
            round_robins: Default::default(),
            total_ready_count: 0,
            next_timeout_check: NEVER,
        }
    }

    /// The number of consumers, including cancelled ones.
    pub fn consumer_count(&self) -> usize {
        self.members.len()
    }

    /// The sum of the RDY counts.
    pub fn total_ready_count(&self) -> u64 {
        self.total_ready_count
    }

    /// When [`Self::remove_timed_out`] is next needed.
    pub fn deadline(&self) -> Nanos {
        self.next_timeout_check
    }

    /// Iterates over the consumers.
    pub fn iter(&self) -> impl Iterator<Item = &Consumer> {
        self.members.iter().map(|(_, member)| &member.consumer)
    }

    /// Samples every client's progress, and yields the hung ones.
    pub fn sample_stalls(&mut self, now: Nanos) -> impl Iterator<Item = HungConsumer> {
        self.members.iter_mut().filter_map(move |(_, member)| member.consumer.sample_stall(now))
    }

    /// Returns the slots of all consumers.
    pub fn collect_slots(&self) -> Vec<usize> {
        self.members.iter().map(|(slot, _)| slot).collect()
    }

    /// Iterates over the messages in flight that are in the local log.
    pub fn iter_in_flight(&self) -> impl Iterator<Item = StoredRange> {
        self.iter().flat_map(|consumer| consumer.in_flight().iter_local_ranges())
    }

    /// Returns the earliest local messages that are in flight to a client, and that client's slot.
    pub fn find_first_client_range(&self) -> Option<(usize, StoredRange)> {
        let clients = self.members.iter().filter(|(_, member)| member.tier == Tier::Clients);
        let first_ranges = clients.filter_map(|(slot, member)| {
            Some((slot, member.consumer.in_flight().iter_local_ranges().next()?))
        });
        first_ranges.min_by_key(|(_, range)| (range.position(), range.messages.first_id))
    }

    /// Changes the deliveries of the consumer in `slot`, if there is one. `update` must neither
    /// free capacity nor add a deadline.
    pub fn update_in_flight(&mut self, slot: usize, update: impl FnOnce(&mut InFlightSet)) {
        if let Some(member) = self.members.get_mut(slot) {
            member.consumer.update_in_flight(update);
        }
    }

    /// Adds a consumer, and returns its slot.
    pub fn insert(&mut self, consumer: Consumer) -> usize {
        let tier = if consumer.is_client() { Tier::Clients } else { Tier::Downstreams };
        self.members.insert(Member { consumer, tier, is_enqueued: false })
    }

    /// Frees the slot of a consumer that has been cancelled.
    pub fn remove(&mut self, slot: usize) {
        let member = self.members.remove(slot);
        debug_assert!(member.consumer.is_cancelled());
    }

    /// Ends a subscription, and returns its deliveries.
    pub fn cancel(&mut self, slot: usize) -> Vec<Delivery> {
        self.set_ready_count(slot, 0);
        let deliveries = self.members[slot].consumer.cancel();
        self.dequeue(slot);
        self.end_drained_isolations();
        deliveries
    }

    /// Sets a consumer's RDY count. That of a cancelled consumer stays 0.
    pub fn set_ready_count(&mut self, slot: usize, ready_count: u64) {
        let consumer = &mut self.members[slot].consumer;
        let ready_count = if consumer.is_cancelled() { 0 } else { ready_count };
        self.total_ready_count -= consumer.replace_ready_count(ready_count);
        self.total_ready_count += ready_count;
        self.enqueue_if_ready(slot);
    }

    /// See [`Consumer::set_identity`].
    pub fn set_identity(&mut self, slot: usize, identity: Arc<ClientIdentity>) {
        self.members[slot].consumer.set_identity(identity);
    }

    /// Sets a downstream broker's cumulative credit.
    pub fn set_credit(&mut self, slot: usize, credit: Credit) {
        self.members[slot].consumer.set_credit(credit);
        self.enqueue_if_ready(slot);
    }

    /// Passes a consumer to `deliver`, and then schedules the check for its timeouts.
    pub fn deliver_to<T>(&mut self, slot: usize, deliver: impl FnOnce(&mut Consumer) -> T) -> T {
        let consumer = &mut self.members[slot].consumer;
        let result = deliver(consumer);
        self.next_timeout_check = self.next_timeout_check.min(consumer.earliest_deadline());
        result
    }

    /// See [`Consumer::settle`]. Call [`Self::enqueue_if_ready`] after the last one.
    pub fn settle(
        &mut self,
        slot: usize,
        id: u64,
        max_count: u64,
        outcome: Outcome,
    ) -> Option<Delivery> {
        self.members[slot].consumer.settle(id, max_count, outcome)
    }

    /// See [`Consumer::touch`].
    pub fn touch(&mut self, slot: usize, id: u64, max_timeout: Nanos, now: Nanos) -> bool {
        self.members[slot].consumer.touch(id, max_timeout, now)
    }

    /// Swaps a consumer's output into `buffer`. Returns `None` if it is cancelled.
    pub fn poll_output(
        &mut self,
        slot: usize,
        buffer: &mut Vec<u8>,
        waker: &Waker,
    ) -> Poll<Option<()>> {
        let consumer = &mut self.members[slot].consumer;
        if consumer.is_cancelled() {
            return Poll::Ready(None);
        }
        consumer.poll_output(buffer, waker).map(Some)
    }

    /// Registers `waker` for the consumer in `slot`, without taking its output.
    pub fn register_waker(&mut self, slot: usize, waker: &Waker) {
        self.members[slot].consumer.waker_mut().register(waker);
    }

    /// Makes every consumer poll its output again.
    pub fn wake_all(&mut self) {
        self.members.iter_mut().for_each(|(_, member)| member.consumer.waker_mut().wake());
    }

    /// Removes the deliveries that have timed out, if a check is due. Each has its consumer's slot.
    pub fn remove_timed_out(&mut self, now: Nanos) -> Vec<(usize, Delivery)> {
        let mut timed_out = Vec::new();
        if self.next_timeout_check <= now {
            for slot in self.collect_slots() {
                if self[slot].earliest_deadline() <= now {
                    let deliveries = self.members[slot].consumer.remove_timed_out(now);
                    timed_out.extend(deliveries.into_iter().map(|delivery| (slot, delivery)));
                    self.enqueue_if_ready(slot);
                }
            }
            let earliest_deadline =
                self.iter().map(Consumer::earliest_deadline).fold(NEVER, Nanos::min);
            self.next_timeout_check = earliest_deadline.max(now + TIMEOUT_CHECK_INTERVAL);
        }
        timed_out
    }

    /// Removes the first message of `range` from the consumer that has it in flight.
    pub fn remove_local_delivery(&mut self, range: &StoredRange) -> Option<Delivery> {
        let (slot, delivery) = self.members.iter_mut().find_map(|(slot, member)| {
            Some((
                slot,
                member.consumer.update_in_flight(|in_flight| in_flight.remove_local(range))?,
            ))
        })?;
        self.enqueue_if_ready(slot);
        Some(delivery)
    }

    /// Removes the deliveries that match `predicate` from all consumers.
    pub fn remove_deliveries(&mut self, predicate: impl Fn(&Delivery) -> bool) -> Vec<Delivery> {
        let mut removed = Vec::new();
        for slot in self.collect_slots() {
            removed.extend(self.members[slot].consumer.remove_deliveries(&predicate));
            self.enqueue_if_ready(slot);
        }
        removed
    }

    /// Points messages at the compacted copies of their blocks.
    pub fn relocate(&mut self, relocation: impl Relocation) {
        self.members.iter_mut().for_each(|(_, member)| member.consumer.relocate(relocation));
    }

    /// Frees the output buffers that are empty.
    pub fn free_idle_buffers(&mut self) {
        self.members.iter_mut().for_each(|(_, member)| member.consumer.free_idle_buffer());
    }

    /// The slots of the consumers in `tier` that had capacity when they were enqueued, next first.
    pub fn ready_slots(&self, tier: Tier) -> &VecDeque<usize> {
        &self.round_robins[tier as usize].slots
    }

    /// Appends a consumer to the round robin if it has capacity, and is neither there nor isolated.
    /// Returns whether it did.
    pub fn enqueue_if_ready(&mut self, slot: usize) -> bool {
        let member = &mut self.members[slot];
        let round_robin = &mut self.round_robins[member.tier as usize];
        let is_ready = !member.is_enqueued
            && round_robin.isolated_slot != Some(slot)
            && member.consumer.capacity() > 0;
        if is_ready {
            member.is_enqueued = true;
            round_robin.slots.push_back(slot);
        }
        is_ready
    }

    /// Moves the next consumer of `tier` to the back, or out of the round robin if it has no capacity.
    pub fn rotate(&mut self, tier: Tier) {
        if let Some(slot) = self.round_robins[tier as usize].slots.pop_front() {
            self.members[slot].is_enqueued = false;
            self.enqueue_if_ready(slot);
        }
    }

    /// Returns the slot of the ready consumer in `tier` with the fewest messages in flight.
    pub fn find_least_loaded(&self, tier: Tier) -> Option<usize> {
        let slots =
            self.ready_slots(tier).iter().copied().filter(|slot| self[*slot].capacity() > 0);
        slots.min_by_key(|slot| self[*slot].in_flight().message_count())
    }

    /// Whether a consumer in `tier` is isolated.
    pub fn has_isolated(&self, tier: Tier) -> bool {
        self.round_robins[tier as usize].isolated_slot.is_some()
    }

    /// Withholds messages from a consumer until it has none in flight.
    pub fn isolate(&mut self, slot: usize) {
        self.dequeue(slot);
        self.round_robins[self.members[slot].tier as usize].isolated_slot = Some(slot);
    }

    /// Ends the isolation of each consumer that has nothing in flight.
    pub fn end_drained_isolations(&mut self) {
        for tier in Tier::ALL {
            let is_drained =
                |slot: &mut usize| self.members[*slot].consumer.in_flight().is_drained();
            if let Some(slot) = self.round_robins[tier as usize].isolated_slot.take_if(is_drained) {
                self.enqueue_if_ready(slot);
            }
        }
    }

    fn dequeue(&mut self, slot: usize) {
        let member = &mut self.members[slot];
        if std::mem::take(&mut member.is_enqueued) {
            self.round_robins[member.tier as usize].slots.retain(|other| *other != slot);
        }
    }
}

#[cfg(test)]
mod tests {
    use nsq_protocol::Bodies;

    use super::super::in_flight_set::Owner;
    use super::*;
    use crate::test_support::{create_memory_budget, create_range, encode_bodies};
    use crate::{ConsumerKind, ConsumerOptions, SECOND};

    fn add_client(group: &mut ConsumerGroup, ready_count: u64) -> usize {
        let options = ConsumerOptions { connection_id: 0, timeout: SECOND, sample_rate: None };
        let slot =
            group.insert(Consumer::new(ConsumerKind::Client(options), create_memory_budget()));
        group.set_ready_count(slot, ready_count);
        slot
    }

    fn deliver_message(group: &mut ConsumerGroup, slot: usize, id: u64) {
        let (StoredRange { messages, location }, bodies) =
            (create_range(id, 1), encode_bodies(&["a"]));
        group.deliver_to(slot, |consumer| {
            consumer.deliver(messages, Bodies(&bodies), Owner::Local(location), u16::MAX, 0);
        });
    }

    #[test]
    fn total_ready_count_is_the_sum_of_the_active_consumers() {
        let mut group = ConsumerGroup::new();
        let [first, second] = [3, 4].map(|ready_count| add_client(&mut group, ready_count));
        group.set_ready_count(first, 1);
        assert_eq!(group.total_ready_count(), 5);
        group.cancel(second);
        group.set_ready_count(second, 9);
        assert_eq!(group.total_ready_count(), 1);
        assert_eq!(group.ready_slots(Tier::Clients), &[first]);
    }

    #[test]
    fn isolated_consumer_is_not_served_until_it_is_drained() {
        let mut group = ConsumerGroup::new();
        let slot = add_client(&mut group, 10);
        deliver_message(&mut group, slot, 1);
        group.isolate(slot);
        group.end_drained_isolations();
        assert!(!group.enqueue_if_ready(slot));
        group.settle(slot, 1, 1, Outcome::Finished).unwrap();
        group.end_drained_isolations();
        assert_eq!(group.ready_slots(Tier::Clients), &[slot]);
    }

    #[test]
    fn timeout_returns_the_consumer_to_the_round_robin() {
        let mut group = ConsumerGroup::new();
        let slot = add_client(&mut group, 1);
        deliver_message(&mut group, slot, 1);
        group.rotate(Tier::Clients);
        assert!(group.ready_slots(Tier::Clients).is_empty());
        assert!(group.remove_timed_out(SECOND - 1).is_empty());
        assert_eq!(group.remove_timed_out(SECOND).len(), 1);
        assert_eq!((group.ready_slots(Tier::Clients).len(), group.deadline()), (1, NEVER));
    }
}
