//! The command-line flags. A field's name is also its key in the config file and in `/config`.

mod auth_server;
mod cluster;
mod ignored;
mod integration;
mod load;
mod negotiation;
#[cfg(test)]
mod reference;
mod security;
mod stats;
mod text_file;
mod values;

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use clap::Parser;
use clap::builder::ArgPredicate;
use nsq_flags::parse_duration;
use nsq_net::SocketAddrs;
use nsq_protocol::{NSQ_VERSION, SizeLimits};
use nsq_settings::Acks;
use serde::Serialize;

pub use auth_server::AuthServer;
pub use cluster::{ClusterOptions, Role};
use integration::IntegrationOptions;
use negotiation::NegotiationOptions;
pub use security::*;
use stats::StatsOptions;
pub use text_file::read_text;
use values::*;
pub use values::{Address, LogLevel, MAX_SIZE_BYTES, is_statsd_delimiter, parse_remote_address};

/// The version string of `--version` and `/stats`. Launchers parse Go's format, which has one word
/// of `[a-z0-9.-]` after `built w/`.
pub static VERSION: LazyLock<String> =
    LazyLock::new(|| format!("v{NSQ_VERSION} (built w/kube-nsq-{})", env!("CARGO_PKG_VERSION")));

/// The kube-nsq broker: NSQ's nsqd, with every message in a log.
#[derive(Clone, Debug, Parser, Serialize)]
#[command(name = "nsqd", version = VERSION.as_str(), args_override_self = true)]
pub struct Options {
    /// A TOML config file. Command-line flags override it
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
    /// Run a complete NSQ on loopback: the broker, the lookup API and the admin UI
    #[arg(long, conflicts_with = "role")]
    pub standalone: bool,
    /// A file of Topic and Channel manifests, or a directory of them, reloaded on SIGHUP. It may be repeated
    #[arg(long, value_name = "PATH", conflicts_with = "role")]
    pub manifests: Vec<PathBuf>,
    /// The listen address for TCP clients: HOST:PORT, or the path of a unix socket
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address, default_value = "0.0.0.0:4150")]
    #[arg(default_value_if("standalone", "true", "127.0.0.1:4150"))]
    pub tcp_address: Address,
    /// The listen address for HTTP clients. An empty value disables it
    #[arg(long, value_name = "ADDRESS", value_parser = parse_optional_address, default_value = "0.0.0.0:4151")]
    #[arg(default_value_if("standalone", "true", "127.0.0.1:4151"))]
    pub http_address: Address,
    /// The listen address for HTTPS clients, if --tls-cert is set. An empty value disables it
    #[arg(long, value_name = "ADDRESS", value_parser = parse_optional_address, default_value = "0.0.0.0:4152")]
    #[arg(default_value_if("standalone", "true", "127.0.0.1:4152"))]
    pub https_address: Address,
    /// The listen address of the lookup API, with --standalone
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_socket_address, default_value = "127.0.0.1:4161")]
    pub lookup_address: SocketAddr,
    /// The listen address of the admin UI, with --standalone
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_socket_address, default_value = "127.0.0.1:4171")]
    pub ui_address: SocketAddr,
    /// The minimum level to log
    #[arg(long, value_name = "LEVEL", value_enum, ignore_case = true, default_value = "info")]
    #[serde(skip)]
    pub log_level: LogLevel,
    /// The number of worker threads. More than one helps only when several topics or links are busy. A hub defaults to one less than its available cores, from 1 to 16
    #[arg(long, value_name = "N", default_value = "1", default_value_if("role", "hub", HUB_THREAD_COUNT.as_str()))]
    pub threads: NonZeroUsize,

    /// The data directory
    #[arg(long, value_name = "DIR", default_value = ".", help_heading = "Storage")]
    pub data_path: PathBuf,
    /// Reject publishes once messages use this much disk space. A sidecar stores at most 64MiB once its disk has under 17% of its bytes or 7% of its inodes free [default: when the disk is nearly full]
    #[arg(long, value_name = "SIZE", value_parser = parse_size::<{ u64::MAX }>, help_heading = "Storage")]
    pub max_disk_bytes: Option<u64>,
    /// The size of a log segment, the unit in which disk space is freed. It is capped at 512MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_segment_size, default_value = "8MiB", help_heading = "Storage")]
    pub max_bytes_per_file: u64,
    /// When a publish is acknowledged, unless its topic has acks: Local, Fsync, Replicated or Hub. Without --role, the last two mean Fsync. An NsqCluster's defaultAcks overrides it, also in --manifests [default: Fsync, or Hub with --role]
    #[arg(long, value_name = "LEVEL", default_value = "Fsync", help_heading = "Storage")]
    #[arg(default_value_if("role", ArgPredicate::IsPresent, "Hub"))]
    pub default_acks: Acks,
    /// How long a publish waits for a hub or a flush, as during a failover, before it is rejected
    // The default is below the 30 s timeout of many HTTP clients, and below `--drain-timeout`.
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "25s", help_heading = "Storage")]
    pub ack_timeout: Duration,

    /// The memory limit, enforced by throttling and rejecting clients [default: the container's limit, or else the machine's memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory_size, help_heading = "Limits")]
    pub max_memory: Option<u64>,
    /// The number of undeclared topics and channels at which clients can create no more
    #[arg(long, value_name = "N", default_value = "25000", help_heading = "Limits")]
    pub max_topics_and_channels: usize,
    /// The maximum message size
    #[arg(long, value_name = "SIZE", value_parser = parse_size::<MAX_SIZE_BYTES>, default_value = "1MiB", help_heading = "Limits")]
    pub max_msg_size: u64,
    /// The maximum body size of a command, such as MPUB
    #[arg(long, value_name = "SIZE", value_parser = parse_size::<MAX_SIZE_BYTES>, default_value = "5MiB", help_heading = "Limits")]
    pub max_body_size: u64,
    /// The default timeout of an in-flight message
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "1m", help_heading = "Limits")]
    pub msg_timeout: Duration,
    /// The maximum timeout of an in-flight message
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "15m", help_heading = "Limits")]
    pub max_msg_timeout: Duration,
    /// The maximum delay of REQ
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "1h", help_heading = "Limits")]
    pub max_req_timeout: Duration,
    /// The maximum delay of DPUB, /pub and /mpub [default: 720h (30 days), or --max-req-timeout if that is longer]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = "Limits")]
    max_defer_timeout: Option<Duration>,
    /// The maximum number of deferred and requeued ranges in memory, capped at one per 512 bytes of --max-memory. Long before that, further ones are indexed on disk. A sidecar's default is 250000
    #[arg(long, value_name = "N", default_value = "1200000", help_heading = "Limits")]
    #[arg(default_value_if("role", "sidecar", "250000"))]
    pub max_deferred: u64,
    /// The maximum RDY count
    #[arg(long, value_name = "N", default_value = "2500", help_heading = "Limits")]
    pub max_rdy_count: u32,
    /// The maximum number of consumers per channel, or 0 for no limit
    #[arg(long, value_name = "N", default_value = "0", help_heading = "Limits")]
    pub max_channel_consumers: usize,

    #[command(flatten, next_help_heading = "What clients may ask for")]
    #[serde(flatten)]
    pub negotiation: NegotiationOptions,
    #[command(flatten, next_help_heading = "TLS")]
    #[serde(flatten)]
    pub tls: TlsOptions,
    #[command(flatten, next_help_heading = "Access")]
    #[serde(flatten)]
    pub access: AccessOptions,
    #[command(flatten, next_help_heading = "Other NSQ programs")]
    #[serde(flatten)]
    pub integration: IntegrationOptions,
    #[command(flatten, next_help_heading = "Statistics")]
    #[serde(flatten)]
    pub stats: StatsOptions,
    #[command(flatten, next_help_heading = "Cluster (set by the operator)")]
    #[serde(skip)]
    pub cluster: ClusterOptions,
    #[command(flatten, next_help_heading = ignored::HEADING)]
    #[serde(flatten)]
    ignored: ignored::IgnoredOptions,
}

