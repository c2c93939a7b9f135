//! A sidecar on a node whose disk is close to the kubelet's eviction threshold.

use nsq_cluster_tests::{Scenario, assert_holds_for, get_busybox_image, wait_until};
use serde_json::{Value, json};

/// Leaves 128 MiB above the threshold of 10% free.
const FILL_SCRIPT: &str = "fallocate -l $(( $(stat -f -c '(%a - %b / 10) * %S' /filler) - 128 * 1024 * 1024 )) /filler/file";
/// With 500 kB each, these would cross the threshold.
const PUBLISH_COUNT: usize = 320;

#[test]
#[ignore = "needs a cluster"]
fn long_sidecar_rejects_publishes_before_the_kubelet_evicts() {
    let scenario = Scenario::exclusive();
    scenario.apply_resource(
        "NsqCluster",
        "main",
        "{defaultAcks: Local, hubs: {nodeSelector: {no-such: node}}}",
    );
    scenario.wait_for_reason("nsqcluster/main", "Ready", "HubsNotReady");
    let flags = format!("--count {PUBLISH_COUNT} --padding 500000 --keep-running");
    let mut template = scenario.build_producer_template("producer", &flags);
    template["spec"]["terminationGracePeriodSeconds"] = json!(2);
    template["spec"]["volumes"] = json!([{ "name": "filler", "emptyDir": {} }]);
    template["spec"]["initContainers"] = json!([{
        "name": "fill",
        "image": get_busybox_image(),
        "command": ["sh", "-c", FILL_SCRIPT],
        "volumeMounts": [{ "name": "filler", "mountPath": "/filler" }],
    }]);
    scenario.deploy(1, template);
    let node = scenario.wait_for_pods("app=producer", 1).remove(0).node;
    let query_kubelet = |path: &str| -> Value {
        let reply = scenario.run(&format!("get --raw /api/v1/nodes/{node}/proxy/{path}"));
        serde_json::from_str(&reply).unwrap()
    };
    assert_eq!(
        query_kubelet("configz")["kubeletconfig"]["evictionHard"]["nodefs.available"],
        "10%"
    );

    let verifier = &scenario.verifier;
    wait_until("every publish has a response", || {
        verifier.count_acknowledged() + verifier.list_failures().len() == PUBLISH_COUNT
    });
    assert!(
        (20..200).contains(&verifier.count_acknowledged()),
        "{} publishes were accepted",
        verifier.count_acknowledged()
    );
    assert!(
        verifier.list_failures().iter().all(|code| code == "E_PUB_FAILED"),
        "{:?}",
        verifier.list_failures()
    );
    wait_until("the kubelet measures 10% to 12% free", || {
        let disk = &query_kubelet("stats/summary")["node"]["fs"];
        let [available, capacity] =
            ["availableBytes", "capacityBytes"].map(|key| disk[key].as_f64().unwrap_or_default());
        (0.10..0.12).contains(&(available / capacity))
    });
    // The kubelet checks its thresholds every 10 s.
    assert_holds_for(12, "the pod is running", || {
        scenario.exists("pods -l app=producer --field-selector status.phase=Running")
            && scenario.get(&format!("node/{node}"))["spec"]["taints"].is_null()
    });
    scenario.stop_producers();
}
