use std::time::Duration;

use futures::FutureExt;
use nsq_catalog::{Action, Change, DeclaredTopic};
use nsq_log::Directory;
use nsq_protocol::Bodies;
use nsq_queue::{ConsumerKind, Topic};
use nsq_settings::Acks;
use nsq_storage_tests::{DiskOperation, FaultyDisk};

use super::*;
use crate::services::Subscription;
use crate::services::fixture::Fixture;

fn create_change(action: Action, channel: Option<&str>) -> Change {
    Change { action, topic: "t".to_owned(), channel: channel.map(str::to_owned) }
}

fn create_keys() -> [CatalogKey; 2] {
    [CatalogKey::for_topic("t"), CatalogKey::for_channel("t", "c")]
}

#[tokio::test]
async fn edit_is_applied_to_the_topic_before_it_returns() {
    let Fixture { catalog, topics, .. } = Fixture::new("");
    catalog.create_all(create_keys());
    assert!(topics.get("t").unwrap().has_channel("c"));

    catalog.apply_change(&create_change(Action::Delete, Some("c"))).await.unwrap();
    assert!(!topics.get("t").unwrap().has_channel("c"));

    catalog.apply_change(&create_change(Action::Delete, None)).await.unwrap();
    assert!(!topics.contains("t"));
}

#[tokio::test]
async fn creation_that_overtakes_a_deletion_gets_an_empty_topic() {
    let Fixture { catalog, topics, .. } = Fixture::new("");
    let old_topic = catalog.get_or_create_topic("t").unwrap();
    old_topic.with_topic(|topic, now| topic.publish(&[Bodies(b"\0\0\0\x01x")], 0, now).unwrap());
    // A declaration's deletion has the operator's time, which may precede the last publishes.
    let (deletion, operations) = catalog.plan_edit(|reconciler| {
        reconciler.catalog_mut().apply_change(&create_change(Action::Delete, None), 0)
    });
    deletion.unwrap();

    let new_topic = catalog.get_or_create_topic("t").unwrap();
    catalog.run_operations(operations);
    assert!(old_topic.collect_stats().is_none() && new_topic.collect_stats().is_some());
    assert_eq!(topics.count_unfinished(), 0);
}

#[tokio::test]
async fn subscribers_are_notified_only_of_an_edit_that_changes_something() {
    let Fixture { catalog, topics, .. } = Fixture::new("");
    for expected in [true, false] {
        let changes = topics.changes().subscribe();
        catalog.create_all(create_keys());
        assert_eq!(changes.has_changed().unwrap(), expected);
    }
}

#[tokio::test]
async fn sidecar_opens_a_topic_only_on_first_use() {
    let Fixture { catalog, topics, .. } = Fixture::new("--role=sidecar");
    catalog.merge(CatalogUpdate::from_creations(create_keys().map(|key| (key, 1))));
    assert!(!topics.contains("t"));
    assert!(catalog.get_or_create_topic("t").unwrap().has_channel("c"));
}

#[tokio::test]
async fn acks_flag_applies_until_there_is_a_desired_state() {
    let Fixture { catalog, .. } = Fixture::new("--role=sidecar --acks=t=Fsync --acks=t=Hub");
    let topic = catalog.get_or_create_topic("t").unwrap();
    assert_eq!(topic.acks(), Acks::Hub);

    let mut desired_state = DesiredState { revision: 1, hubs: 1, ..DesiredState::default() };
    desired_state.topics.entry("t".to_owned()).or_default().settings = Some(Default::default());
    catalog.apply_desired_state(&desired_state.with_default_acks(Acks::Local).into()).await;
    assert_eq!(topic.acks(), Acks::Local);
}

#[tokio::test]
async fn default_level_depends_on_the_role_and_the_flag() {
    for (flags, topic, expected) in [
        ("", "t", Acks::Fsync),
        ("", "t#ephemeral", Acks::Local),
        ("--default-acks=Local", "t", Acks::Local),
        ("--default-acks=Replicated", "t", Acks::Fsync),
        ("--default-acks=Local --acks=t=Hub", "t", Acks::Fsync),
        ("--role=sidecar", "t", Acks::Hub),
        ("--role=sidecar", "t#ephemeral", Acks::Local),
        ("--role=sidecar --acks=t=Local", "t", Acks::Local),
        ("--role=sidecar --default-acks=Replicated", "t", Acks::Replicated),
    ] {
        let Fixture { catalog, .. } = Fixture::new(flags);
        assert_eq!(catalog.get_or_create_topic(topic).unwrap().acks(), expected, "{flags} {topic}");
    }
}

