use super::VolumeAction::*;
use super::state::BrokerExit;
use super::*;
use crate::decisions::in_sync_replicas::create_shards;
use crate::decisions::rollout::HubHealth;

const IN_SYNC: &[&str] = &["LS", "SL"];
const WITHOUT_HUB_1: &[&str] = &["L-", "L-"];
const LIVE_POD: PodState = PodState {
    health: HubHealth::Live,
    is_pending: false,
    has_finalizer: false,
    time_since_deletion: None,
    exit: None,
};
const PENDING_POD: PodState = PodState { health: HubHealth::Failing, is_pending: true, ..LIVE_POD };
const STOPPED_POD: PodState = PodState {
    health: HubHealth::Terminating,
    has_finalizer: true,
    time_since_deletion: Some(Duration::ZERO),
    exit: Some(BrokerExit::Empty),
    ..LIVE_POD
};

/// Changes the state of two live hubs whose volumes must be replaced to grow from 1Gi to 2Gi.
type Mutation = fn(&mut VolumeInputs);

fn create_claim(size: &'static str) -> ClaimState {
    let size = Quantity::from_static(size);
    let request_bytes = size.to_bytes();
    ClaimState { request_bytes, capacity: Some(size), is_bound: true, ..ClaimState::default() }
}

fn create_unbound_claim(size: &'static str) -> ClaimState {
    ClaimState { capacity: None, is_bound: false, is_disposable: true, ..create_claim(size) }
}

fn edit_claim<'a>(inputs: &'a mut VolumeInputs, hub: u32) -> &'a mut ClaimState {
    inputs.claims.get_mut(&hub).unwrap()
}

/// Returns the plan, and the size to which `storage.size` may be lowered.
fn plan(layouts: &[&str], mutate: impl Fn(&mut VolumeInputs)) -> (VolumePlan, Option<Quantity>) {
    let id = ClusterId { namespace: "shop".to_owned(), name: "main".to_owned() };
    let (size, shards) = (Quantity::from_static("2Gi"), create_shards(layouts));
    let mut inputs = VolumeInputs {
        id: &id,
        size: &size,
        hub_count: 2,
        replication_factor: 2,
        claims: [0, 1].map(|hub| (hub, create_claim("1Gi"))).into(),
        pods: [0, 1].map(|hub| (hub, LIVE_POD)).into(),
        shards: Some(&shards),
        hubs_with_unreplicated_messages: BTreeSet::new(),
        is_template_current: true,
        is_rollout_complete: true,
        is_backing_off: false,
        provisioning_error: None,
    };
    mutate(&mut inputs);
    let plan = plan_volumes(&inputs);
    let min_size = find_min_size(&inputs, &plan.update);
    (plan, min_size)
}

/// Asserts the actions, and that `Reason: message` contains `expected_text`.
#[track_caller]
fn assert_plan(
    layouts: &[&str],
    mutate: impl Fn(&mut VolumeInputs),
    expected_actions: &[(u32, VolumeAction)],
    expected_text: &str,
) {
    let (VolumePlan { actions, update }, _) = plan(layouts, mutate);
    assert_eq!(actions, expected_actions, "{update}");
    assert!(update.to_string().contains(expected_text), "{update}");
}

#[test]
fn volume_that_is_larger_than_its_request_needs_no_action() {
    let mutate: Mutation = |inputs| {
        inputs
            .claims
            .values_mut()
            .for_each(|claim| claim.capacity = Some(Quantity::from_static("100Gi")))
    };
    assert_plan(IN_SYNC, mutate, &[], "Provisioned");
    assert_eq!(plan(IN_SYNC, mutate).1, None);
}

#[test]
fn expandable_claims_are_expanded_together_even_without_replicas() {
    let allow_expansion: Mutation = |inputs| {
        inputs.replication_factor = 1;
        inputs.claims.values_mut().for_each(|claim| claim.is_expandable = true);
    };
    assert_plan(&["L.", ".L"], allow_expansion, &[(0, ExpandClaim), (1, ExpandClaim)], "Expanding");
    let fail_expansion = |inputs: &mut VolumeInputs| {
        allow_expansion(inputs);
        inputs.claims.values_mut().for_each(|claim| claim.request_bytes = 2 << 30);
        edit_claim(inputs, 1).resize_error = Some("no space".to_owned());
    };
    let expected =
        "ResizeBlocked: the claim nsq-data-main-hub-1 cannot be expanded to 2Gi: no space";
    assert_plan(&["L.", ".L"], fail_expansion, &[], expected);
}

