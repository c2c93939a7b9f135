use super::HubHealth::*;
use super::*;
use crate::decisions::in_sync_replicas::create_shards;

const OLD: Option<bool> = Some(false);
const NEW: Option<bool> = Some(true);

impl HubState {
    /// An unprotected pod that supports replication.
    pub fn example(health: HubHealth, is_updated: Option<bool>) -> Self {
        Self { health, is_updated, is_replicating: true, is_protected: false }
    }
}

fn create_hubs(hubs: &[(HubHealth, Option<bool>)]) -> BTreeMap<u32, HubState> {
    let states = hubs.iter().map(|&(health, is_updated)| HubState::example(health, is_updated));
    (0..).zip(states).collect()
}

fn create_plan(protected: &[u32], replaced: &[u32]) -> RolloutPlan {
    RolloutPlan {
        protected: protected.iter().copied().collect(),
        replaced: replaced.iter().copied().collect(),
    }
}

/// Returns the plan for `hubs`, which are all desired and are listed by ordinal.
fn plan_with_shards(hubs: &[(HubHealth, Option<bool>)], layouts: &[&str]) -> RolloutPlan {
    plan_rollout(&create_hubs(hubs), hubs.len() as u32, Some(&create_shards(layouts)))
}

/// Asserts the plan for `hubs` without any replicas.
#[track_caller]
fn assert_plan(hubs: &[(HubHealth, Option<bool>)], protected: &[u32], replaced: &[u32]) {
    assert_eq!(plan_with_shards(hubs, &[]), create_plan(protected, replaced));
}

#[test]
fn healthy_rollout_is_left_to_the_statefulset_controller() {
    assert_plan(&[(Live, OLD)], &[], &[]);
    assert_plan(&[(Live, OLD), (Live, OLD)], &[], &[]);
    assert_plan(&[(Live, OLD), (Terminating, OLD)], &[], &[]);
    assert_plan(&[(Live, OLD), (Unready, NEW)], &[], &[]);
    assert_plan(&[(Live, OLD), (Live, NEW)], &[], &[]);
}

#[test]
fn hubs_above_a_down_hub_are_protected() {
    for health in [Unreachable, Unready, Failing, Terminating] {
        assert_plan(&[(health, NEW), (Live, NEW)], &[1], &[]);
        assert_plan(&[(health, NEW), (Live, OLD), (Live, OLD)], &[1, 2], &[]);
    }
}

#[test]
fn missing_pod_counts_as_down() {
    let hubs = [(1, HubState::example(Live, OLD))].into();
    assert_eq!(plan_rollout(&hubs, 2, None).protected, [1].into());
}

#[test]
fn down_hub_gets_the_new_template_first() {
    assert_plan(&[(Failing, OLD), (Live, OLD)], &[1], &[0]);
    assert_plan(&[(Unready, OLD), (Live, OLD)], &[1], &[0]);
    assert_plan(&[(Live, NEW), (Live, OLD)], &[], &[]);
}

#[test]
fn suspect_template_replaces_only_failing_hubs() {
    assert_plan(&[(Unready, OLD), (Failing, NEW)], &[], &[]);
    assert_plan(&[(Failing, OLD), (Failing, NEW)], &[], &[0]);
}

#[test]
fn uncertain_state_replaces_no_pod() {
    assert_plan(&[(Failing, None), (Live, None)], &[1], &[]);
    assert_plan(&[(Failing, None), (Unreachable, None)], &[1], &[]);
    assert_plan(&[(Unreachable, None), (Live, None)], &[1], &[]);
}

#[test]
fn template_that_makes_a_hub_unreachable_stops_the_rollout() {
    assert_plan(&[(Live, OLD), (Unreachable, NEW)], &[0], &[]);
}

#[test]
fn repair_reaches_unreachable_hubs() {
    assert_plan(&[(Live, OLD), (Unreachable, OLD)], &[0], &[1]);
    assert_plan(&[(Unreachable, OLD), (Live, OLD)], &[1], &[0]);
    // The StatefulSet controller replaces these one at a time.
    assert_plan(&[(Unreachable, OLD), (Unreachable, OLD)], &[], &[]);
}

#[test]
fn decommissioned_hubs_are_ignored() {
    let states = [Failing, Live, Unready].map(|health| HubState::example(health, OLD));
    let expected = RolloutPlan { protected: [].into(), replaced: [0].into() };
    assert_eq!(plan_rollout(&(0..).zip(states).collect(), 1, None), expected);
}

