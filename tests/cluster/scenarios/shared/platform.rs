//! Quotas, QoS classes, pod templates and NetworkPolicies.

use nsq_cluster_tests::{
    DISCOVERY_SELECTOR, HUB_SELECTOR, Kubectl, Scenario, get_busybox_image, wait_for, wait_until,
};
use serde_json::{Value, json};

/// Runs a pod with `resources` that publishes to its sidecar at once, and returns the finished pod.
fn run_publisher(kubectl: &Kubectl, name: &str, resources: Value) -> Value {
    let command = ["wget", "-qO-", "--post-data=hello", "http://127.0.0.1:4151/pub?topic=orders"];
    let container = json!({
        "name": "app", "image": get_busybox_image(), "command": command, "resources": resources,
    });
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "labels": { "kube-nsq.dev/cluster": "main" } },
        "spec": { "restartPolicy": "Never", "containers": [container] },
    });
    kubectl.apply(&pod.to_string());
    kubectl.wait(&format!("pod/{name}"), "jsonpath={.status.phase}=Succeeded");
    kubectl.get(&format!("pod/{name}"))
}

fn build_resources(cpu_request: &str, cpu_limit: &str) -> Value {
    json!({
        "requests": { "cpu": cpu_request, "memory": "64Mi" },
        "limits": { "cpu": cpu_limit, "memory": "64Mi" },
    })
}

#[test]
#[ignore = "needs a cluster"]
fn all_pods_run_within_a_quota_and_a_limit_range_and_keep_their_qos_class() {
    let scenario = Scenario::new();
    scenario.run("create quota cpu --hard=limits.cpu=8,limits.memory=8Gi");
    scenario.apply(
        "apiVersion: v1\nkind: LimitRange\nmetadata: {name: memory}\n\
         spec: {limits: [{type: Container, min: {memory: 32Mi}, max: {memory: 384Mi}}]}",
    );
    scenario.wait_for_field("quota/cpu", "/status/hard/limits.cpu", "8");
    let scenario = scenario.start("{hubs: {replicas: 1}, discovery: {replicas: 1}}", &["billing"]);
    for (selector, expected) in [
        (HUB_SELECTOR, json!({ "cpu": "1", "memory": "384Mi" })),
        (DISCOVERY_SELECTOR, json!({ "cpu": "500m", "memory": "256Mi" })),
    ] {
        let pod = scenario.wait_for_pods(selector, 1).remove(0).object;
        assert_eq!(pod["spec"]["containers"][0]["resources"]["limits"], expected);
    }

    for (name, cpu_request, expected_class, expected_requests) in [
        ("burstable", "50m", "Burstable", json!({ "cpu": "10m", "memory": "32Mi" })),
        ("guaranteed", "100m", "Guaranteed", json!({ "cpu": "200m", "memory": "128Mi" })),
    ] {
        let pod = run_publisher(&scenario, name, build_resources(cpu_request, "100m"));
        assert_eq!(pod["status"]["qosClass"], expected_class);
        assert_eq!(pod["spec"]["initContainers"][0]["resources"]["requests"], expected_requests);
    }
    scenario.wait_for_field("channel/billing", "/status/depth", 2);

    scenario.run("delete quota/cpu");
    let limits = "/spec/template/spec/containers/0/resources/limits";
    scenario.wait_for_field("statefulset/main-hub", limits, json!({ "memory": "384Mi" }));
}

