use std::sync::Arc;

use nsq_catalog::{DeclaredTopic, Home};
use nsq_peer::{ChannelReport, Report, TopicReport};

use super::*;
use crate::cluster_state::fixtures::{self, create_connection, create_hub_report, create_record};
use crate::endpoints::Endpoint;
use crate::endpoints::PodState::{Active, Terminating};

fn create_live_broker(report: Report) -> BrokerState {
    let (revision, connection) = (report.revision, create_connection(report, false));
    BrokerState { connection, revision, ..Default::default() }
}

fn create_broker(revision: u64) -> BrokerState {
    create_live_broker(Report { revision, ..Report::default() })
}

/// Creates a cluster whose desired state has revision 7 and two hubs.
fn create_state<const N: usize>(brokers: [(&str, BrokerState); N]) -> ClusterState {
    ClusterState {
        brokers: brokers.map(|(name, broker)| (Endpoint::example(name, "10.0.0.1"), broker)).into(),
        ..fixtures::create_state([])
    }
}

#[test]
fn topic_is_migrated_once_its_source_hub_is_current_and_empty() {
    let is_migrated = |pod_name, revision, unmigrated_count| {
        let topic = TopicReport { name: "t".into(), unmigrated_count, ..Default::default() };
        let report = Report { revision, topics: vec![topic], ..Report::default() };
        let mut state = create_state([(pod_name, create_live_broker(report))]);
        let home = Some(Home { hub: 0, moving_from: Some(1) });
        let topics = &mut Arc::make_mut(&mut state.desired_state).topics;
        topics.insert("t".to_owned(), DeclaredTopic { home, ..Default::default() });
        state.compute_convergence().migrated_topics.contains("t")
    };
    assert!(is_migrated("main-hub-1", 7, 0));
    assert!(!is_migrated("main-hub-1", 7, 1));
    assert!(!is_migrated("main-hub-1", 6, 0));
    assert!(!is_migrated("main-hub-0", 7, 0));
    assert!(!is_migrated("app-1", 7, 0));
}

#[test]
fn missing_hub_blocks_convergence() {
    let convergence =
        create_state([("main-hub-0", create_broker(7)), ("main-hub-11", create_broker(7))])
            .compute_convergence();
    assert_eq!(
        (convergence.applied_revision, convergence.lagging_brokers),
        (0, vec!["hub 1".to_owned()])
    );
}

#[test]
fn only_sidecars_that_may_accept_publishes_block_convergence() {
    let get_applied_revision = |connection, pod_state| {
        let sidecar = BrokerState { pod_state, connection, revision: 5, ..Default::default() };
        create_state([
            ("main-hub-0", create_broker(7)),
            ("main-hub-1", create_broker(7)),
            ("app", sidecar),
        ])
        .compute_convergence()
        .applied_revision
    };
    assert_eq!(get_applied_revision(create_broker(5).connection, Terminating), 5);
    assert_eq!(get_applied_revision(ConnectionState::Pending, Active), 5);
    assert_eq!(get_applied_revision(ConnectionState::Unreachable, Active), 5);
    assert_eq!(get_applied_revision(ConnectionState::Unreachable, Terminating), 7);
    assert_eq!(get_applied_revision(ConnectionState::NotRunning, Active), 7);
}

#[test]
fn unsynced_namespace_blocks_convergence() {
    let mut state =
        create_state([("main-hub-0", create_broker(7)), ("main-hub-1", create_broker(7))]);
    state.unsynced_namespaces.push("shop".to_owned());
    assert_eq!(state.compute_convergence().applied_revision, 0);
}

#[test]
fn hub_is_drained_only_at_the_current_revision() {
    let create_draining_hub = |revision, unfinished| {
        create_live_broker(Report { revision, unfinished, is_draining: true, ..Report::default() })
    };
    let hubs = [
        ("main-hub-2", create_draining_hub(7, 0)),
        ("main-hub-3", create_draining_hub(7, 1)),
        ("main-hub-4", create_draining_hub(6, 0)),
    ];
    assert_eq!(
        create_state(hubs).compute_convergence().drained_hubs,
        ["main-hub-2".to_owned()].into()
    );
}

#[test]
fn depths_are_summed_and_consumers_are_counted_once() {
    let create_with_depth = |depth| {
        let channel = ChannelReport { name: "c".into(), depth, consumers: 1, ..Default::default() };
        let topic = TopicReport { name: "t".into(), channels: vec![channel], ..Default::default() };
        // `unfinished` also counts retained messages and deduplication keys.
        create_live_broker(Report {
            unfinished: depth + 1000,
            topics: vec![topic],
            ..Report::default()
        })
    };
    let Stats { cluster, topics, .. } =
        create_state([("main-hub-0", create_with_depth(3)), ("app", create_with_depth(4))])
            .collect_stats();
    assert_eq!((cluster.sidecars, cluster.depth, cluster.consumers), (1, 7, 1));
    assert_eq!((topics["t"].stats.brokers, topics["t"].channels["c"].depth), (2, 7));
}

/// Hub 1 leads both shards, and hub 0 has `connection`, or no pod.
fn create_failed_over_state(
    in_sync_hubs: &[u32],
    hub: Option<(ConnectionState, PodState)>,
) -> ClusterState {
    let record = create_record(4, in_sync_hubs);
    let report = create_hub_report(1, &[(1, 0), (0, 0)], &[(0, &record), (1, &record)]);
    let mut state = fixtures::create_state([report]);
    state.brokers.extend(hub.map(|(connection, pod_state)| {
        let hub = BrokerState { pod_state, connection, revision: 5, ..Default::default() };
        (Endpoint::example("main-hub-0", "10.0.0.2"), hub)
    }));
    state
}

