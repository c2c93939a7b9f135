//! Pausing, emptying and deleting. The effect of each request must survive SIGKILL.

use nsq_broker_tests::{Broker, wait_until};
use serde_json::{Value, json};

use crate::support::*;

/// Runs `test` twice. Its second argument does nothing the first time, and restarts the broker with
/// SIGKILL the second time.
fn run_with_and_without_sigkill(test: fn(&mut Broker, fn(&mut Broker))) {
    test(&mut create_nsqd().start(), |_| ());
    eprintln!("repeating with SIGKILL");
    test(&mut create_nsqd().start(), Broker::restart);
}

#[test]
fn empty_topics_and_channels_persist() {
    run_with_and_without_sigkill(|broker, maybe_kill| {
        broker.post_admin_request("/topic/create?topic=bare");
        broker.create_channel("t", "created");
        drop(broker.connect().subscribe("t", "subscribed", 0));
        maybe_kill(broker);
        assert_eq!(broker.fetch_topic_stats("bare")["topic_name"], "bare");
        publish_each(broker, "t", &["x"]);
        assert_delivers(broker, "t", "created", &["x"]);
        assert_delivers(broker, "t", "subscribed", &["x"]);
    });
}

#[test]
fn paused_channel_delivers_nothing_until_unpaused() {
    run_with_and_without_sigkill(|broker, maybe_kill| {
        broker.create_channel("t", "paused");
        broker.create_channel("t", "running");
        broker.post_admin_request("/channel/pause?topic=t&channel=paused");
        maybe_kill(broker);
        let mut consumer = broker.connect().subscribe("t", "paused", 10);
        publish_each(broker, "t", &["x"]);
        assert_delivers(broker, "t", "running", &["x"]);
        assert_eq!(consumer.round_trip(), []);
        wait_for_fields(json!({ "paused": true, "depth": 1 }), || {
            broker.fetch_channel_stats("t", "paused")
        });

        broker.post_admin_request("/channel/unpause?topic=t&channel=paused");
        assert_eq!(consumer.read_message().text(), "x");
        maybe_kill(broker);
        assert_eq!(broker.fetch_channel_stats("t", "paused")["paused"], false);
    });
}

#[test]
fn paused_topic_queues_new_messages_instead_of_fanning_out() {
    run_with_and_without_sigkill(|broker, maybe_kill| {
        broker.create_channel("t", "c");
        publish_each(broker, "t", &["before"]);
        wait_for_fields(json!({ "depth": 1 }), || broker.fetch_channel_stats("t", "c"));
        broker.post_admin_request("/topic/pause?topic=t");
        publish_each(broker, "t", &["during"]);
        maybe_kill(broker);
        assert_delivers(broker, "t", "c", &["before"]);
        wait_for_fields(json!({ "paused": true, "depth": 1 }), || broker.fetch_topic_stats("t"));

        broker.create_channel("t", "late");
        let mut consumer = broker.connect().subscribe("t", "c", 10);
        broker.post_admin_request("/topic/unpause?topic=t");
        assert_eq!(consumer.read_message().text(), "during");
        maybe_kill(broker);
        assert_delivers(broker, "t", "late", &["during"]);
    });
}

#[test]
fn emptying_a_channel_drops_queued_in_flight_and_deferred_messages() {
    run_with_and_without_sigkill(|broker, maybe_kill| {
        broker.create_channel("t", "other");
        let mut consumer = broker.connect().subscribe("t", "c", 2);
        let bodies = generate_bodies(5);
        publish_each(broker, "t", &bodies);
        let deferred = consumer.read_message();
        consumer.requeue(&deferred, HOUR);
        let expected = json!({ "depth": 2, "in_flight_count": 2, "deferred_count": 1 });
        wait_for_fields(expected, || broker.fetch_channel_stats("t", "c"));

        broker.post_admin_request("/channel/empty?topic=t&channel=c");
        drop(consumer);
        maybe_kill(broker);
        assert_eq!(broker.count_unfinished("t", "c"), 0);
        assert_delivers(broker, "t", "other", &bodies);
        publish_each(broker, "t", &["new"]);
        assert_delivers(broker, "t", "c", &["new"]);
    });
}

#[test]
fn emptying_a_channel_resets_its_consumers_in_flight_counts() {
    let broker = create_nsqd().start();
    let mut consumer = broker.connect().subscribe("t", "c", 1);
    publish_each(&broker, "t", &["old"]);
    let old = consumer.read_message();
    broker.post_admin_request("/channel/empty?topic=t&channel=c");
    assert_eq!(consumer.call(format!("FIN {}\n", old.id)).summary(), "E_FIN_FAILED");
    publish_each(&broker, "t", &["new"]);
    assert_eq!(consumer.read_message().text(), "new");
}

