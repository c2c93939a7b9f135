use nsq_catalog::{Action, Change};
use nsq_settings::Rights;

use super::fixture::{Fixture, parse_key};
use crate::decisions::parse_yaml;

const HOUR_NS: u64 = 3_600_000_000_000;
const TOPIC: &str = "Topic/payments/t";
const FOREIGN_CHANNEL: &str = "Channel/finance/billing";
const GRANT: &str = "access: {consumers: [{namespace: finance, serviceAccount: billing}, {}]}";
const REFERENCE: &str = "topic: t, topicNamespace: payments, deletionPolicy: Delete";

/// The topic `t` of `payments` has its own channel `ledger`, and `billing` of `finance`. Each has
/// `deletionPolicy: Delete`, so that an omission from the desired state is visible.
fn create_shared_topic() -> Fixture {
    let mut fixture = Fixture::new();
    fixture.store_object(TOPIC, &format!("{GRANT}, deletionPolicy: Delete"));
    fixture.store_object("Channel/payments/ledger", REFERENCE);
    fixture.apply(FOREIGN_CHANNEL, REFERENCE);
    fixture.assert_ready(FOREIGN_CHANNEL, "Synced");
    fixture
}

#[track_caller]
fn assert_receiving(fixture: &Fixture, names: &[&str]) {
    for name in names {
        let entry = fixture.get_entry(name);
        assert!(entry.is_declared() && entry.cutoff_time() == 0, "{name}: {entry:?}");
    }
}

#[track_caller]
fn assert_rights(fixture: &Fixture, name: &str, expected_yaml: &str) {
    assert_eq!(fixture.get_entry(name).rights(), Some(&parse_yaml::<Rights>(expected_yaml)));
}

fn assign_name(fixture: &mut Fixture, name: &str, namespace: &str) {
    fixture.cluster.spec.members.topic_owners = [(name.to_owned(), namespace.to_owned())].into();
    fixture.reconcile();
}

#[test]
fn only_members_declare_topics() {
    let mut fixture = Fixture::new();
    fixture.apply("Topic/shop/a", "");
    assert_rights(
        &fixture,
        "a",
        "{owner: shop, publishers: &a [{namespace: shop}], consumers: *a}",
    );
    fixture.apply("Topic/messaging/b", "");
    assert_rights(&fixture, "b", "owner: messaging");
    fixture.store_object("Channel/other/c", "topic: c");
    fixture.apply("Topic/other/c", "");
    for path in ["Topic/other/c", "Channel/other/c"] {
        fixture.assert_ready(
            path,
            "NotMember: namespace other is not a member of NsqCluster messaging/main",
        );
    }
    assert!(!fixture.catalog.has_topic("c") && fixture.get_owner("c").is_none());
}

#[test]
fn name_has_its_owner_until_the_topic_is_deleted() {
    let mut fixture = Fixture::new();
    fixture.apply(TOPIC, "");
    fixture.store_object("Topic/messaging/t", "");
    fixture.apply("Topic/shop/t", "");
    fixture.delete(TOPIC);
    fixture.reconcile();
    for path in ["Topic/shop/t", "Topic/messaging/t"] {
        fixture.assert_ready(
            path,
            "NameTaken: spec.topicName: the topic t belongs to namespace payments",
        );
    }
    assert!(fixture.observed.outcomes.find_retry_delay().is_some());
    fixture.is_hub_reachable = false;
    fixture.reconcile();
    fixture.assert_ready("Topic/messaging/t", "NameTaken");
    assert!(fixture.observed.desired_state.as_ref().unwrap().topics.is_empty());

    fixture.is_hub_reachable = true;
    fixture.delete("Topic/messaging/t");
    let deletion = Change { action: Action::Delete, topic: "t".to_owned(), channel: None };
    fixture.catalog.apply_change(&deletion, fixture.now_ns).unwrap();
    fixture.reconcile();
    assert_eq!(fixture.get_owner("t").unwrap(), "shop");
}

