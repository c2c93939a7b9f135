//! Running `deploy/install` over an existing release.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nsq_cluster_tests::release::{get_chart_path, get_current_values, install};
use nsq_cluster_tests::{
    CleanupGuard, Kubectl, Scenario, get_repository_path, read_env_var, run_helm,
};
use serde_json::{Value, json};

/// Builds and pushes nothing, since the nodes have the release's image already.
const MOCK_CONTAINER_TOOL: &str = r#"#!/bin/sh
while [ $# -gt 1 ]; do
  if [ "$1" = --iidfile ]; then echo sha256:0 >"$2"; fi
  shift
done
"#;

#[test]
#[ignore = "needs a cluster"]
fn long_upgrade_keeps_user_values_and_applies_new_defaults() {
    let (_scenario, original_values) = (Scenario::exclusive(), get_current_values());
    let _cleanup = CleanupGuard(|| install(&get_chart_path(), &original_values));
    let directory = tempfile::tempdir().unwrap();
    let (old_chart, tool) = (directory.path().join("chart"), directory.path().join("tool"));
    fs::write(&tool, MOCK_CONTAINER_TOOL).unwrap();
    fs::set_permissions(&tool, fs::Permissions::from_mode(0o755)).unwrap();
    assert!(
        Command::new("cp")
            .arg("-r")
            .arg(get_chart_path())
            .arg(&old_chart)
            .status()
            .unwrap()
            .success()
    );
    let defaults = fs::read_to_string(old_chart.join("values.yaml")).unwrap();
    assert!(defaults.contains("logLevel: info"));
    fs::write(old_chart.join("values.yaml"), defaults.replace("logLevel: info", "logLevel: warn"))
        .unwrap();

    let mut values: Value =
        serde_json::from_str(&run_helm(&["get", "values", "kube-nsq", "--output=json"], ""))
            .unwrap();
    values["image"]["pullSecrets"] = json!(["registry"]);
    install(old_chart.to_str().unwrap(), &values.to_string());
    let [repository, tag] = ["repository", "tag"].map(|key| values["image"][key].as_str().unwrap());
    let status = Command::new(get_repository_path("deploy/install"))
        .args(["--push", repository, "--", &format!("--set-string=image.tag={tag}")])
        .env("CONTAINER_TOOL", tool)
        .env("KUBECONFIG", read_env_var("NSQ_TEST_KUBECONFIG"))
        .status();
    assert!(status.unwrap().success());

    let pod_spec = &Kubectl::for_operator().get("deployment/kube-nsq")["spec"]["template"]["spec"];
    assert_eq!(pod_spec["imagePullSecrets"], json!([{ "name": "registry" }]));
    let args = pod_spec["containers"][0]["args"].as_array().unwrap();
    assert!(args.contains(&json!("--log-level=info")), "{args:?}");
}
