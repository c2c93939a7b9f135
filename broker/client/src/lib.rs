//! A consumer and a producer for any NSQ broker, with discovery, reconnection, RDY flow control,
//! backoff, TLS, compression and AUTH. Both work on batches, to avoid a system call or a wake-up
//! per message.

mod config;
mod connection;
mod consumer;
mod dial;
mod frame_reader;
mod http;
mod lookup;
mod producer;
mod tls;

use std::sync::Arc;
use std::time::Duration;

pub use config::Config;
pub use connection::Connection;
pub use consumer::{Consumer, Message, Source};
pub use dial::{Dialer, Io, Stream, TcpDialer};
pub use frame_reader::BrokerError;
pub use http::{ApiError, HttpClient, build_target};
pub use lookup::{Lookup, Node};
pub use producer::{PartialPublishError, Producer};
pub use tls::{TlsSettings, load_root_certificates};

/// Opens connections to brokers with a shared configuration.
#[derive(Clone)]
pub struct Client {
    config: Arc<Config>,
    dial: Arc<dyn Dialer>,
    tls: Option<tokio_rustls::TlsConnector>,
}

impl Client {
    /// Validates `config` and loads its TLS files. Connections are opened through `dial`.
    pub fn new(config: Config, dial: Arc<dyn Dialer>) -> anyhow::Result<Self> {
        anyhow::ensure!(
            !(config.snappy && config.deflate),
            "the options snappy and deflate are mutually exclusive"
        );
        let tls = config.tls_v1.then(|| config.tls.build_connector()).transpose()?;
        Ok(Self { config: Arc::new(config), dial, tls })
    }
}

/// Runs `future`, and fails with an error that names `operation` if it exceeds `timeout`.
async fn with_timeout<T>(
    operation: &str,
    timeout: Duration,
    future: impl Future<Output = T>,
) -> anyhow::Result<T> {
    let result = tokio::time::timeout(timeout, future).await;
    result.map_err(|_| anyhow::anyhow!("{operation} timed out after {timeout:?}"))
}
