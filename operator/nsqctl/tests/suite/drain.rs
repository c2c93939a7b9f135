//! `nsqctl drain`. The source is our nsqd, or the program at `GO_NSQD`.

use std::collections::BTreeSet;
use std::time::Duration;

use nsq_broker_tests::Cluster;
use nsq_settings::Acks;
use serde_json::{Value, json};

use crate::support::*;

fn start_source() -> Broker {
    // Go nsqd keeps a disconnected consumer's messages until they time out.
    let nsqd = std::env::var_os("GO_NSQD").map_or_else(create_nsqd, Nsqd::new);
    nsqd.with_flag("--msg-timeout=5s").with_flag("--mem-queue-size=100").start()
}

fn start_drain(source: &Broker, destination: &Broker, flags: &str) -> NsqctlProcess {
    let (from, to) = (source.address("HTTP"), destination.address("HTTP"));
    start_command(&format!("nsqctl drain --from {from} --nsqd-http-address {to} {flags}"))
}

/// Creates `channel`, publishes `bodies`, and waits until Go nsqd has copied them to every channel.
fn add_channel(source: &Broker, topic: &str, channel: &str, bodies: &[impl AsRef<[u8]>]) {
    source.create_channel(topic, channel);
    bodies.chunks(3).for_each(|bodies| source.connect().publish_batch(topic, bodies));
    wait_until("the fan-out", || source.count_unfinished(topic, channel) == bodies.len() as u64);
}

#[test]
fn each_backlog_arrives_once_in_its_own_channel_of_a_cluster() {
    let source = start_source();
    add_channel(&source, "t", "behind", &make_bodies(0..450));
    add_channel(&source, "t", "c", &make_bodies(450..460));
    source.create_channel("t", "current");
    source.connect().publish_batch("unread", &make_bodies(0..5));
    source.connect().publish("skipped#ephemeral", "x");
    let cluster = Cluster::start_replicated(create_nsqd(), 2, 2, "t", Default::default());
    let hub = &cluster.hubs[0];
    hub.create_channel("t", "new");

    let output = start_drain(&source, hub, "").wait_for_output();
    let expected = format!(
        "TOPIC   CHANNEL  MOVED  STATE\n\
         t       behind     460\n\
         t       c           10\n\
         t       current      0\n\
         unread  -            5\n\
         moved 475 messages to {}; none are left\n",
        hub.address("HTTP")
    );
    assert_eq!(output, expected);
    hub.create_channel("unread", "first");
    wait_until("the first channel's backlog", || hub.count_unfinished("unread", "first") == 5);
    for (topic, channel, numbers) in [
        ("t", "behind", 0..460),
        ("t", "c", 450..460),
        ("t", "current", 0..0),
        ("t", "new", 0..0),
        ("unread", "first", 0..5),
    ] {
        assert_eq!(consume_all(hub, topic, channel), make_bodies(numbers), "{channel}");
    }
    assert!(start_drain(&source, hub, "").wait_for_output().contains("moved 0 messages"));
}

#[test]
fn leftover_backlog_channel_duplicates_no_message() {
    let (source, destination) = (start_source(), create_nsqd().start());
    source.create_channel("t", "nsqctl_drain");
    add_channel(&source, "t", "c", &make_bodies(0..5));
    let error = start_drain(&source, &destination, "").assert_exit_code(1).read_stderr();
    assert!(error.contains("delete t/nsqctl_drain"), "{error}");
    assert_eq!(source.count_unfinished("t", "c"), 5);
}

#[test]
fn paused_messages_arrive_paused_and_never_reach_the_old_consumers() {
    let (source, destination) = (start_source(), create_nsqd().start());
    add_channel(&source, "a", "c", &["one"]);
    source.post_admin_request("/channel/pause?topic=a&channel=c");
    source.create_channel("b", "c");
    source.post_admin_request("/topic/create?topic=c");
    for topic in ["b", "c"] {
        source.post_admin_request(&format!("/topic/pause?topic={topic}"));
        source.connect().publish(topic, "one");
    }
    let consumer = source.connect().subscribe("b", "c", 1);
    let stderr = start_drain(&source, &destination, "").assert_exit_code(1).read_stderr();
    assert!(stderr.contains("deliver to the 1 consumer of the channel b/c"), "{stderr}");
    assert_eq!(source.fetch_channel_stats("a", "c")["paused"], true);
    drop(consumer);
    wait_until("the disconnect", || source.fetch_channel_stats("b", "c")["client_count"] == 0);

    let output = start_drain(&source, &destination, "-o json").wait_for_output();
    let queues = [("a", Some("c")), ("b", Some("c")), ("c", None)].map(|(topic, channel)| {
        let stats = match channel {
            Some(channel) => destination.fetch_channel_stats(topic, channel),
            None => destination.fetch_topic_stats(topic),
        };
        assert_eq!([&stats["depth"], &stats["paused"]], [&json!(1), &json!(true)], "{topic}");
        json!({ "topic": topic, "channel": channel, "moved": 1, "paused": true })
    });
    let expected = json!({ "drained": true, "queues": queues });
    assert_eq!(serde_json::from_str::<Value>(&output).unwrap(), expected);
}

