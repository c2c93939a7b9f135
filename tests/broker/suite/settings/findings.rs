//! `/findings` of a lone broker, and the statistics that a cluster's findings need.

use std::time::Duration;

use nsq_broker_tests::{HttpClient, wait_for};
use nsq_net::Role;

use super::*;
use crate::import::unpack_sample;

fn fetch_findings(broker: &Broker, query: &str) -> Vec<Value> {
    let response = broker.http().get(&format!("/findings?{query}")).assert_ok().json();
    response["findings"].as_array().unwrap().clone()
}

fn list_codes(broker: &Broker, query: &str) -> Vec<Value> {
    fetch_findings(broker, query).iter().map(|finding| finding["code"].clone()).collect()
}

/// Waits for a finding with `code` whose problem contains each of `fragments`.
#[track_caller]
fn wait_for_finding(broker: &Broker, code: &str, fragments: &[&str]) -> Value {
    wait_for(&format!("{code} with {fragments:?}"), || {
        fetch_findings(broker, "").into_iter().find(|finding| {
            let problem = finding["problem"].as_str().unwrap();
            finding["code"] == code && fragments.iter().all(|fragment| problem.contains(fragment))
        })
    })
}

#[test]
fn blocked_key_is_reported_until_its_message_is_deleted() {
    for (ordering, subject) in [("{key: /key}", r#"the key "0""#), ("{}", "the ordered channel")] {
        let settings = format!("ordering: {ordering}");
        let broker = ManifestBroker::start(format_topic_manifests("", &[("c", &settings)]));
        broker.publish(&generate_keyed_bodies(0..301, 1));
        let mut consumer = broker.subscribe("c", 10);
        let message = consumer.read_message();
        assert!(fetch_findings(&broker, "").is_empty());
        consumer.requeue(&message, Duration::from_mins(30));
        let fragments = [subject, &message.id, "s old", "1 failed attempt", "300 messages behind"];
        assert_eq!(wait_for_finding(&broker, "KeyBlocked", &fragments)["severity"], "warning");

        // A request from a browser's page has no admin access.
        let public = broker.http().with_header("Origin", "http://other.test").get("/findings");
        assert!(
            public.body.contains(&message.id) && !public.body.contains("the key"),
            "{}",
            public.body
        );

        broker.post_admin_request(&format!("/messages/delete?topic=t&channel=c&id={}", message.id));
        consumer.consume(300);
        assert!(fetch_findings(&broker, "").is_empty());
    }
}

#[test]
fn full_disk_is_reported_until_space_is_freed() {
    let broker = create_nsqd().with_flag("--max-disk-bytes=2097152").start();
    broker.create_channel("t", "c");
    publish_each(&broker, "small", &["x"]);
    let bodies = generate_large_bodies(3000);
    let mut producer = broker.connect();
    bodies[..1400].chunks(50).for_each(|batch| producer.publish_batch("t", batch));
    assert!(!list_codes(&broker, "").contains(&json!("DiskFull")));
    publish_until_rejected(&mut producer, "t", &bodies);
    let fragments =
        ["MiB of 2.0 MiB", "rejects publishes to t;", "largest topics: t 1.6 MiB, small "];
    wait_for_finding(&broker, "DiskFull", &fragments);

    broker.post_admin_request("/channel/empty?topic=t&channel=c");
    wait_until("the disk has space", || list_codes(&broker, "topic=t") == ["NoConsumer"]);
}

#[test]
fn topic_at_its_limits_is_reported_until_its_channel_is_emptied() {
    let broker =
        ManifestBroker::start(format_topic_manifests("limits: {maxSize: 1}", &[("c", "")]));
    publish_until_rejected(&mut broker.connect(), "t", &generate_keyed_bodies(0..2, 1));
    wait_for_finding(&broker, "TopicFull", &["one of its channels is at its limits.maxSize"]);

    broker.post_admin_request("/channel/empty?topic=t&channel=c");
    wait_until("the channel has space", || list_codes(&broker, "topic=t") == ["NoConsumer"]);
}

#[test]
fn topic_that_is_paused_or_has_no_channel_is_reported_with_its_count() {
    let broker = create_standalone_nsqd().start();
    broker.connect().publish_batch("lonely", &generate_bodies(7));
    broker.create_channel("t", "c");
    broker.post_admin_request("/topic/pause?topic=t");
    broker.connect().publish_batch("t", &generate_bodies(5000));
    wait_for_finding(&broker, "NoChannel", &["lonely", "7 messages"]);
    wait_for_finding(&broker, "TopicPaused", &["5000 messages"]);

    let response = HttpClient::new(broker.address("UI")).get("/api/findings?topic=t").json();
    let expected = format!("nsqctl unpause t --nsqd-http-address {}", broker.address("HTTP"));
    assert_eq!(response["findings"][0]["command"], expected);
    assert_eq!(response["findings"][1]["severity"], "note");
    assert_eq!(list_codes(&broker, "topic=t"), ["TopicPaused", "NoConsumer"]);
}

fn connect_hung_consumer(broker: &Broker) -> Client {
    let identity = json!({ "client_id": "worker-7", "hostname": "node-3", "msg_timeout": 1000 });
    broker.connect().identify(identity).subscribe("t", "c", 100)
}

#[test]
fn hung_consumer_is_named_across_its_timeouts() {
    let broker = create_nsqd().start();
    let _consumer = connect_hung_consumer(&broker);
    broker.connect().publish_batch("t", &generate_bodies(40));
    let first = wait_for_finding(&broker, "ConsumerHung", &["worker-7", "node-3", "40 of the 40"]);
    let count_timeouts = || broker.fetch_channel_stats("t", "c")["timeout_count"].as_u64();
    let timeout_count = count_timeouts();
    wait_until("the messages time out", || count_timeouts() > timeout_count);
    assert_eq!(fetch_findings(&broker, "")[0]["since"], first["since"]);
}

#[test]
fn sidecar_reports_a_consumer_that_is_hung_on_prefetched_messages() {
    let cluster = start_cluster(1, json!({}), json!({}));
    let sidecar = cluster.start_linked_sidecar("app");
    let _consumer = connect_hung_consumer(&sidecar);
    publish_each(&cluster.hubs[0], "t", &["x"]);
    cluster.wait_for_report(&sidecar, Role::Sidecar, |report| {
        let mut channels = report.topics.iter().flat_map(|topic| &topic.channels);
        channels.any(|channel| {
            channel.hung_consumers.iter().any(|consumer| consumer.client_id == "worker-7")
        })
    });
    assert_eq!(sidecar.http().get("/findings").status, 404);
}

#[test]
fn slow_consumer_has_one_reason_whether_or_not_it_has_just_finished_a_message() {
    // The sample's messages are old, so their channel lags at once.
    let broker = create_nsqd().start_with_data(unpack_sample);
    let mut consumer = broker.connect().subscribe("orders", "billing", 1);
    wait_until("the history has a sample", || {
        let (message, mut has_history) = (consumer.read_message(), false);
        for _ in 0..2 {
            let mut findings = fetch_findings(&broker, "topic=orders");
            findings.retain(|finding| finding["channel"] == "billing");
            assert!(findings.len() == 1 && findings[0]["code"] == "ConsumersSlow", "{findings:?}");
            has_history = findings[0]["problem"].as_str().unwrap().contains("consumers finished");
            std::thread::sleep(Duration::from_millis(100));
        }
        consumer.finish(&message);
        has_history
    });
}

#[test]
fn channels_that_share_a_dead_letter_topic_count_their_own() {
    let shared = "deadLetter: {maxAttempts: 1, topic: dead}";
    let channels = [("a", shared), ("b", shared), ("c", "deadLetter: {maxAttempts: 1}")];
    let mut broker = ManifestBroker::start(format_topic_manifests("", &channels));
    broker.publish(&generate_bodies(5));
    for (channel, count) in [("a", 2), ("b", 5), ("c", 1)] {
        broker.post_admin_request(&format!(
            "/messages/dead-letter?topic=t&channel={channel}&state=waiting&limit={count}"
        ));
    }
    let wait_for_counts = |broker: &Broker, [a, b, c]: [u64; 3]| {
        wait_for_fields(json!({ "a": a, "b": b, "c": c }), || {
            let overview = HttpClient::new(broker.address("UI")).get("/api/overview").json();
            let channels = overview["topics"]["t"]["channels"].as_object().unwrap().iter();
            channels
                .map(|(name, channel)| (name.clone(), channel["dead_letters"].clone()))
                .collect()
        });
    };
    wait_for_counts(&broker, [2, 5, 1]);
    broker.terminate();
    broker.restart();
    wait_for_finding(&broker, "DeadLetters", &["t/a has 2 dead letters in dead"]);
    broker.post_admin_request("/channel/redrive?topic=t&channel=a");
    wait_for_counts(&broker, [0, 5, 1]);
    broker.connect().subscribe("dead", "reader", 10).consume(5);
    wait_for_counts(&broker, [0, 0, 1]);
}
