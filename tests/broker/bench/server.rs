//! The servers under test, and the form in which each runs a load.

use std::fmt;

use nsq_load::{MAX_RDY_COUNT, Setting, Workload};
use nsq_settings::Acks;

use crate::cloud::Environment;
use crate::load::{ConsumerLocation, Load, LoadKind, STATS_PATH, Setup};

/// A server under test.
#[derive(Clone, Copy, PartialEq)]
pub enum Server {
    Ours,
    /// Our nsqd with `acks: Local`, as a reference for a stronger level.
    OursLocal,
    Go,
    /// Stubs that only store and replicate their input: an upper bound for any broker with the
    /// load's durability.
    Floor,
    /// A stub that stores nothing: an upper bound for the generator and loopback.
    Null,
    Nats,
    /// Three servers, with three replicas.
    JetStream,
    /// The same with `sync_interval: always`.
    JetStreamFsync,
}

impl fmt::Display for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Ours => "ours",
            Self::OursLocal => "acks: Local",
            Self::Go => "Go nsqd",
            Self::Floor => "floor",
            Self::Null => "null server",
            Self::Nats => "NATS core",
            Self::JetStream => "JetStream",
            Self::JetStreamFsync => "JetStream with fsync",
        })
    }
}

impl Server {
    /// Every server, in the order of the report.
    pub const ALL: [Self; 8] = [
        Self::Ours,
        Self::OursLocal,
        Self::Go,
        Self::Floor,
        Self::Null,
        Self::Nats,
        Self::JetStream,
        Self::JetStreamFsync,
    ];

    /// Returns the closest load that this server can run, or `None` if no comparison is meaningful.
    pub fn adapt_load(self, load: Load) -> Option<Load> {
        let Workload { requeues, setting, .. } = load.workload;
        let runs_on_stubs = load.has_stubs
            && matches!(load.setup, Setup::Plain | Setup::Sidecar { .. })
            && (load.topics, load.ready, requeues, setting) == (1, MAX_RDY_COUNT, 0, None);
        let lone_load = load.with_setup(Setup::Plain).with_acks(Acks::Local);
        match self {
            Self::Ours => Some(load),
            Self::Go => adapt_to_go_nsqd(load),
            Self::Floor => adapt_to_floor(load).filter(|_| runs_on_stubs),
            Self::Null => (runs_on_stubs
                && matches!(load.kind, LoadKind::Rate | LoadKind::Drain(_)))
            .then_some(Load { environment: Environment::Loopback, ..lone_load }),
            _ if !load.peers.contains(&self) => None,
            Self::OursLocal => Some(load.with_acks(Acks::Local)),
            Self::Nats | Self::JetStream | Self::JetStreamFsync => Some(lone_load),
        }
    }
}

/// The floor runs only the load's publishing.
fn adapt_to_floor(mut load: Load) -> Option<Load> {
    let workload = &mut load.workload;
    if load.kind != LoadKind::Rate || workload.channels > 1 {
        return None;
    }
    let window = workload.outstanding / workload.method.batch_size() as u64;
    (workload.channels, workload.pipeline) = (0, workload.pipeline.min(window));
    Some(load.with_setup(match load.setup {
        Setup::Sidecar { hubs, .. } if load.acks.requires_hub() => {
            Setup::Sidecar { hubs, consumers: ConsumerLocation::SameSidecar }
        }
        _ => Setup::Plain,
    }))
}

fn adapt_to_go_nsqd(mut load: Load) -> Option<Load> {
    // These settings slow delivery on purpose.
    if let Some(Setting::Retry | Setting::RateLimit(_) | Setting::MaxInFlight(_)) =
        load.workload.setting.take()
    {
        return None;
    }
    if !matches!(load.setup, Setup::Layer(_)) {
        load.setup = Setup::Plain;
    }
    Some(load.with_acks(Acks::Local).with_kind(match load.kind {
        LoadKind::Delete(_) | LoadKind::Redrive(_) => return None,
        LoadKind::SlowConsumer | LoadKind::Failover { .. } | LoadKind::CatchUp(_) => return None,
        // It keeps deferred messages in memory, and loses their delays at a restart.
        LoadKind::ScatteredDelays(_) => return None,
        LoadKind::Scrape(_) => LoadKind::Scrape(STATS_PATH),
        LoadKind::Drain(backlog) => LoadKind::Drain(backlog.min(1_000_000)),
        other => other,
    }))
}
