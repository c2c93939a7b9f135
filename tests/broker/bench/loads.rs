//! The list of loads.

mod cluster;
mod matrix;

use std::sync::LazyLock;

use nsq_load::{PublishMethod, Setting, Workload};
use nsq_settings::Acks;

use crate::cloud::Environment;
use crate::load::{DELAY, END_TO_END, Load, LoadKind, MPUB, PUB, STATS_PATH, Setup, StreamLayer};
use crate::measurement::Metric::{
    AfterKill, AfterTerm, MaxLateness, P50, P99, Peak, Private, Rate, ResponseTime,
};
use crate::measurement::Target::{Gain, Under};
use crate::server::Server::{Go, Nats};

/// The loads by group name, in the order in which they run.
pub static GROUPS: LazyLock<[(&str, Vec<Load>); 7]> = LazyLock::new(|| {
    [
        ("main", matrix::build_loads(Environment::Loopback)),
        ("cluster", cluster::CLUSTER.into()),
        ("cloud", matrix::build_loads(Environment::Cloud)),
        ("lone", LONE.into()),
        ("wide", WIDE.into()),
        ("hubs", cluster::HUBS.into()),
        ("settings", SETTINGS.into()),
    ]
});

/// The groups that run the same workloads on several paths.
pub const MATRIX_GROUPS: [&str; 2] = ["main", "cloud"];

/// Returns the loads of every group.
pub fn list_loads() -> impl Iterator<Item = &'static Load> {
    GROUPS.iter().flat_map(|(_, loads)| loads)
}

const LARGE_BODY_LEN: usize = 16 << 10;
const DEFERRED: Workload = Workload {
    method: PublishMethod::Dpub(DELAY),
    pipeline: 100,
    outstanding: 1 << 40,
    ..END_TO_END
};

const fn make_end_to_end_load(name: &'static str, description: &'static str) -> Load {
    Load::new(name, description, END_TO_END)
}

/// Returns an end-to-end workload with at most 128 MiB outstanding.
const fn with_large_bodies(body_len: usize, method: PublishMethod) -> Workload {
    Workload { body_len, method, outstanding: (128 << 20) / body_len as u64, ..END_TO_END }
}

const fn with_setting(setting: Setting) -> Workload {
    Workload { setting: Some(setting), ..END_TO_END }
}

const MEMORY_IDLE: Load = Load::new("memory-idle", "Memory, idle", MPUB)
    .with_kind(LoadKind::IdleMemory)
    .with_acks(Acks::Fsync)
    .with_targets(&[Gain(Go, Private, 2.0)]);
const MEMORY_CONSUMERS: Load = Load {
    name: "memory-consumers",
    description: "Memory, 900 idle consumers",
    workload: END_TO_END,
    ..MEMORY_IDLE.with_consumers(900)
};

#[rustfmt::skip]
const LONE: &[Load] = &[
    Load::new("ordering", "Ordering over 1,000 keys", with_setting(Setting::Ordering))
        .with_targets(&[Gain(Go, Rate, 3.0)]),
    Load::new("deduplication", "Deduplication, every key a new one", with_setting(Setting::Deduplication))
        .with_targets(&[Gain(Go, Rate, 3.0)]),
    Load::new("filter", "A regular expression as filter, counting the half that passes", with_setting(Setting::Filter))
        .with_targets(&[Gain(Go, Rate, 3.0)]),
    Load::new("bodies-1m", "End to end, 1 MiB bodies by PUB", with_large_bodies(1 << 20, PublishMethod::Pub))
        .with_targets(&[Gain(Go, Rate, 1.5)]),
    make_end_to_end_load("consumers-1000", "End to end, 1,000 consumers at RDY 2").with_consumers(1000)
        .with_targets(&[Gain(Go, Rate, 1.5)]),
    make_end_to_end_load("topics-1000", "End to end on each of 1,000 topics").with_topics(1000)
        .with_targets(&[Gain(Go, Rate, 2.0)]),
    make_scrape_load("metrics-10000", "/metrics with 10,000 channels (Go nsqd: /stats)", "/metrics", 1000)
        .with_targets(&[Gain(Go, ResponseTime, 1.0)]),
    MEMORY_IDLE,
    MEMORY_CONSUMERS,
    Load { name: "memory-idle-local", ..MEMORY_IDLE.with_acks(Acks::Local) },
    Load { name: "memory-consumers-local", ..MEMORY_CONSUMERS.with_acks(Acks::Local) },
];

