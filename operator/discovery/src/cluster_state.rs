//! The brokers that Kubernetes lists, and the state of the link to each.

#[cfg(test)]
pub mod fixtures;
mod pod_report;
mod records;
mod shards;
mod summary;
mod unreachable;

use std::collections::BTreeMap;
use std::sync::Arc;

use nsq_api::names::ClusterId;
use nsq_catalog::{AdminError, DesiredState};
use nsq_peer::{AdminRequest, AdminResponse, Report, ShardRecords, ToBroker};
use tokio::sync::{mpsc, oneshot};

use self::pod_report::PodReport;
pub use self::records::{HubPods, RecordStatus};
use crate::endpoints::{Endpoint, PodState};

/// A request that a link task forwards to its broker.
pub enum LinkRequest {
    Admin {
        request: AdminRequest,
        /// See [`ToBroker::AdminRequest`].
        shard: Option<u32>,
        response_sender: oneshot::Sender<Result<AdminResponse, AdminError>>,
    },
    /// A frame that has no response.
    Frame(ToBroker),
}

/// Queues requests for a link. They are boxed, because an idle channel holds 32 slots.
pub type RequestSender = mpsc::Sender<Box<LinkRequest>>;

/// The state of the link to one broker.
#[derive(Default)]
pub enum ConnectionState {
    /// The first dial has not produced a report or an error yet.
    #[default]
    Pending,
    /// The connection was refused: the pod exists, but its broker is not running.
    NotRunning,
    /// The link failed for any other reason.
    Unreachable,
    /// The link is open, and `report` is the broker's latest.
    Live { report: Arc<Report>, requests: RequestSender, supports_replication: bool },
}

/// A broker whose link is open.
#[derive(Clone, Copy)]
pub struct LiveBroker<'a> {
    pub endpoint: &'a Endpoint,
    pub report: &'a Arc<Report>,
    /// `report` merged with those that it hosts, except for shards that another hub now leads. It
    /// also has the declared topics that a shard has not opened.
    pub pod_report: &'a Arc<Report>,
    pub requests: &'a RequestSender,
    pub supports_replication: bool,
}

#[derive(Default)]
struct BrokerState {
    pod_state: PodState,
    connection: ConnectionState,
    /// The last revision that the broker reported. It is kept when the link fails.
    revision: u64,
    /// See [`LiveBroker::pod_report`]. It is cached, because every lookup reads it.
    pod_report: Option<PodReport>,
}

impl BrokerState {
    fn update_pod_report(
        &mut self,
        endpoint: &Endpoint,
        records: &ShardRecords,
        desired_state: &DesiredState,
    ) {
        let previous = self.pod_report.take();
        let ConnectionState::Live { report, .. } = &self.connection else { return };
        let merged = endpoint.parse_hub_ordinal().map(|hub| {
            let is_counted = |broker: &Report| {
                broker.shard.is_none_or(|shard| shards::is_leader(records, shard, hub, report))
            };
            let has_shard = (report.iter_brokers())
                .any(|broker| broker.shard.is_some() && broker.revision > 0 && is_counted(broker));
            match has_shard {
                true => {
                    PodReport::complete(report.merge_hosted(is_counted), desired_state, previous)
                }
                false => PodReport::new(Arc::new(report.merge_hosted(is_counted))),
            }
        });
        let pod_report = merged.unwrap_or_else(|| PodReport::new(report.clone()));
        self.revision = self.pod_report.insert(pod_report).report().revision;
    }
}

/// Discovery's view of one cluster. It performs no I/O.
pub struct ClusterState {
    id: ClusterId,
    desired_state: Arc<DesiredState>,
    brokers: BTreeMap<Endpoint, BrokerState>,
    /// The member namespaces whose EndpointSlices have not been listed yet.
    unsynced_namespaces: Vec<String>,
    /// See [`Self::records`].
    records: ShardRecords,
    /// The contents of the shards' ConfigMap at its last read.
    stored_records: ShardRecords,
    /// `None` until that ConfigMap has been read.
    record_status: Option<RecordStatus>,
    /// `None` until the pods have been listed.
    hub_pods: Option<HubPods>,
}

