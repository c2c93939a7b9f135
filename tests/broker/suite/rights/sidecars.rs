//! Rights on a sidecar's own ports, and the messages that it holds when they change.

use nsq_broker_tests::{Cluster, wait_until, wire};
use nsq_net::Role;
use nsq_settings::Acks;
use rustix::process::Signal;
use serde_json::json;

use super::fixture::*;
use crate::support::*;

fn set_local_acks(cluster: &mut Cluster) {
    cluster.edit_desired_state(|state| {
        state.default_acks = Some(Acks::Local);
        state.topics.get_mut("payments").unwrap().settings = Some(Default::default());
    });
    cluster.wait_for_hubs();
}

#[test]
fn sidecar_serves_a_restricted_topic_only_to_its_own_pod() {
    let cluster = start_cluster();
    let sidecar = start_sidecar(&cluster, BILLING);
    let mut consumer = sidecar.connect().subscribe("payments", "billing", 1);
    connect(CHECKOUT, &cluster.hubs[0]).publish("payments", "prefetched");
    assert_eq!(consumer.consume(1)[0].text(), "prefetched");

    for pod in [SHOP, BILLING] {
        let response = connect(pod, &sidecar).call("SUB payments billing\n");
        assert_unauthorized(response, &["connect to a hub"]);
    }
    connect(SHOP, &sidecar).subscribe("public", "c", 0);
    let expected = ["finance/billing", "spec.access.publishers"];
    assert_unauthorized(
        sidecar.connect().call(wire::encode_command("PUB payments", "x")),
        &expected,
    );
    let response = sidecar.http().post("/pub?topic=payments", "x");
    assert_forbidden((response.status, response.body), &expected);
}

#[test]
fn restriction_disconnects_another_pods_consumer_from_a_sidecar() {
    let mut cluster = start_cluster();
    set_access(&mut cluster, json!(null), json!(null));
    let sidecar = start_sidecar(&cluster, CHECKOUT);
    let mut consumer = connect(AUDITOR, &sidecar).subscribe("payments", "audit", 1);
    sidecar.connect().publish("payments", "first");
    consumer.read_message();

    set_access(
        &mut cluster,
        json!([{ "namespace": "payments" }]),
        json!([{ "namespace": "audit" }]),
    );
    assert_unauthorized(consumer.read_frame().unwrap(), &["connect to a hub"]);
    sidecar.connect().publish("payments", "second");
    assert_delivers(&cluster.hubs[0], "payments", "audit", &["first", "second"]);
}

#[test]
fn publish_that_waits_for_the_first_catalog_is_denied_by_it() {
    let cluster = start_cluster();
    cluster.hubs[0].send_signal(Signal::STOP);
    let sidecar = start_unlinked_sidecar(&cluster, SHOP);
    let (mut producer, mut foreign_client) = (sidecar.connect(), connect(AUDITOR, &sidecar));
    producer.send(wire::encode_command("PUB payments", "x"));
    foreign_client.send("SUB payments spy\n");
    wait_until("the publish to arrive", || sidecar.fetch_topic_stats("payments").is_object());
    cluster.hubs[0].send_signal(Signal::CONT);

    assert_unauthorized(producer.read_frame().unwrap(), &["spec.access.publishers"]);
    assert_unauthorized(foreign_client.read_frame().unwrap(), &[]);
    let stats = sidecar.fetch_topic_stats("payments");
    assert_eq!(stats["message_count"], 0);
    assert!(sidecar.fetch_channel_stats("payments", "spy").is_null());
}

#[test]
fn denied_messages_wait_for_the_right_and_block_no_other_topic() {
    let mut cluster = start_cluster();
    set_local_acks(&mut cluster);
    cluster.hubs[0].send_signal(Signal::STOP);
    let sidecar = start_unlinked_sidecar(&cluster, SHOP);
    let bodies = generate_bodies(100);
    for topic in ["payments", "public"] {
        sidecar.connect().publish_batch(topic, &bodies);
    }
    cluster.hubs[0].send_signal(Signal::CONT);

    assert_delivers(&cluster.hubs[0], "public", "c", &bodies);
    wait_until("the handoff to be denied", || {
        sidecar.read_log().contains("spec.access.publishers")
    });
    assert_eq!(cluster.hubs[0].count_unfinished("payments", "billing"), 0);
    set_access(&mut cluster, json!([{ "namespace": "shop" }]), json!([]));
    cluster.wait_for_desired_state(&sidecar, Role::Sidecar);
    assert_delivers(&cluster.hubs[0], "payments", "billing", &bodies);
}

#[test]
fn messages_acknowledged_before_a_withdrawal_are_handed_off() {
    let mut cluster = start_cluster();
    set_local_acks(&mut cluster);
    set_access(&mut cluster, json!(null), json!(null));
    let sidecar = start_sidecar(&cluster, SHOP);
    let mut producer = sidecar.connect();
    producer.publish("payments", "first");
    assert_delivers(&cluster.hubs[0], "payments", "billing", &["first"]);

    // A ready consumer makes the sidecar hold what it has no RDY for.
    let mut consumer = connect(BILLING, &sidecar).subscribe("payments", "billing", 1);
    assert_eq!(consumer.round_trip(), []);
    let bodies = generate_bodies(100);
    producer.publish_batch("payments", &bodies);
    consumer.read_message();
    set_access(&mut cluster, json!([]), json!([]));
    assert_delivers(&cluster.hubs[0], "payments", "billing", &bodies);
    assert_unauthorized(producer.call(wire::encode_command("PUB payments", "x")), &["publishers"]);
}