#[test]
fn emptying_a_topic_drops_its_backlog() {
    run_with_and_without_sigkill(|broker, maybe_kill| {
        publish_each(broker, "t", &["old"]);
        broker.post_admin_request("/topic/empty?topic=t");
        publish_each(broker, "t", &["new"]);
        maybe_kill(broker);
        assert_delivers(broker, "t", "c", &["new"]);
    });
}

#[test]
fn emptying_a_topic_preserves_channel_backlogs() {
    run_with_and_without_sigkill(|broker, maybe_kill| {
        broker.create_channel("t", "c");
        publish_each(broker, "t", &["fanned out"]);
        wait_for_fields(json!({ "depth": 1 }), || broker.fetch_channel_stats("t", "c"));
        broker.post_admin_request("/topic/pause?topic=t");
        publish_each(broker, "t", &["published while paused"]);
        broker.post_admin_request("/topic/empty?topic=t");
        broker.post_admin_request("/topic/unpause?topic=t");
        publish_each(broker, "t", &["new"]);
        maybe_kill(broker);
        assert_delivers(broker, "t", "c", &["fanned out", "new"]);
    });
}

#[test]
fn deleting_a_channel_closes_its_consumers_and_drops_its_messages() {
    run_with_and_without_sigkill(|broker, maybe_kill| {
        broker.create_channel("t", "other");
        let mut consumer = broker.connect().subscribe("t", "c", 0);
        assert_eq!(consumer.round_trip(), []);
        publish_each(broker, "t", &["old"]);
        wait_for_fields(json!({ "depth": 1 }), || broker.fetch_channel_stats("t", "c"));
        broker.post_admin_request("/channel/delete?topic=t&channel=c");
        assert_eq!(consumer.read_frame(), None);
        maybe_kill(broker);
        assert_eq!(broker.fetch_channel_stats("t", "c"), Value::Null);

        broker.create_channel("t", "c");
        maybe_kill(broker);
        assert_delivers(broker, "t", "c", EMPTY_LIST);
        assert_delivers(broker, "t", "other", &["old"]);
    });
}

#[test]
fn deleting_a_topic_closes_its_consumers_and_removes_its_files() {
    run_with_and_without_sigkill(|broker, maybe_kill| {
        let mut consumer = broker.connect().subscribe("t", "c", 0);
        assert_eq!(consumer.round_trip(), []);
        publish_each(broker, "t", &["an old message"]);
        broker.post_admin_request("/topic/delete?topic=t");
        assert_eq!(consumer.read_frame(), None);
        maybe_kill(broker);
        assert_eq!(broker.fetch_topic_stats("t"), Value::Null);
        wait_until("the topic's files to be deleted", || {
            find_stored_text(broker, "an old message").is_none()
        });

        publish_each(broker, "t", &["new"]);
        maybe_kill(broker);
        assert_eq!(broker.fetch_channel_stats("t", "c"), Value::Null);
        assert_delivers(broker, "t", "c", &["new"]);
    });
}

#[test]
fn producer_connection_survives_topic_deletion() {
    let broker = create_nsqd().start();
    let mut producer = broker.connect();
    producer.publish("t", "old");
    broker.post_admin_request("/topic/delete?topic=t");
    producer.publish("t", "new");
    assert_delivers(&broker, "t", "c", &["new"]);
}

#[test]
fn requests_with_an_origin_header_cannot_administer_or_publish() {
    for nsqd in [create_nsqd(), create_nsqd().with_flag("--allow-remote-admin")] {
        let broker = nsqd.start();
        broker.create_channel("t", "c");
        publish_each(&broker, "t", &["x"]);
        let browser = broker.http().with_header("Origin", "http://page.example");
        let mut paths = vec!["/pub".to_owned(), "/mpub".to_owned()];
        for action in ["create", "unpause", "pause", "empty", "delete"] {
            paths.extend(["channel", "topic"].map(|kind| format!("/{kind}/{action}")));
        }
        for path in paths {
            assert_eq!(
                browser.post(&format!("{path}?topic=t&channel=c"), "y").status,
                403,
                "{path}"
            );
        }
        assert_eq!(browser.request("PUT", "/config/log_level", "debug").status, 403);
        assert_delivers(&broker, "t", "c", &["x"]);
    }
}
