//! The two teams of `docs/security.md`. The test's own address takes each identity in turn.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use nsq_broker_tests::{Client, Frame, HttpClient, MockSidecar, wire};
use nsq_cluster_tests::{
    Body, CleanupGuard, Consumer, DISCOVERY_SELECTOR, HUB_SELECTOR, Kubectl, Pod, RUNNER_POD,
    Scenario, get_repository_path, wait_until,
};
use serde_json::json;

/// Each denied topic, and the field that would allow publishing to it.
const FORBIDDEN_TOPICS: [(&str, &str); 3] = [
    ("payments", "spec.access.publishers"),
    ("payments.billing.dead", "spec.access.publishers"),
    ("undeclared", "spec.autoCreateTopics"),
];

/// Each denied subscription, and what its denial names.
const FORBIDDEN_CHANNELS: [(&str, &str, &str); 6] = [
    ("payments", "billing", "spec.access.consumers"),
    ("payments", "shipping", "spec.access.consumers"),
    ("payments", "spy", "spec.access.consumers"),
    ("payments", "spy#ephemeral", "spec.access.consumers"),
    ("payments.billing.dead", "spy", "spec.access.consumers"),
    ("undeclared", "spy", "spec.autoCreateTopics"),
];

struct Teams {
    scenario: Scenario,
    messaging: Kubectl,
    payments: Kubectl,
    shop: Kubectl,
}

impl Teams {
    fn apply_example() -> Self {
        let page = fs::read_to_string(get_repository_path("docs/security.md")).unwrap();
        let (_, section) = page.split_once("## Two teams").unwrap();
        let (example, _) = section.split_once("```yaml\n").unwrap().1.split_once("```").unwrap();
        let scenario = Scenario::new();
        let [messaging, payments, shop] =
            ["messaging", "payments", "shop"].map(|name| scenario.adopt_namespace(name));
        // With `--namespace`, kubectl rejects the objects of any other one.
        Kubectl { namespace: String::new() }.apply(example);
        for kubectl in [&messaging, &payments, &shop] {
            kubectl.wait("nsq --all", "condition=Ready");
        }
        Self { scenario, messaging, payments, shop }
    }

    /// Gives the test's address to a pod with `service_account`, and waits until `brokers` know it.
    fn assume_identity(&self, team: &Kubectl, service_account: &str, brokers: &[&Pod]) {
        for kubectl in [&self.payments, &self.shop] {
            kubectl.run(&format!("delete pod/{RUNNER_POD} --ignore-not-found"));
        }
        team.create_runner_pod_as(service_account, self.scenario.verifier.address.ip());
        let expected = format!("{}/{service_account} may not", team.namespace);
        wait_until("the brokers have the new identity", || {
            brokers
                .iter()
                .all(|pod| pod.create_http_client().get("/messages").body.contains(&expected))
        });
    }

