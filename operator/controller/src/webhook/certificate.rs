//! The webhook's TLS certificate. The leader renews it in a Secret, which every replica watches.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use nsq_api::cache::Cache;
use nsq_api::names::{CERTIFICATE_KEY, FIELD_MANAGER};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::api_error::convert_api_error;
use crate::pki::{self, CertificateAuthority, CertificateLifetime, SecretData};

const RETRY_DELAY: Duration = Duration::from_secs(2);

/// Resolves TLS handshakes to the current certificate, and renews it on the leader.
pub struct ServingCertificate {
    client: Client,
    name: String,
    lifetime: CertificateLifetime,
    secret: Cache<Secret>,
    configuration: Cache<MutatingWebhookConfiguration>,
    changed: Arc<Notify>,
    was_trusted: AtomicBool,
}

impl ServingCertificate {
    /// Starts watching the Secret and the MutatingWebhookConfiguration called `name`.
    pub fn watch(client: &Client, name: &str, lifetime: CertificateLifetime) -> Self {
        let changed = Arc::new(Notify::new());
        let notify = {
            let changed = changed.clone();
            move || changed.notify_one()
        };
        Self {
            client: client.clone(),
            name: name.to_owned(),
            lifetime,
            secret: Cache::watch_named(
                Api::default_namespaced(client.clone()),
                name,
                notify.clone(),
            ),
            configuration: Cache::watch_named(Api::all(client.clone()), name, notify),
            changed,
            was_trusted: AtomicBool::new(false),
        }
    }

    /// Whether the webhook configuration has ever contained the CA bundle. It never reverts to
    /// false, since a renewal would otherwise make all replicas unready at the same time.
    pub fn is_trusted(&self) -> bool {
        let is_trusted = self
            .configuration
            .get_single()
            .is_some_and(|configuration| has_ca_bundle(&configuration, &self.get_secret_data()));
        self.was_trusted.fetch_or(is_trusted, Ordering::Relaxed) || is_trusted
    }

    /// Returns an acceptor that reads the current certificate for each handshake.
    pub fn create_acceptor(self: Arc<Self>) -> TlsAcceptor {
        let config = rustls::ServerConfig::builder_with_provider(nsq_net::create_crypto_provider())
            .with_safe_default_protocol_versions()
            .expect("the provider has the default versions")
            .with_no_client_auth()
            .with_cert_resolver(self);
        Arc::new(config).into()
    }

    /// Keeps the Secret and the configuration's `caBundle` current. Runs on the leader, and never
    /// returns.
    pub async fn run_renewal_loop(&self) {
        tokio::join!(self.secret.wait_until_synced(), self.configuration.wait_until_synced());
        loop {
            let delay = match self.reconcile_certificate().await {
                Ok(()) => self.lifetime.renewal_check_interval(),
                Err(error) => {
                    let cause = nsq_flags::format_error_chain(error.as_ref());
                    tracing::warn!("cannot renew the webhook's certificate: {cause}");
                    RETRY_DELAY
                }
            };
            timeout(delay, self.changed.notified()).await.ok();
        }
    }

    /// Performs at most one write. Its watch event triggers the next call.
    async fn reconcile_certificate(&self) -> anyhow::Result<()> {
        let (name, namespace) = (&self.name, self.client.default_namespace());
        let configuration = self.configuration.get_single();
        let configuration = configuration
            .with_context(|| format!("MutatingWebhookConfiguration {name} does not exist"))?;
        let secret = self.secret.get_single().unwrap_or_default();
        let stored = secret.data.clone().unwrap_or_default();

        let authority =
            CertificateAuthority::load_and_renew(&stored, self.lifetime, SystemTime::now())?;
        let mut data =
            authority.renew_credentials(&[&format!("{name}.{namespace}.svc")], &stored)?;
        data.extend(authority.to_secret_data()?);
        let params = PatchParams::apply(FIELD_MANAGER);
        if data.iter().any(|(key, value)| stored.get(key) != Some(value)) {
            let metadata = ObjectMeta {
                name: Some(name.clone()),
                resource_version: secret.resource_version(),
                // The Secret is then garbage-collected on uninstall.
                owner_references: Some(configuration.owner_ref(&()).into_iter().collect()),
                ..ObjectMeta::default()
            };
            let secret = Patch::Apply(Secret { metadata, data: Some(data), ..Secret::default() });
            let secrets = Api::<Secret>::default_namespaced(self.client.clone());
            secrets
                .patch(name, &params.force(), &secret)
                .await
                .map_err(convert_api_error)
                .with_context(|| format!("cannot apply Secret {namespace}/{name}"))?;
            tracing::info!("issued the webhook's certificate");
        } else if !has_ca_bundle(&configuration, &data) {
            let webhooks = configuration.webhooks.iter().flatten().map(|webhook| {
                let client_config = json!({ "caBundle": data[pki::CA_BUNDLE_KEY] });
                json!({ "name": webhook.name, "clientConfig": client_config })
            });
            let patch = Patch::Strategic(json!({ "webhooks": webhooks.collect::<Vec<_>>() }));
            let configurations = Api::<MutatingWebhookConfiguration>::all(self.client.clone());
            configurations
                .patch(name, &params, &patch)
                .await
                .map_err(convert_api_error)
                .with_context(|| format!("cannot patch MutatingWebhookConfiguration {name}"))?;
        }
        Ok(())
    }

    /// Returns the current certificate as PEM, if there is one.
    pub fn get_pem(&self) -> Option<Vec<u8>> {
        self.get_secret_data().remove(CERTIFICATE_KEY).map(|pem| pem.0)
    }

    fn get_secret_data(&self) -> SecretData {
        self.secret.get_single().and_then(|secret| secret.data.clone()).unwrap_or_default()
    }
}

fn has_ca_bundle(configuration: &MutatingWebhookConfiguration, data: &SecretData) -> bool {
    let mut client_configs =
        configuration.webhooks.iter().flatten().map(|webhook| &webhook.client_config);
    data.get(pki::CA_BUNDLE_KEY).is_some_and(|bundle| {
        client_configs.all(|client| client.ca_bundle.as_ref() == Some(bundle))
    })
}

impl ResolvesServerCert for ServingCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        pki::parse_certified_key(&self.get_secret_data()).ok().map(Arc::new)
    }
}

impl std::fmt::Debug for ServingCertificate {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter
            .debug_struct("ServingCertificate")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