#[tokio::test]
async fn cluster_default_applies_to_an_open_undeclared_topic() {
    let Fixture { catalog, .. } = Fixture::new("--role=sidecar --default-acks=Fsync");
    let topic = catalog.get_or_create_topic("t").unwrap();
    for (revision, default_acks, expected) in [
        (1, None, Acks::Fsync),
        (1, Some(Acks::Hub), Acks::Hub),
        (2, Some(Acks::Local), Acks::Local),
    ] {
        let state = DesiredState { revision, default_acks, ..Default::default() };
        catalog.apply_desired_state(&state.into()).await;
        assert_eq!(topic.acks(), expected);
    }
}

#[tokio::test]
async fn manifest_default_applies_until_it_is_removed() {
    let Fixture { catalog, .. } = Fixture::new("");
    let topic = catalog.get_or_create_topic("t").unwrap();
    for (default_acks, expected) in [(Some(Acks::Local), Acks::Local), (None, Acks::Fsync)] {
        catalog.apply_manifests(DesiredState { default_acks, ..Default::default() }).await.unwrap();
        assert_eq!(topic.acks(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn failed_open_is_retried_by_the_background_task_only() {
    let disk = FaultyDisk::new(0, None);
    let Fixture { catalog, topics, .. } =
        Fixture::open("", Directory::new(Arc::new(disk.clone()), ""));
    disk.set_failure_rate(DiskOperation::Other, 1.0);
    assert!(catalog.get_or_create_topic("t").is_err());
    disk.clear_faults();
    assert!(catalog.get_or_create_topic("t").is_err());

    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(topics.contains("t") && topics.find_disk_error().is_none());
}

#[tokio::test]
async fn shard_opens_a_topic_only_on_first_use_and_reports_what_is_not_declared() {
    let Fixture { catalog, topics, .. } = Fixture::new("--role=hub");
    let topic = serde_json::json!({ "settings": {}, "channels": { "c": {} } });
    let state = serde_json::json!({ "revision": 1, "hubs": 1, "topics": { "t": topic } });
    catalog.apply_desired_state(&serde_json::from_value(state).unwrap()).await;
    assert_eq!(catalog.list_topic_names(), ["t"]);
    assert_eq!(catalog.collect_unopened_stats("t").unwrap().channels[0].name, "c");
    assert_eq!(catalog.create_unopened_reports(), []);

    catalog.apply_change(&create_change(Action::Pause, Some("c"))).await.unwrap();
    assert!(catalog.create_unopened_reports()[0].channels[0].paused);
    assert!(topics.storage().list_topic_names().unwrap().is_empty());

    assert!(catalog.get_or_open_topic("unknown").is_none());
    assert!(catalog.get_or_open_topic("t").unwrap().collect_stats().unwrap().channels[0].is_paused);
    assert_eq!(catalog.create_unopened_reports(), []);
}

#[tokio::test]
async fn shard_reports_an_unopened_topic_once_its_dead_letter_topic_is_open() {
    let Fixture { catalog, topics, .. } = Fixture::new("--role=hub");
    let channel = serde_json::json!({ "deadLetter": { "maxAttempts": 1, "topic": "dead" } });
    let topic = serde_json::json!({ "settings": {}, "channels": { "c": channel } });
    let state = serde_json::json!({ "revision": 1, "hubs": 1, "topics": { "t": topic } });
    catalog.apply_desired_state(&serde_json::from_value(state).unwrap()).await;
    let is_reported = || catalog.create_unopened_reports().iter().any(|report| report.name == "t");
    assert!(!is_reported());

    catalog.get_or_create_topic("dead").unwrap();
    assert!(is_reported() && !topics.contains("t"));

    catalog.apply_change(&create_change(Action::Pause, None)).await.unwrap();
    assert_eq!(catalog.create_unopened_reports().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn shard_follows_a_home_only_once_it_is_saved() {
    let disk = FaultyDisk::new(0, None);
    let Fixture { catalog, .. } =
        Fixture::open("--role=hub", Directory::new(Arc::new(disk.clone()), ""));
    let apply_home = async |revision: u64, home: serde_json::Value| {
        let topic = serde_json::json!({ "channels": { "c": {} }, "home": home });
        let state =
            serde_json::json!({ "revision": revision, "hubs": 2, "topics": { "t": topic } });
        catalog.apply_desired_state(&serde_json::from_value(state).unwrap()).await;
        tokio::time::sleep(Duration::from_millis(1)).await;
    };
    apply_home(1, serde_json::json!({ "hub": 0 })).await;
    let topic = catalog.get_or_create_topic("t").unwrap();
    let publish = |topic: &mut Topic, now| topic.publish(&[Bodies(b"\0\0\0\x01x")], 0, now);
    // The source of a migration queues new messages apart from the backlog that must move.
    let publish_and_count_backlog = || {
        topic.with_topic(publish).unwrap().unwrap();
        topic.with_topic(|topic, _| topic.count_unmigrated()).unwrap()
    };
    assert_eq!((catalog.applied_revision(), publish_and_count_backlog()), (1, 1));
    tokio::time::sleep(Duration::from_secs(2)).await;

    disk.set_failure_rate(DiskOperation::Sync, 1.0);
    apply_home(2, serde_json::json!({ "hub": 1, "movingFrom": 0 })).await;
    assert_eq!(catalog.read(Catalog::revision), 2);
    assert_eq!((catalog.applied_revision(), publish_and_count_backlog()), (1, 2));

    disk.clear_faults();
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!((catalog.applied_revision(), publish_and_count_backlog()), (2, 2));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn edit_that_waits_for_one_topic_blocks_no_other() {
    let Fixture { catalog, .. } = Fixture::new("");
    let (topic, runtime) =
        (catalog.get_or_create_topic("t").unwrap(), tokio::runtime::Handle::current());
    let key = CatalogKey::for_channel("t", "c");
    std::thread::scope(|scope| {
        // Holding the topic's lock has the effect of a slow write.
        topic.with_topic(|_, _| {
            scope.spawn(|| runtime.block_on(async { catalog.create_all([key.clone()]) }));
            while !catalog.read(|catalog| catalog.contains(&key)) {
                std::thread::yield_now();
            }
            catalog.get_or_create_topic("other").unwrap();
        });
        assert!(topic.has_channel("c"));
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn concurrent_subscriptions_survive_the_removal_of_an_ephemeral_topic() {
    let Fixture { catalog, topics, peers } = Fixture::new("");
    let runtime = tokio::runtime::Handle::current();
    let subscribe_repeatedly = || {
        let _runtime_guard = runtime.enter();
        let (topic, channel) = ("t#ephemeral", "c#ephemeral");
        for _ in 0..500 {
            let kind = ConsumerKind::Downstream { supports_isolation: true };
            let (peers, changes) = (peers.clone(), topics.changes().clone());
            let subscription = Subscription::open(topic, channel, kind, &catalog, peers, changes);
            assert!(subscription.unwrap().topic().has_channel(channel));
        }
    };
    std::thread::scope(|scope| _ = [(); 3].map(|()| scope.spawn(subscribe_repeatedly)));
    assert!(topics.list().is_empty());
}

#[tokio::test]
async fn large_topic_is_applied_in_an_edit_of_its_own() {
    let Fixture { catalog, .. } = Fixture::new("--role=hub");
    let channels = (0..600).map(|index| (format!("c{index}"), Default::default())).collect();
    let topic = DeclaredTopic { channels, ..Default::default() };
    let topics = ["a", "b"].map(|name| (name.to_owned(), topic.clone())).into();
    let state = Arc::new(DesiredState { revision: 1, hubs: 1, topics, ..Default::default() });
    assert!(catalog.apply_desired_state(&state).now_or_never().is_none());
    assert_eq!(catalog.list_topic_names(), ["a"]);
}
