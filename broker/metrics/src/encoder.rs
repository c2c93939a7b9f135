use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};

use crate::Labels;
use crate::process::{read_cpu_seconds, read_resident_bytes};
use crate::text::{CONTENT_TYPE, push_escaped, push_number, push_sample};

/// Builds a `/metrics` response. It encodes samples as they are added, and allocates nothing for
/// each, because a broker can have half a million.
#[derive(Default)]
pub struct MetricsEncoder {
    text: String,
    /// The name of the metric family that was encoded last.
    last_family_name: String,
}

impl MetricsEncoder {
    /// Creates an encoder that contains this process's version, resident memory and CPU time.
    pub fn with_process_metrics() -> Self {
        let mut encoder = Self::default();
        let version = [([env!("CARGO_PKG_VERSION")], 1.0)];
        encoder.add("nsq_build_info", "The version of kube-nsq.", ["version"], version);
        encoder.add_unlabeled(
            "process_resident_memory_bytes",
            "Resident memory size in bytes.",
            read_resident_bytes() as f64,
        );
        let cpu_samples = read_cpu_seconds().map(|seconds| ([], seconds));
        encoder.add(
            "process_cpu_seconds_total",
            "User and system CPU time in seconds.",
            [],
            cpu_samples,
        );
        encoder
    }

    /// Adds `samples`, each a value with its label values. The metric is a counter if `name` ends
    /// in `_total`, and otherwise a gauge.
    pub fn add<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) {
        let mut encoded_labels = Labels::default();
        for (values, value) in samples {
            encoded_labels.set_pairs(labels, values);
            self.add_labeled(name, help, [(&encoded_labels, value)]);
        }
    }

    /// Like [`Self::add`], for samples whose labels are already encoded.
    pub fn add_labeled<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (&'a Labels, f64)>,
    ) {
        for (index, (labels, value)) in samples.into_iter().enumerate() {
            if index == 0 {
                let metric_type = if name.ends_with("_total") { "counter" } else { "gauge" };
                self.begin_family(name, help, metric_type);
            }
            push_sample(&mut self.text, [name, ""], [labels.as_str(), ""], value);
        }
    }

    /// Adds a metric with one `value` and no labels.
    pub fn add_unlabeled(&mut self, name: &str, help: &str, value: f64) {
        self.add(name, help, [], [([], value)]);
    }

    /// Adds histograms. Each sample has its labels, its sum, and its buckets as pairs of upper bound
    /// and cumulative count, of which the last bound is infinite.
    pub fn add_histograms<'a, B: Iterator<Item = (f64, u64)>>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (&'a Labels, f64, B)>,
    ) {
        // Formatting a bound costs more than the rest of its line, and samples share their bounds.
        let mut bound_labels = Vec::<(f64, String)>::new();
        for (labels, sum, buckets) in samples {
            self.begin_family(name, help, "histogram");
            let label_text = labels.as_str();
            let mut total_count = 0.0;
            for (index, (bound, count)) in buckets.enumerate() {
                if bound_labels.get(index).is_none_or(|(cached, _)| *cached != bound) {
                    let mut label = String::from(",le=\"");
                    push_number(&mut label, bound);
                    bound_labels.truncate(index);
                    bound_labels.push((bound, label + "\""));
                }
                total_count = count as f64;
                // The comma is omitted if no label precedes it.
                let labels = [label_text, &bound_labels[index].1[label_text.is_empty().into()..]];
                push_sample(&mut self.text, [name, "_bucket"], labels, total_count);
            }
            push_sample(&mut self.text, [name, "_sum"], [label_text, ""], sum);
            push_sample(&mut self.text, [name, "_count"], [label_text, ""], total_count);
        }
    }

    /// Adds the validity period of certificates, given as pairs of label value and PEM. Skips a
    /// certificate that cannot be parsed.
    pub fn add_certificates<'a>(&mut self, files: impl IntoIterator<Item = (&'a str, Vec<u8>)>) {
        let parse_validity = |(purpose, pem): (_, Vec<u8>)| {
            let (_, pem) = x509_parser::pem::parse_x509_pem(&pem).ok()?;
            Some((purpose, pem.parse_x509().ok()?.validity().clone()))
        };
        let validities: Vec<_> = files.into_iter().filter_map(parse_validity).collect();
        self.add(
            "nsq_certificate_start_timestamp_seconds",
            "When the certificate became valid.",
            ["certificate"],
            validities
                .iter()
                .map(|(purpose, validity)| ([*purpose], validity.not_before.timestamp() as f64)),
        );
        self.add(
            "nsq_certificate_expiry_timestamp_seconds",
            "When the certificate expires.",
            ["certificate"],
            validities
                .iter()
                .map(|(purpose, validity)| ([*purpose], validity.not_after.timestamp() as f64)),
        );
    }

    /// The length of the text encoded so far.
    pub fn text_len(&self) -> usize {
        self.text.len()
    }

    /// Removes and returns the text encoded so far, for a streamed response. The next part gets a
    /// buffer of the same capacity.
    pub fn take_text(&mut self) -> String {
        let next_text = String::with_capacity(self.text.capacity());
        std::mem::replace(&mut self.text, next_text)
    }

    /// Returns a response with `body` and Prometheus's content type.
    pub fn build_response(body: Body) -> Response {
        ([(header::CONTENT_TYPE, CONTENT_TYPE)], body).into_response()
    }

    /// A family may be added in several calls, but has its HELP and TYPE lines only once.
    fn begin_family(&mut self, name: &str, help: &str, metric_type: &str) {
        if self.last_family_name != name {
            name.clone_into(&mut self.last_family_name);
            self.text.extend(["# HELP ", name, " "]);
            push_escaped(&mut self.text, help, false);
            self.text.extend(["\n# TYPE ", name, " ", metric_type, "\n"]);
        }
    }
}

