//! Simulated TCP. As with retransmission, a partition delays the bytes of a connection until it
//! ends, and never drops some of them.

mod socket;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use nsq_storage_tests::FaultyDisk;
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::node::Node;
use crate::process::get_elapsed_time;
pub use socket::Socket;

/// The packets in transit between nodes. Clones share the same state.
#[derive(Clone)]
pub struct Network(Arc<Mutex<NetworkState>>);

struct NetworkState {
    rng: Rng,
    max_latency: Duration,
    packets: Vec<Packet>,
    listeners: BTreeMap<(Node, u16), UnboundedSender<Socket>>,
    /// Pairs of source and destination.
    blocked_routes: BTreeSet<(Node, Node)>,
    offline_nodes: BTreeSet<Node>,
    /// A node sends nothing once its disk has simulated a kill, which happens during a step.
    disks: BTreeMap<Node, FaultyDisk>,
}

struct Packet {
    source: Node,
    destination: Node,
    arrival_time: Duration,
    /// Orders the packets that arrive together. The order in which they were sent would not replay,
    /// since a runtime drops its tasks in an order that depends on their process-wide ids.
    socket_id: u64,
    payload: Payload,
}

/// The receive queue of a socket. An empty segment closes the connection.
type Inbox = UnboundedSender<Vec<u8>>;

enum Payload {
    Connect { port: u16, socket: Socket },
    Data { bytes: Vec<u8>, destination_inbox: Inbox, source_inbox: Inbox },
}

impl Network {
    /// Creates a network whose latencies are from one tick to `max_latency`.
    pub fn new(rng: Rng, max_latency: Duration) -> Self {
        let (packets, listeners, blocked_routes, offline_nodes, disks) = Default::default();
        let state = NetworkState {
            rng,
            max_latency,
            packets,
            listeners,
            blocked_routes,
            offline_nodes,
            disks,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Returns the connections to `port` of `node`.
    pub fn listen(&self, node: Node, port: u16) -> UnboundedReceiver<Socket> {
        let (sender, receiver) = unbounded_channel();
        self.0.lock().listeners.insert((node, port), sender);
        receiver
    }

    /// Opens a connection. If nothing listens on `port`, the socket later reads the end of stream.
    pub fn connect(&self, source: Node, destination: Node, port: u16) -> Socket {
        let (ids, max_latency) = {
            let mut state = self.0.lock();
            ([state.rng.u64(..), state.rng.u64(..)], state.max_latency)
        };
        let [mut client, socket] =
            Socket::create_pair(self, [source, destination], ids, max_latency);
        client.send(Payload::Connect { port, socket });
        client
    }

    /// Delays the packets from `source` to `destination` until [`Self::unblock_routes`].
    pub fn block_route(&self, source: Node, destination: Node) {
        self.0.lock().blocked_routes.insert((source, destination));
    }

    /// Ends all partitions.
    pub fn unblock_routes(&self) {
        self.0.lock().blocked_routes.clear();
    }

    /// Discards the packets that `node` has sent, and makes it silent until [`Self::power_on`].
    pub fn power_off(&self, node: Node) {
        self.0.lock().offline_nodes.insert(node);
        self.extract_packets(|_, packet| packet.source == node);
    }

    /// Makes `node`, which has `disk`, reachable.
    pub fn power_on(&self, node: Node, disk: FaultyDisk) {
        let mut state = self.0.lock();
        state.offline_nodes.remove(&node);
        state.disks.insert(node, disk);
    }

    /// Delivers the packets that have arrived.
    pub fn deliver_packets(&self) {
        let now = get_elapsed_time();
        let mut packets = self.extract_packets(|state, packet| {
            packet.arrival_time <= now
                && !state.offline_nodes.contains(&packet.destination)
                && !state.blocked_routes.contains(&(packet.source, packet.destination))
        });
        packets.sort_by_key(|packet| (packet.arrival_time, packet.socket_id));
        for Packet { source, destination, socket_id, payload, .. } in packets {
            match payload {
                Payload::Connect { port, socket } => {
                    let listener = self.0.lock().listeners.get(&(destination, port)).cloned();
                    _ = listener.map(|listener| listener.send(socket).ok());
                }
                Payload::Data { bytes, destination_inbox, source_inbox } => {
                    if destination_inbox.send(bytes).is_err() && !source_inbox.is_closed() {
                        let payload = Payload::Data {
                            bytes: Vec::new(),
                            destination_inbox: source_inbox,
                            source_inbox: destination_inbox,
                        };
                        let arrival_time = now + self.0.lock().max_latency;
                        self.enqueue(Packet {
                            source: destination,
                            destination: source,
                            arrival_time,
                            socket_id,
                            payload,
                        });
                    }
                }
            }
        }
    }

    /// Discards all packets, whose sockets would keep the network alive.
    pub fn clear(&self) {
        while !self.extract_packets(|_, _| true).is_empty() {}
    }

    /// The packets are dropped without the lock, since a dropped socket sends one.
    fn extract_packets(&self, predicate: impl Fn(&NetworkState, &Packet) -> bool) -> Vec<Packet> {
        let mut state = self.0.lock();
        let mut packets = std::mem::take(&mut state.packets);
        let extracted = packets.extract_if(.., |packet| predicate(&state, packet)).collect();
        state.packets = packets;
        extracted
    }

    fn enqueue(&self, packet: Packet) {
        let mut state = self.0.lock();
        let is_close = matches!(&packet.payload, Payload::Data { bytes, .. } if bytes.is_empty());
        let is_killed = state.disks.get(&packet.source).is_some_and(FaultyDisk::is_process_killed);
        if !state.offline_nodes.contains(&packet.source) && (is_close || !is_killed) {
            state.packets.push(packet);
        }
    }
}
