use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use serde::{Deserialize, Serialize};

/// The role that a certificate grants its holder, which determines its permissions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Role {
    /// A broker with a persistent volume.
    Hub,
    /// A broker in an application's pod.
    Sidecar,
    /// The service that tracks a cluster's brokers and answers lookups.
    Discovery,
}

impl Role {
    /// The subject alternative name that identifies the role. Certificates name roles instead of
    /// hosts, because pod addresses change.
    pub fn dns_name(self) -> &'static str {
        match self {
            Self::Hub => "hub.kube-nsq.internal",
            Self::Sidecar => "sidecar.kube-nsq.internal",
            Self::Discovery => "discovery.kube-nsq.internal",
        }
    }

    /// The name against which a client verifies the certificate of a server with this role.
    pub(crate) fn server_name(self) -> ServerName<'static> {
        ServerName::try_from(self.dns_name()).expect("role names are valid DNS names")
    }

    /// Returns the role among the subject alternative names of `certificate`.
    pub(crate) fn from_certificate(certificate: &CertificateDer) -> Option<Self> {
        let certificate = ParsedCertificate::try_from(certificate).ok()?;
        [Self::Hub, Self::Sidecar, Self::Discovery].into_iter().find(|role| {
            rustls::client::verify_server_name(&certificate, &role.server_name()).is_ok()
        })
    }
}
