//! A black-box test harness for any nsqd binary, used by the tests in `suite/` and the benchmark in
//! `bench/`.
//!
//! It shares no code with the broker's protocol parser, and panics on any unexpected result.

mod broker;
mod certificates;
mod client;
mod cluster;
mod consumer_group;
mod discovery;
mod http_client;
pub mod mock;
mod mock_sidecar;
mod nsqctl_process;
mod resource_usage;
mod stream;
mod wait;
pub mod wire;

pub use broker::{Broker, Nsqd};
pub use certificates::{CertificateAuthority, Identity};
pub use client::{Client, Frame, Message, connect_from};
pub use cluster::{Cluster, find_unused_address};
pub use consumer_group::ConsumerGroup;
pub use discovery::MockDiscovery;
pub use http_client::{HttpClient, Response};
pub use mock_sidecar::MockSidecar;
pub use nsqctl_process::NsqctlProcess;
pub use resource_usage::ResourceUsage;
pub use stream::Stream;
pub use wait::{WAIT_TIMEOUT, wait_for, wait_until};
