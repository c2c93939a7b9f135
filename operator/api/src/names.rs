//! The names, labels and ports of the objects that the operator creates for an NsqCluster.

use std::fmt;
use std::net::IpAddr;

use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{NsqCluster, keys};

/// The operator's server-side apply field manager, and the value of [`MANAGED_BY_LABEL`].
pub const FIELD_MANAGER: &str = "nsq-operator";
/// The label that marks the objects that the operator manages.
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
/// The label whose value is a [`Component`].
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";

/// These labels identify an object's NsqCluster, because owner references cannot cross namespaces.
const OWNER_LABEL: &str = "kube-nsq.dev/owner";
const OWNER_NAMESPACE_LABEL: &str = "kube-nsq.dev/owner-namespace";

/// The name of the broker's container, in hub pods and as a sidecar.
pub const BROKER_CONTAINER: &str = "nsqd";
/// The name of the container in discovery's pods.
pub const DISCOVERY_CONTAINER: &str = "discovery";

/// The key of the certificate in a Secret, and so its file name in a mounted volume.
pub const CERTIFICATE_KEY: &str = "tls.crt";

/// The part of a cluster that an object belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Component {
    Hub,
    Discovery,
    Sidecar,
    Credentials,
}

impl Component {
    /// The value of [`COMPONENT_LABEL`].
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hub => "hub",
            Self::Discovery => "discovery",
            Self::Sidecar => "sidecar",
            Self::Credentials => "credentials",
        }
    }
}

/// A named container port.
#[derive(Clone, Copy)]
pub struct Port {
    pub name: &'static str,
    pub number: u16,
}

/// A broker's port for NSQ's TCP protocol.
pub const TCP_PORT: Port = Port { name: "nsq-tcp", number: 4150 };
/// A broker's HTTP port.
pub const HTTP_PORT: Port = Port { name: "nsq-http", number: 4151 };
/// A hub's HTTPS port, if TLS is enabled.
pub const HTTPS_PORT: Port = Port { name: "nsq-https", number: 4152 };
/// A broker's port for links from other brokers and from discovery.
pub const LINK_PORT: Port = Port { name: "nsq-link", number: nsq_protocol::LINK_PORT };
/// Discovery's port for nsqlookupd's HTTP API.
pub const LOOKUP_PORT: Port = Port { name: "nsq-lookup", number: 4161 };
/// Discovery's port for [`crate::gateway`].
pub const GATEWAY_PORT: Port = Port { name: "nsq-gateway", number: 4162 };
/// The ports that every broker listens on.
pub const BROKER_PORTS: [Port; 3] = [TCP_PORT, HTTP_PORT, LINK_PORT];

impl Port {
    /// The port's name in a Service. Service meshes select the protocol by its `tcp-` prefix.
    pub fn service_port_name(self) -> String {
        format!("tcp-{}", self.name)
    }
}

/// The namespace and name of an NsqCluster, from which the names of its objects are derived.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClusterId {
    pub namespace: String,
    pub name: String,
}

impl ClusterId {
    /// Returns the id of `cluster`.
    pub fn from_cluster(cluster: &NsqCluster) -> Self {
        Self { namespace: cluster.namespace().unwrap_or_default(), name: cluster.name_any() }
    }

    /// Returns the id of the cluster that owns `object`, if it has the owner labels.
    pub fn from_owner_labels(object: &impl ResourceExt) -> Option<Self> {
        let get_label = |key| object.labels().get(key).cloned();
        Some(Self { namespace: get_label(OWNER_NAMESPACE_LABEL)?, name: get_label(OWNER_LABEL)? })
    }

    /// Returns all labels of an object of `component`.
    pub fn build_labels(&self, component: Component) -> Value {
        let mut labels = self.build_selector(component);
        // The webhook skips pods with this label value.
        labels["app.kubernetes.io/name"] = json!("kube-nsq");
        labels["app.kubernetes.io/instance"] = json!(self.name);
        labels[MANAGED_BY_LABEL] = json!(FIELD_MANAGER);
        labels[OWNER_NAMESPACE_LABEL] = json!(self.namespace);
        labels
    }