#[test]
fn member_adopts_only_names_that_clients_created_recently() {
    let mut fixture = create_shared_topic();
    for (name, age_ns) in [("old", HOUR_NS), ("new", 0), ("t/old", HOUR_NS), ("t/new", 0)] {
        fixture.catalog.create(&parse_key(name), fixture.now_ns - age_ns);
    }
    for (path, spec, expected) in [
        ("Topic/shop/old", "", "NameTaken: spec.topicName: the topic old is in use"),
        ("Channel/shop/c", "topic: old", "TopicNotReady"),
        ("Topic/shop/new", "", "Synced"),
        ("Topic/messaging/old", "", "Synced"),
        (
            "Channel/finance/old",
            REFERENCE,
            "NameTaken: spec.channelName: the channel t/old is in use",
        ),
        ("Channel/finance/new", REFERENCE, "Synced"),
        ("Channel/payments/old", REFERENCE, "Synced"),
    ] {
        fixture.apply(path, spec);
        fixture.assert_ready(path, expected);
    }
}

#[test]
fn assignment_transfers_a_topic_and_its_channels_without_a_gap() {
    let mut fixture = create_shared_topic();
    fixture.apply("Channel/payments/unclaimed", REFERENCE);
    fixture.apply("Channel/payments/ledger", &format!("{REFERENCE}, deadLetter: {{}}"));
    fixture.store_object("Channel/shop/ledger", "topic: t, deadLetter: {}");
    fixture.apply("Topic/shop/t", "access: {consumers: [{namespace: finance}]}");
    assign_name(&mut fixture, "t", "shop");
    assign_name(&mut fixture, "unused", "shop");
    for (path, expected) in [
        ("Topic/shop/t", "Synced"),
        ("Channel/shop/ledger", "Synced"),
        (FOREIGN_CHANNEL, "Synced"),
        (TOPIC, "NameTaken"),
        ("Channel/payments/ledger", "NotConsumer"),
    ] {
        fixture.assert_ready(path, expected);
    }
    for path in [TOPIC, "Channel/payments/ledger", "Channel/payments/unclaimed"] {
        fixture.delete(path);
    }
    assert_receiving(&fixture, &["t", "t/ledger", "t/billing"]);
    assert!(fixture.get_entry("t/unclaimed").is_orphaned());
    assert_eq!(fixture.get_owner("t").unwrap(), "shop");
    assert_eq!(fixture.get_owner("t.ledger.dead").unwrap(), "shop");
    assert_eq!(fixture.get_owner("t/billing").unwrap(), "finance");

    fixture.apply("Topic/finance/unused", "");
    fixture.assert_ready(
        "Topic/finance/unused",
        "NameTaken: spec.topicName: the topic unused is assigned",
    );
}

#[test]
fn channel_name_has_its_owner_until_it_is_assigned() {
    let mut fixture = create_shared_topic();
    for path in [FOREIGN_CHANNEL, "Channel/payments/ledger"] {
        fixture.apply(path, "topic: t, topicNamespace: payments");
        fixture.delete(path);
    }
    for path in ["Channel/payments/billing", "Channel/finance/ledger"] {
        fixture.apply(path, REFERENCE);
        fixture.assert_ready(path, "NameTaken");
    }
    assign_name(&mut fixture, "t/billing", "payments");
    assert_receiving(&fixture, &["t/billing"]);
    assert_eq!(fixture.get_owner("t/billing"), None);
}

#[test]
fn withdrawn_consumer_keeps_its_messages_and_its_name() {
    let mut fixture = create_shared_topic();
    fixture.apply("Channel/shop/spy", REFERENCE);
    fixture.assert_ready("Channel/shop/spy", "NotConsumer");
    assert!(!fixture.get_entry("t/spy").exists());

    fixture.apply(TOPIC, "");
    fixture.reconcile();
    fixture.assert_ready(FOREIGN_CHANNEL, "NotConsumer: the topic t belongs to namespace payments");
    assert!(fixture.get_entry("t/billing").is_orphaned());
    assert_eq!(fixture.get_owner("t/billing").unwrap(), "finance");
    fixture.apply(TOPIC, GRANT);
    assert_receiving(&fixture, &["t/billing"]);
}

#[test]
fn former_member_keeps_its_declarations_and_changes_nothing() {
    let mut fixture = create_shared_topic();
    let rights = fixture.get_entry("t").rights().cloned();
    fixture.membership.namespaces.retain(|name| name == "messaging");
    fixture.apply(TOPIC, "paused: true, deletionPolicy: Delete");
    fixture.assert_ready(TOPIC, "NotMember");
    fixture.assert_ready(FOREIGN_CHANNEL, "NotMember");
    assert_receiving(&fixture, &["t", "t/ledger", "t/billing"]);
    assert!(!fixture.get_entry("t").is_paused());

    for path in [TOPIC, FOREIGN_CHANNEL, "Channel/payments/ledger"] {
        fixture.delete(path);
    }
    assert!(fixture.get_entry("t/billing").is_orphaned());
    assert_eq!(fixture.get_entry("t").rights(), rights.as_ref());
}

