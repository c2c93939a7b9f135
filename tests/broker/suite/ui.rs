//! Access control of the admin UI. `tests/monitoring` tests its pages in a browser.

use nsq_broker_tests::{Broker, Cluster, HttpClient};
use nsq_catalog::{Action, Change};
use nsq_net::Role;
use nsq_peer::{AdminRequest, AdminResponse};
use nsq_settings::Acks;

use crate::support::*;

const EMPTY_TOPIC_TARGET: &str = "/api/change?action=empty&topic=t";

fn start_standalone() -> Broker {
    let nsqd = create_nsqd()
        .with_flag("--lookup-address=127.0.0.1:0")
        .with_flag("--ui-address=127.0.0.1:0");
    let broker = nsqd.with_flag("--standalone").start();
    publish_each(&broker, "t", &["x"]);
    broker
}

#[test]
fn cross_origin_requests_and_foreign_hosts_are_rejected() {
    let broker = start_standalone();
    let address = broker.address("UI");
    for (name, value) in [
        ("Origin", "http://other.test"),
        ("Origin", "http://127.0.0.1:1"),
        ("Origin", "null"),
        ("Host", "other.test:4171"),
        ("Host", "localhost.other.test"),
        ("Sec-Fetch-Site", "cross-site"),
        ("Sec-Fetch-Site", "same-site"),
    ] {
        let ui = HttpClient::new(address).with_header(name, value);
        assert_eq!(ui.post(EMPTY_TOPIC_TARGET, "").status, 403, "{name}: {value}");
        assert_eq!(ui.get("/api/messages?topic=t").status, 403, "{name}: {value}");
    }
    assert_eq!(broker.fetch_topic_stats("t")["depth"], 1);

    HttpClient::new(address).with_header("Host", "localhost:9000").get("/api/overview").assert_ok();
    HttpClient::new(address)
        .with_header("Origin", &format!("http://{address}"))
        .post(EMPTY_TOPIC_TARGET, "")
        .assert_ok();
    assert_eq!(broker.fetch_topic_stats("t")["depth"], 0);
}

#[test]
fn invalid_change_is_rejected_and_not_applied_to_the_topic() {
    let broker = start_standalone();
    let ui = HttpClient::new(broker.address("UI"));
    for query in ["action=empty&topic=t&channel=", "action=wipe&topic=t", "action=create&topic=a/b"]
    {
        assert_eq!(ui.post(&format!("/api/change?{query}"), "").status, 400, "{query}");
    }
    assert_eq!(ui.get(EMPTY_TOPIC_TARGET).status, 405);
    assert_eq!(broker.fetch_topic_stats("t")["depth"], 1);
}

#[test]
fn sidecar_lists_its_clients_and_rejects_other_admin_requests() {
    let cluster = Cluster::start(create_nsqd(), 1, "t", &["c"], Acks::Local);
    let sidecar = cluster.start_linked_sidecar("app");
    let _consumer = sidecar.connect().subscribe("t", "c", 0);
    let send_to_sidecar = |request| cluster.send_admin_request(&sidecar, Role::Sidecar, request);
    let Ok(AdminResponse::Clients(clients)) =
        send_to_sidecar(AdminRequest::Clients { topic: "t".into() })
    else {
        panic!("expected AdminResponse::Clients")
    };
    assert_eq!(Vec::from_iter(clients.iter().map(|client| client.channel.as_deref())), [Some("c")]);
    let pause =
        AdminRequest::Change(Change { action: Action::Pause, topic: "t".into(), channel: None });
    assert!(send_to_sidecar(pause.clone()).is_err());
    assert!(cluster.send_admin_request(&cluster.hubs[0], Role::Hub, pause).is_ok());
}
