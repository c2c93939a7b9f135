//! The Prometheus metrics of an operator replica.

use std::collections::BTreeMap;
use std::time::Duration;

use nsq_metrics::MetricsEncoder;
use parking_lot::Mutex;

/// The metrics of this process.
pub static METRICS: OperatorMetrics = OperatorMetrics(Mutex::new(MetricValues {
    is_leader: false,
    reconcile_count: 0.0,
    reconcile_error_count: 0.0,
    reconcile_duration: Duration::ZERO,
    injected_count: 0.0,
    rejected_count: 0.0,
    unsent_message_counts: BTreeMap::new(),
}));

/// The counters and gauges of the controller and the webhook.
pub struct OperatorMetrics(Mutex<MetricValues>);

struct MetricValues {
    is_leader: bool,
    reconcile_count: f64,
    reconcile_error_count: f64,
    reconcile_duration: Duration,
    injected_count: f64,
    rejected_count: f64,
    /// By the namespace of the sidecar's pod.
    unsent_message_counts: BTreeMap<String, f64>,
}

impl OperatorMetrics {
    /// Records whether this replica holds the Lease.
    pub fn set_leader(&self, is_leader: bool) {
        self.0.lock().is_leader = is_leader;
    }

    /// Records one reconcile of a namespace.
    pub fn record_reconcile(&self, duration: Duration, has_failed: bool) {
        let mut values = self.0.lock();
        values.reconcile_count += 1.0;
        values.reconcile_error_count += f64::from(has_failed);
        values.reconcile_duration += duration;
    }

    /// Records one admission review.
    pub fn record_injection(&self, is_allowed: bool) {
        let mut values = self.0.lock();
        *(if is_allowed { &mut values.injected_count } else { &mut values.rejected_count }) += 1.0;
    }

    /// Records that a sidecar in `namespace` exited with `count` unsent messages.
    pub fn record_unsent_messages(&self, namespace: &str, count: u64) {
        *self.0.lock().unsent_message_counts.entry(namespace.to_owned()).or_default() +=
            count as f64;
    }

    /// Encodes the metrics, and the validity period of `webhook_certificate`, which is PEM.
    pub fn encode(&self, webhook_certificate: Option<Vec<u8>>) -> MetricsEncoder {
        let mut encoder = MetricsEncoder::with_process_metrics();
        let values = self.0.lock();
        for (name, help, value) in [
            ("leader", "1 on the replica that reconciles.", values.is_leader.into()),
            ("reconciles_total", "Reconciles of a namespace.", values.reconcile_count),
            (
                "reconcile_errors_total",
                "Reconciles that failed and are retried.",
                values.reconcile_error_count,
            ),
            (
                "reconcile_seconds_total",
                "Total duration of reconciles.",
                values.reconcile_duration.as_secs_f64(),
            ),
        ] {
            encoder.add_unlabeled(&format!("nsq_operator_{name}"), help, value);
        }
        encoder.add(
            "nsq_operator_injections_total",
            "Sidecar injection requests, by outcome.",
            ["outcome"],
            [(["injected"], values.injected_count), (["refused"], values.rejected_count)],
        );
        encoder.add(
            "nsq_operator_unsent_messages_total",
            "Messages that no hub had accepted when their sidecar exited.",
            ["pod_namespace"],
            values
                .unsent_message_counts
                .iter()
                .map(|(namespace, count)| ([namespace.as_str()], *count)),
        );
        encoder.add_certificates(webhook_certificate.map(|pem| ("webhook", pem)));
        encoder
    }
}
