//! Certificate authorities and certificates, stored as Secret data.
//!
//! Each function takes the stored data and returns the desired data, which is the same unless a
//! renewal is due or the stored data is invalid.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use k8s_openapi::ByteString;
use nsq_api::names::CERTIFICATE_KEY;
use nsq_net::create_crypto_provider;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::RootCertStore;
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

/// The `data` field of a Secret.
pub type SecretData = BTreeMap<String, ByteString>;

/// The key of the trusted root certificates in a Secret.
pub const CA_BUNDLE_KEY: &str = "ca.crt";
const PRIVATE_KEY_KEY: &str = "tls.key";
const ROOTS_KEY: &str = "authority.json";

/// The lifetime of a root, as a multiple of the lifetime of a certificate.
const ROOT_LIFETIME_FACTOR: u32 = 12;

/// Certificates are backdated, for nodes whose clocks are behind.
const CLOCK_SKEW: Duration = Duration::from_hours(1);

/// The validity period of a certificate, from 10 seconds to 3650 days.
#[derive(Clone, Copy, Debug)]
pub struct CertificateLifetime(Duration);

impl CertificateLifetime {
    /// The interval between checks for a due renewal.
    pub fn renewal_check_interval(self) -> Duration {
        (self.0 / 10).min(Duration::from_mins(10))
    }
}

impl FromStr for CertificateLifetime {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let lifetime = humantime::parse_duration(text)?;
        let valid_range = Duration::from_secs(10)..=Duration::from_hours(3650 * 24);
        anyhow::ensure!(
            valid_range.contains(&lifetime),
            "the certificate lifetime must be between 10s and 3650d, but is {text}"
        );
        Ok(Self(lifetime))
    }
}

/// Stored as JSON under [`ROOTS_KEY`], so the field names must not change.
#[derive(Deserialize, Serialize)]
struct RootCertificate {
    certificate: String,
    key: String,
    expires: SystemTime,
}

/// The root certificates that are trusted at one point in time, oldest first.
///
/// A new root is trusted for a full certificate lifetime before it signs, and an old one until it
/// expires, so pods may load their renewed files in any order.
pub struct CertificateAuthority {
    roots: Vec<RootCertificate>,
    lifetime: Duration,
    now: SystemTime,
}

impl CertificateAuthority {
    /// Loads the roots from `stored`, drops expired ones, and adds a new one if a rotation is due.
    pub fn load_and_renew(
        stored: &SecretData,
        CertificateLifetime(lifetime): CertificateLifetime,
        now: SystemTime,
    ) -> anyhow::Result<Self> {
        let stored = stored.get(ROOTS_KEY).and_then(|json| serde_json::from_slice(&json.0).ok());
        let mut roots: Vec<RootCertificate> = stored.unwrap_or_default();
        roots.retain(|root| root.expires > now);
        if roots.iter().all(|root| root.expires < now + 2 * lifetime) {
            let (key, expires) = (generate_key()?, now + ROOT_LIFETIME_FACTOR * lifetime);
            let mut params = build_root_params(expires);
            (params.not_before, params.not_after) = ((now - CLOCK_SKEW).into(), expires.into());
            let certificate = params.self_signed(&key)?.pem();
            roots.push(RootCertificate { certificate, key: key.serialize_pem(), expires });
        }
        Ok(Self { roots, lifetime, now })
    }

    /// Serializes the roots, with their private keys, for [`CertificateAuthority::load_and_renew`].
    pub fn to_secret_data(&self) -> anyhow::Result<SecretData> {
        Ok([(ROOTS_KEY.to_owned(), ByteString(serde_json::to_vec(&self.roots)?))].into())
    }

    /// Returns `ca.crt`, `tls.crt` and `tls.key` for server and client use as `names`. The
    /// certificate in `stored` is reused until half its lifetime has passed.
    pub fn renew_credentials(
        &self,
        names: &[&str],
        stored: &SecretData,
    ) -> anyhow::Result<SecretData> {
        let (certificate, key) =
            match names.iter().try_for_each(|name| self.verify_certificate(name, stored)) {
                Ok(()) => (stored[CERTIFICATE_KEY].0.clone(), stored[PRIVATE_KEY_KEY].0.clone()),
                Err(_) => self.issue_certificate(names)?,
            };
        let entries = [
            (CA_BUNDLE_KEY, self.build_bundle().into_bytes()),
            (CERTIFICATE_KEY, certificate),
            (PRIVATE_KEY_KEY, key),
        ];
        Ok(entries.into_iter().map(|(name, bytes)| (name.to_owned(), ByteString(bytes))).collect())
    }

