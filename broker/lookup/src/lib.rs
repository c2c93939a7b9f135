//! nsqlookupd's HTTP API, and the API that browses, rewinds and redrives messages.
//!
//! Both run over the trait [`Brokers`], which discovery implements for a cluster, and nsqd for itself.

mod audit;
mod brokers;
mod enqueue_api;
mod findings;
mod lookup_service;
mod lookupd_api;
mod message_api;
mod message_params;
mod node;
mod pagination;
mod replication;
mod shard_api;
mod topology;

pub use audit::add_audit_layer;
pub use brokers::Brokers;
pub use findings::{build_finding_routes, diagnose_brokers, run_history_loop};
pub use lookup_service::{LookupService, LookupState};
pub use lookupd_api::create_router;
pub use message_api::build_message_routes;
pub use node::{Node, PodLocation};
pub use replication::{Promotion, ReplicationSummary};
pub use shard_api::build_shard_routes;
pub use topology::Topology;
