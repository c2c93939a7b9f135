//! The Channel resource.

use kube::CustomResource;
use kube::core::Rule;
use nsq_settings::{ChannelSettings, FlowLimit, PRIORITY_OR_ORDERING_MESSAGE, syntax};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::SyncStatus;
use crate::validation::{require_immutable, require_valid_name_length};

/// The desired state of the channel.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, CustomResource, JsonSchema)]
#[kube(
    group = "kube-nsq.dev",
    version = "v1alpha1",
    kind = "Channel",
    namespaced,
    category = "nsq",
    shortname = "nsqchannel",
    doc = "A channel that receives every message published to its topic after it becomes Ready.",
    status = "ChannelStatus",
    validation = require_valid_name_length("channelName"),
    printcolumn(name = "Topic", type_ = "string", json_path = ".spec.topic"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].reason"),
    printcolumn(name = "Depth", type_ = "integer", json_path = ".status.depth"),
    printcolumn(name = "In-Flight", type_ = "integer", json_path = ".status.inFlight"),
    printcolumn(name = "Consumers", type_ = "integer", json_path = ".status.consumers"),
    printcolumn(name = "Paused", type_ = "boolean", json_path = ".spec.paused", priority = "1"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[schemars(extend("x-kubernetes-validations" = [
    require_immutable("topic"),
    require_immutable("topicNamespace"),
    require_immutable("channelName"),
    Rule::new("!(has(self.priority) && has(self.ordering))").message(PRIORITY_OR_ORDERING_MESSAGE)
]))]
#[serde(rename_all = "camelCase")]
pub struct ChannelSpec {
    /// The metadata.name of a Topic. Immutable.
    #[schemars(length(min = 1, max = 253), pattern(syntax::RESOURCE_NAME.pattern()))]
    pub topic: String,
    /// The namespace of the Topic. If it is another one, the Topic's access.consumers must list this
    /// namespace, and only this namespace may subscribe. Defaults to this namespace. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern(syntax::NAMESPACE.pattern()))]
    pub topic_namespace: Option<String>,
    /// The channel name that clients use. Defaults to metadata.name. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64), pattern(syntax::NSQ_NAME.pattern()))]
    pub channel_name: Option<String>,
    #[serde(flatten)]
    pub settings: ChannelSettings,
}

/// The observed state of the channel.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ChannelStatus {
    #[serde(flatten)]
    pub sync: SyncStatus,
    /// The NsqCluster that the Topic refers to. The channel remains in it if the Topic is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// The namespace of that NsqCluster, if it is not this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_namespace: Option<String>,
    /// The topic name that clients use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic_name: Option<String>,
    #[serde(flatten)]
    pub stats: ChannelStats,
}

/// A channel's statistics, aggregated over all brokers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ChannelStats {
    /// The number of messages queued for delivery, on all brokers.
    pub depth: i64,
    /// The number of messages delivered and not yet finished or requeued.
    pub in_flight: i64,
    /// The number of delayed messages that are not due yet.
    pub deferred: i64,
    /// The highest consumer count on any one broker. Consumers that use lookup connect to every
    /// broker.
    pub consumers: i64,
    /// The setting that currently keeps queued messages from a ready consumer, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limited_by: Option<FlowLimit>,
}

impl Channel {
    /// The namespace of its Topic.
    pub fn topic_namespace(&self) -> &str {
        let namespace = self.spec.topic_namespace.as_ref().or(self.metadata.namespace.as_ref());
        namespace.map_or("", String::as_str)
    }

    /// The channel name that clients use.
    pub fn channel_name(&self) -> &str {
        self.spec.channel_name.as_deref().or(self.metadata.name.as_deref()).unwrap_or_default()
    }
}
