//! Reads the hubs' claims, and applies the [plan](crate::decisions::volumes) that grows them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use nsq_api::NsqCluster;
use nsq_api::names::ClusterId;
use parking_lot::Mutex;
use serde_json::json;

use super::Context;
use super::hub_pods::HubPodSet;
use super::volume_claims::{check_provisioning, list_storage_classes, list_volume_claims};
use crate::api_error::{convert_api_error, is_conflict};
use crate::decisions::cluster_status::is_provisioned;
use crate::decisions::conditions::Reason;
use crate::decisions::observed_state::ObservedState;
use crate::decisions::rollout::HubHealth;
use crate::decisions::volumes::state::{ClaimState, PodState, REPLACEMENT_FINALIZER};
use crate::decisions::volumes::{
    VolumeAction, VolumeInputs, VolumePlan, VolumeStatus, find_min_size, plan_volumes,
};

/// Claims are polled while they change, since a watch would cache those of every workload.
const POLL_INTERVAL: Duration = Duration::from_secs(3);
/// Replaces [`POLL_INTERVAL`] while a user must act.
const BLOCKED_POLL_INTERVAL: Duration = Duration::from_secs(15);
/// Keeps a hub whose replacement is aborted each time from restarting continuously.
const ABORT_BACKOFF: Duration = Duration::from_secs(60);

/// Grows the volumes of one cluster.
#[derive(Default)]
pub struct VolumeReconciler {
    last_abort_time: Mutex<Option<Instant>>,
}

impl VolumeReconciler {
    /// Takes the next step, and records the volumes' status in `observed`. It makes no request while
    /// the stored status is certain to hold.
    pub async fn reconcile(
        &self,
        context: &Context,
        cluster: &NsqCluster,
        observed: &mut ObservedState,
    ) -> anyhow::Result<()> {
        let (client, id) = (&context.client, ClusterId::from_cluster(cluster));
        let (hubs, pods, now) =
            (&cluster.spec.hubs, context.hub_pods.list_cluster(&id), Timestamp::now());
        let (hub_count, size) = (hubs.replicas.unsigned_abs(), &hubs.storage.size);
        let pod_states: BTreeMap<_, _> = (pods.iter())
            .map(|(hub, pod)| (hub, PodState::from_pod(pod, observed.convergence(), now)))
            .collect();
        let is_idle = |pod: &PodState| pod.health == HubHealth::Live && !pod.has_finalizer;
        if is_provisioned(cluster) && pod_states.values().all(is_idle) {
            return Ok(());
        }

        let mut claims = list_volume_claims(client, &id.namespace).await?;
        let claims: BTreeMap<_, _> = (0..hub_count)
            .filter_map(|hub| {
                let name = id.hub_claim_name(hub);
                Some((hub, claims.extract_if(.., |claim| claim.name_any() == name).next()?))
            })
            .collect();
        let classes = list_storage_classes(client).await?;
        let claim_states: BTreeMap<_, _> = (claims.iter())
            .map(|(hub, claim)| (*hub, ClaimState::from_claim(claim, &classes, now)))
            .collect();
        let provisioning_error =
            match claim_states.values().any(|claim| claim.needs_replacement(size)) {
                true => check_provisioning(client, &id, &hubs.storage, &classes).await?.err(),
                false => None,
            };
        let workload = observed.hub_workload.filter(|_| !observed.is_hub_upgrade_deferred);
        let inputs = VolumeInputs {
            id: &id,
            size,
            hub_count,
            replication_factor: hubs.get_effective_replication_factor(),
            claims: claim_states,
            pods: pod_states,
            shards: observed.shards(),
            hubs_with_unreplicated_messages: (observed.discovery_report.stats.as_ref())
                .map_or_default(|stats| stats.hubs_with_unreplicated_messages.clone()),
            is_template_current: workload.is_some_and(|workload| workload.updated_count.is_some()),
            is_rollout_complete: workload.is_some_and(|workload| {
                workload.replica_count == hub_count && workload.updated_count == Some(hub_count)
            }),
            is_backing_off: self
                .last_abort_time
                .lock()
                .is_some_and(|abort_time| abort_time.elapsed() < ABORT_BACKOFF),
            provisioning_error,
        };
        let VolumePlan { actions, mut update } = plan_volumes(&inputs);
        for (hub, action) in actions {
            tracing::info!(cluster = %id, hub, ?action, "{}", update.message());
            if action == VolumeAction::AbortReplacement {
                *self.last_abort_time.lock() = Some(Instant::now());
            }
            match apply_action(client, &inputs, &claims, &pods, hub, action).await {
                // Such as a rejection by a ResourceQuota.
                Err(error) if action == VolumeAction::ExpandClaim && !is_conflict(&error) => {
                    let name = id.hub_claim_name(hub);
                    update = Reason::ResizeBlocked.with_message(format!(
                        "the claim {name} cannot be expanded to {size}: {error}"
                    ));
                }
                result => result.with_context(|| {
                    format!("cannot update the claim or the pod of {}", id.hub_pod_name(hub))
                })?,
            }
        }
        let min_size = find_min_size(&inputs, &update);
        observed.requeue_delays.extend(match update.reason() {
            Reason::Provisioned => None,
            Reason::ResizeBlocked | Reason::ProvisioningFailed => Some(BLOCKED_POLL_INTERVAL),
            _ => Some(POLL_INTERVAL),
        });
        observed.volumes = Some(VolumeStatus { update, min_size });
        Ok(())
    }
}

