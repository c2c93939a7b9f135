//! Replaces the volume of one hub at a time, with an empty one that copies its replicas again.
//!
//! A running hub can gain the only copy of a message at any moment. So the hub is stopped first,
//! and its claim is deleted only if the shards then commit without it, and it has reported an empty
//! unreplicated store. Otherwise it starts again with its volume.

use std::time::Duration;

use super::state::BrokerExit;
use super::{VolumeAction, VolumeInputs, VolumePlan};
use crate::decisions::conditions::{ConditionUpdate, Reason};
use crate::decisions::in_sync_replicas::has_in_sync_replica;
use crate::decisions::rollout::HubHealth;

/// How long a stopped hub stays down while its claim cannot be deleted. A failover takes seconds.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// Stops a hub whose volume must be replaced, or explains why none can be. Returns `None` if no
/// volume must.
pub fn start_replacement(inputs: &VolumeInputs) -> Option<VolumePlan> {
    let claims = inputs.claims.iter().rev();
    let undersized = claims.filter(|(_, claim)| claim.needs_replacement(inputs.size));
    let results = undersized.map(|(hub, _)| check_start(inputs, *hub).map(|()| *hub));
    Some(match results.min_by_key(Result::is_err)? {
        Ok(hub) => create_plan(inputs, hub, Some(VolumeAction::StopPod)),
        Err(update) => VolumePlan { actions: Vec::new(), update },
    })
}

/// Returns the next step for the hub whose pod has the finalizer, if there is one.
pub fn continue_replacement(inputs: &VolumeInputs) -> Option<VolumePlan> {
    let (&hub, pod) = inputs.pods.iter().find(|(_, pod)| pod.has_finalizer)?;
    let proceed = |action| Some(create_plan(inputs, hub, action));
    let abort =
        |update| Some(VolumePlan { actions: vec![(hub, VolumeAction::AbortReplacement)], update });
    if !inputs.claims.get(&hub).is_some_and(|claim| claim.needs_replacement(inputs.size)) {
        return proceed(Some(VolumeAction::ReleasePod));
    }
    let Some(overdue_duration) = pod.time_since_deletion else {
        return check_start(inputs, hub)
            .map_or_else(abort, |()| proceed(Some(VolumeAction::StopPod)));
    };
    let describe_wait = |event| Err(describe_wait(inputs, hub, event));
    let result = match pod.exit {
        None => describe_wait("the hub has shut down"),
        Some(BrokerExit::MayHoldMessages) => {
            return abort(Reason::ResizePending.with_message(format!(
                "{} keeps its volume for now, as it did not exit with an empty unreplicated store",
                inputs.id.hub_pod_name(hub)
            )));
        }
        Some(BrokerExit::Empty) => check_other_hubs(inputs, hub).and_then(|()| {
            let mut shards = inputs.shards.into_iter().flatten();
            match shards.any(|shard| shard.in_sync_hubs.contains(&hub)) {
                true => describe_wait("the shards commit without that hub"),
                false => Ok(()),
            }
        }),
    };
    match result {
        Ok(()) => proceed(Some(VolumeAction::DeleteClaim)),
        Err(update) if overdue_duration >= STOP_TIMEOUT => abort(update),
        Err(_) => proceed(None),
    }
}

fn create_plan(inputs: &VolumeInputs, hub: u32, action: Option<VolumeAction>) -> VolumePlan {
    let update = Reason::ReplacingVolume.with_message(format!(
        "replacing the volume of {} with one of {}, since its StorageClass allows no expansion; \
         the hub then copies its replicas from the other hubs",
        inputs.id.hub_pod_name(hub),
        inputs.size
    ));
    VolumePlan { actions: Vec::from_iter(action.map(|action| (hub, action))), update }
}

/// Checks that the running `hub` may be stopped.
fn check_start(inputs: &VolumeInputs, hub: u32) -> Result<(), ConditionUpdate> {
    check_other_hubs(inputs, hub)?;
    let awaited_event = if !inputs.is_rollout_complete || !is_live(inputs, hub) {
        "every hub is ready and has the current spec"
    } else if inputs.hubs_with_unreplicated_messages.contains(&hub) {
        "that hub has handed off the messages in its unreplicated store"
    } else if inputs.is_backing_off {
        "the delay after an aborted attempt has passed"
    } else {
        return Ok(());
    };
    Err(describe_wait(inputs, hub, awaited_event))
}

/// Checks that the other hubs have everything that `hub` replicates, and that it can get a volume.
fn check_other_hubs(inputs: &VolumeInputs, hub: u32) -> Result<(), ConditionUpdate> {
    let block = |cause: &str| {
        Err(Reason::ResizeBlocked.with_message(format!(
            "the claim {} cannot be expanded, since its StorageClass does not allow that, nor \
             replaced, since {cause}",
            inputs.id.hub_claim_name(hub)
        )))
    };
    if inputs.replication_factor < 2 {
        return block(
            "it has the only copy of its messages; raise spec.hubs.replicas and \
             spec.hubs.replicationFactor to at least 2",
        );
    }
    if let Some(error) = &inputs.provisioning_error {
        return block(error);
    }
    let Some(shards) = inputs.shards else {
        return Err(describe_wait(inputs, hub, "discovery reports the shards"));
    };
    let are_others_live = (0..inputs.hub_count).all(|other| other == hub || is_live(inputs, other));
    if !inputs.is_template_current || !are_others_live {
        return Err(describe_wait(inputs, hub, "every hub is ready and has the current spec"));
    }
    for shard in shards.iter().filter(|shard| !shard.is_retired) {
        let mut replicas = shard.replicas.iter();
        if let Some(failed) = replicas
            .find(|replica| replica.hub != hub && !replica.is_in_sync && replica.error.is_some())
        {
            return block(&format!(
                "the replica of shard {} on {} has failed; see the condition Replicated",
                shard.shard,
                inputs.id.hub_pod_name(failed.hub)
            ));
        }
        let mut others = shard.desired_hubs.iter().filter(|other| **other != hub).peekable();
        let is_covered =
            others.peek().is_some() && others.all(|other| has_in_sync_replica(shard, *other));
        if !is_covered || !shard.has_quorum {
            let event = format!("the other replicas of shard {} are in sync", shard.shard);
            return Err(describe_wait(inputs, hub, &event));
        }
    }
    Ok(())
}

fn is_live(inputs: &VolumeInputs, hub: u32) -> bool {
    inputs.pods.get(&hub).is_some_and(|pod| pod.health == HubHealth::Live)
}

fn describe_wait(inputs: &VolumeInputs, hub: u32, event: &str) -> ConditionUpdate {
    let pod = inputs.id.hub_pod_name(hub);
    Reason::ResizePending.with_message(format!("the volume of {pod} is replaced once {event}"))
}
