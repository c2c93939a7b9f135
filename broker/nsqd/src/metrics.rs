//! Metrics that belong to no single topic, or that must outlive one.

mod aggregate_counter;

use std::collections::BTreeMap;

use nsq_queue::{DurationHistogram, Nanos};
use parking_lot::Mutex;

use aggregate_counter::AggregateCounter;
pub use aggregate_counter::CounterSample;

/// The broker-wide metrics that `/metrics` reports.
#[derive(Debug, Default)]
pub struct BrokerMetrics {
    flush_durations: Mutex<DurationHistogram>,
    /// Rejected publishes, by the value of the `reason` label.
    rejection_counts: Mutex<BTreeMap<&'static str, u64>>,
    /// The counters of ephemeral topics and channels, by metric name.
    ephemeral_counters: Mutex<BTreeMap<&'static str, AggregateCounter>>,
}

impl BrokerMetrics {
    /// Records the duration of one flush of a topic.
    pub fn record_flush(&self, duration: Nanos) {
        self.flush_durations.lock().record(duration, 1);
    }

    /// The durations of all flushes since startup.
    pub fn flush_durations(&self) -> DurationHistogram {
        *self.flush_durations.lock()
    }

    /// Counts a publish that was rejected for `reason`.
    pub fn record_rejection(&self, reason: &'static str) {
        *self.rejection_counts.lock().entry(reason).or_default() += 1;
    }

    /// The number of publishes that were rejected for `reason` since startup.
    pub fn rejection_count(&self, reason: &str) -> u64 {
        self.rejection_counts.lock().get(reason).copied().unwrap_or(0)
    }

    /// Adds one scrape's `samples` of ephemeral topics or channels to the counter `metric_name`,
    /// and returns the total of each series.
    pub fn aggregate_ephemeral<'a, const N: usize>(
        &self,
        metric_name: &'static str,
        samples: impl Iterator<Item = CounterSample<'a, N>>,
    ) -> BTreeMap<[&'a str; N], f64> {
        self.ephemeral_counters.lock().entry(metric_name).or_default().update(samples)
    }
}
