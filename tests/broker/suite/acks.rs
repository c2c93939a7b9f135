//! The acknowledgement levels, and the waits of a publish.

mod connection;

use std::time::Instant;

use nsq_broker_tests::{Broker, Client, Cluster, Frame, Nsqd, wait_until, wire};
use nsq_catalog::DeclaredTopic;
use nsq_settings::Acks;
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

/// For tests in which a publish must not time out.
const LONG_ACK_TIMEOUT: &str = "--ack-timeout=10m";

/// Starts one hub and a linked sidecar. Every topic has the level `acks`.
fn start_cluster(nsqd: Nsqd, acks: Acks) -> (Cluster, Broker) {
    let cluster = Cluster::start(nsqd, 1, "t", &["c"], acks);
    let sidecar = cluster.start_linked_sidecar("pod");
    (cluster, sidecar)
}

/// Kills the hub, and waits until `sidecar` has noticed.
fn kill_hub(cluster: &mut Cluster, sidecar: &Broker) {
    cluster.hubs[0].kill();
    wait_until("the link to close", || fetch_metric(sidecar, "nsq_hub_links", &[]) == Some(0.0));
}

fn encode_publish(topic: &str, body: &str) -> Vec<u8> {
    wire::encode_command(&format!("PUB {topic}"), body)
}

/// Connects with the shortest heartbeat interval.
fn connect_with_heartbeats(broker: &Broker) -> Client {
    broker.connect().identify(json!({ "heartbeat_interval": 1000 }))
}

/// Asserts that the next frame is a heartbeat, which proves that no reply was ready before it.
#[track_caller]
fn assert_heartbeat(client: &mut Client) {
    assert_eq!(client.read_raw_frame().unwrap().summary(), wire::HEARTBEAT);
}

#[track_caller]
fn assert_publish_error(frame: Option<Frame>, expected_parts: &[&str]) {
    let Some(Frame::Error(text)) = frame else {
        panic!("expected an error, but received {frame:?}")
    };
    assert!(text.starts_with("E_PUB_FAILED "), "{text}");
    assert!(expected_parts.iter().all(|part| text.contains(part)), "{text}");
}

fn count_flushes(broker: &Broker) -> f64 {
    fetch_metric(broker, "nsq_fsync_duration_seconds_count", &[]).unwrap()
}

#[test]
fn lone_broker_flushes_before_each_ok_by_default() {
    for flags in [&[][..], &["--default-acks=Hub"], &["--default-acks=Replicated"]] {
        let broker = flags.iter().copied().fold(create_nsqd(), Nsqd::with_flag).start();
        publish_each(&broker, "t", &generate_bodies(20));
        (0..20).for_each(|_| drop(broker.http().post("/pub?topic=t", "x").assert_ok()));
        assert!(count_flushes(&broker) >= 40.0, "{flags:?}");
    }
}

#[test]
fn pipelined_publishes_share_a_flush() {
    let broker = create_nsqd().start();
    let mut producer = broker.connect();
    // A NOP ends a batch, so each publish is a write of its own.
    producer.send([encode_publish("t", "x"), b"NOP\n".into()].concat().repeat(200));
    (0..200).for_each(|_| assert_eq!(producer.read_frame().unwrap().summary(), "OK"));
    assert!(count_flushes(&broker) < 100.0);
}

#[test]
fn invalid_default_level_is_rejected_with_the_valid_ones() {
    let directory = tempfile::tempdir().unwrap();
    let manifest =
        "{apiVersion: kube-nsq.dev/v1alpha1, kind: NsqCluster, spec: {defaultAcks: All}}";
    let files = [("config", "default_acks = 'All'"), ("manifests", manifest)];
    let file_flags = files.map(|(flag, text)| {
        std::fs::write(directory.path().join(flag), text).unwrap();
        format!("--{flag}={}", directory.path().join(flag).display())
    });
    for flag in file_flags.into_iter().chain(["--default-acks=All".to_owned()]) {
        let log = create_nsqd().with_flag(flag).expect_startup_failure(directory.path());
        assert!(log.contains("`All`") && log.contains("`Replicated`"), "{log}");
    }
}

#[test]
fn local_fsync_and_ephemeral_topics_need_no_hub() {
    for (acks, topic) in [(Acks::Local, "t"), (Acks::Fsync, "new"), (Acks::Hub, "t#ephemeral")] {
        let (mut cluster, sidecar) = start_cluster(create_nsqd(), acks);
        kill_hub(&mut cluster, &sidecar);
        sidecar.connect().publish(topic, "x");
    }
}

#[test]
fn hub_levels_wait_for_a_hub_and_survive_the_sidecar() {
    for acks in [Acks::Replicated, Acks::Hub] {
        let (cluster, sidecar) = start_cluster(create_nsqd().with_flag(LONG_ACK_TIMEOUT), acks);
        let hub = &cluster.hubs[0];
        let mut producer = connect_with_heartbeats(&sidecar);
        hub.send_signal(Signal::STOP);
        producer.send(encode_publish("t", "from the sidecar"));
        assert_heartbeat(&mut producer);
        hub.send_signal(Signal::CONT);
        assert_eq!(producer.read_frame().unwrap().summary(), "OK");
        drop(sidecar);
        hub.connect().publish("t", "from the hub");
        assert_delivers(hub, "t", "c", &["from the hub", "from the sidecar"]);
    }
}

