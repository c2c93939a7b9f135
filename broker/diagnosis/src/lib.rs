//! Finds what blocks a cluster's messages: what is stuck, since when, why, and how to fix it. No I/O.
//!
//! [`diagnose`] is a pure function of a [`ClusterState`] and its [`History`], and takes time linear in
//! the size of the brokers' reports. [`diagnose_objects`] covers the Kubernetes objects.

mod command;
mod diagnosis;
mod finding;
mod history;
mod object_state;
mod rules;
mod shard_state;
mod state;
mod summary;
mod text;

pub use diagnosis::Diagnosis;
pub use finding::{Finding, FindingCode, Severity, Subject};
pub use history::{History, SAMPLE_INTERVAL};
pub use object_state::{
    LocalAcksTopics, ObjectState, PodState, Readiness, ResourceState, SidecarState, UnboundClaim,
    Workload,
};
pub use rules::{diagnose, diagnose_objects};
pub use shard_state::{
    ShardState, classify_shard, find_newest_replica, format_hubs, get_last_in_sync_time,
    list_in_sync_hubs,
};
pub use state::{BrokerState, ClusterState, Scope, Tenant, UnreachableBroker};
pub use text::{format_count, format_duration, format_time};

/// One second, in nanoseconds.
const SECOND: nsq_peer::Nanos = 1_000_000_000;
