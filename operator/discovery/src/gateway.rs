//! The port through which users of member namespaces use their topics. Every Kubernetes user can
//! reach it through the API server, so it trusts no address, and serves only authenticated tunnels.

mod api;
mod authenticator;
mod can_i;
mod findings;
mod hub_tunnel;
mod stats;
mod tunnel_limiter;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use kube::Client;
use nsq_api::config_map::Membership;
use nsq_api::gateway::{TUNNEL_HEADER, TUNNEL_PROTOCOL, TunnelRequest};
use nsq_catalog::AdminError;
use nsq_http::{ApiError, ApiResult};
use nsq_link::IDLE_TIMEOUT;
use nsq_net::{ConnectionSet, Credentials, SocketAddrs};
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;

use self::api::GatewayApi;
use self::authenticator::Authenticator;
pub use self::can_i::create_can_i_route;
use self::hub_tunnel::HubDialer;
use self::tunnel_limiter::TunnelLimiter;
use crate::events::EventSender;
use crate::registry::BrokerRegistry;

/// Connections that have not become tunnels yet. Each needs about 50 KiB.
const MAX_HANDSHAKE_COUNT: usize = 256;

/// Ample for a [`TunnelRequest`] and the headers that proxies add.
const MAX_REQUEST_HEAD_BYTES: usize = 16 << 10;

/// The state that the gateway's connections share.
pub struct Gateway {
    credentials: Credentials,
    membership: watch::Receiver<Membership>,
    authenticator: Authenticator,
    limiter: TunnelLimiter,
    api: GatewayApi,
    hub_dialer: HubDialer,
}

impl Gateway {
    /// Creates a gateway that identifies itself to hubs as `local_name`.
    pub fn new(
        client: Client,
        credentials: Credentials,
        local_name: String,
        registry: Arc<BrokerRegistry>,
        membership: watch::Receiver<Membership>,
        events: EventSender,
    ) -> Self {
        let id = registry.subscribe().borrow().id().clone();
        Self {
            authenticator: Authenticator::new(client, id, membership.clone()),
            limiter: TunnelLimiter::default(),
            api: GatewayApi::new(registry.clone(), membership.clone(), events),
            hub_dialer: HubDialer::new(credentials.clone(), local_name, registry),
            credentials,
            membership,
        }
    }

    /// Serves `listener` until the future is dropped.
    pub async fn serve(self, listener: TcpListener) {
        let credentials = self.credentials.clone();
        let routes = Router::new().route("/tunnel", get(open_tunnel)).with_state(Arc::new(self));
        let mut handshakes = ConnectionSet::new(MAX_HANDSHAKE_COUNT);
        loop {
            let (socket, addresses) = nsq_net::accept(&listener).await;
            let (credentials, routes) = (credentials.clone(), routes.clone());
            handshakes.spawn(addresses.remote.ip(), async move {
                let serve = async {
                    let stream = timeout(IDLE_TIMEOUT, credentials.accept_any_client(socket)).await??;
                    let service = TowerToHyperService::new(routes.layer(Extension(addresses)));
                    let connection = http1::Builder::new()
                        .timer(TokioTimer::new())
                        .max_buf_size(MAX_REQUEST_HEAD_BYTES)
                        .serve_connection(TokioIo::new(stream), service);
                    anyhow::Ok(connection.with_upgrades().await?)
                };
                if let Err(error) = serve.await {
                    tracing::debug!(%error, remote = %addresses.remote, "gateway connection failed");
                }
            });
        }
    }
}

async fn open_tunnel(
    State(gateway): State<Arc<Gateway>>,
    Extension(addresses): Extension<SocketAddrs>,
    mut request: Request,
) -> ApiResult {
    let tunnel = (request.headers().get(TUNNEL_HEADER))
        .and_then(|value| serde_json::from_slice::<TunnelRequest>(value.as_bytes()).ok());
    let Some((tunnel, upgrade)) = tunnel.zip(request.extensions_mut().remove::<OnUpgrade>()) else {
        let cause = format!("expected an upgrade request with the header {TUNNEL_HEADER}");
        return Err(AdminError::Invalid(cause).into());
    };
    let TunnelRequest { namespace, credential, hub } = tunnel;
    let caller = gateway.authenticator.authenticate(&namespace, &credential).await?;
    let permit = gateway.limiter.try_acquire(&namespace, caller.is_editor)?;
    let hub_stream = match hub {
        Some(_) if !caller.is_editor => return Err(ApiError::forbidden(api::VIEWER_DENIAL)),
        Some(ordinal) => Some(gateway.hub_dialer.dial(ordinal, caller.principal.clone()).await?),
        None => None,
    };
    let (router, mut membership) = (gateway.api.create_router(caller), gateway.membership.clone());
    tokio::spawn(async move {
        let Ok(stream) = upgrade.await.map(TokioIo::new) else { return };
        let serve = async {
            match hub_stream {
                Some(hub_stream) => relay_streams(stream, hub_stream).await,
                None => nsq_http::serve_connection(stream, addresses, router).await,
            }
        };
        tokio::select! {
            () = serve => {}
            () = permit.wait_for_eviction() => {
                tracing::warn!(namespace, "closing a tunnel, since the gateway is full");
            }
            _ = membership.wait_for(|members| !members.namespaces.contains(&namespace)) => {}
        }
    });
    let headers = [(header::CONNECTION, "Upgrade"), (header::UPGRADE, TUNNEL_PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

async fn relay_streams(
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    mut hub: impl AsyncRead + AsyncWrite + Unpin,
) {
    if let Err(error) = copy_bidirectional(&mut client, &mut hub).await {
        tracing::debug!(%error, "tunnel closed with an error");
    }
}
