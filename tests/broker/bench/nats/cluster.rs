//! Runs nats-server: one process for NATS core, or a JetStream cluster of three.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use nsq_broker_tests::{WAIT_TIMEOUT, find_unused_address, wait_for};
use nsq_load::{Generator, MAX_RDY_COUNT, Workload, format_channel_name, format_topic_name};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Nats, REPLY_PREFIX};
use crate::cloud::Environment;
use crate::server::Server;

const REPLICA_COUNT: usize = 3;
/// JetStream does not respond while it has no leader.
const API_TIMEOUT: Duration = Duration::from_millis(300);

/// The running servers.
pub struct NatsCluster {
    nodes: Vec<Node>,
    protocol: Nats,
}

/// A nats-server process, killed on drop.
struct Node {
    child: Child,
    client_address: SocketAddr,
    _directory: TempDir,
}

impl NatsCluster {
    /// Starts `program` as `server`, on unused loopback ports. In the cloud, the routes and the
    /// clients' connections are delayed, as both cross the network.
    pub fn start(program: &Path, server: Server, environment: Environment) -> Self {
        let protocol = Nats { is_jetstream: server != Server::Nats };
        if !protocol.is_jetstream {
            return Self { nodes: vec![Node::start(program, "", environment)], protocol };
        }
        let listen_addresses = [(); REPLICA_COUNT].map(|()| find_unused_address());
        let route_addresses = listen_addresses.map(|address| environment.expose_address(address));
        let sync = if server == Server::JetStreamFsync { ", sync_interval: always" } else { "" };
        let start_node = |index: usize| {
            let (listen, advertise) = (listen_addresses[index], route_addresses[index]);
            let routes = route_addresses.iter().filter(|address| **address != advertise);
            let routes = Vec::from_iter(routes.map(|address| format!("nats://{address}")));
            let config = format!(
                "server_name: '{index}'\njetstream: {{store_dir: data{sync}}}\n\
                 cluster: {{name: main, listen: '{listen}', advertise: '{advertise}', routes: {routes:?}}}\n"
            );
            Node::start(program, &config, environment)
        };
        Self { nodes: (0..REPLICA_COUNT).map(start_node).collect(), protocol }
    }

    /// Returns the process ids.
    pub fn pids(&self) -> Vec<u32> {
        self.nodes.iter().map(|node| node.child.id()).collect()
    }

    /// Returns a generator with its producers and consumers connected, each to its leader, which
    /// is JetStream's shortest path. Each producer has a subject, so that it gets only its own
    /// acknowledgements.
    pub fn create_generator(&self, workload: Workload) -> Generator<Nats> {
        let generator = Generator::new(self.protocol, Workload { producers: 1, ..workload });
        let (mut generator, stream) = (generator.unwrap(), format_topic_name(0));
        let subjects = Vec::from_iter((0..workload.producers).map(format_topic_name));
        let config = json!({
            "name": stream, "subjects": subjects, "storage": "file", "num_replicas": REPLICA_COUNT,
        });
        let leader = self.create_asset(&format!("STREAM.CREATE.{stream}"), &config);
        for subject in &subjects {
            let open = || Ok(leader.subscribe(&format!("{REPLY_PREFIX}{subject}")).into_inner());
            generator.add_topic(subject, open).unwrap();
        }
        for index in 0..workload.channels {
            let channel = format_channel_name(index);
            let config = json!({
                "durable_name": channel, "deliver_subject": channel,
                "ack_policy": "explicit", "max_ack_pending": MAX_RDY_COUNT,
            });
            let leader = self.create_asset(
                &format!("CONSUMER.DURABLE.CREATE.{stream}.{channel}"),
                &json!({ "stream_name": stream, "config": config }),
            );
            let subject = if self.protocol.is_jetstream { &channel } else { &stream };
            generator.add_consumer(0, index, leader.subscribe(subject).into_inner()).unwrap();
        }
        generator
    }

    /// Creates a JetStream stream or consumer, and returns its leader.
    fn create_asset(&self, call: &str, request: &Value) -> &Node {
        if !self.protocol.is_jetstream {
            return &self.nodes[0];
        }
        let request = request.to_string();
        wait_for(&format!("JetStream to accept {call}"), || {
            let mut socket = self.nodes[0].subscribe("api");
            socket.get_ref().set_read_timeout(Some(API_TIMEOUT)).unwrap();
            write!(socket.get_mut(), "PUB $JS.API.{call} api {}\r\n{request}\r\n", request.len())
                .unwrap();
            let line = socket.lines().map_while(Result::ok).find(|line| line.starts_with('{'))?;
            let cluster = serde_json::from_str::<Value>(&line).unwrap()["cluster"].take();
            assert!(
                cluster.is_null() || cluster["replicas"][REPLICA_COUNT - 2].is_object(),
                "{line}"
            );
            self.nodes.get(cluster["leader"].as_str()?.parse::<usize>().ok()?)
        })
    }
}

impl Node {
    fn start(program: &Path, config: &str, environment: Environment) -> Self {
        let (directory, address) = (tempfile::tempdir().unwrap(), find_unused_address());
        let log_path = directory.path().join("log");
        // By default it drops a subscriber that is 64 MB behind.
        let config = format!("listen: '{address}'\nmax_pending: 1GB\n{config}");
        fs::write(directory.path().join("config"), config).unwrap();
        let child = Command::new("env")
            .args(environment.build_wrapper())
            .arg(program.canonicalize().unwrap_or_else(|error| panic!("{program:?}: {error}")))
            .args(["-c", "config"])
            .current_dir(&directory)
            .stderr(File::create(&log_path).unwrap())
            .spawn()
            .unwrap();
        let client_address = environment.expose_address(address);
        let node = Self { child, client_address, _directory: directory };
        wait_for("nats-server to listen", || {
            fs::read_to_string(&log_path).unwrap().find("Server is ready")
        });
        node
    }

    fn subscribe(&self, subject: &str) -> BufReader<TcpStream> {
        let mut socket = TcpStream::connect(self.client_address).unwrap();
        socket.set_nodelay(true).and(socket.set_read_timeout(Some(WAIT_TIMEOUT))).unwrap();
        write!(socket, "CONNECT {{\"verbose\":false}}\r\nSUB {subject} 1\r\nPING\r\n").unwrap();
        let mut socket = BufReader::new(socket);
        assert!(
            (&mut socket).lines().any(|line| line.unwrap() == "PONG"),
            "nats-server did not respond to PING"
        );
        socket
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // Both fail only for a child that is already gone.
        let _ = (self.child.kill(), self.child.wait());
    }
}