#[test]
fn hub_goes_only_when_the_other_replicas_of_its_shards_are_in_sync() {
    let hubs = [(Live, OLD), (Live, NEW)];
    assert_eq!(plan_with_shards(&hubs, &["LS", "SL"]), create_plan(&[], &[]));
    assert_eq!(plan_with_shards(&hubs, &["Lc", "SL"]), create_plan(&[0], &[]));
    assert_eq!(plan_with_shards(&hubs, &["L.", ".L"]), create_plan(&[], &[]));
    let hubs = [(Live, OLD), (Live, OLD), (Live, NEW)];
    assert_eq!(plan_with_shards(&hubs, &["LSS", "SLS", "SLc"]), create_plan(&[0, 1], &[]));
    assert_eq!(plan_with_shards(&hubs, &["LS.", ".Lc", "S.L"]), create_plan(&[1], &[]));
}

#[test]
fn replica_on_a_terminating_hub_does_not_count() {
    let plan = plan_with_shards(&[(Live, OLD), (Terminating, OLD)], &["LS", "SL"]);
    assert_eq!(plan, create_plan(&[0], &[]));
}

#[test]
fn out_of_sync_hub_is_replaced_first_unless_a_shard_depends_on_it() {
    let hubs = [(Live, OLD), (Live, OLD)];
    assert_eq!(plan_with_shards(&hubs, &["cL", "cL"]), create_plan(&[1], &[0]));
    assert_eq!(plan_with_shards(&hubs, &["LS", "fL"]), create_plan(&[1], &[0]));
    assert_eq!(plan_with_shards(&hubs, &["Lc", "cL"]), create_plan(&[0, 1], &[]));
    let hubs = [(Unready, OLD), (Live, OLD)];
    assert_eq!(plan_with_shards(&hubs, &["Lc", "cL"]), create_plan(&[0, 1], &[]));
}

#[test]
fn unready_hubs_of_one_shard_are_replaced_one_at_a_time() {
    let plan = plan_with_shards(&[(Unready, OLD), (Unready, OLD)], &["LS", "SL"]);
    assert_eq!(plan, create_plan(&[1], &[0]));
}

#[test]
fn failing_hub_is_replaced_even_with_the_last_in_sync_replica() {
    let plan = plan_with_shards(&[(Failing, OLD), (Live, OLD)], &["?c", "-L"]);
    assert_eq!(plan, create_plan(&[1], &[0]));
}

#[test]
fn rollout_does_not_wait_for_replicas_that_do_not_fit() {
    let layouts = ["Lf", "fL"];
    assert_eq!(plan_with_shards(&[(Live, NEW), (Live, NEW)], &layouts), create_plan(&[0, 1], &[]));
    assert_eq!(plan_with_shards(&[(Live, OLD), (Live, OLD)], &layouts), create_plan(&[], &[]));
    assert_eq!(plan_with_shards(&[(Live, OLD), (Live, NEW)], &layouts), create_plan(&[1], &[]));
}

#[test]
fn rollout_does_not_wait_for_hubs_without_replication() {
    for (is_updated, protected) in [(NEW, &[1][..]), (OLD, &[])] {
        let mut hubs = create_hubs(&[(Live, OLD), (Live, is_updated)]);
        hubs.get_mut(&0).unwrap().is_replicating = false;
        let plan = plan_rollout(&hubs, 2, Some(&create_shards(&["--", "-L"])));
        assert_eq!(plan, create_plan(protected, &[]));
    }
}

#[test]
fn protection_stays_while_the_shards_are_unknown() {
    let mut hubs = create_hubs(&[(Unready, OLD), (Live, OLD)]);
    hubs.get_mut(&0).unwrap().is_protected = true;
    assert_eq!(plan_rollout(&hubs, 2, None), create_plan(&[0, 1], &[]));
}

#[test]
fn decommissioned_hub_is_protected_until_its_shard_has_other_replicas() {
    let hubs = create_hubs(&[(Live, NEW), (Live, NEW), (Unready, OLD)]);
    for (layout, protected) in [("c.L", &[2][..]), ("S.L", &[]), ("...", &[])] {
        let plan = plan_rollout(&hubs, 2, Some(&create_shards(&["LS.", "SL.", layout])));
        assert_eq!(plan, create_plan(protected, &[]));
    }
}
