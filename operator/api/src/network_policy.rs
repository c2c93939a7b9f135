//! The part of an NsqCluster's spec that configures its NetworkPolicies.

use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use schemars::transform::transform_subschemas;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use crate::pod_template::adapt_kubernetes_schemas;

/// The settings of the generated NetworkPolicies.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkPolicySettings {
    /// Whether the operator creates NetworkPolicies that admit only the cluster's own traffic, pods
    /// of member namespaces, and the peers listed here.
    pub enabled: bool,
    /// Clients outside the member namespaces, like the list "from" of a NetworkPolicy. They also
    /// need access: Open.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = adapt_item_schema)]
    pub client_peers: Vec<NetworkPolicyPeer>,
    /// Prometheus, KEDA and whatever else reads statistics, in the same form.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = adapt_item_schema)]
    pub monitoring_peers: Vec<NetworkPolicyPeer>,
}

fn adapt_item_schema(list: &mut Schema) {
    transform_subschemas(&mut adapt_kubernetes_schemas, list);
}
