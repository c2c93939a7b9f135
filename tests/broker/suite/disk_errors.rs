//! Topics whose files cannot be opened or written, and their recovery after the repair.

use std::fs;
use std::path::PathBuf;

use nsq_broker_tests::{Broker, Cluster, wait_until};
use nsq_net::Role;
use nsq_settings::Acks;

use crate::support::*;

/// Returns the directory of the topics of a lone broker, or of shard 0 on a hub.
fn find_topics_directory(broker: &Broker) -> PathBuf {
    let shard_directory = broker.data_directory().join("shards/0/data");
    if shard_directory.exists() { shard_directory } else { broker.data_directory() }.join("topics")
}

/// Makes topic `broken` impossible to open, with a directory in place of its newest checkpoint.
fn inject_checkpoint_error(broker: &Broker) -> PathBuf {
    let path = find_topics_directory(broker).join("broken/0000999999.state");
    fs::create_dir_all(&path).unwrap();
    path
}

#[track_caller]
fn wait_for_health(broker: &Broker, prefix: &str) {
    wait_until(prefix, || {
        let response = broker.http().get("/ping");
        assert_eq!(response.status, if response.body == "OK" { 200 } else { 500 });
        response.body.starts_with(prefix)
    });
}

#[track_caller]
fn assert_linked_once(sidecar: &Broker) {
    assert_eq!(sidecar.read_log().matches("linked to a hub").count(), 1);
}

#[test]
fn hub_rejects_handoffs_only_for_the_topic_that_it_cannot_open() {
    let mut cluster = Cluster::start(create_nsqd(), 1, "t", &["c"], Acks::Hub);
    cluster.edit_desired_state(|state| state.default_acks = Some(Acks::Local));
    let (hub, sidecar) = (&cluster.hubs[0], cluster.start_linked_sidecar("pod"));
    let blocking_directory = inject_checkpoint_error(hub);
    publish_each(&sidecar, "broken", &["waiting"]);
    wait_until("the rejection", || sidecar.read_log().contains("cannot open the topic"));
    publish_each(&sidecar, "t", &generate_bodies(20));
    assert_delivers(hub, "t", "c", &generate_bodies(20));
    wait_for_health(hub, "NOK - cannot open topic broken: ");

    fs::remove_dir(blocking_directory).unwrap();
    wait_for_health(hub, "OK");
    assert_delivers(hub, "broken", "c", &["waiting"]);
    assert_linked_once(&sidecar);
}

#[test]
fn hub_restarts_with_an_unreadable_topic_and_serves_it_after_the_repair() {
    let mut cluster = Cluster::start(create_nsqd(), 1, "t", &["c"], Acks::Local);
    cluster.hubs[0].create_channel("broken", "c");
    publish_each(&cluster.hubs[0], "broken", &["stored"]);
    cluster.hubs[0].terminate();
    let blocking_directory = inject_checkpoint_error(&cluster.hubs[0]);
    cluster.hubs[0].restart();
    let (hub, sidecar) = (&cluster.hubs[0], cluster.start_linked_sidecar("pod"));
    // A hub that reports no unfinished messages can be decommissioned, which deletes its volume.
    cluster.wait_for_report(hub, Role::Hub, |report| {
        report.disk_error.is_some() && report.unfinished > 0
    });

    let mut consumer = sidecar.connect().subscribe("broken", "c", 1);
    publish_each(hub, "t", &generate_bodies(20));
    assert_delivers(&sidecar, "t", "c", &generate_bodies(20));
    fs::remove_dir(blocking_directory).unwrap();
    assert_eq!(collect_sorted_bodies(&consumer.consume(1)), ["stored"]);
    cluster.wait_for_report(hub, Role::Hub, |report| {
        report.disk_error.is_none() && report.unfinished == 0
    });
    assert_linked_once(&sidecar);
}

/// Restarts a standalone broker whose topic `broken` holds a message and cannot be opened.
fn restart_with_unreadable_topic() -> (Broker, PathBuf) {
    let mut broker = create_nsqd().start();
    broker.create_channel("broken", "a");
    broker.create_channel("broken", "b");
    publish_each(&broker, "broken", &["stored"]);
    broker.kill();
    let blocking_directory = inject_checkpoint_error(&broker);
    broker.restart();
    assert_eq!(broker.http().post("/pub?topic=broken", "rejected").status, 503);
    publish_each(&broker, "t", &["accepted"]);
    (broker, blocking_directory)
}

#[test]
fn reopened_topic_keeps_channels_that_the_catalog_lacks() {
    let (broker, blocking_directory) = restart_with_unreadable_topic();
    fs::remove_dir(blocking_directory).unwrap();
    wait_for_health(&broker, "OK");
    assert_delivers(&broker, "broken", "a", &["stored"]);
    assert_delivers(&broker, "broken", "b", &["stored"]);
}

#[test]
fn unreadable_topic_can_be_deleted() {
    let (broker, _) = restart_with_unreadable_topic();
    broker.post_admin_request("/topic/delete?topic=broken");
    broker.http().get("/ping").assert_ok();
    publish_each(&broker, "broken", &["new"]);
    assert_delivers(&broker, "broken", "a", &["new"]);
}

#[test]
fn health_tracks_write_errors_without_further_traffic() {
    for is_handoff in [false, true] {
        let cluster = Cluster::start(create_nsqd(), 1, "t", &["c"], Acks::Local);
        let hub = &cluster.hubs[0];
        // A shard creates a topic's directory at its first use.
        drop(hub.connect().subscribe("t", "c", 0));
        let first_segment = find_topics_directory(hub).join("t/0000000001.log");
        fs::create_dir(&first_segment).unwrap();
        if is_handoff {
            let sidecar = cluster.start_linked_sidecar("pod");
            publish_each(&sidecar, "t", &["rejected"]);
            wait_until("the rejection", || sidecar.read_log().contains("cannot write"));
        } else {
            assert_eq!(hub.http().post("/pub?topic=t", "rejected").status, 503);
        }
        wait_for_health(hub, "NOK - cannot write to topic t: ");
        fs::remove_dir(first_segment).unwrap();
        wait_for_health(hub, "OK");
    }
}
