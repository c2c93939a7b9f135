//! Reconciles a cluster's Secrets: its CA, link certificates and admin token.

use std::time::SystemTime;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use nsq_api::names::{ClusterId, Component};
use nsq_net::Role;
use serde::Deserialize;
use serde_json::json;

use super::objects::{ObjectHandle, ObjectKey, ObjectWriter};
use crate::client_security::AUTH_CA_KEY;
use crate::early_pod::SIDECAR_CONFIG_KEY;
use crate::installation::Installation;
use crate::mount::ADMIN_TOKEN_KEY;
use crate::pki::{self, CertificateAuthority, CertificateLifetime, SecretData};

/// Creates or renews the cluster's CA, and returns it.
pub async fn reconcile_authority(
    writer: &ObjectWriter<'_>,
    lifetime: CertificateLifetime,
) -> anyhow::Result<CertificateAuthority> {
    let id = ClusterId::from_cluster(writer.cluster());
    let handle = read_secret(writer, &id.namespace, id.ca_secret_name()).await?;
    let stored = get_secret_data(&handle);
    let authority = CertificateAuthority::load_and_renew(&stored, lifetime, SystemTime::now())?;
    apply_secret_data(handle, authority.to_secret_data()?).await?;
    Ok(authority)
}

/// Creates or renews the certificate for `role` in `namespace`.
pub async fn reconcile_link_credentials(
    writer: &ObjectWriter<'_>,
    installation: &Installation,
    authority: &CertificateAuthority,
    role: Role,
    namespace: &str,
) -> anyhow::Result<()> {
    let id = ClusterId::from_cluster(writer.cluster());
    let name = match role {
        Role::Hub => id.hub_name(),
        Role::Discovery => id.discovery_name(),
        Role::Sidecar => id.sidecars_name(namespace),
    };
    let handle = read_secret(writer, namespace, name).await?;
    let hosts = installation.list_certificate_hosts(writer.cluster(), role, namespace);
    let names =
        Vec::from_iter([role.dns_name()].into_iter().chain(hosts.iter().map(String::as_str)));
    let mut data = authority.renew_credentials(&names, &get_secret_data(&handle))?;
    if let Some(bundle) = &writer.cluster().spec.auth.ca_bundle {
        data.insert(AUTH_CA_KEY.to_owned(), ByteString(bundle.clone().into()));
    }
    if role == Role::Sidecar {
        let config = installation.format_sidecar_config(writer.cluster());
        data.insert(SIDECAR_CONFIG_KEY.to_owned(), ByteString(config.into()));
    }
    apply_secret_data(handle, data).await
}

/// Generates the admin token, unless the Secret has one, and returns it.
pub async fn reconcile_admin_token(writer: &ObjectWriter<'_>) -> anyhow::Result<Vec<u8>> {
    let id = ClusterId::from_cluster(writer.cluster());
    let handle = read_secret(writer, &id.namespace, id.admin_secret_name()).await?;
    let stored_token = get_secret_data(&handle).remove(ADMIN_TOKEN_KEY);
    let token = match stored_token.filter(|token| !token.0.is_empty()) {
        Some(token) => token,
        None => ByteString(pki::generate_token()?.into()),
    };
    apply_secret_data(handle, [(ADMIN_TOKEN_KEY.to_owned(), token.clone())].into()).await?;
    Ok(token.0)
}

async fn read_secret<'a>(
    writer: &'a ObjectWriter<'a>,
    namespace: &str,
    name: String,
) -> anyhow::Result<ObjectHandle<'a>> {
    writer.read_object(ObjectKey::new::<Secret>(namespace, name, Component::Credentials)).await
}

fn get_secret_data(handle: &ObjectHandle) -> SecretData {
    handle
        .get_field("/data")
        .and_then(|data| SecretData::deserialize(data).ok())
        .unwrap_or_default()
}

async fn apply_secret_data(handle: ObjectHandle<'_>, data: SecretData) -> anyhow::Result<()> {
    handle.apply(json!({ "data": data })).await.map(drop)
}
