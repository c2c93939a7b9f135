//! Creates the ConfigMap in which discovery stores the shards' records.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Client, ResourceExt};
use nsq_api::names::{ClusterId, Component};
use nsq_api::shards_config_map::RECORDS_LOST_KEY;
use serde_json::json;

use super::manifests::ManifestBuilder;
use super::objects::{ObjectKey, ObjectWriter};
use super::volume_claims::list_volume_claims;
use crate::decisions::upgrade::{HubTemplate, may_hubs_have_records};

/// Creates the ConfigMap if it is missing. An existing one is never changed.
pub async fn create_missing_records(
    client: &Client,
    writer: &ObjectWriter<'_>,
    manifests: &ManifestBuilder<'_>,
) -> anyhow::Result<()> {
    let id = ClusterId::from_cluster(writer.cluster());
    let name = id.shards_config_map_name();
    let key = ObjectKey::new::<ConfigMap>(&id.namespace, name, Component::Discovery);
    let handle = writer.read_object(key).await?;
    if handle.existing().is_some() {
        return Ok(());
    }
    let stateful_set = writer.read_object(manifests.build_hub_key()).await?;
    let template = HubTemplate::from_stateful_set(stateful_set.existing());
    let claims = list_volume_claims(client, &id.namespace).await?;
    let claim_names: Vec<_> = claims.iter().map(ResourceExt::name_any).collect();
    let body = if may_hubs_have_records(&id, template, &claim_names) {
        json!({ "data": { RECORDS_LOST_KEY: "true" } })
    } else {
        json!({})
    };
    handle.create(body).await
}
