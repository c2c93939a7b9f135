//! The metrics of the process as a whole.

use nsq_metrics::{Labels, MetricsEncoder};
use nsq_queue::to_seconds;

use crate::host::Host;
use crate::services::PublishError;

/// Adds the metrics of `host` that belong to no topic.
pub fn add_metrics(encoder: &mut MetricsEncoder, host: &Host) {
    let broker = host.front();
    let started = to_seconds(broker.node().clock().start_time());
    encoder.add_unlabeled("process_start_time_seconds", "When the broker started.", started);
    encoder.add_unlabeled(
        "nsq_healthy",
        "0 while the disk fails.",
        host.find_disk_error().is_none().into(),
    );
    encoder.add_unlabeled("nsq_clients", "TCP clients.", broker.clients().client_count() as f64);
    encoder.add_unlabeled(
        "nsq_heap_bytes",
        "The memory that is allocated.",
        broker.memory().measure_heap() as f64,
    );
    encoder.add_unlabeled(
        "nsq_memory_limit_bytes",
        "The memory limit.",
        broker.memory().limit() as f64,
    );
    let is_under_pressure = broker.memory().has_reached(nsq_memory::MemoryPressure::Moderate);
    encoder.add_unlabeled(
        "nsq_memory_scarce",
        "1 while clients are throttled because of memory pressure.",
        is_under_pressure.into(),
    );
    let deferred_quota = host.shared().storage.deferred_quota();
    encoder.add_unlabeled(
        "nsq_deferred_ranges",
        "The delay index's entries in memory. The others are on disk.",
        deferred_quota.used() as f64,
    );
    encoder.add_unlabeled(
        "nsq_deferred_ranges_limit",
        "The entries in memory at which deferred publishes are rejected.",
        deferred_quota.limit() as f64,
    );
    encoder.add_unlabeled(
        "nsq_disk_used_bytes",
        "The size of all logs.",
        host.shared().storage.disk_used_bytes() as f64,
    );
    let limit = host.shared().storage.disk_limit_bytes().map(|limit| ([], limit as f64));
    encoder.add("nsq_disk_limit_bytes", "The size at which all publishes are rejected.", [], limit);
    let is_clustered = broker.node().is_clustered();
    let links = is_clustered.then(|| ([], broker.peers().hub_link_count() as f64));
    encoder.add("nsq_hub_links", "The shards that this broker has a link to.", [], links);
    let denied_count =
        is_clustered.then(|| ([], broker.access().allowlist().rejection_count() as f64));
    encoder.add(
        "nsq_strangers_refused_total",
        "Clients rejected by the IP allowlist.",
        [],
        denied_count,
    );
    encoder.add(
        "nsq_access_denied_total",
        "Requests of clients and sidecars that lacked the right, by action.",
        ["action"],
        broker.access().collect_denial_samples(),
    );

    let flushes = broker.metrics().flush_durations();
    encoder.add_histograms(
        "nsq_fsync_duration_seconds",
        "The time to flush a topic's files.",
        [(&Labels::default(), flushes.total_seconds(), flushes.iter_cumulative_counts())],
    );

    encoder.add(
        "nsq_publishes_refused_total",
        "Publishes that got an error. Those that arrived together count as one.",
        ["reason"],
        PublishError::REASONS
            .map(|reason| ([reason], broker.metrics().rejection_count(reason) as f64)),
    );

    let link = broker.options().cluster.link_credentials.as_ref().map(|item| item.join("tls.crt"));
    let client = broker.options().tls.tls_cert.clone();
    let read = |(purpose, file): (_, Option<_>)| Some((purpose, std::fs::read(file?).ok()?));
    encoder.add_certificates([("link", link), ("client", client)].into_iter().filter_map(read));
}
