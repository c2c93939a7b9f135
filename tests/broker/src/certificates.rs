//! TLS certificates that are generated for each test.

use std::sync::Arc;

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ALL_VERSIONS, ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion};

/// A self-signed certificate authority.
pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl CertificateAuthority {
    /// Generates an authority with a new key.
    pub fn generate() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test CA");
        Self(CertifiedIssuer::self_signed(params, generate_key()).unwrap())
    }

    /// The authority's certificate, in PEM.
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Issues a client and server certificate with `name` as its common name and subject
    /// alternative name.
    pub fn issue(&self, name: &str) -> Identity {
        self.issue_with_hosts(name, &[])
    }

    /// Like [`Self::issue`], with `hosts` as further subject alternative names.
    pub fn issue_with_hosts(&self, name: &str, hosts: &[String]) -> Identity {
        let key = generate_key();
        let mut params = CertificateParams::new([&[name.to_owned()], hosts].concat()).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.extended_key_usages = vec![ServerAuth, ClientAuth];
        let certificate = params.signed_by(&key, &self.0).unwrap();
        Identity { certificate: certificate.pem(), key: key.serialize_pem() }
    }

    /// Creates a client configuration that trusts only this authority, and presents `identity`.
    pub fn create_client_config(&self, identity: Option<&Identity>) -> Arc<ClientConfig> {
        self.create_client_config_with_versions(ALL_VERSIONS, identity)
    }

    /// Like [`Self::create_client_config`], but limited to the TLS `versions`.
    pub fn create_client_config_with_versions(
        &self,
        versions: &[&'static SupportedProtocolVersion],
        identity: Option<&Identity>,
    ) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let config = ClientConfig::builder_with_provider(nsq_net::create_crypto_provider());
        let config = config.with_protocol_versions(versions).unwrap().with_root_certificates(roots);
        Arc::new(match identity.map(Identity::parse) {
            Some((chain, key)) => config.with_client_auth_cert(chain, key).unwrap(),
            None => config.with_no_client_auth(),
        })
    }
}

impl Identity {
    /// Creates a server configuration that presents this certificate and requires none from
    /// clients.
    pub fn create_server_config(&self) -> Arc<ServerConfig> {
        let (chain, key) = self.parse();
        let config = ServerConfig::builder_with_provider(nsq_net::create_crypto_provider());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        Arc::new(config.with_single_cert(chain, key).unwrap())
    }

    fn parse(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let certificate = CertificateDer::from_pem_slice(self.certificate.as_bytes()).unwrap();
        (vec![certificate], PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap())
    }
}

/// Generates a key of the kind that the operator issues.
fn generate_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}
