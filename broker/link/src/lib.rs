//! A connection of length-prefixed frames that begins with a version handshake.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use nsq_net::{Credentials, Role};
use nsq_peer::{Hello, LinkPurpose};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsStream;
use tokio_util::codec::{Framed, FramedParts, LengthDelimitedCodec, LengthDelimitedCodecError};

/// The longest interval between two frames that a broker sends on a link.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// A link fails if it receives nothing for this long. It is also the timeout of a handshake and
/// of a send.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// The longest frame in bytes. It exceeds the largest message that a broker can be set to accept.
pub const MAX_FRAME_LEN: usize = 1 << 30;

/// The receive limit during the handshake. A [`Hello`] holds two numbers and a host name.
const MAX_HELLO_LEN: usize = 4 << 10;

/// The receive limit after the handshake, until [`Link::set_max_receive_len`] is called.
const DEFAULT_MAX_RECEIVE_LEN: usize = 8 << 20;

/// Buffers grow to fit the frames. Discovery has a link to every broker, so they start small.
const INITIAL_BUFFER_LEN: usize = 256;

/// A link over mutual TLS.
pub type SecureLink = Link<TlsStream<TcpStream>>;

/// A connection to a peer whose name and link version are known.
#[derive(Debug)]
pub struct Link<S> {
    frames: Framed<S, LengthDelimitedCodec>,
    peer_hello: Hello,
    version: u32,
    max_receive_len: usize,
}

/// Opens the stream of a link to `address`, whose certificate must have `role`. It has no timeout.
pub async fn connect_tls(
    address: SocketAddr,
    role: Role,
    credentials: &Credentials,
) -> io::Result<TlsStream<TcpStream>> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    credentials.connect(socket, role).await
}

impl SecureLink {
    /// Connects to the broker at `address`, whose certificate must have `role`, and sends it
    /// `local_name`.
    pub async fn connect(
        address: SocketAddr,
        role: Role,
        credentials: &Credentials,
        local_name: &str,
    ) -> io::Result<Self> {
        timeout(IDLE_TIMEOUT, async {
            Self::handshake(connect_tls(address, role, credentials).await?, local_name).await
        })
        .await?
    }

    /// Runs the TLS and link handshakes on an incoming connection. Returns the link and the role
    /// in the peer's certificate.
    pub async fn accept(
        socket: TcpStream,
        credentials: &Credentials,
        local_name: &str,
    ) -> io::Result<(Self, Role)> {
        timeout(IDLE_TIMEOUT, async {
            let (stream, role) = credentials.accept(socket).await?;
            Ok((Self::handshake(stream, local_name).await?, role))
        })
        .await?
    }

    /// The peer's end-entity certificate, in DER.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        Some(self.frames.get_ref().get_ref().1.peer_certificates()?.first()?)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Link<S> {
    /// Exchanges names and versions over a stream whose peer is already trusted.
    pub async fn handshake(stream: S, local_name: &str) -> io::Result<Self> {
        Self::exchange_hello(stream, &Hello::new(local_name)).await
    }

    /// Like [`Self::handshake`], but sends `local_hello`.
    pub async fn exchange_hello(stream: S, local_hello: &Hello) -> io::Result<Self> {
        let frames = Framed::with_capacity(stream, LengthDelimitedCodec::new(), INITIAL_BUFFER_LEN);
        let mut link =
            Self { frames, peer_hello: Hello::new(""), version: 0, max_receive_len: MAX_HELLO_LEN };
        link.send(local_hello).await?;
        let peer_hello: Hello = link.receive().await?;
        link.version = peer_hello
            .negotiate_version()
            .map_err(|error| io::Error::new(io::ErrorKind::Unsupported, error))?;
        link.peer_hello = peer_hello;
        link.max_receive_len = DEFAULT_MAX_RECEIVE_LEN;
        Ok(link)
    }

    /// Makes [`Self::receive`] fail at the header of any frame longer than `max_len` bytes.
    pub fn set_max_receive_len(&mut self, max_len: usize) {
        self.max_receive_len = max_len;
    }

    /// The name that the peer sent in the handshake.
    pub fn peer_name(&self) -> &str {
        &self.peer_hello.name
    }

    /// What the peer opened the link for.
    pub fn purpose(&self) -> LinkPurpose {
        self.peer_hello.purpose
    }

    /// The shard that the peer claims to lead.
    pub fn peer_shard(&self) -> Option<u32> {
        self.peer_hello.shard
    }

    /// The newest link version that both ends support.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Sends `message` as a JSON frame. Fails if the write takes longer than [`IDLE_TIMEOUT`].
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let frame = Bytes::from(serde_json::to_vec(message)?);
        // The codec has one limit for both directions.
        self.frames.codec_mut().set_max_frame_length(MAX_FRAME_LEN);
        timeout(IDLE_TIMEOUT, self.frames.send(frame)).await?
    }

    /// Receives a JSON frame. It is cancel safe.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        Ok(serde_json::from_slice(&self.receive_bytes().await?)?)
    }

    /// Receives a frame without decoding it. It is cancel safe.
    pub async fn receive_bytes(&mut self) -> io::Result<Bytes> {
        self.frames.codec_mut().set_max_frame_length(self.max_receive_len);
        match self.frames.next().await.ok_or(io::ErrorKind::UnexpectedEof)? {
            Ok(frame) => Ok(frame.freeze()),
            Err(error) => Err(match error.downcast::<LengthDelimitedCodecError>() {
                Ok(_) => {
                    let max_len = self.max_receive_len;
                    let cause = format!("invalid control frame: length exceeds {max_len} bytes");
                    io::Error::new(io::ErrorKind::InvalidData, cause)
                }
                Err(error) => error,
            }),
        }
    }

    /// Replaces the stream with a wrapper of it, and keeps the bytes that were already read.
    pub fn map_stream<T>(self, wrap: impl FnOnce(S) -> T) -> Link<T> {
        let Self { frames, peer_hello, version, max_receive_len } = self;
        let FramedParts { io, codec, read_buf, write_buf, .. } = frames.into_parts();
        let mut parts = FramedParts::new::<Bytes>(wrap(io), codec);
        (parts.read_buf, parts.write_buf) = (read_buf, write_buf);
        Link { frames: Framed::from_parts(parts), peer_hello, version, max_receive_len }
    }

    /// Returns the stream, and the bytes that were read from it after the last frame.
    pub fn into_parts(self) -> (S, Vec<u8>) {
        let parts = self.frames.into_parts();
        (parts.io, parts.read_buf.into())
    }
}

#[cfg(test)]
mod tests;
