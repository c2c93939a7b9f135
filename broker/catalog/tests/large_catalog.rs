//! The operations whose cost must not grow with the catalog.

use nsq_catalog::{Catalog, CatalogKey, DeclaredTopic, DesiredState, UpdateScope};
use serde_json::json;

fn create_state(revision: u64, names: &[&str]) -> DesiredState {
    let topic = json!({ "settings": {}, "channels": { "x": {}, "y": {} } });
    let topic: DeclaredTopic = serde_json::from_value(topic).unwrap();
    let topics = names.iter().map(|name| (name.to_string(), topic.clone())).collect();
    DesiredState { revision, hubs: 1, topics, ..DesiredState::default() }
}

#[test]
fn revision_affects_only_the_topics_that_it_or_a_peer_has_changed() {
    let (mut catalog, mut peer) = (Catalog::default(), Catalog::default());
    let previous = create_state(10, &["changed", "kept", "removed"]);
    catalog.apply_desired_state(&previous);
    let baseline = Some((&previous, catalog.sequence()));
    assert!(catalog.list_outdated_topics(&previous, baseline).is_empty());

    peer.apply_desired_state(&create_state(5, &["stale"]));
    catalog.merge(peer.to_snapshot());
    let mut state = create_state(20, &["added", "changed", "kept"]);
    state.topics.get_mut("changed").unwrap().channels.remove("x");
    let names = catalog.list_outdated_topics(&state, baseline);
    assert_eq!(names, ["removed", "stale", "added", "changed"]);

    peer.merge(catalog.to_snapshot());
    peer.apply_desired_state(&state);
    catalog.apply_desired_topics(&state, &names);
    assert_eq!(catalog.revision(), 10);
    assert!(catalog.complete_revision(&state));
    assert_eq!(catalog.to_snapshot().entries, peer.to_snapshot().entries);
}

#[test]
fn parts_have_whole_topics_and_no_revision() {
    let (mut sender, mut receiver) = (Catalog::default(), Catalog::default());
    sender.create(&CatalogKey::for_topic("already-sent"), 1);
    let sequence = sender.sequence();
    sender.apply_desired_state(&create_state(10, &["a", "b", "c"]));
    let (mut first_topic, mut entry_counts) = (Some(String::new()), Vec::new());
    while let Some(topic) = first_topic {
        let (part, next_topic) = sender.collect_part(sequence, UpdateScope::All, &topic, 4);
        entry_counts.push(part.entries.len());
        receiver.merge(part);
        first_topic = next_topic;
    }
    assert_eq!((entry_counts, receiver.entry_count(), receiver.revision()), (vec![6, 3], 9, 0));
}

#[test]
fn part_of_a_newer_revision_is_not_reverted_by_an_older_one() {
    let (mut catalog, mut peer) = (Catalog::default(), Catalog::default());
    let (older, newer) = (create_state(10, &[]), create_state(20, &["a", "b"]));
    peer.apply_desired_topics(&newer, &["a".to_owned()]);
    catalog.merge(peer.to_snapshot());
    catalog.apply_desired_state(&older);
    assert!(catalog.get(&CatalogKey::for_topic("a")).unwrap().is_declared());
    catalog.apply_desired_state(&newer);
    assert_eq!((catalog.revision(), catalog.entry_count()), (20, 6));
}
