//! The link to one broker: dials it, receives its reports, and sends it updates and requests.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use nsq_auth::{ALLOWLIST_DELTA_INTERVAL, Allowlist};
use nsq_link::SecureLink;
use nsq_net::{Credentials, Role};
use nsq_peer::{FromBroker, ToBroker};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, interval, sleep, timeout_at};

use crate::allowlist::AllowlistSnapshot;
use crate::arbiter::Proposal;
use crate::cluster_state::{ConnectionState, LinkRequest};
use crate::dial_limiter::DialLimiter;
use crate::endpoints::Endpoint;
use crate::events::EventSender;
use crate::registry::BrokerRegistry;
use crate::released_sidecar::list_nonempty_topics;
use crate::sidecar_report::filter_sidecar_report;

const MIN_RETRY_DELAY: Duration = Duration::from_millis(50);
/// Low enough that a broker is listed within a second of starting.
const MAX_RETRY_DELAY: Duration = Duration::from_millis(400);
/// How often an unchanged desired state is sent to a hub again.
const RESYNC_INTERVAL: Duration = Duration::from_secs(30);
const MAX_QUEUED_REQUESTS: usize = 64;

/// The memory limit divided by these is the maximum frame length from a broker: 16 MiB and 64 MiB
/// by default. A report of 25,000 channels is about 6 MiB, and only hubs send pages of messages.
const SIDECAR_FRAME_DIVISOR: usize = 16;
const HUB_FRAME_DIVISOR: usize = 4;

/// The state that all link tasks share.
pub struct BrokerDialer {
    credentials: Credentials,
    local_name: String,
    registry: Arc<BrokerRegistry>,
    limiter: DialLimiter,
    snapshots: watch::Receiver<Arc<AllowlistSnapshot>>,
    proposals: mpsc::Sender<Proposal>,
    events: EventSender,
    memory_limit: usize,
}

impl BrokerDialer {
    /// Creates a dialer that identifies itself as `local_name`. `memory_limit`, in bytes, bounds
    /// the frames that it accepts.
    pub fn new(
        credentials: Credentials,
        local_name: String,
        registry: Arc<BrokerRegistry>,
        snapshots: watch::Receiver<Arc<AllowlistSnapshot>>,
        proposals: mpsc::Sender<Proposal>,
        events: EventSender,
        memory_limit: usize,
    ) -> Self {
        Self {
            credentials,
            local_name,
            registry,
            limiter: DialLimiter::default(),
            snapshots,
            proposals,
            events,
            memory_limit,
        }
    }

