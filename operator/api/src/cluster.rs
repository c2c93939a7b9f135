//! The NsqCluster resource.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::core::{PartialObjectMeta, Rule, Selector, SelectorExt};
use kube::{CustomResource, ResourceExt};
use nsq_settings::{Acks, DeletionPolicy, MemberQuota, Period, Quotas, is_default, syntax};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::network_policy::NetworkPolicySettings;
use crate::validation::{
    add_selector_validation, forbid_decrease, forbid_volume_shrinking, format_seconds,
    require_at_most_a_year, require_range,
};
use crate::{Access, ClientAuth, ClientTls, DiscoverySpec, HubsSpec, Quantity, SidecarSpec};

/// The desired state of the cluster. Every field has a default.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, CustomResource, JsonSchema)]
#[kube(
    group = "kube-nsq.dev",
    version = "v1alpha1",
    kind = "NsqCluster",
    namespaced,
    category = "nsq",
    doc = "An NSQ cluster: hubs, discovery, and the sidecars of the pods that join it.",
    status = "NsqClusterStatus",
    scale(spec_replicas_path = ".spec.hubs.replicas", status_replicas_path = ".status.hubs"),
    validation = Rule::new("self.metadata.name.matches('^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$')")
        .message("the name is used for Services: at most 40 of a-z, 0-9 and '-', starting with a letter"),
    validation = forbid_volume_shrinking(),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].reason"),
    printcolumn(name = "Hubs", type_ = "integer", json_path = ".status.readyHubs"),
    printcolumn(name = "Replication", type_ = "string", json_path = ".status.conditions[?(@.type=='Replicated')].reason"),
    printcolumn(name = "Sidecars", type_ = "integer", json_path = ".status.sidecars"),
    printcolumn(name = "Depth", type_ = "integer", json_path = ".status.depth"),
    printcolumn(name = "Consumers", type_ = "integer", json_path = ".status.consumers"),
    printcolumn(name = "Lookup", type_ = "string", json_path = ".status.lookupAddress", priority = "1"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[schemars(extend("x-kubernetes-validations" = [
    Rule::new("quantity(string(self.maxMessageSize)).compareTo(quantity(string(self.maxBodySize))) <= 0")
        .message("maxMessageSize must not exceed maxBodySize"),
    require_range("maxMessageSize", "1Ki", "256Mi"),
    require_range("maxBodySize", "1Ki", "256Mi"),
    require_at_most_a_year("maxDelay"),
    require_at_most_a_year("maxRequeueDelay"),
    require_at_most_a_year("maxMessageTimeout"),
    Rule::new(format!("{} <= {}", format_seconds("messageTimeout"), format_seconds("maxMessageTimeout")))
        .message("messageTimeout must not exceed maxMessageTimeout"),
    forbid_decrease("maxMessageSize"),
    forbid_decrease("maxBodySize")
]))]
#[serde(default, rename_all = "camelCase")]
pub struct NsqClusterSpec {
    /// The brokers with persistent volumes, which store the messages that sidecars cannot deliver.
    pub hubs: HubsSpec,
    /// The pods that serve nsqlookupd's HTTP API.
    pub discovery: DiscoverySpec,
    /// The broker that is injected into each pod that joins. Changes apply to new pods.
    pub sidecar: SidecarSpec,
    /// The other namespaces, which may declare Topics and Channels, and whose pods may join, publish
    /// and consume. Adding one requires the verb admit on nsqclusters, in all namespaces.
    pub members: Members,
    /// Which clients may publish and consume. Members: pods in this namespace and in the member
    /// namespaces. Open: any client that can reach a broker, which clients outside Kubernetes or
    /// behind a proxy require.
    pub access: Access,
    /// NetworkPolicies for hubs, discovery and sidecars.
    #[serde(skip_serializing_if = "is_default")]
    pub network_policy: NetworkPolicySettings,
    /// Whether clients may create and use topics that no Topic declares.
    pub auto_create_topics: bool,
    /// TLS for clients, with certificates from the cluster's own CA. Changes apply to sidecars in
    /// new pods.
    pub tls: ClientTls,
    /// Client authorization with NSQ's AUTH command. Changes apply to sidecars in new pods.
    pub auth: ClientAuth,
    /// When a publish is acknowledged, for undeclared topics and for Topics without acks. A Topic's
    /// acks describes the levels.
    pub default_acks: Acks,
    /// How long a sidecar's consumers may be busy before a waiting message is handed off to a hub,
    /// with acks Local or Fsync. Changes apply to new pods.
    #[schemars(pattern(syntax::SHORT_DURATION.pattern()))]
    pub handoff_after: String,
    /// The maximum size of a message. It can only be increased. Changes apply to sidecars in new
    /// pods.
    pub max_message_size: Quantity,
    /// The maximum size of a batch of messages. It can only be increased, like maxMessageSize.
    pub max_body_size: Quantity,
    /// The number of undeclared topics and channels at which clients can create no more. Changes apply
    /// to sidecars in new pods.
    #[schemars(range(min = 1))]
    pub max_topics_and_channels: i32,
    /// The maximum delay of a publish, up to 366d. A duration here has one unit: s, m, h or d.
    /// Changes apply to sidecars in new pods.
    #[schemars(pattern(syntax::SINGLE_UNIT_DURATION.pattern()), length(max = 9))]
    pub max_delay: Period,
    /// The maximum delay of a consumer's REQ, up to 366d. A longer one is shortened to this. Changes
    /// apply to sidecars in new pods.
    #[schemars(pattern(syntax::SINGLE_UNIT_DURATION.pattern()), length(max = 9))]
    pub max_requeue_delay: Period,
    /// How long a message may be in flight before it is redelivered, unless the consumer sets
    /// msg_timeout. Changes apply to sidecars in new pods.
    #[schemars(pattern(syntax::SINGLE_UNIT_DURATION.pattern()), length(max = 9))]
    pub message_timeout: Period,
    /// The maximum msg_timeout of a consumer, and the longest that TOUCH keeps a message in flight.
    /// Changes apply to sidecars in new pods.
    #[schemars(pattern(syntax::SINGLE_UNIT_DURATION.pattern()), length(max = 9))]
    pub max_message_timeout: Period,
    /// The maximum RDY count of a consumer's connection. Changes apply to sidecars in new pods.
    #[schemars(range(min = 1))]
    pub max_ready_count: i32,
    /// The minimum log level of brokers and discovery.
    pub log_level: LogLevel,
    /// What happens to the hubs' volumes when this resource is deleted. Retain: they are kept, and
    /// a new cluster with the same name recovers their messages. Delete: they are deleted.
    pub deletion_policy: DeletionPolicy,
}

/// The namespaces whose pods may join a cluster, in addition to the cluster's own.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Members {
    /// Member namespaces, by name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(length(max = 63), pattern(syntax::NAMESPACE.pattern())))]
    pub namespaces: Vec<String>,
    /// Additional member namespaces, by label. An empty selector matches all namespaces.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = add_selector_validation)]
    pub namespace_selector: Option<LabelSelector>,
    /// Assigns names to namespaces, such as {orders: shop}, or {orders/billing: finance} for a
    /// channel. That namespace's Topic or Channel takes the name over with its messages, from any
    /// owner. The entry can then be removed.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("additionalProperties" = {
        "type": "string", "maxLength": 63, "pattern": syntax::NAMESPACE.pattern()
    }))]
    pub topic_owners: BTreeMap<String, String>,
    /// The quota of each member namespace, except the cluster's own.
    #[serde(skip_serializing_if = "is_default")]
    pub default_quota: MemberQuota,
    /// The quotas of single namespaces, by name. Their unset fields are those of defaultQuota.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub quotas: BTreeMap<String, MemberQuota>,
}

