use super::*;
use crate::api_error::create_conflict_error;
use crate::decisions::in_sync_replicas::create_shards;
use crate::decisions::parse_yaml;
use crate::decisions::volumes::VolumeStatus;

/// Changes the state of a healthy cluster.
type Mutation = fn(&mut ObservedState);

fn compute_status(is_propagating: bool, mutate: Mutation) -> Option<NsqClusterStatus> {
    let cluster = parse_yaml(
        "{metadata: {name: main, namespace: shop}, spec: {}, status: {hubs: 3, depth: 5}}",
    );
    let mut observed = ObservedState::example();
    mutate(&mut observed);
    compute_cluster_status(&cluster, &observed, is_propagating, Timestamp::UNIX_EPOCH)
}

/// Asserts that `"{reason}: {message}"` of the condition starts with `expected`.
#[track_caller]
fn assert_condition(status: Option<NsqClusterStatus>, condition_type: &str, expected: &str) {
    let conditions = status.unwrap().conditions;
    let condition = conditions.iter().find(|condition| condition.type_ == condition_type).unwrap();
    let actual = format!("{}: {}", condition.reason, condition.message);
    assert!(actual.starts_with(expected), "{actual}");
}

#[test]
fn ready_condition_names_the_failing_component() {
    let cases: [(&str, Mutation); _] = [
        ("Available", |_| {}),
        ("ApplyFailed: denied", |state| {
            state.errors = vec![create_conflict_error(), anyhow::anyhow!("denied")]
        }),
        ("DiscoveryNotReady: 1 of 2", |state| {
            state.discovery_workload.as_mut().unwrap().ready_count = 1
        }),
        ("DiscoveryUnreachable", |state| {
            state.discovery_report.status = DiscoveryStatus::Unreachable { cause: String::new() }
        }),
        ("HubsNotReady: 1 of 2", |state| state.hub_workload.as_mut().unwrap().ready_count = 1),
        ("HubsNotReady: 0 of 2", |state| state.convergence_mut().serving_hubs.clear()),
        ("Available", |state| state.convergence_mut().shards = create_shards(&["Lc", "SL"])),
        ("HubsNotReady: 1 of 2 hubs are ready, and every shard is serving", |state| {
            state.hub_workload.as_mut().unwrap().ready_count = 1;
            state.convergence_mut().shards = create_shards(&["L-", "L-"]);
        }),
        ("ShardUnavailable: shard 1", |state| state.convergence_mut().shards[1].has_quorum = false),
        ("RollingOut: the hubs are upgraded once", |state| state.is_hub_upgrade_deferred = true),
        ("RollingOut: StatefulSet main-hub", |state| {
            state.hub_workload.as_mut().unwrap().updated_count = Some(1)
        }),
        ("RollingOut: Deployment main-discovery", |state| {
            state.discovery_workload.as_mut().unwrap().updated_count = Some(1)
        }),
    ];
    for (expected, mutate) in cases {
        assert_condition(compute_status(false, mutate), "Ready", expected);
    }
}

#[test]
fn inconclusive_observation_yields_no_status() {
    let mutations: [Mutation; _] = [
        |state| state.errors.push(create_conflict_error()),
        |state| state.discovery_report.status = DiscoveryStatus::Unknown,
        |state| state.hub_workload.as_mut().unwrap().updated_count = None,
    ];
    for mutate in mutations {
        assert_eq!(compute_status(false, mutate), None);
    }
}

#[test]
fn unobserved_counts_keep_their_stored_values() {
    let status = compute_status(false, |state| {
        state.hub_workload = state.record_result(Err(anyhow::anyhow!("denied")))
    });
    assert_eq!(status.map(|status| (status.hubs, status.stats.depth)), Some((3, 5)));
}

#[test]
fn synced_condition_names_the_lagging_brokers() {
    let add_lagging: Mutation =
        |state| state.convergence_mut().lagging_brokers = vec!["hub 0".into(), "pod app".into()];
    assert_condition(compute_status(false, add_lagging), "Synced", "Synced");
    assert_condition(
        compute_status(true, add_lagging),
        "Synced",
        "Propagating: waiting for hub 0, pod app",
    );
    assert_condition(compute_status(true, |_| {}), "Synced", "Propagating: waiting for discovery");
}

#[test]
fn scaling_down_condition_names_the_blocking_hub() {
    let cases: [(&str, Mutation); _] = [
        ("Scaled", |_| {}),
        ("Draining: waiting until main-hub-3", |state| {
            state.hub_workload.as_mut().unwrap().replica_count = 4
        }),
        ("HoldsHomes: main-hub-2 is the home of topic orders", |state| {
            state.hub_workload.as_mut().unwrap().replica_count = 4;
            state.desired_state.as_mut().unwrap().topics = parse_yaml("orders: {home: {hub: 2}}");
        }),
    ];
    for (expected, mutate) in cases {
        assert_condition(compute_status(false, mutate), "ScalingDown", expected);
    }
}

#[test]
fn shards_and_spread_keep_their_stored_values_while_discovery_is_unreachable() {
    let mut cluster: NsqCluster = parse_yaml("{metadata: {name: main, namespace: shop}, spec: {}}");
    let mut observed = ObservedState::example();
    observed.topology.hub_nodes = parse_yaml("{0: a, 1: a}");
    cluster.status = compute_cluster_status(&cluster, &observed, false, Timestamp::UNIX_EPOCH);
    assert_condition(cluster.status.clone(), "Replicated", "InSync");

    observed.discovery_report.status = DiscoveryStatus::Unreachable { cause: String::new() };
    let status = compute_cluster_status(&cluster, &observed, false, Timestamp::UNIX_EPOCH);
    assert_eq!(status.as_ref().unwrap().shards.len(), 2);
    assert_condition(status.clone(), "Spread", "SharedNode");
    assert_condition(status, "Replicated", "NotReported");
}

#[test]
fn blocked_member_leaves_the_cluster_ready() {
    let status = compute_status(false, |state| {
        state.member_errors.insert("shop".to_owned(), "exceeded quota".to_owned());
    });
    assert_condition(status.clone(), "Ready", "Available");
    assert_condition(
        status,
        "MembersReady",
        "MemberBlocked: the operator's objects are rejected in 1 of the member namespaces (shop)",
    );
}

#[test]
fn blocked_growth_stalls_the_cluster() {
    let status = compute_status(false, |state| {
        let update = Reason::ResizeBlocked.with_message("no volume");
        state.volumes = Some(VolumeStatus { update, min_size: "1Gi".parse().ok() });
    });
    assert_eq!(status.as_ref().unwrap().min_storage_size, "1Gi".parse().ok());
    for condition_type in ["Provisioned", "Ready", "Stalled"] {
        assert_condition(status.clone(), condition_type, "ResizeBlocked: no volume");
    }
}
