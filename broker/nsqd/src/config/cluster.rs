//! The flags that the operator sets.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use nsq_auth::PodIdentity;
use nsq_flags::parse_duration;
use nsq_settings::Acks;

use super::values::{parse_socket_address, parse_topic_acks};

/// Options of a hub or a sidecar.
#[derive(Clone, Debug, Args)]
pub struct ClusterOptions {
    /// This broker's role in a cluster
    #[arg(long, value_enum, requires = "link_credentials", requires = "hubs")]
    pub role: Option<Role>,
    /// This broker's name, which for a hub ends in its ordinal [default: the host name]
    #[arg(long)]
    pub name: Option<String>,
    /// The UID of a hub's pod, by which it recognizes its own node and volume in discovery's data
    #[arg(long, value_name = "UID", requires = "role")]
    pub pod_uid: Option<String>,
    /// The namespace and ServiceAccount of a sidecar's pod, by which it rejects what hubs would deny
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "role")]
    pub pod_identity: Option<PodIdentity>,
    /// A DNS name that resolves to hubs. It may be repeated
    #[arg(long, value_name = "HOST:PORT", requires = "role")]
    pub hubs: Vec<String>,
    /// The listen address for links from other brokers and from discovery
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_socket_address, default_value = "0.0.0.0:4153")]
    pub link_address: SocketAddr,
    /// The directory with ca.crt, tls.crt and tls.key for links
    #[arg(long, value_name = "DIR", requires = "role")]
    pub link_credentials: Option<PathBuf>,
    /// How long a sidecar waits for its own consumers before it hands a message off
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "10ms")]
    pub handoff_after: Duration,
    /// How long to continue handing off after SIGTERM. A hub waits this long for FINs before a handover, but at most 10s
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "28s")]
    pub drain_timeout: Duration,
    /// An existing file in which shutdown reports the messages that were not handed off. If any remain at --drain-timeout, the exit code is 3
    #[arg(long, value_name = "FILE", default_value = "/dev/termination-log")]
    pub termination_log: PathBuf,
    /// A topic's acks, until the catalog overrides them. It may be repeated
    #[arg(long, value_name = "TOPIC=LEVEL", value_parser = parse_topic_acks)]
    pub acks: Vec<(String, Acks)>,
}

/// A broker's role in a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Role {
    Sidecar,
    Hub,
}
