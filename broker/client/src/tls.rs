//! TLS configuration for outgoing connections.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use nsq_net::{create_crypto_provider, read_certificates, read_private_key};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_rustls::TlsConnector;

use crate::Stream;

/// The files and options of a TLS client.
#[derive(Clone, Default)]
pub struct TlsSettings {
    /// The PEM file of trusted root certificates. `None` uses the system's.
    pub roots: Option<PathBuf>,
    /// The PEM file of the client's certificate chain. Requires `key`.
    pub certificate: Option<PathBuf>,
    /// The PEM file of the client's private key.
    pub key: Option<PathBuf>,
    /// Whether to accept any server certificate.
    pub skip_verify: bool,
    /// Whether to require TLS 1.3.
    pub requires_tls13: bool,
}

impl TlsSettings {
    /// Loads the files and builds a connector.
    pub fn build_connector(&self) -> anyhow::Result<TlsConnector> {
        let provider = create_crypto_provider();
        let skip_verifier = Arc::new(SkipVerifier(provider.signature_verification_algorithms));
        let tls13_only = [&rustls::version::TLS13];
        let versions = if self.requires_tls13 { &tls13_only } else { rustls::ALL_VERSIONS };
        let builder =
            ClientConfig::builder_with_provider(provider).with_protocol_versions(versions)?;
        let builder = if self.skip_verify {
            builder.dangerous().with_custom_certificate_verifier(skip_verifier)
        } else {
            builder.with_root_certificates(load_root_certificates(self.roots.as_deref())?)
        };
        let config = match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(chain), Some(key)) => builder.with_client_auth_cert(
                read_certificates(chain).context("tls_cert")?,
                read_private_key(key).context("tls_key")?,
            )?,
            _ => bail!("tls_cert and tls_key must be set together"),
        };
        Ok(Arc::new(config).into())
    }
}

/// Loads the root certificates in `file`, or the system's if it is `None`.
pub fn load_root_certificates(file: Option<&Path>) -> anyhow::Result<RootCertStore> {
    let mut store = RootCertStore::empty();
    let (root_count, _) = store.add_parsable_certificates(match file {
        Some(file) => read_certificates(file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    anyhow::ensure!(
        root_count > 0,
        "no root certificate was found; specify a CA file, or set SSL_CERT_FILE"
    );
    Ok(store)
}

/// Performs a TLS handshake on `stream`, verifying the server's certificate against `host`.
pub async fn start_tls(tls: &TlsConnector, host: &str, stream: Stream) -> anyhow::Result<Stream> {
    let name = ServerName::try_from(host.to_owned())?;
    Ok(Box::new(tls.connect(name, stream).await.context("TLS failed")?))
}

/// Implements `tls_insecure_skip_verify`: accepts any certificate whose private key the server has.
#[derive(Debug)]
struct SkipVerifier(WebPkiSupportedAlgorithms);

type TlsResult<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for SkipVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> TlsResult<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }
}