#[test]
fn publishes_wait_for_the_first_link() {
    let nsqd = create_nsqd().with_flag(LONG_ACK_TIMEOUT);
    let mut cluster = Cluster::start(nsqd, 1, "t", &["c"], Acks::Hub);
    cluster.hubs[0].kill();
    let sidecar = cluster.start_sidecar("pod");
    let (mut producer, http) = (connect_with_heartbeats(&sidecar), sidecar.http());
    let request = std::thread::spawn(move || http.post("/pub?topic=t", "http"));
    producer.send(encode_publish("t", "tcp"));
    assert_heartbeat(&mut producer);
    assert!(!request.is_finished());

    cluster.hubs[0].restart();
    assert_eq!(producer.read_frame().unwrap().summary(), "OK");
    request.join().unwrap().assert_ok();
    assert_delivers(&cluster.hubs[0], "t", "c", &["http", "tcp"]);
}

#[test]
fn publish_without_a_hub_fails_at_the_timeout_and_is_not_stored() {
    let (mut cluster, sidecar) =
        start_cluster(create_nsqd().with_flag("--ack-timeout=1s"), Acks::Hub);
    kill_hub(&mut cluster, &sidecar);
    let (start, mut producer) = (Instant::now(), sidecar.connect());
    producer.send(encode_publish("t", "x").repeat(2));
    assert_publish_error(producer.read_frame(), &["no hub is connected", "(1s)", "not published"]);
    assert_min_elapsed(start, SECOND);
    assert_eq!(producer.read_until_closed(), EMPTY_LIST);

    let response = sidecar.http().post("/pub?topic=t", "x");
    assert!(response.status == 503 && response.body.contains("no hub is connected"));
    assert_min_elapsed(start, 2 * SECOND);
    assert_eq!(sidecar.fetch_topic_stats("t")["message_count"], 0);
    let rejections = fetch_metric(&sidecar, "nsq_publishes_refused_total", &[("reason", "no_hub")]);
    assert_eq!(rejections, Some(2.0));
}

#[test]
fn timeout_names_the_last_rejection_of_the_hub() {
    let (cluster, sidecar) = start_cluster(create_nsqd().with_flag("--ack-timeout=3s"), Acks::Hub);
    let mut producer = sidecar.connect();
    producer.publish("t", "stored at the hub");
    let (segment, _) = find_stored_text(&cluster.hubs[0], "stored at the hub").unwrap();
    let topic_directory = segment.parent().unwrap().with_file_name("broken");
    std::fs::create_dir_all(topic_directory.join("0000999999.state")).unwrap();
    producer.send(encode_publish("broken", "x"));
    assert_publish_error(
        producer.read_frame(),
        &["cannot open the topic", "may still be delivered"],
    );
}

#[test]
fn full_topic_is_rejected_before_the_timeout_until_it_has_space() {
    let topic = json!({ "settings": { "acks": "Hub", "limits": { "maxSize": 1000 } }, "channels": { "c": {} } });
    let topic: DeclaredTopic = serde_json::from_value(topic).unwrap();
    let cluster =
        Cluster::start_with_topic(create_nsqd().with_flag(LONG_ACK_TIMEOUT), 1, "t", topic);
    let (hub, sidecar) = (&cluster.hubs[0], cluster.start_linked_sidecar("pod"));
    hub.connect().publish("t", [b'x'; 2000]);
    let publish = |body| sidecar.connect().call(encode_publish("t", body));
    assert_publish_error(Some(publish("stored")), &["limits.maxSize", "may still be delivered"]);

    let mut consumer = hub.connect().subscribe("t", "c", 1);
    assert_eq!(consumer.consume(2)[1].text(), "stored");
    wait_until("the topic to accept messages", || publish("later").summary() == "OK");
}

#[test]
fn sidecar_answers_waiting_publishes_during_shutdown() {
    for (drain_timeout, expected) in
        [(LONG_DRAIN_TIMEOUT, "OK"), ("--drain-timeout=1s", "E_PUB_FAILED")]
    {
        let nsqd = create_nsqd().with_flag(LONG_ACK_TIMEOUT).with_flag(drain_timeout);
        let (cluster, mut sidecar) = start_cluster(nsqd, Acks::Hub);
        let mut producer = sidecar.connect();
        cluster.hubs[0].send_signal(Signal::STOP);
        producer.send(encode_publish("t", "x"));
        wait_for_fields(json!({ "message_count": 1 }), || sidecar.fetch_topic_stats("t"));
        sidecar.send_signal(Signal::TERM);
        wait_until("the shutdown", || sidecar.read_log().contains("exiting"));
        if expected == "OK" {
            cluster.hubs[0].send_signal(Signal::CONT);
        }
        assert_eq!(producer.read_until_closed(), [expected]);
        assert_eq!(sidecar.wait_for_exit().success(), expected == "OK");
    }
}
