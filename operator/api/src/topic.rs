//! The Topic resource.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;

use nsq_settings::{TopicAccess, TopicSettings, is_default, syntax};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::validation::{require_immutable, require_valid_name_length};

/// The desired state of the topic.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, CustomResource, JsonSchema)]
#[kube(
    group = "kube-nsq.dev",
    version = "v1alpha1",
    kind = "Topic",
    namespaced,
    category = "nsq",
    shortname = "nsqtopic",
    doc = "A topic that exists on every broker of an NsqCluster.",
    status = "TopicStatus",
    validation = require_valid_name_length("topicName"),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.cluster"),
    printcolumn(name = "Acks", type_ = "string", json_path = ".spec.acks"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].reason"),
    printcolumn(name = "Brokers", type_ = "integer", json_path = ".status.brokers"),
    printcolumn(name = "Channels", type_ = "integer", json_path = ".status.channels"),
    printcolumn(name = "Depth", type_ = "integer", json_path = ".status.depth"),
    printcolumn(name = "Home", type_ = "integer", json_path = ".status.homeHub", priority = "1"),
    printcolumn(name = "Paused", type_ = "boolean", json_path = ".spec.paused", priority = "1"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[schemars(extend("x-kubernetes-validations" = [
    require_immutable("cluster"),
    require_immutable("clusterNamespace"),
    require_immutable("topicName")
]))]
#[serde(rename_all = "camelCase")]
pub struct TopicSpec {
    /// The name of an NsqCluster. Immutable.
    #[schemars(length(min = 1, max = 40), pattern(syntax::CLUSTER_NAME.pattern()))]
    pub cluster: String,
    /// The namespace of the NsqCluster, which must have this namespace as a member. Defaults to this
    /// namespace. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern(syntax::NAMESPACE.pattern()))]
    pub cluster_namespace: Option<String>,
    /// The topic name that clients use. Defaults to metadata.name. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64), pattern(syntax::NSQ_NAME.pattern()))]
    pub topic_name: Option<String>,
    /// The ordinal of the hub that orders and deduplicates this topic. If unset, the operator
    /// chooses one. Changing it migrates the topic, with its message order, deduplication keys and
    /// retained messages.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 1000))]
    pub home_hub: Option<i32>,
    /// The pods that may publish and subscribe. Where a list is unset, a Topic in a member namespace
    /// allows that namespace, and a Topic in the cluster's namespace allows every member.
    #[serde(default, skip_serializing_if = "is_default")]
    pub access: TopicAccess,
    #[serde(flatten)]
    pub settings: TopicSettings,
}

/// The observed state of the topic.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TopicStatus {
    #[serde(flatten)]
    pub sync: SyncStatus,
    /// The ordinal of the hub that receives all of the topic's messages, if its settings require
    /// one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub home_hub: Option<i32>,
    /// The ordinal of the previous home hub, during a migration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moving_from_hub: Option<i32>,
    #[serde(flatten)]
    pub stats: TopicStats,
}

/// The status fields that Topics and Channels share.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SyncStatus {
    /// The metadata.generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready is True once every broker has applied this generation. Until then, Stalled is present
    /// if a user must act, and otherwise Reconciling.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The first revision of the cluster's desired state that included this generation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<i64>,
}

/// A topic's statistics, aggregated over all brokers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct TopicStats {
    /// The number of brokers that have the topic.
    pub brokers: i64,
    /// The number of channels, with or without a Channel resource.
    pub channels: i64,
    /// The number of messages waiting for a first channel, for a hub, or for the topic to be
    /// unpaused.
    pub depth: i64,
}

impl Topic {
    /// The namespace of its NsqCluster.
    pub fn cluster_namespace(&self) -> &str {
        let namespace = self.spec.cluster_namespace.as_ref().or(self.metadata.namespace.as_ref());
        namespace.map_or("", String::as_str)
    }

    /// The topic name that clients use.
    pub fn topic_name(&self) -> &str {
        self.spec.topic_name.as_deref().or(self.metadata.name.as_deref()).unwrap_or_default()
    }
}
