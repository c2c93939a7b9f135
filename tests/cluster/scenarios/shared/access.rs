//! Access control. Each test compares a forbidden request with the same request where it is
//! allowed.

use std::net::TcpStream;
use std::{fs, io};

use nsq_broker_tests::{Client, Frame, HttpClient, wire};
use nsq_catalog::{Action, Change};
use nsq_cluster_tests::{
    DISCOVERY_SELECTOR, HUB_SELECTOR, Kubectl, Pod, RUNNER_POD, Scenario, get_busybox_image,
    wait_until,
};
use nsq_link::SecureLink;
use nsq_net::{Credentials, Role};
use nsq_peer::{AdminRequest, FromBroker, ToBroker};
use serde_json::json;

const NON_MEMBER_ERROR: &str = "is not the address of a pod in a member namespace";
const SMALL_CLUSTER_SPEC: &str = "{hubs: {replicas: 1}, discovery: {replicas: 1}, logLevel: debug}";

/// The endpoints that delete, reconfigure or reveal data, which both brokers and lookup serve. The
/// next two lists hold those that only one of them serves.
const COMMON_ENDPOINTS: &[(&str, &str)] = &[
    ("POST", "/topic/delete"),
    ("POST", "/channel/delete"),
    ("POST", "/channel/rewind"),
    ("POST", "/channel/redrive"),
    ("POST", "/messages/delete"),
    ("GET", "/messages"),
];
const BROKER_ENDPOINTS: &[(&str, &str)] = &[
    ("POST", "/topic/empty"),
    ("POST", "/topic/pause"),
    ("POST", "/channel/empty"),
    ("POST", "/channel/unpause"),
    ("GET", "/config/log_level"),
    ("PUT", "/config/log_level"),
];
const LOOKUP_ENDPOINTS: &[(&str, &str)] =
    &[("POST", "/topic/create"), ("POST", "/channel/create"), ("POST", "/topic/tombstone")];

/// Starts a pod that immediately sends six requests, over TCP and HTTP, to the hubs' Service and to
/// `sidecar`.
fn start_client(scenario: &Scenario, kubectl: &Kubectl, name: &str, sidecar: &Pod) {
    let (hubs, sidecar) = (scenario.get_service_address("main", 0).ip(), sidecar.ip);
    let script = format!(
        r#"try() {{ echo "$(printf "$3" | nc $1 $2 | tr -cd ' -~')"; }}
        post() {{ try $1 4151 "POST $2 HTTP/1.0\r\nContent-Length: 1\r\n\r\nx"; }}
        try {hubs} 4150 '  V2SUB {name} c\n' &
        try {hubs} 4150 '  V2PUB {name}\n\0\0\0\1x' &
        try {sidecar} 4150 '  V2SUB {name} c\n' &
        post {hubs} '/pub?topic={name}' &
        post {hubs} '/mpub?topic={name}' &
        post {hubs} '/topic/create?topic={name}' &
        wait"#
    );
    let container =
        json!({ "name": "app", "image": get_busybox_image(), "command": ["sh", "-c", script] });
    let spec = json!({ "restartPolicy": "Never", "hostNetwork": name == "host", "containers": [container] });
    let pod =
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec });
    kubectl.apply(&pod.to_string());
}

#[track_caller]
fn assert_all_responses_contain(kubectl: &Kubectl, name: &str, text: &str) {
    kubectl.wait(&format!("pod/{name}"), "jsonpath={.status.phase}=Succeeded");
    let responses = kubectl.run(&format!("logs {name}"));
    assert_eq!(responses.lines().filter(|line| line.contains(text)).count(), 6, "{responses}");
}

fn connect_subscriber(broker: &Pod) -> Client {
    Client::connect(broker.address(4150)).subscribe("orders", "billing", 0)
}

