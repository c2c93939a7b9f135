//! The shared, observable [`ClusterState`], and the lookup API's access to it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nsq_api::names::format_pod_host;
use nsq_auth::{Action, Denial, DenialLog, Principal};
use nsq_catalog::{AdminError, DesiredState, parse_ordinal};
use nsq_diagnosis::{History, UnreachableBroker};
use nsq_lookup::{Brokers, Node, PodLocation, Promotion, ReplicationSummary};
use nsq_peer::{
    AdminRequest, AdminResponse, ClientConnection, ShardDirectory, ShardSummary, ToBroker,
    check_rights,
};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use crate::cluster_state::{ClusterState, ConnectionState, LinkRequest, LiveBroker, RequestSender};
use crate::endpoints::{Endpoint, PodState};
use crate::owners::ClusterOwners;
use crate::released_sidecar::decide_isolation;

const ADMIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Short, because a UI page waits for the slowest broker that it queries.
const CLIENT_LIST_TIMEOUT: Duration = Duration::from_secs(2);
const LOG_SCAN_TIMEOUT: Duration = Duration::from_mins(10);
const PROMOTION_TIMEOUT: Duration = Duration::from_secs(10);

/// The known brokers of a cluster, shared by the link tasks and the HTTP handlers.
pub struct BrokerRegistry {
    state: watch::Sender<ClusterState>,
    /// A separate channel, so that link tasks are not woken by every broker's report.
    desired_state: watch::Sender<Arc<DesiredState>>,
    /// A separate channel for the same reason.
    hub_addresses: watch::Sender<BTreeSet<SocketAddr>>,
    /// A separate channel for the same reason.
    directory: watch::Sender<Option<Arc<ShardDirectory>>>,
    pod_domain: Option<String>,
    denial_log: Mutex<DenialLog>,
    history: Mutex<History>,
}

impl BrokerRegistry {
    /// Creates a registry. With `pod_domain`, lookups return DNS names instead of addresses.
    pub fn new(state: ClusterState, pod_domain: Option<String>) -> Self {
        Self {
            state: watch::Sender::new(state),
            desired_state: watch::Sender::default(),
            hub_addresses: watch::Sender::default(),
            directory: watch::Sender::default(),
            pod_domain,
            denial_log: Mutex::default(),
            history: Mutex::default(),
        }
    }

    /// Returns a receiver that is notified of every change.
    pub fn subscribe(&self) -> watch::Receiver<ClusterState> {
        self.state.subscribe()
    }

    /// Returns a receiver that is notified of each new revision.
    pub fn subscribe_to_desired_state(&self) -> watch::Receiver<Arc<DesiredState>> {
        self.desired_state.subscribe()
    }

    /// Returns a receiver that is notified when the hubs' link addresses change.
    pub fn subscribe_to_hub_addresses(&self) -> watch::Receiver<BTreeSet<SocketAddr>> {
        self.hub_addresses.subscribe()
    }

    /// Returns a receiver of the directory to send to hubs, which is `None` until it is loaded.
    pub fn subscribe_to_directory(&self) -> watch::Receiver<Option<Arc<ShardDirectory>>> {
        self.directory.subscribe()
    }

    /// Sends the directory to the hubs again, which is the response to a proposal.
    pub fn resend_directory(&self) {
        self.directory.send_modify(|_| ());
    }

    /// Calls `edit`, and notifies the subscribers to the state and, if it changes, the directory.
    pub fn update(&self, edit: impl FnOnce(&mut ClusterState)) {
        self.state.send_modify(|state| {
            edit(state);
            // Under the state's lock, so that a directory never replaces a newer one.
            let directory = state.build_directory().map(Arc::new);
            self.directory
                .send_if_modified(|current| std::mem::replace(current, directory) != *current);
        });
    }

    /// Waits until the state satisfies `predicate`.
    pub async fn wait_until(&self, predicate: impl FnMut(&ClusterState) -> bool) {
        self.subscribe().wait_for(predicate).await.expect("the registry owns the sender");
    }

