//! Hubs, sidecars and clients in one process, on in-memory disks and pipes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use futures::future::BoxFuture;
use nsq_catalog::{DeclaredTopic, DesiredState, Home};
use nsq_link::Link;
use nsq_log::Directory;
use nsq_memory::MemoryBudget;
use nsq_net::{Role, SocketAddrs};
use nsq_protocol::frame;
use nsq_queue::{NEVER, Nanos};
use nsq_settings::{Acks, TopicSettings};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::peer::{Connector, run_hub_links, serve_link};
use crate::{Clock, CommitGate, Host, Hub, LeadershipLost, Options, Stream, tcp};

/// The hubs, each at the port with its ordinal. No socket has these addresses.
#[derive(Default)]
pub struct Network(Mutex<BTreeMap<SocketAddr, Arc<Host>>>);

impl Connector for Network {
    fn resolve(&self) -> BoxFuture<'_, io::Result<BTreeSet<SocketAddr>>> {
        Box::pin(async { Ok(self.0.lock().keys().copied().collect()) })
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Stream>> {
        let (host, (client_stream, server_stream)) =
            (self.0.lock()[&address].clone(), duplex(1 << 16));
        tokio::spawn(async move {
            if let Ok(link) = Link::handshake(server_stream, host.shared().node.name()).await {
                let is_hub = link.peer_name().starts_with("hub");
                serve_link(host, link, if is_hub { Role::Hub } else { Role::Sidecar }).await;
            }
        });
        Box::pin(async { Ok(Box::new(client_stream) as Stream) })
    }

    fn is_own_address(&self, _: SocketAddr) -> bool {
        false
    }
}

impl Network {
    /// Starts two hubs that lead no shard, with topic `t` and its channel `c`.
    pub fn start_hubs(acks: Acks, home: Option<u32>) -> (Arc<Self>, [Arc<Hub>; 2]) {
        let topic = DeclaredTopic {
            settings: Some(TopicSettings { acks: Some(acks), ..TopicSettings::default() }),
            channels: [("c".to_owned(), Default::default())].into(),
            home: home.map(|hub| Home { hub, moving_from: None }),
            ..Default::default()
        };
        let topics = [("t".to_owned(), topic)].into();
        let state = Arc::new(DesiredState { revision: 1, hubs: 2, topics, ..Default::default() });
        let network = Arc::<Self>::default();
        let hubs = [0, 1].map(|ordinal| {
            let host = network
                .start_host(&format!("--role=hub --name=hub-{ordinal}"), MemoryBudget::unlimited());
            futures::FutureExt::now_or_never(host.apply_desired_state(state.clone())).unwrap();
            network.0.lock().insert(([127, 0, 0, 1], ordinal).into(), host.clone());
            Hub::new(host, network.clone()).unwrap()
        });
        (network, hubs)
    }

    pub fn start_sidecar(self: &Arc<Self>) -> Arc<Host> {
        self.start_sidecar_with_memory(MemoryBudget::unlimited())
    }

    pub fn start_sidecar_with_memory(self: &Arc<Self>, memory: MemoryBudget) -> Arc<Host> {
        self.start_host("--role=sidecar --name=pod --termination-log=/nonexistent", memory)
    }

    fn start_host(self: &Arc<Self>, flags: &str, memory: MemoryBudget) -> Arc<Host> {
        let command_line = format!("nsqd --hubs=none --link-credentials=none {flags}");
        let options = Options::parse_from(command_line.split_whitespace());
        let clock = Clock::new(|| Duration::from_secs(1_800_000_000));
        let (memory, seed) = (Arc::new(memory), crc32fast::hash(flags.as_bytes()));
        let host = Host::open(options, Directory::in_memory(), clock, memory, seed.into()).unwrap();
        tokio::spawn(run_hub_links(host.clone(), self.clone()));
        host
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GateState {
    Committing,
    /// Nothing commits, and the leader has not noticed.
    Stalled,
    NoQuorum,
}

/// A gate whose state the test sets.
#[derive(Debug)]
pub struct MockGate(pub watch::Sender<GateState>);

impl CommitGate for MockGate {
    fn request_commit(&self) -> BoxFuture<'static, Result<(), LeadershipLost>> {
        let mut state = self.0.subscribe();
        Box::pin(async move {
            let result = state.wait_for(|state| *state == GateState::Committing).await;
            result.map(drop).map_err(|_| LeadershipLost)
        })
    }

    fn request_replication(&self) -> Option<BoxFuture<'static, Result<(), LeadershipLost>>> {
        None
    }

