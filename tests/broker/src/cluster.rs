//! Hubs and sidecars on loopback. The test process acts as discovery.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use nsq_auth::PodIdentity;
use nsq_catalog::{AdminError, DeclaredTopic, DesiredState, Home};
use nsq_link::SecureLink;
use nsq_net::{Credentials, Role};
use nsq_peer::{AdminRequest, AdminResponse, FromBroker, Report, ToBroker};
use nsq_settings::{Acks, TopicSettings};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use crate::{Broker, CertificateAuthority, MockDiscovery, Nsqd, WAIT_TIMEOUT, wait_until};

/// A set of hubs, with the credentials and desired state that their sidecars share.
pub struct Cluster {
    pub hubs: Vec<Broker>,
    pub discovery: MockDiscovery,
    /// The base command line of every broker.
    nsqd: Nsqd,
    /// For each initial hub, its link address and the address at which other brokers dial it.
    hub_addresses: Vec<(SocketAddr, SocketAddr)>,
    authority: CertificateAuthority,
    credentials: TempDir,
    desired_state: Arc<DesiredState>,
}

impl Cluster {
    /// Starts the hubs, and declares one topic with its channels.
    pub fn start(nsqd: Nsqd, hub_count: u32, topic: &str, channels: &[&str], acks: Acks) -> Self {
        let declared_topic = DeclaredTopic {
            settings: Some(TopicSettings { acks: Some(acks), ..TopicSettings::default() }),
            channels: channels.iter().map(|name| (name.to_string(), Default::default())).collect(),
            ..Default::default()
        };
        Self::start_with_topic(nsqd, hub_count, topic, declared_topic)
    }

    /// Starts hubs without replication, and declares `topic` as `declared_topic`.
    pub fn start_with_topic(
        nsqd: Nsqd,
        hub_count: u32,
        topic: &str,
        declared_topic: DeclaredTopic,
    ) -> Self {
        Self::start_replicated(nsqd, hub_count, 1, topic, declared_topic)
    }

    /// Starts hubs that keep `replication_factor` replicas of each shard, declares `topic` as
    /// `declared_topic`, and waits until every hub is ready.
    pub fn start_replicated(
        nsqd: Nsqd,
        hub_count: u32,
        replication_factor: u32,
        topic: &str,
        declared_topic: DeclaredTopic,
    ) -> Self {
        Self::start_with_data(nsqd, hub_count, replication_factor, topic, declared_topic, |_, _| ())
    }

    /// Like [`Self::start_replicated`], but first calls `populate` with the ordinal and the data
    /// directory of each hub.
    pub fn start_with_data(
        nsqd: Nsqd,
        hub_count: u32,
        replication_factor: u32,
        topic: &str,
        declared_topic: DeclaredTopic,
        populate: impl Fn(usize, &Path),
    ) -> Self {
        let addresses =
            (0..hub_count).map(|_| find_unused_address()).map(|hub| (hub, hub)).collect();
        Self::start_at(nsqd, addresses, replication_factor, topic, declared_topic, populate)
    }

    /// Like [`Self::start_with_data`], with a hub for each of `hub_addresses`. It listens on the
    /// first address of the pair, and other brokers dial the second.
    pub fn start_at(
        nsqd: Nsqd,
        hub_addresses: Vec<(SocketAddr, SocketAddr)>,
        replication_factor: u32,
        topic: &str,
        declared_topic: DeclaredTopic,
        populate: impl Fn(usize, &Path),
    ) -> Self {
        let revision = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
        let desired_state = DesiredState {
            revision,
            hubs: hub_addresses.len() as u32,
            replication_factor,
            default_acks: declared_topic.settings.as_ref().and_then(|settings| settings.acks),
            topics: [(topic.into(), declared_topic)].into(),
            ..Default::default()
        };
        let authority = CertificateAuthority::generate();
        let (desired_state, credentials) = (Arc::new(desired_state), issue_credentials(&authority));
        let directory = get_role_directory(Role::Discovery, credentials.path());
        let mut cluster = Self {
            hubs: Vec::new(),
            discovery: MockDiscovery::start(
                Credentials::open(directory).unwrap(),
                desired_state.clone(),
            ),
            nsqd,
            hub_addresses: hub_addresses.clone(),
            authority,
            credentials,
            desired_state,
        };
        for (ordinal, (address, _)) in hub_addresses.into_iter().enumerate() {
            let hub = cluster.prepare_hub(ordinal, address);
            cluster.hubs.push(hub.start_with_data(|directory| populate(ordinal, directory)));
        }
        for hub in &cluster.hubs {
            cluster.wait_for_desired_state(hub, Role::Hub);
            wait_until("a hub to be ready", || hub.http().get("/ready").status == 200);
        }
        cluster
    }

