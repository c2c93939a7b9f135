//! The processes of a simulated cluster, and the loop that steps them.

mod faults;
mod operator;
mod replicas;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use nsq_peer::Report;
use nsq_storage_tests::FaultyDisk;

use crate::broker::BrokerHandle;
use crate::consumer::{Subscription, run_consumer};
use crate::discovery::{MAX_HUB_COUNT, run_link_loop};
use crate::network::Network;
use crate::node::Node;
use crate::process::{Process, TICK, get_elapsed_time, set_step_time};
use crate::runner::{has_panicked, run_without_trace};
use crate::shared_state::{CHANNELS, Config, SharedState};

/// With two, a hub receives directories out of order.
const DISCOVERY_COUNT: u32 = 2;
/// The interval between two checks of a condition.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Exceeds the scrubber's interval between passes, and all timeouts of the brokers.
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// A simulated cluster of hubs, sidecars, discovery pods and clients.
pub struct Cluster {
    pub shared: Arc<SharedState>,
    pub rng: Rng,
    brokers: BTreeMap<Node, BrokerHandle>,
    processes: BTreeMap<Node, Process>,
    paused_nodes: BTreeSet<Node>,
    volumes: BTreeMap<Node, Volume>,
}

struct Volume {
    disk: FaultyDisk,
    claim_uid: u64,
}

impl Cluster {
    /// Starts all processes, with producers on each sidecar and no consumer.
    pub fn start(seed: u64, config: Config) -> Self {
        set_step_time(Duration::ZERO);
        let mut rng = Rng::with_seed(seed);
        let max_latency_ms =
            if config.has_delays { rng.choice([15, 30, 100]).unwrap() } else { 10 };
        tracing::info!(seed, ?config, max_latency_ms, "starting");
        let network = Network::new(rng.fork(), Duration::from_millis(max_latency_ms));
        let shared = Arc::new(SharedState::new(config, network));
        let (brokers, processes, paused_nodes, volumes) = Default::default();
        let mut cluster = Self { shared, rng, brokers, processes, paused_nodes, volumes };
        (0..config.hub_count).for_each(|ordinal| cluster.create_pod(Node::Hub(ordinal)));
        let other_nodes = (0..DISCOVERY_COUNT).map(Node::Discovery).chain([Node::Consumers]);
        other_nodes.chain(cluster.list_sidecars()).for_each(|node| cluster.start_process(node));
        cluster
    }

    /// Returns the hubs that have a pod, whether or not they are running.
    pub fn list_hubs(&self) -> Vec<Node> {
        self.shared.api.borrow().hubs.keys().copied().map(Node::Hub).collect()
    }

    pub fn list_sidecars(&self) -> Vec<Node> {
        (0..self.shared.config.sidecar_count).map(Node::Sidecar).collect()
    }

    /// Returns the hubs and the sidecars.
    pub fn list_brokers(&self) -> Vec<Node> {
        [self.list_hubs(), self.list_sidecars()].concat()
    }

    /// Returns a random element of the nodes that `list_nodes` returns.
    pub fn choose_node(&mut self, list_nodes: fn(&Self) -> Vec<Node>) -> Node {
        let nodes = list_nodes(self);
        self.rng.choice(nodes).unwrap()
    }

    /// Gives each channel a consumer with a single connection, to one of `brokers`.
    pub fn add_consumers(&mut self, brokers: &[Node]) {
        for topic in self.shared.config.topics {
            for channel in CHANNELS {
                let subscription =
                    Subscription { broker: *self.rng.choice(brokers).unwrap(), topic, channel };
                tracing::info!(?subscription, "adding a consumer");
                let consumer = run_consumer(subscription, self.shared.clone(), self.rng.fork());
                self.processes[&Node::Consumers].enter(|| tokio::spawn(consumer));
            }
        }
    }

    /// Starts the process of `node`, unless it is running. A broker without a volume gets a new one.
    pub fn start_process(&mut self, node: Node) {
        if self.processes.contains_key(&node) {
            return;
        }
        tracing::info!(%node, "starting a process");
        let (process, disk) = (Process::new(node, self.rng.u64(..)), self.get_disk(node));
        let (shared, rng) = (&self.shared, &mut self.rng);
        shared.network.power_on(node, disk.clone());
        process.enter(|| match node {
            Node::Hub(_) | Node::Sidecar(_) => {
                self.brokers.insert(node, BrokerHandle::start(node, disk, shared, rng));
            }
            Node::Discovery(_) => {
                for ordinal in 0..MAX_HUB_COUNT {
                    tokio::spawn(run_link_loop(shared.clone(), node, ordinal, rng.fork()));
                }
            }
            Node::Consumers => {}
        });
        self.processes.insert(node, process);
    }

    /// Returns the disk of `node`.
    pub fn get_disk(&mut self, node: Node) -> FaultyDisk {
        self.get_or_create_volume(node).disk.clone()
    }

    /// Returns the current report of `broker`, if it is running.
    pub fn create_report(&self, broker: Node) -> Option<Report> {
        Some(self.processes.get(&broker)?.enter(|| self.brokers[&broker].create_report()))
    }

    /// Advances the simulation by `duration`.
    pub fn run_for(&mut self, duration: Duration) {
        let end_time = get_elapsed_time() + duration;
        while get_elapsed_time() < end_time {
            self.step();
        }
    }

    /// Advances the simulation by a random duration below 1.5 s.
    pub fn run_for_random_duration(&mut self) {
        let duration = Duration::from_millis(self.rng.u64(..1500));
        self.run_for(duration);
    }

    /// Advances the simulation until `condition` holds, and fails after [`WAIT_TIMEOUT`].
    pub fn run_until(&mut self, description: &str, condition: impl Fn(&Self) -> bool) {
        let deadline = get_elapsed_time() + WAIT_TIMEOUT;
        while !condition(self) {
            if get_elapsed_time() >= deadline {
                for report in self.brokers.keys().filter_map(|broker| self.create_report(*broker)) {
                    tracing::info!("{}", serde_json::to_string(&report).unwrap());
                }
                panic!("waited {WAIT_TIMEOUT:?} for {description}");
            }
            self.run_for(POLL_INTERVAL);
        }
    }

    /// Stops the producers, and runs until every shard is healthy and no broker has a message.
    pub fn drain(&mut self) {
        self.shared.stop_producers();
        self.run_until("all shards to be healthy", Self::are_shards_healthy);
        self.run_until("all messages to be finished", |cluster| {
            let mut reports =
                cluster.brokers.keys().filter_map(|broker| cluster.create_report(*broker));
            cluster.are_shards_healthy()
                && reports.all(|report| {
                    report.iter_brokers().all(|broker| broker.count_unfinished_messages() == 0)
                })
        });
    }

    fn get_or_create_volume(&mut self, node: Node) -> &mut Volume {
        let disk_bug = self.shared.config.disk_bug.filter(|_| matches!(node, Node::Hub(_)));
        let create_volume = || Volume {
            disk: FaultyDisk::new(self.rng.u64(..), disk_bug),
            claim_uid: self.rng.u64(..),
        };
        self.volumes.entry(node).or_insert_with(create_volume)
    }

    fn step(&mut self) {
        self.shared.network.deliver_packets();
        for (node, process) in &mut self.processes {
            if !self.paused_nodes.contains(node) {
                process.step();
            }
        }
        set_step_time(get_elapsed_time() + TICK);
        assert!(!has_panicked(), "a task has panicked");
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        run_without_trace(|| {
            self.brokers.clear();
            self.processes.clear();
        });
        self.shared.network.clear();
    }
}
