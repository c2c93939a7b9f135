//! The owners that a hub reports, and the rights that a standalone broker reads from manifests.

use nsq_catalog::CatalogKey;
use nsq_net::Role;
use nsq_peer::{AdminRequest, AdminResponse};
use rustix::process::Signal;

use super::*;

const MANIFESTS: &str = "
apiVersion: v1
kind: List
items:
- {apiVersion: &v kube-nsq.dev/v1alpha1, kind: Topic, metadata: {name: open}, spec: {cluster: main}}
- apiVersion: *v
  kind: Topic
  metadata: {name: listed}
  spec: {cluster: main, access: {consumers: [{namespace: shop}]}}
- apiVersion: *v
  kind: Topic
  metadata: {name: open, namespace: shop}
  spec: {cluster: main, clusterNamespace: default, topicName: member}
- apiVersion: *v
  kind: Channel
  metadata: {name: c, namespace: shop}
  spec: {topic: listed, topicNamespace: default, deadLetter: {}}
";

#[test]
fn standalone_broker_serves_restricted_topics_only_on_loopback() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, MANIFESTS).unwrap();
    let broker = create_nsqd().with_flag(format!("--manifests={}", file.path().display())).start();
    for topic in ["listed", "member", "listed.c.dead"] {
        let response = connect(SHOP, &broker).call(format!("SUB {topic} c\n"));
        assert_unauthorized(response, &["spec.access.consumers"]);
        broker.connect().subscribe(topic, "c", 0);
    }
    connect(SHOP, &broker).subscribe("open", "c", 0);
    connect(SHOP, &broker).publish("listed", "x");
}

#[test]
fn hub_reports_the_owner_of_a_retained_topic() {
    let mut cluster = start_cluster();
    cluster.edit_desired_state(|state| _ = state.topics.remove("payments"));
    cluster.wait_for_hubs();
    cluster.hubs[0].connect().publish("undeclared", "x");
    let keys =
        [("payments", None), ("payments", Some("billing")), ("undeclared", None), ("new", None)];
    let request =
        AdminRequest::GetNameRecords(keys.map(|(topic, name)| CatalogKey::new(topic, name)).into());
    let Ok(AdminResponse::NameRecords(records)) =
        cluster.send_admin_request(&cluster.hubs[0], Role::Hub, request)
    else {
        panic!("expected AdminResponse::NameRecords")
    };
    let summaries = records.iter().map(|record| {
        (record.rights.as_ref().map(|rights| &*rights.owner), record.first_creation_time.is_some())
    });
    let expected = [(Some("payments"), true), (Some("finance"), true), (None, true), (None, false)];
    assert_eq!(Vec::from_iter(summaries), expected);
}

#[test]
fn hub_on_a_new_volume_waits_for_the_owners_of_retained_topics() {
    let mut cluster = start_hubs(2);
    cluster.edit_desired_state(|state| _ = state.topics.remove("payments"));
    cluster.wait_for_hubs();
    cluster.hubs[0].send_signal(Signal::STOP);
    cluster.move_hub(1);
    let hub = &cluster.hubs[1];
    cluster.wait_for_report(hub, Role::Hub, |report| report.shard == Some(1));
    cluster.discovery.send_allowlist_to(hub.address("LINK"), Role::Hub);
    let mut client = connect(SHOP, hub).identify(json!({}));
    client.send("SUB payments spy\n");
    assert!(client.read_frame_with_timeout(SECOND / 2).is_err(), "the hub did not wait");

    cluster.hubs[0].send_signal(Signal::CONT);
    assert_unauthorized(client.read_frame().unwrap(), &["spec.access.consumers"]);
}