    fn build_bundle(&self) -> String {
        self.roots.iter().map(|root| root.certificate.as_str()).collect()
    }

    /// Succeeds if the stored certificate is still valid for `name` half a lifetime from now.
    fn verify_certificate(&self, name: &str, stored: &SecretData) -> anyhow::Result<()> {
        let certified_key = parse_certified_key(stored)?;
        let certificate = ParsedCertificate::try_from(certified_key.end_entity_cert()?)?;
        let mut roots = RootCertStore::empty();
        let bundle = self.build_bundle();
        roots
            .add_parsable_certificates(CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten());
        let verify_time = (self.now + self.lifetime / 2).duration_since(UNIX_EPOCH)?;
        verify_server_cert_signed_by_trust_anchor(
            &certificate,
            &roots,
            &[],
            UnixTime::since_unix_epoch(verify_time),
            create_crypto_provider().signature_verification_algorithms.all,
        )?;
        Ok(verify_server_name(&certificate, &name.replace('*', "any").try_into()?)?)
    }

    fn issue_certificate(&self, names: &[&str]) -> anyhow::Result<(Vec<u8>, Vec<u8>)> {
        let expires = self.now + self.lifetime;
        let root = self.roots.iter().find(|root| root.expires >= expires);
        let root = root.expect("load_and_renew ensures a root that is valid for two lifetimes");
        let issuer = Issuer::new(build_root_params(root.expires), KeyPair::from_pem(&root.key)?);

        let mut params =
            CertificateParams::new(Vec::from_iter(names.iter().map(|name| name.to_string())))?;
        params.distinguished_name.push(DnType::CommonName, "kube-nsq");
        (params.not_before, params.not_after) = ((self.now - CLOCK_SKEW).into(), expires.into());
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = generate_key()?;
        Ok((params.signed_by(&key, &issuer)?.pem().into(), key.serialize_pem().into()))
    }
}