    /// Declares `home` for `topic`, and waits until every hub has applied it.
    pub fn set_home(&mut self, topic: &str, home: Home) {
        self.edit_desired_state(|state| {
            state.topics.get_mut(topic).expect("the topic is declared").home = Some(home);
        });
        self.wait_for_hubs();
    }

    /// Waits until every hub has applied the desired state.
    pub fn wait_for_hubs(&self) {
        self.hubs.iter().for_each(|hub| self.wait_for_desired_state(hub, Role::Hub));
    }

    /// Waits until each hub leads its own shard, and has every other one in sync.
    pub fn wait_until_replicated(&self) {
        let hub_count = self.hubs.len();
        wait_until("every replica to be in sync", || {
            let (reports, records) = (self.discovery.get_reports(), self.discovery.get_records());
            reports.len() == hub_count
                && reports.iter().all(|(hub, report)| {
                    let in_sync = report.replicas.iter().filter(|replica| {
                        records.get(&replica.shard).is_some_and(|record| {
                            record.contains(*hub, replica.id) && record.leader == replica.shard
                        })
                    });
                    report.shard == Some(*hub) && in_sync.count() == hub_count
                })
        });
    }

    /// Sends the hubs a new revision of the desired state, without waiting for them.
    pub fn edit_desired_state(&mut self, edit: impl FnOnce(&mut DesiredState)) {
        let desired_state = Arc::make_mut(&mut self.desired_state);
        desired_state.revision += 1;
        edit(desired_state);
        self.discovery.set_desired_state(self.desired_state.clone());
    }

    /// Starts a sidecar with the cluster's default level, as the webhook does. It accepts clients
    /// before it has a link to a hub.
    pub fn start_sidecar(&self, name: &str) -> Broker {
        self.prepare_sidecar(name).start()
    }

    /// Like [`Self::start_sidecar`], with the certificate and the flag of a pod that has `identity`.
    pub fn start_member_sidecar(&self, identity: &PodIdentity) -> Broker {
        let PodIdentity { namespace, service_account } = identity;
        let credentials = self.issue_sidecar_credentials(namespace);
        (self.prepare_sidecar(service_account))
            .with_flag(format!("--link-credentials={}", credentials.display()))
            .with_flag(format!("--pod-identity={namespace}/{service_account}"))
            .start()
    }

    /// Returns the directory with the credentials of the sidecars in `namespace`.
    pub fn issue_sidecar_credentials(&self, namespace: &str) -> PathBuf {
        let directory = self.credentials.path().join(namespace);
        if !directory.exists() {
            let hosts = [format!("*.{namespace}.pod.cluster.local")];
            write_credentials(&self.authority, Role::Sidecar, &hosts, &directory);
        }
        directory
    }

    fn prepare_sidecar(&self, name: &str) -> Nsqd {
        let command = self.build_command(Role::Sidecar, name, (Ipv4Addr::LOCALHOST, 0).into());
        let flag = self.desired_state.default_acks.map(|acks| format!("--default-acks={acks}"));
        flag.into_iter().fold(command, Nsqd::with_flag)
    }

    /// Starts a sidecar, and waits until it has received the desired state from a hub.
    pub fn start_linked_sidecar(&self, name: &str) -> Broker {
        let sidecar = self.start_sidecar(name);
        self.wait_for_desired_state(&sidecar, Role::Sidecar);
        sidecar
    }

    /// Announces a hub to discovery, and returns its command line.
    fn prepare_hub(&self, ordinal: usize, link_address: SocketAddr) -> Nsqd {
        self.discovery.set_hub_address(ordinal as u32, link_address);
        self.build_command(Role::Hub, &format!("hub-{ordinal}"), link_address).apply_hub_flags()
    }

    fn build_command(&self, role: Role, name: &str, link_address: SocketAddr) -> Nsqd {
        let credentials = get_role_directory(role, self.credentials.path());
        (self.hub_addresses.iter())
            .map(|&(hub, dial_address)| if hub == link_address { hub } else { dial_address })
            .fold(self.nsqd.clone(), |nsqd, hub| nsqd.with_flag(format!("--hubs={hub}")))
            .with_flag(format!("--role={role:?}").to_lowercase())
            .with_flag(format!("--name={name}"))
            .with_flag(format!("--link-credentials={}", credentials.display()))
            .with_flag(format!("--link-address={link_address}"))
    }

    /// Replaces a hub with an empty one at an address that `--hubs` does not list. A shard
    /// that has no other replica restarts empty.
    pub fn move_hub(&mut self, ordinal: usize) {
        self.hubs[ordinal].kill();
        self.discovery.remove_unreplicated_records(ordinal as u32);
        self.hubs[ordinal] = self.prepare_hub(ordinal, find_unused_address()).start();
        self.wait_for_desired_state(&self.hubs[ordinal], Role::Hub);
    }

