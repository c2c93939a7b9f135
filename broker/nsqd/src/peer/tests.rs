//! Tests of a hub's link to itself, on an in-memory disk and without any listener.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use futures::future::BoxFuture;
use nsq_catalog::{CatalogKey, DesiredState};
use nsq_link::Link;
use nsq_log::Directory;
use nsq_memory::MemoryBudget;
use nsq_protocol::Bodies;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::connector::is_listener_address;
use super::{Connector, run_hub_links};
use crate::{Clock, Host, Hub, Options, SingleReplicaGate, Stream};

/// Every connection reaches a mock that completes the handshake as `peer_name` and disconnects.
struct RecordingConnector {
    link_address: SocketAddr,
    hub_addresses: BTreeSet<SocketAddr>,
    peer_name: &'static str,
    attempts: Mutex<Vec<String>>,
}

impl Connector for RecordingConnector {
    fn resolve(&self) -> BoxFuture<'_, io::Result<BTreeSet<SocketAddr>>> {
        Box::pin(async { Ok(self.hub_addresses.clone()) })
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Stream>> {
        self.attempts.lock().push(address.to_string());
        let (local_stream, peer_stream) = tokio::io::duplex(1024);
        tokio::spawn(futures::FutureExt::map(Link::handshake(peer_stream, self.peer_name), drop));
        Box::pin(async { Ok(Box::new(local_stream) as Stream) })
    }

    fn is_own_address(&self, address: SocketAddr) -> bool {
        is_listener_address(self.link_address, address)
    }
}

fn create_connector(
    link_address: &str,
    hub_addresses: &[&str],
    peer_name: &'static str,
) -> Arc<RecordingConnector> {
    Arc::new(RecordingConnector {
        link_address: link_address.parse().unwrap(),
        hub_addresses: hub_addresses.iter().map(|address| address.parse().unwrap()).collect(),
        peer_name,
        attempts: Mutex::default(),
    })
}

fn open_host() -> Arc<Host> {
    let command_line = "nsqd --role=hub --name=hub-0 --hubs=none --link-credentials=none";
    let options = Options::parse_from(command_line.split_whitespace());
    let clock = Clock::new(|| Duration::from_secs(1_800_000_000));
    Host::open(options, Directory::in_memory(), clock, Arc::new(MemoryBudget::unlimited()), 0)
        .unwrap()
}

/// Runs the dialer of a hub for 50 s, and returns the address of each connection attempt.
async fn record_dial_attempts(connector: Arc<RecordingConnector>) -> Vec<String> {
    let links = run_hub_links(open_host(), connector.clone());
    timeout(Duration::from_secs(50), links).await.unwrap_err();
    connector.attempts.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn hub_drains_its_ingress_cursor_in_process() {
    let hub = Hub::new(open_host(), create_connector("127.0.0.1:4153", &[], "")).unwrap();
    hub.replication().set_started_shards([0].into());
    hub.open_shard(0, 1, Directory::in_memory(), Arc::new(SingleReplicaGate)).await.unwrap();
    let broker = hub.front();
    broker.catalog().create_all([CatalogKey::for_channel("t", "c")]);
    let topic = broker.catalog().get_or_create_topic("t").unwrap();
    // In total, more than the pipe holds.
    let body = [&10_000_u32.to_be_bytes()[..], &[b'x'; 10_000]].concat();
    topic.with_topic(|topic, now| topic.publish(&[Bodies(&body.repeat(100))], 0, now).unwrap());
    let get_depths = || {
        let stats = topic.collect_stats().unwrap();
        (stats.depth, stats.channels[0].depth)
    };
    sleep(Duration::from_secs(10)).await;
    assert_eq!(get_depths(), (100, 0), "a hub without the desired state does not fan out");

    let desired_state = DesiredState { revision: 1, hubs: 1, ..Default::default() };
    hub.host().apply_desired_state(Arc::new(desired_state)).await;
    sleep(Duration::from_secs(10)).await;
    assert_eq!(get_depths(), (0, 100));
    assert_eq!(broker.peers().hub_link_count(), 1);

    hub.drain_shard(0).await;
    assert_eq!(broker.peers().hub_link_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn hub_never_dials_its_own_address() {
    for (link_address, other_address) in
        [("127.0.0.1:4153", "127.0.0.2:4153"), ("0.0.0.0:4153", "127.0.0.1:4154")]
    {
        let connector = create_connector(link_address, &["127.0.0.1:4153", other_address], "hub-1");
        let attempts = record_dial_attempts(connector).await;
        assert!(attempts.len() > 1);
        assert!(attempts.iter().all(|address| address == other_address), "{attempts:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn hub_backs_off_from_an_address_that_forwards_to_itself() {
    let connector = create_connector("0.0.0.0:4153", &["127.0.0.1:4154"], "hub-0");
    assert_eq!(record_dial_attempts(connector).await, ["127.0.0.1:4154"]);
}
