//! The flags for statistics.

use std::time::Duration;

use clap::Args;
use nsq_flags::parse_duration;
use serde::Serialize;

use super::values::{parse_percentile, parse_remote_address, parse_size, parse_statsd_prefix};

/// Options for latency percentiles and statsd.
#[derive(Clone, Debug, Args, Serialize)]
pub struct StatsOptions {
    /// Percentiles of the time from publish to FIN to report, such as 0.5,0.99,1.0
    #[arg(long = "e2e-processing-latency-percentile", value_name = "FRACTIONS")]
    #[arg(value_parser = parse_percentile, value_delimiter = ',')]
    pub e2e_processing_latency_percentiles: Vec<f64>,
    /// The time window of the latency percentiles
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "10m")]
    pub e2e_processing_latency_window_time: Duration,
    /// A statsd server to send metrics to, over UDP
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_remote_address)]
    pub statsd_address: Option<String>,
    /// The interval between statsd reports
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "1m")]
    pub statsd_interval: Duration,
    /// The prefix of statsd metric names. %s is replaced with the broadcast address and HTTP port
    #[arg(long, value_name = "TEXT", value_parser = parse_statsd_prefix, default_value = "nsq.%s")]
    pub statsd_prefix: String,
    /// Include memory metrics in statsd reports
    #[arg(long, default_value = "true")]
    pub statsd_mem_stats: bool,
    /// Exclude ephemeral topics and channels from statsd reports
    #[arg(long)]
    pub statsd_exclude_ephemeral: bool,
    /// The maximum size of a statsd packet
    #[arg(long, value_name = "SIZE", value_parser = parse_size::<65_507>, default_value = "508")]
    pub statsd_udp_packet_size: u64,
}