#[rustfmt::skip]
const WIDE: &[Load] = &[
    Load::new("mpub", "MPUB of 100, one at a time, no consumer", MPUB).with_min_gain(9.7),
    Load::new("pub-pipelined", "PUB, 100 pipelined", Workload { pipeline: 100, ..PUB }).with_min_gain(25.7),
    Load::new("http", "HTTP /pub, 32 connections", Workload { method: PublishMethod::HttpPub, producers: 32, ..PUB }).with_min_gain(2.1),
    make_end_to_end_load("drain", "Draining a backlog of a million")
        .with_kind(LoadKind::Drain(1_000_000)).with_min_gain(20.6),
    Load::new("large", "End to end, 16 KiB bodies", Workload { body_len: LARGE_BODY_LEN, ..END_TO_END }).with_peers(&[Nats]).with_min_gain(1.36),
    make_end_to_end_load("latency", "Latency at 1,000/s, default client settings")
        .with_kind(LoadKind::Latency { client_buffering: true })
        .with_targets(&[Gain(Go, P50, 287.0), Gain(Go, P99, 312.0)]),
    make_end_to_end_load("latency-unbuffered", "Latency at 1,000/s, client buffering off")
        .with_kind(LoadKind::Latency { client_buffering: false })
        .with_targets(&[Gain(Go, P50, 1.36), Gain(Go, P99, 0.957)]),
    Load::new("memory-stalled", "Memory, a stalled consumer and 150 MB published", MPUB)
        .with_kind(LoadKind::StalledMemory(750_000)).with_targets(&[Under(Peak, 32.0)]),
    Load::new("memory-stalled-large", "Memory, a stalled consumer and 150 MB in 16 KiB bodies", Workload { body_len: LARGE_BODY_LEN, ..MPUB })
        .with_kind(LoadKind::StalledMemory(9_200)).with_targets(&[Under(Peak, 32.0)]),
    Load::new("bodies-16", "End to end, 16-byte bodies", Workload { body_len: 16, ..END_TO_END }).with_min_gain(24.2),
    Load::new("bodies-1k", "End to end, 1 KiB bodies", Workload { body_len: 1 << 10, ..END_TO_END }).with_min_gain(2.76),
    Load::new("bodies-64k", "End to end, 64 KiB bodies in MPUBs of 16", with_large_bodies(64 << 10, PublishMethod::Mpub(16))).with_min_gain(1.18),
    Load::new("mpub-large", "MPUB of 100, 16 KiB bodies, no consumer", Workload { body_len: LARGE_BODY_LEN, ..MPUB }).with_min_gain(3.05),
    Load::new("http-mpub", "HTTP /mpub of 100, 4 connections", Workload { method: PublishMethod::HttpMpub(100), producers: 4, ..MPUB }).with_min_gain(8.7),
    Load::new("pub-100", "PUB, one at a time, 100 connections", Workload { producers: 100, ..PUB }).with_min_gain(2.11),
    Load::new("pub-1000", "PUB, one at a time, 1,000 connections", Workload { producers: 1000, ..PUB }).with_min_gain(1.63),
    make_end_to_end_load("consumers-10", "End to end, 10 consumers at RDY 250").with_consumers(10).with_min_gain(8.05),
    make_end_to_end_load("consumers-100", "End to end, 100 consumers at RDY 25").with_consumers(100).with_min_gain(4.01),
    Load { ready: 1, ..make_end_to_end_load("rdy-1", "End to end, one consumer at RDY 1") }.with_min_gain(2.04),
    make_end_to_end_load("topics-10", "End to end on each of 10 topics").with_topics(10).with_min_gain(3.81),
    make_end_to_end_load("topics-100", "End to end on each of 100 topics").with_topics(100).with_min_gain(2.38),
    Load::new("new-topics-100", "A first PUB to each of 100 topics", PUB).with_kind(LoadKind::NewTopics).with_topics(100).with_min_gain(0.736),
    Load::new("new-topics-1000", "A first PUB to each of 1,000 topics", PUB).with_kind(LoadKind::NewTopics).with_topics(1000).with_min_gain(8.08),
    Load::new("channels-64", "End to end to 64 channels, counting deliveries", Workload { channels: 64, ..END_TO_END }).with_min_gain(13.3),
    make_end_to_end_load("tls", "End to end over TLS").with_setup(Setup::Layer(StreamLayer::Tls)).with_min_gain(4.72),
    make_end_to_end_load("snappy", "End to end with snappy").with_setup(Setup::Layer(StreamLayer::Snappy)).with_min_gain(4.61),
    make_end_to_end_load("deflate", "End to end with deflate").with_setup(Setup::Layer(StreamLayer::Deflate)).with_min_gain(4.99),
    Load::new("pub-pipelined-fsync", "PUB, 100 pipelined", Workload { pipeline: 100, ..PUB }).with_acks(Acks::Fsync),
    Load::new("requeue", "End to end, each message requeued three times", Workload { requeues: 3, ..END_TO_END }).with_min_gain(12.0),
    Load::new("deferred-100k", "100,000 DPUBs and their delivery, less the delay", DEFERRED)
        .with_kind(LoadKind::Deferred(100_000)).with_min_gain(20.2),
    Load::new("deferred-1m", "A million DPUBs and their delivery, less the delay", DEFERRED)
        .with_kind(LoadKind::Deferred(1_000_000)).with_min_gain(11.4),
    make_scattered_load("delays-1m", "A million DPUBs with scattered delays, fresh messages and a restart", 1_000_000),
    make_scattered_load("delays-10m", "Ten million DPUBs with scattered delays, fresh messages and a restart", 10_000_000),
    make_end_to_end_load("drain-10m", "Draining a backlog of ten million (Go nsqd: one million)").with_kind(LoadKind::Drain(10_000_000)).with_min_gain(18.7),
    make_end_to_end_load("restart-1m", "Restart with a million queued, until the first delivery")
        .with_kind(LoadKind::Restart(1_000_000))
        .with_targets(&[Gain(Go, AfterKill, 0.511), Gain(Go, AfterTerm, 2.07)]),
    make_end_to_end_load("restart-10m", "Restart with ten million queued, until the first delivery")
        .with_kind(LoadKind::Restart(10_000_000))
        .with_targets(&[Gain(Go, AfterKill, 0.481), Gain(Go, AfterTerm, 1.43), Under(AfterKill, 1e3), Under(AfterTerm, 1e3)]),
    make_scrape_load("stats-1000", "/stats with 1,000 channels", STATS_PATH, 100).with_min_gain(4.31),
    make_scrape_load("stats-10000", "/stats with 10,000 channels", STATS_PATH, 1000).with_min_gain(2.85),
    make_scrape_load("metrics-1000", "/metrics with 1,000 channels (Go nsqd: /stats)", "/metrics", 100).with_min_gain(0.436),
    make_end_to_end_load("pynsq", "Stock pynsq as producer and consumer").with_kind(LoadKind::Pynsq).with_min_gain(1.13),
];

