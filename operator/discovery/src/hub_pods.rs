//! Finds the node, the volume claim and the capacity of each hub's pod.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::{ListParams, PartialObjectMeta};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use nsq_api::cache::Cache;
use nsq_api::names::{ClusterId, Component};
use nsq_api::volume_claim::read_capacity;
use nsq_catalog::parse_ordinal;
use nsq_peer::HubLocation;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::cluster_state::HubPods;
use crate::registry::BrokerRegistry;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// What the watches say about each pod. The claim's UID may be stale, or empty if there is none.
type CachedLocations = BTreeMap<u32, Option<HubLocation>>;

/// Keeps the hub pods in `registry` in sync with Kubernetes.
pub async fn run_hub_pod_loop(client: &Client, id: &ClusterId, registry: &BrokerRegistry) -> ! {
    let changed = Arc::new(Notify::new());
    let (pod_changed, claim_changed) = (changed.clone(), changed.clone());
    let pods = Cache::<Pod>::watch(
        Api::default_namespaced(client.clone()),
        watcher::Config::default().labels(&id.format_selector(Component::Hub)),
        move |_| pod_changed.notify_one(),
    );
    // A claim that is restored from a snapshot has no labels.
    let claims = Cache::<PersistentVolumeClaim>::watch(
        Api::default_namespaced(client.clone()),
        watcher::Config::default(),
        move |_| claim_changed.notify_one(),
    );
    tokio::join!(pods.wait_until_synced(), claims.wait_until_synced());

    let api = Api::default_namespaced(client.clone());
    let mut resolver = LocationResolver::default();
    loop {
        let cached = pods.store().state().into_iter().filter_map(|pod| {
            let name = pod.name_any();
            let hub = parse_ordinal(&name).filter(|hub| id.hub_pod_name(*hub) == name)?;
            let claim = claims.get(Some(&id.namespace), &id.hub_claim_name(hub));
            let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
            let location = node.zip(pod.uid()).map(|(node, pod_uid)| HubLocation {
                pod_uid,
                node,
                volume_bytes: claim.as_deref().and_then(read_capacity).map(|size| size.to_bytes()),
                volume_uid: claim.and_then(|claim| claim.uid()).unwrap_or_default(),
            });
            Some((hub, location))
        });
        let fetch_uid = |hub| fetch_claim_uid(&api, id.hub_claim_name(hub));
        match resolver.resolve(cached.collect(), fetch_uid).await {
            Ok(hub_pods) => {
                registry.update(|state| state.set_hub_pods(hub_pods));
                changed.notified().await;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot read the volume claim of a hub; retrying");
                sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// A list without a resource version is a consistent read, like `get`, and needs no further verb.
async fn fetch_claim_uid(
    api: &Api<PartialObjectMeta<PersistentVolumeClaim>>,
    name: String,
) -> anyhow::Result<Option<String>> {
    let params = ListParams::default().fields(&format!("metadata.name={name}"));
    let claims = timeout(REQUEST_TIMEOUT, api.list(&params)).await??;
    Ok(claims.items.first().and_then(ResourceExt::uid))
}

/// Replaces cached claim UIDs with ones that were read after the pod was seen to be scheduled. The
/// watch on claims may lag, but Kubernetes does not remove a claim that a scheduled pod uses.
#[derive(Default)]
struct LocationResolver {
    cached: CachedLocations,
    resolved: HubPods,
}

impl LocationResolver {
    /// Calls `fetch_claim_uid` for each scheduled hub whose entry in `cached` has changed.
    async fn resolve<F: Future<Output = anyhow::Result<Option<String>>>>(
        &mut self,
        cached: CachedLocations,
        fetch_claim_uid: impl Fn(u32) -> F,
    ) -> anyhow::Result<HubPods> {
        let mut resolved = HubPods::new();
        for (hub, entry) in &cached {
            let location = match entry {
                _ if self.cached.get(hub) == Some(entry) => self.resolved[hub].clone(),
                Some(location) => (fetch_claim_uid(*hub).await?)
                    .map(|volume_uid| HubLocation { volume_uid, ..location.clone() }),
                None => None,
            };
            resolved.insert(*hub, location);
        }
        *self = Self { cached, resolved };
        Ok(self.resolved.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_pods(pod_uid: &str, volume_uid: &str) -> HubPods {
        let (pod_uid, volume_uid) = (pod_uid.to_owned(), volume_uid.to_owned());
        [(0, Some(HubLocation { pod_uid, volume_uid, ..Default::default() })), (1, None)].into()
    }

    #[tokio::test]
    async fn new_pod_never_gets_the_cached_uid_of_a_deleted_claim() {
        let mut resolver = LocationResolver::default();
        let mut resolve = async |cached, current_uid: Option<&str>| {
            let fetch_uid = |_| async move {
                current_uid.map(|uid| Some(uid.to_owned())).ok_or(anyhow::anyhow!("API is down"))
            };
            resolver.resolve(cached, fetch_uid).await.ok()
        };
        let old = create_pods("pod-1", "claim-1");
        assert_eq!(resolve(old.clone(), Some("claim-1")).await, Some(old.clone()));
        assert_eq!(resolve(old.clone(), None).await, Some(old), "no change needs no request");
        let lagging = create_pods("pod-2", "claim-1");
        assert_eq!(resolve(lagging.clone(), None).await, None);
        assert_eq!(resolve(lagging, Some("claim-2")).await, Some(create_pods("pod-2", "claim-2")));
    }
}
