//! Pins the JSON names of the control frames, which released brokers send and expect.

use nsq_peer::{FromBroker, ToBroker};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

fn assert_round_trip<T: DeserializeOwned + Serialize>(expected: Value) {
    let decoded: T = serde_json::from_value(expected.clone()).unwrap();
    assert_eq!(serde_json::to_value(decoded).unwrap(), expected);
}

#[test]
fn frames_to_a_broker_keep_their_names() {
    for frame in [
        json!({ "Declare": { "revision": 1, "hubs": 2, "topics": {} } }),
        json!({ "Tombstone": { "topic": "t" } }),
        json!({ "Admit": {
            "everyone": true,
            "namespaces": ["shop"],
            "added": ["10.0.0.1"],
            "removed": ["10.0.0.2"],
            "is_whole": true,
        } }),
    ] {
        assert_round_trip::<ToBroker>(frame);
    }
}

#[test]
fn admin_requests_keep_their_names() {
    let actions =
        json!(["Create", "Delete", "Empty", "Pause", "Unpause", { "Rewind": { "to": 1 } }]);
    let changes = (actions.as_array().unwrap().iter())
        .map(|action| json!({ "Change": { "action": action, "topic": "t", "channel": "c" } }));
    for request in changes.chain([
        json!({ "Redrive": { "topic": "t", "channel": "c", "id": 1 } }),
        json!({ "Clients": { "topic": "t" } }),
        json!({ "Browse": {
            "topic": "t", "channel": "c", "id": 1, "from": 2, "to": 3,
            "conditions": [{ "equals": "x" }], "limit": 4, "start": [5, 6, 7],
        } }),
    ]) {
        assert_round_trip::<ToBroker>(json!({ "Call": { "number": 1, "call": request } }));
    }
}

#[test]
fn admin_responses_keep_their_names() {
    let origin = json!({ "topic": "t", "channel": "c", "id": "1", "timestamp": 2, "attempts": 3 });
    let message = json!({
        "id": "4", "timestamp": 5, "attempts": 6, "body": "a", "body_base64": "YQ==",
        "origin": origin,
    });
    let client = json!({
        "channel": "c", "client_id": "a", "hostname": "b", "user_agent": "d",
        "address": "10.0.0.1:1", "connected": 1, "tls": true, "ready": 2, "in_flight": 3,
        "finished": 4, "requeued": 5, "published": 6,
    });
    for outcome in [
        json!({ "Ok": "Done" }),
        json!({ "Ok": { "Redriven": 1 } }),
        json!({ "Ok": { "Page": { "messages": [message], "next": [1, 2, 3] } } }),
        json!({ "Ok": { "Clients": [client] } }),
        json!({ "Err": "TopicNotFound" }),
        json!({ "Err": "ChannelNotFound" }),
        json!({ "Err": "Declared" }),
        json!({ "Err": { "Invalid": "cause" } }),
        json!({ "Err": { "Unavailable": "cause" } }),
    ] {
        assert_round_trip::<FromBroker>(json!({ "Answered": { "number": 1, "outcome": outcome } }));
    }
}

#[test]
fn reports_keep_their_names() {
    let channel = json!({
        "name": "c", "depth": 1, "in_flight": 2, "deferred": 3, "consumers": 4, "orphaned": true,
        "paused": true, "oldest": 5, "finished": 6, "requeued": 7, "timed_out": 8,
    });
    let topic = json!({
        "name": "t", "tombstoned": true, "depth": 1, "unmoved": 2, "paused": true, "oldest": 3,
        "published": 4, "channels": [channel],
    });
    assert_round_trip::<FromBroker>(json!("Unchanged"));
    assert_round_trip::<FromBroker>(json!({ "Report": {
        "name": "hub-0", "is_hub": true, "tcp_port": 1, "http_port": 2, "revision": 3,
        "leaving": true, "unfinished": 4, "disk_used": 5, "disk_limit": 6, "fault": "cause",
        "topics": [topic],
    } }));
}
