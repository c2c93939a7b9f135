//! Adapts a [`Dialer`] to hyper's connection pool.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{self, Poll};
use std::time::Duration;

use anyhow::anyhow;
use futures::future::BoxFuture;
use hyper::Uri;
use hyper::http::uri::Scheme;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use tokio_rustls::TlsConnector;

use super::HttpClient;
use crate::tls::{TlsSettings, start_tls};
use crate::{Dialer, Stream, with_timeout};

#[derive(Clone)]
pub struct Connector {
    dial: Arc<dyn Dialer>,
    connect_timeout: Duration,
    /// Created on first use, because loading the system's root certificates takes time and memory.
    tls: Arc<OnceLock<anyhow::Result<TlsConnector>>>,
}

impl Connector {
    pub fn new(
        dial: Arc<dyn Dialer>,
        connect_timeout: Duration,
        tls: Arc<OnceLock<anyhow::Result<TlsConnector>>>,
    ) -> Self {
        Self { dial, connect_timeout, tls }
    }

    async fn connect(self, url: Uri) -> anyhow::Result<Socket> {
        let address = HttpClient::format_host_port(&url);
        let mut stream =
            with_timeout("connecting", self.connect_timeout, self.dial.dial(&address)).await??;
        if url.scheme() == Some(&Scheme::HTTPS) {
            let tls = self.tls.get_or_init(|| TlsSettings::default().build_connector());
            let tls = tls.as_ref().map_err(|error| anyhow!("{error:#}"))?;
            stream = start_tls(tls, self.dial.server_name(&address), stream).await?;
        }
        Ok(Socket(TokioIo::new(stream)))
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = Socket;
    type Error = anyhow::Error;
    type Future = BoxFuture<'static, anyhow::Result<Socket>>;

    fn poll_ready(&mut self, _: &mut task::Context) -> Poll<anyhow::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        Box::pin(self.clone().connect(url))
    }
}

pub struct Socket(TokioIo<Stream>);

type IoPoll<T> = Poll<std::io::Result<T>>;

impl Connection for Socket {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context,
        buffer: ReadBufCursor,
    ) -> IoPoll<()> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl Write for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut task::Context, bytes: &[u8]) -> IoPoll<usize> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut task::Context) -> IoPoll<()> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut task::Context) -> IoPoll<()> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
