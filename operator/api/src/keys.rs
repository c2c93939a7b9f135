//! The labels and annotations that users set on pods.

/// The name of the NsqCluster that the pod joins.
pub const CLUSTER_LABEL: &str = "kube-nsq.dev/cluster";
/// The namespace of that NsqCluster. The webhook defaults it to the pod's namespace.
pub const CLUSTER_NAMESPACE_LABEL: &str = "kube-nsq.dev/cluster-namespace";

/// The prefix of the annotations that override a pod's sidecar settings.
pub const SIDECAR_ANNOTATION_PREFIX: &str = "kube-nsq.dev/sidecar-";
