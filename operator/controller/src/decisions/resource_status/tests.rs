use super::*;
use crate::decisions::declarations::fixture::Fixture;
use crate::decisions::parse_yaml;

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn advance_status(
    previous: &SyncStatus,
    generation: i64,
    declared_revision: Option<u64>,
    applied_revision: u64,
) -> SyncStatus {
    let metadata = ObjectMeta { generation: Some(generation), ..ObjectMeta::default() };
    let sync_state = Ok(SyncState { declared_revision, applied_revision });
    compute_sync_status(&metadata, previous, sync_state, None, NOW)
}

#[test]
fn reason_reflects_the_name_settings_and_references() {
    let mut fixture = Fixture::new();
    let cases = [
        ("Topic/shop/a", "", "Synced"),
        ("Topic/shop/b", "topicName: a", "NameConflict: Topic a already declares"),
        ("Topic/shop/unordered", "homeHub: 9", "InvalidSpec"),
        ("Topic/shop/c", "homeHub: 9, deduplicate: {key: /id, window: 1m}", "InvalidSpec"),
        ("Topic/shop/d", "cluster: other", "ClusterNotFound"),
        ("Channel/shop/a", "topic: a", "Synced"),
        ("Channel/shop/b", "topic: a, channelName: a", "NameConflict: Channel a already declares"),
        ("Channel/shop/c", "topic: absent", "TopicNotFound"),
        ("Channel/shop/d", "topic: d", "ClusterNotFound"),
    ];
    cases.iter().for_each(|(path, spec, _)| fixture.apply(path, spec));
    cases.iter().for_each(|(path, _, expected)| fixture.assert_ready(path, expected));

    fixture.apply("Topic/shop/c", "homeHub: 1, deduplicate: {key: /id, window: 1m}");
    fixture.assert_ready("Topic/shop/c", "Moving");
    fixture.is_hub_reachable = false;
    fixture.apply("Topic/shop/a", "acks: Fsync");
    fixture.assert_ready("Topic/shop/a", "Propagating");
}

#[test]
fn restricted_topic_is_not_ready_while_a_released_hub_serves() {
    let mut fixture = Fixture::new();
    fixture.observed.convergence_mut().replicating_hubs.remove("main-hub-1");
    fixture.apply("Topic/messaging/open", "");
    fixture.apply("Topic/messaging/restricted", "access: {consumers: []}");
    fixture.assert_ready("Topic/messaging/open", "Synced");
    fixture.assert_ready("Topic/messaging/restricted", "Propagating: main-hub-1 does not enforce");
}

#[test]
fn channel_records_a_foreign_topic_only_with_access_to_it() {
    let mut fixture = Fixture::new();
    fixture.apply("Topic/shop/t", "access: {consumers: [{namespace: finance}]}");
    for (path, expected) in [("Channel/finance/a", Some("messaging")), ("Channel/payments/b", None)]
    {
        fixture.apply(path, "topic: t, topicNamespace: shop");
        let status: ChannelStatus = fixture.get_status(path);
        assert_eq!(status.cluster_namespace.as_deref(), expected);
    }
}

#[test]
fn topic_keeps_its_home_after_its_cluster_is_deleted() {
    let topic = parse_yaml("{metadata: {name: t}, spec: {cluster: main}, status: {homeHub: 1}}");
    let status = compute_topic_status(&topic, None, NOW);
    assert!(Reason::ClusterNotFound.matches(&status.sync.conditions[0]));
    assert_eq!(status.home_hub, Some(1));
}

#[test]
fn later_revisions_do_not_delay_a_generation() {
    let propagating = advance_status(&SyncStatus::default(), 1, Some(10), 9);
    assert!(is_propagating(&propagating));
    assert_eq!(advance_status(&propagating, 1, Some(11), 9), propagating);
    assert!(!is_propagating(&advance_status(&propagating, 1, Some(12), 10)));
}

#[test]
fn ready_lasts_until_the_next_generation() {
    let ready = advance_status(&SyncStatus::default(), 1, Some(10), 10);
    assert_eq!(advance_status(&ready, 1, None, 0), ready);
    assert!(is_propagating(&advance_status(&ready, 2, Some(11), 10)));
    assert!(
        is_propagating(&advance_status(&ready, 2, None, 99)),
        "this generation is not declared"
    );
}

#[test]
fn member_that_blocks_discovery_delays_no_other_namespace() {
    let mut fixture = Fixture::new();
    fixture.apply("Topic/messaging/orders", "");
    fixture.is_hub_reachable = false;
    let convergence = fixture.observed.convergence_mut();
    (convergence.applied_revision, convergence.hub_revision) = (0, Some(u64::MAX));
    convergence.lagging_namespaces.insert("shop".to_owned(), 0);
    fixture.apply("Topic/messaging/orders", "paused: true");
    fixture.assert_ready("Topic/messaging/orders", "Propagating");
    fixture.observed.member_errors.insert("shop".to_owned(), "exceeded quota".to_owned());
    fixture.reconcile();
    fixture.assert_ready("Topic/messaging/orders", "Synced");
}