    fn has_quorum(&self) -> bool {
        *self.0.borrow() != GateState::NoQuorum
    }

    fn lease_expiry_time(&self) -> Nanos {
        NEVER
    }
}

/// Opens `shard` at `hub` with a gate that commits.
pub async fn open_shard(hub: &Hub, shard: u32, epoch: u64, directory: &Directory) -> Arc<MockGate> {
    let gate = Arc::new(MockGate(watch::Sender::new(GateState::Committing)));
    hub.replication().set_started_shards([shard].into());
    hub.open_shard(shard, epoch, directory.clone(), gate.clone()).await.unwrap();
    gate
}

/// Counts the messages of topic `t` that are queued in all brokers of `host`.
pub fn count_queued(host: &Host) -> u64 {
    let topics = host.iter_topic_stats(Some("t"), false);
    topics.map(|topic| topic.stats.depth + topic.channels[0].stats.depth).sum()
}

/// A connection to the front broker of a process.
pub struct Client(DuplexStream);

impl Client {
    pub async fn connect(host: &Host) -> Self {
        let (mut client_stream, server_stream) = duplex(1 << 16);
        tokio::spawn(tcp::serve_front(host, Box::new(server_stream), SocketAddrs::LOOPBACK));
        client_stream.write_all(nsq_protocol::MAGIC).await.unwrap();
        Self(client_stream)
    }

    /// Publishes `number` to topic `t`, and returns the response.
    pub async fn publish(&mut self, number: u8) -> String {
        self.0.write_all(&[b"PUB t\n\0\0\0\x01", &[number][..]].concat()).await.unwrap();
        String::from_utf8(self.read_frame().await.unwrap().1).unwrap()
    }

    /// Finishes the messages of channel `c` until none arrives for 5 s, and returns their numbers.
    pub async fn consume(self) -> Vec<u8> {
        self.consume_with_delay(Duration::ZERO).await
    }

    /// Like [`Self::consume`], with a handler that takes `delay` for each of up to 10 messages in flight.
    pub async fn consume_with_delay(mut self, delay: Duration) -> Vec<u8> {
        self.0.write_all(b"SUB t c\nRDY 10\n").await.unwrap();
        let mut numbers = Vec::new();
        while let Ok(result) = timeout(Duration::from_secs(5), self.read_frame()).await {
            if let (frame::MESSAGE, data) = result.unwrap() {
                sleep(delay).await;
                self.0.write_all(&[b"FIN ", &data[10..26], b"\n"].concat()).await.unwrap();
                numbers.push(data[26]);
            }
        }
        numbers
    }

    /// Subscribes to channel `c`, and returns once it has a message in flight.
    pub async fn receive_message(&mut self) {
        self.0.write_all(b"SUB t c\nRDY 1\n").await.unwrap();
        while self.read_frame().await.unwrap().0 != frame::MESSAGE {}
    }

    /// Returns the type and data of the next frame.
    pub async fn read_frame(&mut self) -> io::Result<(u32, Vec<u8>)> {
        let (len, frame_type) = (self.0.read_u32().await?, self.0.read_u32().await?);
        let mut data = vec![0; len as usize - 4];
        self.0.read_exact(&mut data).await?;
        Ok((frame_type, data))
    }
}
