//! A mock of discovery: it keeps a link to every hub, and is the arbiter of the shards' records.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nsq_auth::Allowlist;
use nsq_catalog::DesiredState;
use nsq_link::SecureLink;
use nsq_net::{Credentials, Role};
use nsq_peer::{
    AuditRecord, FromBroker, HubLocation, Placement, REPLICATION_VERSION, Report, ShardDirectory,
    ShardRecord, ShardRecords, ToBroker, apply_proposal,
};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{broadcast, watch};
use tokio::time::sleep;

use crate::{wait_for, wait_until};

const RETRY_DELAY: Duration = Duration::from_millis(20);
/// Tests send one command at a time.
const MAX_QUEUED_COMMANDS: usize = 16;

/// The mock. Dropping it closes its links.
pub struct MockDiscovery {
    shared: Arc<SharedState>,
    runtime: Runtime,
}

struct SharedState {
    credentials: Credentials,
    /// Each change is sent to every hub.
    api: watch::Sender<ApiState>,
    /// The latest report of each hub that has a link.
    reports: watch::Sender<BTreeMap<u32, Report>>,
    /// `None` closes the links that carry it.
    allowlist: watch::Sender<Option<Allowlist>>,
    audit_records: watch::Sender<Vec<AuditRecord>>,
    /// Frames for single hubs, by ordinal.
    commands: broadcast::Sender<(u32, ToBroker)>,
}

/// What Kubernetes would store.
#[derive(Default)]
struct ApiState {
    desired_state: Arc<DesiredState>,
    addresses: BTreeMap<u32, SocketAddr>,
    records: ShardRecords,
    is_unavailable: bool,
}

impl MockDiscovery {
    pub(crate) fn start(credentials: Credentials, desired_state: Arc<DesiredState>) -> Self {
        let shared = SharedState {
            credentials,
            api: watch::Sender::new(ApiState { desired_state, ..ApiState::default() }),
            reports: watch::Sender::default(),
            allowlist: watch::Sender::default(),
            audit_records: watch::Sender::default(),
            commands: broadcast::Sender::new(MAX_QUEUED_COMMANDS),
        };
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self { shared: Arc::new(shared), runtime }
    }

    /// Dials `hub` at `address` from now on, whenever it has no link.
    pub(crate) fn set_hub_address(&self, hub: u32, address: SocketAddr) {
        let mut is_new = false;
        self.shared.api.send_modify(|api| is_new = api.addresses.insert(hub, address).is_none());
        if is_new {
            self.runtime.spawn(self.shared.clone().run_link_loop(hub));
        }
    }

    pub(crate) fn set_desired_state(&self, desired_state: Arc<DesiredState>) {
        self.shared.api.send_modify(|api| api.desired_state = desired_state);
    }

    /// Deletes the records whose only in-sync replica is on `hub`, so their shards restart empty.
    pub(crate) fn remove_unreplicated_records(&self, hub: u32) {
        self.shared.api.send_modify(|api| {
            api.records.retain(|_, record| !record.in_sync.keys().eq([&hub]));
        });
    }

    /// While the Kubernetes API is unavailable, links stay open and every proposal is dropped.
    pub fn set_api_available(&self, is_available: bool) {
        self.shared.api.send_modify(|api| api.is_unavailable = !is_available);
    }

    /// Replaces the allowlist. With `None`, brokers lose it as when discovery is down.
    pub fn set_allowlist(&self, allowlist: Option<Allowlist>) {
        self.shared.allowlist.send_replace(allowlist);
    }

    /// Sends the allowlist to the broker at the link `address` from now on, on a link of its own.
    pub fn send_allowlist_to(&self, address: SocketAddr, role: Role) {
        let shared = self.shared.clone();
        self.runtime.spawn(async move {
            loop {
                shared.send_allowlist(address, role).await.ok();
                sleep(RETRY_DELAY).await;
            }
        });
    }

    /// Returns the stored records.
    pub fn get_records(&self) -> ShardRecords {
        self.shared.api.borrow().records.clone()
    }

    /// Returns the latest report of each hub that has a link, by ordinal.
    pub fn get_reports(&self) -> BTreeMap<u32, Report> {
        self.shared.reports.borrow().clone()
    }

    /// Returns the audit records that the hubs have sent.
    pub fn get_audit_records(&self) -> Vec<AuditRecord> {
        self.shared.audit_records.borrow().clone()
    }

