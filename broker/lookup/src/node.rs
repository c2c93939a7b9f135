use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use nsq_peer::{Report, TopicReport};

/// A live broker, and the address at which consumers connect to it.
#[derive(Clone, Debug)]
pub struct Node {
    /// The broker's IP address.
    pub address: IpAddr,
    /// A host name to advertise instead of `address`, for clients that verify a TLS certificate.
    pub name: Option<String>,
    /// The broker's pod, or `None` outside Kubernetes.
    pub location: Option<PodLocation>,
    /// The latest report of the broker's topics and health.
    pub report: Arc<Report>,
}

/// The location of a broker's pod.
#[derive(Clone, Debug, serde::Serialize)]
pub struct PodLocation {
    /// The pod's namespace.
    pub namespace: String,
    /// The name of the Kubernetes node, if known.
    pub node: Option<String>,
}

impl Node {
    /// Returns the broker's report for the topic `name`, if it has that topic.
    pub(crate) fn find_topic(&self, name: &str) -> Option<&TopicReport> {
        let topics = &self.report.topics;
        // A hub has every declared topic, and sorts them. A tenant controls a sidecar's report.
        match self.report.is_hub {
            true => topics.get(topics.binary_search_by(|topic| (*topic.name).cmp(name)).ok()?),
            false => topics.iter().find(|topic| topic.name == name),
        }
    }

    /// Returns the host that lookups advertise as `broadcast_address`.
    pub(crate) fn format_host(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.address.to_string())
    }

    /// Whether `host_port` is this broker's HTTP address. Some tools omit the brackets around an
    /// IPv6 address.
    pub(crate) fn has_http_address(&self, host_port: &str) -> bool {
        let address = SocketAddr::new(self.address, self.report.http_port);
        host_port == address.to_string()
            || host_port == format!("{}:{}", self.format_host(), address.port())
    }
}
