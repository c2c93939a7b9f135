//! TLS and AUTH for clients.

use nsq_broker_tests::mock::HttpServer;
use nsq_broker_tests::{CertificateAuthority, Client, wire};
use nsq_cluster_tests::{Body, Consumer, HUB_SELECTOR, Scenario, wait_until};
use serde_json::json;

#[test]
#[ignore = "needs a cluster"]
fn required_tls_accepts_verifying_consumers_and_rejects_plaintext() {
    let scenario = Scenario::new();
    let member = scenario.add_namespace();
    let spec =
        format!("{{tls: {{mode: Required}}, members: {{namespaces: [{}]}}}}", member.namespace);
    let scenario = scenario.start(&spec, &["billing", "audit"]);
    let mut template = scenario.build_producer_template("producer", "--interval 50ms");
    template["metadata"]["labels"]["kube-nsq.dev/cluster-namespace"] = json!(scenario.namespace);
    member.deploy(1, template);
    scenario.wait_until_listed(3);

    let ca = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&ca, scenario.read_secret("main-sidecars", "ca.crt")).unwrap();
    let ca_flag = format!("--ca {}", ca.path().display());
    let consumer = scenario.start_consumer("billing", &ca_flag);
    for broker in scenario
        .wait_for_pods(HUB_SELECTOR, 2)
        .iter()
        .chain(&member.wait_for_pods("app=producer", 1))
    {
        wait_until("the consumer is connected", || {
            broker.get_channel_stats("billing")["clients"][0]["tls"] == true
        });
        let rejection = Client::connect(broker.address(4150)).call("SUB orders billing\n");
        assert_eq!(rejection.summary(), "E_INVALID");
        assert_eq!(
            broker.create_http_client().post("/pub?topic=orders", "x").json()["message"],
            "TLS_REQUIRED"
        );
    }
    consumer.wait_for_all(&scenario.verifier);
    let service = format!("--nsqd main.{}:4150", scenario.namespace);
    Consumer::start(&format!("--channel audit {service} --max-in-flight 200 {ca_flag}"))
        .wait_for_all(&scenario.verifier);
    assert_eq!(scenario.verifier.list_failures(), [] as [String; 0]);
}

#[test]
#[ignore = "needs a cluster"]
fn hubs_and_sidecars_query_the_auth_server() {
    let scenario = Scenario::new();
    let (ca, ip) = (CertificateAuthority::generate(), scenario.verifier.address.ip());
    let server = HttpServer::start_at(
        ip,
        Some(ca.issue(&ip.to_string()).create_server_config()),
        |request| {
            let rule =
                json!({ "permissions": ["publish", "subscribe"], "topic": "", "channels": [""] });
            let status = if request.contains(r#""secret":["sesame"]"#) { 200 } else { 403 };
            (status, json!({ "ttl": 60, "authorizations": [rule] }).to_string())
        },
    );
    let mut auth =
        json!({ "servers": [format!("https://{}/auth", server.address)], "method": "Post" });
    let without_bundle =
        Scenario::build_manifest("NsqCluster", "main", &json!({ "auth": auth }).to_string());
    assert!(
        scenario.try_run("apply -f -", &without_bundle).unwrap_err().contains("needs caBundle")
    );
    auth["caBundle"] = ca.pem().into();
    let scenario = scenario.start(&json!({ "auth": auth }).to_string(), &["billing"]);

    scenario.verifier.pause_producers();
    scenario.deploy_producers(1, "");
    for broker in scenario
        .wait_for_pods(HUB_SELECTOR, 2)
        .iter()
        .chain(&scenario.wait_for_pods("app=producer", 1))
    {
        let send_command = |command: &[u8]| Client::connect(broker.address(4150)).call(command);
        assert_eq!(send_command(b"SUB orders billing\n").summary(), "E_AUTH_FIRST");
        assert_eq!(send_command(&wire::encode_command("AUTH", "wrong")).summary(), "E_AUTH_FAILED");
        assert!(
            send_command(&wire::encode_command("AUTH", "sesame"))
                .summary()
                .contains("permission_count")
        );
    }
    let (hub, body) = (&scenario.wait_for_pods(HUB_SELECTOR, 2)[0], Body::new("http", 0));
    assert_eq!(hub.create_http_client().post("/pub?topic=orders", body.to_string()).status, 403);
    let bearer = hub.create_http_client().with_header("Authorization", "Bearer sesame");
    bearer.post("/pub?topic=orders", body.to_string()).assert_ok();
    scenario.start_consumer("billing", "--secret sesame").wait_for_messages(&[body]);
}
