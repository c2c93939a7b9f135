//! The statistics records. Their field names are the JSON keys of NSQ's `/stats`.

use std::net::SocketAddr;

use nsq_metrics::read_resident_bytes;
use nsq_queue::LatencyHistogram;
use nsq_settings::FlowLimit;
use serde::{Serialize, Serializer};

/// The statistics of one topic. Every message is in the log, so `backend_depth` equals `depth`.
#[derive(Serialize)]
pub struct TopicSnapshot<'a> {
    pub topic_name: String,
    pub channels: Vec<ChannelSnapshot<'a>>,
    pub depth: u64,
    pub backend_depth: u64,
    pub message_count: u64,
    pub message_bytes: u64,
    /// The messages that are kept for a rewind or a redrive. Go nsqd lacks this key.
    #[serde(skip_serializing_if = "nsq_settings::is_default")]
    pub retained_count: u64,
    pub paused: bool,
    pub e2e_processing_latency: LatencySummary,
}

/// The statistics of one channel.
#[derive(Serialize)]
pub struct ChannelSnapshot<'a> {
    pub channel_name: String,
    pub depth: u64,
    pub backend_depth: u64,
    pub in_flight_count: u64,
    pub deferred_count: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_depths: Option<nsq_settings::PriorityDepths>,
    pub message_count: u64,
    pub requeue_count: u64,
    pub timeout_count: u64,
    pub client_count: usize,
    pub clients: Option<Vec<ClientSnapshot<'a>>>,
    pub paused: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub orphaned: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limited_by: Option<FlowLimit>,
    /// When the next deferred message is due, in Unix seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_due_ts: Option<u64>,
    pub e2e_processing_latency: LatencySummary,
}

/// The distribution of the time from publish to FIN.
#[derive(Serialize)]
pub struct LatencySummary {
    pub count: u64,
    pub percentiles: Option<Vec<Percentile>>,
}

/// The latency at one quantile.
#[derive(Serialize)]
pub struct Percentile {
    pub quantile: f64,
    /// In nanoseconds.
    pub value: u64,
}

impl LatencySummary {
    /// Summarizes `histogram` at each of `quantiles`.
    pub(super) fn new(histogram: &LatencyHistogram, quantiles: &[f64]) -> Self {
        let percentile =
            |&quantile: &f64| Percentile { quantile, value: histogram.quantile(quantile) };
        let percentiles =
            (!quantiles.is_empty()).then(|| quantiles.iter().map(percentile).collect());
        Self { count: histogram.count(), percentiles }
    }
}

/// The statistics of one TCP client.
#[derive(Serialize)]
pub struct ClientSnapshot<'a> {
    pub client_id: &'a str,
    pub hostname: &'a str,
    pub version: &'static str,
    pub remote_address: SocketAddr,
    pub state: u8,
    pub ready_count: u64,
    pub in_flight_count: u64,
    pub message_count: u64,
    pub finish_count: u64,
    pub requeue_count: u64,
    pub connect_ts: u64,
    pub sample_rate: u8,
    pub deflate: bool,
    pub snappy: bool,
    pub user_agent: &'a str,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub authed: bool,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub auth_identity: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub auth_identity_url: &'a str,
    pub topology_zone: &'a str,
    pub topology_region: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pub_counts: Vec<PublishCount<'a>>,
    pub tls: bool,
    pub tls_cipher_suite: &'a str,
    pub tls_version: &'a str,
    pub tls_negotiated_protocol: &'a str,
    pub tls_negotiated_protocol_is_mutual: bool,
}

/// The number of messages that a client has published to one topic.
#[derive(Serialize)]
pub struct PublishCount<'a> {
    pub topic: &'a str,
    pub count: u64,
}

/// Go nsqd's memory statistics. There is no garbage collector, so all but the resident size are
/// zero.
pub struct MemorySnapshot(pub [(&'static str, u64); 9]);

impl MemorySnapshot {
    /// Reads the process's resident size.
    pub fn measure() -> Self {
        Self([
            ("heap_objects", 0),
            ("heap_idle_bytes", 0),
            ("heap_in_use_bytes", read_resident_bytes()),
            ("heap_released_bytes", 0),
            ("gc_pause_usec_100", 0),
            ("gc_pause_usec_99", 0),
            ("gc_pause_usec_95", 0),
            ("next_gc_bytes", 0),
            ("gc_total_runs", 0),
        ])
    }
}

impl Serialize for MemorySnapshot {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0)
    }
}