#[test]
fn drain_waits_for_messages_that_are_in_flight_or_deferred() {
    let (source, destination) = (start_source(), create_nsqd().start());
    add_channel(&source, "t", "c", &["held"]);
    let timeout = json!({ "msg_timeout": 600_000 });
    let mut consumer = source.connect().identify(timeout).subscribe("t", "c", 1);
    let message = consumer.read_message();
    consumer.send_ready(0);

    let interrupted = start_drain(&source, &destination, "");
    wait_until("the progress line", || interrupted.read_stderr().contains("1 in flight"));
    interrupted.send_signal(rustix::process::Signal::INT);
    assert!(interrupted.assert_exit_code(130).read_stdout().contains("run it again"));

    let drain = start_drain(&source, &destination, "");
    source.connect().publish_deferred("t", Duration::from_secs(2), "deferred");
    consumer.requeue(&message, Duration::from_secs(1));
    drain.assert_exit_code(0);
    assert_eq!(consume_all(&destination, "t", "c"), ["deferred", "held"]);
}

#[test]
fn killed_drain_loses_nothing() {
    let (source, destination, bodies) =
        (start_source(), create_nsqd().start(), make_bodies(0..5000));
    source.create_channel("t", "c");
    publish(&source, &bodies);
    destination.create_channel("t", "c");
    let killed = start_drain(&source, &destination, "--consumer-opt max_in_flight,10");
    wait_until("progress", || destination.count_unfinished("t", "c") > 0);
    drop(killed);
    start_drain(&source, &destination, "").assert_exit_code(0);
    let moved = consume_all(&destination, "t", "c");
    assert!(moved.len() <= bodies.len() + 10, "{}", moved.len());
    assert_eq!(BTreeSet::from_iter(moved), BTreeSet::from_iter(bodies));
}

#[test]
fn large_messages_are_split_among_requests_and_rejected_ones_stay_at_the_source() {
    let (source, bodies) = (start_source(), ["a", "b", "c"].map(|text| text.repeat(1 << 20)));
    add_channel(&source, "t", "c", &bodies);
    add_channel(&source, "other", "c", &["omitted"]);
    let strict = create_nsqd().with_flag("--max-msg-size=100").start();
    let stderr = start_drain(&source, &strict, "--topic t").assert_exit_code(2).read_stderr();
    assert!(stderr.contains("from 1 to --max-msg-size (100)"), "{stderr}");

    let destination = create_nsqd().start();
    start_drain(&source, &destination, "--topic t").assert_exit_code(0);
    assert!(consume_all(&destination, "t", "c") == bodies);
    assert_eq!(source.count_unfinished("other", "c"), 1);
}

#[test]
fn wrong_endpoints_are_rejected_before_anything_moves() {
    let (source, cluster) =
        (start_source(), Cluster::start(create_nsqd(), 1, "t", &["c"], Acks::Hub));
    let hub = &cluster.hubs[0];
    for (from, to, flags, code, expected) in [
        (&source, &source, "", 2, "--from is the destination"),
        (hub, &source, "", 1, "belongs to an NsqCluster"),
        (&source, hub, "--topic absent", 3, "the topic absent does not exist"),
    ] {
        let stderr = start_drain(from, to, flags).assert_exit_code(code).read_stderr();
        assert!(stderr.contains(expected), "{stderr}");
    }
    let stderr = start_command("nsqctl relay --topic t").assert_exit_code(2).read_stderr();
    assert!(stderr.contains("would be relayed to itself"), "{stderr}");
}

#[test]
fn enqueue_route_rejects_bad_requests_whole_and_survives_a_kill() {
    let mut broker = create_nsqd().start();
    broker.create_channel("t", "c");
    broker.create_channel("t", "other");
    for (query, body, expected_status) in [
        ("topic=t&channel=c", &b"\0\0\0\x01a\0\0\0\x02b"[..], 400),
        ("topic=t&channel=c", b"\0\0\0\x01a\0\0\0\0", 400),
        ("topic=t&channel=", b"\0\0\0\x01a", 400),
        ("topic=t&channel=c%23ephemeral", b"\0\0\0\x01a", 400),
        ("topic=t&channel=absent", b"\0\0\0\x01a", 404),
        ("topic=absent", b"\0\0\0\x01a", 404),
        ("topic=t&channel=c", b"\0\0\0\x01y\0\0\0\x01z", 200),
    ] {
        let response = broker.http().post(&format!("/messages/enqueue?{query}"), body);
        assert_eq!(response.status, expected_status, "{query}: {}", response.body);
    }
    broker.kill();
    broker.restart();
    assert_eq!(consume_all(&broker, "t", "c"), ["y", "z"]);
    assert_eq!(broker.count_unfinished("t", "other"), 0);
}
