//! A process's end of a link from discovery. It sends reports, and receives the allowlist, the hubs'
//! addresses and admin requests. On a hub it also carries the desired state and shard records.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use nsq_auth::ALLOWLIST_DELTA_INTERVAL;
use nsq_catalog::{AdminError, DesiredState};
use nsq_link::{HEARTBEAT_INTERVAL, Link};
use nsq_peer::{
    AUDIT_VERSION, AdminRequest, FromBroker, REPLICATION_VERSION, ReplicaStatus, Report, ToBroker,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep_until};

use super::control_decoder::ControlDecoder;
use crate::Host;
use crate::limits::link::get_max_control_frame_len;
use crate::services::{ReplicationEvent, ReplicationPort};

/// The delay between a state change and its report, so that a burst of changes shares one.
const REPORT_DEBOUNCE: Duration = Duration::from_millis(50);
/// Lengthens that delay with the size of the report, beyond 5,000 topics and channels.
const REPORT_DEBOUNCE_PER_ENTRY: Duration = Duration::from_micros(10);

/// The link closes if allowlist deltas stop for this long, which is two of them, so that the list of a
/// partitioned discovery does not stay in effect.
const ALLOWLIST_TIMEOUT: Duration = ALLOWLIST_DELTA_INTERVAL.saturating_mul(2);

/// Serves a link from discovery until it fails.
pub async fn serve_discovery<S: AsyncRead + AsyncWrite + Unpin>(
    host: &Arc<Host>,
    mut link: Link<S>,
) -> io::Result<()> {
    let (shared, mut changes) = (host.shared(), host.watch_changes());
    let (mut last_report, mut next_report_time) = (None, Instant::now());
    let mut change_debounce = REPORT_DEBOUNCE;
    let mut pending_responses = FuturesUnordered::new();
    let mut decoder = ControlDecoder::default();
    let (allowlist_source, mut last_delta_time) =
        (shared.access.allowlist().add_source(), None::<Instant>);
    let address_source = shared.hub_addresses.add_source();
    let port = host.replication().filter(|_| link.version() >= REPLICATION_VERSION);
    let send_event = |event| _ = port.map(|port| port.send_event(event));
    let mut proposals = port.map(ReplicationPort::subscribe_to_proposals);
    let mut statuses = host.replication().map(ReplicationPort::watch_statuses);
    let mut audit_reader = shared.audit_log.create_reader();
    let sends_audit = shared.node.is_hub() && link.version() >= AUDIT_VERSION;
    link.set_max_receive_len(get_max_control_frame_len(&shared.memory));
    loop {
        tokio::select! {
            biased;
            () = sleep_until(next_report_time) => {
                if last_delta_time.is_some_and(|time| time.elapsed() > ALLOWLIST_TIMEOUT) {
                    let cause = format!("received no allowlist delta for {ALLOWLIST_TIMEOUT:?}");
                    return Err(io::Error::new(io::ErrorKind::TimedOut, cause));
                }
                // Discovery rebuilds lost shard records from the replicas in a hub's first report.
                if statuses.as_ref().is_none_or(|statuses| statuses.borrow().is_some()) {
                    let frame = create_report_frame(host, &mut last_report, link.version()).await;
                    link.send(&frame).await?;
                    let entry_count = last_report.as_ref().map_or(0, count_entries);
                    change_debounce = REPORT_DEBOUNCE.max(REPORT_DEBOUNCE_PER_ENTRY * entry_count);
                }
                next_report_time = Instant::now() + HEARTBEAT_INTERVAL;
            }
            Some(proposal) = async { proposals.as_mut()?.recv().await } => {
                link.send(&proposal).await?;
            }
            _ = changes.changed() => {
                next_report_time = next_report_time.min(Instant::now() + change_debounce);
            }
            Some(()) = async { statuses.as_mut()?.changed().await.ok() } => {
                if has_replica_state_changed(host, last_report.as_ref()) {
                    next_report_time = next_report_time.min(Instant::now() + REPORT_DEBOUNCE);
                }
            }
            Some(response) = pending_responses.next() => link.send(&response).await?,
            frame = decoder.receive_frame(&mut link) => match frame? {
                ToBroker::SetDesiredState(state) if shared.node.is_hub() => start_revision(host, state),
                ToBroker::SetDesiredState(_) => {}
                ToBroker::Shards(directory) => {
                    host.apply_volume_size(&directory);
                    send_event(ReplicationEvent::Directory(directory));
                }
                ToBroker::ForcePromotion { shard, version } => {
                    send_event(ReplicationEvent::ForcePromotion { shard, version });
                }
                ToBroker::AdminRequest { request_id, request, shard } => {
                    pending_responses.push(handle_admin_request(host, request_id, shard, request));
                }
                ToBroker::Tombstone { topic } => host.set_tombstone(&topic),
                ToBroker::HubAddresses(addresses) => address_source.set_addresses(addresses),
                ToBroker::UpdateAllowlist(delta) => {
                    allowlist_source.apply_delta(delta);
                    last_delta_time = Some(Instant::now());
                }
            },
            Some(record) = audit_reader.read_next(), if sends_audit => {
                link.send(&FromBroker::Audit(record)).await?;
            }
        }
    }
}