    /// Calls [`ClusterState::update_from_kubernetes`], and notifies the affected subscribers.
    pub fn update_from_kubernetes(
        &self,
        desired_state: &Arc<DesiredState>,
        endpoints: &BTreeMap<Endpoint, PodState>,
        unsynced_namespaces: Vec<String>,
    ) {
        self.update(|state| {
            state.update_from_kubernetes(desired_state.clone(), endpoints, unsynced_namespaces);
        });
        self.desired_state.send_if_modified(|current| {
            std::mem::replace(current, desired_state.clone()).revision != desired_state.revision
        });
        let hubs = endpoints.keys().filter(|endpoint| endpoint.is_hub());
        let addresses = hubs.map(Endpoint::link_address).collect();
        self.hub_addresses
            .send_if_modified(|current| std::mem::replace(current, addresses) != *current);
    }

    /// Returns the current owners. The retained ones are from the hub with the newest revision.
    pub fn get_owners(&self) -> ClusterOwners {
        let desired_state = self.get_desired_state();
        let state = self.state.borrow();
        let reports =
            state.iter_live_hubs().map(|hub| hub.report).filter(|report| !report.lacks_history);
        ClusterOwners::new(desired_state, reports.max_by_key(|report| report.revision).cloned())
    }

    /// Calls [`decide_isolation`] with the current state.
    pub fn decide_isolation(&self, namespace: &str, topics: &[String]) -> Option<bool> {
        let desired_state = self.get_desired_state();
        let state = self.state.borrow();
        let hub_reports = Vec::from_iter(state.iter_live_hubs().map(|hub| &**hub.report));
        decide_isolation(&desired_state, &hub_reports, namespace, topics)
    }

    /// Counts a denial of `action`, and logs it at a limited rate.
    pub fn record_denial(&self, action: Action, denial: &str) {
        if self.denial_log.lock().record(action, denial, Instant::now()) {
            tracing::warn!("access denied: {denial}");
        }
    }

