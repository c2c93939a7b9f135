//! Reconciles the hubs' StatefulSet, its rollout and its PodDisruptionBudget.

use nsq_api::names::ClusterId;

use super::Context;
use super::hub_pods::HubPodSet;
use super::manifests::ManifestBuilder;
use super::objects::ObjectWriter;
use super::volume_claims::list_volume_claims;
use super::volumes::orphan_stateful_set;
use crate::decisions::eviction::plan_eviction_limit;
use crate::decisions::observed_state::{ObservedState, WorkloadStatus, is_status_current};
use crate::decisions::rollout::plan_rollout;
use crate::decisions::scale_down::{compute_hub_replicas, find_hubs_without_volume};
use crate::decisions::upgrade::{HubTemplate, should_defer_hub_upgrade};
use crate::decisions::volumes::state::is_claim_template_outdated;

/// Applies the hubs' objects, and records the results in `observed`.
pub async fn reconcile_hubs(
    context: &Context,
    writer: &ObjectWriter<'_>,
    manifests: &ManifestBuilder<'_>,
    observed: &mut ObservedState,
) {
    let id = ClusterId::from_cluster(writer.cluster());
    let pods = context.hub_pods.list_cluster(&id);
    observed.topology = context.hub_pods.build_topology(&id, &pods);
    let result = reconcile_disruption_budget(writer, manifests, &pods, observed).await;
    observed.record_result(result);
    let result = reconcile_stateful_set(context, writer, manifests, &pods, observed).await;
    observed.hub_workload = observed.record_result(result);
}

async fn reconcile_disruption_budget(
    writer: &ObjectWriter<'_>,
    manifests: &ManifestBuilder<'_>,
    pods: &HubPodSet,
    observed: &ObservedState,
) -> anyhow::Result<()> {
    let states = pods.classify_pods(None, observed.convergence());
    let limit = observed.shards().map(|shards| plan_eviction_limit(&states, shards));
    let (key, body) = manifests.build_hub_disruption_budget(limit.unwrap_or_default());
    let handle = writer.read_object(key).await?;
    // While the shards are unknown, the last limit stays.
    if limit.is_some() || handle.existing().is_none() {
        handle.apply(body).await?;
    }
    Ok(())
}

async fn reconcile_stateful_set(
    context: &Context,
    writer: &ObjectWriter<'_>,
    manifests: &ManifestBuilder<'_>,
    pods: &HubPodSet,
    observed: &mut ObservedState,
) -> anyhow::Result<WorkloadStatus> {
    let (cluster, handle) =
        (writer.cluster(), writer.read_object(manifests.build_hub_key()).await?);
    let id = ClusterId::from_cluster(cluster);
    let desired_count = cluster.spec.hubs.replicas.unsigned_abs();
    let update_revision = handle
        .existing()
        .filter(|object| is_status_current(object))
        .and_then(|object| object.data["status"]["updateRevision"].as_str());
    let states = pods.classify_pods(update_revision, observed.convergence());
    let plan = plan_rollout(&states, desired_count, observed.shards());
    // Before the apply, so that the live hubs are already protected when the template changes.
    context.hub_pods.apply_rollout_plan(&id, pods, &plan).await?;

    let workload = handle.existing().map(WorkloadStatus::from_object);
    let template = HubTemplate::from_stateful_set(handle.existing());
    observed.is_hub_upgrade_deferred = should_defer_hub_upgrade(template, observed);
    if let Some(workload) = workload.filter(|_| observed.is_hub_upgrade_deferred) {
        return Ok(workload);
    }
    if let Some(existing) = handle.existing() {
        let is_deleting = existing.metadata.deletion_timestamp.is_some();
        if is_deleting || is_claim_template_outdated(existing, &cluster.spec.hubs.storage.size) {
            if !is_deleting {
                orphan_stateful_set(&context.client, existing).await?;
            }
            return Ok(WorkloadStatus {
                updated_count: None,
                ..WorkloadStatus::from_object(existing)
            });
        }
    }
    // A recreated StatefulSet must not remove a hub that the stored status lacks.
    let orphans = pods.iter().filter(|(_, pod)| pod.metadata.deletion_timestamp.is_none());
    let orphan_count = orphans.last().map_or(0, |(ordinal, _)| ordinal + 1);
    let recorded_count = cluster.status.as_ref().map_or(0, |status| status.hubs.unsigned_abs());
    let current_count =
        workload.map_or(recorded_count.max(orphan_count), |workload| workload.replica_count);
    if desired_count < current_count
        && let Some(claims) =
            observed.record_result(list_volume_claims(&context.client, &id.namespace).await)
    {
        observed.hubs_without_volume =
            find_hubs_without_volume(&id, desired_count..current_count, &claims);
    }
    let replicas = compute_hub_replicas(&id, desired_count, current_count, observed);
    let stateful_set = handle.apply(manifests.build_hub_stateful_set(replicas)).await?;
    Ok(WorkloadStatus::from_object(&stateful_set))
}
