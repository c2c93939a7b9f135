//! Rights by ServiceAccount on a hub's TCP and HTTP ports. Each pod is a source address on loopback.

mod fixture;
mod links;
mod ownership;
mod quotas;
mod sidecars;

use nsq_broker_tests::{Frame, wait_until, wire};
use serde_json::json;

use crate::support::*;
use fixture::*;

#[test]
fn tcp_port_allows_exactly_the_listed_pods() {
    let cluster = start_cluster();
    let hub = &cluster.hubs[0];
    let mut ephemeral = connect(AUDITOR, hub).subscribe("payments", "tail#ephemeral", 1);
    connect(CHECKOUT, hub).publish("payments", "allowed");
    assert_eq!(ephemeral.consume(1)[0].text(), "allowed");

    let batch = wire::encode_command("MPUB payments", wire::encode_batch(&["x"]));
    let publish = |line| wire::encode_command(line, "x");
    for (pod, command, field) in [
        (SHOP, publish("PUB payments"), "spec.access.publishers"),
        (SHOP, publish("DPUB payments 1"), "spec.access.publishers"),
        (BILLING, batch, "spec.access.publishers"),
        (PAYMENTS_DEFAULT, publish("PUB payments"), "spec.access.publishers"),
        (SHOP, publish("PUB payments.billing.dead"), "spec.access.publishers"),
        (SHOP, "SUB payments spy\n".into(), "spec.access.consumers"),
        (SHOP, "SUB payments spy#ephemeral\n".into(), "spec.access.consumers"),
        (CHECKOUT, "SUB payments spy\n".into(), "spec.access.consumers"),
        (AUDITOR, "SUB payments billing\n".into(), "its Channel is in the namespace finance"),
        (AUDITOR, "SUB payments.billing.dead spy\n".into(), "spec.access.consumers"),
    ] {
        // An allowed publish first, so that the connection has a cached decision.
        let mut client = connect(pod, hub);
        client.publish("public", "x");
        assert_unauthorized(client.call(command), &[pod.identity, field]);
        assert_eq!(client.read_frame(), None);
    }
    assert!(hub.fetch_channel_stats("payments", "spy").is_null());
    assert_eq!([count_denials(hub, "publish"), count_denials(hub, "subscribe")], [5.0, 5.0]);
    let log_line = "shop/web may not publish to the topic payments:";
    assert_eq!(hub.read_log().matches(log_line).count(), 1, "a repeated denial is logged once");

    let mut consumer = connect(BILLING, hub).subscribe("payments", "billing", 10);
    assert_eq!(consumer.consume(1)[0].text(), "allowed");
    assert_eq!(consumer.round_trip(), []);
}

#[test]
fn http_port_allows_exactly_the_listed_pods_and_no_administration() {
    let cluster = start_cluster();
    let hub = &cluster.hubs[0];
    for (allowed, target, field) in [
        (CHECKOUT, "/pub?topic=payments", "spec.access.publishers"),
        (CHECKOUT, "/mpub?topic=payments", "spec.access.publishers"),
        (CHECKOUT, "/topic/create?topic=payments", "spec.access.publishers"),
        (AUDITOR, "/channel/create?topic=payments&channel=new", "spec.access.consumers"),
    ] {
        assert_forbidden(
            HttpConnection::open(SHOP, hub).request("POST", target),
            &["shop/web", field],
        );
        assert_eq!(HttpConnection::open(allowed, hub).request("POST", target).0, 200, "{target}");
    }
    let mut owner = HttpConnection::open(BILLING, hub);
    for (method, path) in [
        ("GET", "/messages"),
        ("GET", "/config/log_level"),
        ("POST", "/channel/rewind"),
        ("POST", "/channel/redrive"),
        ("POST", "/channel/empty"),
        ("POST", "/topic/pause"),
    ] {
        let response = owner.request(method, &format!("{path}?topic=payments&channel=billing"));
        assert_forbidden(response, &["finance/billing", path]);
    }
    assert_eq!(count_denials(hub, "administer"), 6.0);
    assert_eq!(hub.count_unfinished("payments", "billing"), 2);
}

#[test]
fn withdrawn_rights_end_open_connections_and_lose_no_message() {
    let mut cluster = start_cluster();
    let hub = &cluster.hubs[0];
    let mut consumer = connect(BILLING, hub).subscribe("payments", "billing", 1);
    let mut unaffected = connect(AUDITOR, hub).subscribe("payments", "audit", 0);
    let (mut producer, mut http) = (connect(CHECKOUT, hub), HttpConnection::open(CHECKOUT, hub));
    producer.publish("payments", "in flight");
    consumer.read_message();
    assert_eq!(http.request("POST", "/pub?topic=payments").0, 200);

    set_access(&mut cluster, json!([]), json!([{ "namespace": "audit" }]));
    assert_unauthorized(consumer.read_frame().unwrap(), &["finance/billing", "consumers"]);
    assert_eq!(consumer.read_frame(), None);
    assert_unauthorized(producer.call(wire::encode_command("PUB payments", "x")), &["publishers"]);
    assert_forbidden(http.request("POST", "/pub?topic=payments"), &["publishers"]);
    assert_eq!(unaffected.round_trip(), []);
    assert_delivers(&cluster.hubs[0], "payments", "billing", &["in flight", "x"]);
}

