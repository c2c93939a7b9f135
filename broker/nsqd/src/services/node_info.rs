use anyhow::Context;
use nsq_catalog::{Catalog, parse_ordinal};

use crate::clock::Clock;
use crate::config::{Options, Role};

/// A broker's role in its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeRole {
    /// The broker has no `--role`, and belongs to no cluster.
    Unclustered,
    /// The broker hands off its messages to hubs. It runs in a client's pod, or is the local broker
    /// of a hub.
    Sidecar,
    /// The broker leads the shard `ordinal`, whichever hub it runs in.
    Hub { ordinal: u32 },
}

impl NodeRole {
    /// The shard that the broker leads.
    pub fn ordinal(self) -> Option<u32> {
        if let Self::Hub { ordinal } = self { Some(ordinal) } else { None }
    }
}

/// A broker's identity and clock. It never changes after startup.
#[derive(Clone, Debug)]
pub struct NodeInfo {
    name: String,
    hostname: String,
    broadcast_address: String,
    role: NodeRole,
    hub_ordinal: Option<u32>,
    clock: Clock,
}

impl NodeInfo {
    /// Derives the identity from `options`, with `hostname` as the default name and address.
    pub fn new(options: &Options, hostname: String, clock: Clock) -> anyhow::Result<Self> {
        let name = options.cluster.name.as_ref().unwrap_or(&hostname).clone();
        let role = match options.cluster.role {
            None => NodeRole::Unclustered,
            Some(Role::Sidecar) => NodeRole::Sidecar,
            Some(Role::Hub) => NodeRole::Hub {
                ordinal: parse_ordinal(&name).with_context(|| {
                    format!("a hub's --name must end in its ordinal, such as -0, but is {name:?}")
                })?,
            },
        };
        let broadcast_address =
            options.integration.broadcast_address.as_ref().unwrap_or(&hostname).clone();
        Ok(Self { name, hostname, broadcast_address, role, hub_ordinal: role.ordinal(), clock })
    }

    /// Returns the identity of a broker with `role` in the same process.
    pub fn with_role(&self, role: NodeRole) -> Self {
        Self { role, ..self.clone() }
    }

    /// The index in the StatefulSet of the hub that the broker runs in.
    pub fn hub_ordinal(&self) -> Option<u32> {
        self.hub_ordinal
    }

    /// The name by which other brokers and discovery identify this broker.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The host name of the machine or pod.
    pub fn hostname(&self) -> &str {
        &self.hostname
    }

    /// The address at which clients reach this broker.
    pub fn broadcast_address(&self) -> &str {
        &self.broadcast_address
    }

    /// The broker's clock.
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// The broker's role in its cluster.
    pub fn role(&self) -> NodeRole {
        self.role
    }

    /// The shard that the broker leads.
    pub fn ordinal(&self) -> Option<u32> {
        self.role.ordinal()
    }

    /// Whether the broker is a hub or a sidecar.
    pub fn is_clustered(&self) -> bool {
        self.role != NodeRole::Unclustered
    }

    /// Whether the broker runs in a hub, as a shard's broker or as the local broker.
    pub fn is_hub(&self) -> bool {
        self.hub_ordinal.is_some()
    }

    /// Whether the broker runs in a client's pod.
    pub fn is_in_client_pod(&self) -> bool {
        self.is_sidecar() && !self.is_hub()
    }

    /// Whether the broker has [`NodeRole::Sidecar`], which includes the local broker of a hub.
    pub fn is_sidecar(&self) -> bool {
        self.role == NodeRole::Sidecar
    }

    /// Whether `catalog` scales the hubs down below this shard, which must then hand off everything.
    pub fn is_decommissioning(&self, catalog: &Catalog) -> bool {
        (self.ordinal().zip(catalog.desired_hub_count()))
            .is_some_and(|(ordinal, hub_count)| ordinal >= hub_count)
    }
}

#[cfg(test)]
mod tests {
    use nsq_catalog::DesiredState;

    use super::*;
    use crate::services::fixture::parse_options;

    fn create_node(flags: &str) -> anyhow::Result<NodeInfo> {
        NodeInfo::new(&parse_options(flags), "host-7".to_owned(), Clock::system())
    }

    #[test]
    fn only_a_hub_takes_an_ordinal_from_its_name() {
        for (flags, expected) in [
            ("", NodeRole::Unclustered),
            ("--role=sidecar", NodeRole::Sidecar),
            ("--role=hub", NodeRole::Hub { ordinal: 7 }),
            ("--role=hub --name=main-2", NodeRole::Hub { ordinal: 2 }),
        ] {
            assert_eq!(create_node(flags).unwrap().role(), expected, "{flags}");
        }
        let error = create_node("--role=hub --name=main").unwrap_err();
        assert!(error.to_string().ends_with("but is \"main\""), "{error}");
    }

    #[test]
    fn hub_is_decommissioning_once_its_ordinal_reaches_the_desired_count() {
        let (node, mut catalog) = (create_node("--role=hub").unwrap(), Catalog::default());
        assert!(!node.is_decommissioning(&catalog));
        for (revision, hubs, expected) in [(1, 8, false), (2, 7, true)] {
            catalog.apply_desired_state(&DesiredState { revision, hubs, ..Default::default() });
            assert_eq!(node.is_decommissioning(&catalog), expected);
        }
    }
}
