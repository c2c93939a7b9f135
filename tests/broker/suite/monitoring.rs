//! `/stats`, `/metrics` and `/info`.

use std::time::{Duration, Instant};

use nsq_broker_tests::{Broker, Client};
use serde_json::{Value, json};

use crate::support::*;

/// Returns a broker whose channel `c` has messages in every state, and the consumer with one in
/// flight.
fn start_broker_with_traffic() -> (Broker, Client) {
    let broker = create_nsqd().start();
    broker.create_channel("t", "idle");
    publish_each(&broker, "no-channels", &generate_bodies(6));
    let identity = json!({ "client_id": "worker", "hostname": "host", "user_agent": "agent/1" });
    let mut consumer = broker.connect().identify(identity).subscribe("t", "c", 10);
    broker.connect().publish_batch("t", &generate_bodies(20));
    let messages = [(); 10].map(|()| consumer.read_message());
    consumer.send_ready(1);
    messages[..5].iter().for_each(|message| consumer.finish(message));
    messages[5..8].iter().for_each(|message| consumer.requeue(message, HOUR));
    consumer.requeue(&messages[8], Duration::ZERO);
    assert_eq!(consumer.round_trip(), []);
    (broker, consumer)
}

#[test]
fn stats_report_topic_channel_and_client_counters() {
    let (broker, _consumer) = start_broker_with_traffic();
    let topic = json!({ "depth": 0, "message_count": 20, "message_bytes": 280, "paused": false });
    wait_for_fields(topic, || broker.fetch_topic_stats("t"));
    wait_for_fields(json!({ "depth": 6, "channels": [] }), || {
        broker.fetch_topic_stats("no-channels")
    });
    let channel = json!({
        "depth": 11, "in_flight_count": 1, "deferred_count": 3, "message_count": 20,
        "requeue_count": 4, "timeout_count": 0, "client_count": 1, "paused": false,
    });
    wait_for_fields(channel, || broker.fetch_channel_stats("t", "c"));
    let client = json!({
        "client_id": "worker", "hostname": "host", "user_agent": "agent/1", "version": "V2",
        "state": 3, "ready_count": 1, "in_flight_count": 1, "message_count": 10,
        "finish_count": 5, "requeue_count": 4, "tls": false, "snappy": false, "deflate": false,
    });
    wait_for_fields(client, || broker.fetch_channel_stats("t", "c")["clients"][0].clone());

    let stats = broker.http().get("/stats?format=json").assert_ok().json();
    assert_eq!(stats["health"], "OK");
    assert!(stats["version"].as_str().is_some_and(|version| !version.is_empty()));
    assert!(stats["start_time"].is_u64() && stats["topics"][0]["backend_depth"].is_u64());
}

#[test]
fn stats_list_producers() {
    let broker = create_nsqd().start();
    let mut producer = broker.connect().identify(json!({ "client_id": "writer" }));
    producer.publish_batch("t", &["a", "b"]);
    producer.publish("t", "c");
    let expected = json!({ "client_id": "writer", "pub_counts": [{ "topic": "t", "count": 3 }] });
    wait_for_fields(expected, || {
        broker.http().get("/stats?format=json").json()["producers"][0].clone()
    });
}

#[test]
fn stats_can_be_filtered() {
    let (broker, _consumer) = start_broker_with_traffic();
    let fetch_stats =
        |filter| broker.http().get(&format!("/stats?format=json&{filter}")).assert_ok().json();
    let collect_field = |list: &Value, field| -> Vec<_> {
        list.as_array().into_iter().flatten().map(|entry: &Value| entry[field].clone()).collect()
    };
    assert_eq!(collect_field(&fetch_stats("")["topics"], "topic_name"), ["no-channels", "t"]);
    assert_eq!(collect_field(&fetch_stats("topic=t")["topics"], "topic_name"), ["t"]);
    assert_eq!(collect_field(&fetch_stats("topic=none")["topics"], "topic_name"), EMPTY_LIST);
    let fetch_channels = |filter| fetch_stats(filter)["topics"][0]["channels"].clone();
    assert_eq!(collect_field(&fetch_channels("topic=t"), "channel_name"), ["c", "idle"]);
    assert_eq!(collect_field(&fetch_channels("topic=t&channel=idle"), "channel_name"), ["idle"]);

    let channel = &fetch_channels("topic=t&include_clients=false")[0];
    assert_eq!(collect_field(&channel["clients"], "client_id"), EMPTY_LIST);
    assert_eq!(channel["client_count"], 1);
    assert!(fetch_stats("")["memory"].is_object());
    assert_eq!(fetch_stats("include_mem=false")["memory"], Value::Null);
}

