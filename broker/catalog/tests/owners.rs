//! The owners and rights that the catalog records.

use nsq_catalog::{
    Action, Catalog, CatalogKey, CatalogUpdate, Change, DesiredState, UNKNOWN_CREATION_TIME,
};
use serde_json::{Value, json};

fn create_state(revision: u64, topics: Value) -> DesiredState {
    let topics = serde_json::from_value(topics).unwrap();
    DesiredState { revision, hubs: 1, topics, ..DesiredState::default() }
}

fn create_catalog(topics: Value) -> Catalog {
    let mut catalog = Catalog::default();
    catalog.apply_desired_state(&create_state(10, topics));
    catalog
}

fn get_owner<'a>(catalog: &'a Catalog, topic: &str, channel: Option<&str>) -> Option<&'a str> {
    Some(&catalog.find_rights(&CatalogKey::new(topic, channel))?.owner)
}

fn delete_topic(catalog: &mut Catalog, now: u64) {
    let change = Change { action: Action::Delete, topic: "t".to_owned(), channel: None };
    catalog.apply_change(&change, now).unwrap();
}

#[test]
fn retained_topic_is_not_taken_over_without_a_transfer() {
    let mut catalog =
        create_catalog(json!({ "t": { "settings": {}, "rights": { "owner": "a" } } }));
    catalog.apply_desired_state(&create_state(20, json!({})));
    let snapshot = serde_json::to_string(&catalog.to_snapshot()).unwrap();
    let mut catalog = Catalog::default();
    catalog.merge(serde_json::from_str(&snapshot).unwrap());

    for (revision, is_transferred, expected_owner) in [(30, false, "a"), (40, true, "b")] {
        let topic = json!({
            "settings": {},
            "channels": { "c": {} },
            "rights": { "owner": "b" },
            "transferred": is_transferred,
        });
        catalog.apply_desired_state(&create_state(revision, json!({ "t": topic })));
        assert_eq!(get_owner(&catalog, "t", None), Some(expected_owner));
        assert_eq!(catalog.contains(&CatalogKey::for_channel("t", "c")), is_transferred);
    }
}

#[test]
fn hub_that_missed_a_restriction_does_not_open_the_retained_topic() {
    let declare = |consumers: Value| {
        let rights = json!({ "owner": "a", "consumers": consumers });
        json!({ "t": { "settings": {}, "rights": rights } })
    };
    let mut current = create_catalog(declare(Value::Null));
    let mut stale = create_catalog(declare(Value::Null));
    current.apply_desired_state(&create_state(20, declare(json!([]))));
    current.apply_desired_state(&create_state(30, json!({})));
    stale.apply_desired_state(&create_state(40, json!({})));
    current.merge(stale.to_snapshot());
    stale.merge(current.to_snapshot());
    assert!(current.is_restricted("t") && stale.is_restricted("t"));
}

#[test]
fn orphaned_channel_is_not_taken_over_without_a_transfer() {
    let declare = |channels: Value, owners: Value| json!({ "t": { "rights": { "owner": "a" }, "channels": channels, "channelOwners": owners } });
    let channels = json!({ "own": {}, "foreign": {} });
    let mut catalog = create_catalog(declare(channels.clone(), json!({ "foreign": "b" })));
    catalog.apply_desired_state(&create_state(20, declare(json!({}), json!({}))));
    catalog.apply_desired_state(&create_state(30, declare(channels, json!({ "own": "b" }))));
    for (channel, expected_owner) in [("own", None), ("foreign", Some("b"))] {
        assert!(catalog.get(&CatalogKey::for_channel("t", channel)).unwrap().is_orphaned());
        assert_eq!(get_owner(&catalog, "t", Some(channel)), expected_owner);
    }
}

#[test]
fn dead_letter_topic_keeps_its_rights_through_purges_deletions_and_clock_skew() {
    let (key, far_future) = (CatalogKey::for_topic("t"), 1_000_000);
    let mut catalog = create_catalog(json!({ "t": { "rights": { "owner": "a" } } }));
    catalog.purge_tombstones(u64::MAX);
    assert!(!catalog.has_topic("t"));
    delete_topic(&mut catalog, far_future);
    catalog.create(&key, far_future);
    assert_eq!(get_owner(&catalog, "t", None), Some("a"));

    catalog.apply_desired_state(&create_state(20, json!({})));
    assert_eq!(get_owner(&catalog, "t", None), Some("a"));
    delete_topic(&mut catalog, 30);
    catalog.create(&key, 40);
    assert_eq!(get_owner(&catalog, "t", None), None);
}

#[test]
fn deleted_topic_keeps_its_rights_while_a_channel_retains_messages() {
    let mut topic = json!({ "channels": { "c": {} }, "rights": { "owner": "a" } });
    let remaining = create_state(20, json!({ "t": topic }));
    topic["settings"] = json!({ "deletionPolicy": "Delete" });
    let mut catalog = create_catalog(json!({ "t": topic }));
    catalog.apply_desired_state(&remaining);
    catalog.apply_desired_state(&create_state(30, json!({})));
    catalog.purge_tombstones(u64::MAX);
    assert_eq!(get_owner(&catalog, "t", None), Some("a"));
}

#[test]
fn deletion_frees_a_name_that_has_no_topic() {
    let mut catalog = create_catalog(json!({ "t": { "rights": { "owner": "a" } } }));
    catalog.apply_desired_state(&create_state(20, json!({})));
    delete_topic(&mut catalog, 30);
    assert_eq!(catalog.get_name_record(&CatalogKey::for_topic("t")), Default::default());
}

