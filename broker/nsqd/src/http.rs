//! The routes of nsqd's HTTP API.

mod access;
mod admin;
mod body;
mod config;
mod connection;
mod delay;
mod memory_pressure;
mod metrics;
mod publish;
mod stats;
mod status;

use std::sync::Arc;

use axum::extract::{FromRef, State};
use axum::routing::{get, post};
use axum::{Extension, Router, middleware};
use nsq_http::with_fallbacks;
use nsq_net::SocketAddrs;
use nsq_peer::AdminInterface;

use crate::config::TlsRequired;
use crate::{Broker, Host};

use crate::listener::Stream;

pub(crate) use connection::{encode_rejection, serve};

type BrokerState = State<Arc<Broker>>;

/// The router's state. Each request gets the current front, so a connection outlives a shard.
#[derive(Clone)]
struct HostState(Arc<Host>);

impl FromRef<HostState> for Arc<Broker> {
    fn from_ref(HostState(host): &HostState) -> Self {
        host.front()
    }
}

/// Creates the router with all endpoints.
pub fn create_router(host: Arc<Host>) -> Router {
    let broker = host.local();
    let memory_layer =
        middleware::from_fn_with_state(host.clone(), memory_pressure::wait_for_memory);
    let routes = Router::new()
        .route("/pub", post(publish::handle_pub))
        .route("/mpub", post(publish::handle_mpub))
        .route("/ping", get(status::handle_ping))
        .route("/ready", get(status::handle_ready))
        .route("/info", get(status::handle_info))
        .route("/stats", get(stats::handle_stats).layer(memory_layer.clone()))
        .route("/metrics", get(metrics::handle_metrics).layer(memory_layer.clone()));
    // One broker of a cluster sees too little of it for a diagnosis.
    let finding_routes = match broker.node().is_clustered() {
        true => Router::new(),
        false => {
            nsq_lookup::build_finding_routes(host.clone(), broker.access().admin_access(), false)
                .route_layer(memory_layer)
        }
    };
    let admin_routes = admin::create_routes()
        .route("/config/{option}", get(config::get_option).put(config::set_option))
        .with_state(HostState(host.clone()))
        .merge(nsq_lookup::build_message_routes(host.clone(), broker.access().admin_access()));
    let audit_log = host.shared().audit_log.clone();
    let admin_routes =
        nsq_lookup::add_audit_layer(admin_routes, AdminInterface::Broker, move |record| {
            audit_log.append(record);
        });
    with_fallbacks(routes.with_state(HostState(host)).merge(admin_routes).merge(finding_routes))
}

/// Creates the router for the plaintext port, which enforces `--tls-required`.
pub fn create_plaintext_router(host: Arc<Host>) -> Router {
    let (broker, router) = (host.local().clone(), create_router(host));
    match broker.options().tls.required() {
        TlsRequired::Everywhere => {
            router.layer(middleware::from_fn_with_state(broker, access::require_tls))
        }
        TlsRequired::Nowhere | TlsRequired::ExceptHttp => router,
    }
}

/// Performs the TLS handshake, and then serves HTTP requests on `stream`.
pub async fn serve_tls(
    broker: Arc<Broker>,
    stream: Stream,
    addresses: SocketAddrs,
    router: Router,
) {
    if let Some(acceptor) = broker.access().tls_acceptor()
        && let Ok((stream, handshake)) = acceptor.accept(stream).await
    {
        let router = Router::new().fallback_service(router).layer(Extension(Arc::new(handshake)));
        serve(broker.clone(), Box::new(stream), addresses, router).await;
    }
}