#[test]
fn replacement_proceeds_from_each_state_that_a_restart_can_find() {
    assert_plan(IN_SYNC, |_| {}, &[(1, StopPod)], "ReplacingVolume");
    let set_pod = |pod| move |inputs: &mut VolumeInputs| _ = inputs.pods.insert(1, pod);
    let marked_pod = PodState { has_finalizer: true, ..LIVE_POD };
    assert_plan(IN_SYNC, set_pod(marked_pod), &[(1, StopPod)], "ReplacingVolume");
    assert_plan(IN_SYNC, set_pod(PodState { exit: None, ..STOPPED_POD }), &[], "ReplacingVolume");
    assert_plan(WITHOUT_HUB_1, set_pod(STOPPED_POD), &[(1, DeleteClaim)], "ReplacingVolume");
    let overdue_pod = PodState { time_since_deletion: Some(Duration::MAX), ..STOPPED_POD };
    assert_plan(WITHOUT_HUB_1, set_pod(overdue_pod), &[(1, DeleteClaim)], "ReplacingVolume");

    for (pod, action) in [(STOPPED_POD, ReleasePod), (PENDING_POD, DeletePod)] {
        let mutate = |inputs: &mut VolumeInputs| {
            inputs.pods.insert(1, pod);
            edit_claim(inputs, 1).is_deleting = true;
        };
        assert_plan(WITHOUT_HUB_1, mutate, &[(1, action)], "main-hub-1");
    }
    let add_new_volume: Mutation = |inputs| *edit_claim(inputs, 1) = create_claim("2Gi");
    assert_plan(
        &["Lc", "Lc"],
        add_new_volume,
        &[],
        "once the other replicas of shard 0 are in sync",
    );
    assert_plan(IN_SYNC, add_new_volume, &[(0, StopPod)], "replacing the volume of main-hub-0");
}

#[test]
fn hub_is_not_stopped_while_that_is_unsafe() {
    let cases: [(&str, Mutation); _] = [
        ("it has the only copy of its messages", |inputs| inputs.replication_factor = 1),
        ("nor replaced, since no quota", |inputs| {
            inputs.provisioning_error = Some("no quota".to_owned())
        }),
        ("once discovery reports the shards", |inputs| inputs.shards = None),
        ("has the current spec", |inputs| inputs.is_template_current = false),
        ("has the current spec", |inputs| inputs.is_rollout_complete = false),
        ("once every hub is ready", |inputs| _ = inputs.pods.remove(&0)),
        ("unreplicated store", |inputs| inputs.hubs_with_unreplicated_messages = [0, 1].into()),
        ("aborted attempt", |inputs| inputs.is_backing_off = true),
        ("VolumePending", |inputs| *edit_claim(inputs, 0) = create_unbound_claim("2Gi")),
    ];
    for (expected_text, mutate) in cases {
        assert_plan(IN_SYNC, mutate, &[], expected_text);
    }
    assert_plan(&["Lc", "cL"], |_| {}, &[], "ResizePending");
    assert_plan(&["L.", ".L"], |_| {}, &[], "ResizePending");
    assert_plan(&["Lf", "fL"], |_| {}, &[], "shard 1 on main-hub-0 has failed");
}

#[test]
fn hub_whose_replica_does_not_fit_is_replaced_first() {
    assert_plan(&["LS", "fL"], |_| {}, &[(0, StopPod)], "main-hub-0");
}

#[test]
fn stopped_hub_keeps_its_volume_if_it_may_hold_the_only_copy() {
    let unclean_pod = PodState { exit: Some(BrokerExit::MayHoldMessages), ..STOPPED_POD };
    let mutate = |inputs: &mut VolumeInputs| _ = inputs.pods.insert(1, unclean_pod);
    assert_plan(WITHOUT_HUB_1, mutate, &[(1, AbortReplacement)], "keeps its volume");

    let cases: [(&[&str], Mutation); _] = [
        (&["L?", "L-"], |_| {}),
        (&["L-", "c?"], |_| {}),
        (WITHOUT_HUB_1, |inputs| _ = inputs.pods.remove(&0)),
        (WITHOUT_HUB_1, |inputs| inputs.shards = None),
        (WITHOUT_HUB_1, |inputs| inputs.pods.get_mut(&1).unwrap().exit = None),
        (WITHOUT_HUB_1, |inputs| inputs.provisioning_error = Some(String::new())),
    ];
    for (layouts, mutate) in cases {
        for (seconds, actions) in [(29, &[][..]), (30, &[(1, AbortReplacement)])] {
            let time_since_deletion = Some(Duration::from_secs(seconds));
            let stop_hub = |inputs: &mut VolumeInputs| {
                inputs.pods.insert(1, PodState { time_since_deletion, ..STOPPED_POD });
                mutate(inputs);
            };
            assert_plan(layouts, stop_hub, actions, "main-hub-1");
        }
    }
}

#[test]
fn claim_without_a_volume_is_reported_and_the_growth_can_be_reverted() {
    let mutate: Mutation = |inputs| {
        *edit_claim(inputs, 1) = ClaimState { age: Duration::MAX, ..create_unbound_claim("2Gi") }
    };
    assert_plan(WITHOUT_HUB_1, mutate, &[], "ProvisioningFailed: the claim nsq-data-main-hub-1");
    assert_eq!(plan(WITHOUT_HUB_1, mutate).1, Some(Quantity::from_static("1Gi")));

    for (is_disposable, actions) in [(true, &[(1, DeleteClaim)][..]), (false, &[])] {
        let mutate = |inputs: &mut VolumeInputs| {
            *edit_claim(inputs, 1) = ClaimState { is_disposable, ..create_unbound_claim("100Ti") };
        };
        assert_plan(WITHOUT_HUB_1, mutate, actions, "VolumePending");
    }
}
