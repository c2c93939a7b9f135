use std::fmt::{self, Display};
use std::net::SocketAddr;

use nsq_protocol::LINK_PORT;

/// A simulated machine, which runs at most one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node {
    Hub(u32),
    /// A sidecar and its pod's producers.
    Sidecar(u32),
    Discovery(u32),
    /// All consumers. No fault affects it, so it also reaches a hub that is cut off from the others.
    Consumers,
}

impl Node {
    /// Returns the link address of the hub `ordinal`.
    pub fn get_hub_address(ordinal: u32) -> SocketAddr {
        (ordinal.to_be_bytes().map(|byte| byte + 10), LINK_PORT).into()
    }
}

impl Display for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Hub(ordinal) => write!(formatter, "hub-{ordinal}"),
            Self::Sidecar(ordinal) => write!(formatter, "pod-{ordinal}"),
            Self::Discovery(ordinal) => write!(formatter, "discovery-{ordinal}"),
            Self::Consumers => write!(formatter, "consumers"),
        }
    }
}
