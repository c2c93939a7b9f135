//! The peer transport: links from brokers to hubs, and from discovery to brokers.
//!
//! A data link has a `client` end, which hands off and prefetches messages, and a `server` end
//! at a hub. The `driver` runs the I/O of both. A link from discovery is a `control` link.
//! Each data link is to one broker of a hub, which `shard_selection` determines.

mod catalog_sync;
mod client;
mod connector;
mod control;
mod control_decoder;
mod dialer;
mod driver;
mod link_rights;
mod link_set;
mod listener;
mod local_link;
mod outbox;
mod rejection;
mod remote_subscription;
mod replication_link;
mod server;
mod shard_selection;
mod store_link;
#[cfg(test)]
mod tests;
mod tunnel;

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use nsq_link::Link;
use nsq_net::Role;
use nsq_peer::LinkPurpose;

use crate::Host;
use crate::listener::Duplex;
pub use connector::Connector;
pub(crate) use connector::TlsConnector;
pub(crate) use dialer::run_broker_links;
pub use dialer::run_hub_links;
use link_rights::LinkPeer;
pub(crate) use listener::run_accept_loop;
pub(crate) use replication_link::connect_to_driver;
pub use shard_selection::run_client_link;

/// Serves an incoming link until it closes. The peer has authenticated as `peer_role`. A sidecar
/// has no identity.
pub async fn serve_link<S: Duplex + 'static>(host: Arc<Host>, link: Link<S>, peer_role: Role) {
    serve_peer(host, link, peer_role.into()).await
}

async fn serve_peer<S: Duplex + 'static>(host: Arc<Host>, link: Link<S>, link_peer: LinkPeer) {
    let (peer, peer_role) = (link.peer_name().to_owned(), link_peer.role);
    let result = match (peer_role, link.purpose()) {
        (Role::Discovery, LinkPurpose::Tunnel) => tunnel::serve_tunnel(&host, link).await,
        (_, LinkPurpose::Tunnel) => Err(create_protocol_error("only discovery may open a tunnel")),
        (Role::Discovery, _) => control::serve_discovery(&host, link).await,
        (_, LinkPurpose::Replication(_)) => {
            replication_link::pass_to_driver(&host, link, peer_role)
        }
        _ => shard_selection::serve_data_link(&host, link, link_peer).await,
    };
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::OutOfMemory) => {
            tracing::warn!(%error, peer, "closed a link")
        }
        Err(error) => tracing::debug!(%error, peer, "link disconnected"),
        Ok(()) => {}
    }
}

/// Creates the error that closes a link whose peer violated the protocol.
fn create_protocol_error(cause: impl Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("invalid peer frame: {cause}"))
}