/// Applies a small change of the desired state at once. A large one continues in a task, so that
/// the link goes on reporting.
fn start_revision(host: &Arc<Host>, desired_state: Arc<DesiredState>) {
    let host = host.clone();
    let mut revision = Box::pin(async move { host.apply_desired_state(desired_state).await });
    if revision.as_mut().now_or_never().is_none() {
        tokio::spawn(revision);
    }
}

/// Counts the topics and channels in `report` and in those that it contains.
fn count_entries(report: &Report) -> u32 {
    let counts = report.topics.iter().map(|topic| 1 + topic.channels.len() as u32);
    counts.chain(report.hosted.iter().map(count_entries)).sum()
}

/// Whether the replicas differ from those in `last_report` by more than their statistics.
fn has_replica_state_changed(host: &Host, last_report: Option<&Report>) -> bool {
    let get_state = |replica: &ReplicaStatus| {
        (replica.shard, replica.id, replica.state, replica.record.clone())
    };
    last_report.is_none_or(|report| {
        report.replicas.iter().map(get_state).ne(host.list_replicas().iter().map(get_state))
    })
}

/// Returns the current report, or `Unchanged` if it equals `last_report`, which it then replaces.
async fn create_report_frame(
    host: &Host,
    last_report: &mut Option<Report>,
    link_version: u32,
) -> FromBroker {
    let mut report = host.create_report();
    // A discovery of release 0.1.0 does not add them.
    if link_version < REPLICATION_VERSION
        && report.shard.is_some()
        && let Some(desired_state) = host.find_desired_state()
    {
        report.add_declared_topics(&desired_state);
    }
    let last_revision = last_report.as_ref().map(|report| report.revision);
    // Resources become Ready when hubs report their revision, so it must survive a crash. Every shard
    // that opens here inherits the local catalog. If the save fails, the report is still sent: a
    // full disk must not remove the hub from lookups.
    let must_save = report.is_hub && last_revision != Some(report.revision);
    if must_save && host.local().catalog().save().await.is_err() {
        report.revision = last_revision.unwrap_or(0);
    }
    if last_report.as_ref() == Some(&report) {
        return FromBroker::Unchanged;
    }
    *last_report = Some(report.clone());
    FromBroker::Report(report)
}

async fn handle_admin_request(
    host: &Host,
    request_id: u64,
    shard: Option<u32>,
    request: AdminRequest,
) -> FromBroker {
    let result = if host.shared().node.is_hub() || matches!(request, AdminRequest::Clients { .. }) {
        host.handle_admin_request(shard, request).await
    } else {
        Err(AdminError::Unavailable("only a hub handles this admin request".to_owned()))
    };
    FromBroker::AdminResponse { request_id, result }
}
