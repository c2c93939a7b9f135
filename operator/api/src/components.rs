//! The parts of an NsqCluster's spec that configure hubs, discovery and sidecars.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;
use nsq_settings::is_default;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::names::{BROKER_CONTAINER, DISCOVERY_CONTAINER};
use crate::pod_template::{PodTemplate, require_container_name};
use crate::validation::{require_immutable, require_range};
use crate::{Quantity, Resources};

/// The settings of the hubs.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [require_range("diskLimit", "16Mi", "1000Ti")]))]
#[serde(default, rename_all = "camelCase")]
pub struct HubsSpec {
    /// The number of hubs. On a scale-down, each hub is drained before it is removed.
    #[schemars(range(min = 1, max = 64))]
    pub replicas: i32,
    /// The number of hubs that store each message. Defaults to 3, and is capped at replicas.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 64))]
    pub replication_factor: Option<i32>,
    /// The persistent volume of each hub.
    pub storage: Storage,
    /// The disk usage at which a hub rejects messages. Defaults to 90% of storage.size, and must
    /// not exceed that size. A hub whose volume is smaller uses 90% of its volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_limit: Option<Quantity>,
    /// The number of worker threads per hub. Defaults to one less than its CPU limit, or else than
    /// the node's cores, from 1 to 16.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 64))]
    pub threads: Option<i32>,
    /// The Service that load-balances over the hubs. It has the cluster's name.
    pub service: HubService,
    /// Labels, annotations, scheduling, security contexts and environment variables, in the form of
    /// a pod template. It is merged into the operator's, whose container is named nsqd.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(transform = require_container_name(BROKER_CONTAINER))]
    pub pod_template: PodTemplate,
    #[serde(flatten)]
    pub pod: PodSettings,
}

/// A hub's PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    require_range("size", "64Mi", "1000Ti"),
    require_immutable("storageClassName")
]))]
#[serde(default, rename_all = "camelCase")]
pub struct Storage {
    /// The size of each volume. If it is raised, the operator expands the volumes, or else replaces
    /// one at a time. It cannot be lowered.
    pub size: Quantity,
    /// The StorageClass name. If unset, the default StorageClass is used. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub storage_class_name: Option<String>,
}

/// The settings of the hubs' client Service.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct HubService {
    /// The Service type. NodePort and LoadBalancer expose the hubs to clients outside Kubernetes.
    #[serde(rename = "type")]
    pub kind: ServiceType,
    /// Annotations for the Service, such as those that make a load balancer internal.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

/// The type of a Kubernetes Service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
}

/// The settings of the discovery pods.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DiscoverySpec {
    /// The number of discovery pods.
    #[schemars(range(min = 1, max = 16))]
    pub replicas: i32,
    /// Labels, annotations, scheduling, security contexts and environment variables, in the form of
    /// a pod template. It is merged into the operator's, whose container is named discovery.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(transform = require_container_name(DISCOVERY_CONTAINER))]
    pub pod_template: PodTemplate,
    #[serde(flatten)]
    pub pod: PodSettings,
}

/// The pod settings that hubs and discovery share.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSettings {
    /// CPU and memory for each pod. Unset values have defaults.
    pub resources: Resources,
    /// Labels that a node must have.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// The taints that the pods tolerate.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// The pods' PriorityClass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
    /// Annotations for the pods.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pod_annotations: BTreeMap<String, String>,
}

/// The settings of the sidecars.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    require_range("diskLimit", SidecarSpec::MIN_DISK_LIMIT, SidecarSpec::MAX_DISK_LIMIT)
]))]
#[serde(default, rename_all = "camelCase")]
pub struct SidecarSpec {
    /// CPU and memory for each sidecar. Unset values have defaults.
    pub resources: Resources,
    /// The disk usage at which a sidecar rejects messages.
    pub disk_limit: Quantity,
}

impl SidecarSpec {
    /// The lowest valid `disk_limit`.
    pub const MIN_DISK_LIMIT: &str = "16Mi";
    /// The highest valid `disk_limit`.
    pub const MAX_DISK_LIMIT: &str = "1Ti";
}

impl HubsSpec {
    /// Returns the number of hubs that store each message.
    pub fn get_effective_replication_factor(&self) -> u32 {
        /// Two replicas remain while one hub is down.
        const DEFAULT_REPLICATION_FACTOR: i32 = 3;

        let requested = self.replication_factor.unwrap_or(DEFAULT_REPLICATION_FACTOR);
        requested.min(self.replicas).unsigned_abs()
    }
}

impl Default for HubsSpec {
    fn default() -> Self {
        Self {
            replicas: 2,
            replication_factor: None,
            storage: Storage::default(),
            disk_limit: None,
            threads: None,
            service: HubService::default(),
            pod_template: PodTemplate::default(),
            pod: PodSettings::default(),
        }
    }
}

impl Default for Storage {
    fn default() -> Self {
        Self { size: Quantity::from_static("10Gi"), storage_class_name: None }
    }
}

impl Default for DiscoverySpec {
    fn default() -> Self {
        Self { replicas: 2, pod_template: PodTemplate::default(), pod: PodSettings::default() }
    }
}

impl Default for SidecarSpec {
    fn default() -> Self {
        Self { resources: Resources::default(), disk_limit: Quantity::from_static("1Gi") }
    }
}
