//! Decides how far the hubs' StatefulSet can be scaled down without losing messages.

use std::collections::BTreeSet;
use std::ops::Range;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use nsq_api::names::ClusterId;

use super::observed_state::ObservedState;

/// Returns the replica count for the hubs' StatefulSet. A StatefulSet removes its highest ordinals
/// first, so the count covers the highest hub that is desired or may still store messages, or that
/// is in the in-sync set of any shard.
pub fn compute_hub_replicas(
    id: &ClusterId,
    desired_count: u32,
    current_count: u32,
    observed: &ObservedState,
) -> u32 {
    let revision = observed.desired_state.as_ref().map(|state| state.revision);
    let convergence =
        observed.convergence().filter(|convergence| Some(convergence.desired_revision) == revision);
    let is_drained = |ordinal| {
        convergence.zip(observed.shards()).is_some_and(|(convergence, shards)| {
            // Such a hub cannot report that it is drained, as its pod may never be scheduled.
            let has_never_started = observed.hubs_without_volume.contains(&ordinal)
                && shards.iter().all(|shard| shard.shard != ordinal || shard.version == 0);
            (has_never_started || convergence.drained_hubs.contains(&id.hub_pod_name(ordinal)))
                && shards.iter().all(|shard| !shard.in_sync_hubs.contains(&ordinal))
        })
    };
    (desired_count..current_count)
        .rfind(|ordinal| !is_drained(*ordinal))
        .map_or(desired_count, |ordinal| ordinal + 1)
}

/// Returns those of `ordinals` whose claim is not among `claims`, or cannot have data.
pub fn find_hubs_without_volume(
    id: &ClusterId,
    ordinals: Range<u32>,
    claims: &[PersistentVolumeClaim],
) -> BTreeSet<u32> {
    let names: BTreeSet<_> =
        claims.iter().filter(|claim| may_have_data(claim)).map(ResourceExt::name_any).collect();
    ordinals.filter(|ordinal| !names.contains(&id.hub_claim_name(*ordinal))).collect()
}

/// Whether `claim` has been bound, or is a copy of other data.
pub fn may_have_data(claim: &PersistentVolumeClaim) -> bool {
    claim.spec.as_ref().is_some_and(|spec| {
        spec.volume_name.as_ref().is_some_and(|name| !name.is_empty())
            || spec.data_source.is_some()
            || spec.data_source_ref.is_some()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decisions::in_sync_replicas::create_shards;
    use crate::decisions::parse_yaml;

    fn create_id() -> ClusterId {
        ClusterId { namespace: "shop".to_owned(), name: "main".to_owned() }
    }

    fn compute_replicas(
        desired_count: u32,
        current_count: u32,
        discovery_revision: u64,
        drained_ordinals: &[u32],
    ) -> u32 {
        let (id, mut observed) = (create_id(), ObservedState::example());
        let convergence = observed.convergence_mut();
        convergence.desired_revision = discovery_revision;
        convergence.shards = create_shards(&["L"]);
        convergence.drained_hubs =
            drained_ordinals.iter().map(|ordinal| id.hub_pod_name(*ordinal)).collect();
        compute_hub_replicas(&id, desired_count, current_count, &observed)
    }

    #[test]
    fn hubs_are_added_immediately_and_removed_only_when_drained() {
        assert_eq!(compute_replicas(3, 1, 7, &[]), 3);
        assert_eq!(compute_replicas(1, 3, 7, &[]), 3);
        assert_eq!(compute_replicas(1, 3, 7, &[1]), 3);
        assert_eq!(compute_replicas(1, 3, 7, &[2]), 2);
        assert_eq!(compute_replicas(1, 3, 7, &[1, 2]), 1);
        assert_eq!(compute_replicas(1, 3, 6, &[1, 2]), 3, "they were drained at an older revision");
    }

    #[test]
    fn hub_is_kept_while_it_is_or_may_be_in_sync() {
        for (layout, are_records_lost, expected) in
            [("LS", false, 2), ("L", true, 2), ("L", false, 1)]
        {
            let mut observed = ObservedState::example();
            let convergence = observed.convergence_mut();
            convergence.drained_hubs.insert("main-hub-1".to_owned());
            convergence.shards = create_shards(&[layout]);
            convergence.are_records_lost = are_records_lost;
            assert_eq!(compute_hub_replicas(&create_id(), 1, 2, &observed), expected);
        }
    }

    #[test]
    fn hub_without_a_volume_is_removed_unless_a_record_names_it() {
        for (layouts, are_records_lost, expected) in [
            (&["L."][..], false, 1),
            (&["L.", ".."], false, 1),
            (&["L.", "L."], false, 2),
            (&["LS"], false, 2),
            (&["L."], true, 2),
        ] {
            let mut observed = ObservedState::example();
            observed.hubs_without_volume.insert(1);
            let convergence = observed.convergence_mut();
            convergence.shards = create_shards(layouts);
            convergence.are_records_lost = are_records_lost;
            assert_eq!(
                compute_hub_replicas(&create_id(), 1, 2, &observed),
                expected,
                "{layouts:?}"
            );
        }
    }

    #[test]
    fn hub_has_no_volume_if_its_claim_is_absent_or_new() {
        let claims = [
            (1, "{volumeName: volume-1}"),
            (2, "{}"),
            (3, "{dataSource: {kind: VolumeSnapshot, name: backup}}"),
        ]
        .map(|(ordinal, spec)| {
            let name = create_id().hub_claim_name(ordinal);
            parse_yaml(&format!("{{metadata: {{name: {name}}}, spec: {spec}}}"))
        });
        assert_eq!(find_hubs_without_volume(&create_id(), 1..5, &claims), [2, 4].into());
    }

    #[test]
    fn no_hub_is_removed_without_a_report_from_discovery() {
        assert_eq!(compute_hub_replicas(&create_id(), 1, 3, &ObservedState::default()), 3);
    }
}