#[track_caller]
fn assert_disconnected_as_unauthorized(mut client: Client) {
    let Some(Frame::Error(error)) = client.read_frame() else { panic!("expected an error frame") };
    assert!(error.starts_with("E_UNAUTHORIZED") && error.contains(NON_MEMBER_ERROR), "{error}");
    assert_eq!(client.read_frame(), None);
}

#[test]
#[ignore = "needs a cluster"]
fn only_pods_in_member_namespaces_can_publish_and_consume() {
    let scenario = Scenario::new();
    let (member, foreign) = (scenario.add_namespace(), scenario.add_namespace());
    let members = format!("members: {{namespaces: [{}]}}", member.namespace);
    let scenario = scenario.start(&format!("{{{members}}}"), &["billing"]);
    scenario.deploy_producers(1, "--count 1 --keep-running");
    let (hubs, sidecar) = (
        scenario.wait_for_pods(HUB_SELECTOR, 2),
        scenario.wait_for_pods("app=producer", 1).remove(0),
    );

    let clients = [
        (&*scenario, "own", "OK"),
        (&member, "guest", "OK"),
        (&foreign, "non-member", NON_MEMBER_ERROR),
        (&*scenario, "host", NON_MEMBER_ERROR),
    ];
    clients.iter().for_each(|(kubectl, name, _)| start_client(&scenario, kubectl, name, &sidecar));
    clients.iter().for_each(|(kubectl, name, response)| {
        assert_all_responses_contain(kubectl, name, response)
    });
    assert!(
        hubs.iter().all(|hub| hub.get_topic_stats("non-member").is_null()
            && hub.get_topic_stats("host").is_null())
    );
    assert!(
        sidecar
            .create_http_client()
            .get("/metrics")
            .body
            .contains("\nnsq_strangers_refused_total 2\n")
    );

    // A request from a denied address is rejected before its body is read or buffered.
    let mut publisher = Client::connect_without_magic(sidecar.address(4151));
    publisher.send("POST /pub?topic=orders HTTP/1.1\r\nContent-Length: 100000\r\n\r\n");
    let response = io::read_to_string(publisher.into_socket()).unwrap();
    assert!(response.starts_with("HTTP/1.1 403"), "{response}");

    // The runner's address moves from a finished pod to a pod in a non-member namespace.
    let (address, connected) =
        (scenario.verifier.address.ip(), [&hubs[0], &sidecar].map(connect_subscriber));
    scenario.patch(&format!("pod/{RUNNER_POD} --subresource=status"), "status: {phase: Succeeded}");
    foreign.create_runner_pod(address);
    connected.into_iter().for_each(assert_disconnected_as_unauthorized);
    for path in ["/ping", "/stats", "/metrics"] {
        hubs[0].create_http_client().get(path).assert_ok();
        sidecar.create_http_client().get(path).assert_ok();
    }
    scenario.create_lookup_client().get("/lookup?topic=orders").assert_ok();
    let forward = scenario.port_forward(&hubs[0], 4151);
    HttpClient::new(forward.address).post("/pub?topic=forwarded", "x").assert_ok();

    member.create_runner_pod(address);
    let connected = connect_subscriber(&hubs[0]);
    // It is closed long before its first heartbeat.
    let mut idle =
        Client::connect(hubs[0].address(4150)).identify(json!({ "heartbeat_interval": 60_000 }));
    scenario.patch("nsqcluster/main", "spec: {members: null}");
    assert_disconnected_as_unauthorized(connected);
    assert_eq!(idle.read_frame(), None, "a producer must not receive an unsolicited error");

    scenario.patch("nsqcluster/main", "spec: {access: Open}");
    connect_subscriber(&hubs[0]);
    connect_subscriber(&sidecar);
    // Discovery still watches pods, to find the finished ones, but may do nothing else with them.
    let role = scenario.get("role/main-sidecars");
    let mut rules = role["rules"].as_array().unwrap().iter();
    let pod_rule = rules.find(|rule| rule["resources"] == json!(["pods"])).unwrap();
    assert_eq!(pod_rule["verbs"], json!(["list", "watch"]));
}