/// Each write has a precondition, so that it affects only the object that the plan saw.
async fn apply_action(
    client: &Client,
    inputs: &VolumeInputs<'_>,
    claims: &BTreeMap<u32, PersistentVolumeClaim>,
    pods: &HubPodSet,
    hub: u32,
    action: VolumeAction,
) -> anyhow::Result<()> {
    let (id, params) = (inputs.id, PatchParams::default());
    let (claim_name, pod_name) = (id.hub_claim_name(hub), id.hub_pod_name(hub));
    let claim_api = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &id.namespace);
    let pod_api = Api::<Pod>::namespaced(client.clone(), &id.namespace);
    let get_pod = || pods.get(hub).expect("the plan has only existing pods");
    ignore_not_found(match action {
        VolumeAction::ExpandClaim => {
            let patch = json!({
                "metadata": { "resourceVersion": claims[&hub].resource_version() },
                "spec": { "resources": { "requests": { "storage": inputs.size } } },
            });
            claim_api.patch(&claim_name, &params, &Patch::Merge(patch)).await.map(drop)
        }
        VolumeAction::DeleteClaim => {
            claim_api.delete(&claim_name, &require_unchanged(&claims[&hub])).await.map(drop)
        }
        VolumeAction::DeletePod => {
            pod_api.delete(&pod_name, &require_unchanged(get_pod())).await.map(drop)
        }
        VolumeAction::StopPod => {
            let patch = json!({ "metadata": {
                "resourceVersion": get_pod().resource_version(),
                "finalizers": [REPLACEMENT_FINALIZER],
            } });
            match pod_api.patch(&pod_name, &params, &Patch::Strategic(patch)).await {
                Ok(pod) => pod_api.delete(&pod_name, &require_unchanged(&pod)).await.map(drop),
                Err(error) => Err(error),
            }
        }
        VolumeAction::ReleasePod | VolumeAction::AbortReplacement => {
            return release_pod(client, get_pod()).await;
        }
    })
}

/// Removes the finalizer of a volume's replacement from `pod`.
pub async fn release_pod(client: &Client, pod: &Pod) -> anyhow::Result<()> {
    let patch = json!({ "metadata": {
        "resourceVersion": pod.resource_version(),
        "$deleteFromPrimitiveList/finalizers": [REPLACEMENT_FINALIZER],
    } });
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let result =
        api.patch(&pod.name_any(), &PatchParams::default(), &Patch::Strategic(patch)).await;
    ignore_not_found(result.map(drop))
}

/// Deletes `stateful_set`, and leaves its pods and claims to its successor. That is the only way to
/// change its claim template.
pub async fn orphan_stateful_set(
    client: &Client,
    stateful_set: &DynamicObject,
) -> anyhow::Result<()> {
    let (namespace, name) = (stateful_set.namespace().unwrap_or_default(), stateful_set.name_any());
    tracing::info!(namespace, "recreating StatefulSet {name} with a new claim template");
    let preconditions = Preconditions { uid: stateful_set.uid(), resource_version: None };
    let params = DeleteParams::orphan().preconditions(preconditions);
    let result =
        Api::<StatefulSet>::namespaced(client.clone(), &namespace).delete(&name, &params).await;
    ignore_not_found(result.map(drop))
        .with_context(|| format!("cannot recreate StatefulSet {name}"))
}

fn require_unchanged(object: &impl ResourceExt) -> DeleteParams {
    let (uid, resource_version) = (object.uid(), object.resource_version());
    DeleteParams::default().preconditions(Preconditions { uid, resource_version })
}

fn ignore_not_found(result: kube::Result<()>) -> anyhow::Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        result => result.map_err(convert_api_error),
    }
}
