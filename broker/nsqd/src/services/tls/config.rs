//! Builds the rustls server configuration from the TLS flags and files.

use std::sync::Arc;

use anyhow::{Context, bail};
use nsq_client::load_root_certificates;
use nsq_net::{create_crypto_provider, read_certificates, read_private_key};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, InconsistentKeys, ServerConfig,
    SignatureScheme, SupportedProtocolVersion,
};

use crate::config::{ClientAuth, TlsOptions, TlsVersion};

/// Loads the configuration, or returns `None` if no certificate is configured.
pub fn load_server_config(options: &TlsOptions) -> anyhow::Result<Option<Arc<ServerConfig>>> {
    let Some((chain, key)) = options.tls_cert.as_ref().zip(options.tls_key.as_ref()) else {
        return Ok(None);
    };
    let provider = create_crypto_provider();
    let load_key = || anyhow::Ok(provider.key_provider.load_private_key(read_private_key(key)?)?);
    let certified_key = CertifiedKey::new(
        read_certificates(chain).context("--tls-cert")?,
        load_key().with_context(|| format!("--tls-key: cannot use {}", key.display()))?,
    );
    // Any other error means that rustls cannot compare this kind of key, which clients may still
    // accept.
    if certified_key.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
        bail!("{} is not the key of {}", key.display(), chain.display());
    }

    let verifier = match options.tls_client_auth_policy {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(ClientAuth::Require) => {
            Arc::new(AnyIssuerVerifier(provider.signature_verification_algorithms))
        }
        Some(ClientAuth::RequireVerify) => {
            let roots = load_root_certificates(options.tls_root_ca_file.as_deref());
            WebPkiClientVerifier::builder_with_provider(
                roots.context("--tls-root-ca-file")?.into(),
                provider.clone(),
            )
            .build()?
        }
    };
    let config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&select_protocol_versions(options))?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified_key)));
    Ok(Some(Arc::new(config)))
}

fn select_protocol_versions(options: &TlsOptions) -> Vec<&'static SupportedProtocolVersion> {
    match options.tls_min_version {
        TlsVersion::Tls13 => vec![&TLS13],
        _ => vec![&TLS13, &TLS12],
    }
}

/// The `require` policy: a client must prove possession of its certificate's key, but the issuer is
/// not verified.
#[derive(Debug)]
struct AnyIssuerVerifier(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for AnyIssuerVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
