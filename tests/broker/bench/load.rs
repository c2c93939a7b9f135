//! The definition of a load.

use std::time::Duration;

use nsq_load::{MAX_RDY_COUNT, PublishMethod, Workload};
use nsq_settings::Acks;

use crate::cloud::Environment;
use crate::measurement::{Metric, Target};
use crate::server::Server;

/// What a load measures.
#[derive(Clone, Copy, PartialEq)]
pub enum LoadKind {
    Rate,
    /// This variant and the next four hold a message count.
    Drain(u64),
    Deferred(u64),
    ScatteredDelays(u64),
    Restart(u64),
    StalledMemory(u64),
    IdleMemory,
    Latency {
        client_buffering: bool,
    },
    /// The response time of the given HTTP path.
    Scrape(&'static str),
    NewTopics,
    /// Deleting the last message of a backlog of this size.
    Delete(u64),
    /// Dead-lettering, reading and redriving this many messages.
    Redrive(u64),
    Pynsq,
    /// The CPU usage of the producer's broker at this many publishes a second.
    LowRateCpu(u32),
    SlowConsumer,
    Failover {
        busy_topic_count: usize,
    },
    /// Copying a backlog of this size to an empty replica.
    CatchUp(u64),
}

/// The brokers' topology and transport.
#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    Plain,
    /// TLS or compression.
    Layer(StreamLayer),
    /// Producers use a sidecar of `hubs` hubs, which all replicate every shard.
    Sidecar {
        hubs: u32,
        consumers: ConsumerLocation,
    },
    /// Clients connect to the first of `hubs` hubs.
    Hub {
        hubs: u32,
        threads: Option<u32>,
    },
}

/// The default path.
pub const TWO_HUBS: Setup = Setup::Sidecar { hubs: 2, consumers: ConsumerLocation::SameSidecar };
pub const THREE_HUBS: Setup = Setup::Sidecar { hubs: 3, consumers: ConsumerLocation::SameSidecar };

/// The broker that consumers connect to.
#[derive(Clone, Copy, PartialEq)]
pub enum ConsumerLocation {
    SameSidecar,
    OtherSidecar,
    Hub,
}

/// A transformation of the connection that IDENTIFY negotiates.
#[derive(Clone, Copy, PartialEq)]
pub enum StreamLayer {
    Tls,
    Snappy,
    Deflate,
}

impl StreamLayer {
    /// Returns the client option that enables the layer.
    pub fn option_name(self) -> &'static str {
        match self {
            Self::Tls => "tls_v1",
            Self::Snappy => "snappy",
            Self::Deflate => "deflate",
        }
    }
}

/// One benchmark: its workload, its broker setup and its targets.
#[derive(Clone, Copy)]
pub struct Load {
    pub name: &'static str,
    pub description: &'static str,
    pub kind: LoadKind,
    pub setup: Setup,
    /// The level of every topic.
    pub acks: Acks,
    pub workload: Workload,
    pub topics: usize,
    /// The number of consumers per channel.
    pub consumers: usize,
    pub ready: u32,
    pub environment: Environment,
    /// The servers that run it besides ours, Go nsqd and the stubs.
    pub peers: &'static [Server],
    /// Whether the floor and the null server run it, if they can.
    pub has_stubs: bool,
    pub targets: &'static [Target],
    /// The gain over Go nsqd in the primary metric that an earlier version had.
    pub min_gain: Option<f64>,
}

impl Load {
    /// Creates a throughput load on a lone broker, with one topic and one consumer per channel, at
    /// the level `Local`, which is what Go nsqd offers.
    pub const fn new(name: &'static str, description: &'static str, workload: Workload) -> Self {
        Self {
            name,
            description,
            kind: LoadKind::Rate,
            setup: Setup::Plain,
            acks: Acks::Local,
            workload,
            topics: 1,
            consumers: 1,
            ready: MAX_RDY_COUNT,
            environment: Environment::Loopback,
            peers: &[],
            has_stubs: true,
            targets: &[],
            min_gain: None,
        }
    }

    /// Sets what is measured.
    pub const fn with_kind(self, kind: LoadKind) -> Self {
        Self { kind, ..self }
    }

    /// Sets the brokers' topology and transport.
    pub const fn with_setup(self, setup: Setup) -> Self {
        Self { setup, ..self }
    }

    /// Sets the acknowledgement level.
    pub const fn with_acks(self, acks: Acks) -> Self {
        Self { acks, ..self }
    }

