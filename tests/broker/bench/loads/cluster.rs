//! The loads on sidecars and hubs, besides the main tables.

use nsq_settings::Acks;

use super::make_end_to_end_load;
use crate::load::ConsumerLocation::{self, OtherSidecar, SameSidecar};
use crate::load::{Load, LoadKind, PUB, Setup, THREE_HUBS, TWO_HUBS};
use crate::measurement::Metric::{AfterKill, Millicores, P99};
use crate::measurement::Target::{Gain, Under};
use crate::server::Server::{Go, OursLocal};

const TWO_SIDECARS: Setup = Setup::Sidecar { hubs: 2, consumers: OtherSidecar };

const fn make_default_load(name: &'static str, description: &'static str, kind: LoadKind) -> Load {
    let load = make_end_to_end_load(name, description).with_setup(TWO_HUBS).with_acks(Acks::Hub);
    Load { kind, has_stubs: false, ..load }
}

const fn make_cpu_load(name: &'static str, description: &'static str, rate: u32) -> Load {
    Load { workload: PUB, ..make_default_load(name, description, LoadKind::LowRateCpu(rate)) }
        .with_targets(&[Gain(Go, Millicores, 1.0)])
}

const fn make_slow_consumer_load(name: &'static str, acks: Acks) -> Load {
    make_default_load(name, "A slow consumer here, an idle one elsewhere", LoadKind::SlowConsumer)
        .with_setup(TWO_SIDECARS)
        .with_acks(acks)
        .with_targets(&[Under(P99, 10_000.0)])
}

const fn make_failover_load(name: &'static str, description: &'static str, topics: usize) -> Load {
    make_default_load(name, description, LoadKind::Failover { busy_topic_count: 0 })
        .with_topics(topics)
        .with_targets(&[Under(AfterKill, 5e3)])
}

const fn make_busy_failover_load(
    name: &'static str,
    description: &'static str,
    busy_topic_count: usize,
) -> Load {
    let load = make_failover_load(name, description, 10).with_setup(THREE_HUBS);
    Load { kind: LoadKind::Failover { busy_topic_count }, ..load }
}

const fn make_catch_up_load(name: &'static str, description: &'static str, backlog: u64) -> Load {
    let mut load = make_default_load(name, description, LoadKind::CatchUp(backlog));
    load.workload.pipeline = 80;
    load.with_setup(Setup::Hub { hubs: 2, threads: None })
}

const fn with_one_hub(load: Load, consumers: ConsumerLocation) -> Load {
    Load { has_stubs: false, ..load.with_setup(Setup::Sidecar { hubs: 1, consumers }) }
}

/// Loads on two replicated hubs.
#[rustfmt::skip]
pub const CLUSTER: &[Load] = &[
    make_default_load("remote-consumer", "Pipelined, to a consumer on another sidecar", LoadKind::Rate).with_setup(TWO_SIDECARS),
    make_default_load("direct-latency", "Latency at 1,000/s", LoadKind::Latency { client_buffering: true })
        .with_peers(&[OursLocal]).with_targets(&[Gain(OursLocal, P99, 0.5)]),
    make_cpu_load("cpu-100", "The sidecar's CPU at 100 PUBs a second", 100),
    make_cpu_load("cpu-1000", "The sidecar's CPU at 1,000 PUBs a second", 1000),
    make_slow_consumer_load("slow-consumer", Acks::Hub),
    make_slow_consumer_load("slow-consumer-local", Acks::Local),
    make_failover_load("failover-1000", "Failover with 1,000 topics", 1000),
    make_catch_up_load("catch-up-1m", "Catch-up of an empty replica, a million queued", 1_000_000),
];

/// Other sizes of those, and loads on one hub without replication.
#[rustfmt::skip]
pub const HUBS: &[Load] = &[
    make_failover_load("failover-1", "Failover with one topic", 1),
    make_failover_load("failover-100", "Failover with 100 topics", 100),
    make_busy_failover_load("failover-busy-100", "Failover during publishes to 100 topics", 100),
    make_busy_failover_load("failover-busy-1000", "Failover during publishes to 1,000 topics", 1000),
    make_catch_up_load("catch-up-10m", "Catch-up of an empty replica, ten million queued", 10_000_000),
    with_one_hub(make_end_to_end_load("sidecar", "End to end within a sidecar"), SameSidecar).with_min_gain(10.3),
    with_one_hub(make_end_to_end_load("handoff", "Sidecar → hub → consumer"), ConsumerLocation::Hub).with_min_gain(5.23),
    with_one_hub(make_end_to_end_load("prefetch", "Sidecar → hub → another sidecar → consumer"), OtherSidecar).with_min_gain(3.16),
    make_end_to_end_load("hub-1-thread", "8 busy topics, --threads 1").with_topics(8)
        .with_setup(Setup::Hub { hubs: 1, threads: Some(1) }).with_min_gain(4.9),
    make_end_to_end_load("hub-2-threads", "8 busy topics, --threads 2").with_topics(8)
        .with_setup(Setup::Hub { hubs: 1, threads: Some(2) }).with_min_gain(6.15),
];
