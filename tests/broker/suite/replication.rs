//! Failover, catch-up and handover between hubs on loopback.

use std::fs;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use nsq_broker_tests::{Broker, Cluster, Message, wait_for, wait_until};
use nsq_peer::{ReplicaState, ShardRecord};
use nsq_settings::{Acks, TopicSettings};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

/// Starts `hub_count` hubs that all replicate every shard. The topic `t` has the ordered channel
/// `c`, and its home in shard 0.
fn start_cluster_with_acks(hub_count: u32, acks: Acks) -> Cluster {
    let topic = TopicSettings { acks: Some(acks), ..TopicSettings::default() };
    let channel = json!({ "ordering": { "key": "/key" } });
    start_cluster_with_home(
        create_nsqd().with_flag(SMALL_SEGMENTS),
        hub_count,
        Some(topic),
        channel,
    )
}

fn start_cluster(hub_count: u32) -> Cluster {
    start_cluster_with_acks(hub_count, Acks::Hub)
}

fn format_bodies(numbers: Range<u32>) -> Vec<String> {
    numbers
        .map(|number| {
            json!({ "key": 1, "number": format!("#{number}#"), "padding": "x".repeat(200) })
                .to_string()
        })
        .collect()
}

/// Asserts that the channel has exactly the messages `numbers`, in order.
#[track_caller]
fn assert_delivers_in_order(broker: &Broker, numbers: Range<u32>) {
    let expected = format_bodies(numbers);
    let mut consumer = broker.connect().subscribe("t", "c", 100);
    assert_eq!(
        Vec::from_iter(consumer.consume(expected.len()).iter().map(Message::text)),
        expected
    );
    assert_eq!(consumer.round_trip(), []);
}

fn wait_for_in_sync(cluster: &Cluster, shard: u32, hubs: &[u32]) -> ShardRecord {
    cluster.discovery.wait_for_record(shard, |record| record.in_sync.keys().eq(hubs))
}

#[test]
fn backlog_and_order_survive_the_loss_of_the_leader() {
    for (hub_count, acks) in [(2, Acks::Hub), (3, Acks::Replicated)] {
        let mut cluster = start_cluster_with_acks(hub_count, acks);
        let sidecar = cluster.start_linked_sidecar("pod");
        publish_each(&sidecar, "t", &format_bodies(0..100));
        cluster.hubs[0].wipe();
        publish_each(&sidecar, "t", &format_bodies(100..200));
        drop(sidecar);
        assert_delivers_in_order(&cluster.hubs[1], 0..200);
    }
}

#[test]
fn each_volume_can_be_wiped_in_turn() {
    let mut cluster = start_cluster(3);
    cluster.hubs[0].connect().publish_batch("t", &format_bodies(0..1000));
    for ordinal in 0..3 {
        cluster.hubs[ordinal].wipe();
        wait_until("the hub to disconnect", || cluster.discovery.get_reports().len() == 2);
        cluster.hubs[ordinal].restart();
        cluster.wait_until_replicated();
    }
    assert_delivers_in_order(&cluster.hubs[0], 0..1000);
}

#[test]
fn frozen_leader_is_replaced_and_delivers_nothing_twice() {
    let cluster = start_cluster(2);
    let sidecar = cluster.start_linked_sidecar("pod");
    publish_each(&sidecar, "t", &format_bodies(0..10));
    let mut stale_consumer = cluster.hubs[0].connect().subscribe("t", "c", 0);
    assert_eq!(stale_consumer.round_trip(), []);
    cluster.hubs[0].send_signal(Signal::STOP);
    publish_each(&sidecar, "t", &format_bodies(10..20));
    stale_consumer.send_ready(10);
    assert_delivers_in_order(&cluster.hubs[1], 0..20);

    cluster.hubs[0].send_signal(Signal::CONT);
    assert!(!stale_consumer.read_until_closed().contains(&"message".to_owned()));
    cluster.wait_until_replicated();
    publish_each(&sidecar, "t", &format_bodies(20..30));
    assert_delivers_in_order(&cluster.hubs[0], 20..30);
}

#[test]
fn rollout_repeats_no_message_and_fails_no_publish() {
    let mut cluster = start_cluster(3);
    let sidecar = cluster.start_linked_sidecar("pod");
    let (mut producer, mut consumer) =
        (sidecar.connect(), sidecar.connect().subscribe("t", "c", 10));
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            for number in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                let body = format_bodies(number..number + 1).remove(0);
                producer.publish("t", &body);
                assert_eq!(consumer.consume(1)[0].text(), body);
            }
        });
        let rollout = scope.spawn(|| {
            for ordinal in (0..3).rev() {
                cluster.hubs[ordinal].terminate();
                assert_ne!(
                    cluster.discovery.get_records()[&(ordinal as u32)].leader,
                    ordinal as u32
                );
                cluster.hubs[ordinal].restart();
                cluster.wait_until_replicated();
            }
        });
        let result = rollout.join();
        is_done.store(true, Ordering::Relaxed);
        result.and(load.join()).unwrap();
    });
    assert_eq!(consumer.round_trip(), []);
}

