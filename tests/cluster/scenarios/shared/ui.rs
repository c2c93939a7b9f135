//! Runs the browser tests of `tests/monitoring/cluster.js` against a cluster.

use std::process::Command;

use nsq_cluster_tests::{
    CleanupGuard, DISCOVERY_SELECTOR, HUB_SELECTOR, Pod, Scenario, get_busybox_image, read_env_var,
};
use serde_json::{Value, json};

/// Runs the tests whose names start with `prefix`.
#[track_caller]
fn run_browser_tests(cluster: &Value, prefix: &str) {
    let output = Command::new("node")
        .args(["--test-reporter=spec", &format!("--test-name-pattern=^{prefix}"), "cluster.js"])
        .current_dir(read_env_var("NSQ_TEST_BROWSER_DIRECTORY"))
        .env("NSQ_TEST_UI_CLUSTER", cluster.to_string())
        .output()
        .expect("cannot run node");
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{report}");
    assert!(output.status.success() && report.contains(prefix), "the {prefix} tests failed");
}

#[test]
#[ignore = "needs a cluster"]
fn long_browser_shows_and_changes_the_whole_cluster_through_a_port_forward() {
    let scenario = Scenario::new();
    let manifests = [
        ("NsqCluster", "main", "{}"),
        ("Topic", "orders", "{cluster: main, retention: {maxAge: 1h}}"),
        ("Channel", "billing", "{topic: orders, deadLetter: {maxAttempts: 1}}"),
        // A sidecar keeps such a topic's messages while they are in flight.
        ("Topic", "clicks", "{cluster: main, acks: Local}"),
        ("Channel", "reports", "{topic: clicks}"),
    ];
    scenario.apply(
        &manifests.map(|(kind, name, spec)| Scenario::build_manifest(kind, name, spec)).concat(),
    );
    scenario.wait_until_ready();
    let mut template = scenario.build_producer_template("producer", "");
    template["spec"]["terminationGracePeriodSeconds"] = json!(1);
    template["spec"]["containers"] =
        json!([{ "name": "app", "image": get_busybox_image(), "command": ["sleep", "3600"] }]);
    scenario.deploy(1, template);
    scenario.wait_until_in_sync();

    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    let describe_pod = |pod: &Pod| json!({ "name": pod.name, "ip": pod.ip });
    let cluster = json!({
        "namespace": scenario.namespace,
        "discovery": scenario.wait_for_pods(DISCOVERY_SELECTOR, 2)[0].name,
        "hubs": Vec::from_iter(hubs.iter().map(describe_pod)),
        "sidecar": describe_pod(&scenario.wait_for_pods("app=producer", 1)[0]),
    });
    run_browser_tests(&cluster, "healthy");

    scenario.send_signal(&hubs[1], "STOP");
    let _resume = CleanupGuard(|| scenario.send_signal(&hubs[1], "CONT"));
    scenario.wait_for_failover(1);
    run_browser_tests(&cluster, "degraded");
}