#[test]
fn deleted_topic_keeps_its_rights_while_channels_remain() {
    let mut fixture = create_shared_topic();
    let rights = fixture.get_entry("t").rights().cloned();
    fixture.delete(TOPIC);
    fixture.delete("Channel/payments/ledger");
    fixture.apply("Topic/finance/t", "");
    fixture.assert_ready("Topic/finance/t", "NameTaken");
    fixture.assert_ready(
        FOREIGN_CHANNEL,
        "TopicNotFound: Topic t does not exist in namespace payments",
    );
    assert!(fixture.get_entry("t/billing").is_declared());
    assert_eq!(fixture.get_entry("t").rights(), rights.as_ref());

    fixture.delete(FOREIGN_CHANNEL);
    fixture.reconcile();
    assert_eq!(fixture.get_owner("t").unwrap(), "finance");
}

#[test]
fn lost_config_map_deletes_nothing() {
    let mut fixture = create_shared_topic();
    fixture.membership.namespaces.remove("finance");
    (fixture.observed.desired_state, fixture.is_hub_reachable) = (None, false);
    fixture.reconcile();
    let partial = fixture.observed.desired_state.as_ref().unwrap();
    assert!(partial.is_partial);
    fixture.catalog.apply_desired_state(partial);
    fixture.is_hub_reachable = true;
    fixture.reconcile();
    assert!(!fixture.observed.desired_state.as_ref().unwrap().is_partial);
    assert_receiving(&fixture, &["t", "t/ledger", "t/billing"]);
}

#[test]
fn declarations_of_the_release_belong_to_the_cluster_namespace() {
    let mut fixture = Fixture::new();
    let released = parse_yaml(
        "{revision: 7, hubs: 2, topics: {t: {settings: {acks: Local}, channels: {c: {deadLetter: {}}}}}}",
    );
    fixture.catalog.apply_desired_state(&released);
    (fixture.observed.desired_state, fixture.is_hub_reachable) = (Some(released), false);
    fixture.store_object("Topic/shop/t", "");
    fixture.store_object("Channel/messaging/c", "topic: t, deadLetter: {}");
    fixture.apply("Topic/messaging/t", "acks: Local");
    fixture.is_hub_reachable = true;
    fixture.reconcile();
    fixture.assert_ready("Topic/shop/t", "NameTaken");
    assert!(fixture.get_entry("t/c").channel_settings().unwrap().dead_letter.is_some());
    assert_rights(&fixture, "t", "owner: messaging");
    assert_rights(&fixture, "t.c.dead", "owner: messaging");
}

#[test]
fn single_tenant_does_not_wait_for_the_hubs() {
    let mut fixture = Fixture::new();
    (fixture.observed.desired_state, fixture.is_hub_reachable) = (None, false);
    fixture.store_object("Channel/messaging/c", "topic: t");
    fixture.store_object("Channel/messaging/invalid", "topic: t, filter: [{matches: '('}]");
    fixture.apply("Topic/messaging/t", "");
    let state = fixture.observed.desired_state.unwrap();
    assert!(!state.is_partial);
    assert_eq!(state.topics["t"].channels, parse_yaml("{c: {}, invalid: {paused: true}}"));
}

#[test]
fn dead_letter_topic_has_the_rights_of_its_channel() {
    let mut fixture = create_shared_topic();
    fixture.apply(FOREIGN_CHANNEL, &format!("{REFERENCE}, deadLetter: {{}}"));
    let pods = "[{namespace: finance, serviceAccount: billing}]";
    let expected = format!("{{owner: finance, publishers: {pods}, consumers: {pods}}}");
    assert_rights(&fixture, "t.billing.dead", &expected);
    fixture.apply("Topic/shop/t.billing.dead", "");
    fixture.assert_ready("Topic/shop/t.billing.dead", "NameTaken");

    fixture.apply("Topic/shop/orders", "");
    fixture.now_ns += 2 * HOUR_NS;
    fixture.catalog.create(&parse_key("undeclared"), fixture.now_ns - HOUR_NS);
    for name in ["orders", "undeclared"] {
        fixture.apply(FOREIGN_CHANNEL, &format!("{REFERENCE}, deadLetter: {{topic: {name}}}"));
        fixture.assert_ready(FOREIGN_CHANNEL, "NameTaken: spec.deadLetter.topic");
        assert_rights(&fixture, "t.billing.dead", &expected);
        assert_eq!(
            fixture.get_entry("t/billing").channel_settings().unwrap().dead_letter,
            parse_yaml("{}")
        );
    }
    assign_name(&mut fixture, "t.billing.dead", "shop");
    assert_eq!(fixture.get_entry("t/billing").channel_settings().unwrap().dead_letter, None);
}

