//! `--standalone`, with its lookup API.

use std::net::{IpAddr, SocketAddr};

use nsq_broker_tests::{Broker, Client, HttpClient, Nsqd, wait_for};
use serde_json::{Value, json};

use crate::support::*;

fn start_standalone(nsqd: Nsqd) -> (Broker, HttpClient) {
    let broker = nsqd
        .with_flag("--standalone")
        .with_flag("--lookup-address=127.0.0.1:0")
        .with_flag("--ui-address=127.0.0.1:0")
        .start();
    let lookup = HttpClient::new(broker.address("LOOKUP"));
    (broker, lookup)
}

fn wait_for_first_producer(lookup: &HttpClient) -> Value {
    wait_for("the topic to be listed", || {
        lookup.get("/lookup?topic=t").json()["producers"].get(0).cloned()
    })
}

#[test]
fn consumer_finds_the_broker_through_lookup() {
    let (broker, lookup) = start_standalone(create_nsqd());
    assert_eq!(lookup.get("/ping").assert_ok().body, "OK");
    let missing = lookup.get("/lookup?topic=t");
    assert_eq!((missing.status, missing.json()), (404, json!({ "message": "TOPIC_NOT_FOUND" })));

    publish_each(&broker, "t", &["x"]);
    let producer = wait_for_first_producer(&lookup);
    assert_eq!(lookup.get("/lookup?topic=t").headers["X-NSQ-Content-Type"], "nsq; version=1.0");
    assert_eq!(producer["http_port"], broker.address("HTTP").port());
    let host: IpAddr = producer["broadcast_address"].as_str().unwrap().parse().unwrap();
    assert!(host.is_loopback(), "{host}");
    let address = SocketAddr::new(host, producer["tcp_port"].as_u64().unwrap() as u16);
    assert_eq!(Client::connect(address).subscribe("t", "c", 1).read_message().text(), "x");

    wait_for_fields(json!({ "channels": ["c"] }), || lookup.get("/channels?topic=t").json());
    assert_eq!(lookup.get("/topics").json(), json!({ "topics": ["t"] }));
    assert_eq!(lookup.get("/nodes").json()["producers"][0]["topics"], json!(["t"]));
}

#[test]
fn lookup_admin_requests_apply_to_the_broker() {
    let (broker, lookup) = start_standalone(create_nsqd());
    lookup.post("/channel/create?topic=t&channel=c", "").assert_ok();
    assert_eq!(broker.fetch_channel_stats("t", "c")["channel_name"], "c");

    let node = broker.address("HTTP");
    lookup.post(&format!("/topic/tombstone?topic=t&node={node}"), "").assert_ok();
    wait_for_fields(json!({ "producers": [] }), || lookup.get("/lookup?topic=t").json());

    let browser =
        HttpClient::new(broker.address("LOOKUP")).with_header("Origin", "http://page.example");
    assert_eq!(browser.post("/topic/delete?topic=t", "").status, 403);
}

#[test]
fn lookup_deletions_keep_messages() {
    let (broker, lookup) = start_standalone(create_nsqd());
    broker.create_channel("t", "c");
    publish_each(&broker, "t", &generate_bodies(3));
    lookup.post("/channel/delete?topic=t&channel=c", "").assert_ok();
    lookup.post("/topic/delete?topic=t", "").assert_ok();
    assert_eq!(lookup.get("/lookup?topic=t").json()["producers"], json!([]));
    assert_eq!(broker.count_unfinished("t", "c"), 3);
    assert_delivers(&broker, "t", "c", &generate_bodies(3));
}

#[test]
fn nsqadmin_sequence_deletes_on_lookup_and_then_on_the_broker() {
    let (broker, lookup) = start_standalone(create_nsqd());
    broker.create_channel("t", "c");
    for target in ["/channel/delete?topic=t&channel=c", "/topic/delete?topic=t"] {
        assert_eq!(wait_for_first_producer(&lookup)["http_port"], broker.address("HTTP").port());
        lookup.post(target, "").assert_ok();
        broker.post_admin_request(target);
        assert_eq!(lookup.get("/channels?topic=t").json(), json!({ "channels": [] }));
    }
    assert_eq!(lookup.get("/lookup?topic=t").status, 404);
    assert_eq!(lookup.post("/channel/delete?topic=t&channel=c", "").status, 404);
    lookup.post("/topic/delete?topic=t", "").assert_ok();

    publish_each(&broker, "t", &["x"]);
    assert!(lookup.get("/lookup?topic=t").json()["producers"][0].is_object());
}

#[test]
fn lookup_lists_an_ipv6_broadcast_address() {
    let (broker, lookup) = start_standalone(create_nsqd().with_flag("--broadcast-address=::1"));
    publish_each(&broker, "t", &["x"]);
    assert_eq!(wait_for_first_producer(&lookup)["broadcast_address"], "::1");

    let port = broker.address("HTTP").port();
    lookup.post(&format!("/topic/tombstone?topic=t&node=%5B::1%5D:{port}"), "").assert_ok();
    wait_for_fields(json!({ "producers": [] }), || lookup.get("/lookup?topic=t").json());
}

#[test]
fn forced_promotion_requires_admin_access_valid_parameters_and_a_shard() {
    let (_broker, lookup) = start_standalone(create_nsqd());
    assert_eq!(
        lookup.get("/shards").assert_ok().json(),
        json!({ "shards": [], "are_records_lost": false })
    );
    for (query, expected) in [
        ("shard=0&hub=1", "version: this parameter is required"),
        ("shard=-1&hub=1&version=2", "shard: expected an unsigned integer"),
        ("shard=0&hub=1&version=2", "shard 0 has never started"),
    ] {
        let response = lookup.post(&format!("/shard/promote?{query}"), "");
        assert!(response.status == 400 && response.body.contains(expected), "{}", response.body);
    }
    let browser = lookup.with_header("Origin", "http://page.example");
    assert_eq!(browser.post("/shard/promote?shard=0&hub=1&version=2", "").status, 403);
}
