//! Reads the state and the location of the hubs' pods, and applies a rollout plan to them.
//!
//! The StatefulSet keeps `RollingUpdate` with partition 0: `kubectl rollout status` rejects
//! `OnDelete` and returns early with a higher partition, below which pods keep the old template.
//! Instead, the chart's admission policy denies its controller the deletion of a labelled pod.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use nsq_api::cache::Cache;
use nsq_api::names::{COMPONENT_LABEL, ClusterId, Component, FIELD_MANAGER, MANAGED_BY_LABEL};
use nsq_catalog::parse_ordinal;
use nsq_discovery::overview::Convergence;
use serde_json::json;

use super::triggers::TriggerSender;
use crate::api_error::convert_api_error;
use crate::decisions::rollout::{HubState, RolloutPlan, get_hub_health};
use crate::decisions::spread::Topology;
use crate::decisions::upgrade::REPLICATING_LABEL;

/// Selected by `rollout-policy.yaml` in the chart.
const PROTECTED_LABEL: &str = "kube-nsq.dev/rollout-protected";
const REVISION_LABEL: &str = "controller-revision-hash";

/// A cache of all clusters' hub pods, and the client that labels and deletes them.
pub struct HubPods {
    client: Client,
    cache: Cache<Pod>,
    /// The slices of hubs and discovery, which give their nodes' zones without access to Nodes.
    /// They inherit the labels of their Services.
    endpoint_slices: Cache<EndpointSlice>,
}

/// The existing hub pods of one cluster, by ordinal.
pub struct HubPodSet(BTreeMap<u32, Arc<Pod>>);

impl HubPods {
    /// Starts watching the hub pods in all namespaces.
    pub fn watch(client: &Client, triggers: &TriggerSender) -> Self {
        let select = |components: &[Component]| {
            let values: Vec<_> = components.iter().map(|component| component.as_str()).collect();
            let values = values.join(",");
            watcher::Config::default().labels(&format!(
                "{MANAGED_BY_LABEL}={FIELD_MANAGER},{COMPONENT_LABEL} in ({values})"
            ))
        };
        Self {
            client: client.clone(),
            cache: Cache::watch(
                Api::all(client.clone()),
                select(&[Component::Hub]),
                triggers.create_watch_callback(),
            ),
            endpoint_slices: Cache::watch(
                Api::all(client.clone()),
                select(&[Component::Hub, Component::Discovery]),
                triggers.create_watch_callback(),
            ),
        }
    }

    /// Waits until the initial lists have completed.
    pub async fn wait_until_synced(&self) {
        self.cache.wait_until_synced().await;
        self.endpoint_slices.wait_until_synced().await;
    }

    /// Returns the hub pods of all clusters in `namespace`.
    pub fn list_namespace(&self, namespace: &str) -> Vec<Arc<Pod>> {
        self.cache.list_namespace(namespace)
    }

    /// Returns the hub pods of cluster `id`.
    pub fn list_cluster(&self, id: &ClusterId) -> HubPodSet {
        let pods = (self.cache.list_namespace(&id.namespace).into_iter())
            .filter_map(|pod| Some((parse_ordinal(&pod.name_any())?, pod)))
            .filter(|(ordinal, pod)| pod.name_any() == id.hub_pod_name(*ordinal));
        HubPodSet(pods.collect())
    }

    /// Returns the nodes of `pods`, and the zones that the endpoints of cluster `id` are in.
    pub fn build_topology(&self, id: &ClusterId, pods: &HubPodSet) -> Topology {
        let hub_nodes = pods.0.iter().filter_map(|(ordinal, pod)| {
            // Only a pod with an address has an endpoint, and so a known zone.
            pod.status.as_ref()?.pod_ip.as_ref()?;
            Some((*ordinal, pod.spec.as_ref()?.node_name.clone()?))
        });
        let slices = self.endpoint_slices.list_namespace(&id.namespace);
        let node_zones = (slices.iter())
            .filter(|slice| ClusterId::from_owner_labels(&***slice).as_ref() == Some(id))
            .flat_map(|slice| &slice.endpoints)
            .filter_map(|endpoint| endpoint.node_name.clone().zip(endpoint.zone.clone()));
        Topology { hub_nodes: hub_nodes.collect(), node_zones: node_zones.collect() }
    }

    /// Labels the protected pods, and only then deletes the replaced ones.
    pub async fn apply_rollout_plan(
        &self,
        id: &ClusterId,
        pods: &HubPodSet,
        plan: &RolloutPlan,
    ) -> anyhow::Result<()> {
        let api = Api::<Pod>::namespaced(self.client.clone(), &id.namespace);
        let mut pods = Vec::from_iter(&pods.0);
        pods.sort_by_key(|(ordinal, _)| plan.replaced.contains(ordinal));
        for (ordinal, pod) in pods {
            let (name, is_protected) = (pod.name_any(), plan.protected.contains(ordinal));
            let result = if plan.replaced.contains(ordinal) {
                tracing::info!(cluster = %id, "deleting unhealthy, outdated pod {name}");
                let preconditions =
                    Preconditions { uid: pod.uid(), resource_version: pod.resource_version() };
                api.delete(&name, &DeleteParams::default().preconditions(preconditions))
                    .await
                    .map(drop)
            } else if is_protected != pod.labels().contains_key(PROTECTED_LABEL) {
                let labels = json!({ PROTECTED_LABEL: is_protected.then_some("true") });
                let patch = Patch::Merge(json!({ "metadata": { "labels": labels } }));
                api.patch(&name, &PatchParams::default(), &patch).await.map(drop)
            } else {
                continue;
            };
            match result {
                Err(kube::Error::Api(status)) if status.is_not_found() => {}
                result => result
                    .map_err(convert_api_error)
                    .with_context(|| format!("cannot update pod {name} for a rollout"))?,
            }
        }
        Ok(())
    }
}

impl HubPodSet {
    /// Returns the pod with `ordinal`.
    pub fn get(&self, ordinal: u32) -> Option<&Pod> {
        self.0.get(&ordinal).map(Arc::as_ref)
    }

    /// Iterates over the pods, with their ordinals.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &Pod)> {
        self.0.iter().map(|(ordinal, pod)| (*ordinal, pod.as_ref()))
    }

    /// Returns the state of each pod. `update_revision` is the StatefulSet's, or `None` while its
    /// status is out of date.
    pub fn classify_pods(
        &self,
        update_revision: Option<&str>,
        convergence: Option<&Convergence>,
    ) -> BTreeMap<u32, HubState> {
        let classify_pod = |pod: &Pod| {
            let revision = pod.labels().get(REVISION_LABEL).map(String::as_str);
            HubState {
                health: get_hub_health(pod, convergence),
                is_updated: update_revision.map(|latest| revision == Some(latest)),
                is_replicating: pod.labels().contains_key(REPLICATING_LABEL),
                is_protected: pod.labels().contains_key(PROTECTED_LABEL),
            }
        };
        self.0.iter().map(|(ordinal, pod)| (*ordinal, classify_pod(pod))).collect()
    }
}