#[test]
fn foreign_channel_causes_a_home_only_with_consent() {
    let mut fixture = create_shared_topic();
    fixture.apply(FOREIGN_CHANNEL, &format!("{REFERENCE}, ordering: {{}}"));
    fixture.assert_ready(FOREIGN_CHANNEL, "HomeHubRequired");
    assert_receiving(&fixture, &["t/billing"]);
    assert_eq!(fixture.get_entry("t").home(), None);
    fixture.apply(TOPIC, &format!("{GRANT}, homeHub: 1"));
    fixture.assert_ready(FOREIGN_CHANNEL, "Synced");
    assert_eq!(fixture.get_entry("t").home().unwrap().hub, 1);
}

#[test]
fn invalid_resource_keeps_its_declaration() {
    let mut fixture = create_shared_topic();
    fixture.store_object(TOPIC, "acks: Quorum");
    fixture.store_object("Channel/payments/ledger", "topic: t, paused: 7");
    fixture.store_object(FOREIGN_CHANNEL, &format!("{REFERENCE}, filter: [{{matches: '('}}]"));
    fixture.store_object("Channel/payments/new", "topic: t, filter: [{matches: '('}]");
    fixture.apply("Topic/shop/orders", "");
    fixture.assert_ready(TOPIC, "InvalidSpec: spec cannot be decoded: unknown variant `Quorum`");
    fixture.assert_ready(FOREIGN_CHANNEL, "InvalidSpec: spec.filter[0].matches");
    assert_receiving(&fixture, &["t", "t/ledger", "t/billing", "orders"]);
    assert!(!fixture.get_entry("t/new").exists());
}

#[test]
fn large_member_does_not_delay_another() {
    let mut fixture = create_shared_topic();
    for index in 0..1100 {
        fixture.store_object(&format!("Topic/payments/a{index}"), "");
    }
    for index in 10..50 {
        let pattern = if index < 45 { "(" } else { "a" };
        fixture.store_object(
            &format!("Channel/finance/c{index}"),
            &format!("{REFERENCE}, filter: [{{matches: '{pattern}'}}]"),
        );
    }
    fixture.store_object("Channel/shop/z", "topic: z, filter: [{matches: a}]");
    fixture.apply("Topic/shop/z", "");
    fixture.assert_ready("Channel/shop/z", "Synced");
    for expected in ["Propagating", "Synced"] {
        fixture.assert_ready("Topic/payments/a999", expected);
        fixture.assert_ready("Channel/finance/c49", expected);
        fixture.reconcile();
    }
}

#[test]
fn quota_counts_retained_names_and_rejects_only_new_ones_of_its_own_namespace() {
    let mut fixture = Fixture::new();
    fixture.cluster.spec.members =
        parse_yaml("{defaultQuota: {topics: 1, channels: 1}, quotas: {payments: {topics: 2}}}");
    for path in ["shop/b", "shop/a", "payments/c", "payments/d", "messaging/e", "messaging/f"] {
        fixture.apply(&format!("Topic/{path}"), "");
        let expected = if path == "shop/a" { "QuotaExceeded" } else { "Synced" };
        fixture.assert_ready(&format!("Topic/{path}"), expected);
    }
    for (path, expected) in
        [("Channel/payments/y", "Synced"), ("Channel/payments/x", "QuotaExceeded")]
    {
        fixture.apply(path, "topic: c");
        fixture.assert_ready(path, expected);
    }

    fixture.cluster.spec.members.quotas.clear();
    fixture.delete("Topic/shop/b");
    fixture.reconcile();
    fixture.assert_ready("Topic/shop/a", "QuotaExceeded");
    let change = Change { action: Action::Delete, topic: "b".to_owned(), channel: None };
    fixture.catalog.apply_change(&change, fixture.now_ns).unwrap();
    fixture.reconcile();
    assert_receiving(&fixture, &["a", "c", "d", "c/y"]);
}