#[test]
#[ignore = "needs a cluster"]
fn access_mode_is_applied_while_the_desired_state_exceeds_a_config_map() {
    let scenario = Scenario::new().start(SMALL_CLUSTER_SPEC, &["billing"]);
    let oversized_spec =
        format!("{{topic: orders, filter: [{{equals: {}}}]}}", "x".repeat(1 << 20));
    scenario.run_with_input(
        "create -f -",
        &Scenario::build_manifest("Channel", "huge", &oversized_spec),
    );
    scenario.wait("channel/huge", "condition=Ready");
    scenario.patch("nsqcluster/main", "spec: {access: Open}");
    scenario.wait_for_field("configmap/main-declarations", "/data/open-access", "true");
}

#[test]
#[ignore = "needs a cluster"]
fn without_discovery_open_connections_stay_and_new_ones_are_rejected() {
    let scenario = Scenario::new().start(SMALL_CLUSTER_SPEC, &["billing"]);
    let (hub, discovery) = (
        scenario.wait_for_pods(HUB_SELECTOR, 1).remove(0),
        scenario.wait_for_pods(DISCOVERY_SELECTOR, 1).remove(0),
    );
    let identify = wire::encode_command("IDENTIFY", r#"{"heartbeat_interval":-1}"#);
    let mut producer = Client::connect(hub.address(4150));
    producer.call_ok(&identify);
    scenario.send_signal(&discovery, "STOP");
    wait_until("a new connection is rejected", || {
        let response = Client::connect(hub.address(4150)).call(&identify);
        matches!(response, Frame::Error(error) if error.contains("has not been received from discovery"))
    });
    producer.publish("orders", "x");
    scenario.send_signal(&discovery, "CONT");
    assert_eq!(connect_subscriber(&hub).round_trip(), []);
}

/// Dials a hub with the certificate in the Secret `name`, and requests deletion of the topic `mine`
/// as discovery would. The client trusts `ca`, so any rejection comes from the hub.
fn delete_topic_over_link(
    hub: &Pod,
    ca: &str,
    kubectl: &Kubectl,
    name: &str,
) -> io::Result<FromBroker> {
    let directory = tempfile::tempdir()?;
    fs::write(directory.path().join("ca.crt"), ca)?;
    for file in ["tls.crt", "tls.key"] {
        fs::write(directory.path().join(file), kubectl.read_secret(name, file))?;
    }
    let credentials = Credentials::open(directory.path())?;
    let change = Change { action: Action::Delete, topic: "mine".to_owned(), channel: None };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut link =
            SecureLink::connect(hub.address(4153), Role::Hub, &credentials, "test").await?;
        link.send(&ToBroker::AdminRequest {
            request_id: 1,
            request: AdminRequest::Change(change),
            shard: None,
        })
        .await?;
        loop {
            match link.receive().await {
                Ok(response @ FromBroker::AdminResponse { .. }) => return Ok(response),
                // A hub's frames to a sidecar are not JSON.
                Err(error) if error.kind() != io::ErrorKind::InvalidData => return Err(error),
                _ => {}
            }
        }
    })
}