    /// Dials `endpoint`, serves the link and redials after each failure, until the future is
    /// dropped.
    pub async fn run_link_loop(self: Arc<Self>, endpoint: Endpoint) {
        let (mut retry_delay, mut last_error_kind, mut has_timed_out) =
            (MIN_RETRY_DELAY, None, false);
        loop {
            // Boxed, so that the handshake's memory is freed while the link is open.
            let dial = Box::pin(self.dial(&endpoint));
            let dial_result = self.limiter.run_dial(has_timed_out, dial).await;
            // Hubs never use the retry pool, where they would queue behind a failed node's
            // sidecars.
            has_timed_out = !endpoint.is_hub()
                && dial_result.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut);
            let error = match dial_result {
                Ok(link) => {
                    tracing::debug!(pod = endpoint.pod_name, "link established");
                    (retry_delay, last_error_kind) = (MIN_RETRY_DELAY, None);
                    let Err(error) = self.serve_link(link, &endpoint).await;
                    error
                }
                Err(error) => error,
            };
            if last_error_kind.replace(error.kind()) != Some(error.kind()) {
                self.record_failure(&endpoint, &error);
            }
            sleep(retry_delay).await;
            retry_delay = MAX_RETRY_DELAY.min(2 * retry_delay);
        }
    }

    fn record_failure(&self, endpoint: &Endpoint, error: &io::Error) {
        let Endpoint { pod_name: pod, address, .. } = endpoint;
        // These errors are normal while a pod starts or stops.
        match error.kind() {
            ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::UnexpectedEof => {
                tracing::debug!(pod, %address, %error, "link failed");
            }
            _ => tracing::warn!(pod, %address, %error, "link failed"),
        }
        let state = match error.kind() {
            ErrorKind::ConnectionRefused => ConnectionState::NotRunning,
            _ => ConnectionState::Unreachable,
        };
        self.registry.record_connection(endpoint, state);
    }

    async fn dial(&self, endpoint: &Endpoint) -> io::Result<SecureLink> {
        let address = endpoint.link_address();
        let role = if endpoint.is_hub() { Role::Hub } else { Role::Sidecar };
        let link = SecureLink::connect(address, role, &self.credentials, &self.local_name).await?;
        if link.peer_name() != endpoint.pod_name {
            let message = format!("address {address} now belongs to pod {:?}", link.peer_name());
            return Err(io::Error::new(ErrorKind::ConnectionRefused, message));
        }
        Ok(link)
    }

    async fn serve_link(&self, mut link: SecureLink, endpoint: &Endpoint) -> io::Result<!> {
        let (requests, mut request_receiver) = mpsc::channel::<Box<_>>(MAX_QUEUED_REQUESTS);
        let mut desired_state = self.registry.subscribe_to_desired_state();
        let mut resync_timer = interval(RESYNC_INTERVAL);
        let (mut pending_requests, mut last_request_number) =
            (HashMap::<_, oneshot::Sender<_>>::new(), 0);
        let accepts_hub_addresses = link.version() >= nsq_peer::HUB_ADDRESSES_VERSION;
        let mut hub_addresses = self.registry.subscribe_to_hub_addresses();
        hub_addresses.mark_changed();
        // `dial` has verified that a hub's endpoint has a hub's certificate.
        let supports_replication =
            endpoint.is_hub() && link.version() >= nsq_peer::REPLICATION_VERSION;
        let mut directory = self.registry.subscribe_to_directory();
        directory.mark_changed();
        let divisor = if endpoint.is_hub() { HUB_FRAME_DIVISOR } else { SIDECAR_FRAME_DIVISOR };
        link.set_max_receive_len((self.memory_limit / divisor).min(nsq_link::MAX_FRAME_LEN));
        let (mut snapshots, mut sent_snapshot) =
            (self.snapshots.clone(), Arc::<AllowlistSnapshot>::default());
        let is_released_sidecar = !endpoint.is_hub() && link.version() < nsq_peer::RIGHTS_VERSION;
        // While it is `None`, the sidecar is sent no allowlist, and keeps the one that it has.
        let mut is_isolated = (!is_released_sidecar).then_some(false);
        let (mut nonempty_topics, mut is_hidden) = (None::<Vec<String>>, false);
        let mut idle_deadline = Instant::now() + nsq_link::IDLE_TIMEOUT;
        let mut next_delta_time = Instant::now();
        loop {
            if let Some(topics) = &nonempty_topics
                && let Some(decision) = self.registry.decide_isolation(&endpoint.namespace, topics)
                && (is_isolated.replace(decision) == Some(!decision) || decision != is_hidden)
            {
                // The next link starts with a new allowlist and a new report.
                let cause = "the isolation of a sidecar of release 0.1.0 has changed";
                return Err(io::Error::new(ErrorKind::ConnectionReset, cause));
            }
            let next_desired_state = async {
                tokio::select! {
                    _ = resync_timer.tick() => {}
                    _ = desired_state.changed() => {}
                }
                desired_state.borrow_and_update().clone()
            };
            tokio::select! {
                received = timeout_at(idle_deadline, link.receive()) => {
                    idle_deadline = Instant::now() + nsq_link::IDLE_TIMEOUT;
                    match received?? {
                        FromBroker::Report(mut report) => {
                            if is_released_sidecar {
                                let topics = nonempty_topics.insert(list_nonempty_topics(&report));
                                let decision = self.registry.decide_isolation(&endpoint.namespace, topics);
                                is_hidden = decision.or(is_isolated) == Some(true);
                                report.topics.iter_mut().for_each(|topic| topic.tombstoned |= is_hidden);
                            }
                            if !endpoint.is_hub() {
                                let owners = self.registry.get_owners();
                                report = filter_sidecar_report(report, endpoint, &owners);
                            }
                            let (report, requests) = (Arc::new(report), requests.clone());
                            let state = ConnectionState::Live { report, requests, supports_replication };
                            self.registry.record_connection(endpoint, state);
                        }
                        FromBroker::ProposeRecord { shard, record } if supports_replication => {
                            self.proposals.try_send((shard, record)).ok();
                        }
                        FromBroker::Audit(record) if endpoint.is_hub() => {
                            self.events.send_record(&endpoint.pod_name, record);
                        }
                        FromBroker::Unchanged | FromBroker::ProposeRecord { .. } | FromBroker::Audit(_) => {}
                        FromBroker::AdminResponse { request_id: number, result: outcome } => {
                            if let Some(response_sender) = pending_requests.remove(&number) {
                                response_sender.send(outcome).ok();
                            }
                        }
                    }
                }
                state = next_desired_state, if endpoint.is_hub() || is_released_sidecar => {
                    if endpoint.is_hub() {
                        link.send(&ToBroker::SetDesiredState(state)).await?;
                    }
                }
                _ = timeout_at(next_delta_time, snapshots.changed()), if is_isolated.is_some() => {
                    let snapshot = snapshots.borrow_and_update().clone();
                    if is_isolated == Some(true) {
                        let empty = Allowlist { is_complete: true, ..Allowlist::default() };
                        link.send(&ToBroker::UpdateAllowlist(empty.create_empty_delta())).await?;
                    } else {
                        for delta in snapshot.compute_deltas(&sent_snapshot) {
                            link.send(&ToBroker::UpdateAllowlist(delta)).await?;
                        }
                    }
                    sent_snapshot = snapshot;
                    next_delta_time = Instant::now() + ALLOWLIST_DELTA_INTERVAL;
                }
                Ok(()) = hub_addresses.changed(), if accepts_hub_addresses => {
                    let addresses = hub_addresses.borrow_and_update().clone();
                    link.send(&ToBroker::HubAddresses(addresses)).await?;
                }
                Ok(()) = directory.changed(), if supports_replication => {
                    let directory = directory.borrow_and_update().clone();
                    if let Some(directory) = directory {
                        link.send(&ToBroker::Shards(directory)).await?;
                    }
                }
                Some(request) = request_receiver.recv() => match *request {
                    LinkRequest::Admin { request, shard, response_sender } => {
                        last_request_number += 1;
                        let request_id = last_request_number;
                        pending_requests.insert(request_id, response_sender);
                        link.send(&ToBroker::AdminRequest { request_id, request, shard }).await?;
                    }
                    LinkRequest::Frame(frame) => link.send(&frame).await?,
                },
            }
        }
    }
}
