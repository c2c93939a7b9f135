use std::collections::BTreeMap;

/// The current value of one topic's or channel's counter.
pub struct CounterSample<'a, const N: usize> {
    /// The label values that identify the topic or channel.
    pub source_labels: [&'a str; N],
    /// The label values of the series that it contributes to.
    pub series_labels: [&'a str; N],
    pub value: f64,
}

/// Sums the counters of ephemeral topics or channels, which share a series.
///
/// The sum must not decrease when one of them is removed: Prometheus would detect a counter
/// reset, and count the remainder a second time.
#[derive(Debug, Default)]
pub struct AggregateCounter {
    values_by_source: BTreeMap<Vec<String>, f64>,
    totals_by_series: BTreeMap<Vec<String>, f64>,
}

impl AggregateCounter {
    /// Adds the increase of each sample since the last call, and returns the total of each series.
    pub fn update<'a, const N: usize>(
        &mut self,
        samples: impl Iterator<Item = CounterSample<'a, N>>,
    ) -> BTreeMap<[&'a str; N], f64> {
        let to_key = |labels: [&str; N]| labels.map(str::to_owned).to_vec();
        let (previous, mut totals) = (std::mem::take(self), BTreeMap::new());
        for CounterSample { source_labels, series_labels, value } in samples {
            let source = to_key(source_labels);
            // A lower value belongs to a new source with the same labels.
            let baseline = previous.values_by_source.get(&source).filter(|last| **last <= value);
            let get_previous_total =
                || previous.totals_by_series.get(&to_key(series_labels)).copied().unwrap_or(0.0);
            *totals.entry(series_labels).or_insert_with(get_previous_total) +=
                value - baseline.unwrap_or(&0.0);
            self.values_by_source.insert(source, value);
        }
        self.totals_by_series =
            totals.iter().map(|(labels, total)| (to_key(*labels), *total)).collect();
        totals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn total_never_decreases_when_a_source_is_removed_or_reset() {
        let mut counter = AggregateCounter::default();
        let mut scrape = |values: &[(&'static str, f64)]| {
            let samples = values.iter().map(|&(name, value)| CounterSample {
                source_labels: [name],
                series_labels: ["all"],
                value,
            });
            counter.update(samples)[&["all"]]
        };
        assert_eq!(scrape(&[("a", 5.0), ("b", 7.0)]), 12.0);
        assert_eq!(scrape(&[("b", 8.0)]), 13.0);
        assert_eq!(scrape(&[("a", 1.0), ("b", 2.0)]), 16.0);
    }
}
