//! Deleting, dead-lettering and retrying single messages, and what their dead letters record.

use std::time::Duration;

use nsq_broker_tests::wait_for;
use nsq_peer::{AdminRequest, AdminResponse};

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

#[track_caller]
fn post_edit(broker: &Broker, action: &str, query: &str) -> Value {
    broker.http().post(&format!("/messages/{action}?{query}"), "").assert_ok().json()
}

/// Waits until the dead-letter topic of `t/c` has the message that a consumer saw as `id`.
#[track_caller]
fn wait_for_origin(broker: &Broker, id: &str) -> Value {
    wait_for("the dead letter", || {
        let response = broker.http().get(&format!("/messages?topic=t.c.dead&id={id}"));
        response.json().pointer("/messages/0/origin").cloned()
    })
}

#[test]
fn edits_unblock_a_key_and_survive_sigkill() {
    let settings = "ordering: {key: /key}, deadLetter: {}";
    let mut broker = ManifestBroker::start(format_topic_manifests("", &[("c", settings)]));
    broker.publish(&generate_keyed_bodies(0..5, 1));
    let mut consumer = broker.subscribe("c", 10);
    let poison = consumer.read_message();
    consumer.requeue(&poison, HOUR);
    assert_eq!(consumer.round_trip(), []);
    let [blocker] = broker.browse("topic=t&channel=c&state=deferred").try_into().unwrap();
    assert_eq!((&blocker["id"], &blocker["blocking"]), (&json!(poison.id), &json!(true)));
    let delay =
        blocker["deferred_until"].as_i64().unwrap() - blocker["timestamp"].as_i64().unwrap();
    assert!((3599..3900).contains(&(delay / 1_000_000_000)), "{blocker}");

    let all = "topic=t&channel=c&from=Beginning";
    assert_eq!(post_edit(&broker, "retry", all), json!({ "retried": 1, "skipped": 4 }));
    let retried = consumer.read_message();
    assert_eq!((&retried.id, retried.attempts), (&poison.id, 2));
    let response =
        post_edit(&broker, "dead-letter", &format!("topic=t&channel=c&id={}", poison.id));
    assert_eq!(response, json!({ "dead_lettered": 1, "skipped": 0 }));
    assert_eq!(parse_sequence_number(&consumer.read_message()), 1);
    let states = broker.browse("topic=t").into_iter().map(|mut message| message["state"].take());
    assert!(states.filter(|state| state != "dead_letter").eq([
        "in_flight",
        "waiting",
        "waiting",
        "waiting"
    ]));
    assert_eq!(post_edit(&broker, "delete", "topic=t&key=/n&matches=1%7C3")["deleted"], 2);
    broker.wait_for_metric("nsq_channel_deleted_total", 2);
    broker.wait_for_metric("nsq_channel_retried_total", 1);

    broker.restart();
    let remaining = broker.subscribe("c", 10).consume(2);
    assert!(remaining.iter().map(parse_sequence_number).eq([2, 4]));
    broker.wait_until_finished("t", "c");
    assert_eq!(wait_for_origin(&broker, &poison.id)["cause"], "administrator");
}

#[test]
fn delete_cancels_a_delayed_message_in_one_channel_or_in_all() {
    let mut broker = ManifestBroker::start(format_topic_manifests("", &[("c", ""), ("d", "")]));
    ["a", "b", "c"].iter().for_each(|body| broker.connect().publish_deferred("t", HOUR, body));
    assert_eq!(post_edit(&broker, "delete", "topic=t&equals=a")["deleted"], 1);
    assert_eq!(post_edit(&broker, "delete", "topic=t&channel=c&equals=b")["deleted"], 1);
    broker.restart();
    assert_eq!(post_edit(&broker, "delete", "topic=t&equals=a")["deleted"], 0);
    assert_eq!(post_edit(&broker, "retry", "topic=t&state=deferred")["retried"], 2);
    assert_delivers(&broker, "t", "c", &["c"]);
    assert_delivers(&broker, "t", "d", &["b", "c"]);
}

#[test]
fn invalid_edit_changes_nothing() {
    let broker = ManifestBroker::start(format_topic_manifests("", &[("c", "")]));
    broker.publish(&["a"]);
    for (target, expected_status, expected_text) in [
        ("delete?topic=t&channel=c", 400, "select the messages"),
        ("delete?topic=t&matches=", 400, "select the messages"),
        ("delete?topic=t&chanel=c&equals=a", 400, "chanel"),
        ("delete?topic=t&state=gone", 400, "in_flight"),
        ("delete?topic=t&channel=other&equals=a", 404, "CHANNEL_NOT_FOUND"),
        ("dead-letter?topic=t&equals=a", 400, "MISSING_ARG_CHANNEL"),
        ("dead-letter?topic=t&channel=c&equals=a", 400, "no deadLetter setting"),
    ] {
        let Response { status, body, .. } = broker.http().post(&format!("/messages/{target}"), "");
        assert!(
            status == expected_status && body.contains(expected_text),
            "{target}: {status} {body}"
        );
    }
    let browser = broker.http().with_header("Origin", "http://page.example");
    assert_eq!(browser.post("/messages/delete?topic=t&equals=a", "").status, 403);
    assert_eq!(broker.browse_bodies("topic=t"), ["a"]);
}

#[test]
fn edits_at_a_sidecar_and_read_dead_letters_survive_a_failover() {
    let channel = json!({ "ordering": { "key": "/key" }, "deadLetter": { "maxAttempts": 1 } });
    let mut cluster = start_cluster_with_home(create_nsqd(), 2, None, channel);
    let sidecar = cluster.start_linked_sidecar("pod");
    sidecar.connect().publish_batch("t", &generate_keyed_bodies(0..5, 1));
    let mut consumer =
        sidecar.connect().identify(json!({ "client_id": "worker" })).subscribe("t", "c", 10);
    let [redriven, archived] = [(); 2].map(|()| {
        let message = consumer.read_message();
        consumer.requeue(&message, Duration::ZERO);
        message
    });
    let origin = wait_for_origin(&cluster.hubs[0], &archived.id);
    let actual = [&origin["cause"], &origin["client"]["client_id"], &origin["client"]["broker"]];
    assert_eq!(actual, ["requeued", "worker", "pod"]);
    cluster.hubs[0].connect().subscribe("t.c.dead", "archive", 10).consume(2);
    cluster.hubs[0].wait_until_finished("t.c.dead", "archive");
    let redrive = "/channel/redrive?topic=t&channel=c";
    let response = cluster.hubs[0].http().post(&format!("{redrive}&id={}", redriven.id), "");
    assert_eq!(response.assert_ok().json()["redriven"], 1);

    let in_flight = consumer.read_message();
    for query in ["key=/n&equals=3".to_owned(), format!("id={}", in_flight.id)] {
        assert_eq!(
            post_edit(&cluster.hubs[0], "delete", &format!("topic=t&{query}"))["deleted"],
            1
        );
    }
    cluster.hubs[0].wipe();
    drop(sidecar);
    let (topic, channel) = ("t".to_owned(), "c".to_owned());
    let request = AdminRequest::Redrive { topic, channel, id: None };
    let response = wait_for("the failover", || {
        cluster.send_shard_request(&cluster.hubs[1], 0, request.clone()).ok()
    });
    std::assert_matches!(response, AdminResponse::Redriven(1));
    let mut consumer = cluster.hubs[1].connect().subscribe("t", "c", 10);
    assert!(consumer.consume(3).iter().map(parse_sequence_number).eq([4, 0, 1]));
    assert_eq!(consumer.round_trip(), []);
}