    /// Tries everything that `shop/default` may not do, at `hub` and at the `sidecar` of `payments`.
    fn assert_denials(&self, hub: &Pod, sidecar: &Pod) {
        self.assume_identity(&self.shop, "default", &[hub, sidecar]);
        let (http, credentials) = (hub.create_http_client(), self.read_sidecar_credentials());
        let open_link = || {
            MockSidecar::connect(
                TcpStream::connect(hub.address(4153)).unwrap(),
                credentials.path(),
                3,
            )
        };
        for (topic, field) in FORBIDDEN_TOPICS {
            assert_unauthorized(hub, wire::encode_command(&format!("PUB {topic}"), "x"), field);
            for path in ["/pub", "/mpub", "/topic/create"] {
                assert_forbidden(&http, "POST", &format!("{path}?topic={topic}"), field);
            }
            assert!(open_link().hand_off(topic, "spy", None).unwrap().contains(field));
        }
        for (topic, channel, field) in FORBIDDEN_CHANNELS {
            assert_unauthorized(hub, format!("SUB {topic} {channel}\n"), field);
            assert_forbidden(
                &http,
                "POST",
                &format!("/channel/create?topic={topic}&channel={channel}"),
                field,
            );
            assert!(!open_link().prefetch(topic, channel), "{topic}/{channel}");
        }
        assert_unauthorized(sidecar, "SUB payments billing\n", "connect to a hub");
        assert_unauthorized(sidecar, wire::encode_command("PUB payments", "x"), "connect to a hub");
        assert_forbidden(
            &sidecar.create_http_client(),
            "POST",
            "/pub?topic=payments",
            "its own pod",
        );

        let lookup = HttpClient::new(self.messaging.get_service_address("main-lookup", 4161));
        for client in [&http, &sidecar.create_http_client(), &lookup] {
            for (method, path) in [
                ("GET", "/messages"),
                ("POST", "/channel/rewind"),
                ("POST", "/channel/redrive"),
                ("POST", "/channel/delete"),
            ] {
                assert_forbidden(
                    client,
                    method,
                    &format!("{path}?topic=payments&channel=billing"),
                    path,
                );
            }
        }
        assert_eq!(hub.get_topic_stats("payments")["channels"].as_array().unwrap().len(), 2);
        assert!(hub.get_topic_stats("undeclared").is_null());
        assert!(hub.get_metric(4151, r#"nsq_access_denied_total{action="subscribe"}"#) >= Some(18));
        assert!(self.messaging.run(&format!("logs {}", hub.name)).contains("access denied: "));
    }

    /// Does everything that the example allows with pynsq, and returns once both channels of
    /// `payments` have delivered a message that it published.
    fn assert_permissions(&self, hub: &Pod, round: u64) {
        let (order, payment) = (Body::new("order", round), Body::new("payment", round));
        assert_eq!(publish_with_pynsq(hub, "orders", &order), "OK");
        start_consumer("orders", "new").wait_for_messages(&[order]);

        self.assume_identity(&self.payments, "checkout", &[hub]);
        assert_eq!(publish_with_pynsq(hub, "payments", &payment), "OK");
        assert_unauthorized(hub, wire::encode_command("PUB orders", "x"), "spec.access.publishers");

        self.assume_identity(&self.shop, "shipping", &[hub]);
        assert_unauthorized(
            hub,
            "SUB payments billing\n",
            "its Channel is in the namespace payments",
        );
        assert_unauthorized(hub, "SUB payments.billing.dead spy\n", "spec.access.consumers");
        start_consumer("payments", "shipping").wait_for_messages(std::slice::from_ref(&payment));

        self.assume_identity(&self.payments, "billing", &[hub]);
        assert_unauthorized(hub, "SUB payments shipping\n", "its Channel is in the namespace shop");
        Client::connect(hub.address(4150)).subscribe("payments.billing.dead", "tail#ephemeral", 0);
    }

    /// Copies the Secret that every pod of `shop` can mount.
    fn read_sidecar_credentials(&self) -> tempfile::TempDir {
        let secret = self.shop.list("secrets -l kube-nsq.dev/owner=main").remove(0);
        let (name, directory) = (secret["metadata"]["name"].as_str(), tempfile::tempdir().unwrap());
        for file in ["ca.crt", "tls.crt", "tls.key"] {
            fs::write(directory.path().join(file), self.shop.read_secret(name.unwrap(), file))
                .unwrap();
        }
        directory
    }
}

fn start_consumer(topic: &str, channel: &str) -> Consumer {
    let lookup = "--lookup main-lookup.messaging:4161 --poll 2";
    Consumer::start(&format!("--topic {topic} --channel {channel} --max-in-flight 200 {lookup}"))
}

fn publish_with_pynsq(hub: &Pod, topic: &str, body: &Body) -> String {
    let output = Command::new("python3")
        .arg(get_repository_path("tests/cluster/publisher.py"))
        .args([&hub.address(4150).to_string(), topic, &body.to_string()])
        .output();
    String::from_utf8(output.unwrap().stdout).unwrap().trim().to_owned()
}

#[track_caller]
fn assert_unauthorized(broker: &Pod, command: impl AsRef<[u8]>, expected: &str) {
    let response = Client::connect(broker.address(4150)).call(command);
    assert_eq!(response.summary(), "E_UNAUTHORIZED", "{response:?}");
    assert!(matches!(&response, Frame::Error(error) if error.contains(expected)), "{response:?}");
}

#[track_caller]
fn assert_forbidden(client: &HttpClient, method: &str, target: &str, expected: &str) {
    let response = client.request(method, target, "x");
    assert!(response.status == 403 && response.body.contains(expected), "{target}: {response:?}");
}

#[test]
#[ignore = "needs a cluster"]
fn each_team_can_do_only_what_the_example_allows_before_and_after_a_failover() {
    let teams = Teams::apply_example();
    let Teams { scenario, messaging, payments, .. } = &teams;
    let mut template =
        scenario.build_producer_template("checkout", "--topic payments --interval 100ms");
    template["metadata"]["labels"]["kube-nsq.dev/cluster-namespace"] = json!("messaging");
    template["spec"]["serviceAccountName"] = json!("checkout");
    payments.deploy(1, template);
    let sidecar = payments.wait_for_pods("app=checkout", 1).remove(0);
    let hubs = messaging.wait_for_pods(HUB_SELECTOR, 2);
    scenario.verifier.wait_for_more_acks(5, 1);
    for discovery in messaging.wait_for_pods(DISCOVERY_SELECTOR, 2) {
        assert_eq!(discovery.list_brokers("payments"), [&*hubs[0].name, &hubs[1].name]);
    }

    teams.assert_denials(&hubs[0], &sidecar);
    teams.assert_permissions(&hubs[0], 0);

    // This consumer and the sidecar keep their rights while hub 0 fails.
    let billing = start_consumer("payments", "billing");
    billing.wait_for_all(&scenario.verifier);
    messaging.wait_until_in_sync();
    scenario.send_signal(&hubs[0], "STOP");
    let _resume = CleanupGuard(|| scenario.send_signal(&hubs[0], "CONT"));
    messaging.wait_for_failover(0);
    scenario.verifier.wait_for_more_acks(5, 1);
    billing.wait_for_all(&scenario.verifier);
    assert!(billing.list_finished().iter().any(|delivery| delivery.body.producer == "payment"));
    drop(billing);

    teams.assert_denials(&hubs[1], &sidecar);
    teams.assert_permissions(&hubs[1], 1);
    assert_eq!(scenario.verifier.list_failures(), [""; 0]);
}
