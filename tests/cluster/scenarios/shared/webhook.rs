//! Sidecar injection by the admission webhook.

use nsq_cluster_tests::{Scenario, get_busybox_image};
use serde_json::{Value, json};

/// Builds a pod that meets the `restricted` Pod Security level and joins the cluster `main`.
fn build_pod(command: &str) -> Value {
    let security = json!({
        "runAsNonRoot": true,
        "runAsUser": 1000,
        "allowPrivilegeEscalation": false,
        "capabilities": { "drop": ["ALL"] },
        "seccompProfile": { "type": "RuntimeDefault" },
    });
    let build_container = |name| {
        json!({
            "name": name,
            "image": get_busybox_image(),
            "command": ["sh", "-c", command],
            "securityContext": security,
        })
    };
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": "app", "labels": { "kube-nsq.dev/cluster": "main" } },
        "spec": {
            "restartPolicy": "Never",
            "initContainers": [build_container("setup")],
            "containers": [build_container("app")],
        },
    })
}

fn dry_run_create(scenario: &Scenario, pod: &Value) -> Result<Value, String> {
    let stored = scenario.try_run("create --dry-run=server -o json -f -", &pod.to_string())?;
    Ok(serde_json::from_str(&stored).unwrap())
}

#[test]
#[ignore = "needs a cluster"]
fn pods_meet_the_restricted_level_and_the_sidecar_starts_first() {
    let scenario = Scenario::new();
    scenario.run(&format!(
        "label namespace {} pod-security.kubernetes.io/enforce=restricted",
        scenario.namespace
    ));
    let scenario = scenario.start("{}", &["billing"]);

    scenario.apply(
        &build_pod("wget -qO- --post-data hello 'http://127.0.0.1:4151/pub?topic=orders'")
            .to_string(),
    );
    scenario.wait("pod/app", "jsonpath={.status.phase}=Succeeded");
    scenario.wait_for_field("channel/billing", "/status/depth", 2);

    let spec = scenario.get("pod/app")["spec"].take();
    let has_mount =
        |container: &Value, volume| container["volumeMounts"].to_string().contains(volume);
    let (sidecar, app) = (&spec["initContainers"][0], &spec["containers"][0]);
    assert!(has_mount(sidecar, "nsq-link") && !has_mount(app, "nsq-link"));
    assert!(!has_mount(sidecar, "kube-api-access") && has_mount(app, "kube-api-access"));
}

#[test]
#[ignore = "needs a cluster"]
fn injection_is_idempotent_applies_overrides_and_explains_rejections() {
    let scenario = Scenario::new();
    let mut pod = build_pod("true");
    // Only a controller retries a rejected pod, so any other waits for its cluster instead.
    dry_run_create(&scenario, &pod).unwrap();
    let mut owned = pod.clone();
    owned["metadata"]["ownerReferences"] = json!([{ "apiVersion": "batch/v1", "kind": "Job", "name": "a", "uid": "a", "controller": true }]);
    let rejection = dry_run_create(&scenario, &owned).unwrap_err();
    assert!(
        rejection.contains(&format!("NsqCluster {}/main does not exist", scenario.namespace)),
        "{rejection}"
    );

    scenario.apply_resource(
        "NsqCluster",
        "main",
        "{hubs: {nodeSelector: {no-such: node}}, sidecar: {resources: {requests: {cpu: 30m}}}}",
    );
    let mut small = pod.clone();
    small["spec"]["resources"] = json!({ "limits": { "memory": "100Mi" } });
    // An older API server does not know the pod-level `resources` field.
    scenario.run_with_input("create --dry-run=server --validate=warn -f -", &small.to_string());

    pod["metadata"]["annotations"] = json!({
        "kube-nsq.dev/sidecar-memory-request": "200Mi",
        "kube-nsq.dev/sidecar-cpu-limit": "1",
    });
    let injected = dry_run_create(&scenario, &pod).unwrap();
    assert_eq!(
        injected["spec"]["initContainers"][0]["resources"],
        json!({ "requests": { "cpu": "30m", "memory": "200Mi" }, "limits": { "cpu": "1", "memory": "200Mi" } })
    );
    assert_eq!(dry_run_create(&scenario, &injected).unwrap()["spec"], injected["spec"]);

    pod["metadata"]["annotations"]["kube-nsq.dev/sidecar-cpu-limit"] = json!("lots");
    let rejection = dry_run_create(&scenario, &pod).unwrap_err();
    assert!(rejection.contains("sidecar-cpu-limit: \"lots\" is not a quantity"), "{rejection}");

    pod["metadata"]["labels"]["kube-nsq.dev/cluster"] = json!("main/status");
    assert!(dry_run_create(&scenario, &pod).unwrap_err().contains("must be a name of a-z"));

    for labels in
        [json!({}), json!({ "kube-nsq.dev/cluster": "main", "app.kubernetes.io/name": "kube-nsq" })]
    {
        pod["metadata"]["labels"] = labels;
        assert_eq!(
            dry_run_create(&scenario, &pod).unwrap()["spec"]["initContainers"][0]["name"],
            "setup"
        );
    }
}
