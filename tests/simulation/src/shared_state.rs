//! The configuration of a cluster, and the state that a scenario shares with its processes.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use nsq_settings::Acks;
use nsq_storage_tests::DiskBug;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

use crate::delivery_monitor::DeliveryMonitor;
use crate::discovery::{ApiState, ArbiterFaults};
use crate::network::Network;
use crate::verifier::DeliveryVerifier;

/// A topic with default settings.
pub const PLAIN_TOPIC: &str = "events";
/// A topic with a home, deduplication and retention, whose first channel is ordered by key.
pub const ORDERED_TOPIC: &str = "orders";
/// The channels of each topic.
pub const CHANNELS: [&str; 2] = ["audit", "billing"];

/// The initial shape of a cluster. Its replication factor is the default for `hub_count`.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub hub_count: u32,
    pub sidecar_count: u32,
    pub acks: Acks,
    /// Each sidecar has one producer for each.
    pub topics: &'static [&'static str],
    /// Whether the network and the consumers have occasional delays of 100 ms and more.
    pub has_delays: bool,
    pub disk_bug: Option<DiskBug>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            hub_count: 2,
            sidecar_count: 2,
            acks: Acks::Hub,
            topics: &[PLAIN_TOPIC],
            has_delays: true,
            disk_bug: None,
        }
    }
}

/// State shared between a scenario and its processes.
pub struct SharedState {
    pub config: Config,
    pub network: Network,
    pub api: watch::Sender<ApiState>,
    pub arbiter_faults: Mutex<ArbiterFaults>,
    pub delivery_monitor: Mutex<DeliveryMonitor>,
    verifiers: BTreeMap<&'static str, Mutex<DeliveryVerifier>>,
    is_producing: AtomicBool,
}

impl SharedState {
    pub fn new(config: Config, network: Network) -> Self {
        Self {
            config,
            network,
            api: watch::Sender::new(ApiState::new(&config)),
            arbiter_faults: Mutex::default(),
            delivery_monitor: Mutex::default(),
            verifiers: config.topics.iter().map(|topic| (*topic, Mutex::default())).collect(),
            is_producing: AtomicBool::new(true),
        }
    }

    /// Locks the verifier of `topic`.
    pub fn lock_verifier(&self, topic: &str) -> MutexGuard<'_, DeliveryVerifier> {
        self.verifiers[topic].lock()
    }

    /// Locks each topic's verifier in turn.
    pub fn iter_verifiers(&self) -> impl Iterator<Item = MutexGuard<'_, DeliveryVerifier>> {
        self.verifiers.values().map(Mutex::lock)
    }

    /// Whether producers should continue publishing.
    pub fn is_producing(&self) -> bool {
        self.is_producing.load(Ordering::Relaxed)
    }

    /// Makes the producers stop after their pending publishes.
    pub fn stop_producers(&self) {
        self.is_producing.store(false, Ordering::Relaxed);
    }
}
