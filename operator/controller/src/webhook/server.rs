//! The webhook's HTTPS accept loop.

use std::time::Duration;

use axum::Router;
use nsq_net::ConnectionSet;
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves `router` over TLS until the future is dropped. Above `max_connection_count`, it closes
/// the oldest connection of the remote address that has the most.
pub async fn serve_tls(
    listener: TcpListener,
    acceptor: TlsAcceptor,
    router: Router,
    max_connection_count: usize,
) {
    let mut connections = ConnectionSet::new(max_connection_count);
    loop {
        let (socket, addresses) = nsq_net::accept(&listener).await;
        let (handshake, router) = (acceptor.accept(socket), router.clone());
        connections.spawn(addresses.remote.ip(), async move {
            let result = timeout(HANDSHAKE_TIMEOUT, handshake).await;
            match result.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(stream) => nsq_http::serve_connection(stream, addresses, router).await,
                Err(error) => {
                    tracing::warn!(%error, remote = %addresses.remote, "TLS handshake failed")
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;
    use std::sync::Arc;

    use rustls::server::ResolvesServerCertUsingSni;
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpStream;

    use super::*;

    #[tokio::test]
    async fn oldest_connection_is_closed_above_the_limit() {
        const LIMIT: usize = 16;
        let config = rustls::ServerConfig::builder_with_provider(nsq_net::create_crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve_tls(listener, Arc::new(config).into(), Router::new(), LIMIT));

        let mut clients = Vec::new();
        for _ in 0..=LIMIT {
            clients.push(TcpStream::connect(address).await.unwrap());
        }
        // Without eviction, only the handshake timeout would close it.
        let read = timeout(HANDSHAKE_TIMEOUT / 2, clients[0].read_u8()).await.unwrap();
        assert_eq!(read.unwrap_err().kind(), ErrorKind::UnexpectedEof);
        for client in &clients[1..] {
            assert_eq!(client.try_read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        }
    }
}