    /// Returns the labels that select the pods of `component` in the cluster's namespace.
    pub fn build_selector(&self, component: Component) -> Value {
        json!({ OWNER_LABEL: self.name, COMPONENT_LABEL: component.as_str() })
    }

    /// Returns the labels that select the pods with a sidecar of this cluster, in any namespace.
    pub fn build_joined_pod_selector(&self) -> Value {
        json!({ keys::CLUSTER_LABEL: self.name, keys::CLUSTER_NAMESPACE_LABEL: self.namespace })
    }

    /// Returns [`Self::build_selector`] in the syntax of a list request.
    pub fn format_selector(&self, component: Component) -> String {
        format!("{OWNER_LABEL}={},{COMPONENT_LABEL}={}", self.name, component.as_str())
    }

    /// Returns the flags with which `nsqctl` selects the cluster from `namespace`, its own or a member.
    pub fn list_nsqctl_flags(&self, namespace: &str) -> Vec<String> {
        let name = if namespace == self.namespace { self.name.clone() } else { self.to_string() };
        vec!["-n".to_owned(), namespace.to_owned(), "--cluster".to_owned(), name]
    }

    /// The name of the hubs' StatefulSet, PodDisruptionBudget and link Secret.
    pub fn hub_name(&self) -> String {
        self.append_suffix("hub")
    }

    /// The name of the hub pod with `ordinal`.
    pub fn hub_pod_name(&self, ordinal: u32) -> String {
        format!("{}-{ordinal}", self.hub_name())
    }

    /// The name of the volume claim of the hub with `ordinal`.
    pub fn hub_claim_name(&self, ordinal: u32) -> String {
        format!("nsq-data-{}", self.hub_pod_name(ordinal))
    }

    /// The name of the hubs' headless Service.
    pub fn hubs_service_name(&self) -> String {
        self.append_suffix("hubs")
    }

    /// The name of discovery's Deployment, PodDisruptionBudget, ServiceAccount and link Secret.
    pub fn discovery_name(&self) -> String {
        self.append_suffix("discovery")
    }

    /// The name of discovery's Service.
    pub fn lookup_service_name(&self) -> String {
        self.append_suffix("lookup")
    }

    /// The name of the ConfigMap that discovery watches.
    pub fn config_map_name(&self) -> String {
        self.append_suffix("declarations")
    }

    /// The name of the ConfigMap in which discovery stores the shards' records.
    pub fn shards_config_map_name(&self) -> String {
        self.append_suffix("shards")
    }

    /// The name of the Secret with the cluster's CA.
    pub fn ca_secret_name(&self) -> String {
        self.append_suffix("ca")
    }

    /// The name of the Secret with the admin token.
    pub fn admin_secret_name(&self) -> String {
        self.append_suffix("admin")
    }

    /// The name of the headless Service, Secret, Role and RoleBinding in `member_namespace`. A hash
    /// keeps it unique, since a namespace can be a member of several clusters with the same name.
    pub fn sidecars_name(&self, member_namespace: &str) -> String {
        if member_namespace == self.namespace {
            return self.append_suffix("sidecars");
        }
        self.append_suffix(&format!("sidecars-{:08x}", crc32fast::hash(self.namespace.as_bytes())))
    }

    fn append_suffix(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.name)
    }
}

impl fmt::Display for ClusterId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

/// Returns the name under which the cluster's DNS resolves a pod's `address`.
pub fn format_pod_host(address: IpAddr, namespace: &str, pod_domain: &str) -> String {
    let label = match address {
        IpAddr::V4(address) => address.to_string().replace('.', "-"),
        // Uncompressed, because a DNS label cannot start or end with a hyphen.
        IpAddr::V6(address) => address.segments().map(|segment| format!("{segment:x}")).join("-"),
    };
    format!("{label}.{namespace}.{pod_domain}")
}
