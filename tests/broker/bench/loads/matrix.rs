//! The main tables: each of five workloads on each path that a message can take.

use nsq_load::Workload;
use nsq_settings::Acks;

use crate::cloud::Environment;
use crate::load::{END_TO_END, Load, PUB, Setup, THREE_HUBS, TWO_HUBS};
use crate::measurement::Metric::Rate;
use crate::measurement::Target::{self, Gain};
use crate::server::Server::{self, Floor, Go, JetStream, JetStreamFsync, Nats};

/// The name, setup and level of each path.
const PATHS: [(&str, Setup, Acks); 7] = [
    ("default", TWO_HUBS, Acks::Hub),
    ("replicated", TWO_HUBS, Acks::Replicated),
    ("fsync", TWO_HUBS, Acks::Fsync),
    ("local", TWO_HUBS, Acks::Local),
    ("three-hubs", THREE_HUBS, Acks::Hub),
    ("lone", Setup::Plain, Acks::Fsync),
    ("lone-local", Setup::Plain, Acks::Local),
];

const JETSTREAM: &[Server] = &[JetStream, JetStreamFsync];

#[rustfmt::skip]
const WORKLOADS: [Load; 5] = [
    Load::new("pipelined", "Pipelined", END_TO_END).with_peers(&[Nats, JetStream, JetStreamFsync]),
    Load::new("fan-out", "Fan-out", Workload { channels: 8, ..END_TO_END }).with_peers(&[Nats]),
    Load::new("batches", "Batches", Workload { pipeline: 1, ..END_TO_END }),
    Load::new("pub-32", "32 publishers", Workload { producers: 32, ..PUB }).with_peers(JETSTREAM),
    Load::new("pub-1", "1 publisher", PUB).with_peers(JETSTREAM),
];

fn get_targets(load_name: &str) -> &'static [Target] {
    match load_name {
        "default-pipelined" => &[Gain(Go, Rate, 3.0), Gain(JetStream, Rate, 20.0)],
        "default-fan-out" => &[Gain(Go, Rate, 6.0)],
        "default-batches" => &[Gain(Go, Rate, 0.5)],
        "default-pub-32" => &[Gain(Go, Rate, 0.75), Gain(JetStream, Rate, 2.0)],
        "default-pub-1" => &[Gain(JetStream, Rate, 1.0), Gain(JetStreamFsync, Rate, 2.0)],
        "replicated-pub-1" => &[Gain(JetStream, Rate, 2.0)],
        "local-pipelined" | "lone-local-pipelined" => &[Gain(Go, Rate, 10.0)],
        "local-pub-32" => &[Gain(Go, Rate, 1.7)],
        "local-pub-1" => &[Gain(Go, Rate, 1.3)],
        "three-hubs-pipelined" => &[Gain(JetStream, Rate, 10.0)],
        "lone-pipelined" => &[Gain(Go, Rate, 6.0), Gain(Nats, Rate, 2.0)],
        "lone-batches" => &[Gain(Go, Rate, 1.2)],
        "lone-pub-32" => &[Gain(Go, Rate, 1.5)],
        // A lone publisher pays for one commit, and not for a chain of them.
        "lone-pub-1" | "cloud-lone-pub-1" | "cloud-default-pub-1" | "cloud-replicated-pub-1" => {
            &[Gain(Floor, Rate, 0.85)]
        }
        "lone-local-fan-out" => &[Gain(Go, Rate, 15.0)],
        "lone-local-batches" => &[Gain(Go, Rate, 3.81)],
        "lone-local-pub-32" => &[Gain(Go, Rate, 1.99)],
        "lone-local-pub-1" => &[Gain(Go, Rate, 1.88)],
        _ => &[],
    }
}

/// Returns the loads in the order of their workloads, so that each runs shortly after its peers.
pub fn build_loads(environment: Environment) -> Vec<Load> {
    let is_cloud = environment == Environment::Cloud;
    let prefix = if is_cloud { "cloud-" } else { "" };
    let mut loads = Vec::new();
    for base in WORKLOADS {
        for (path_name, setup, acks) in PATHS {
            let waits_for_latency = matches!(path_name, "default" | "replicated" | "lone");
            if is_cloud && !(waits_for_latency && base.peers.contains(&JetStream)) {
                continue;
            }
            let name = &*format!("{prefix}{path_name}-{}", base.name).leak();
            let targets = get_targets(name);
            let has_stubs = is_cloud || !targets.is_empty();
            let peers = if is_cloud { JETSTREAM } else { base.peers };
            loads.push(Load { name, setup, acks, environment, targets, has_stubs, peers, ..base });
        }
    }
    loads
}
