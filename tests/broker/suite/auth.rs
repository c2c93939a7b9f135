//! The AUTH command, and access to the HTTP API while AUTH is enabled.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nsq_broker_tests::mock::{self, HttpServer};
use nsq_broker_tests::{Broker, Client, HttpClient, Nsqd, wait_until, wire};
use serde_json::{Value, json};

use crate::support::*;
use crate::tls::{Pki, post_over_https};

fn create_grant(ttl: u64, authorizations: Value) -> (u16, String) {
    let response = json!({
        "ttl": ttl, "identity": "shop", "identity_url": "http://127.0.0.1/shop",
        "authorizations": authorizations,
    });
    (200, response.to_string())
}

fn create_rule(permission: &str, topic: &str, channel: &str) -> Value {
    json!({ "permissions": [permission], "topic": topic, "channels": [channel] })
}

fn respond_to_auth_request(request: &str) -> (u16, String) {
    match () {
        _ if request.contains("writer") => {
            create_grant(3600, json!([create_rule("publish", "^orders$", ".*")]))
        }
        _ if request.contains("reader") => {
            create_grant(3600, json!([create_rule("subscribe", "^ord", "^bill")]))
        }
        _ if request.contains("nobody") => create_grant(3600, Value::Null),
        _ if request.contains("no-ttl") => create_grant(0, json!([create_rule("publish", "", "")])),
        _ if request.contains("bad-pattern") => {
            create_grant(1, json!([create_rule("publish", "(", "")]))
        }
        _ if request.contains("bad-permission") => {
            create_grant(1, json!([create_rule("rule", "", "")]))
        }
        _ if request.contains("echo") => (200, json!({ "ttl": request }).to_string()),
        _ => (403, request.to_owned()),
    }
}

fn add_auth_server(nsqd: Nsqd) -> (Nsqd, HttpServer) {
    let server = HttpServer::start(None, respond_to_auth_request);
    (nsqd.with_flag(format!("--auth-http-address={}", server.address)), server)
}

#[track_caller]
fn authenticate(mut client: Client, secret: &str) -> Client {
    let response = client.call(wire::encode_command("AUTH", secret));
    let expected = json!({ "identity": "shop", "identity_url": "http://127.0.0.1/shop", "permission_count": 1 });
    assert_eq!(response.summary().parse().ok(), Some(expected), "{response:?}");
    client
}

fn send_and_read_until_closed(mut client: Client, command: impl AsRef<[u8]>) -> Vec<String> {
    client.send(command);
    client.read_until_closed()
}

fn create_bearer_client(broker: &Broker, secret: &str) -> HttpClient {
    broker.http().with_header("Authorization", &format!("Bearer {secret}"))
}