#[test]
#[ignore = "needs a cluster"]
fn pod_template_reaches_the_pods_and_invalid_ones_are_rejected() {
    let scenario = Scenario::new();
    for (template, expected) in [
        ("metadata: {labels: {app.kubernetes.io/component: db}}", "these labels select the pods"),
        ("metadata: {labels: {kube-nsq.dev/cluster: main}}", "reserved for the operator"),
        ("metadata: {labels: {team: a b}}", "a label's value has only letters"),
        ("metadata: {annotations: {a b: c}}", "a key is an optional DNS name"),
        ("spec: {containers: [{name: discovery}]}", "name must be nsqd"),
        ("spec: {containers: [{name: nsqd, env: [{name: POD_IP}]}]}", "the operator sets POD_NAME"),
        ("spec: {containers: [{name: nsqd, ports: []}]}", "unknown field"),
        ("spec: {volumes: []}", "unknown field"),
        ("spec: {securityContext: {runAsUser: 0}}", "never run as root"),
        (
            "spec: {topologySpreadConstraints: [{topologyKey: a, maxSkew: 1, whenUnsatisfiable: Never}]}",
            "ScheduleAnyway",
        ),
    ] {
        let spec = format!("{{hubs: {{podTemplate: {{{template}}}}}}}");
        let manifest = Scenario::build_manifest("NsqCluster", "main", &spec);
        let error = scenario.try_run("apply --dry-run=server -f -", &manifest).unwrap_err();
        assert!(error.contains(expected), "{template}: {error}");
    }

    let build_settings = |container: &str| {
        format!(
            "{{replicas: 1, podTemplate: {{metadata: {{labels: {{team: data}}}}, spec: {{\
               securityContext: {{runAsUser: 1000}}, \
               affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: \
                 {{nodeSelectorTerms: [{{matchExpressions: [{{key: no-such, operator: DoesNotExist}}]}}]}}}}}}, \
               topologySpreadConstraints: [{{topologyKey: kubernetes.io/hostname, maxSkew: 2, \
                 whenUnsatisfiable: DoNotSchedule}}], \
               containers: [{{name: {container}, env: [{{name: TZ, value: UTC}}]}}]}}}}}}"
        )
    };
    let (hubs, discovery) = (build_settings("nsqd"), build_settings("discovery"));
    let scenario = scenario.start(&format!("{{hubs: {hubs}, discovery: {discovery}}}"), &[]);
    for pod in scenario.wait_for_pods("team=data", 2) {
        let (spec, container) = (&pod.object["spec"], &pod.object["spec"]["containers"][0]);
        let last_variable = container["env"].as_array().unwrap().last().unwrap();
        assert_eq!(*last_variable, json!({ "name": "TZ", "value": "UTC" }));
        assert_eq!(spec["securityContext"]["runAsUser"], 1000);
        assert_eq!(container["securityContext"]["runAsUser"], Value::Null);
        assert_eq!(spec["topologySpreadConstraints"][0]["maxSkew"], 2);
        assert!(spec["affinity"]["nodeAffinity"].is_object());
        assert!(spec["affinity"]["podAntiAffinity"].is_object());
    }

    // Only Kubernetes knows that this contradicts allowPrivilegeEscalation: false.
    let container = "{name: nsqd, securityContext: {privileged: true}}";
    let patch = format!("spec: {{hubs: {{podTemplate: {{spec: {{containers: [{container}]}}}}}}}}");
    scenario.patch("nsqcluster/main", &patch);
    let message = scenario.wait_for_reason("nsqcluster/main", "Ready", "ApplyFailed");
    assert!(message.contains("allowPrivilegeEscalation"), "{message}");
}

/// The test cluster stores NetworkPolicies, but does not enforce them.
#[test]
#[ignore = "needs a cluster"]
fn network_policies_follow_the_spec_and_the_members_default_deny() {
    let scenario = Scenario::new();
    let member = scenario.add_namespace();
    // Hubs and discovery stay pending, since only the objects matter.
    let pending = "{replicas: 1, nodeSelector: {no-such: node}}";
    let spec = format!(
        "{{hubs: {pending}, discovery: {pending}, members: {{namespaces: [{}]}}, networkPolicy: \
         {{enabled: true, clientPeers: [{{ipBlock: {{cidr: 192.0.2.0/24}}}}]}}}}",
        member.namespace
    );
    scenario.apply_resource("NsqCluster", "main", &spec);
    let wait_for_policies = |kubectl: &Kubectl, expected_count: usize| {
        wait_for(|| {
            let policies = kubectl.list("networkpolicies -l kube-nsq.dev/owner=main");
            let count = policies.len();
            (count == expected_count).then_some(policies).ok_or(format!("{count} policies exist"))
        })
    };
    let hub_policy = wait_for_policies(&scenario, 2).remove(1)["spec"].to_string();
    assert!(hub_policy.contains(&member.namespace) && hub_policy.contains("192.0.2.0/24"));
    wait_for_policies(&member, 0);

    let default_deny = "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\n\
                        metadata: {name: deny}\nspec: {podSelector: {}}";
    member.apply(default_deny);
    let selector = wait_for_policies(&member, 1).remove(0)["spec"]["podSelector"].take();
    assert_eq!(selector["matchLabels"]["kube-nsq.dev/cluster"], "main");
    member.run("delete networkpolicy/deny");
    wait_for_policies(&member, 0);

    member.apply(default_deny);
    wait_for_policies(&member, 1);
    scenario.patch("nsqcluster/main", "spec: {networkPolicy: {enabled: false}}");
    wait_for_policies(&scenario, 0);
    wait_until("only the member's own policy remains", || {
        member.list("networkpolicies").len() == 1
    });
    assert!(member.exists("networkpolicy/deny"));
}
