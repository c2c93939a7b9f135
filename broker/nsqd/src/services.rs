//! The parts of a broker's state. Each owns its invariants, and none knows of the `Broker` that
//! holds them or of any socket that it listens on.
//!
//! The lock order is [`CatalogService`], then [`TopicRegistry`], then one topic. Publishing and
//! delivering a message take only the locks of its topic.

mod access_control;
mod allowlist;
mod audit_log;
mod auth_client;
mod authorizer;
mod catalog_service;

mod change_notifier;
mod client_registry;
mod dead_letter_counts;
mod dead_letters;
#[cfg(test)]
mod fixture;
mod hub_addresses;
mod lifecycle;
mod lookupd_set;
mod message_browser;
mod node_info;
mod outbound_http;
mod peer_set;
mod publish_error;
mod replication_port;
mod routing;
mod shared_services;
mod subscription;
mod termination_log;
mod tls;
mod topic_registry;
mod topic_report;
mod topic_storage;
mod topic_writer;

pub use access_control::AccessControl;
pub use audit_log::AuditLog;
pub use auth_client::{AuthClient, AuthRequest, MAX_SECRET_BYTES};
pub use authorizer::{AccessDenied, PublishCache};
pub use catalog_service::{CatalogService, EncodedPart, EntityLimitError};
pub use change_notifier::ChangeNotifier;
pub use client_registry::{ClientInfo, ClientRegistration, ClientRegistry, ClientState};
pub use dead_letter_counts::add_dead_letter_counts;
pub use dead_letters::{redrive_dead_letters, run_dead_letter_loop};
pub use hub_addresses::HubAddresses;
pub use lifecycle::{CloseSignal, Lifecycle, Phase};
pub use lookupd_set::{LookupdSet, LookupdState};
pub use message_browser::MessageBrowser;
pub use node_info::{NodeInfo, NodeRole};
pub use outbound_http::OutboundHttp;
pub use peer_set::{HubRegistration, PeerSet, SupersededSignal};
pub use publish_error::{PublishError, Unconfirmed};
pub use replication_port::{ReplicationEvent, ReplicationPort};
use routing::FallbackHubs;
pub use shared_services::SharedServices;
pub use subscription::Subscription;
pub use termination_log::{TerminationLog, UnsentMessages};
pub use tls::{ReloadingAcceptor, TlsHandshake};
pub use topic_registry::TopicRegistry;
pub use topic_report::create_topic_report;
pub use topic_storage::{StorageResources, TopicStorage};
pub use topic_writer::TopicWriter;
