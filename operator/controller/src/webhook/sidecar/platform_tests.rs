//! Injection into pods on the platforms of docs/platforms.md.

use super::*;
use crate::container::USER_ID;
use crate::resource_policy::ContainerScope;
use crate::resource_policy::tests::create_policy;

const GOLDEN_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/webhook/sidecar/golden");

fn parse_yaml(yaml: &str) -> Value {
    serde_yaml::from_str(yaml).unwrap()
}

fn inject(mut pod: Value, flags: &[&str], policy: &ResourcePolicy) -> Value {
    let cluster =
        serde_yaml::from_str("{metadata: {name: main, namespace: shop}, spec: {}}").unwrap();
    let installation = Installation::from_flags(flags, "svc");
    SidecarInjector::new(&installation, &cluster, &[], policy).inject(&mut pod, "shop").unwrap();
    pod
}

fn get_sidecar(pod: &mut Value) -> &mut Value {
    let containers = get_or_insert_array(&mut pod["spec"], "initContainers");
    containers.iter_mut().find(|container| container["name"] == BROKER_CONTAINER).unwrap()
}

#[test]
fn injected_pods_match_the_golden_files() {
    for name in ["istio-classic", "istio-native", "linkerd-native", "no-mesh"] {
        let input = std::fs::read_to_string(format!("{GOLDEN_DIRECTORY}/{name}.yaml")).unwrap();
        let mut pod = inject(parse_yaml(&input), &[], &ResourcePolicy::default());
        assert_eq!(inject(pod.clone(), &[], &ResourcePolicy::default()), pod, "{name}");
        // The flags do not depend on the platform.
        get_sidecar(&mut pod)["args"] = json!(["omitted"]);
        let path = format!("{GOLDEN_DIRECTORY}/{name}.injected.yaml");
        if std::env::var_os("UPDATE_GOLDEN").is_some() {
            std::fs::write(&path, serde_yaml::to_string(&pod).unwrap()).unwrap();
        }
        let expected = parse_yaml(&std::fs::read_to_string(&path).unwrap());
        let difference = json_patch::diff(&expected, &pod);
        assert!(pod == expected, "{path} differs; UPDATE_GOLDEN=1 rewrites it: {difference}");
    }
}

#[test]
fn evictable_volumes_are_added_to_those_of_the_pod() {
    let key = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
    for (value, expected) in [
        ("", "nsq-data,nsq-no-token"),
        ("cache,tmp", "cache,tmp,nsq-data,nsq-no-token"),
        ("nsq-data,cache,", "cache,nsq-data,nsq-no-token"),
    ] {
        let pod = json!({ "metadata": { "annotations": { key: value } }, "spec": {} });
        let pod = inject(pod, &[], &ResourcePolicy::default());
        assert_eq!(pod["metadata"]["annotations"][key], expected);
        let volumes = iter_array(&pod["spec"]["volumes"]);
        for volume in volumes.filter(|volume| !volume["emptyDir"].is_null()) {
            assert!(expected.split(',').any(|name| volume["name"] == name), "{volume}");
        }
    }
}

#[test]
fn sidecar_resources_follow_the_qos_class_and_the_namespace() {
    let guaranteed = "{requests: {cpu: '1', memory: 1Gi}, limits: {cpu: '1', memory: 1Gi}}";
    let burstable = "{requests: {cpu: 500m, memory: 1Gi}, limits: {cpu: '1', memory: 1Gi}}";
    let (quota, default) = ("{limits.cpu: 9}", "default: {cpu: 4}");
    let ratio = "default: {cpu: 4}, maxLimitRequestRatio: {cpu: 2}";
    // Expected: the CPU request and limit, and the memory request and limit.
    for (app, annotations, hard, bounds, expected) in [
        (burstable, "", "{}", "", "[10m, null, 16Mi, 128Mi]"),
        (burstable, "", quota, "", "[10m, 200m, 16Mi, 128Mi]"),
        (burstable, "", quota, default, "[10m, 4000m, 16Mi, 128Mi]"),
        (burstable, "", "{}", ratio, "[100m, 200m, 16Mi, 128Mi]"),
        (burstable, "", "{}", "min: {cpu: 50m, memory: 32Mi}", "[50m, null, 32Mi, 128Mi]"),
        (guaranteed, "", "{}", "", "[200m, 200m, 128Mi, 128Mi]"),
        (guaranteed, "", quota, default, "[200m, 200m, 128Mi, 128Mi]"),
        (guaranteed, "", "{}", "max: {memory: 64Mi}", "[200m, 200m, 64Mi, 64Mi]"),
        (guaranteed, "kube-nsq.dev/sidecar-cpu-limit: 50m", "{}", "", "[50m, 50m, 128Mi, 128Mi]"),
        (guaranteed, "kube-nsq.dev/sidecar-cpu-request: '1'", "{}", "", "['1', '1', 128Mi, 128Mi]"),
    ] {
        let yaml = format!(
            "{{metadata: {{annotations: {{{annotations}}}}}, spec: {{containers: [{{resources: {app}}}]}}}}"
        );
        let limits = format!("[{{type: Container, {bounds}}}]");
        let policy = create_policy(hard, &limits, ContainerScope::Sidecar);
        let mut pod = inject(parse_yaml(&yaml), &[], &policy);
        let resources = &get_sidecar(&mut pod)["resources"];
        let values = ["cpu", "memory"]
            .map(|name| ["requests", "limits"].map(|section| resources[section][name].clone()));
        assert_eq!(json!(values.as_flattened()), parse_yaml(expected), "{yaml} {hard} {bounds}");
    }
}

#[test]
fn sidecar_fits_the_security_context_constraints_of_its_pod() {
    let profile = "securityContext: {seccompProfile: {type: RuntimeDefault}}";
    for (spec, expected) in [
        // anyuid
        ("containers: [{}]".to_owned(), json!([null, null])),
        ("containers: [{}], securityContext: {runAsUser: 0}".to_owned(), json!([null, USER_ID])),
        // Both ways to meet Pod Security `restricted`
        (format!("containers: [{{}}], {profile}"), json!([null, null])),
        (format!("containers: [{{{profile}}}]"), json!(["RuntimeDefault", null])),
    ] {
        let pod = parse_yaml(&format!("spec: {{{spec}}}"));
        let mut pod = inject(pod, &["--platform-assigns-user"], &ResourcePolicy::default());
        let context = &get_sidecar(&mut pod)["securityContext"];
        assert_eq!(
            json!([context["seccompProfile"]["type"], context["runAsUser"]]),
            expected,
            "{spec}"
        );
        assert_eq!(context["runAsNonRoot"], true);
    }
}