impl IntoResponse for MetricsEncoder {
    fn into_response(self) -> Response {
        Self::build_response(self.text.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn family_has_one_header_and_escapes_its_text() {
        let mut encoder = MetricsEncoder::default();
        encoder.add("empty", "No samples.", ["a"], []);
        encoder.add("sent_total", "A \"b\"\n\\.", ["a", "b"], [(["x", "é\"\n\\"], 3.0)]);
        encoder.add("sent_total", "", ["a", "b"], [(["y", ""], 1e20)]);
        encoder.add_unlabeled("age", "Age.", -0.25);
        let expected = r#"# HELP sent_total A "b"\n\\.
# TYPE sent_total counter
sent_total{a="x",b="é\"\n\\"} 3
sent_total{a="y",b=""} 100000000000000000000
# HELP age Age.
# TYPE age gauge
age -0.25
"#;
        assert_eq!(encoder.take_text(), expected);
    }

    #[test]
    fn histogram_has_its_own_bounds_and_a_sum_and_a_count() {
        let mut encoder = MetricsEncoder::default();
        let create_buckets = |bound| [(bound, 1), (f64::INFINITY, 4)].into_iter();
        let [first, second] = ["x", "y"].map(|value| Labels::new(["a"], [value]));
        let samples = [(&first, 1.5, create_buckets(0.001)), (&second, 0.0, create_buckets(2.0))];
        encoder.add_histograms("wait", "Wait.", samples);
        encoder.add_histograms("sync", "Sync.", [(&Labels::default(), 2.0, create_buckets(0.5))]);
        let expected = r#"# HELP wait Wait.
# TYPE wait histogram
wait_bucket{a="x",le="0.001"} 1
wait_bucket{a="x",le="+Inf"} 4
wait_sum{a="x"} 1.5
wait_count{a="x"} 4
wait_bucket{a="y",le="2"} 1
wait_bucket{a="y",le="+Inf"} 4
wait_sum{a="y"} 0
wait_count{a="y"} 4
# HELP sync Sync.
# TYPE sync histogram
sync_bucket{le="0.5"} 1
sync_bucket{le="+Inf"} 4
sync_sum 2
sync_count 4
"#;
        assert_eq!(encoder.take_text(), expected);
    }
}