impl ClusterState {
    /// Creates the state of the cluster `id`, of which nothing is known yet.
    pub fn new(id: ClusterId) -> Self {
        Self {
            id,
            desired_state: Arc::default(),
            brokers: BTreeMap::new(),
            unsynced_namespaces: Vec::new(),
            records: ShardRecords::new(),
            stored_records: ShardRecords::new(),
            record_status: None,
            hub_pods: None,
        }
    }

    /// The cluster's namespace and name.
    pub fn id(&self) -> &ClusterId {
        &self.id
    }

    /// Replaces the desired state and the set of brokers. Remaining brokers keep their link state.
    pub fn update_from_kubernetes(
        &mut self,
        desired_state: Arc<DesiredState>,
        endpoints: &BTreeMap<Endpoint, PodState>,
        unsynced_namespaces: Vec<String>,
    ) {
        if std::mem::replace(&mut self.desired_state, desired_state).revision
            != self.desired_state.revision
        {
            self.update_pod_reports();
        }
        self.unsynced_namespaces = unsynced_namespaces;
        self.brokers.retain(|endpoint, _| endpoints.contains_key(endpoint));
        for (endpoint, pod_state) in endpoints {
            self.brokers.entry(endpoint.clone()).or_default().pod_state = *pod_state;
        }
    }

    /// Records the state of the link to `endpoint`, unless that is no longer listed.
    pub fn record_connection(&mut self, endpoint: &Endpoint, connection: ConnectionState) {
        if let ConnectionState::Live { report, supports_replication: true, .. } = &connection {
            let replicas = report.replicas.iter();
            self.merge_records(
                replicas.filter_map(|replica| Some((replica.shard, replica.record.as_ref()?))),
            );
        }
        let Some(broker) = self.brokers.get_mut(endpoint) else { return };
        broker.connection = connection;
        broker.update_pod_report(endpoint, &self.records, &self.desired_state);
    }

    fn update_pod_reports(&mut self) {
        for (endpoint, broker) in &mut self.brokers {
            broker.update_pod_report(endpoint, &self.records, &self.desired_state);
        }
    }

    /// Whether a valid ConfigMap has been read.
    pub fn has_desired_state(&self) -> bool {
        self.desired_state.revision > 0
    }

    /// Whether every namespace has been listed, and every broker has reported or failed.
    pub fn has_dialed_all_brokers(&self) -> bool {
        self.unsynced_namespaces.is_empty()
            && !self.iter_connections().any(|(_, state)| matches!(state, ConnectionState::Pending))
    }

    /// Returns every listed broker with its link state, hubs first.
    pub fn iter_connections(&self) -> impl Iterator<Item = (&Endpoint, &ConnectionState)> {
        self.brokers.iter().map(|(endpoint, broker)| (endpoint, &broker.connection))
    }

    /// Returns the brokers whose link is open, hubs first.
    pub fn iter_live_brokers(&self) -> impl Iterator<Item = LiveBroker<'_>> {
        self.brokers.iter().filter_map(|(endpoint, broker)| match broker.connection {
            ConnectionState::Live { ref report, ref requests, supports_replication } => {
                let pod_report = broker.pod_report.as_ref().map_or(report, PodReport::report);
                Some(LiveBroker { endpoint, report, pod_report, requests, supports_replication })
            }
            _ => None,
        })
    }

    /// Returns the hubs whose link is open.
    pub fn iter_live_hubs(&self) -> impl Iterator<Item = LiveBroker<'_>> {
        self.iter_live_brokers().take_while(|broker| broker.endpoint.is_hub())
    }

    /// Returns the hub with `ordinal`, if its link is open.
    pub fn find_live_hub(&self, ordinal: u32) -> Option<LiveBroker<'_>> {
        self.iter_live_hubs().find(|hub| hub.endpoint.has_hub_ordinal(ordinal))
    }
}
