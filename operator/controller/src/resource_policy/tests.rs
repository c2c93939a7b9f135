use serde_json::{Value, json};

use super::*;

fn parse_yaml(yaml: &str) -> Value {
    serde_yaml::from_str(yaml).unwrap()
}

/// Returns the policy of a ResourceQuota with `hard` and a LimitRange with `limits`, both in YAML.
pub fn create_policy(hard: &str, limits: &str, scope: ContainerScope) -> ResourcePolicy {
    let quota = serde_json::from_value(json!({ "spec": { "hard": parse_yaml(hard) } })).unwrap();
    let range = json!({ "spec": { "limits": parse_yaml(limits) } });
    ResourcePolicy::new([&quota], [&serde_json::from_value(range).unwrap()], scope)
}

/// Returns a hub's CPU and memory as `REQUEST..LIMIT REQUEST..LIMIT`.
fn resolve_hub(policy: &ResourcePolicy, hubs: &str) -> String {
    let cluster = json!({ "metadata": {}, "spec": { "hubs": parse_yaml(hubs) } });
    let cluster = policy.resolve_cluster(&serde_json::from_value(cluster).unwrap());
    let Resources { requests, limits } = cluster.spec.hubs.pod.resources;
    let ranges = [ResourceKind::Cpu, ResourceKind::Memory].map(|kind| {
        let format = |list| kind.get(list).map(Quantity::to_string).unwrap_or_default();
        format!("{}..{}", format(&requests), format(&limits))
    });
    ranges.join(" ")
}

#[test]
fn only_a_quota_on_cpu_limits_adds_a_limit() {
    for (hard, hubs, expected) in [
        ("{limits.memory: 9Gi, requests.cpu: 9}", "{}", "100m.. 64Mi..512Mi"),
        ("{limits.cpu: 9}", "{}", "100m..1000m 64Mi..512Mi"),
        ("{limits.cpu: 9}", "{threads: 3}", "100m..3000m 64Mi..512Mi"),
        ("{limits.cpu: 9}", "{resources: {requests: {cpu: 2}}}", "2..2 64Mi..512Mi"),
        ("{limits.cpu: 9}", "{resources: {limits: {cpu: 50m}}}", "50m..50m 64Mi..512Mi"),
    ] {
        let policy = create_policy(hard, "[]", ContainerScope::OnlyContainer);
        assert_eq!(resolve_hub(&policy, hubs), expected, "{hard} {hubs}");
    }
}

#[test]
fn defaults_fit_the_limit_ranges() {
    for (bounds, resources, expected) in [
        ("default: {cpu: 300m, memory: 1Gi}", "{}", "100m..300m 64Mi..512Mi"),
        ("default: {cpu: 50m}", "{}", "100m..100m 64Mi..512Mi"),
        ("min: {cpu: 200m, memory: 1Gi}", "{}", "200m.. 1024Mi..1024Mi"),
        ("max: {cpu: 400m, memory: 48Mi}", "{}", "100m..400m 48Mi..48Mi"),
        ("max: {memory: 1Pi}", "{}", "100m.. 64Mi..512Mi"),
        ("maxLimitRequestRatio: {cpu: 3, memory: 1}", "{}", "334m..1000m 512Mi..512Mi"),
        ("maxLimitRequestRatio: {cpu: 1500m}", "{requests: {cpu: 200m}}", "200m..300m 64Mi..512Mi"),
        ("maxLimitRequestRatio: {memory: 2}", "{limits: {memory: 1Gi}}", "100m.. 512Mi..1Gi"),
        // Kubernetes rejects these configured values, and names the bound.
        ("max: {memory: 256Mi}", "{limits: {memory: 1Gi}}", "100m.. 64Mi..1Gi"),
        ("min: {cpu: 200m}", "{requests: {cpu: 10m}}", "10m.. 64Mi..512Mi"),
    ] {
        let limits = format!("[{{type: Container, {bounds}}}]");
        let policy = create_policy("{}", &limits, ContainerScope::OnlyContainer);
        let hubs = format!("{{resources: {resources}}}");
        assert_eq!(resolve_hub(&policy, &hubs), expected, "{bounds} {resources}");
    }
}

#[test]
fn strictest_bound_applies_and_pod_bounds_do_not_apply_to_sidecars() {
    let limits = "[{type: Container, max: {memory: 300Mi}}, {type: Pod, max: {memory: 200Mi}}, \
                  {type: Container, max: {memory: 400Mi}}]";
    for (scope, expected) in [
        (ContainerScope::OnlyContainer, "100m.. 64Mi..200Mi"),
        (ContainerScope::Sidecar, "100m.. 64Mi..300Mi"),
    ] {
        assert_eq!(resolve_hub(&create_policy("{}", limits, scope), "{}"), expected);
    }
}