    /// Returns the description, followed by the brokers and the acknowledgement level.
    pub fn format_title(&self) -> String {
        format!("{} ({})", self.description, self.format_path())
    }

    /// Describes the brokers and the acknowledgement level.
    pub fn format_path(&self) -> String {
        let brokers = match self.setup {
            Setup::Plain | Setup::Layer(_) => "lone broker".to_owned(),
            Setup::Sidecar { hubs: 1, .. } => "sidecar and 1 hub".to_owned(),
            Setup::Sidecar { hubs, .. } => format!("sidecar and {hubs} hubs"),
            Setup::Hub { hubs: 1, .. } => "1 hub".to_owned(),
            Setup::Hub { hubs, .. } => format!("{hubs} hubs"),
        };
        let suffix = if self.environment == Environment::Cloud { ", cloud" } else { "" };
        format!("{brokers}, acks: {}{suffix}", self.acks)
    }

    /// Sets the performance goals.
    pub const fn with_targets(self, targets: &'static [Target]) -> Self {
        Self { targets, ..self }
    }

    /// Sets the gain over Go nsqd below which the load has regressed.
    pub const fn with_min_gain(self, gain: f64) -> Self {
        Self { min_gain: Some(gain), ..self }
    }

    /// Runs the load on `peers` too.
    pub const fn with_peers(self, peers: &'static [Server]) -> Self {
        Self { peers, ..self }
    }

    /// Divides the default RDY count among `consumers`. With a higher total, Go nsqd would wait for
    /// its output buffers to fill.
    pub const fn with_consumers(self, consumers: usize) -> Self {
        Self { consumers, ready: MAX_RDY_COUNT / consumers as u32, ..self }
    }

    /// Divides the default window among `topics`, leaving each at least three commands.
    pub const fn with_topics(mut self, topics: usize) -> Self {
        let window = self.workload.outstanding / topics as u64;
        self.workload.outstanding = if window < 300 { 300 } else { window };
        Self { topics, ready: self.workload.outstanding as u32 / 3, ..self }
    }

    /// Returns the metric by which servers are compared.
    pub fn primary_metric(&self) -> Metric {
        match self.kind {
            LoadKind::Rate | LoadKind::Drain(_) | LoadKind::Deferred(_) | LoadKind::Pynsq => {
                Metric::Rate
            }
            LoadKind::ScatteredDelays(_) => Metric::MaxLateness,
            LoadKind::Restart(_) | LoadKind::Failover { .. } => Metric::AfterKill,
            LoadKind::StalledMemory(_) => Metric::Peak,
            LoadKind::IdleMemory => Metric::Private,
            LoadKind::Latency { .. } => Metric::P50,
            LoadKind::Scrape(_) | LoadKind::NewTopics => Metric::ResponseTime,
            LoadKind::Delete(_) | LoadKind::CatchUp(_) => Metric::ResponseTime,
            LoadKind::LowRateCpu(_) => Metric::Millicores,
            LoadKind::SlowConsumer => Metric::P99,
            LoadKind::Redrive(_) => Metric::Rate,
        }
    }

    /// Returns whether the load takes too long to repeat.
    pub fn runs_once(&self) -> bool {
        matches!(
            self.kind,
            LoadKind::Restart(_) | LoadKind::Deferred(_) | LoadKind::ScatteredDelays(_)
        )
    }

    /// Returns whether a run of `other` measures the same as a run of this load.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        let get_parameters = |&Self { kind, setup, environment, acks, workload, .. }: &Self| {
            (kind, setup, environment, acks, workload)
        };
        get_parameters(self) == get_parameters(other)
            && (self.topics, self.consumers, self.ready)
                == (other.topics, other.consumers, other.ready)
    }
}

/// The path of the JSON statistics.
pub const STATS_PATH: &str = "/stats?format=json";

/// The delay of each DPUB. Go nsqd may take five seconds to start scanning a new channel's timers.
pub const DELAY: Duration = Duration::from_secs(5);

/// Pipelined MPUB, with one consumer.
pub const END_TO_END: Workload = Workload::END_TO_END;
/// Unpipelined MPUB, without consumers.
pub const MPUB: Workload = Workload { pipeline: 1, channels: 0, ..END_TO_END };
/// Unpipelined PUB, without consumers.
pub const PUB: Workload = Workload { method: PublishMethod::Pub, ..MPUB };
