use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{Acceptor, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{LazyConfigAcceptor, TlsConnector, TlsStream};

use crate::Role;
use crate::pem::{create_read_error, read_certificates, read_private_key};

/// The mutual TLS credentials in a directory with `ca.crt` (one or more CAs), `tls.crt` and
/// `tls.key`, such as a mounted Secret. The files are read for each handshake, so a renewal needs
/// no restart.
#[derive(Clone, Debug)]
pub struct Credentials {
    directory: PathBuf,
}

struct TlsMaterial {
    roots: Arc<RootCertStore>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl Credentials {
    /// Opens the credentials in `directory`. Fails if a file is missing or malformed.
    pub fn open(directory: impl Into<PathBuf>) -> io::Result<Self> {
        let credentials = Self { directory: directory.into() };
        credentials.load()?;
        Ok(credentials)
    }

    /// Performs the client side of a TLS handshake. The server's certificate must have `role`.
    pub async fn connect<S>(&self, stream: S, role: Role) -> io::Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let TlsMaterial { roots, chain, key } = self.load()?;
        let mut config = ClientConfig::builder_with_provider(create_crypto_provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)
            .map_err(io::Error::other)?;
        // Each connection has its own configuration, so a session cache would never be used.
        config.resumption = Resumption::disabled();
        let connector = TlsConnector::from(Arc::new(config));
        Ok(connector.connect(role.server_name(), stream).await?.into())
    }

    /// Performs the server side of a TLS handshake, and returns the role of the client's
    /// certificate.
    pub async fn accept<S>(&self, stream: S) -> io::Result<(TlsStream<S>, Role)>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        // Loading parses a private key, which is expensive, so wait for a ClientHello first.
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let TlsMaterial { roots, chain, key } = self.load()?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, create_crypto_provider())
            .build()
            .map_err(io::Error::other)?;
        let config = ServerConfig::builder_with_provider(create_crypto_provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .map_err(io::Error::other)?;
        let stream = handshake.into_stream(Arc::new(config)).await?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let role = certificate.and_then(Role::from_certificate);
        Ok((
            stream.into(),
            role.ok_or_else(|| {
                io::Error::other(
                    "the client certificate has no kube-nsq role as a subject alternative name",
                )
            })?,
        ))
    }

    /// Performs the server side of a TLS handshake that does not authenticate the client.
    pub async fn accept_any_client<S>(&self, stream: S) -> io::Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let TlsMaterial { chain, key, .. } = self.load()?;
        let config = ServerConfig::builder_with_provider(create_crypto_provider())
            .with_protocol_versions(&[&TLS13])
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(io::Error::other)?;
        Ok(handshake.into_stream(Arc::new(config)).await?.into())
    }

    fn load(&self) -> io::Result<TlsMaterial> {
        let mut roots = RootCertStore::empty();
        let ca_path = self.directory.join("ca.crt");
        for certificate in read_certificates(&ca_path)? {
            roots.add(certificate).map_err(|error| create_read_error(&ca_path, error))?;
        }
        Ok(TlsMaterial {
            roots: Arc::new(roots),
            chain: read_certificates(&self.directory.join("tls.crt"))?,
            key: read_private_key(&self.directory.join("tls.key"))?,
        })
    }
}

/// Returns the rustls cryptography provider that every program uses.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is small and is what kube uses"
)]
pub fn create_crypto_provider() -> Arc<CryptoProvider> {
    use rustls::crypto::ring::{default_provider, kx_group};
    // By default P-384 is first, which costs milliseconds for each of a failover's new links.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    let mut provider = CryptoProvider { kx_groups, ..default_provider() };
    // By default AES-256 is first. It is slower, and no stronger than these key exchanges.
    (provider.cipher_suites)
        .sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}