#[test]
fn failed_hub_blocks_convergence_only_if_it_may_accept_publishes_or_lead() {
    let get_applied_revision = |in_sync_hubs: &[u32], hub| {
        create_failed_over_state(in_sync_hubs, hub).compute_convergence().applied_revision
    };
    assert_eq!(get_applied_revision(&[1], None), 7);
    assert_eq!(get_applied_revision(&[1], Some((ConnectionState::NotRunning, Active))), 7);
    assert_eq!(get_applied_revision(&[1], Some((ConnectionState::Unreachable, Terminating))), 7);
    assert_eq!(get_applied_revision(&[1], Some((ConnectionState::Unreachable, Active))), 5);
    assert_eq!(get_applied_revision(&[1, 0], Some((ConnectionState::NotRunning, Active))), 5);
    assert_eq!(get_applied_revision(&[1, 2], None), 0, "hub 2 may lead without the revision");
}

#[test]
fn hosted_broker_must_apply_the_revision() {
    let mut hub = create_hub_report(1, &[(1, 0), (0, 0)], &[(0, &create_record(4, &[1]))]);
    hub.hosted[0].revision = 6;
    assert_eq!(fixtures::create_state([hub]).compute_convergence().applied_revision, 6);
}

#[test]
fn migration_is_read_from_the_leader_of_the_source_shard() {
    for (index, expected) in [(0, true), (1, false)] {
        let mut hub = create_hub_report(1, &[(1, 0), (0, 0)], &[(0, &create_record(4, &[1]))]);
        [&mut hub.topics, &mut hub.hosted[0].topics][index][0].unmigrated_count = 1;
        let mut state = fixtures::create_state([hub]);
        let home = Some(Home { hub: 1, moving_from: Some(0) });
        let topics = &mut Arc::make_mut(&mut state.desired_state).topics;
        topics.insert("t".to_owned(), DeclaredTopic { home, ..Default::default() });
        assert_eq!(state.compute_convergence().migrated_topics.contains("t"), expected);
    }
}

#[test]
fn replicating_hub_is_drained_once_no_shard_needs_it() {
    let is_drained = |records: &[(u32, &[u32])], hub: Option<Report>| {
        let mut state = match hub {
            Some(hub) => fixtures::create_state([hub]),
            None => fixtures::create_state([]),
        };
        let records = records.iter().map(|(shard, hubs)| (*shard, create_record(9, hubs)));
        state.set_stored_records(records.collect(), RecordStatus::Current);
        state.compute_convergence().drained_hubs.contains("main-hub-2")
    };
    let empty_hub = create_hub_report(2, &[], &[]);
    assert!(is_drained(&[(2, &[]), (1, &[1, 0])], Some(empty_hub.clone())));
    assert!(is_drained(&[(2, &[])], None));
    assert!(is_drained(&[], Some(empty_hub.clone())), "its shard has never started");
    assert!(!is_drained(&[], None));
    assert!(!is_drained(&[(2, &[0])], Some(empty_hub.clone())), "hub 0 is draining its shard");
    assert!(!is_drained(&[(2, &[]), (1, &[1, 2])], Some(empty_hub.clone())));
    assert!(!is_drained(&[(2, &[])], Some(Report { unfinished: 1, ..empty_hub.clone() })));
    assert!(!is_drained(&[(2, &[])], Some(Report { revision: 6, ..empty_hub })));
    let mut upgraded_hub = create_hub_report(2, &[], &[(2, &create_record(1, &[2]))]);
    upgraded_hub.replicas[0].record = None;
    assert!(!is_drained(&[], Some(upgraded_hub)), "its shard has data, and is about to start");
}

#[test]
fn replica_sizes_do_not_change_the_digest() {
    let [small, large] = [1, 2].map(|stored_bytes| {
        let mut hub = create_hub_report(0, &[(0, 0)], &[(0, &create_record(1, &[0]))]);
        hub.replicas[0].stored_bytes = stored_bytes;
        let mut state = fixtures::create_state([hub]);
        assert_eq!(state.compute_convergence().shards, [], "the records are not read yet");
        state.set_stored_records(state.records.clone(), RecordStatus::Current);
        state.build_overview(true)
    });
    assert_eq!((small.digest, small.convergence.shards.len()), (large.digest, 2));
    assert_eq!(large.stats.shards[0].replicas[0].stored_bytes, 2);
}

#[test]
fn lagging_sidecar_holds_back_only_its_own_namespace() {
    let mut state =
        create_state([("main-hub-0", create_broker(7)), ("main-hub-1", create_broker(6))]);
    state.unsynced_namespaces.push("shop".to_owned());
    let convergence = state.compute_convergence();
    assert_eq!(convergence.applied_revision, 0);
    assert_eq!(convergence.find_applied_revision(["payments"].into_iter()), 6);
    assert_eq!(convergence.find_applied_revision(["payments", "shop"].into_iter()), 0);
}

#[test]
fn stats_list_the_hubs_with_messages_outside_their_shards() {
    let mut hubs = [0, 1].map(|hub| create_hub_report(hub, &[(hub, 5)], &[]));
    hubs[1].hosted.push(Report { unfinished: 1, ..Report::default() });
    let stats = fixtures::create_state(hubs).collect_stats();
    assert_eq!(stats.hubs_with_unreplicated_messages, [1].into());
}
