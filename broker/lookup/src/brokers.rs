use std::net::IpAddr;
use std::sync::Arc;

use nsq_auth::{Action, Denial, Principal};
use nsq_catalog::{AdminError, DesiredState};
use nsq_diagnosis::{History, UnreachableBroker};
use nsq_peer::{AdminRequest, AdminResponse, ClientConnection, ShardSummary};
use parking_lot::Mutex;

use crate::{Node, Promotion, ReplicationSummary};

/// The brokers behind a lookup service: those of a cluster, or one standalone broker.
pub trait Brokers: Send + Sync + 'static {
    /// Returns the live brokers, each with its latest report. A hub is one node, whose report
    /// includes all brokers in its process.
    fn list_nodes(&self) -> Vec<Node>;

    /// Returns the brokers that should be in [`Self::list_nodes`], but are not.
    fn list_unreachable_brokers(&self) -> Vec<UnreachableBroker> {
        Vec::new()
    }

    /// Whether the topics belong to different namespaces, which must not see each other's findings.
    fn has_tenants(&self) -> bool {
        false
    }

    /// The history that [`crate::run_history_loop`] records.
    fn history(&self) -> &Mutex<History>;

    /// Returns the flags with which `nsqctl` selects these brokers.
    fn list_nsqctl_flags(&self) -> Vec<String>;

    /// Returns the declared topics and channels, which exist even if no broker has them yet.
    fn get_desired_state(&self) -> Arc<DesiredState>;

    /// Returns the names of the hubs whose shard has a reachable leader, which may be another hub.
    /// The preferred one for catalog changes is first.
    fn list_hubs(&self) -> Vec<String>;

    /// Sends `request` to the leader of the shard of `hub`, and returns its response.
    fn send_request(
        &self,
        hub: &str,
        request: AdminRequest,
    ) -> impl Future<Output = Result<AdminResponse, AdminError>> + Send;

    /// Returns the clients of `topic` at `node`, or `None` if that broker does not respond.
    fn fetch_clients(
        &self,
        node: &Node,
        topic: &str,
    ) -> impl Future<Output = Option<Vec<ClientConnection>>> + Send;

    /// Excludes `node` from lookups of `topic` until the tombstone expires.
    fn tombstone_topic(&self, node: &Node, topic: &str);

    /// Fails unless `principal` may perform `action` on `topic`, or on its `channel`. It logs and
    /// counts a denial.
    fn authorize(
        &self,
        principal: &Principal,
        action: Action,
        topic: &str,
        channel: Option<&str>,
    ) -> Result<(), Denial>;

    /// Logs and counts the denial of an admin request for `path` from `address`, and returns its text.
    fn deny_admin_request(&self, address: IpAddr, path: &str, requirement: &str) -> String;

    /// Returns the state of the shards.
    fn summarize_replication(&self) -> ReplicationSummary {
        ReplicationSummary::default()
    }

    /// Executes `promotion`, waits until it is stored, and returns the new state of the shard.
    fn force_promotion(
        &self,
        _promotion: Promotion,
    ) -> impl Future<Output = Result<ShardSummary, AdminError>> + Send {
        async { Err(AdminError::Invalid("a standalone broker has no shards".to_owned())) }
    }
}