#[test]
fn secret_allows_only_the_granted_permissions() {
    let (nsqd, server) = add_auth_server(create_nsqd());
    let broker = nsqd.start();
    let response =
        broker.connect().call(wire::encode_command("IDENTIFY", r#"{"feature_negotiation":true}"#));
    assert!(response.summary().contains(r#""auth_required":true"#));
    let (connect_writer, connect_reader) =
        (|| authenticate(broker.connect(), "writer"), || authenticate(broker.connect(), "reader"));
    let mut producer = connect_writer();
    producer.publish("orders", "a");
    producer.publish_batch("orders", &["b", "c"]);
    assert_eq!(server.requests().len(), 1);
    assert_eq!(
        send_and_read_until_closed(producer, wire::encode_command("PUB orders2", "x")),
        ["E_UNAUTHORIZED"]
    );

    let publishes = [
        wire::encode_command("PUB orders", "x"),
        wire::encode_command("DPUB orders 1", "x"),
        wire::encode_command("MPUB orders", wire::encode_batch(&["x"])),
    ];
    for command in publishes {
        assert_eq!(send_and_read_until_closed(broker.connect(), &command), ["E_AUTH_FIRST"]);
        assert_eq!(send_and_read_until_closed(connect_reader(), &command), ["E_UNAUTHORIZED"]);
    }
    assert_eq!(
        send_and_read_until_closed(broker.connect(), "SUB orders billing\n"),
        ["E_AUTH_FIRST"]
    );
    assert_eq!(
        send_and_read_until_closed(connect_writer(), "SUB orders billing\n"),
        ["E_UNAUTHORIZED"]
    );
    assert_eq!(
        send_and_read_until_closed(connect_reader(), "SUB orders audit\n"),
        ["E_UNAUTHORIZED"]
    );
    assert_eq!(
        send_and_read_until_closed(connect_reader(), wire::encode_command("AUTH", "writer")),
        ["E_INVALID"]
    );
    assert!(broker.fetch_topic_stats("orders2").is_null());

    let mut consumer = connect_reader().subscribe("orders", "billing", 10);
    assert_eq!(collect_sorted_bodies(&consumer.consume(3)), ["a", "b", "c"]);
    assert_eq!(consumer.round_trip(), []);
    let expected = json!({ "authed": true, "auth_identity": "shop" });
    wait_for_fields(expected, || {
        broker.fetch_channel_stats("orders", "billing")["clients"][0].clone()
    });
}

#[test]
fn rejected_or_invalid_grant_closes_the_connection_and_logs_no_secret() {
    let broker = add_auth_server(create_nsqd().with_flag("--log-level=debug")).0.start();
    for secret in ["wrong", "no-ttl", "bad-pattern", "bad-permission", "echo"] {
        let command = wire::encode_command("AUTH", format!("{secret}-classified"));
        assert_eq!(
            send_and_read_until_closed(broker.connect(), command),
            ["E_AUTH_FAILED"],
            "{secret}"
        );
    }
    assert_eq!(
        send_and_read_until_closed(broker.connect(), wire::encode_command("AUTH", "nobody")),
        ["E_UNAUTHORIZED"]
    );
    assert!(
        broker.read_log().contains("403") && !broker.read_log().contains("classified"),
        "{}",
        broker.read_log()
    );
}

#[test]
fn auth_request_has_the_go_nsqd_format() {
    let pki = Pki::generate();
    let identity = pki.ca.issue("shop.test");
    let secret = "writer&tls=x é\"";
    for (method, request_line, body) in [
        (
            "get",
            "GET /auth?common_name=shop.test&remote_ip=127.0.0.1&secret=writer%26tls%3Dx+%C3%A9%22&tls=true ",
            "\r\n\r\n",
        ),
        (
            "post",
            "POST /auth ",
            r#"{"common_name":["shop.test"],"remote_ip":["127.0.0.1"],"secret":["writer&tls=x é\""],"tls":["true"]}"#,
        ),
    ] {
        let (nsqd, server) =
            add_auth_server(pki.create_nsqd().with_flag("--tls-client-auth-policy=require-verify"));
        let broker = nsqd.with_flag(format!("--auth-http-request-method={method}")).start();
        let tls = pki.ca.create_client_config(Some(&identity));
        authenticate(broker.connect().upgrade(json!({}), Some(tls.clone())).unwrap(), secret);
        let head = format!("/pub?topic=orders HTTP/1.1\r\nAuthorization: Bearer {secret}");
        assert!(post_over_https(&broker, tls, &head).starts_with("HTTP/1.1 200"));
        assert_eq!(server.requests().len(), 2);
        for request in server.requests() {
            assert!(request.starts_with(request_line) && request.ends_with(body), "{request}");
        }
    }
}

#[test]
fn grant_is_requested_again_after_its_ttl() {
    let is_revoked = Arc::new(AtomicBool::new(false));
    let shared_is_revoked = is_revoked.clone();
    let server = HttpServer::start(None, move |_| {
        create_grant(
            1,
            json!([create_rule(
                "publish",
                if shared_is_revoked.load(Ordering::SeqCst) { "^$" } else { "" },
                ""
            )]),
        )
    });
    let broker = create_nsqd().with_flag(format!("--auth-http-address={}", server.address)).start();
    let mut producer = authenticate(broker.connect(), "any");
    create_bearer_client(&broker, "any").post("/pub?topic=t", "x").assert_ok();
    wait_until("the grant to be renewed", || {
        producer.publish("t", "x");
        server.requests().len() > 2
    });
    is_revoked.store(true, Ordering::SeqCst);
    wait_until("a TCP publish to be rejected", || {
        producer.call(wire::encode_command("PUB t", "x")).summary() == "E_UNAUTHORIZED"
    });
    wait_until("an HTTP publish to be rejected", || {
        create_bearer_client(&broker, "any").post("/pub?topic=t", "x").status == 403
    });
}

#[test]
fn failing_or_stalled_auth_servers_are_skipped() {
    let closing_server = mock::serve(|_| Ok(()));
    let stalling_server =
        mock::serve(|mut socket| std::io::copy(&mut socket, &mut std::io::sink()).map(drop));
    let nsqd = create_nsqd()
        .with_flag(format!("--auth-http-address={closing_server}"))
        .with_flag(format!("--auth-http-address={stalling_server}"))
        .with_flag("--http-client-request-timeout=2s");
    let (without_fallback, with_fallback) = (nsqd.clone().start(), add_auth_server(nsqd).0.start());
    assert_eq!(
        send_and_read_until_closed(
            without_fallback.connect(),
            wire::encode_command("AUTH", "writer")
        ),
        ["E_AUTH_FAILED"]
    );
    (0..3).for_each(|_| drop(authenticate(with_fallback.connect(), "writer")));
}

#[test]
fn https_auth_server_certificate_must_match_its_host() {
    let pki = Pki::generate();
    for (name, is_trusted) in [("127.0.0.1", true), ("elsewhere.test", false)] {
        let server = HttpServer::start(
            Some(pki.ca.issue(name).create_server_config()),
            respond_to_auth_request,
        );
        let url = format!("https://nsq:p%40ss@{}/v1/check?realm=a", server.address);
        let broker = pki.create_nsqd().with_flag(format!("--auth-http-address={url}")).start();
        if is_trusted {
            authenticate(broker.connect(), "writer");
            let request = &server.requests()[0];
            assert!(request.starts_with("GET /v1/check?realm=a&common_name=&"), "{request}");
            assert!(request.contains("authorization: Basic bnNxOnBAc3M=\r\n"), "{request}");
        } else {
            assert_eq!(
                send_and_read_until_closed(
                    broker.connect(),
                    wire::encode_command("AUTH", "writer")
                ),
                ["E_AUTH_FAILED"]
            );
            assert_eq!(server.requests(), EMPTY_LIST);
            assert!(!broker.read_log().contains("p%40ss"));
        }
    }
}

#[test]
fn http_api_cannot_bypass_auth() {
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "admin-token\n").unwrap();
    let (nsqd, server) = add_auth_server(
        create_nsqd()
            .with_flag("--standalone")
            .with_flag("--lookup-address=127.0.0.1:0")
            .with_flag("--ui-address=127.0.0.1:0"),
    );
    let broker = nsqd.with_flag(format!("--admin-token-file={}", token.path().display())).start();
    let requests_with_secrets = [
        ("/pub?topic=orders", "writer"),
        ("/mpub?topic=orders", "writer"),
        ("/topic/create?topic=orders", "writer"),
        ("/channel/create?topic=orders&channel=billing", "reader"),
        ("/channel/pause?topic=orders&channel=billing", "admin-token"),
        ("/topic/delete?topic=orders", "admin-token"),
    ];
    for (target, _) in requests_with_secrets {
        assert_eq!(broker.http().post(target, "x").status, 403, "{target}");
        assert_eq!(
            create_bearer_client(&broker, "nobody").post(target, "x").status,
            403,
            "{target}"
        );
    }
    let lookup = HttpClient::new(broker.address("LOOKUP"));
    assert_eq!(lookup.post("/channel/create?topic=orders&channel=billing", "").status, 403);
    assert_eq!(broker.http().get("/config/auth_http_addresses").status, 403);
    assert_eq!(create_bearer_client(&broker, "reader").post("/pub?topic=orders", "x").status, 403);
    assert!(broker.fetch_topic_stats("orders").is_null());

    for (target, secret) in requests_with_secrets {
        assert_eq!(
            create_bearer_client(&broker, "writer").post(target, "x").status == 200,
            secret == "writer"
        );
        create_bearer_client(&broker, secret).post(target, "x").assert_ok();
    }
    let requests = server.requests();
    assert_eq!(requests.iter().filter(|request| request.contains("writer")).count(), 1);
}

#[test]
fn flags_allow_unauthenticated_http_as_in_go_nsqd() {
    let open_http_broker =
        add_auth_server(create_nsqd().with_flag("--allow-unauthenticated-http")).0.start();
    open_http_broker.http().post("/pub?topic=t", "x").assert_ok();
    open_http_broker.post_admin_request("/topic/delete?topic=t");
    assert_eq!(
        send_and_read_until_closed(open_http_broker.connect(), wire::encode_command("PUB t", "x")),
        ["E_AUTH_FIRST"]
    );

    let remote_admin_broker =
        add_auth_server(create_nsqd().with_flag("--allow-remote-admin")).0.start();
    remote_admin_broker.create_channel("t", "c");
    assert_eq!(remote_admin_broker.http().post("/pub?topic=t", "x").status, 403);
}
