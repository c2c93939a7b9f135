use std::io::ErrorKind;

use nsq_queue::DesiredChannel;

use super::*;
use crate::services::fixture::create_registry;

fn insert_topic(registry: &TopicRegistry, name: &str) {
    let now = registry.worker_context.clock.now();
    let topic = registry.storage().open_topic(name, now).unwrap();
    let channel = DesiredChannel { name: "c".to_owned(), ..DesiredChannel::default() };
    let desired = DesiredTopic { channels: vec![channel], ..DesiredTopic::default() };
    registry.insert(name, topic, desired);
}

#[tokio::test]
async fn inserted_topic_has_its_channels_and_notifies_subscribers() {
    let registry = create_registry();
    let changes = registry.changes.subscribe();
    insert_topic(&registry, "t");
    assert!(registry.get("t").unwrap().has_channel("c"));
    assert!(changes.has_changed().unwrap());
}

#[tokio::test]
async fn deletion_closes_existing_handles_and_frees_the_name() {
    let registry = create_registry();
    insert_topic(&registry, "t");
    let topic = registry.get("t").unwrap();
    registry.begin_deletion("t");
    registry.delete_files("t").unwrap();
    assert!(topic.collect_stats().is_none() && !registry.contains("t"));
    assert!(registry.storage().list_topic_names().unwrap().is_empty());
}

#[tokio::test]
async fn stored_topic_counts_as_unfinished_until_it_opens() {
    let registry = create_registry();
    let error = ErrorKind::PermissionDenied.into();
    registry.record_startup_failure("stored", &error);
    registry.record_open_failure("stored", &error);
    registry.record_open_failure("new", &error);
    assert_eq!(registry.count_unfinished(), 1);

    insert_topic(&registry, "stored");
    assert_eq!(registry.count_unfinished(), 0);
    assert_eq!(registry.list_failed_names(), ["new"]);
}

#[tokio::test]
async fn open_failure_is_unhealthy_unless_the_disk_is_full() {
    let registry = create_registry();
    registry.record_open_failure("t", &ErrorKind::StorageFull.into());
    assert_eq!(registry.find_disk_error(), None);

    registry.record_open_failure("t", &io::Error::other("injected"));
    assert_eq!(registry.find_disk_error().unwrap(), "cannot open topic t: injected");
}
