//! The links between the brokers of one hub, and from a shard to itself, through which it drains its
//! own ingress cursor.
//!
//! The ordinary client and server ends run over an in-memory pipe, so these handoffs have the same
//! sequence numbers and flush-before-ack as any other, without a socket or TLS.

use std::fmt::{self, Display};
use std::io;
use std::sync::Arc;

use nsq_catalog::Catalog;
use nsq_link::Link;
use nsq_net::Role;
use nsq_peer::LinkPurpose;

use super::connector::create_hello;
use super::link_set::maintain_links;
use super::{run_client_link, serve_link};
use crate::{Broker, Host};

/// The capacity of each direction of the pipe, in bytes: the largest read of a link.
const PIPE_CAPACITY: usize = 256 << 10;

/// A shard in this process. With a later epoch it is a new target, and is dialed at once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LocalTarget {
    shard: u32,
    epoch: u64,
}

impl Display for LocalTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "shard {} in this process", self.shard)
    }
}

/// Runs a link from `broker` to each shard that `host` leads.
pub async fn run_local_links(host: &Arc<Host>, broker: &Arc<Broker>) {
    broker.wait_for_catalog(Catalog::has_desired_state).await;
    let list_targets = || {
        let brokers = host.list_brokers();
        let leaderships = brokers.iter().filter_map(|broker| broker.leadership());
        leaderships.map(|leader| LocalTarget { shard: leader.shard, epoch: leader.epoch }).collect()
    };
    let run_link = |target: LocalTarget| run_local_link(host.clone(), broker.clone(), target.shard);
    maintain_links(broker, host.watch_shards(), list_targets, run_link).await
}

async fn run_local_link(host: Arc<Host>, broker: Arc<Broker>, shard: u32) -> io::Result<()> {
    let (client_stream, server_stream) = tokio::io::duplex(PIPE_CAPACITY);
    let hello = create_hello(&broker, LinkPurpose::Shard(shard));
    let (client_link, server_link) = tokio::try_join!(
        Link::exchange_hello(client_stream, &hello),
        Link::handshake(server_stream, broker.node().name()),
    )?;
    // The task ends when the client end closes the pipe.
    tokio::spawn(serve_link(host.clone(), server_link, Role::Hub));
    let result = run_client_link(broker, client_link, hello.purpose, &drop).await;
    // A shard that shuts down is no error, and closes soon.
    if let Some(server) = host.get_shard(shard).filter(|server| server.lifecycle().is_closing()) {
        server.lifecycle().wait_until_closed().await;
    }
    result
}
