//! Opens a link to a hub that carries one user's TCP connection.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;

use nsq_auth::Principal;
use nsq_catalog::AdminError;
use nsq_client::Stream;
use nsq_link::{IDLE_TIMEOUT, Link, connect_tls};
use nsq_net::{Credentials, Role};
use nsq_peer::{Hello, LinkPurpose, TUNNEL_VERSION, TunnelStart};
use tokio::time::timeout;

use crate::registry::BrokerRegistry;

/// Dials the hubs with discovery's certificate.
pub struct HubDialer {
    credentials: Credentials,
    local_name: String,
    registry: Arc<BrokerRegistry>,
}

impl HubDialer {
    /// Creates a dialer that identifies itself as `local_name`.
    pub fn new(
        credentials: Credentials,
        local_name: String,
        registry: Arc<BrokerRegistry>,
    ) -> Self {
        Self { credentials, local_name, registry }
    }

    /// Returns a stream on which the hub with `ordinal` serves `principal`.
    pub async fn dial(&self, ordinal: u32, principal: Principal) -> Result<Stream, AdminError> {
        let address = (self.registry.subscribe().borrow().find_live_hub(ordinal))
            .map(|hub| hub.endpoint.link_address());
        let connect = async {
            let address = address.ok_or_else(|| io::Error::other("discovery has no link to it"))?;
            timeout(IDLE_TIMEOUT, self.connect(address, principal)).await?
        };
        (connect.await).map_err(|error| {
            AdminError::Unavailable(format!("hub {ordinal} is unavailable: {error}"))
        })
    }

    async fn connect(&self, hub_address: SocketAddr, principal: Principal) -> io::Result<Stream> {
        let stream = connect_tls(hub_address, Role::Hub, &self.credentials).await?;
        let client_address = stream.get_ref().0.local_addr()?;
        let hello = Hello::with_purpose(&self.local_name, LinkPurpose::Tunnel, None);
        let mut link = Link::exchange_hello(stream, &hello).await?;
        if link.version() < TUNNEL_VERSION {
            return Err(io::Error::new(ErrorKind::Unsupported, "it has not been upgraded yet"));
        }
        link.send(&TunnelStart { principal, client_address, hub_address }).await?;
        link.receive::<()>().await?;
        // In NSQ's protocol the client sends first, so no input is buffered.
        Ok(Box::new(link.into_parts().0))
    }
}
