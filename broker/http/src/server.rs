//! The HTTP/1 server.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nsq_memory::{MemoryBudget, MemoryPressure};
use nsq_net::{ConnectionSet, SocketAddrs};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio_util::io::InspectReader;

use crate::fragment_escaper::FragmentEscaper;

/// The timeout for reading a request's headers, including idle time. It exceeds the idle timeout of
/// clients (90 s in Go), so that no publish races with the server's close.
const IDLE_TIMEOUT: Duration = Duration::from_mins(10);

/// This many idle connections use about 40 MiB. Clients reconnect after an eviction.
const MAX_CONNECTION_COUNT: usize = 2048;

/// Serves `router` until the future is dropped. Evicts connections above a maximum count, and when
/// `memory` is near its limit.
pub async fn serve(listener: TcpListener, router: Router, memory: Arc<MemoryBudget>) {
    let connections = Arc::new(Mutex::new(ConnectionSet::new(MAX_CONNECTION_COUNT)));
    loop {
        let (socket, addresses) = nsq_net::accept(&listener).await;
        let (shared_connections, memory) = (connections.clone(), memory.clone());
        let reader = InspectReader::new(socket, move |_: &[u8]| {
            // A connection allocates buffers and responses only after a read, so check here.
            if memory.has_reached(MemoryPressure::High) {
                shared_connections.lock().evict_half();
            }
        });
        connections
            .lock()
            .spawn(addresses.remote.ip(), serve_connection(reader, addresses, router.clone()));
    }
}

/// Serves `router` on `stream` until it closes. Each request has `addresses` as an extension.
pub async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    addresses: SocketAddrs,
    router: Router,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<_>| {
        request.extensions_mut().insert(addresses);
        router.call(request)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .half_close(true)
        // Most responses are small, so copying them is cheaper than vectored writes.
        .writev(false)
        .serve_connection(TokioIo::new(FragmentEscaper::new(stream)), service);
    if let Err(error) = connection.await {
        tracing::debug!(%error, remote = %addresses.remote, "HTTP connection closed with an error");
    }
}
