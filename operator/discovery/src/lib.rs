//! Discovery: serves nsqlookupd's HTTP API for one NsqCluster, from its EndpointSlices and its
//! brokers' reports. It also sends brokers the desired state and the client allowlist, and is
//! the arbiter of the shards' records. Its gateway serves the users of member namespaces.

mod allowlist;
mod api_probe;
mod arbiter;
mod broker_link;
mod cluster_config;
mod cluster_state;
mod dial_limiter;
mod endpoint_watcher;
mod endpoints;
mod events;
mod gateway;
mod hub_pods;
mod metrics;
pub mod name_records;
pub mod overview;
mod owners;
mod pod_addresses;
mod registry;
mod released_sidecar;
mod sidecar_report;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::Uri;
use axum::routing::get;
use kube::Client;
use nsq_api::names::{ClusterId, GATEWAY_PORT, LOOKUP_PORT};
use nsq_http::{AdminAccess, ApiResult, Params, build_json_response};
use nsq_memory::MemoryBudget;
use nsq_net::Credentials;
use nsq_peer::AdminInterface;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use self::broker_link::BrokerDialer;
use self::cluster_state::ClusterState;
use self::events::EventSender;
use self::gateway::{Gateway, create_can_i_route};
use self::overview::{DIGEST_PARAM, LONG_POLL_TIMEOUT, OVERVIEW_PATH, STATS_PARAM};
use self::registry::BrokerRegistry;

/// The minimum time between a long poll's checks. Reports arrive many times a second.
const LONG_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How long an unlisted member namespace or an unresponsive broker can delay startup.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(3);

const LOOKUP_ADDRESS: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), LOOKUP_PORT.number);
const GATEWAY_ADDRESS: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), GATEWAY_PORT.number);
/// On loopback, so that the UI is reachable only by `kubectl port-forward`, which RBAC controls.
const UI_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 4171);

/// The flags of `nsq-operator discovery`.
#[derive(clap::Args)]
pub struct Options {
    /// Name of the NsqCluster, in this pod's namespace
    #[arg(long = "cluster")]
    cluster: String,
    /// Name of this pod, shown in the brokers' logs
    #[arg(long = "pod-name", env = "POD_NAME")]
    pod_name: String,
    /// Directory that contains ca.crt, tls.crt and tls.key
    #[arg(long = "link-credentials")]
    link_credentials: PathBuf,
    /// File that contains the token for admin requests from other pods
    #[arg(long = "admin-token-file")]
    admin_token_file: PathBuf,
    /// List brokers by their pods' DNS names in this domain instead of by IP address
    #[arg(long = "pod-domain")]
    pod_domain: Option<String>,
}

/// Runs discovery until the future is dropped. Returns only if startup fails.
pub async fn run(
    options: Options,
    client: Client,
    memory: Arc<MemoryBudget>,
) -> anyhow::Result<()> {
    let id = ClusterId { namespace: client.default_namespace().to_owned(), name: options.cluster };
    let registry = Arc::new(BrokerRegistry::new(ClusterState::new(id.clone()), options.pod_domain));
    let (proposal_sender, proposals) = mpsc::channel(arbiter::MAX_QUEUED_PROPOSALS);
    let (membership, allowlist) = (watch::Sender::default(), watch::Sender::default());
    let credentials = Credentials::open(options.link_credentials.clone())?;
    let (events, event_records) = EventSender::create_queue(options.pod_name.clone());
    let members = membership.subscribe();
    let gateway = Gateway::new(
        client.clone(),
        credentials.clone(),
        options.pod_name.clone(),
        registry.clone(),
        members.clone(),
        events.clone(),
    );
    let dialer = BrokerDialer::new(
        credentials,
        options.pod_name.clone(),
        registry.clone(),
        allowlist.subscribe(),
        proposal_sender,
        events.clone(),
        memory.limit(),
    );
    let serve = async {
        // The pod is not ready until the port is open, so no client gets a partial result.
        registry.wait_until(ClusterState::has_desired_state).await;
        timeout(STARTUP_TIMEOUT, registry.wait_until(ClusterState::has_dialed_all_brokers))
            .await
            .ok();
        tracing::info!(cluster = %id, "serving lookups");
        let access = AdminAccess::LoopbackOrToken(options.admin_token_file);
        let overview =
            Router::new().route(OVERVIEW_PATH, get(handle_overview)).with_state(registry.clone());
        let name_records = name_records::build_router(registry.clone(), access.clone());
        let routes = nsq_lookup::create_router(registry.clone(), access.clone());
        let routes = (events.add_audit_layer(routes, AdminInterface::Lookup))
            .merge(create_can_i_route(registry.clone(), members, access))
            .merge(overview.merge(name_records));
        let routes =
            metrics::add_metrics_route(routes, registry.clone(), &options.link_credentials);
        let ui = nsq_ui::create_router(registry.clone(), AdminAccess::Loopback, &id.to_string());
        let ui = events.add_audit_layer(ui, AdminInterface::Ui);
        let listen = |address| {
            nsq_net::listen(address).with_context(|| format!("cannot listen on {address}"))
        };
        tokio::join!(
            nsq_http::serve(listen(LOOKUP_ADDRESS)?, routes, memory.clone()),
            nsq_http::serve(listen(UI_ADDRESS)?, ui, memory.clone()),
            gateway.serve(listen(GATEWAY_ADDRESS)?),
        );
        Ok(())
    };
    let is_api_reachable = watch::Sender::new(true);
    let allowlist_loop = allowlist::run_allowlist_loop(
        &client,
        membership.subscribe(),
        is_api_reachable.subscribe(),
        allowlist,
    );
    let endpoint_loop =
        endpoint_watcher::run_endpoint_loop(&client, &id, &registry, Arc::new(dialer), membership);
    tokio::select! {
        result = serve => result,
        never = allowlist_loop => match never {},
        never = api_probe::run_probe_loop(&client, is_api_reachable) => match never {},
        never = endpoint_loop => match never {},
        never = events::run_event_loop(&client, &id, &registry, event_records) => match never {},
        never = nsq_lookup::run_history_loop(&*registry) => match never {},
        never = events::run_finding_event_loop(&client, &id, &registry, &options.pod_name) => match never {},
        never = hub_pods::run_hub_pod_loop(&client, &id, &registry) => match never {},
        never = arbiter::run_arbiter_loop(&client, &id, &registry, proposals) => match never {},
    }
}

async fn handle_overview(State(registry): State<Arc<BrokerRegistry>>, uri: Uri) -> ApiResult {
    let params = Params::parse(&uri)?;
    let includes_stats = params.get_boolean(STATS_PARAM) != Some(false);
    let known_digest = params.get(DIGEST_PARAM).and_then(|digest| digest.parse().ok());
    let mut state = registry.subscribe();
    let digest_changed = async {
        while Some(state.borrow_and_update().compute_convergence().compute_digest()) == known_digest
        {
            sleep(LONG_POLL_INTERVAL).await;
            state.changed().await.expect("the registry owns the sender");
        }
    };
    timeout(LONG_POLL_TIMEOUT, digest_changed).await.ok();
    Ok(build_json_response(&state.borrow().build_overview(includes_stats)))
}
