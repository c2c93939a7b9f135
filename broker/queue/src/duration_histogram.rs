use crate::{MILLISECOND, Nanos, SECOND};

/// The buckets' upper bounds. They are few, since each is a time series per channel and broker.
const UPPER_BOUNDS: [Nanos; 10] = [
    MILLISECOND,
    5 * MILLISECOND,
    25 * MILLISECOND,
    100 * MILLISECOND,
    500 * MILLISECOND,
    2500 * MILLISECOND,
    10 * SECOND,
    60 * SECOND,
    300 * SECOND,
    3600 * SECOND,
];

/// A Prometheus histogram of durations. Its counts only increase.
#[derive(Clone, Copy, Debug, Default)]
pub struct DurationHistogram {
    counts: [u64; UPPER_BOUNDS.len() + 1],
    total_seconds: f64,
}

impl DurationHistogram {
    /// Records `count` observations of `duration`.
    pub fn record(&mut self, duration: Nanos, count: u64) {
        self.counts[UPPER_BOUNDS.partition_point(|bound| *bound < duration)] += count;
        self.total_seconds += to_seconds(duration) * count as f64;
    }

    /// Adds the observations of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, added)| *count += added);
        self.total_seconds += other.total_seconds;
    }

    /// The sum of all observations.
    pub fn total_seconds(&self) -> f64 {
        self.total_seconds
    }

    /// Yields each upper bound in seconds with its cumulative count. The last bound is infinite.
    pub fn iter_cumulative_counts(&self) -> impl Iterator<Item = (f64, u64)> + use<> {
        let bounds = UPPER_BOUNDS.into_iter().map(to_seconds).chain([f64::INFINITY]);
        bounds.zip(self.counts).scan(0, |sum, (bound, count)| {
            *sum += count;
            Some((bound, *sum))
        })
    }
}

/// Converts nanoseconds to seconds.
pub fn to_seconds(duration: Nanos) -> f64 {
    duration as f64 / SECOND as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn upper_bounds_are_inclusive() {
        let mut histogram = DurationHistogram::default();
        histogram.record(MILLISECOND, 2);
        histogram.record(MILLISECOND + 1, 3);
        histogram.record(7200 * SECOND, 1);
        let counts: Vec<_> = histogram.iter_cumulative_counts().collect();
        assert_eq!(counts[..2], [(0.001, 2), (0.005, 5)]);
        assert_eq!(counts[9..], [(3600.0, 5), (f64::INFINITY, 6)]);
        assert!((histogram.total_seconds() - 7200.005).abs() < 1e-6);
    }
}