    /// Waits until the record of `shard` satisfies `predicate`, and returns it.
    #[track_caller]
    pub fn wait_for_record(
        &self,
        shard: u32,
        predicate: impl Fn(&ShardRecord) -> bool,
    ) -> ShardRecord {
        wait_for(&format!("the expected record of shard {shard}"), || {
            self.get_records().remove(&shard).filter(&predicate)
        })
    }

    /// Tells `hub` once to lead `shard`, whose record has `version`, even if it is out of sync.
    #[track_caller]
    pub fn force_promotion(&self, shard: u32, hub: u32, version: u64) {
        wait_until("a link to the hub", || self.shared.reports.borrow().contains_key(&hub));
        self.shared.commands.send((hub, ToBroker::ForcePromotion { shard, version })).unwrap();
    }
}

impl SharedState {
    async fn run_link_loop(self: Arc<Self>, hub: u32) {
        loop {
            // Links fail whenever a test stops a hub.
            let Err(_) = self.serve_link(hub).await;
            self.reports.send_modify(|reports| drop(reports.remove(&hub)));
            sleep(RETRY_DELAY).await;
        }
    }

    /// Responds to each report of the broker with deltas, until there is no allowlist.
    async fn send_allowlist(&self, address: SocketAddr, role: Role) -> io::Result<()> {
        let (mut changes, mut sent) = (self.allowlist.subscribe(), Allowlist::default());
        drop(changes.wait_for(Option::is_some).await);
        let mut link = SecureLink::connect(address, role, &self.credentials, "discovery").await?;
        loop {
            let Some(allowlist) = changes.borrow_and_update().clone() else { return Ok(()) };
            for delta in Vec::from_iter(allowlist.compute_deltas(&sent)) {
                link.send(&ToBroker::UpdateAllowlist(delta)).await?;
            }
            sent = allowlist;
            tokio::select! {
                _ = changes.changed() => {}
                frame = link.receive::<FromBroker>() => drop(frame?),
            }
        }
    }

    async fn serve_link(&self, hub: u32) -> io::Result<!> {
        let address = self.api.borrow().addresses[&hub];
        let mut link =
            SecureLink::connect(address, Role::Hub, &self.credentials, "discovery").await?;
        link.set_max_receive_len(nsq_link::MAX_FRAME_LEN);
        let (mut api, mut commands) = (self.api.subscribe(), self.commands.subscribe());
        api.mark_changed();
        let mut sent_revision = None;
        loop {
            tokio::select! {
                            biased;
                            _ = api.changed() => {
                                let (desired_state, directory) = {
                                    let api = api.borrow_and_update();
                                    (api.desired_state.clone(), api.build_directory())
                                };
                                if sent_revision.replace(desired_state.revision) != sent_revision {
                                    link.send(&ToBroker::SetDesiredState(desired_state)).await?;
                                }
                                if link.version() >= REPLICATION_VERSION {
                                    link.send(&ToBroker::Shards(Arc::new(directory))).await?;
                                }
                            }
                            Ok((target, frame)) = commands.recv() => if target == hub {
                                link.send(&frame).await?;
                            },
                            frame = link.receive() => match frame? {
                                FromBroker::Report(report) => {
                                    self.reports.send_modify(|reports| drop(reports.insert(hub, report)));
                                }
                                FromBroker::ProposeRecord { shard, record } => {
                                    self.api.send_if_modified(|api| api.handle_proposal(shard, &record));
                                }
                                FromBroker::Audit(record) => {
             self.audit_records.send_modify(|records| records.push(record));
            }
                                FromBroker::Unchanged | FromBroker::AdminResponse { .. } => {}
                            },
                        }
        }
    }
}

impl ApiState {
    /// Returns whether the hubs get a response, which they also do for a rejected proposal.
    fn handle_proposal(&mut self, shard: u32, record: &ShardRecord) -> bool {
        if !self.is_unavailable {
            apply_proposal(&mut self.records, shard, record).ok();
        }
        !self.is_unavailable
    }

    /// Each hub has a node of its own. The pod UID is empty, like that of a hub without `--pod-uid`.
    fn build_directory(&self) -> ShardDirectory {
        let create_location = |hub: u32| HubLocation {
            pod_uid: String::new(),
            node: format!("node-{hub}"),
            volume_uid: format!("volume-{hub}"),
            volume_bytes: None,
        };
        ShardDirectory {
            placement: Placement::from(&*self.desired_state),
            records: Some(self.records.clone()),
            hubs: self.addresses.keys().map(|hub| (*hub, create_location(*hub))).collect(),
        }
    }
}
