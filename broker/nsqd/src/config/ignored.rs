//! Flags of Go nsqd that have no effect here. Each help text gives the reason, and is logged as a
//! warning if the flag is used.

use std::time::Duration;

use clap::Args;
use nsq_flags::parse_duration;
use serde::Serialize;

/// The help heading, which also identifies these flags.
pub const HEADING: &str = "Accepted, with no effect";

/// Options that are accepted only for compatibility.
#[derive(Clone, Debug, Args, Serialize)]
pub struct IgnoredOptions {
    /// Every message is in the log, and memory only caches it
    #[arg(long, value_name = "N", default_value = "10000", hide_default_value = true)]
    mem_queue_size: i64,
    /// The log is flushed before each OK, or several times a second; see --default-acks
    #[arg(long, value_name = "N", default_value = "2500", hide_default_value = true)]
    sync_every: i64,
    /// The log is flushed several times a second
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "2s")]
    #[arg(hide_default_value = true)]
    sync_timeout: Duration,
    /// Timeouts use timers instead of queue scans
    #[arg(long, value_name = "N", default_value = "4", hide_default_value = true)]
    queue_scan_worker_pool_max: i64,
    /// Timeouts use timers instead of queue scans
    #[arg(long, value_name = "N", default_value = "20", hide_default_value = true)]
    queue_scan_selection_count: i64,
    /// Message ids are unique without it
    #[arg(long = "node-id", value_name = "N", default_value = "0", hide_default_value = true)]
    id: i64,
    /// Message ids are unique without it
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true)]
    worker_id: Option<String>,
    /// Log lines start with their time and level
    #[arg(long, value_name = "TEXT", default_value = "[nsqd] ", hide_default_value = true)]
    log_prefix: String,
    /// Use --log-level=debug
    #[arg(long)]
    verbose: bool,
    /// There are no experiments: delivery is round-robin, regardless of consumers' zones
    #[arg(long, value_name = "NAME")]
    enable_experiment: Vec<String>,
}
