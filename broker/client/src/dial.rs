//! Opens byte streams to servers.

use std::any::Any;
use std::io;
use std::net::SocketAddr;

use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};

/// A bidirectional asynchronous byte stream.
pub trait Io: AsyncRead + AsyncWrite + Any + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Any + Send + Unpin> Io for T {}

/// A byte stream of any transport: TCP, TLS, compressed or port-forwarded.
pub type Stream = Box<dyn Io>;

/// A transport that opens streams to servers.
pub trait Dialer: Send + Sync {
    /// Opens a stream to `address`, which is `host:port`.
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>>;

    /// Like [`Self::dial`], but binds the socket to `local_address` first.
    fn dial_from<'a>(
        &'a self,
        _local_address: &'a str,
        _address: &'a str,
    ) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async { Err(io::Error::other("local_addr requires a direct TCP connection")) })
    }

    /// Returns the name that the TLS certificate of the server at `address` must contain.
    fn server_name<'a>(&self, address: &'a str) -> &'a str {
        address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
    }
}

/// Dials plain TCP connections, with Nagle's algorithm disabled.
pub struct TcpDialer;

impl Dialer for TcpDialer {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move {
            let socket = TcpStream::connect(&nsq_net::resolve(address).await?[..]).await?;
            socket.set_nodelay(true)?;
            Ok(Box::new(socket) as Stream)
        })
    }

    fn dial_from<'a>(
        &'a self,
        local_address: &'a str,
        address: &'a str,
    ) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move {
            let mut last_error = io::Error::other(format!("{address} has no IP address"));
            for remote in nsq_net::resolve(address).await? {
                match connect_from(local_address, remote).await {
                    Ok(socket) => return Ok(Box::new(socket) as Stream),
                    Err(error) => last_error = error,
                }
            }
            Err(io::Error::new(
                last_error.kind(),
                format!("from local_addr {local_address}: {last_error}"),
            ))
        })
    }
}

async fn connect_from(local_address: &str, remote: SocketAddr) -> io::Result<TcpStream> {
    let (socket, wildcard) = match remote {
        SocketAddr::V4(_) => (TcpSocket::new_v4()?, "0.0.0.0"),
        SocketAddr::V6(_) => (TcpSocket::new_v6()?, "[::]"),
    };
    let host = if local_address.starts_with(':') { wildcard } else { "" };
    let candidates = nsq_net::resolve(&format!("{host}{local_address}")).await?;
    let local = candidates.into_iter().find(|local| local.is_ipv4() == remote.is_ipv4());
    socket.bind(local.ok_or_else(|| {
        io::Error::other(format!("its IP version differs from that of {remote}"))
    })?)?;
    socket.set_nodelay(true)?;
    socket.connect(remote).await
}
