//! The inputs of [`crate::diagnose_objects`]: what matters about a cluster's Kubernetes objects.

use std::collections::BTreeMap;

use nsq_peer::Nanos;
use nsq_settings::Acks;

/// The objects that a caller may read.
#[derive(Debug, Default)]
pub struct ObjectState {
    /// The caller's namespace, which has all of the objects except `pods`.
    pub namespace: String,
    /// `None` in a member namespace, as is `discovery`.
    pub hubs: Option<Workload>,
    pub discovery: Option<Workload>,
    pub unbound_claims: Vec<UnboundClaim>,
    /// The keys of the labels with which a pod joins a cluster.
    pub member_labels: Vec<&'static str>,
    /// The users' pods that have not terminated, whether they are members or not.
    pub pods: Vec<PodState>,
    pub resources: Vec<ResourceState>,
    pub local_acks: Option<LocalAcksTopics>,
}

/// The pods of the hubs, or of discovery.
#[derive(Debug, Default)]
pub struct Workload {
    /// The pods' label selector.
    pub selector: String,
    pub desired_count: usize,
    pub pod_count: usize,
    pub ready_count: usize,
    /// The API server's message for the latest pod or volume claim that it has rejected.
    pub creation_error: Option<String>,
}

/// A hub's volume claim that has no volume.
#[derive(Debug, Default)]
pub struct UnboundClaim {
    pub name: String,
    pub creation_time: Option<Nanos>,
    pub storage_class: Option<String>,
    /// The message of its latest Warning Event.
    pub warning: Option<String>,
}

/// A pod in a member namespace.
#[derive(Debug, Default)]
pub struct PodState {
    pub namespace: String,
    pub name: String,
    pub creation_time: Option<Nanos>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// `None` unless its labels name this cluster.
    pub sidecar: Option<SidecarState>,
}

/// The state of a member pod's sidecar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SidecarState {
    Missing,
    Down,
    /// It has started, or its pod is terminating.
    Running,
}

/// An NsqCluster, a Topic or a Channel.
#[derive(Debug)]
pub struct ResourceState {
    pub kind: String,
    pub name: String,
    /// The NSQ name of its topic. `None` for an NsqCluster.
    pub topic: Option<String>,
    pub readiness: Readiness,
}

/// A resource's `Ready` condition.
#[derive(Debug)]
pub enum Readiness {
    Absent,
    True,
    False { reason: String, message: String, since: Option<Nanos> },
}

/// The Topics that have `acks: Local`, which the CRD of release 0.1.0 stored if the field was omitted.
#[derive(Debug)]
pub struct LocalAcksTopics {
    pub default_acks: Acks,
    /// The name of each resource, and that of its topic.
    pub names: Vec<(String, String)>,
}
