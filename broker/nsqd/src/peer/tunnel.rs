//! A hub's end of a tunnel, over which discovery relays a user's TCP connection.

use std::io::{self, ErrorKind};

use nsq_link::{IDLE_TIMEOUT, Link};
use nsq_net::SocketAddrs;
use nsq_peer::TunnelStart;
use tokio::time::timeout;

use crate::listener::Duplex;
use crate::{Host, tcp};

/// Serves NSQ's TCP protocol on `link`, which must be from discovery, until the client disconnects.
pub async fn serve_tunnel<S: Duplex + 'static>(host: &Host, mut link: Link<S>) -> io::Result<()> {
    let start: TunnelStart = timeout(IDLE_TIMEOUT, link.receive()).await??;
    if !host.shared().node.is_hub() || host.is_draining() {
        return Err(io::Error::new(ErrorKind::ConnectionRefused, "this broker accepts no tunnel"));
    }
    link.send(&()).await?;
    // Discovery sends nothing before that response, so no input is buffered.
    let (stream, _) = link.into_parts();
    let addresses = SocketAddrs { local: start.hub_address, remote: start.client_address };
    tcp::serve_tunnel(host, Box::new(stream), addresses, start.principal).await;
    Ok(())
}