#[test]
fn partial_state_removes_nothing() {
    let topic = json!({
        "settings": { "deletionPolicy": "Delete" },
        "rights": { "owner": "a" },
        "home": { "hub": 0 },
    });
    let mut catalog = create_catalog(json!({ "t": topic }));
    let entries = catalog.to_snapshot().entries;
    catalog.apply_desired_state(&DesiredState { is_partial: true, ..create_state(20, json!({})) });
    assert_eq!(catalog.to_snapshot().entries, entries);
    catalog.apply_desired_state(&create_state(30, json!({})));
    assert_eq!(catalog.get_name_record(&CatalogKey::for_topic("t")), Default::default());
}

#[test]
fn only_a_deletion_raises_the_first_creation_time() {
    let (key, mut catalog) = (CatalogKey::for_topic("t"), Catalog::default());
    let merge_creations = |catalog: &mut Catalog, times: &[u64]| {
        catalog.merge(CatalogUpdate::from_creations(times.iter().map(|time| (key.clone(), *time))));
        catalog.get_name_record(&key).first_creation_time
    };
    assert_eq!(merge_creations(&mut catalog, &[UNKNOWN_CREATION_TIME, 20, 10, 30]), Some(10));
    delete_topic(&mut catalog, 40);
    assert_eq!(merge_creations(&mut catalog, &[10]), None);
    assert_eq!(merge_creations(&mut catalog, &[50, 10, 60]), Some(50));
}

#[test]
fn dead_letter_topic_is_limited_to_the_subscribers_of_all_its_channels() {
    let grant = |account: &str| json!({ "namespace": "a", "serviceAccount": account });
    let declare = |consumers: Value, target: &str| {
        json!({
            "settings": {},
            "rights": { "owner": "a", "consumers": consumers },
            "channels": { "c": { "deadLetter": { "topic": target } } },
        })
    };
    let topics = json!({
        "open": declare(Value::Null, "unrestricted"),
        "x": declare(json!([grant("1"), grant("2")]), "declared"),
        "y": declare(json!([grant("2"), grant("3")]), "declared"),
        "declared": declare(Value::Null, "chained"),
        "z": declare(json!([{ "namespace": "a" }]), "x"),
    });
    let state = create_state(10, topics).with_dead_letter_rights();
    let get_rights = |name: &str| json!(state.topics[name].rights);
    assert_eq!(get_rights("unrestricted"), json!({ "owner": "a" }));
    assert_eq!(get_rights("declared"), json!({ "owner": "a", "consumers": [grant("2")] }));
    let expected = json!({ "owner": "a", "publishers": [grant("2")], "consumers": [grant("2")] });
    assert_eq!(get_rights("chained"), expected);
    assert_eq!(get_rights("x"), json!({ "owner": "a", "consumers": [grant("1"), grant("2")] }));
}

#[test]
fn deletion_policy_of_a_topic_skips_the_channel_that_another_namespace_declares() {
    let mut topic = json!({
        "channels": { "own": {}, "foreign": {} },
        "channelOwners": { "foreign": "b" },
        "rights": { "owner": "a" },
    });
    let remaining = create_state(20, json!({ "t": topic }));
    topic["settings"] = json!({ "deletionPolicy": "Delete" });
    let mut catalog = create_catalog(json!({ "t": topic }));
    catalog.apply_desired_state(&remaining);
    let is_emptied =
        |name| catalog.get(&CatalogKey::for_channel("t", name)).unwrap().cutoff_time() > 0;
    assert_eq!(["own", "foreign"].map(is_emptied), [true, false]);
}

#[test]
fn history_comes_only_from_a_catalog_that_has_it() {
    let [mut oldest, mut new, other] = [(); 3].map(|()| create_catalog(json!({})));
    oldest.mark_history_complete();
    new.merge(other.to_snapshot());
    new.merge(Catalog::default().to_snapshot());
    assert!(!new.has_history());
    new.merge(oldest.to_snapshot());
    assert!(new.has_history());
}

#[test]
fn counts_follow_retention_transfers_and_deletions() {
    let declare = |owner: &str| {
        let rights = json!({ "owner": owner });
        json!({ "t": { "settings": {}, "channels": { "c": {} }, "rights": rights, "transferred": true } })
    };
    let count = |catalog: &mut Catalog| {
        let counts = catalog.count_owned_names();
        ["a", "b"]
            .map(|name| counts.get(name).map_or((0, 0), |counts| (counts.topics, counts.channels)))
    };
    let mut catalog = create_catalog(declare("a"));
    catalog.charge_creation(&CatalogKey::for_topic("undeclared"), "a", 1, 15).unwrap();
    assert_eq!(count(&mut catalog), [(1, 1), (0, 0)]);
    catalog.apply_desired_state(&create_state(20, declare("b")));
    assert_eq!(count(&mut catalog), [(0, 0), (1, 1)]);
    catalog.apply_desired_state(&create_state(30, json!({})));
    assert_eq!(count(&mut catalog), [(0, 0), (1, 1)]);
    delete_topic(&mut catalog, 40);
    catalog.purge_tombstones(u64::MAX);
    assert_eq!(count(&mut catalog), [(0, 0), (0, 0)]);
}