    /// Sends the hubs' addresses as discovery does, and keeps the link open until `is_done`.
    pub fn send_hub_addresses(&self, broker: &Broker, role: Role, is_done: impl Fn() -> bool) {
        let addresses = self.hubs.iter().map(|hub| hub.address("LINK")).collect();
        let request = Some(ToBroker::HubAddresses(addresses));
        self.exchange_frames(broker, role, request, |_| is_done().then_some(()))
    }

    /// Loads the link credentials of `role`.
    pub fn load_credentials(&self, role: Role) -> Credentials {
        Credentials::open(get_role_directory(role, self.credentials.path())).unwrap()
    }

    /// Sends an admin request over the link, as discovery does.
    pub fn send_admin_request(
        &self,
        broker: &Broker,
        role: Role,
        request: AdminRequest,
    ) -> Result<AdminResponse, AdminError> {
        self.send_request(broker, role, None, request)
    }

    /// Sends an admin request to the broker of `shard` at `hub`.
    pub fn send_shard_request(
        &self,
        hub: &Broker,
        shard: u32,
        request: AdminRequest,
    ) -> Result<AdminResponse, AdminError> {
        self.send_request(hub, Role::Hub, Some(shard), request)
    }

    fn send_request(
        &self,
        broker: &Broker,
        role: Role,
        shard: Option<u32>,
        request: AdminRequest,
    ) -> Result<AdminResponse, AdminError> {
        self.exchange_frames(
            broker,
            role,
            Some(ToBroker::AdminRequest { request_id: 1, request, shard }),
            |frame| match frame {
                FromBroker::AdminResponse { result: outcome, .. } => Some(outcome),
                _ => None,
            },
        )
    }

    /// Waits until the broker sends discovery a report that satisfies `predicate`.
    pub fn wait_for_report(
        &self,
        broker: &Broker,
        role: Role,
        predicate: impl Fn(&Report) -> bool,
    ) {
        self.exchange_frames(broker, role, None, |frame| {
            matches!(frame, FromBroker::Report(report) if predicate(&report)).then_some(())
        })
    }

    /// Waits until `broker` has applied the desired state. It is sent only to hubs, which forward
    /// it to sidecars.
    pub fn wait_for_desired_state(&self, broker: &Broker, role: Role) {
        self.wait_for_report(broker, role, |report| report.revision == self.desired_state.revision);
    }

    /// Opens a discovery link, sends `request`, and reads frames until `match_frame` returns a
    /// value.
    fn exchange_frames<T>(
        &self,
        broker: &Broker,
        role: Role,
        request: Option<ToBroker>,
        match_frame: impl Fn(FromBroker) -> Option<T>,
    ) -> T {
        let credentials = self.load_credentials(Role::Discovery);
        let exchange = async {
            let mut link =
                SecureLink::connect(broker.address("LINK"), role, &credentials, "discovery")
                    .await?;
            link.set_max_receive_len(nsq_link::MAX_FRAME_LEN);
            if let Some(message) = request {
                link.send(&message).await?;
            }
            loop {
                if let Some(value) = match_frame(link.receive().await?) {
                    return std::io::Result::Ok(value);
                }
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let result = runtime.block_on(async { tokio::time::timeout(WAIT_TIMEOUT, exchange).await });
        result.expect("timed out waiting for the expected frame").expect("the link failed")
    }
}

/// Returns a loopback address for a server, which must be known before it starts. The port is
/// below the ephemeral range, so the kernel cannot assign it to another socket in the meantime.
pub fn find_unused_address() -> SocketAddr {
    static NEXT_PORT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..30_000).into());
    loop {
        let address = (Ipv4Addr::LOCALHOST, NEXT_PORT.fetch_add(1, Ordering::Relaxed)).into();
        // The socket must not listen: a child that another thread is forking can briefly inherit
        // it.
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        if socket.bind(address).is_ok() {
            return address;
        }
    }
}

fn get_role_directory(role: Role, credentials: &Path) -> PathBuf {
    credentials.join(role.dns_name())
}

fn issue_credentials(authority: &CertificateAuthority) -> TempDir {
    let credentials = tempfile::tempdir().unwrap();
    for role in [Role::Hub, Role::Sidecar, Role::Discovery] {
        write_credentials(authority, role, &[], &get_role_directory(role, credentials.path()));
    }
    credentials
}

fn write_credentials(
    authority: &CertificateAuthority,
    role: Role,
    hosts: &[String],
    directory: &Path,
) {
    let identity = authority.issue_with_hosts(role.dns_name(), hosts);
    fs::create_dir(directory).unwrap();
    fs::write(directory.join("ca.crt"), authority.pem()).unwrap();
    fs::write(directory.join("tls.crt"), identity.certificate).unwrap();
    fs::write(directory.join("tls.key"), identity.key).unwrap();
}
