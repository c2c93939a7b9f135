use nsq_metrics::Labels;
use nsq_protocol::name;

use crate::metrics::CounterSample;

/// The topics or channels of one scrape, each with its labels and its statistics `T`.
///
/// Ephemeral names have unbounded cardinality, so they share aggregate series.
pub struct SeriesSet<'a, T, const N: usize> {
    label_names: [&'static str; N],
    durable: Vec<(Labels, T)>,
    /// The label values of each source, and those of its aggregate series.
    ephemeral: Vec<([&'a str; N], [&'a str; N], T)>,
}

impl<'a, T: Copy, const N: usize> SeriesSet<'a, T, N> {
    /// Creates a set of `sources`, each with its values for `label_names`.
    pub fn new(
        label_names: [&'static str; N],
        sources: impl Iterator<Item = ([&'a str; N], T)>,
    ) -> Self {
        let (mut durable, mut ephemeral) = (Vec::new(), Vec::new());
        for (values, source) in sources {
            match aggregate_labels(values) {
                Some(series_values) => ephemeral.push((values, series_values, source)),
                None => durable.push((Labels::new(label_names, values), source)),
            }
        }
        Self { label_names, durable, ephemeral }
    }

    /// The names of the labels.
    pub fn label_names(&self) -> [&'static str; N] {
        self.label_names
    }

    /// The sources that have a series of their own.
    pub fn durable(&self) -> &[(Labels, T)] {
        &self.durable
    }

    /// Yields a sample for each ephemeral source, with the value that `read_value` returns.
    pub fn iter_ephemeral(
        &self,
        read_value: impl Fn(T) -> f64,
    ) -> impl Iterator<Item = CounterSample<'a, N>> {
        self.ephemeral.iter().map(move |&(source_labels, series_labels, source)| CounterSample {
            source_labels,
            series_labels,
            value: read_value(source),
        })
    }
}

/// Returns the labels of the aggregate series, if any of `labels` is ephemeral. The channels of an
/// ephemeral topic are deleted with it, so they are aggregated too.
fn aggregate_labels<const N: usize>(mut labels: [&str; N]) -> Option<[&str; N]> {
    let first = labels.iter().position(|label| name::is_ephemeral(label))?;
    labels[first..].fill("#ephemeral");
    Some(labels)
}
