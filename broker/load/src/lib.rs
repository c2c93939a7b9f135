//! The load generator of `nsqctl bench` and of the benchmark. It verifies every delivery.

pub mod body;
mod connection;
mod consumer;
mod generator;
mod latency;
mod producer;
mod protocol;
mod proxy;
mod verifier;
mod workload;

pub use generator::Generator;
pub use latency::{compute_percentile, measure_latencies};
pub use protocol::{Frame, Nsq, WireProtocol};
pub use proxy::into_plain_socket;
pub use workload::{
    MAX_RDY_COUNT, PublishMethod, Setting, Workload, format_channel_name, format_topic_name,
};

/// A load fails if the broker makes no progress for this long.
const STALL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);
