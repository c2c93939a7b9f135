//! The network below outgoing links.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use futures::future::BoxFuture;
use nsq_link::{IDLE_TIMEOUT, Link, connect_tls};
use nsq_net::{Credentials, Role};
use nsq_peer::{Hello, LinkPurpose};
use tokio::time::timeout;

use crate::Broker;
use crate::config::Options;
use crate::listener::Stream;

/// Finds hubs and opens streams to them. A simulation replaces DNS and TLS here.
pub trait Connector: Send + Sync {
    /// Returns the hubs' link addresses.
    fn resolve(&self) -> BoxFuture<'_, io::Result<BTreeSet<SocketAddr>>>;

    /// Opens a stream to `address`, and verifies that its peer is a hub. It needs no timeout.
    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Stream>>;

    /// Whether a connection to `address` would reach this process.
    fn is_own_address(&self, address: SocketAddr) -> bool;
}

/// Resolves `--hubs`, and connects with mutual TLS.
pub struct TlsConnector {
    hub_names: Vec<String>,
    link_address: SocketAddr,
    credentials: Credentials,
}

impl TlsConnector {
    /// Creates the connector of a process whose link port is bound as in `options`.
    pub fn new(options: &Options, credentials: Credentials) -> Self {
        let (hub_names, link_address) =
            (options.cluster.hubs.clone(), options.cluster.link_address);
        Self { hub_names, link_address, credentials }
    }
}

impl Connector for TlsConnector {
    fn resolve(&self) -> BoxFuture<'_, io::Result<BTreeSet<SocketAddr>>> {
        Box::pin(async {
            let mut addresses = BTreeSet::new();
            for name in &self.hub_names {
                addresses.extend(nsq_net::resolve(name).await?);
            }
            Ok(addresses)
        })
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Stream>> {
        Box::pin(async move {
            Ok(Box::new(connect_tls(address, Role::Hub, &self.credentials).await?) as Stream)
        })
    }

    fn is_own_address(&self, address: SocketAddr) -> bool {
        is_listener_address(self.link_address, address)
    }
}

/// Returns the `Hello` with which `broker` opens a link for `purpose`.
pub fn create_hello(broker: &Broker, purpose: LinkPurpose) -> Hello {
    Hello::with_purpose(broker.node().name(), purpose, broker.node().ordinal())
}

/// Opens a link from `broker` to the hub at `address`.
pub async fn open_link(
    broker: &Broker,
    connector: &dyn Connector,
    address: SocketAddr,
    purpose: LinkPurpose,
) -> io::Result<Link<Stream>> {
    timeout(IDLE_TIMEOUT, async {
        Link::exchange_hello(connector.connect(address).await?, &create_hello(broker, purpose))
            .await
    })
    .await?
}

/// Whether a connection to `address` would reach this host's listener at `bound_address`.
pub(super) fn is_listener_address(bound_address: SocketAddr, address: SocketAddr) -> bool {
    address.port() == bound_address.port()
        && (address.ip() == bound_address.ip()
            || (bound_address.ip().is_unspecified() && is_local_address(address)))
}

/// Whether the IP of `address` belongs to this host, in which case the kernel selects it as the
/// source of a route to itself. Connecting a UDP socket only looks up the route, and sends nothing.
fn is_local_address(address: SocketAddr) -> bool {
    let wildcard_ip: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let find_source_address = || {
        let socket = UdpSocket::bind((wildcard_ip, 0))?;
        socket.connect(address)?;
        socket.local_addr()
    };
    find_source_address().is_ok_and(|source| source.ip() == address.ip())
}