#[test]
fn shard_commits_and_its_leader_restarts_without_the_api() {
    let mut cluster = start_cluster(2);
    cluster.discovery.set_api_available(false);
    let sidecar = cluster.start_linked_sidecar("pod");
    publish_each(&sidecar, "t", &format_bodies(0..10));
    cluster.hubs[0].restart();
    publish_each(&sidecar, "t", &format_bodies(10..20));
    assert_delivers_in_order(&sidecar, 0..20);
}

#[test]
fn out_of_sync_replica_leads_only_on_command() {
    let mut cluster = start_cluster(2);
    publish_each(&cluster.hubs[0], "t", &format_bodies(0..10));
    cluster.hubs[1].kill();
    let record = wait_for_in_sync(&cluster, 0, &[0]);
    publish_each(&cluster.hubs[0], "t", &format_bodies(10..20));
    cluster.hubs[0].kill();
    cluster.hubs[1].restart();
    // It becomes ready only after the timeout at which an in-sync replica promotes itself.
    wait_until("the hub to be ready", || cluster.hubs[1].http().get("/ready").status == 200);
    let state =
        wait_for("a report", || Some(cluster.discovery.get_reports().get(&1)?.replicas[0].state));
    assert_eq!((state, &cluster.discovery.get_records()[&0]), (ReplicaState::OutOfSync, &record));

    cluster.discovery.force_promotion(0, 1, record.version);
    assert_delivers_in_order(&cluster.hubs[1], 0..10);
}

#[test]
fn corrupt_block_of_the_leader_is_repaired_from_a_follower() {
    let mut cluster = start_cluster(2);
    cluster.discovery.set_api_available(false);
    for bodies in format_bodies(0..1000).chunks(100) {
        cluster.hubs[0].connect().publish_batch("t", bodies);
    }
    cluster.hubs[0].kill();
    for text in ["#150#", "#999#"] {
        let (path, offset) = find_stored_text(&cluster.hubs[0], text).unwrap();
        let mut bytes = fs::read(&path).unwrap();
        bytes[offset] ^= 1;
        fs::write(path, bytes).unwrap();
    }
    cluster.hubs[0].restart();
    assert_delivers_in_order(&cluster.hubs[0], 0..1000);
}

#[test]
fn scale_down_retires_a_shard_and_moves_its_replicas() {
    let mut cluster = start_cluster(3);
    let bodies = generate_bodies(100);
    cluster.hubs[2].create_channel("other", "c");
    publish_each(&cluster.hubs[2], "other", &bodies);
    cluster.edit_desired_state(|state| (state.hubs, state.replication_factor) = (2, 2));
    cluster.discovery.wait_for_record(2, ShardRecord::is_retired);
    (0..2).for_each(|shard| drop(wait_for_in_sync(&cluster, shard, &[0, 1])));
    wait_until("the hub to delete its replicas", || {
        cluster.discovery.get_reports()[&2].replicas.iter().all(|replica| replica.stored_bytes == 0)
    });
    cluster.hubs[2].kill();
    assert_delivers(&cluster.hubs[0], "other", "c", &bodies);
}

#[test]
fn shards_keep_serving_while_their_replicas_do_not_fit() {
    let nsqd = create_nsqd().with_flag("--max-disk-bytes=4000000");
    let mut cluster = Cluster::start(nsqd, 2, "t", &["c"], Acks::Hub);
    let bodies = generate_large_bodies(4000);
    for (hub, bodies) in cluster.hubs.iter().zip(bodies.chunks(2000)) {
        bodies.chunks(100).for_each(|batch| hub.connect().publish_batch("t", batch));
    }
    cluster.edit_desired_state(|state| state.replication_factor = 2);
    for hub in 0..2 {
        let error = wait_for("an error of the new replica", || {
            let report = cluster.discovery.get_reports().remove(&hub)?;
            report.replicas.into_iter().find_map(|replica| replica.error)
        });
        assert!(error.contains("does not fit") && error.contains("replicationFactor"), "{error}");
    }
    publish_each(&cluster.hubs[0], "t", &["more"]);
    assert_delivers(&cluster.hubs[0], "t", "c", &[bodies, vec!["more".to_owned()]].concat());
    cluster.wait_until_replicated();
}
