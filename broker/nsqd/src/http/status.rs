//! `/ping`, `/ready` and `/info`.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use nsq_catalog::Catalog;
use nsq_http::{build_json_response, build_text_response};
use nsq_protocol::NSQ_VERSION;
use nsq_queue::SECOND;

use super::{BrokerState, HostState};
use crate::Host;
use crate::clock::to_nanos;
use crate::config::{Address, Role};

/// Returns NSQ's health string: `OK`, or `NOK` with the cause as an error.
pub(super) fn check_health(host: &Host) -> Result<&'static str, String> {
    host.find_disk_error().map_or(Ok("OK"), |error| Err(format!("NOK - {error}")))
}

/// `/ping`: responds with 500 while the broker is unhealthy.
pub(super) async fn handle_ping(State(HostState(host)): State<HostState>) -> Response {
    match check_health(&host) {
        Ok(health) => build_text_response(health),
        Err(health) => {
            (StatusCode::INTERNAL_SERVER_ERROR, build_text_response(health)).into_response()
        }
    }
}

/// `/ready`: whether a Kubernetes Service should route new clients to this broker.
pub(super) async fn handle_ready(State(HostState(host)): State<HostState>) -> Response {
    let unready_reason = match host.replication() {
        _ if host.is_draining() => Some("leaving"),
        Some(_) if !host.local().catalog().read(Catalog::has_desired_state) => {
            Some("waiting for the catalog")
        }
        Some(port) if !port.is_ready() => Some("waiting for the replicas to be in sync"),
        _ => None,
    };
    unready_reason.map_or_else(
        || build_text_response("OK"),
        |cause| (StatusCode::SERVICE_UNAVAILABLE, build_text_response(cause)).into_response(),
    )
}

/// `/info`: the broker's version, addresses and client limits.
pub async fn handle_info(State(broker): BrokerState) -> Response {
    let options = broker.options();
    let role = options.cluster.role.map(|role| match role {
        Role::Sidecar => "sidecar",
        Role::Hub => "hub",
    });
    let get_port = |address: &Address| match address {
        Address::Unix(_) => -1,
        _ => i32::from(address.port()),
    };
    build_json_response(&serde_json::json!({
        "version": NSQ_VERSION,
        "kube_nsq_version": env!("CARGO_PKG_VERSION"),
        "role": role,
        "broadcast_address": broker.node().broadcast_address(),
        "hostname": broker.node().hostname(),
        "http_port": get_port(&options.http_address),
        "tcp_port": get_port(&options.tcp_address),
        "start_time": broker.node().clock().start_time() / SECOND,
        "max_heartbeat_interval": to_nanos(options.negotiation.max_heartbeat_interval),
        "max_output_buffer_size": options.negotiation.max_output_buffer_size,
        "max_output_buffer_timeout": to_nanos(options.negotiation.max_output_buffer_timeout),
        "max_deflate_level": options.negotiation.max_deflate_level,
        "topology_zone": options.integration.topology_zone,
        "topology_region": options.integration.topology_region,
    }))
}
