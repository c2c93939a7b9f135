//! The inputs of [`crate::diagnose`].

use nsq_catalog::DesiredState;
use nsq_peer::{Nanos, Report, ShardSummary};

/// A cluster, or a lone broker, at one time.
pub struct ClusterState<'a> {
    pub now: Nanos,
    pub brokers: Vec<BrokerState<'a>>,
    pub unreachable_brokers: &'a [UnreachableBroker],
    pub desired_state: &'a DesiredState,
    pub shards: &'a [ShardSummary],
    pub are_records_lost: bool,
}

/// A reachable broker.
#[derive(Clone, Copy)]
pub struct BrokerState<'a> {
    /// The namespace of its pod. `None` outside Kubernetes.
    pub namespace: Option<&'a str>,
    /// For a hub, the sum of the brokers in its process.
    pub report: &'a Report,
}

/// A broker that should be running, but does not report.
#[derive(Clone, Debug)]
pub struct UnreachableBroker {
    pub name: String,
    /// The namespace of its pod. `None` outside Kubernetes.
    pub namespace: Option<String>,
    pub is_hub: bool,
    pub cause: String,
}

/// The part of a cluster that a caller asks about and may see. The default is all of it, without keys.
#[derive(Clone, Copy, Default)]
pub struct Scope<'a> {
    /// Only this topic, and the brokers and shards that it depends on.
    pub topic: Option<&'a str>,
    pub tenant: Option<Tenant<'a>>,
    /// Whether the caller may read messages, of which ordering keys are a part.
    pub includes_keys: bool,
}

/// A member namespace. It sees its own topics, channels and sidecars, and the hubs' health.
#[derive(Clone, Copy)]
pub struct Tenant<'a> {
    pub namespace: &'a str,
    /// Whether it may see a topic, or one of that topic's channels.
    pub is_visible: &'a dyn Fn(&str, Option<&str>) -> bool,
}

impl BrokerState<'_> {
    pub(crate) fn is_sidecar(&self) -> bool {
        self.namespace.is_some() && !self.report.is_hub
    }

    /// Returns a noun phrase, such as "the hub main-hub-0".
    pub(crate) fn describe(&self) -> String {
        describe_broker(&self.report.name, self.namespace, self.report.is_hub)
    }
}

impl UnreachableBroker {
    /// See [`BrokerState::describe`].
    pub(crate) fn describe(&self) -> String {
        describe_broker(&self.name, self.namespace.as_deref(), self.is_hub)
    }
}

fn describe_broker(name: &str, namespace: Option<&str>, is_hub: bool) -> String {
    match namespace {
        _ if is_hub => format!("the hub {name}"),
        Some(namespace) => format!("the sidecar of the pod {namespace}/{name}"),
        None => format!("the broker {name}"),
    }
}

impl Scope<'_> {
    /// Whether it has the topic `name`, or its `channel`.
    pub(crate) fn includes_queue(&self, name: &str, channel: Option<&str>) -> bool {
        self.topic.is_none_or(|topic| topic == name) && self.may_see_queue(name, channel)
    }

    /// Like [`Self::includes_queue`], but regardless of [`Self::topic`].
    pub(crate) fn may_see_queue(&self, name: &str, channel: Option<&str>) -> bool {
        self.tenant.is_none_or(|tenant| (tenant.is_visible)(name, channel))
    }

    /// Whether the caller may see the sidecars and the quota of `namespace`.
    pub(crate) fn may_see_namespace(&self, namespace: Option<&str>) -> bool {
        self.tenant.is_none_or(|tenant| namespace == Some(tenant.namespace))
    }

    /// Whether it has the findings on `broker`.
    pub(crate) fn includes_broker(&self, broker: &BrokerState) -> bool {
        let has_topic = |name| broker.report.topics.iter().any(|topic| topic.name == name);
        !broker.is_sidecar()
            || self.may_see_namespace(broker.namespace) && self.topic.is_none_or(has_topic)
    }
}