const fn make_scattered_load(name: &'static str, description: &'static str, count: u64) -> Load {
    Load::new(name, description, DEFERRED)
        .with_kind(LoadKind::ScatteredDelays(count))
        .with_targets(&[Under(MaxLateness, 50.0), Under(Peak, 48.0), Under(AfterKill, 1e3)])
}

const fn make_scrape_load(
    name: &'static str,
    description: &'static str,
    path: &'static str,
    topics: usize,
) -> Load {
    Load::new(name, description, Workload { channels: 10, ..MPUB })
        .with_kind(LoadKind::Scrape(path))
        .with_topics(topics)
}

const RETRIED: Workload = Workload { requeues: 1, ..with_setting(Setting::Retry) };

#[rustfmt::skip]
const SETTINGS: &[Load] = &[
    Load::new("ordering-drain", "Ordering, from a backlog of a million", with_setting(Setting::Ordering))
        .with_kind(LoadKind::Drain(1_000_000)).with_min_gain(1.52),
    Load::new("priority", "Ten priorities, mixed within each MPUB", with_setting(Setting::Priority(10))),
    Load::new("priority-2-drain-1m", "Two mixed priorities, from a backlog of a million", with_setting(Setting::Priority(2)))
        .with_kind(LoadKind::Drain(1_000_000)),
    Load::new("priority-drain-1m", "Ten mixed priorities, from a backlog of a million", with_setting(Setting::Priority(10)))
        .with_kind(LoadKind::Drain(1_000_000)),
    Load::new("priority-drain-10m", "Ten mixed priorities, from a backlog of ten million (Go nsqd: one million)", with_setting(Setting::Priority(10)))
        .with_kind(LoadKind::Drain(10_000_000)),
    make_end_to_end_load("delete-1m", "Deleting by id the last of a million queued").with_kind(LoadKind::Delete(1_000_000)),
    make_end_to_end_load("delete-10m", "Deleting by id the last of ten million queued").with_kind(LoadKind::Delete(10_000_000)),
    make_end_to_end_load("redrive-10k", "Dead-lettering, archiving and redriving 10,000").with_kind(LoadKind::Redrive(10_000)),
    make_end_to_end_load("redrive-100k", "Dead-lettering, archiving and redriving 100,000").with_kind(LoadKind::Redrive(100_000)),
    Load::new("retry-100k", "A backlog of 100,000, each message backed off once for 100 ms", RETRIED).with_kind(LoadKind::Drain(100_000)),
    Load::new("retry-1m", "A backlog of a million, each message backed off once for 100 ms", RETRIED).with_kind(LoadKind::Drain(1_000_000)),
    Load::new("rate-limit-50", "A rateLimit of 50, 10 consumers", with_setting(Setting::RateLimit(50)))
        .with_kind(LoadKind::Drain(100)).with_consumers(10).with_targets(&[Under(Rate, 55.0)]),
    Load::new("rate-limit-500", "A rateLimit of 500, 100 consumers", with_setting(Setting::RateLimit(500)))
        .with_kind(LoadKind::Drain(1000)).with_consumers(100).with_targets(&[Under(Rate, 550.0)]),
    Load::new("rate-limit-500k", "A rateLimit of 500,000, 10 consumers", with_setting(Setting::RateLimit(500_000)))
        .with_kind(LoadKind::Drain(1_000_000)).with_consumers(10).with_targets(&[Under(Rate, 550_000.0)]),
    Load::new("max-in-flight-100", "A maxInFlight of 100, 10 consumers", with_setting(Setting::MaxInFlight(100))).with_consumers(10),
    Load::new("max-in-flight-1000", "A maxInFlight of 1,000, 100 consumers", with_setting(Setting::MaxInFlight(1000))).with_consumers(100),
];
