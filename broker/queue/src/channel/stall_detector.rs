//! Detects a hung consumer by sampling its counters, so that deliveries and FINs pay nothing for it.

use crate::{Nanos, SECOND};

/// Caps the threshold of a client with a long message timeout.
const MAX_INITIAL_THRESHOLD: Nanos = 60 * SECOND;

/// Measures *stalls*: periods in which a consumer has messages in flight, and sends no FIN or REQ.
/// A stall continues across message timeouts.
#[derive(Debug, Default)]
pub(super) struct StallDetector {
    settled_count: u64,
    /// The times of the first and the latest sample of the current stall.
    stall: Option<(Nanos, Nanos)>,
    /// The longest stall that ended with a FIN or REQ.
    max_completed_duration: Nanos,
}

impl StallDetector {
    /// Records a sample. Returns the start of the stall if it exceeds half of `message_timeout`, and
    /// twice the longest completed one, so that a steadily slow consumer is not reported repeatedly.
    pub fn record_sample(
        &mut self,
        in_flight_count: u64,
        settled_count: u64,
        message_timeout: Nanos,
        now: Nanos,
    ) -> Option<Nanos> {
        let mut stall = self.stall.take();
        if std::mem::replace(&mut self.settled_count, settled_count) != settled_count
            && let Some((start, end)) = stall.take()
        {
            self.max_completed_duration = self.max_completed_duration.max(end - start);
        }
        let start = stall.map_or(now, |(start, _)| start);
        self.stall = (in_flight_count > 0).then_some((start, now));
        let threshold =
            (message_timeout / 2).min(MAX_INITIAL_THRESHOLD).max(2 * self.max_completed_duration);
        (in_flight_count > 0 && now - start > threshold).then_some(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples each second of 10 minutes, and returns the seconds at which the consumer is hung.
    fn list_hung_seconds(get_counts: impl Fn(u64) -> (u64, u64)) -> Vec<u64> {
        let mut detector = StallDetector::default();
        let is_hung = |second: &u64| {
            let (in_flight, settled) = get_counts(*second);
            detector.record_sample(in_flight, settled, 60 * SECOND, second * SECOND).is_some()
        };
        (0..600).filter(is_hung).collect()
    }

    #[test]
    fn consumer_is_hung_from_half_of_its_timeout_until_it_settles() {
        let hung_seconds = list_hung_seconds(|second| (5, second.saturating_sub(99)));
        assert_eq!(hung_seconds, Vec::from_iter(31..100));
    }

    #[test]
    fn idle_consumer_is_never_hung() {
        assert!(list_hung_seconds(|_| (0, 0)).is_empty());
    }

    #[test]
    fn steadily_slow_consumer_is_reported_only_for_its_first_message() {
        assert_eq!(list_hung_seconds(|second| (1, second / 45)), Vec::from_iter(31..45));
    }
}
