use nsq_catalog::{
    Action, AdminError, Catalog, CatalogEntry, CatalogKey, Change, DesiredState, UpdateScope,
};
use serde_json::{Value, json};

fn apply_change(
    catalog: &mut Catalog,
    action: Action,
    channel: Option<&str>,
    now: u64,
) -> Result<(), AdminError> {
    catalog.apply_change(
        &Change { action, topic: "t".to_owned(), channel: channel.map(str::to_owned) },
        now,
    )
}

fn apply_desired_state(catalog: &mut Catalog, revision: u64, topics: Value) {
    catalog.apply_desired_state(&DesiredState {
        revision,
        hubs: 2,
        topics: serde_json::from_value(topics).unwrap(),
        ..DesiredState::default()
    });
}

fn get_channel(catalog: &Catalog) -> &CatalogEntry {
    catalog.get(&CatalogKey::for_channel("t", "c")).unwrap()
}

fn send_catalog(sender: &Catalog, receiver: &mut Catalog) {
    receiver.merge(sender.collect_changes_since(0, UpdateScope::All));
}

#[test]
fn catalogs_converge_after_gossip_despite_clock_skew() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut catalogs: [Catalog; 3] = Default::default();
        for revision in 1..40 {
            let (index, peer_index) = (random.usize(..3), random.usize(..3));
            let actions =
                [Action::Create, Action::Delete, Action::Empty, Action::Pause, Action::Unpause];
            let name = random.choice([None, Some("c"), Some("d")]).unwrap();
            let _ = apply_change(
                &mut catalogs[index],
                random.choice(actions).unwrap(),
                name,
                random.u64(1..50),
            );
            match random.u8(..6) {
                0 => apply_desired_state(&mut catalogs[index], revision, json!({})),
                1 => apply_desired_state(
                    &mut catalogs[index],
                    revision,
                    json!({ "t": { "channels": { "c": {} } } }),
                ),
                _ => {
                    let update = catalogs[index].collect_changes_since(0, UpdateScope::All);
                    catalogs[peer_index].merge(update);
                }
            }
        }
        let snapshots =
            catalogs.each_ref().map(|catalog| catalog.collect_changes_since(0, UpdateScope::All));
        let states = catalogs.map(|mut catalog| {
            let mut updates = snapshots.clone();
            random.shuffle(&mut updates);
            updates.into_iter().for_each(|update| catalog.merge(update));
            let mut state = catalog.collect_changes_since(0, UpdateScope::All);
            state.entries.sort_by(|a, b| a.0.cmp(&b.0));
            state
        });
        assert!(states[0] == states[1] && states[1] == states[2], "seed {seed}");
    }
}

#[test]
fn stale_broker_cannot_restore_a_deleted_channel() {
    let (mut hub, mut stale) = (Catalog::default(), Catalog::default());
    apply_change(&mut hub, Action::Create, None, 100).unwrap();
    apply_change(&mut hub, Action::Create, Some("c"), 100).unwrap();
    apply_change(&mut hub, Action::Pause, Some("c"), 100).unwrap();
    send_catalog(&hub, &mut stale);
    apply_change(&mut hub, Action::Delete, Some("c"), 5).unwrap();
    send_catalog(&stale, &mut hub);
    assert!(!get_channel(&hub).exists());

    apply_change(&mut hub, Action::Create, Some("c"), 6).unwrap();
    send_catalog(&stale, &mut hub);
    assert!(
        get_channel(&hub).exists()
            && !get_channel(&hub).is_paused()
            && get_channel(&hub).cutoff_time() > 100
    );
}

