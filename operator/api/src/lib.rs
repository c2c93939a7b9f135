//! The custom resources of kube-nsq, and the Kubernetes names and helpers that its programs share.
//!
//! The doc comments of the resources' fields are the descriptions that `kubectl explain` shows.

mod access_ticket;
pub mod cache;
mod channel;
mod client_security;
mod cluster;
mod components;
pub mod config_map;
pub mod config_map_parts;
mod decoded;
pub mod gateway;
pub mod keys;
pub mod names;
mod network_policy;
mod pod_template;
mod quantity;
mod resources;
pub mod shards_config_map;
mod topic;
mod validation;
pub mod volume_claim;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON,
};
use kube::CustomResourceExt;

pub use access_ticket::{AccessTicket, AccessTicketSpec};
pub use channel::{Channel, ChannelSpec, ChannelStats, ChannelStatus};
pub use client_security::{Access, AuthMethod, ClientAuth, ClientTls, TlsMode};
pub use cluster::{
    ClusterStats, LogLevel, Members, NsqCluster, NsqClusterSpec, NsqClusterStatus, ShardStatus,
};
pub use components::{
    DiscoverySpec, HubService, HubsSpec, PodSettings, ServiceType, SidecarSpec, Storage,
};
pub use decoded::Decoded;
pub use network_policy::NetworkPolicySettings;
pub use pod_template::{ContainerPatch, PodMetadata, PodSpecPatch, PodTemplate};
pub use quantity::{ParseQuantityError, Quantity};
pub use resources::{ResourceList, Resources};
pub use topic::{SyncStatus, Topic, TopicSpec, TopicStats, TopicStatus};

/// The condition type that NsqCluster, Topic and Channel have.
pub const READY_CONDITION: &str = "Ready";

/// Returns the CustomResourceDefinitions of all kinds.
pub fn generate_crds() -> [CustomResourceDefinition; 4] {
    [NsqCluster::crd(), Topic::crd(), Channel::crd(), AccessTicket::crd()].map(add_default_status)
}

/// Flux's kstatus takes a resource without a status for ready, and one whose `observedGeneration`
/// differs from its generation for in progress.
fn add_default_status(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    let schemas = crd.spec.versions.iter_mut().filter_map(|version| {
        version.schema.as_mut()?.open_api_v3_schema.as_mut()?.properties.as_mut()?.get_mut("status")
    });
    for schema in schemas {
        schema.default = Some(JSON(serde_json::json!({ "observedGeneration": -1 })));
    }
    crd
}
