//! Reads and writes the desired state, in the cluster's ConfigMap or in parts beside it.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use nsq_api::Resources;
use nsq_api::config_map::{DESIRED_STATE_KEY, Membership};
use nsq_api::config_map_parts::{
    MAX_PART_COUNT, PART_INDEX_KEY, PART_KEY, PartIndex, read_desired_state,
};
use nsq_api::names::{ClusterId, Component};
use nsq_catalog::DesiredState;
use serde::Deserialize;
use serde_json::json;

use super::objects::{ObjectHandle, ObjectKey, ObjectWriter};
use crate::api_error::convert_api_error;

/// Kubernetes' limit on the size of a ConfigMap.
const MAX_CONFIG_MAP_BYTES: usize = 1 << 20;
/// A hub accepts a control frame of a sixteenth of its memory, which includes an envelope.
const HUB_MEMORY_PER_STATE_BYTE: u64 = 17;

const STATE_KEYS: [&str; 2] = [DESIRED_STATE_KEY, PART_INDEX_KEY];

/// The cluster's ConfigMap as it was read.
pub struct StateStore<'a> {
    writer: &'a ObjectWriter<'a>,
    id: ClusterId,
    handle: ObjectHandle<'a>,
    data: BTreeMap<String, String>,
    stored: Option<DesiredState>,
}

impl<'a> StateStore<'a> {
    /// Reads from the API server, since a stale index would have the committed parts overwritten.
    pub async fn read(client: &Client, writer: &'a ObjectWriter<'a>) -> anyhow::Result<Self> {
        let id = ClusterId::from_cluster(writer.cluster());
        let handle = writer.read_uncached(create_key(&id, id.config_map_name())).await?;
        let data = handle.get_field("/data").map(BTreeMap::deserialize).transpose()?;
        let data = data.unwrap_or_default();
        let api = Api::namespaced(client.clone(), &id.namespace);
        let stored = (read_desired_state(&api, &id, &data).await)
            .map_err(convert_api_error)
            .with_context(|| format!("cannot read the parts of {}", id.config_map_name()))?;
        Ok(Self { writer, id, handle, data, stored })
    }

    /// The stored state, unless it is missing or corrupt.
    pub fn stored(&self) -> Option<&DesiredState> {
        self.stored.as_ref()
    }

    /// Commits `state` and `membership`. The latter controls access, so it is written even if
    /// `state` cannot be.
    pub async fn write(self, state: &DesiredState, membership: &Membership) -> anyhow::Result<()> {
        let mut data = membership.to_data();
        let used_bytes: usize = data.iter().map(|(key, value)| key.len() + value.len()).sum();
        let max_inline_len =
            MAX_CONFIG_MAP_BYTES.saturating_sub(used_bytes + STATE_KEYS.concat().len());
        let (values, result) = match self.prepare_values(state, max_inline_len).await {
            Ok(values) => (values, Ok(())),
            Err(error) if self.stored.is_none() => return Err(error),
            Err(error) => (self.copy_stored_values(), Err(error)),
        };
        data.extend(STATE_KEYS.map(str::to_owned).into_iter().zip(values));
        self.handle.apply(json!({ "data": data })).await?;
        result
    }

    /// Returns the values of [`STATE_KEYS`], after writing the parts if `state` needs them.
    async fn prepare_values(
        &self,
        state: &DesiredState,
        max_inline_len: usize,
    ) -> anyhow::Result<[String; 2]> {
        let json = serde_json::to_string(state)?;
        if json.len() <= max_inline_len {
            return Ok([json, String::new()]);
        }
        let committed = PartIndex::from_data(&self.data);
        if committed.is_some()
            && self.stored().is_some_and(|stored| stored.revision == state.revision)
        {
            return Ok([String::new(), serde_json::to_string(&committed)?]);
        }

        let resources = &self.writer.cluster().spec.hubs.pod.resources;
        let hub_memory = resources.resolve_memory_limit(&Resources::create_hub_defaults());
        let required_memory = json.len() as u64 * HUB_MEMORY_PER_STATE_BYTE;
        ensure!(
            required_memory <= hub_memory,
            "no change to a Topic or Channel takes effect until spec.hubs.resources has a memory \
             limit of at least {} MiB, or some are deleted",
            required_memory.div_ceil(1 << 20)
        );
        let (index, parts) = PartIndex::split_json(&json, committed).with_context(|| {
            format!(
                "the Topics and Channels need more than {MAX_PART_COUNT} ConfigMaps; no change to \
                 them takes effect until some are deleted"
            )
        })?;
        for (name, part) in index.iter_names(&self.id).zip(parts) {
            let body = json!({ "binaryData": { PART_KEY: ByteString(part) } });
            self.writer.read_uncached(create_key(&self.id, name)).await?.apply(body).await?;
        }
        Ok([String::new(), serde_json::to_string(&index)?])
    }

    fn copy_stored_values(&self) -> [String; 2] {
        STATE_KEYS.map(|key| self.data.get(key).cloned().unwrap_or_default())
    }
}

fn create_key(id: &ClusterId, name: String) -> ObjectKey {
    ObjectKey::new::<ConfigMap>(&id.namespace, name, Component::Discovery)
}
