//! What a sidecar's certificate allows on a hub's peer port.

use nsq_broker_tests::{Cluster, MockSidecar, connect_from, wait_for};
use nsq_catalog::{CatalogKey, CatalogUpdate};
use nsq_peer::{CatalogDelta, PeerFrame, Totals};
use serde_json::json;

use super::fixture::*;
use crate::support::*;

/// Connects from the address of `pod`, with the certificate of its namespace.
fn open_link(cluster: &Cluster, pod: Pod) -> MockSidecar {
    open_link_with_version(cluster, pod, 3)
}

fn open_link_with_version(cluster: &Cluster, pod: Pod, version: u32) -> MockSidecar {
    let directory = cluster.issue_sidecar_credentials(&pod.parse_identity().namespace);
    let socket = connect_from(pod.address, cluster.hubs[0].address("LINK"));
    MockSidecar::connect(socket, &directory, version)
}

/// Starts the cluster with one message in `payments`. The hub then has the allowlist.
fn start_with_message() -> Cluster {
    let cluster = start_cluster();
    connect(CHECKOUT, &cluster.hubs[0]).publish("payments", "first");
    cluster
}

#[test]
fn handoff_requires_the_right_to_publish() {
    let cluster = start_with_message();
    let hub = &cluster.hubs[0];
    // The last one has the certificate of `shop`, and the address of an authorized pod.
    for pod in [SHOP, PAYMENTS_DEFAULT, NEW_POD, Pod { identity: SHOP.identity, ..CHECKOUT }] {
        let mut sidecar = open_link(&cluster, pod);
        for (topic, origin_topic) in [("payments", None), ("public", Some("payments"))] {
            let denial = sidecar.hand_off(topic, "spy", origin_topic).unwrap();
            assert!(
                denial.contains("topic payments: it is not in spec.access.publishers"),
                "{denial}"
            );
        }
        assert_eq!(sidecar.hand_off("public", "c", None), None);
    }
    let mut released = open_link_with_version(&cluster, SHOP, 2);
    assert!(released.hand_off("payments", "billing", None).unwrap().contains("shop/web"));
    assert_eq!(count_denials(hub, "publish"), 9.0);

    assert_eq!(open_link(&cluster, CHECKOUT).hand_off("payments", "spy", None), None);
    assert!(hub.fetch_channel_stats("payments", "spy").is_null(), "a publisher created a channel");
    assert_delivers(hub, "payments", "billing", &["first", "x"]);
}

#[test]
fn prefetch_requires_the_right_to_subscribe_and_ends_with_it() {
    let mut cluster = start_with_message();
    for (pod, channel) in
        [(SHOP, "spy"), (SHOP, "spy#ephemeral"), (CHECKOUT, "billing"), (AUDITOR, "billing")]
    {
        assert!(!open_link(&cluster, pod).prefetch("payments", channel), "{channel}");
    }
    assert!(!open_link_with_version(&cluster, BILLING, 2).prefetch("payments", "billing"));
    let stats = cluster.hubs[0].fetch_topic_stats("payments");
    assert_eq!(stats["channels"].as_array().unwrap().len(), 1, "{stats}");

    let mut sidecar = open_link(&cluster, BILLING);
    assert!(sidecar.prefetch("payments", "billing"));
    set_access(&mut cluster, json!([]), json!([]));
    sidecar.receive(|frame| matches!(frame, PeerFrame::Unsubscribe { .. }).then_some(()));
    assert_delivers(&cluster.hubs[0], "payments", "billing", &["first"]);
}

#[test]
fn catalog_deltas_and_totals_affect_only_allowed_topics() {
    let mut cluster = start_with_message();
    cluster.edit_desired_state(|state| state.forbids_undeclared_topics = true);
    cluster.wait_for_hubs();
    let (hub, mut sidecar) = (&cluster.hubs[0], open_link(&cluster, SHOP));
    let keys = [("payments", Some("spy")), ("undeclared", None), ("public", Some("new"))];
    let creations = keys.map(|(topic, channel)| (CatalogKey::new(topic, channel), 1));
    let update = CatalogUpdate::from_creations(creations);
    sidecar.send(&CatalogDelta { update, ephemeral_channels: None }.encode_frame());
    for topic in ["payments", "public"] {
        let totals = Totals { published: 1000, ..Totals::default() };
        sidecar.send(&PeerFrame::Totals { topic, totals }.encode());
    }
    assert!(sidecar.hand_off("undeclared", "c", None).unwrap().contains("spec.autoCreateTopics"));

    assert!(hub.fetch_channel_stats("payments", "spy").is_null());
    assert!(hub.fetch_topic_stats("undeclared").is_null());
    assert!(hub.fetch_channel_stats("public", "new").is_object());
    let totals = ["payments", "public"]
        .map(|topic| fetch_metric(hub, "nsq_cluster_topic_messages_total", &[("topic", topic)]));
    assert_eq!(totals, [Some(1.0), Some(1000.0)]);
}

#[test]
fn open_link_gains_its_service_account_and_loses_a_withdrawn_right() {
    let mut cluster = start_with_message();
    let mut sidecar = open_link(&cluster, NEW_POD);
    let denial = sidecar.hand_off("payments", "billing", None).unwrap();
    assert!(denial.starts_with("a pod of the namespace payments"), "{denial}");
    cluster.discovery.set_allowlist(Some(create_allowlist(&[NEW_POD])));
    wait_for("the identity", || {
        sidecar.hand_off("payments", "billing", None).is_none().then_some(())
    });

    set_access(&mut cluster, json!([]), json!([]));
    let denial =
        wait_for("the grace period to end", || sidecar.hand_off("payments", "billing", None));
    assert!(denial.starts_with("the ServiceAccount payments/checkout"), "{denial}");
}

#[test]
fn creation_time_of_a_sidecar_does_not_prevent_a_deletion() {
    let cluster = start_with_message();
    let (hub, mut sidecar) = (&cluster.hubs[0], open_link(&cluster, SHOP));
    let update = CatalogUpdate::from_creations([(CatalogKey::for_channel("t", "c"), u64::MAX)]);
    sidecar.send(&CatalogDelta { update, ephemeral_channels: None }.encode_frame());
    wait_for("the channel", || hub.fetch_channel_stats("t", "c").is_object().then_some(()));
    hub.post_admin_request("/channel/delete?topic=t&channel=c");
    assert!(hub.fetch_channel_stats("t", "c").is_null());
    hub.create_channel("t", "c");
    assert!(hub.fetch_channel_stats("t", "c").is_object(), "the name cannot be created again");
}