/// The default of a hub's `--threads`. It leaves a core to the threads that fsync and that write
/// replicas. The standard library applies the cgroup's CPU limit.
static HUB_THREAD_COUNT: LazyLock<String> = LazyLock::new(|| {
    const MAX_COUNT: usize = 16;
    let core_count = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    (core_count - 1).clamp(1, MAX_COUNT).to_string()
});

impl Options {
    /// The size limits for the command parser.
    pub fn size_limits(&self) -> SizeLimits {
        SizeLimits {
            max_msg_size: self.max_msg_size as usize,
            max_body_size: self.max_body_size as usize,
        }
    }

    /// The maximum delay of a publish. In NSQ 1.3 `--max-req-timeout` is that limit, so it still
    /// raises it.
    pub fn max_defer_timeout(&self) -> Duration {
        const DEFAULT: Duration = Duration::from_hours(30 * 24);
        self.max_defer_timeout.unwrap_or(self.max_req_timeout.max(DEFAULT))
    }

    /// The TCP and HTTP ports to advertise.
    pub fn broadcast_ports(&self) -> (u16, u16) {
        let port = |configured_port, address: &Address| {
            if configured_port == 0 { address.port() } else { configured_port }
        };
        (
            port(self.integration.broadcast_tcp_port, &self.tcp_address),
            port(self.integration.broadcast_http_port, &self.http_address),
        )
    }

    /// Returns the TLS requirement for one connection. In a cluster, the pod's own containers are
    /// exempt, because their traffic never leaves the pod.
    pub fn get_tls_requirement(&self, addresses: &SocketAddrs) -> TlsRequired {
        let is_own_pod = self.cluster.role.is_some() && addresses.is_local();
        if is_own_pod { TlsRequired::Nowhere } else { self.tls.required() }
    }
}
