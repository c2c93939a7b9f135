//! Reads the volume claims that hubs may use, and checks whether a new one would get a volume.

use anyhow::Context;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::{ListParams, PostParams};
use kube::{Api, Client};
use nsq_api::Storage;
use nsq_api::names::ClusterId;
use serde_json::json;

use crate::api_error::convert_api_error;
use crate::decisions::volumes::provisioning::{check_free_volumes, has_provisioner};

/// Lists all claims in `namespace` by a consistent read. It has no selector, because a claim that was
/// restored from a snapshot has no labels.
pub async fn list_volume_claims(
    client: &Client,
    namespace: &str,
) -> anyhow::Result<Vec<PersistentVolumeClaim>> {
    let claims = Api::namespaced(client.clone(), namespace)
        .list(&ListParams::default())
        .await
        .map_err(convert_api_error)
        .with_context(|| format!("cannot list the volume claims in namespace {namespace}"))?;
    Ok(claims.items)
}

/// Lists all StorageClasses.
pub async fn list_storage_classes(client: &Client) -> anyhow::Result<Vec<StorageClass>> {
    let classes = Api::all(client.clone()).list(&ListParams::default()).await;
    Ok(classes.map_err(convert_api_error).context("cannot list the StorageClasses")?.items)
}

/// Checks that a new claim for `storage` is admitted and has a source of volumes. The inner error
/// says why not. A provisioner's own capacity is unknown until it tries.
pub async fn check_provisioning(
    client: &Client,
    id: &ClusterId,
    storage: &Storage,
    classes: &[StorageClass],
) -> anyhow::Result<Result<(), String>> {
    let claim: PersistentVolumeClaim = serde_json::from_value(json!({
        "metadata": { "name": format!("{}-dry-run", id.hub_name()) },
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "resources": { "requests": { "storage": storage.size } },
            "storageClassName": storage.storage_class_name,
        },
    }))?;
    let params = PostParams { dry_run: true, field_manager: None };
    // The response has the default StorageClass filled in.
    let claim = match Api::namespaced(client.clone(), &id.namespace).create(&params, &claim).await {
        Ok(claim) => claim,
        Err(kube::Error::Api(status)) if status.code < 500 => {
            return Ok(Err(format!("a further claim would be rejected: {}", status.message)));
        }
        Err(error) => {
            return Err(convert_api_error(error).context("cannot test a new volume claim"));
        }
    };
    if has_provisioner(&claim, classes) {
        return Ok(Ok(()));
    }
    let volumes = Api::all(client.clone()).list(&ListParams::default()).await;
    let volumes =
        volumes.map_err(convert_api_error).context("cannot list the PersistentVolumes")?;
    Ok(check_free_volumes(&claim, &storage.size, &volumes.items))
}