#[test]
fn rights_outlive_the_resource_and_a_restart() {
    let mut cluster = start_cluster();
    cluster.edit_desired_state(|state| _ = state.topics.remove("payments"));
    cluster.wait_for_hubs();
    cluster.hubs[0].restart();
    let response = connect(SHOP, &cluster.hubs[0]).call("SUB payments spy\n");
    assert_unauthorized(response, &["spec.access.consumers"]);
    cluster.wait_for_report(&cluster.hubs[0], nsq_net::Role::Hub, |report| {
        report.topics.iter().any(|topic| topic.name == "payments" && topic.is_restricted)
    });
}

#[test]
fn undeclared_topics_can_be_forbidden() {
    let mut cluster = start_cluster();
    let mut consumer = connect(SHOP, &cluster.hubs[0]).subscribe("existing", "c", 1);
    cluster.edit_desired_state(|state| {
        state.forbids_undeclared_topics = true;
        let rights = Some(nsq_settings::Rights::with_owner("messaging"));
        state.topics.entry("public.c.dead".to_owned()).or_default().rights = rights;
    });
    let (hub, expected) = (&cluster.hubs[0], &["shop/web", "spec.autoCreateTopics"]);
    assert_unauthorized(consumer.read_frame().unwrap(), expected);
    assert_unauthorized(connect(SHOP, hub).call(wire::encode_command("PUB new", "x")), expected);
    assert_unauthorized(connect(SHOP, hub).call("SUB new#ephemeral c\n"), expected);
    for target in ["/pub?topic=new", "/topic/create?topic=new"] {
        assert_forbidden(HttpConnection::open(SHOP, hub).request("POST", target), expected);
    }
    assert!(hub.fetch_topic_stats("new").is_null());
    connect(SHOP, hub).subscribe("public", "new", 0);
    connect(SHOP, hub).publish("public.c.dead", "x");

    let sidecar = start_sidecar(&cluster, CHECKOUT);
    let response = sidecar.connect().call(wire::encode_command("PUB new", "x"));
    assert_unauthorized(response, &["spec.autoCreateTopics"]);
}

#[test]
fn without_discovery_open_connections_stay_and_new_ones_are_rejected() {
    let cluster = start_cluster();
    let hub = &cluster.hubs[0];
    let (mut producer, mut http) = (connect(CHECKOUT, hub), HttpConnection::open(CHECKOUT, hub));
    producer.publish("payments", "before");
    assert_eq!(http.request("POST", "/pub?topic=payments").0, 200);

    cluster.discovery.set_allowlist(None);
    wait_until("a new connection to be rejected", || {
        let response = connect(CHECKOUT, hub).call(wire::encode_command("IDENTIFY", "{}"));
        matches!(response, Frame::Error(error) if error.contains("has not been received"))
    });
    producer.publish("payments", "after");
    assert_eq!(http.request("POST", "/pub?topic=payments").0, 200);

    // The address has passed to a pod of another namespace meanwhile.
    let successor = Pod { identity: SHOP.identity, ..CHECKOUT };
    cluster.discovery.set_allowlist(Some(create_allowlist(&[successor])));
    let response = connect(successor, hub).call(wire::encode_command("PUB payments", "x"));
    assert_unauthorized(response, &["shop/web"]);
    assert_forbidden(http.request("POST", "/pub?topic=payments"), &["reassigned"]);
}

#[test]
fn open_access_lets_an_unidentified_client_use_only_unrestricted_topics() {
    let cluster = start_cluster();
    let hub = &cluster.hubs[0];
    let set_pods = |pods| {
        let allowlist = nsq_auth::Allowlist { allows_all: true, ..create_allowlist(pods) };
        cluster.discovery.set_allowlist(Some(allowlist));
    };
    set_pods(&[]);
    let [mut unlisted_client, mut new_pod] =
        [NEW_POD.with_host(99), NEW_POD].map(|pod| connect(pod, hub));
    unlisted_client.publish("public", "x");
    new_pod.publish("public", "x");
    for client in [&mut unlisted_client, &mut new_pod] {
        client.send(wire::encode_command("PUB payments", "x"));
    }
    set_pods(&[NEW_POD]);
    assert_eq!(new_pod.read_frame().unwrap().summary(), "OK");
    assert_unauthorized(
        unlisted_client.read_frame().unwrap(),
        &["without an identity", "publishers"],
    );
}

#[test]
fn removing_a_member_closes_its_connections_before_their_next_heartbeat() {
    let cluster = start_cluster();
    let hub = &cluster.hubs[0];
    for allows_all in [false, true] {
        let set_pods = |pods| {
            let allowlist = nsq_auth::Allowlist { allows_all, ..create_allowlist(pods) };
            cluster.discovery.set_allowlist(Some(allowlist));
        };
        set_pods(&[CHECKOUT, BILLING]);
        let mut producer = connect(CHECKOUT, hub);
        producer.publish("payments", "x");
        let mut consumer = connect(BILLING, hub).subscribe("payments", "billing", 0);
        set_pods(&[SHOP]);
        assert_eq!(producer.read_raw_frame(), None);
        assert_unauthorized(consumer.read_raw_frame().unwrap(), &["spec.members"]);
    }
}
