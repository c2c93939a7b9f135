//! The image works in manifests that were written for Go NSQ's.

use nsq_cluster_tests::{Kubectl, OPERATOR_SELECTOR, Scenario};
use serde_json::json;

#[test]
#[ignore = "needs a cluster"]
fn nsqd_runs_at_the_go_paths_without_a_volume() {
    let scenario = Scenario::new();
    let operator = Kubectl::for_operator().list(&format!("pods -l {OPERATOR_SELECTOR}")).remove(0);
    let image = &operator["spec"]["containers"][0]["image"];
    for (name, path, user_id) in [("root-link", "/nsqd", 65532), ("bin-link", "/bin/nsqd", 1000)] {
        let container = json!({
            "name": "nsqd",
            "image": image,
            "command": [path],
            "securityContext": { "runAsUser": user_id },
            "readinessProbe": { "httpGet": { "path": "/ping", "port": 4151 }, "periodSeconds": 1 },
        });
        let metadata = json!({ "labels": { "app": name } });
        scenario.deploy(1, json!({ "metadata": metadata, "spec": { "containers": [container] } }));
        let pod = scenario.wait_for_pods(&format!("app={name}"), 1).remove(0);
        pod.create_http_client().post("/pub?topic=t", "x").assert_ok();
        assert_eq!(pod.get_topic_stats("t")["depth"], 1);
    }
}
