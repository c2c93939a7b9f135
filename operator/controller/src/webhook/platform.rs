//! Adapts a sidecar to its pod's platform: service meshes, resource policies, the cluster
//! autoscaler and OpenShift.

use nsq_api::names::HTTP_PORT;
use nsq_api::{Quantity, Resources};
use serde_json::{Value, json};

use crate::container::USER_ID;
use crate::pod_spec::{iter_array, iter_containers};
use crate::resource_policy::ResourcePolicy;

/// The name prefixes of the containers that service meshes inject.
const MESH_PREFIXES: [&str; 4] = ["istio-", "linkerd-", "kuma-", "consul-"];

/// The CPU limit of a sidecar that must have one. A Guaranteed pod reserves all of it.
const SIDECAR_CPU_LIMIT: &str = "200m";

/// The autoscaler removes no node with a pod that has an emptyDir which is not in this list.
const EVICTABLE_VOLUMES_ANNOTATION: &str =
    "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";

/// Returns the sidecar's index in `initContainers`. It comes first, so that it serves other init
/// containers and stops last. Only a mesh proxy precedes it, because the final handoff needs the
/// proxy to reach a hub.
pub fn find_sidecar_index(spec: &Value) -> usize {
    let proxies = iter_array(&spec["initContainers"]).enumerate().filter(|(_, container)| {
        container["restartPolicy"] == "Always" && is_mesh_container(container)
    });
    proxies.last().map_or(0, |(index, _)| index + 1)
}

/// Sets how the kubelet checks `sidecar`, in the pod with `spec`.
pub fn configure_probes(sidecar: &mut Value, spec: &Value) {
    let build_handler = |timeout: &str| {
        let flags = [format!("--port={}", HTTP_PORT.number), format!("--timeout={timeout}")];
        json!({ "exec": { "command": ["/usr/local/bin/nsq-operator", "probe", flags[0], flags[1]] } })
    };
    // The kubelet runs this hook as soon as the container starts, and starts no other until it ends.
    // It runs a startup probe only after its next status update, and then at whole seconds.
    json_patch::merge(
        sidecar,
        &json!({ "startupProbe": null, "lifecycle": { "postStart": build_handler("5m") } }),
    );
    // A mesh that was injected earlier has not rewritten our HTTP probe, and strict mTLS would
    // reject it. Elsewhere that probe stays, since an exec probe starts a process each time.
    if iter_containers(spec).any(is_mesh_container) {
        let probe = &mut sidecar["livenessProbe"];
        json_patch::merge(probe, &json!({ "httpGet": null }));
        json_patch::merge(probe, &build_handler("4s"));
    }
}

/// Adapts the security context of `sidecar` on a platform that assigns users. OpenShift admits a pod
/// under one SecurityContextConstraints, so the sidecar must fit that of the app.
pub fn adapt_to_assigned_user(sidecar: &mut Value, spec: &Value) {
    // `anyuid` forbids seccomp profiles. Pod Security `restricted` needs one on the pod, which the
    // sidecar inherits, or else on every container.
    let has_profile = |container: &Value| !container["securityContext"]["seccompProfile"].is_null();
    if !iter_containers(spec).all(has_profile) {
        json_patch::merge(&mut sidecar["securityContext"], &json!({ "seccompProfile": null }));
    }
    // With runAsNonRoot, the sidecar would not start as the inherited user.
    if spec["securityContext"]["runAsUser"] == 0 {
        sidecar["securityContext"]["runAsUser"] = json!(USER_ID);
    }
}

/// Returns the resources of the sidecar in the pod with `spec`, which keep that pod within `policy`
/// and in the QoS class Guaranteed.
pub fn resolve_resources(
    configured: &Resources,
    policy: &ResourcePolicy,
    spec: &Value,
) -> Resources {
    let (mut defaults, cpu_limit) =
        (Resources::create_sidecar_defaults(), Quantity::from_static(SIDECAR_CPU_LIMIT));
    let is_guaranteed = iter_containers(spec).all(has_guaranteed_resources);
    defaults.limits.cpu = is_guaranteed.then(|| cpu_limit.clone());
    let mut resources = policy.resolve_resources(configured, &defaults, &cpu_limit);
    if is_guaranteed {
        resources.requests = resources.limits.clone();
    }
    // A default might exceed a value that is set at pod level.
    let has_pod_level_value = |name| {
        ["requests", "limits"].iter().any(|section| !spec["resources"][section][name].is_null())
    };
    for (list, configured) in [
        (&mut resources.requests, &configured.requests),
        (&mut resources.limits, &configured.limits),
    ] {
        if has_pod_level_value("cpu") {
            list.cpu.clone_from(&configured.cpu);
        }
        if has_pod_level_value("memory") {
            list.memory.clone_from(&configured.memory);
        }
    }
    resources
}

/// Adds the emptyDir `volumes` to those that `pod` lets the cluster autoscaler discard. It evicts
/// gracefully, so the sidecar hands off its messages first.
pub fn mark_volumes_evictable(pod: &mut Value, volumes: &[&str]) {
    let annotation = &mut pod["metadata"]["annotations"][EVICTABLE_VOLUMES_ANNOTATION];
    let mut names = Vec::from_iter(annotation.as_str().unwrap_or_default().split(','));
    names.retain(|name| !name.is_empty() && !volumes.contains(name));
    names.extend(volumes);
    *annotation = json!(names.join(","));
}

fn is_mesh_container(container: &Value) -> bool {
    let name = container["name"].as_str().unwrap_or_default();
    MESH_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The API server has already defaulted each missing request to its limit.
fn has_guaranteed_resources(container: &Value) -> bool {
    ["cpu", "memory"].iter().all(|name| {
        let [request, limit] = ["requests", "limits"].map(|section| {
            let quantity = container["resources"][section][name].as_str()?.parse::<Quantity>();
            Some(quantity.ok()?.to_f64()).filter(|amount| *amount > 0.0)
        });
        limit.is_some() && request == limit
    })
}