#[test]
fn sidecar_cannot_date_a_creation_far_ahead_or_backdate_one() {
    const MAX_TIME: u64 = 100 + 60_000_000_000;
    let (mut hub, key) = (Catalog::default(), CatalogKey::for_topic("t"));
    let limit_times = |hub: &Catalog| {
        [20, 50, u64::MAX].map(|creation_time| hub.limit_creation_time(&key, creation_time, 100))
    };
    assert_eq!(limit_times(&hub), [Some(20), Some(50), Some(MAX_TIME)]);
    hub.create(&key, 30);
    assert_eq!(limit_times(&hub), [None, Some(50), None]);
    apply_change(&mut hub, Action::Delete, None, 40).unwrap();
    assert_eq!(limit_times(&hub), [None, Some(50), Some(MAX_TIME)]);
}

#[test]
fn declared_entries_reject_conflicting_changes_and_follow_their_deletion_policy() {
    let mut hub = Catalog::default();
    let channels = json!({ "c": { "paused": true }, "d": { "deletionPolicy": "Delete" } });
    apply_desired_state(&mut hub, 10, json!({ "t": { "settings": {}, "channels": channels } }));
    for (action, name) in
        [(Action::Unpause, Some("c")), (Action::Delete, Some("c")), (Action::Delete, None)]
    {
        assert_eq!(apply_change(&mut hub, action, name, 11), Err(AdminError::Declared));
    }
    assert_eq!(apply_change(&mut hub, Action::Pause, Some("d"), 11), Ok(()));

    apply_desired_state(&mut hub, 20, json!({}));
    apply_desired_state(&mut hub, 15, json!({ "t": { "channels": channels } }));
    assert_eq!(hub.iter_channels("t").map(|(name, _)| name).collect::<Vec<_>>(), ["c"]);
    assert!(get_channel(&hub).is_orphaned() && get_channel(&hub).cutoff_time() == 0);
}

#[test]
fn admin_changes_to_ephemeral_entries_propagate_without_creating_or_storing_them() {
    let (topic, key) =
        (CatalogKey::for_topic("t#ephemeral"), CatalogKey::for_channel("t#ephemeral", "c"));
    let apply_action = |catalog: &mut Catalog, action| {
        let (topic, channel) = (key.topic.clone(), key.channel.clone());
        catalog.apply_change(&Change { action, topic, channel }, 20).unwrap();
    };
    let [mut hub, mut other, mut unrelated]: [Catalog; 3] = Default::default();
    for catalog in [&mut hub, &mut other] {
        catalog.create(&topic, 10);
        catalog.create(&key, 10);
    }
    apply_action(&mut hub, Action::Pause);
    send_catalog(&hub, &mut other);
    send_catalog(&hub, &mut unrelated);
    assert!(other.get(&key).unwrap().is_paused() && !unrelated.has_topic(&key.topic));
    assert_eq!(hub.to_snapshot().entries, []);

    apply_action(&mut hub, Action::Delete);
    hub.remove_channel(&key);
    send_catalog(&hub, &mut other);
    assert!(!hub.has_topic(&key.topic) && !other.has_topic(&key.topic));
}

#[test]
fn declared_entries_are_counted_separately_after_each_kind_of_change() {
    let get_counts =
        |catalog: &Catalog| (catalog.undeclared_entry_count(), catalog.existing_undeclared_count());
    let (mut hub, mut sidecar) = (Catalog::default(), Catalog::default());
    hub.create(&CatalogKey::for_topic("t"), 1);
    hub.create(&CatalogKey::for_topic("u"), 1);
    let channels = json!({ "c": { "deletionPolicy": "Delete" }, "d": {} });
    let declared = json!({ "t": { "settings": {}, "channels": channels } });
    let reduced = json!({ "t": { "settings": {}, "channels": { "d": {} } } });
    for (revision, topics, expected) in [(10, declared, (1, 1)), (20, reduced, (2, 1))] {
        apply_desired_state(&mut hub, revision, topics);
        send_catalog(&hub, &mut sidecar);
        assert_eq!([get_counts(&hub), get_counts(&sidecar)], [expected; 2]);
    }
    hub.purge_tombstones(u64::MAX);
    assert_eq!(get_counts(&hub), (1, 1));
}
