//! Merges a user's `podTemplate` into the pod template of hubs or discovery.

use nsq_api::PodTemplate;
use serde_json::{Value, json};

use crate::pod_spec::{get_or_insert_array, iter_array};

/// The fields of a container's security context that hide those of the pod's.
const INHERITED_SECURITY_FIELDS: [&str; 3] = ["runAsUser", "runAsGroup", "seccompProfile"];

/// Merges `patch` into `template`. Maps are merged and lists replaced, except that environment
/// variables, tolerations and pull Secrets are appended. `selector` matches the template's pods.
pub fn merge_pod_template(template: &mut Value, patch: &PodTemplate, selector: &Value) {
    let mut patch = json!(patch);
    let mut container_patch = take_field(&mut patch["spec"], "containers")[0].clone();
    let (spec, spec_patch) = (&mut template["spec"], &mut patch["spec"]);
    let container = &mut spec["containers"][0];

    for field in INHERITED_SECURITY_FIELDS {
        if spec_patch.pointer(&format!("/securityContext/{field}")).is_some() {
            take_field(&mut container["securityContext"], field);
        }
    }
    take_field(&mut container_patch, "name");
    append_list(container, &mut container_patch, "env");
    json_patch::merge(container, &container_patch);

    // Files that another user wrote become writable only if the kubelet visits all of them.
    let sets_user = |patch: &Value| !patch["securityContext"]["runAsUser"].is_null();
    if let Some(policy) = spec.pointer_mut("/securityContext/fsGroupChangePolicy")
        && (sets_user(spec_patch) || sets_user(&container_patch))
    {
        *policy = json!("Always");
    }
    append_list(spec, spec_patch, "tolerations");
    append_list(spec, spec_patch, "imagePullSecrets");
    // A constraint without a selector would count no pods.
    let constraints = spec_patch.get_mut("topologySpreadConstraints").and_then(Value::as_array_mut);
    for constraint in constraints.into_iter().flatten() {
        if constraint["labelSelector"].is_null() {
            constraint["labelSelector"] = json!({ "matchLabels": selector });
        }
    }
    let required_labels = template["metadata"]["labels"].clone();
    json_patch::merge(template, &patch);
    json_patch::merge(&mut template["metadata"]["labels"], &required_labels);
}

/// Moves the new elements of the list `field` from `patch` to the end of that in `target`.
fn append_list(target: &mut Value, patch: &mut Value, field: &str) {
    for element in iter_array(&take_field(patch, field)) {
        let list = get_or_insert_array(target, field);
        if !list.contains(element) {
            list.push(element.clone());
        }
    }
}

/// Removes `field` from `object`, and returns its value. An absent `object` becomes an empty one,
/// which as a merge patch changes nothing.
fn take_field(object: &mut Value, field: &str) -> Value {
    let value = object[field].take();
    object.as_object_mut().expect("indexing created an object").remove(field);
    value
}

#[cfg(test)]
mod tests {
    use nsq_api::NsqCluster;
    use nsq_api::names::{ClusterId, Component};

    use super::*;
    use crate::controller::manifests::ManifestBuilder;
    use crate::installation::Installation;

    /// Returns the pod templates of hubs and discovery, if both have the YAML fields `settings`.
    fn build_templates(settings: &str) -> [Value; 2] {
        let cluster: NsqCluster = serde_yaml::from_str(&format!(
            "{{metadata: {{name: main}}, spec: {{hubs: {{{settings}}}, discovery: {{{settings}}}}}}}"
        ))
        .unwrap();
        let (installation, id) = (Installation::example(), ClusterId::from_cluster(&cluster));
        let builder = ManifestBuilder::new(&installation, &cluster, &id);
        [builder.build_hub_stateful_set(2), builder.build_discovery_deployment().1]
            .map(|workload| workload["spec"]["template"].clone())
    }

    /// Returns the paths at which `settings` change each pod template, with their new values.
    fn list_changes(settings: &str) -> [Value; 2] {
        let (defaults, templates) = (build_templates(""), build_templates(settings));
        [0, 1].map(|index| {
            let operations = json!(json_patch::diff(&defaults[index], &templates[index]));
            iter_array(&operations)
                .map(|operation| (operation["path"].as_str().unwrap(), operation["value"].clone()))
                .collect()
        })
    }

    #[test]
    fn empty_template_changes_nothing() {
        for settings in ["{}", "{metadata: {}, spec: {containers: [{name: nsqd}]}}"] {
            assert_eq!(list_changes(&format!("podTemplate: {settings}")), [json!({}), json!({})]);
        }
    }

    #[test]
    fn template_is_merged_with_the_defaults_and_the_older_fields() {
        let [hub, _] = list_changes(
            "podAnnotations: {a: old, b: old}, tolerations: [{key: old}], podTemplate: {
               metadata: {labels: {team: data}, annotations: {b: new}},
               spec: {
                 tolerations: [{key: new}], imagePullSecrets: [{name: pull}, {name: mirror}],
                 affinity: {nodeAffinity: {}},
                 containers: [{name: nsqd, env: [{name: TZ, value: UTC}]}]}}",
        );
        let expected = json!({
            "/metadata/labels/team": "data",
            "/metadata/annotations/a": "old",
            "/metadata/annotations/b": "new",
            "/spec/tolerations/0": { "key": "old" },
            "/spec/tolerations/1": { "key": "new" },
            "/spec/imagePullSecrets/1": { "name": "mirror" },
            "/spec/affinity/nodeAffinity": {},
            "/spec/containers/0/env/3": { "name": "TZ", "value": "UTC" },
        });
        assert_eq!(hub, expected);
    }

    #[test]
    fn template_cannot_change_the_operators_labels() {
        let labels = "{app.kubernetes.io/component: other, kube-nsq.dev/owner: other}";
        let changes = list_changes(&format!("podTemplate: {{metadata: {{labels: {labels}}}}}"));
        assert_eq!(changes, [json!({}), json!({})]);
    }

    #[test]
    fn pod_level_user_is_not_hidden_by_the_containers_default() {
        let [hub, discovery] =
            list_changes("podTemplate: {spec: {securityContext: {runAsUser: 1000}}}");
        let container_user = "/spec/containers/0/securityContext/runAsUser";
        let expected = json!({
            container_user: null,
            "/spec/securityContext/runAsUser": 1000,
            "/spec/securityContext/fsGroupChangePolicy": "Always",
        });
        assert_eq!(hub, expected);
        let expected =
            json!({ container_user: null, "/spec/securityContext": { "runAsUser": 1000 } });
        assert_eq!(discovery, expected);
    }

    #[test]
    fn spread_constraints_replace_the_default_and_select_their_own_pods() {
        let templates = build_templates(
            "podTemplate: {spec: {topologySpreadConstraints: [
               {topologyKey: rack, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}]}}",
        );
        let id = ClusterId { namespace: String::new(), name: "main".to_owned() };
        for (template, component) in templates.iter().zip([Component::Hub, Component::Discovery]) {
            let expected = json!([{
                "topologyKey": "rack",
                "maxSkew": 1,
                "whenUnsatisfiable": "DoNotSchedule",
                "labelSelector": { "matchLabels": id.build_selector(component) },
            }]);
            assert_eq!(template["spec"]["topologySpreadConstraints"], expected);
        }
    }
}
