//! Describes the process to discovery, and to its own lookup API and admin UI.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nsq_auth::{Action, Denial, Principal};
use nsq_catalog::{AdminError, Catalog, DesiredState};
use nsq_diagnosis::History;
use nsq_lookup::{Brokers, Node};
use nsq_peer::{
    AdminRequest, AdminResponse, ClientConnection, ReplicaStatus, Report, check_rights,
};
use parking_lot::Mutex;

use super::Host;

impl Host {
    /// Returns the report of the front broker, which contains those of the others.
    pub fn create_report(&self) -> Report {
        let front = self.front();
        let mut report = front.create_report();
        for broker in self.list_brokers().iter().filter(|broker| !Arc::ptr_eq(broker, &front)) {
            let hosted = broker.create_report();
            // A shard that opens later has only the revision of the local broker.
            report.revision = report.revision.min(hosted.revision);
            if hosted.shard.is_some() || hosted.unfinished > 0 || !hosted.topics.is_empty() {
                report.hosted.push(hosted);
            }
        }
        // Shutdown closes the TCP port, and some clients never retry a refused connection.
        if self.is_shutting_down.load(Ordering::Relaxed) {
            let hosted_topics = report.hosted.iter_mut().flat_map(|hosted| &mut hosted.topics);
            hosted_topics.chain(&mut report.topics).for_each(|topic| topic.tombstoned = true);
        }
        if self.shared.node.is_hub() {
            // First, so that a history that arrives meanwhile is not claimed.
            report.lacks_history = !front.catalog().read(Catalog::has_history);
            report.retained_owners = front.catalog().read(Catalog::collect_retained_owners);
        }
        Report {
            is_draining: self.is_draining(),
            disk_used: self.shared.storage.disk_used_bytes(),
            disk_limit: self.shared.storage.disk_limit_bytes(),
            replicas: self.list_replicas(),
            ..report
        }
    }

    /// Returns the state of the replicas on a hub's volume.
    pub(crate) fn list_replicas(&self) -> Vec<ReplicaStatus> {
        self.replication()
            .and_then(|port| port.watch_statuses().borrow().clone())
            .unwrap_or_default()
    }

    /// Executes `request` at the broker of `shard`, or else at the front broker.
    pub(crate) async fn handle_admin_request(
        &self,
        shard: Option<u32>,
        request: AdminRequest,
    ) -> Result<AdminResponse, AdminError> {
        let broker = match (shard, &request) {
            (None, AdminRequest::Clients { topic }) => {
                return Ok(AdminResponse::Clients(self.list_connections(topic)));
            }
            (None, _) => self.front(),
            (Some(shard), _) => self.get_shard(shard).ok_or_else(|| {
                let name = self.shared.node.name();
                AdminError::Unavailable(format!("{name} does not lead shard {shard}"))
            })?,
        };
        broker.handle_admin_request(request).await
    }

    /// Hides the process from lookups of `topic` for a limited time.
    pub(crate) fn set_tombstone(&self, topic: &str) {
        for broker in self.list_brokers() {
            broker.catalog().get_or_open_topic(topic);
            broker.topics().set_tombstone(topic);
        }
    }

    /// Describes the consumers and producers of the topic `name` at all brokers.
    fn list_connections(&self, name: &str) -> Vec<ClientConnection> {
        let brokers = self.list_brokers();
        let stats = brokers.iter().filter_map(|broker| broker.topics().get(name)?.collect_stats());
        let channels: Vec<_> = stats.flat_map(|stats| stats.channels).collect();
        self.shared.clients.list_connections(name, &channels)
    }
}

/// A cluster of one process, for `--standalone` and for the process's own message routes.
impl Brokers for Host {
    fn list_nodes(&self) -> Vec<Node> {
        let options = &self.shared.options;
        let name = options.integration.broadcast_address.clone();
        let broadcast_ip = name.as_ref().and_then(|address| address.parse().ok());
        let listen_ip = options.tcp_address.tcp().map(|address| address.ip());
        let address = broadcast_ip
            .or(listen_ip.filter(|ip| !ip.is_unspecified()))
            .unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST));
        vec![Node { address, name, location: None, report: Arc::new(self.create_report()) }]
    }

    fn history(&self) -> &Mutex<History> {
        &self.history
    }

    fn list_nsqctl_flags(&self) -> Vec<String> {
        // The UI is reached over loopback, which admin requests require too.
        let port = self.shared.options.http_address.port();
        vec!["--nsqd-http-address".to_owned(), format!("127.0.0.1:{port}")]
    }

    fn get_desired_state(&self) -> Arc<DesiredState> {
        self.local.catalog().manifests()
    }

    fn list_hubs(&self) -> Vec<String> {
        vec![self.shared.node.name().to_owned()]
    }

    async fn send_request(
        &self,
        _: &str,
        request: AdminRequest,
    ) -> Result<AdminResponse, AdminError> {
        self.handle_admin_request(None, request).await
    }

    async fn fetch_clients(&self, _: &Node, topic: &str) -> Option<Vec<ClientConnection>> {
        Some(self.list_connections(topic))
    }

    fn authorize(
        &self,
        principal: &Principal,
        action: Action,
        topic: &str,
        channel: Option<&str>,
    ) -> Result<(), Denial> {
        (self.front().catalog())
            .read(|catalog| check_rights(catalog, principal, action, topic, channel))
            .inspect_err(|denial| self.shared.access.record_denial(action, denial))
    }

    fn deny_admin_request(&self, address: IpAddr, path: &str, requirement: &str) -> String {
        self.shared.access.deny_admin_request(address, path, requirement)
    }

    fn tombstone_topic(&self, _: &Node, topic: &str) {
        self.set_tombstone(topic);
    }
}
