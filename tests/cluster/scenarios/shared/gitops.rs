//! Resources and workloads that are applied together, and the status that GitOps tools read.

use std::collections::HashSet;
use std::time::Duration;

use nsq_cluster_tests::{
    Body, DeliveryVerifier, Kubectl, OPERATOR_SELECTOR, Scenario, wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::load::CHANNELS;

/// The default of `--ack-timeout`.
const ACK_TIMEOUT: Duration = Duration::from_secs(25);

fn format_workload(kind: &str, template: Value) -> String {
    let name = &template["metadata"]["labels"]["app"];
    let mut object = json!({ "kind": kind, "metadata": { "name": name } });
    (object["apiVersion"], object["spec"]) = match kind {
        "Deployment" => {
            let selector = json!({ "matchLabels": { "app": name } });
            (json!("apps/v1"), json!({ "selector": selector, "template": template }))
        }
        "Job" => (json!("batch/v1"), json!({ "template": template })),
        _ => (json!("v1"), template["spec"].clone()),
    };
    object["metadata"]["labels"] = template["metadata"]["labels"].clone();
    format!("---\n{object}\n")
}

fn format_channels() -> String {
    CHANNELS
        .iter()
        .map(|name| Scenario::build_manifest("Channel", name, "{topic: orders}"))
        .collect()
}

/// Asserts that each failed publish waited for the whole [`ACK_TIMEOUT`], before its producer's
/// first `OK`. The hubs' first start can take longer than that. Returns those messages.
fn assert_only_first_start_timeouts(verifier: &DeliveryVerifier) -> Vec<Body> {
    let (codes, failed): (Vec<_>, Vec<_>) = verifier.list_failed_publishes().into_iter().unzip();
    let acknowledged = verifier.list_acknowledged();
    println!("failed publishes: {codes:?} {failed:?}");
    assert!(codes.iter().all(|code| code == "E_PUB_FAILED"));
    for body in &failed {
        let has_same_producer = |other: &&Body| other.producer == body.producer;
        assert!(
            acknowledged.iter().filter(has_same_producer).all(|other| other.number > body.number)
        );
        let mut publishes = failed.iter().chain(&acknowledged).filter(has_same_producer);
        let next = publishes.find(|other| other.number == body.number + 1).unwrap();
        assert!(next.publish_time >= body.publish_time + ACK_TIMEOUT, "{body} failed early");
    }
    failed
}

#[test]
#[ignore = "needs a cluster"]
fn one_apply_in_reverse_dependency_order_loses_no_messages() {
    let scenario = Scenario::new();
    let operator = Kubectl::for_operator().list(&format!("pods -l {OPERATOR_SELECTOR}")).remove(0);
    let consumer = json!({
        "name": "tail",
        "image": operator["spec"]["containers"][0]["image"],
        "command": ["nsq_tail", "--topic=orders", "--channel=billing"],
        "args": ["--lookupd-http-address=main-lookup:4161", "--consumer-opt=lookupd_poll_interval,1s"],
    });
    let consumer = json!({ "metadata": { "labels": { "app": "billing" } }, "spec": { "containers": [consumer] } });
    let mut manifests = format_workload("Deployment", consumer);
    for (kind, flags) in [("Pod", "--keep-running"), ("Deployment", "--keep-running"), ("Job", "")]
    {
        let mut template =
            scenario.build_producer_template(&kind.to_lowercase(), &format!("--count 50 {flags}"));
        template["spec"]["restartPolicy"] = json!(if kind == "Job" { "Never" } else { "Always" });
        manifests += &format_workload(kind, template);
    }
    manifests += &format_channels();
    manifests += &Scenario::build_manifest("Topic", "orders", "{cluster: main, homeHub: 1}");
    let spec =
        "{maxMessageSize: 2Mi, tls: {mode: Optional}, sidecar: {resources: {limits: {cpu: 0.5}}}}";
    manifests += &Scenario::build_manifest("NsqCluster", "main", spec);
    scenario.apply(&manifests);

    scenario.wait_until_ready();
    let verifier = &scenario.verifier;
    wait_until("150 publishes have a response", || {
        verifier.count_acknowledged() + verifier.list_failures().len() == 150
    });
    let unconfirmed = assert_only_first_start_timeouts(verifier);
    scenario.start_consumer("audit", "").wait_for_all(verifier);
    let expected = HashSet::from_iter(verifier.list_acknowledged());
    wait_for(|| {
        let log = scenario.run("logs deployment/billing");
        let lines = log.lines().filter(|line| {
            ["pod ", "deployment-", "job-"].iter().any(|prefix| line.starts_with(prefix))
        });
        let received: HashSet<_> =
            lines.map(Body::parse).filter(|body| !unconfirmed.contains(body)).collect();
        (received == expected).then_some(()).ok_or(log)
    });

    // The pod that preceded its cluster has that cluster's settings, and not the default 1Mi.
    let sidecar_log = scenario.run("logs pod/pod -c nsqd");
    assert!(!sidecar_log.contains("is not a known key"), "{sidecar_log}");
    let pod = scenario.wait_for_pods("app=pod", 1).remove(0);
    let forward = scenario.port_forward(&pod, 4151);
    let client = nsq_broker_tests::HttpClient::new(forward.address);
    client.post("/pub?topic=large", "x".repeat(3 << 19)).assert_ok();
    let sidecar =
        &scenario.wait_for_pods("app=deployment", 1)[0].object["spec"]["initContainers"][0];
    assert_eq!(sidecar["resources"]["limits"]["cpu"], "500m");
}

#[test]
#[ignore = "needs a cluster"]
fn status_shows_progress_from_creation_and_stalls_on_an_invalid_spec() {
    let scenario = Scenario::new();
    let manifest = Scenario::build_manifest("Topic", "orders", "{cluster: main, homeHub: 5}");
    let created =
        scenario.run_with_input("create -f - -o jsonpath={.status.observedGeneration}", &manifest);
    assert_eq!(created, "-1");
    scenario.wait_for_reason("topic/orders", "Reconciling", "ClusterNotFound");

    scenario.apply_resource("NsqCluster", "main", "{hubs: {replicas: 1}}");
    assert!(
        scenario.wait_for_reason("topic/orders", "Stalled", "InvalidSpec").contains("no hub 5")
    );
    // A stored invalid value blocks no other change.
    scenario.patch("topic/orders", "spec: {paused: false}");
    let patch = r#"patch topic/orders --type=merge -p {"spec":{"homeHub":1}}"#;
    assert!(scenario.try_run(patch, "").unwrap_err().contains("NsqCluster main has no hub 1"));

    scenario.patch("topic/orders", "spec: {homeHub: 0}");
    scenario.wait_for_reason("topic/orders", "Ready", "Synced");
    assert_eq!(scenario.run("get topic/orders -o jsonpath={.status.conditions[*].type}"), "Ready");
}
