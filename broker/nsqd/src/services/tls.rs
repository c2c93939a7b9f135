//! TLS for client connections, with certificates that are reloaded when their files change.

mod config;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustls::{ProtocolVersion, ServerConfig, ServerConnection};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::config::TlsOptions;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Performs server handshakes with the current certificate.
#[derive(Debug)]
pub struct ReloadingAcceptor {
    options: TlsOptions,
    current: Mutex<(FileVersions, Arc<ServerConfig>)>,
}

/// The inode, length and modification time of the certificate, key and CA files.
type FileVersions = [Option<(u64, u64, SystemTime)>; 3];

/// The parameters that a TLS handshake negotiated.
#[derive(Clone, Debug)]
pub struct TlsHandshake {
    pub version: &'static str,
    pub cipher_suite: String,
    /// The common name of the client's certificate, or empty if it presented none.
    pub common_name: String,
}

impl ReloadingAcceptor {
    /// Loads the certificate, or returns `None` if none is configured.
    pub fn open(options: &TlsOptions) -> anyhow::Result<Option<Self>> {
        let versions = read_file_versions(options);
        let acceptor =
            |config| Self { options: options.clone(), current: Mutex::new((versions, config)) };
        Ok(config::load_server_config(options)?.map(acceptor))
    }

    /// Performs the handshake on `stream`.
    pub async fn accept<S>(&self, stream: S) -> io::Result<(TlsStream<S>, TlsHandshake)>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let handshake = TlsAcceptor::from(self.refresh_config()).accept(stream);
        let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await?;
        let stream = stream.inspect_err(|error| {
            // Log only protocol errors: health probes connect and disconnect without a handshake.
            if error.kind() == io::ErrorKind::InvalidData {
                tracing::warn!(%error, "TLS: handshake failed");
            }
        })?;
        let handshake = TlsHandshake::from_connection(stream.get_ref().1);
        Ok((stream, handshake))
    }

    /// Returns the configuration, reloaded if a file has changed. A certificate and its key are
    /// rarely replaced atomically, so the last valid pair stays in use if the reload fails.
    fn refresh_config(&self) -> Arc<ServerConfig> {
        let current_versions = read_file_versions(&self.options);
        let (loaded_versions, config) = &mut *self.current.lock();
        if std::mem::replace(loaded_versions, current_versions) != current_versions {
            match config::load_server_config(&self.options) {
                Ok(reloaded) => {
                    tracing::info!("TLS: reloaded the certificate files");
                    reloaded.into_iter().for_each(|reloaded| *config = reloaded);
                }
                Err(error) => {
                    tracing::warn!("TLS: reload failed, using the previous certificate: {error:#}")
                }
            }
        }
        config.clone()
    }
}

fn read_file_versions(options: &TlsOptions) -> FileVersions {
    [&options.tls_cert, &options.tls_key, &options.tls_root_ca_file].map(|path| {
        let file = std::fs::metadata(path.as_ref()?).ok()?;
        Some((file.ino(), file.len(), file.modified().ok()?))
    })
}

impl TlsHandshake {
    fn from_connection(connection: &ServerConnection) -> Self {
        let is_tls13 = connection.protocol_version() == Some(ProtocolVersion::TLSv1_3);
        let suite = connection.negotiated_cipher_suite().and_then(|suite| suite.suite().as_str());
        let certificate = connection.peer_certificates().and_then(<[_]>::first);
        Self {
            version: if is_tls13 { "TLS1.3" } else { "TLS1.2" },
            cipher_suite: suite.unwrap_or_default().replace("TLS13_", "TLS_"),
            common_name: certificate.and_then(|der| parse_common_name(der)).unwrap_or_default(),
        }
    }
}

/// Returns the subject's common name. As in Go, the last one is used if there are several.
fn parse_common_name(certificate: &[u8]) -> Option<String> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    Some(certificate.subject().iter_common_name().last()?.as_str().ok()?.to_owned())
}
