//! Reads the ConfigMap that the operator writes for discovery, and the parts that it refers to.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use nsq_api::cache::Cache;
use nsq_api::config_map::Membership;
use nsq_api::config_map_parts::read_desired_state;
use nsq_api::names::ClusterId;
use nsq_catalog::DesiredState;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

const READ_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_DELAY: Duration = Duration::from_secs(2);

/// The contents of the last valid ConfigMap. They remain in effect while the operator restores a
/// deleted or corrupt ConfigMap.
#[derive(Clone, Default)]
pub struct ClusterConfig {
    /// It has revision 0 until a valid ConfigMap has been read.
    pub desired_state: Arc<DesiredState>,
    pub membership: Membership,
}

/// Sends the contents of each valid version of the ConfigMap to `config`.
pub async fn run_config_loop(
    api: Api<ConfigMap>,
    id: ClusterId,
    config: watch::Sender<ClusterConfig>,
) {
    let (changed, name) = (Arc::new(Notify::new()), id.config_map_name());
    let notifier = changed.clone();
    let cache = Cache::watch_named(api.clone(), &name, move || notifier.notify_one());
    loop {
        if let Some(config_map) = cache.get_single() {
            match read_config(&api, &id, &config_map).await {
                Ok(new_config) => _ = config.send_replace(new_config),
                Err(error) => {
                    tracing::warn!("cannot read ConfigMap {name}: {error:#}; retrying");
                    timeout(RETRY_DELAY, changed.notified()).await.ok();
                    continue;
                }
            }
        }
        changed.notified().await;
    }
}

async fn read_config(
    api: &Api<ConfigMap>,
    id: &ClusterId,
    config_map: &ConfigMap,
) -> anyhow::Result<ClusterConfig> {
    let data = config_map.data.as_ref().context("it has no data")?;
    let state = timeout(READ_TIMEOUT, read_desired_state(api, id, data)).await??;
    let state = state.context("its desired state is invalid, or a part has been overwritten")?;
    Ok(ClusterConfig { desired_state: Arc::new(state), membership: Membership::from_data(data) })
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use axum::{Json, Router};
    use k8s_openapi::ByteString;
    use nsq_api::config_map::DESIRED_STATE_KEY;
    use nsq_api::config_map_parts::{PART_INDEX_KEY, PART_KEY, PartIndex};
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn only_a_complete_state_is_read() {
        let format_state =
            |revision| format!(r#"{{"revision":{revision},"hubs":2,"topics":{{}}}}"#);
        let (index, mut parts) = PartIndex::split_json(&format_state(8), None).unwrap();
        let (other_index, _) = PartIndex::split_json(&format_state(9), None).unwrap();
        let (absent_index, _) = PartIndex::split_json(&format_state(9), Some(index)).unwrap();
        let part =
            json!({ "metadata": {}, "binaryData": { PART_KEY: ByteString(parts.remove(0)) } });
        let routes = Router::new().route(
            "/api/v1/namespaces/shop/configmaps/main-declarations-a0",
            get(move || std::future::ready(Json(part.clone()))),
        );
        let api = Api::default_namespaced(kube::Client::new(routes, "shop"));
        let id = ClusterId { namespace: "shop".to_owned(), name: "main".to_owned() };
        for (key, text, expected_revision) in [
            (DESIRED_STATE_KEY, format_state(7), Some(7)),
            (DESIRED_STATE_KEY, "{".to_owned(), None),
            (PART_INDEX_KEY, json!(index).to_string(), Some(8)),
            (PART_INDEX_KEY, json!(other_index).to_string(), None),
            (PART_INDEX_KEY, json!(absent_index).to_string(), None),
        ] {
            let data = Some([(key.to_owned(), text)].into());
            let config = read_config(&api, &id, &ConfigMap { data, ..Default::default() }).await;
            assert_eq!(config.ok().map(|config| config.desired_state.revision), expected_revision);
        }
    }
}
