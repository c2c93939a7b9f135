//! Decides how the hubs' volumes reach `storage.size`.
//!
//! A claim is expanded if its StorageClass allows that, and is otherwise [replaced](replacement).
//! Every step follows from the claims and the pods alone, so any leader can continue a growth.

pub mod provisioning;
mod replacement;
pub mod state;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nsq_api::Quantity;
use nsq_api::names::ClusterId;
use nsq_discovery::overview::ShardSummary;

use self::state::{ClaimState, PodState};
use super::conditions::{ConditionUpdate, Reason};

/// Allows for a cluster autoscaler that first adds a node.
const PROVISIONING_TIMEOUT: Duration = Duration::from_mins(5);
/// The lowest valid `storage.size`.
const MIN_STORAGE_SIZE: &str = "64Mi";

/// The input to [`plan_volumes`]. Hubs are identified by ordinal.
pub struct VolumeInputs<'a> {
    pub id: &'a ClusterId,
    pub size: &'a Quantity,
    pub hub_count: u32,
    pub replication_factor: u32,
    /// The existing claims of the desired hubs.
    pub claims: BTreeMap<u32, ClaimState>,
    pub pods: BTreeMap<u32, PodState>,
    pub shards: Option<&'a [ShardSummary]>,
    pub hubs_with_unreplicated_messages: BTreeSet<u32>,
    /// Whether the StatefulSet creates new claims with `size`.
    pub is_template_current: bool,
    /// Whether no rollout or scale-down of the hubs is in progress.
    pub is_rollout_complete: bool,
    /// Whether a replacement was aborted recently.
    pub is_backing_off: bool,
    /// Why a new claim of `size` would get no volume.
    pub provisioning_error: Option<String>,
}

/// A change of one hub's claim or pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VolumeAction {
    ExpandClaim,
    DeleteClaim,
    DeletePod,
    /// Deletes the pod with a finalizer, which keeps the StatefulSet from recreating it.
    StopPod,
    /// Removes that finalizer.
    ReleasePod,
    /// Like [`Self::ReleasePod`], but the hub keeps its volume.
    AbortReplacement,
}

/// The next actions, and the condition that describes them.
pub struct VolumePlan {
    pub actions: Vec<(u32, VolumeAction)>,
    pub update: ConditionUpdate,
}

/// The part of an NsqCluster's status that describes its volumes.
pub struct VolumeStatus {
    pub update: ConditionUpdate,
    pub min_size: Option<Quantity>,
}

/// Returns the next step towards volumes of `inputs.size`.
pub fn plan_volumes(inputs: &VolumeInputs) -> VolumePlan {
    if let Some(plan) = replacement::continue_replacement(inputs) {
        return plan;
    }
    let mut actions =
        Vec::from_iter((0..inputs.hub_count).filter_map(|hub| Some((hub, plan_hub(inputs, hub)?))));
    let update = describe_pending_claim(inputs).or_else(|| describe_expansion(inputs));
    let update = update.or_else(|| {
        let plan = replacement::start_replacement(inputs)?;
        actions.extend(plan.actions);
        Some(plan.update)
    });
    let describe_completion =
        || Reason::Provisioned.with_message(format!("every hub's volume has {}", inputs.size));
    VolumePlan { actions, update: update.unwrap_or_else(describe_completion) }
}

/// Returns the size to which `storage.size` may be lowered, which ends an incomplete growth.
pub fn find_min_size(inputs: &VolumeInputs, update: &ConditionUpdate) -> Option<Quantity> {
    let capacities = inputs.claims.values().filter_map(|claim| claim.capacity.as_ref());
    match capacities.min_by_key(|capacity| capacity.to_bytes()) {
        Some(smallest) => (smallest.to_bytes() < inputs.size.to_bytes()).then(|| smallest.clone()),
        None => (update.reason() == Reason::ProvisioningFailed)
            .then(|| Quantity::from_static(MIN_STORAGE_SIZE)),
    }
}

/// Returns the action for `hub` that needs no coordination with other hubs.
fn plan_hub(inputs: &VolumeInputs, hub: u32) -> Option<VolumeAction> {
    let size_bytes = inputs.size.to_bytes();
    match inputs.claims.get(&hub).filter(|claim| !claim.is_deleting) {
        // The StatefulSet controller creates a claim together with a new pod.
        None => inputs.pods.get(&hub)?.is_pending.then_some(VolumeAction::DeletePod),
        // The size was lowered again, after this claim got no volume.
        Some(claim) if claim.is_disposable && claim.request_bytes > size_bytes => {
            inputs.is_template_current.then_some(VolumeAction::DeleteClaim)
        }
        Some(claim) => (claim.is_undersized(inputs.size)
            && claim.is_expandable
            && claim.request_bytes != size_bytes)
            .then_some(VolumeAction::ExpandClaim),
    }
}

fn describe_pending_claim(inputs: &VolumeInputs) -> Option<ConditionUpdate> {
    (0..inputs.hub_count).find_map(|hub| {
        let (name, pod) = (inputs.id.hub_claim_name(hub), inputs.id.hub_pod_name(hub));
        Some(match inputs.claims.get(&hub) {
            None => Reason::VolumePending.with_message(format!(
                "waiting for StatefulSet {} to create the claim {name}",
                inputs.id.hub_name()
            )),
            Some(claim) if claim.is_deleting => Reason::VolumePending
                .with_message(format!("the claim {name} is deleted once the pod {pod} has ended")),
            Some(claim) if claim.is_bound => return None,
            Some(claim) if claim.age < PROVISIONING_TIMEOUT => Reason::VolumePending
                .with_message(format!("waiting for a volume for the claim {name}")),
            Some(_) => Reason::ProvisioningFailed.with_message(format!(
                "the claim {name} has got no volume in {}; see its Events and those of the pod {pod}",
                humantime::format_duration(PROVISIONING_TIMEOUT)
            )),
        })
    })
}

fn describe_expansion(inputs: &VolumeInputs) -> Option<ConditionUpdate> {
    let size = inputs.size;
    let expanding = (inputs.claims.iter())
        .filter(|(_, claim)| claim.is_undersized(size) && !claim.needs_replacement(size));
    let (hub, claim) = expanding.min_by_key(|(_, claim)| claim.resize_error.is_none())?;
    let name = inputs.id.hub_claim_name(*hub);
    Some(match &claim.resize_error {
        Some(error) => Reason::ResizeBlocked
            .with_message(format!("the claim {name} cannot be expanded to {size}: {error}")),
        None => Reason::Expanding.with_message(format!(
            "the claim {name} is being expanded to {size}; if it stays FileSystemResizePending, \
             delete the pod {}",
            inputs.id.hub_pod_name(*hub)
        )),
    })
}

#[cfg(test)]
mod tests;
