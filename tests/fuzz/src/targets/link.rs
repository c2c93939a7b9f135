//! The input's parts are link frames without length prefixes. For any content, the broker sends
//! only complete frames and continues to serve its clients.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures::future::{BoxFuture, pending};
use nsq_catalog::DesiredState;
use nsq_link::Link;
use nsq_log::Directory;
use nsq_net::Role;
use nsq_peer::LinkPurpose;
use nsq_protocol::frame;
use nsqd::peer::Connector;
use nsqd::{Broker, Hub, Options, SingleReplicaGate, Stream};
use tokio::io::DuplexStream;

use crate::broker::{Peer, parse_frames, parse_options, with_broker, with_host};
use crate::input::{add_length_prefix, split_parts, take_length_prefixed};

const LINK_FLAGS: &str = "--hubs=none --link-credentials=none";

static HUB_OPTIONS: LazyLock<Options> =
    LazyLock::new(|| parse_options(&format!("--role=hub --name=hub-0 {LINK_FLAGS}")));
static SIDECAR_OPTIONS: LazyLock<Options> =
    LazyLock::new(|| parse_options(&format!("--role=sidecar --name=pod {LINK_FLAGS}")));

/// A network in which no other hub responds.
struct NoNetwork;

impl Connector for NoNetwork {
    fn resolve(&self) -> BoxFuture<'_, io::Result<BTreeSet<SocketAddr>>> {
        Box::pin(pending())
    }

    fn connect(&self, _: SocketAddr) -> BoxFuture<'_, io::Result<Stream>> {
        Box::pin(pending())
    }

    fn is_own_address(&self, _: SocketAddr) -> bool {
        false
    }
}

/// Sends the frames to a hub, as a sidecar or as another hub.
pub fn check_hub(input: &[u8]) {
    with_host(&HUB_OPTIONS, async |host| {
        let hub = Hub::new(host.clone(), Arc::new(NoNetwork)).unwrap();
        hub.replication().set_started_shards([0].into());
        hub.open_shard(0, 1, Directory::in_memory(), Arc::new(SingleReplicaGate)).await.unwrap();
        let broker = host.front();
        host.apply_desired_state(Arc::new(DesiredState {
            revision: 1,
            hubs: 2,
            ..DesiredState::default()
        }))
        .await;
        let role = if input.len().is_multiple_of(2) { Role::Sidecar } else { Role::Hub };
        exchange_frames(&broker, input, |link| nsqd::peer::serve_link(host.clone(), link, role))
            .await;
    });
}

/// Sends the frames to a sidecar, as its hub.
pub fn check_sidecar(input: &[u8]) {
    with_broker(&SIDECAR_OPTIONS, async |broker| {
        exchange_frames(&broker, input, |link| {
            nsqd::peer::run_client_link(broker.clone(), link, LinkPurpose::Front, &drop)
        })
        .await;
    });
}

async fn exchange_frames<F: Future<Output: Send> + Send + 'static>(
    broker: &Arc<Broker>,
    input: &[u8],
    run_link: impl FnOnce(Link<DuplexStream>) -> F,
) {
    let mut client = Peer::connect_client(broker).await;
    let mut client_output = client.exchange(b"SUB t c\nRDY 2\nMPUB t\n\0\0\0\x01\0\0\0\x03").await;
    client_output.extend(client.exchange(&add_length_prefix(b"m").repeat(3)).await);

    let (mut peer, stream) = Peer::new();
    peer.exchange(&add_length_prefix(br#"{"version":2,"newest":2,"name":"hub-1"}"#)).await;
    let link = tokio::spawn(run_link(Link::handshake(stream, "local").await.unwrap()));
    let mut response = Vec::new();
    for frame in split_parts(input) {
        response.extend(peer.exchange(&add_length_prefix(frame)).await);
    }
    tokio::time::sleep(Duration::from_millis(1500)).await;
    response.extend(peer.exchange(b"").await);
    let mut rest = &response[..];
    while take_length_prefixed(&mut rest).is_some() {}
    assert_eq!(rest, [0; 0], "the broker sent an incomplete frame");
    drop(peer);
    link.await.unwrap();

    parse_frames(&[client_output, client.exchange(b"").await].concat());
    let response = Peer::connect_client(broker).await.exchange(b"SUB unused-topic c\n").await;
    assert_eq!(parse_frames(&response), [(frame::RESPONSE, frame::OK)]);
}
