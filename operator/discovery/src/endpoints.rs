//! Extracts the brokers' endpoints from EndpointSlices.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use nsq_api::names::{ClusterId, LINK_PORT};

/// The label that names an EndpointSlice's Service.
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

/// Whether a broker is a hub or a sidecar.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BrokerRole {
    Hub,
    Sidecar,
}

/// Whether a broker's pod is being deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodState {
    #[default]
    Active,
    Terminating,
}

/// A pod that runs a broker. Hubs sort before sidecars.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub role: BrokerRole,
    pub pod_name: String,
    pub namespace: String,
    pub address: IpAddr,
    pub node_name: Option<String>,
}

impl Endpoint {
    /// Whether the broker is a hub.
    pub fn is_hub(&self) -> bool {
        self.role == BrokerRole::Hub
    }

    /// Whether the broker is the hub with `ordinal`.
    pub fn has_hub_ordinal(&self, ordinal: u32) -> bool {
        self.parse_hub_ordinal() == Some(ordinal)
    }

    /// Returns the broker's ordinal, if it is a hub.
    pub fn parse_hub_ordinal(&self) -> Option<u32> {
        nsq_catalog::parse_ordinal(&self.pod_name).filter(|_| self.is_hub())
    }

    /// The address on which the broker accepts links.
    pub fn link_address(&self) -> SocketAddr {
        SocketAddr::new(self.address, LINK_PORT.number)
    }
}

/// Returns the brokers in `slice`, except pods in `finished_uids`. Readiness is ignored, because
/// the sidecar of an unready application stores messages too.
pub fn parse_slice(
    slice: &EndpointSlice,
    id: &ClusterId,
    finished_uids: &HashSet<String>,
) -> Vec<(Endpoint, PodState)> {
    let is_hub_slice = slice.labels().get(SERVICE_NAME_LABEL) == Some(&id.hubs_service_name());
    let brokers = slice.endpoints.iter().filter_map(|entry| {
        let target = entry.target_ref.as_ref()?;
        if target.uid.as_ref().is_some_and(|uid| finished_uids.contains(uid)) {
            return None;
        }
        let endpoint = Endpoint {
            role: if is_hub_slice { BrokerRole::Hub } else { BrokerRole::Sidecar },
            pod_name: target.name.clone()?,
            namespace: slice.namespace().unwrap_or_default(),
            address: entry.addresses.first()?.parse().ok()?,
            node_name: entry.node_name.clone(),
        };
        let is_terminating = entry
            .conditions
            .as_ref()
            .is_some_and(|conditions| conditions.terminating == Some(true));
        Some((endpoint, if is_terminating { PodState::Terminating } else { PodState::Active }))
    });
    brokers.collect()
}

/// Keeps one endpoint per pod, preferring IPv4. A pod is in two slices while they are rebalanced,
/// or if its Service is dual-stack. A duplicate would be counted twice, and connected to twice.
pub fn deduplicate_endpoints(listed: Vec<(Endpoint, PodState)>) -> BTreeMap<Endpoint, PodState> {
    let get_pod_key = |endpoint: &Endpoint| (endpoint.namespace.clone(), endpoint.pod_name.clone());
    let ipv4_pods: HashSet<_> = listed
        .iter()
        .filter(|(endpoint, _)| endpoint.address.is_ipv4())
        .map(|(endpoint, _)| get_pod_key(endpoint))
        .collect();
    let mut endpoints = BTreeMap::new();
    for (endpoint, pod_state) in listed {
        if endpoint.address.is_ipv4() || !ipv4_pods.contains(&get_pod_key(&endpoint)) {
            let merged_state = endpoints.entry(endpoint).or_default();
            *merged_state = pod_state.max(*merged_state);
        }
    }
    endpoints
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::PodState::{Active, Terminating};
    use super::*;

    impl Endpoint {
        /// Creates a hub if `pod_name` starts with `main-hub-`, and otherwise a sidecar.
        pub fn example(pod_name: &str, address: &str) -> Self {
            let is_hub = pod_name.starts_with("main-hub-");
            Self {
                role: if is_hub { BrokerRole::Hub } else { BrokerRole::Sidecar },
                pod_name: pod_name.to_owned(),
                namespace: String::new(),
                address: address.parse().unwrap(),
                node_name: None,
            }
        }
    }

    fn parse_example_slice(service: &str) -> Vec<(Endpoint, PodState)> {
        let slice = json!({
            "metadata": { "labels": { SERVICE_NAME_LABEL: service } },
            "addressType": "IPv6",
            "endpoints": [{
                "addresses": ["fd00::1"],
                "conditions": { "ready": false, "terminating": true },
                "targetRef": { "name": "app", "uid": "running" },
            }, {
                "addresses": ["fd00::2"],
                "conditions": { "ready": true, "serving": false },
                "targetRef": { "name": "job", "uid": "finished" },
            }],
        });
        let id = ClusterId { namespace: "shop".to_owned(), name: "main".to_owned() };
        parse_slice(&serde_json::from_value(slice).unwrap(), &id, &["finished".to_owned()].into())
    }

    #[test]
    fn pod_in_several_slices_is_one_broker() {
        let (dual_stack, ipv6) =
            (Endpoint::example("dual", "10.0.0.1"), Endpoint::example("ipv6", "fd00::2"));
        let listed = vec![
            (Endpoint::example("dual", "fd00::1"), Active),
            (dual_stack.clone(), Terminating),
            (dual_stack.clone(), Active),
            (ipv6.clone(), Active),
        ];
        assert_eq!(
            deduplicate_endpoints(listed),
            [(dual_stack, Terminating), (ipv6, Active)].into()
        );
    }

    #[test]
    fn lists_unready_and_terminating_pods_but_not_finished_ones() {
        assert_eq!(
            parse_example_slice("main-sidecars"),
            [(Endpoint::example("app", "fd00::1"), Terminating)]
        );
        assert!(parse_example_slice("main-hubs")[0].0.is_hub());
    }
}