#[test]
fn stats_are_text_by_default() {
    let (broker, _consumer) = start_broker_with_traffic();
    broker.post_admin_request("/topic/pause?topic=no-channels");
    let page = broker.http().get("/stats").assert_ok().body;
    let normalized_page = page.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "Health: OK",
        "*P [no-channels ] depth: 6 ",
        "[c ] depth: 11 ",
        "inflt: 1 def: 3 re-q: 4 timeout: 0 msgs: 20 ",
    ] {
        assert!(normalized_page.contains(expected), "{expected:?} is not in:\n{page}");
    }
}

#[test]
fn metrics_report_topic_and_channel_counters() {
    let (broker, _consumer) = start_broker_with_traffic();
    assert_eq!(fetch_metric(&broker, "nsq_topic_depth", &[("topic", "no-channels")]), Some(6.0));
    assert_eq!(fetch_metric(&broker, "nsq_topic_messages_total", &[("topic", "t")]), Some(20.0));
    let labels = [("topic", "t"), ("channel", "c")];
    for (name, value) in
        [("depth", 11), ("in_flight", 1), ("deferred", 3), ("messages_total", 20), ("consumers", 1)]
    {
        assert_eq!(
            fetch_metric(&broker, &format!("nsq_channel_{name}"), &labels),
            Some(value.into()),
            "{name}"
        );
    }
    broker.post_admin_request("/channel/delete?topic=t&channel=c");
    assert_eq!(fetch_metric(&broker, "nsq_channel_depth", &labels), None);
}

#[test]
fn oldest_message_age_covers_queued_and_in_flight_messages() {
    let broker = create_nsqd().start();
    let fetch_channel_metric =
        |name| fetch_metric(&broker, name, &[("topic", "t"), ("channel", "c")]).unwrap();
    let mut consumer = broker.connect().subscribe("t", "c", 0);
    let before = Instant::now();
    publish_each(&broker, "t", &["a", "b"]);
    let published = Instant::now();
    let assert_age = || {
        let min_age = published.elapsed().as_secs_f64();
        let age = fetch_channel_metric("nsq_channel_oldest_message_age_seconds");
        assert!((min_age..before.elapsed().as_secs_f64()).contains(&age), "{age}");
    };
    assert_age();
    consumer.send_ready(2);
    let [first, second] = [(); 2].map(|()| consumer.read_message());
    assert_age();

    consumer.finish(&first);
    consumer.requeue(&second, HOUR);
    assert_eq!(consumer.round_trip(), []);
    assert_eq!(fetch_channel_metric("nsq_channel_oldest_message_age_seconds"), 0.0);
    assert_eq!(fetch_channel_metric("nsq_channel_latency_seconds_count"), 1.0);
    assert!(
        (1e-9..before.elapsed().as_secs_f64())
            .contains(&fetch_channel_metric("nsq_channel_latency_seconds_sum"))
    );
}

#[test]
fn ephemeral_channels_share_series_with_monotonic_counters() {
    let broker = create_nsqd().start();
    let _consumers =
        ["a", "b"].map(|name| broker.connect().subscribe("t", &format!("{name}#ephemeral"), 0));
    publish_each(&broker, "t", &generate_bodies(3));
    let fetch_aggregate =
        |name| fetch_metric(&broker, name, &[("topic", "t"), ("channel", "#ephemeral")]);
    assert_eq!(fetch_aggregate("nsq_channel_messages_total"), Some(6.0));
    broker.post_admin_request("/channel/delete?topic=t&channel=a#ephemeral");
    assert_eq!(fetch_aggregate("nsq_channel_depth"), Some(3.0));
    assert_eq!(fetch_aggregate("nsq_channel_messages_total"), Some(6.0));
}

#[test]
fn rejected_publishes_are_counted_by_reason() {
    let broker = create_nsqd().with_flag("--max-disk-bytes=65536").start();
    assert_ne!(broker.http().post("/pub?topic=t", [b'x'; 100_000]).status, 200);
    let count_rejected =
        |reason| fetch_metric(&broker, "nsq_publishes_refused_total", &[("reason", reason)]);
    assert_eq!((count_rejected("disk_full"), count_rejected("disk_error")), (Some(1.0), Some(0.0)));
}

#[test]
fn info_reports_the_broadcast_address_and_ports() {
    let broker = create_nsqd().with_flag("--broadcast-address=::1").start();
    let response = broker.http().get("/info").assert_ok();
    assert_eq!(response.headers["X-NSQ-Content-Type"], "nsq; version=1.0");
    let info = response.json();
    assert_eq!(info["broadcast_address"], "::1");
    assert_eq!(info["tcp_port"], broker.address("TCP").port());
    assert_eq!(info["http_port"], broker.address("HTTP").port());
    assert!(
        info["version"].is_string() && info["hostname"].is_string() && info["start_time"].is_u64()
    );
}
