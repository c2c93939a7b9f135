//! Records publishes and deliveries as clients observe them, independently of broker internals.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::node::Node;
use crate::shared_state::CHANNELS;

/// Compares one topic's acknowledged publishes with deliveries.
#[derive(Debug, Default)]
pub struct DeliveryVerifier {
    pub next_number: u64,
    /// The earliest allowed delivery time of each acknowledged message.
    pub acknowledged: BTreeMap<u64, Duration>,
    /// Republished copies of acknowledged messages, for a topic that deduplicates.
    pub duplicates: BTreeSet<u64>,
    pub deliveries: BTreeMap<(&'static str, u64), Vec<Delivery>>,
    pub publish_errors: Vec<String>,
    pub max_publish_latency: Duration,
}

/// One delivery of a message to a consumer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivery {
    pub time: Duration,
    pub broker: Node,
    /// `None` for a deferred message, which is exempt from per-key ordering.
    pub key: Option<u64>,
    pub id: String,
    pub timestamp: u64,
    pub attempts: u16,
    pub is_finished: bool,
}

impl DeliveryVerifier {
    /// Returns the channel and number of each acknowledged message that was never finished.
    pub fn find_unfinished(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let expected = CHANNELS
            .into_iter()
            .flat_map(|channel| self.acknowledged.keys().map(move |number| (channel, *number)));
        expected.filter(|key| {
            !self
                .deliveries
                .get(key)
                .is_some_and(|deliveries| deliveries.iter().any(|delivery| delivery.is_finished))
        })
    }

    /// Asserts the guarantees that hold under any fault: every acknowledged message is finished,
    /// none is early, and ids and timestamps do not change.
    pub fn assert_nothing_lost_or_altered(&self) {
        assert!(!self.acknowledged.is_empty(), "no publish was acknowledged");
        assert_eq!(
            self.find_unfinished().take(10).collect::<Vec<_>>(),
            [],
            "{} of {} messages are missing",
            self.find_unfinished().count(),
            CHANNELS.len() * self.acknowledged.len()
        );
        for ((channel, number), deliveries) in &self.deliveries {
            let due_time = self.acknowledged.get(number).copied().unwrap_or_default();
            for delivery in deliveries {
                assert!(
                    delivery.time >= due_time,
                    "{number} was delivered early on {channel}: {deliveries:?}, due at {due_time:?}"
                );
                assert_eq!(
                    (&delivery.id, delivery.timestamp),
                    (&deliveries[0].id, deliveries[0].timestamp),
                    "{number} on {channel}"
                );
            }
        }
    }

    /// Asserts that no acknowledged message was first delivered before its predecessor with the same
    /// key was first finished. So a failover may repeat a suffix.
    pub fn assert_in_order(&self, channel: &str) {
        let mut last_finished = BTreeMap::new();
        for ((_, number), deliveries) in self.deliveries.iter().filter(|((name, number), _)| {
            *name == channel && self.acknowledged.contains_key(number)
        }) {
            let (Some(key), Some(finished)) =
                (deliveries[0].key, deliveries.iter().find(|delivery| delivery.is_finished))
            else {
                continue;
            };
            if let Some((previous_number, time)) =
                last_finished.insert(key, (number, finished.time))
            {
                assert!(
                    time < deliveries[0].time,
                    "{number} was delivered before {previous_number} was finished at {time:?}: {deliveries:?}"
                );
            }
        }
    }

    /// Returns the longest interval between two deliveries on `channel`.
    pub fn find_max_delivery_gap(&self, channel: &str) -> Duration {
        let deliveries = self.deliveries.iter().filter(|((name, _), _)| *name == channel);
        let times = BTreeSet::from_iter(deliveries.map(|(_, deliveries)| deliveries[0].time));
        times
            .iter()
            .zip(times.iter().skip(1))
            .map(|(earlier, later)| *later - *earlier)
            .max()
            .unwrap()
    }

    /// Asserts that no republished copy was delivered.
    pub fn assert_deduplicated(&self) {
        assert_eq!(
            self.deliveries
                .keys()
                .filter(|(_, number)| self.duplicates.contains(number))
                .collect::<Vec<_>>(),
            [&("", 0); 0]
        );
    }

    /// Asserts that every redelivery followed a requeue, and that `attempts` counts them.
    pub fn assert_no_duplicates(&self) {
        for (key, deliveries) in &self.deliveries {
            let actual: Vec<_> = deliveries
                .iter()
                .map(|delivery| (delivery.attempts, delivery.is_finished))
                .collect();
            let delivery_count = deliveries.len() as u16;
            assert_eq!(
                actual,
                (1..=delivery_count)
                    .map(|attempts| (attempts, attempts == delivery_count))
                    .collect::<Vec<_>>(),
                "{key:?}: {deliveries:?}"
            );
        }
    }
}
