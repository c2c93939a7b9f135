use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::range::{BlockLocation, Relocation, StoredRange};
use crate::{MessageRange, NEVER, Nanos};

/// Messages that were sent to one consumer together, and are not settled.
#[derive(Clone, Copy, Debug)]
pub(super) struct Delivery {
    pub messages: MessageRange,
    pub owner: Owner,
    pub delivery_time: Nanos,
    pub deadline: Nanos,
    /// The downstream broker had delivered the messages before it handed them off to this hub.
    pub is_unsolicited: bool,
}

/// Where delivered messages are stored, and so where their outcome is applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Local(BlockLocation),
    Upstream {
        id: u64,
    },
    /// Delivered from the local log, and then handed off. See [`super::direct_delivery`].
    HandedOff {
        upstream_id: u64,
        serial: u64,
    },
}

impl Delivery {
    /// Returns the messages, unless a hub owns them.
    pub fn to_local_range(self) -> Option<StoredRange> {
        match self.owner {
            Owner::Local(location) => Some(StoredRange { messages: self.messages, location }),
            Owner::Upstream { .. } | Owner::HandedOff { .. } => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct DeliveryKey {
    /// The id after the last message, which does not change as FINs arrive in order.
    end_id: u64,
    /// Lets a consumer hold two copies of a message.
    serial: u64,
}

/// A consumer's unsettled deliveries, indexed by message id.
#[derive(Debug, Default)]
pub(super) struct InFlightSet {
    local: BTreeMap<DeliveryKey, Delivery>,
    /// Those that a hub owns. They are separate so that handoff finds the local ones at once.
    remote: BTreeMap<DeliveryKey, Delivery>,
    last_serial: u64,
    message_count: u64,
    unsolicited_count: u64,
}

impl InFlightSet {
    /// The number of messages.
    pub fn message_count(&self) -> u64 {
        self.message_count
    }

    /// Whether every message that this broker sent is settled. Unsolicited ones do not count, since
    /// this broker cannot stop more from arriving.
    pub fn is_drained(&self) -> bool {
        self.message_count == self.unsolicited_count
    }

    /// The number of deliveries, which determines the memory use.
    pub fn range_count(&self) -> usize {
        self.local.len() + self.remote.len()
    }

    /// Iterates over the messages that are in the local log.
    pub fn iter_local_ranges(&self) -> impl Iterator<Item = StoredRange> {
        self.local.values().filter_map(|delivery| delivery.to_local_range())
    }

    /// Yields the upstream id of each delivery that a hub owns.
    pub fn iter_upstream_ids(&self) -> impl Iterator<Item = u64> {
        self.remote.values().filter_map(|delivery| match delivery.owner {
            Owner::Local(_) => None,
            Owner::Upstream { id } | Owner::HandedOff { upstream_id: id, .. } => Some(id),
        })
    }

    /// Returns the time of the first timeout.
    pub fn find_earliest_deadline(&self) -> Nanos {
        let deliveries = self.local.values().chain(self.remote.values());
        deliveries.map(|delivery| delivery.deadline).min().unwrap_or(NEVER)
    }

    /// Adds a delivery.
    pub fn insert(&mut self, delivery: Delivery) {
        self.last_serial += 1;
        let count = u64::from(delivery.messages.count);
        self.message_count += count;
        self.unsolicited_count += if delivery.is_unsolicited { count } else { 0 };
        let key = DeliveryKey { end_id: delivery.messages.end_id(), serial: self.last_serial };
        let is_local = matches!(delivery.owner, Owner::Local(_));
        if is_local { &mut self.local } else { &mut self.remote }.insert(key, delivery);
    }

    /// Removes the message `id` and those after it in its delivery, up to `max_count` in total.
    pub fn remove(&mut self, id: u64, max_count: u64) -> Option<Delivery> {
        let parts = split_delivery(&mut self.local, id, max_count)
            .or_else(|| split_delivery(&mut self.remote, id, max_count))?;
        Some(self.keep_prefix(parts))
    }

    /// Removes the first message of `range`, if it is in flight from the local log.
    pub fn remove_local(&mut self, range: &StoredRange) -> Option<Delivery> {
        let id = range.messages.first_id;
        let parts = split_delivery(&mut self.local, id, 1)?;
        Some(self.keep_prefix(parts))
    }

    /// Removes the deliveries that match `predicate`.
    pub fn remove_if(&mut self, mut predicate: impl FnMut(&Delivery) -> bool) -> Vec<Delivery> {
        let mut removed = Vec::new();
        for deliveries in [&mut self.local, &mut self.remote] {
            let matches = deliveries.extract_if(.., |_, delivery| predicate(delivery));
            removed.extend(matches.map(|(_, delivery)| delivery));
        }
        self.subtract_counts(&removed);
        removed
    }

    /// Removes the deliveries within `messages` that have `owner`, which must be a hub.
    pub fn remove_owned_by(&mut self, owner: Owner, messages: MessageRange) -> Vec<Delivery> {
        let keys = create_key_range(messages.first_id..=messages.end_id());
        let matches = self.remote.extract_if(keys, |_, delivery| delivery.owner == owner);
        let removed: Vec<_> = matches.map(|(_, delivery)| delivery).collect();
        self.subtract_counts(&removed);
        removed
    }

    /// Points messages at the compacted copies of their blocks.
    pub fn relocate(&mut self, relocation: impl Relocation) {
        for delivery in self.local.values_mut() {
            if let Owner::Local(location) = &mut delivery.owner {
                *location = relocation(*location);
            }
        }
    }

    /// Puts the first result of [`split_delivery`] back, and returns the second.
    #[inline]
    fn keep_prefix(&mut self, (prefix, removed): (Delivery, Delivery)) -> Delivery {
        self.subtract_counts(&[prefix, removed]);
        if prefix.messages.count > 0 {
            self.insert(prefix);
        }
        removed
    }

    #[inline]
    fn subtract_counts(&mut self, removed: &[Delivery]) {
        for delivery in removed {
            let count = u64::from(delivery.messages.count);
            self.message_count -= count;
            self.unsolicited_count -= if delivery.is_unsolicited { count } else { 0 };
        }
    }
}

fn create_key_range(end_ids: RangeInclusive<u64>) -> RangeInclusive<DeliveryKey> {
    let (first, last) = end_ids.into_inner();
    DeliveryKey { end_id: first, serial: 0 }..=DeliveryKey { end_id: last, serial: u64::MAX }
}

/// Splits two parts off the delivery that has the message `id`: the messages before `id`, and up to
/// `max_count` from `id` on, which must be at least 1.
#[inline]
fn split_delivery(
    deliveries: &mut BTreeMap<DeliveryKey, Delivery>,
    id: u64,
    max_count: u64,
) -> Option<(Delivery, Delivery)> {
    let split = |delivery: &mut Delivery| {
        let prefix_count = id - delivery.messages.first_id;
        let prefix = Delivery { messages: delivery.messages.take_front(prefix_count), ..*delivery };
        (prefix, Delivery { messages: delivery.messages.take_front(max_count), ..*delivery })
    };
    let first_end_id = id.checked_add(1)?;
    let create_keys = |max_count: u64| {
        create_key_range(
            first_end_id..=id.saturating_add(max_count.min(MessageRange::MAX_COUNT.into())),
        )
    };
    // Nothing remains of a delivery that ends within `max_count`, so one search finds and removes it.
    let has_id = |delivery: &Delivery| delivery.messages.first_id <= id;
    let emptied =
        deliveries.extract_if(create_keys(max_count), |_, delivery| has_id(delivery)).next();
    if let Some((_, mut delivery)) = emptied {
        return Some(split(&mut delivery));
    }
    let mut candidates = deliveries.range_mut(create_keys(u64::MAX)).map(|(_, delivery)| delivery);
    candidates.find(|delivery| has_id(delivery)).map(split)
}
