//! The quotas on a member's topics, channels and disk space.

use nsq_broker_tests::{Cluster, Frame, MockSidecar, connect_from, wait_until, wire};
use nsq_settings::Quotas;
use serde_json::{Value, from_value, json};

use super::fixture::*;

fn set_quota(cluster: &mut Cluster, quota: Value) {
    let quotas = Quotas::new(from_value(quota).unwrap(), &[].into(), "messaging");
    cluster.edit_desired_state(|state| state.quotas = quotas);
    cluster.wait_for_hubs();
}

#[track_caller]
fn assert_error(frame: Frame, expected: &str) {
    assert!(matches!(&frame, Frame::Error(error) if error.contains(expected)), "{frame:?}");
}

#[test]
fn namespace_creates_no_more_topics_and_channels_than_its_quota() {
    let mut cluster = start_cluster();
    set_quota(&mut cluster, json!({ "topics": 1, "channels": 1 }));
    let _consumer = connect(SHOP, &cluster.hubs[0]).subscribe("carts", "c", 0);
    let publish = wire::encode_command("PUB second", "x");
    let (hub, sidecar) = (&cluster.hubs[0], start_sidecar(&cluster, SHOP));
    assert_error(connect(SHOP, hub).call(&publish), "spec.members.quotas.shop.topics");
    assert_error(sidecar.connect().call(&publish), "spec.members.quotas.shop.topics");
    assert_error(connect(SHOP, hub).call("SUB public d#ephemeral\n"), "quotas.shop.channels");
    let (status, body) =
        HttpConnection::open(SHOP, hub).request("POST", "/topic/create?topic=second");
    assert!(status == 503 && body.contains("quota of 1 topics"), "{status} {body}");
    // Declared ones count too.
    assert_error(connect(CHECKOUT, hub).call(&publish), "quotas.payments.topics");
    assert_error(connect(AUDITOR, &sidecar).call("SUB public d\n"), "subscribe at a hub first");
    connect(AUDITOR, hub).subscribe("other", "c", 0);
    connect(SHOP, hub).publish("other", "an existing topic needs no quota");

    hub.post_admin_request("/topic/delete?topic=carts");
    connect(SHOP, hub).publish("second", "x");
}

#[test]
fn hub_bounds_the_topics_of_a_sidecar_that_ignores_its_quota() {
    let mut cluster = start_cluster();
    set_quota(&mut cluster, json!({ "topics": 1, "channels": 1 }));
    let socket = connect_from(SHOP.address, cluster.hubs[0].address("LINK"));
    let mut sidecar = MockSidecar::connect(socket, &cluster.issue_sidecar_credentials("shop"), 3);
    assert_eq!(["a", "b"].map(|topic| sidecar.hand_off(topic, "c", None)), [None, None]);
    assert!(sidecar.hand_off("third", "c", None).unwrap().contains("quotas.shop.topics"));
    assert!(sidecar.hand_off("a", "third", None).unwrap().contains("quotas.shop.channels"));
    assert!(cluster.hubs[0].fetch_topic_stats("third").is_null());
}

#[test]
fn disk_quota_covers_all_topics_of_a_namespace_until_they_are_consumed() {
    let mut cluster = start_cluster();
    set_quota(&mut cluster, json!({ "disk": "1Mi" }));
    let body = "x".repeat(400_000);
    let command = wire::encode_command("PUB undeclared", &body);
    let mut producer = connect(CHECKOUT, &cluster.hubs[0]);
    (0..2).for_each(|_| producer.publish("payments", &body));
    assert_error(producer.call(&command), "spec.members.quotas.payments.disk allows 1.0 MiB");

    cluster.hubs[0].restart();
    let (hub, sidecar) = (&cluster.hubs[0], start_sidecar(&cluster, CHECKOUT));
    let response = sidecar.connect().call(wire::encode_command("PUB payments", &body));
    assert_error(response, "quotas.payments.disk");
    drop(sidecar);
    connect(SHOP, hub).publish("carts", &body);
    connect(CHECKOUT, hub).publish("public", &body);

    connect(BILLING, hub).subscribe("payments", "billing", 2).consume(2);
    wait_until("the space is free", || connect(CHECKOUT, hub).call(&command).summary() == "OK");
}