/// A minimum log level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Debug,
    #[default]
    Info,
    Warn,
    Error,
}

/// The observed state of the cluster.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NsqClusterStatus {
    /// The metadata.generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready: every hub and discovery pod is serving, with the current spec. Synced: every broker
    /// has applied every Topic and Channel. ScalingDown: a hub that is being removed is not yet
    /// drained. Replicated: every replica of every shard is in sync. Spread: the replicas of each
    /// shard are on different nodes, and not all in one of several zones. Provisioned: every hub's
    /// volume has storage.size. MembersReady: every member namespace has the operator's objects.
    /// While Ready is not True, Stalled is present if a user must act, and otherwise Reconciling.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The nsqlookupd HTTP address for consumers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lookup_address: Option<String>,
    /// The current number of hubs, including those that are draining.
    pub hubs: i32,
    /// The number of hubs that accept clients.
    pub ready_hubs: i32,
    /// While a growth of hubs.storage.size is incomplete, the size to which it may be lowered again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_storage_size: Option<Quantity>,
    /// The shards. Each hub has one, with its ordinal, which other hubs replicate.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shards: Vec<ShardStatus>,
    #[serde(flatten)]
    pub stats: ClusterStats,
}

/// The replication state of one shard.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ShardStatus {
    /// The number of the shard, which is the ordinal of the hub that normally leads it.
    pub shard: i32,
    /// The ordinal of the hub that leads it, or that last did. Unset until the shard has started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader: Option<i32>,
    /// The ordinals of the hubs that have every committed write.
    pub in_sync_hubs: Vec<i32>,
    /// How far the slowest connected follower is behind, rounded down to a power of two. A lag
    /// under 1 MiB is 0.
    pub lag_bytes: i64,
}

