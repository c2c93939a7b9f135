//! Accepts client connections on a TCP port or a unix socket, within the connection limits.

mod rejection;

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use futures::FutureExt;
use nsq_memory::{MemoryBudget, MemoryPressure};
use nsq_net::SocketAddrs;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};

use crate::busy_poll::BusyPollStream;
use crate::config::Address;
use crate::limits::ConnectionLimiter;
pub use rejection::{RejectionEncoder, close_gracefully, reject_connection};

/// The memory reserved per client connection.
const BYTES_PER_CONNECTION: usize = 32 << 10;

/// The range of `TCP_NOTSENT_LOWAT`. At the minimum, large messages lose a third of their throughput.
const MIN_UNSENT_BYTES: usize = 64 << 10;
const MAX_UNSENT_BYTES: usize = 4 << 20;

/// A bidirectional byte stream.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Duplex for S {}

/// A client's socket, with any TLS and compression layers that it has negotiated.
pub type Stream = Box<dyn Duplex>;

/// A bound listening socket.
pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    /// Binds `address`, and replaces port 0 in it with the assigned port. Errors name `flag`.
    pub fn bind(flag: &str, address: &mut Address) -> anyhow::Result<Option<Self>> {
        match address {
            Address::Off => Ok(None),
            Address::Tcp(address) => Ok(Some(Self::Tcp(bind_tcp(flag, address)?))),
            Address::Unix(path) => bind_unix(path)
                .map(|listener| Some(Self::Unix(listener)))
                .with_context(|| format!("cannot listen on {} ({flag})", path.display())),
        }
    }

    /// Spawns `serve` for each connection within the limits, and rejects the others.
    pub async fn serve<F>(
        self,
        memory: Arc<MemoryBudget>,
        encode_rejection: RejectionEncoder,
        serve: impl Fn(Stream, SocketAddrs) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let limiter = ConnectionLimiter::new(memory.clone(), BYTES_PER_CONNECTION);
        loop {
            let (stream, addresses): (Stream, _) = match &self {
                Self::Tcp(listener) => {
                    let (socket, addresses) = nsq_net::accept(listener).await;
                    limit_unsent_bytes(&socket, memory.limit(), limiter.connection_count() + 1);
                    (Box::new(BusyPollStream::new(socket)), addresses)
                }
                Self::Unix(listener) => (
                    Box::new(nsq_net::accept_with_retry(|| listener.accept()).await.0),
                    SocketAddrs::LOOPBACK,
                ),
            };
            match limiter.try_acquire(addresses.remote.ip()) {
                Ok(permit) => tokio::spawn(serve(stream, addresses).map(|()| drop(permit))),
                Err(error) => {
                    tokio::spawn(reject_connection(stream, error.to_string(), encode_rejection))
                }
            };
            // A connection allocates its buffers when its task first runs, so let it run before
            // accepting another. Otherwise a burst would exceed the memory limit.
            if memory.has_reached(MemoryPressure::Moderate) {
                tokio::task::yield_now().await;
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(listener) = self
            && let Ok(address) = listener.local_addr()
            && let Some(path) = address.as_pathname()
        {
            // If this fails, the next start replaces the stale socket file.
            let _ = std::fs::remove_file(path);
        }
    }
}

/// Sets `TCP_NOTSENT_LOWAT`. The kernel would otherwise queue megabytes for each stalled client, and
/// charge them to the container. The limit falls with `connection_count`, so that all sockets
/// together use about a sixteenth of `memory_limit`.
fn limit_unsent_bytes(socket: &TcpStream, memory_limit: usize, connection_count: usize) {
    let max_bytes =
        (memory_limit / 64 / connection_count).clamp(MIN_UNSENT_BYTES, MAX_UNSENT_BYTES);
    #[cfg(target_os = "linux")]
    if let Err(error) = socket2::SockRef::from(socket).set_tcp_notsent_lowat(max_bytes as u32) {
        tracing::debug!(%error, max_bytes, "cannot set TCP_NOTSENT_LOWAT");
    }
}

/// Binds a TCP `address`, and replaces port 0 in it with the assigned port. Errors name `flag`.
pub fn bind_tcp(flag: &str, address: &mut std::net::SocketAddr) -> anyhow::Result<TcpListener> {
    let listener = nsq_net::listen(*address)
        .with_context(|| format!("cannot listen on {address} ({flag})"))?;
    address.set_port(listener.local_addr()?.port());
    Ok(listener)
}

fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    // As in Go, a leading `@` selects Linux's abstract namespace.
    if let Some(name) = path.to_str().and_then(|path| path.strip_prefix('@')) {
        return UnixListener::bind(format!("\0{name}"));
    }
    // Remove the stale socket file of a broker that was killed.
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    let is_connection_refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(is_connection_refused)
    {
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}