/// With rcgen's default of P-384, a handshake takes over ten times as long.
fn generate_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// The expiry time in the common name makes each root's subject unique.
fn build_root_params(expires: SystemTime) -> CertificateParams {
    let mut params = CertificateParams::default();
    let name = format!("kube-nsq CA until {}", humantime::format_rfc3339_seconds(expires));
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

/// Parses the certificate and private key in `data`. Fails if they do not match.
pub fn parse_certified_key(data: &SecretData) -> anyhow::Result<CertifiedKey> {
    let get_entry = |name| data.get(name).map(|bytes| &bytes.0[..]).unwrap_or_default();
    let certificate = CertificateDer::from_pem_slice(get_entry(CERTIFICATE_KEY))?;
    let key = PrivateKeyDer::from_pem_slice(get_entry(PRIVATE_KEY_KEY))?;
    Ok(CertifiedKey::from_der(vec![certificate], key, &create_crypto_provider())?)
}

/// Returns 256 random bits as hexadecimal text.
pub fn generate_token() -> anyhow::Result<String> {
    let mut bytes = [0; 32];
    create_crypto_provider().secure_random.fill(&mut bytes).map_err(rustls::Error::from)?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: &str = "hub.kube-nsq.internal";
    const DAY: Duration = Duration::from_secs(86400);
    const LIFETIME: CertificateLifetime = CertificateLifetime(Duration::from_hours(10 * 24));

    fn is_trusted(verifier: &SecretData, subject: &SecretData, now: SystemTime) -> bool {
        let certificate = String::from_utf8(verifier[CA_BUNDLE_KEY].0.clone()).unwrap();
        let roots = vec![RootCertificate { certificate, key: String::new(), expires: now }];
        CertificateAuthority { roots, lifetime: Duration::ZERO, now }
            .verify_certificate(NAME, subject)
            .is_ok()
    }

    #[test]
    fn peers_with_stale_files_trust_each_other_across_root_rotations() {
        let start = SystemTime::now();
        let (mut stored, mut history) = (SecretData::new(), Vec::<SecretData>::new());
        for day in 0..300 {
            let now = start + day * DAY;
            let authority = CertificateAuthority::load_and_renew(&stored, LIFETIME, now).unwrap();
            assert!(authority.roots.len() <= 2);
            let previous = history.last().cloned().unwrap_or_default();
            let current = authority.renew_credentials(&[NAME], &previous).unwrap();
            stored = authority.to_secret_data().unwrap();
            for stale in history.iter().rev().take(3) {
                assert!(
                    is_trusted(stale, &current, now) && is_trusted(&current, stale, now),
                    "day {day}"
                );
            }
            history.push(current);
        }
        let (first, last) = (&history[0], &history[history.len() - 1]);
        assert!(!is_trusted(first, last, start + 299 * DAY), "the first root is retired");
    }

    #[test]
    fn certificate_is_renewed_after_half_its_lifetime() {
        let start = SystemTime::now();
        let authority =
            CertificateAuthority::load_and_renew(&SecretData::new(), LIFETIME, start).unwrap();
        let issued = authority.renew_credentials(&[NAME], &SecretData::new()).unwrap();
        let renew_after_days = |days| {
            let later = CertificateAuthority::load_and_renew(
                &authority.to_secret_data().unwrap(),
                LIFETIME,
                start + days * DAY,
            );
            later.unwrap().renew_credentials(&[NAME], &issued).unwrap()
        };
        assert_eq!(renew_after_days(4), issued);
        assert_ne!(renew_after_days(6)[CERTIFICATE_KEY], issued[CERTIFICATE_KEY]);
    }

    #[test]
    fn certificate_is_reissued_only_if_it_lacks_a_name() {
        let no_data = SecretData::new();
        let authority =
            CertificateAuthority::load_and_renew(&no_data, LIFETIME, SystemTime::now()).unwrap();
        let names = [NAME, "*.shop.pod", "127.0.0.1", "main"];
        let with_fewer_names = authority.renew_credentials(&names[..3], &no_data).unwrap();
        let with_all_names = authority.renew_credentials(&names, &with_fewer_names).unwrap();
        assert_ne!(with_all_names, with_fewer_names);
        assert_eq!(authority.renew_credentials(&names, &with_all_names).unwrap(), with_all_names);
    }

    #[test]
    fn invalid_certificate_is_replaced() {
        let (no_data, now) = (SecretData::new(), SystemTime::now());
        let [local, foreign] = [(); 2]
            .map(|()| CertificateAuthority::load_and_renew(&no_data, LIFETIME, now).unwrap());
        let issue = |authority: &CertificateAuthority, name| {
            authority.renew_credentials(&[name], &no_data).unwrap()
        };
        let mut wrong_key = issue(&local, NAME);
        wrong_key.insert(PRIVATE_KEY_KEY.to_owned(), issue(&local, NAME)[PRIVATE_KEY_KEY].clone());
        for stored in [issue(&foreign, NAME), issue(&local, "other.test"), wrong_key] {
            assert!(local.verify_certificate(NAME, &stored).is_err());
            local
                .verify_certificate(NAME, &local.renew_credentials(&[NAME], &stored).unwrap())
                .unwrap();
        }
    }

    #[test]
    fn lifetime_error_names_the_range_and_the_value() {
        let error = "9s".parse::<CertificateLifetime>().unwrap_err().to_string();
        assert_eq!(error, "the certificate lifetime must be between 10s and 3650d, but is 9s");
    }

    #[test]
    fn secret_data_keeps_its_released_keys() {
        let authority =
            CertificateAuthority::load_and_renew(&SecretData::new(), LIFETIME, SystemTime::now())
                .unwrap();
        let credentials = authority.renew_credentials(&[NAME], &SecretData::new()).unwrap();
        assert_eq!(Vec::from_iter(credentials.keys()), ["ca.crt", "tls.crt", "tls.key"]);
        let json = &authority.to_secret_data().unwrap()["authority.json"].0;
        let roots: Vec<BTreeMap<String, serde_json::Value>> = serde_json::from_slice(json).unwrap();
        assert_eq!(Vec::from_iter(roots[0].keys()), ["certificate", "expires", "key"]);
    }
}
