//! Finds the brokers that should report, but do not.

use nsq_diagnosis::UnreachableBroker;

use super::{ClusterState, ConnectionState};
use crate::endpoints::PodState;

impl ClusterState {
    /// Returns the desired hubs without a link, and the sidecars whose link has failed. A sidecar
    /// that refuses connections is starting or stopping, which its pod's status shows.
    pub fn list_unreachable_brokers(&self) -> Vec<UnreachableBroker> {
        let ordinals =
            (0..self.desired_state.hubs).filter(|hub| self.find_live_hub(*hub).is_none());
        let hubs = ordinals.map(|ordinal| UnreachableBroker {
            name: self.id.hub_pod_name(ordinal),
            namespace: Some(self.id.namespace.clone()),
            is_hub: true,
            cause: "discovery has no link to it".to_owned(),
        });
        let sidecars = self.brokers.iter().filter(|(endpoint, broker)| {
            !endpoint.is_hub()
                && broker.pod_state == PodState::Active
                && matches!(broker.connection, ConnectionState::Unreachable)
        });
        let sidecars = sidecars.map(|(endpoint, _)| UnreachableBroker {
            name: endpoint.pod_name.clone(),
            namespace: Some(endpoint.namespace.clone()),
            is_hub: false,
            cause: "discovery's link to its port 4153 has failed".to_owned(),
        });
        hubs.chain(sidecars).collect()
    }
}