#[test]
#[ignore = "needs a cluster"]
fn administration_requires_cluster_credentials_and_secrets_are_not_logged() {
    let scenario = Scenario::new();
    let other = scenario.add_namespace();
    // Resources in another namespace that name the same cluster, topic and channel.
    let conflicting_resources = [
        (
            "NsqCluster",
            "main",
            "{hubs: {replicas: 1, nodeSelector: {no-such: node}}, discovery: {nodeSelector: {no-such: node}}}",
        ),
        ("Topic", "orders", "{cluster: main, paused: true, deletionPolicy: Delete}"),
        ("Channel", "spy", "{topic: orders}"),
    ];
    other.apply(
        &conflicting_resources
            .map(|(kind, name, spec)| Scenario::build_manifest(kind, name, spec))
            .concat(),
    );
    let scenario = scenario.start(SMALL_CLUSTER_SPEC, &["billing"]);
    for name in [format!("{}/main", scenario.namespace), format!("main.{}", scenario.namespace)] {
        let topic = Scenario::build_manifest("Topic", "foreign", &format!("{{cluster: {name}}}"));
        assert!(other.try_run("apply -f -", &topic).unwrap_err().contains("spec.cluster"));
    }
    scenario.deploy_producers(1, "--count 1 --keep-running");
    let [hub, discovery, sidecar] = [HUB_SELECTOR, DISCOVERY_SELECTOR, "app=producer"]
        .map(|selector| scenario.wait_for_pods(selector, 1).remove(0));
    assert!(
        hub.get_topic_stats("orders")["paused"] == false && hub.get_channel_stats("spy").is_null()
    );

    let (token, foreign_token) =
        (scenario.read_secret("main-admin", "token"), other.read_secret("main-admin", "token"));
    let create_client_with_token = |token: &str, address| {
        HttpClient::new(address).with_header("Authorization", &format!("Bearer {token}"))
    };
    let forwards = [&hub, &sidecar].map(|pod| scenario.port_forward(pod, 4151));
    hub.create_http_client().post("/pub?topic=mine", "x").assert_ok();
    hub.create_http_client().post("/channel/create?topic=mine&channel=c", "").assert_ok();
    let browser = HttpClient::new(forwards[0].address).with_header("Origin", "http://page.test");
    assert_eq!(browser.post("/pub?topic=mine", "x").status, 403);
    let brokers = [
        hub.create_http_client(),
        create_client_with_token(&foreign_token, hub.address(4151)),
        create_client_with_token(&token, forwards[1].address),
        browser,
    ];
    let lookups = [
        scenario.create_lookup_client(),
        create_client_with_token(&foreign_token, discovery.address(4161)),
    ];
    for (clients, endpoints) in [(&brokers[..], BROKER_ENDPOINTS), (&lookups, LOOKUP_ENDPOINTS)] {
        for (method, path) in endpoints.iter().chain(COMMON_ENDPOINTS) {
            let target = format!("{path}?topic=mine&channel=c&node=any");
            for client in clients {
                assert_eq!(client.request(method, &target, "").status, 403, "{path}");
            }
        }
    }
    assert!(
        TcpStream::connect(discovery.address(4171)).is_err(),
        "the UI must listen only on loopback"
    );

    let ca = scenario.read_secret("main-hub", "ca.crt");
    for (kubectl, name) in
        [(&other, "main-discovery"), (&other, "main-hub"), (&scenario, "main-sidecars")]
    {
        delete_topic_over_link(&hub, &ca, kubectl, name).unwrap_err();
    }
    assert_eq!(hub.get_topic_stats("mine")["message_count"], 1);
    create_client_with_token(&token, hub.address(4151))
        .get("/messages?topic=mine&channel=c")
        .assert_ok();
    delete_topic_over_link(&hub, &ca, &scenario, "main-discovery").unwrap();
    assert!(hub.get_topic_stats("mine").is_null());

    let mut logs = Kubectl::for_operator().run("logs -l app.kubernetes.io/name=kube-nsq --tail=-1");
    logs.extend(
        [hub, discovery, sidecar]
            .map(|pod| scenario.run(&format!("logs {} --all-containers", pod.name))),
    );
    assert!(logs.contains("DEBUG") && !logs.contains(&foreign_token));
    for secret in scenario.list("secrets") {
        for (key, encoded) in secret["data"].as_object().unwrap() {
            let decoded = scenario.read_secret(secret["metadata"]["name"].as_str().unwrap(), key);
            let mut parts =
                decoded.split(['\n', '\\']).filter(|part| part.len() > 40).chain(encoded.as_str());
            assert!(
                parts.all(|part| !logs.contains(part)),
                "the Secret key {key} appears in a log"
            );
        }
    }
}
