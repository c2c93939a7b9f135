//! The latency from publish to FIN, over a sliding window.

use std::collections::BTreeMap;

use crate::{Nanos, Now};

/// Latencies are rounded to this many significant bits. That is within 1%, and bounds the number
/// of buckets.
const SIGNIFICANT_BITS: u32 = 7;

/// Message counts by rounded latency.
#[derive(Clone, Debug, Default)]
pub struct LatencyHistogram(BTreeMap<Nanos, u64>);

impl LatencyHistogram {
    fn record(&mut self, latency: Nanos, count: u64) {
        let shift = (Nanos::BITS - latency.leading_zeros()).saturating_sub(SIGNIFICANT_BITS);
        let midpoint = latency >> shift << shift | 1 << shift >> 1;
        *self.0.entry(midpoint).or_default() += count;
    }

    /// Adds the counts of `other`.
    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(latency, count)| self.record(*latency, *count));
    }

    /// The number of messages.
    pub fn count(&self) -> u64 {
        self.0.values().sum()
    }

    /// Returns the latency within which `fraction` of the messages were finished, or 0 if there
    /// are none.
    pub fn quantile(&self, fraction: f64) -> Nanos {
        let (rank, mut cumulative_count) = ((fraction * self.count() as f64).ceil() as u64, 0);
        let reaches_rank = |(_, count): &(_, &u64)| {
            cumulative_count += *count;
            cumulative_count >= rank
        };
        self.0.iter().find(reaches_rank).map_or(0, |(latency, _)| *latency)
    }
}

/// The latencies of a recent window. As in Go NSQ, it slides in steps of half its length.
#[derive(Debug)]
pub(crate) struct LatencyWindow {
    step_duration: Nanos,
    /// Keyed by the number of steps since the epoch.
    histograms: BTreeMap<u64, LatencyHistogram>,
}

impl LatencyWindow {
    /// Creates an empty window of the length `duration`.
    pub fn new(duration: Nanos) -> Self {
        Self { step_duration: duration.div_ceil(2).max(1), histograms: BTreeMap::new() }
    }

    /// Records that `count` messages with the timestamp `publish_time` were finished at `now`.
    pub fn record(&mut self, publish_time: Nanos, count: u64, now: Now) {
        let current_step = now.monotonic / self.step_duration;
        self.histograms.retain(|step, _| step + 1 >= current_step);
        let histogram = self.histograms.entry(current_step).or_default();
        histogram.record(now.wall.saturating_sub(publish_time), count);
    }

    /// Merges the current and the previous step.
    pub fn collect_histogram(&self, now: Now) -> LatencyHistogram {
        let mut merged = LatencyHistogram::default();
        let previous_step = (now.monotonic / self.step_duration).saturating_sub(1);
        self.histograms.range(previous_step..).for_each(|(_, histogram)| merged.merge(histogram));
        merged
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MILLISECOND, SECOND};

    #[test]
    fn quantiles_are_within_one_percent_until_the_window_expires() {
        let to_now = |seconds| Now { wall: seconds * SECOND, monotonic: seconds * SECOND };
        let mut window = LatencyWindow::new(10 * SECOND);
        for millis in 1..=1000 {
            window.record(100 * SECOND - millis * MILLISECOND, 3, to_now(100));
        }
        let histogram = window.collect_histogram(to_now(109));
        assert_eq!(histogram.count(), 3000);
        for (fraction, millis) in [(0.001, 1), (0.5, 500), (0.99, 990), (1.0, 1000)] {
            let expected = millis * MILLISECOND;
            assert!(histogram.quantile(fraction).abs_diff(expected) < expected / 100, "{fraction}");
        }
        let expired = window.collect_histogram(to_now(110));
        assert_eq!((expired.count(), expired.quantile(0.5)), (0, 0));
    }
}