    /// The number of denials by action, as a metric's samples.
    pub fn collect_denial_samples(&self) -> [([&'static str; 1], f64); 3] {
        self.denial_log.lock().collect_samples()
    }

    /// Records the state of the link to `endpoint`.
    pub fn record_connection(&self, endpoint: &Endpoint, connection: ConnectionState) {
        self.update(|state| state.record_connection(endpoint, connection));
    }
}

/// Returns `None` if the link fails, or after `request_timeout`.
async fn send_admin_request(
    requests: RequestSender,
    request: AdminRequest,
    shard: Option<u32>,
    request_timeout: Duration,
) -> Option<Result<AdminResponse, AdminError>> {
    let (response_sender, response) = oneshot::channel();
    let round_trip = async {
        requests
            .send(Box::new(LinkRequest::Admin { request, shard, response_sender }))
            .await
            .ok()?;
        response.await.ok()
    };
    timeout(request_timeout, round_trip).await.ok()?
}

impl Brokers for BrokerRegistry {
    fn list_nodes(&self) -> Vec<Node> {
        let state = self.state.borrow();
        let to_node = |LiveBroker { endpoint, pod_report, .. }| Node {
            address: endpoint.address,
            name: (self.pod_domain.as_ref())
                .map(|domain| format_pod_host(endpoint.address, &endpoint.namespace, domain)),
            location: Some(PodLocation {
                namespace: endpoint.namespace.clone(),
                node: endpoint.node_name.clone(),
            }),
            report: pod_report.clone(),
        };
        state.iter_live_brokers().map(to_node).collect()
    }

    fn list_unreachable_brokers(&self) -> Vec<UnreachableBroker> {
        self.state.borrow().list_unreachable_brokers()
    }

    fn has_tenants(&self) -> bool {
        true
    }

    fn history(&self) -> &Mutex<History> {
        &self.history
    }

    fn list_nsqctl_flags(&self) -> Vec<String> {
        let state = self.state.borrow();
        state.id().list_nsqctl_flags(&state.id().namespace)
    }

    fn get_desired_state(&self) -> Arc<DesiredState> {
        self.desired_state.borrow().clone()
    }

    fn list_hubs(&self) -> Vec<String> {
        let state = self.state.borrow();
        let shards = state.list_shards().into_iter();
        let mut served: Vec<_> = shards
            .filter_map(|shard| Some((shard, state.find_leader(shard)?.report)))
            .filter(|(_, report)| report.revision > 0)
            .collect();
        served.sort_by_key(|(_, report)| report.is_draining);
        served.into_iter().map(|(shard, _)| state.id().hub_pod_name(shard)).collect()
    }

    async fn send_request(
        &self,
        hub: &str,
        request: AdminRequest,
    ) -> Result<AdminResponse, AdminError> {
        let request_timeout = match request {
            AdminRequest::Redrive { .. } | AdminRequest::EditMessages { .. } => LOG_SCAN_TIMEOUT,
            _ => ADMIN_REQUEST_TIMEOUT,
        };
        let (requests, shard) = parse_ordinal(hub)
            .and_then(|shard| {
                let state = self.state.borrow();
                let leader = state.find_leader(shard)?.hub;
                Some((leader.requests.clone(), leader.supports_replication.then_some(shard)))
            })
            .ok_or_else(|| {
                AdminError::Unavailable(format!("the shard of {hub} has no reachable leader"))
            })?;
        if let (None, Some(operation)) = (shard, request.find_version_3_operation()) {
            return Err(AdminError::Unavailable(format!(
                "{hub} runs a release that cannot {operation}; try again after its upgrade"
            )));
        }
        send_admin_request(requests, request, shard, request_timeout).await.unwrap_or_else(|| {
            Err(AdminError::Unavailable(format!(
                "no response for the shard of {hub} (timeout {request_timeout:?}); \
                 its leader may have executed the request"
            )))
        })
    }

    async fn fetch_clients(&self, node: &Node, topic: &str) -> Option<Vec<ClientConnection>> {
        let request = AdminRequest::Clients { topic: topic.to_owned() };
        let requests = (self.state.borrow().iter_live_brokers())
            .find(|broker| broker.endpoint.address == node.address)?
            .requests
            .clone();
        match send_admin_request(requests, request, None, CLIENT_LIST_TIMEOUT).await? {
            Ok(AdminResponse::Clients(clients)) => Some(clients),
            _ => None,
        }
    }

    fn tombstone_topic(&self, node: &Node, topic: &str) {
        let state = self.state.borrow();
        for broker in
            state.iter_live_brokers().filter(|broker| broker.endpoint.address == node.address)
        {
            let frame = ToBroker::Tombstone { topic: topic.to_owned() };
            if let Err(error) = broker.requests.try_send(Box::new(LinkRequest::Frame(frame))) {
                tracing::warn!(topic, address = %node.address, %error, "cannot queue a tombstone");
            }
        }
    }

    fn authorize(
        &self,
        principal: &Principal,
        action: Action,
        topic: &str,
        channel: Option<&str>,
    ) -> Result<(), Denial> {
        check_rights(&self.get_owners(), principal, action, topic, channel)
            .inspect_err(|denial| self.record_denial(action, &denial.to_string()))
    }

    fn deny_admin_request(&self, address: IpAddr, path: &str, requirement: &str) -> String {
        let denial = format!("the client at {address} may not call {path}: {requirement}");
        self.record_denial(Action::Administer, &denial);
        denial
    }

    fn summarize_replication(&self) -> ReplicationSummary {
        self.state.borrow().summarize_replication()
    }

    async fn force_promotion(&self, promotion: Promotion) -> Result<ShardSummary, AdminError> {
        let Promotion { shard, hub, version } = promotion;
        let requests = self.state.borrow().find_live_hub(hub).map(|hub| hub.requests.clone());
        let round_trip = async {
            let frame = ToBroker::ForcePromotion { shard, version };
            requests?.send(Box::new(LinkRequest::Frame(frame))).await.ok()?;
            self.wait_until(|state| state.summarize_shard(shard).version > version).await;
            Some(self.state.borrow().summarize_shard(shard))
        };
        match timeout(PROMOTION_TIMEOUT, round_trip).await {
            Ok(Some(summary)) if summary.leader == Some(hub) => Ok(summary),
            Ok(Some(_)) => Err(AdminError::Invalid(format!(
                "another hub has replaced version {version} of the record of shard {shard}"
            ))),
            _ => Err(AdminError::Unavailable(format!(
                "hub {hub} has not taken over shard {shard} (timeout {PROMOTION_TIMEOUT:?}); \
                 it may still do so"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;
    use crate::cluster_state::RecordStatus;
    use crate::cluster_state::fixtures::{create_hub_report, create_record, create_state};

    /// Connects hub 1, which leads `led_shards` and has a replica of shard 0.
    fn connect_hub(
        led_shards: &[(u32, u64)],
        leader: u32,
    ) -> (BrokerRegistry, mpsc::Receiver<Box<LinkRequest>>) {
        let report = create_hub_report(1, led_shards, &[(0, &create_record(4, &[leader]))]);
        let registry = BrokerRegistry::new(create_state([report.clone()]), None);
        let (requests, receiver) = mpsc::channel(1);
        let connection = ConnectionState::Live {
            report: Arc::new(report),
            requests,
            supports_replication: true,
        };
        registry.record_connection(&Endpoint::example("main-hub-1", "10.0.0.1"), connection);
        (registry, receiver)
    }

    #[tokio::test]
    async fn hub_with_two_shards_is_one_node_and_receives_the_requests_of_both() {
        let (registry, mut receiver) = connect_hub(&[(1, 2), (0, 5)], 1);
        let depths = registry.list_nodes().into_iter().map(|node| node.report.topics[0].depth);
        assert_eq!(Vec::from_iter(depths), [7]);
        assert_eq!(registry.list_hubs(), ["main-hub-0", "main-hub-1"]);
        let request = AdminRequest::Redrive { topic: "t".into(), channel: "c".into(), id: None };
        let (response, ()) = tokio::join!(registry.send_request("main-hub-0", request), async {
            let Some(LinkRequest::Admin { shard: Some(0), response_sender, .. }) =
                receiver.recv().await.map(|request| *request)
            else {
                panic!("expected a request for shard 0");
            };
            response_sender.send(Ok(AdminResponse::Redriven(3))).unwrap();
        });
        assert!(matches!(response, Ok(AdminResponse::Redriven(3))));
    }

    #[tokio::test]
    async fn forced_promotion_succeeds_only_if_the_next_record_names_that_hub() {
        for (next_leader, expected) in [(1, Some(5)), (0, None)] {
            let (registry, mut receiver) = connect_hub(&[], 0);
            let promotion = Promotion { shard: 0, hub: 1, version: 4 };
            let (result, ()) = tokio::join!(registry.force_promotion(promotion), async {
                assert!(matches!(
                    receiver.recv().await.as_deref(),
                    Some(LinkRequest::Frame(ToBroker::ForcePromotion { shard: 0, version: 4 }))
                ));
                let records = [(0, create_record(5, &[next_leader]))].into();
                registry.update(|state| state.set_stored_records(records, RecordStatus::Current));
            });
            assert_eq!(result.ok().map(|summary| summary.version), expected);
        }
    }

    #[test]
    fn hub_addresses_change_only_with_hub_endpoints() {
        let registry = BrokerRegistry::new(create_state([]), None);
        let mut addresses = registry.subscribe_to_hub_addresses();
        let set_endpoints = |hub_host: u8, sidecar_host: u8| {
            let endpoints =
                [("main-hub-0", hub_host), ("app", sidecar_host)].map(|(name, host)| {
                    (Endpoint::example(name, &format!("10.0.0.{host}")), PodState::Active)
                });
            registry.update_from_kubernetes(&Arc::default(), &endpoints.into(), Vec::new());
        };
        set_endpoints(1, 2);
        assert_eq!(*addresses.borrow_and_update(), ["10.0.0.1:4153".parse().unwrap()].into());
        set_endpoints(1, 3);
        assert!(!addresses.has_changed().unwrap());
        set_endpoints(4, 3);
        assert!(addresses.has_changed().unwrap());
        assert_eq!(*addresses.borrow(), ["10.0.0.4:4153".parse().unwrap()].into());
    }
}