/// A cluster's statistics, aggregated over all brokers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct ClusterStats {
    /// The number of sidecars that discovery is connected to.
    pub sidecars: i64,
    /// The number of queued, in-flight and deferred messages, on all brokers.
    pub depth: i64,
    /// The sum of the consumer counts of all channels.
    pub consumers: i64,
}

impl NsqCluster {
    /// Returns the quotas of all namespaces.
    pub fn resolve_quotas(&self) -> Quotas {
        let Members { default_quota, quotas, .. } = &self.spec.members;
        Quotas::new(*default_quota, quotas, self.metadata.namespace.as_deref().unwrap_or_default())
    }

    /// Whether pods in `namespace` may join. A malformed selector matches no namespace.
    pub fn is_member_namespace(&self, namespace: &PartialObjectMeta<Namespace>) -> bool {
        let Members { namespaces, namespace_selector, .. } = &self.spec.members;
        let selector =
            namespace_selector.clone().and_then(|selector| Selector::try_from(selector).ok());
        self.metadata.namespace == namespace.metadata.name
            || namespaces.contains(&namespace.name_any())
            || selector.is_some_and(|selector| selector.matches(namespace.labels()))
    }
}

impl LogLevel {
    /// The value of the `--log-level` flag.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Debug => "debug",
            Self::Info => "info",
            Self::Warn => "warn",
            Self::Error => "error",
        }
    }
}

impl Default for NsqClusterSpec {
    fn default() -> Self {
        let parse_period = |text: &str| Period::try_from(text.to_owned()).expect("it is a literal");
        Self {
            hubs: HubsSpec::default(),
            discovery: DiscoverySpec::default(),
            sidecar: SidecarSpec::default(),
            members: Members::default(),
            access: Access::default(),
            network_policy: NetworkPolicySettings::default(),
            auto_create_topics: true,
            tls: ClientTls::default(),
            auth: ClientAuth::default(),
            default_acks: Acks::Hub,
            handoff_after: "10ms".to_owned(),
            max_message_size: Quantity::from_static("1Mi"),
            max_body_size: Quantity::from_static("5Mi"),
            max_topics_and_channels: 25_000,
            max_delay: parse_period("30d"),
            max_requeue_delay: parse_period("1h"),
            message_timeout: parse_period("1m"),
            max_message_timeout: parse_period("15m"),
            max_ready_count: 2500,
            log_level: LogLevel::default(),
            deletion_policy: DeletionPolicy::default(),
        }
    }
}
