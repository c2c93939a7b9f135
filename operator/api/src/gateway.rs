//! The protocol of discovery's gateway, which users of member namespaces reach through the API
//! server's Service proxy. Each connection is an HTTP upgrade to a tunnel.

use serde::{Deserialize, Serialize};

use crate::names::{ClusterId, GATEWAY_PORT};

/// The value of the `Upgrade` header.
pub const TUNNEL_PROTOCOL: &str = "kube-nsq-tunnel";
/// The header with a [`TunnelRequest`] in JSON. Audit logs would record a query parameter.
pub const TUNNEL_HEADER: &str = "kube-nsq-tunnel";

/// Requests a tunnel for a user of `namespace`.
#[derive(Clone, Deserialize, Serialize)]
pub struct TunnelRequest {
    pub namespace: String,
    pub credential: Credential,
    /// The ordinal of the hub whose TCP protocol to reach, or `None` for the gateway's HTTP API.
    pub hub: Option<u32>,
}

/// A user's proof of a role in a member namespace.
#[derive(Clone, Deserialize, Serialize)]
pub enum Credential {
    /// The random UID of the sidecars' Service, which the role `view` can read. It allows only
    /// statistics, which every pod can read too.
    ServiceUid(String),
    /// The secret of an [`crate::AccessTicket`], which the role `edit` can create.
    TicketSecret(String),
}

/// An element of the gateway's response to `/stats`.
#[derive(Deserialize, Serialize)]
pub struct BrokerStats<T> {
    /// The broker, as `POD.NAMESPACE:PORT`.
    pub address: String,
    /// The broker's response, limited to the caller's topics and channels, or why there is none.
    pub response: Result<T, String>,
}

/// The response to `/can-i`.
#[derive(Debug, Deserialize, Serialize)]
pub struct Decision {
    pub allowed: bool,
    pub reason: String,
}

impl ClusterId {
    /// The name under which RBAC authorizes `services/proxy` for the gateway's port, and no other.
    pub fn gateway_proxy_name(&self) -> String {
        format!("https:{}:{}", self.lookup_service_name(), GATEWAY_PORT.number)
    }
}
