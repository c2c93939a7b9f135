//! The `podTemplate` of hubs and discovery: the part of a pod's spec that the operator leaves to the
//! user. It has no field for what the operator depends on, such as ports, probes and volumes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Affinity, EnvFromSource, EnvVar, HostAlias, LocalObjectReference, PodDNSConfig,
    PodSecurityContext, SecurityContext, Toleration, TopologySpreadConstraint,
};
use kube::core::Rule;
use schemars::transform::transform_subschemas;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The labels outside `kube-nsq.dev/` that the operator or Kubernetes sets on these pods.
const RESERVED_LABELS: [&str; 8] = [
    "app.kubernetes.io/name",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/component",
    "app.kubernetes.io/managed-by",
    "apps.kubernetes.io/pod-index",
    "statefulset.kubernetes.io/pod-name",
    "controller-revision-hash",
    "pod-template-hash",
];
/// The environment variables that the containers' arguments refer to.
const RESERVED_VARIABLES: [&str; 3] = ["POD_NAME", "POD_IP", "POD_UID"];
/// Bounds the estimated cost of the rules on a map or list, which the API server limits.
const MAX_ENTRY_COUNT: usize = 64;

const LABEL_NAME_PATTERN: &str = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?";

/// A patch of a pod template.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct PodTemplate {
    /// Labels and annotations for the pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<PodMetadata>,
    /// Fields of a PodSpec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec: Option<PodSpecPatch>,
}

/// The labels and annotations of a [`PodTemplate`].
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct PodMetadata {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(transform = add_label_validation)]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(transform = add_key_validation)]
    pub annotations: BTreeMap<String, String>,
}

/// The fields of Kubernetes' PodSpec that a [`PodTemplate`] may set.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = adapt_kubernetes_schemas)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpecPatch {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Affinity>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1))]
    pub containers: Vec<ContainerPatch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_config: Option<PodDNSConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_aliases: Option<Vec<HostAlias>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime_class_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduler_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = forbid_root_user)]
    pub security_context: Option<PodSecurityContext>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tolerations: Option<Vec<Toleration>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
}

/// The fields of the pod's only container that a [`PodTemplate`] may set.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ContainerPatch {
    #[schemars(length(max = 63))]
    pub name: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = add_env_validation)]
    pub env: Vec<EnvVar>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env_from: Vec<EnvFromSource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = forbid_root_user)]
    pub security_context: Option<SecurityContext>,
}

/// Returns a transform of a [`PodTemplate`]'s schema that requires its container to be `name`.
pub(crate) fn require_container_name(name: &'static str) -> impl FnMut(&mut Schema) {
    move |schema| {
        let container = schema.pointer_mut("/properties/spec/properties/containers/items");
        let message = format!("name must be {name}, the pod's only container");
        add_rule(container.expect("it is inlined"), format!("self.name == '{name}'"), &message);
    }
}

/// Removes the descriptions of Kubernetes' own types, with which the CRD would be too large for a
/// client-side apply, and adds the enumerations that their schemas lack.
pub(crate) fn adapt_kubernetes_schemas(schema: &mut Schema) {
    schema.remove("description");
    let operators = json!(["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]);
    for (pointer, values) in [
        ("/properties/whenUnsatisfiable", json!(["DoNotSchedule", "ScheduleAnyway"])),
        ("/properties/matchExpressions/items/properties/operator", operators),
    ] {
        if let Some(field) = schema.pointer_mut(pointer) {
            field["enum"] = values;
        }
    }
    transform_subschemas(&mut adapt_kubernetes_schemas, schema);
}

fn add_key_validation(schema: &mut Schema) {
    schema.insert("maxProperties".to_owned(), MAX_ENTRY_COUNT.into());
    let map = get_root(schema);
    add_rule(
        map,
        format!("self.all(key, key.matches('^([a-z0-9][-a-z0-9.]*/)?{LABEL_NAME_PATTERN}$'))"),
        "a key is an optional DNS name and '/', and then at most 63 letters, digits, '-', '_' \
         and '.', which start and end with a letter or digit",
    );
    add_rule(
        map,
        "self.all(key, !key.startsWith('kube-nsq.dev/'))".to_owned(),
        "keys that start with kube-nsq.dev/ are reserved for the operator",
    );
}

fn add_label_validation(schema: &mut Schema) {
    add_key_validation(schema);
    let map = get_root(schema);
    add_rule(
        map,
        format!("self.all(key, !(key in {RESERVED_LABELS:?}))"),
        &format!("these labels select the pods, and cannot be set: {}", RESERVED_LABELS.join(", ")),
    );
    let value = &mut map["additionalProperties"];
    value["maxLength"] = 63.into();
    add_rule(
        value,
        format!("self.matches('^({LABEL_NAME_PATTERN})?$')"),
        "a label's value has only letters, digits, '-', '_' and '.', and starts and ends with a \
         letter or digit",
    );
}

fn add_env_validation(schema: &mut Schema) {
    let list = get_root(schema);
    list["maxItems"] = MAX_ENTRY_COUNT.into();
    list["x-kubernetes-list-type"] = json!("map");
    list["x-kubernetes-list-map-keys"] = json!(["name"]);
    add_rule(
        &mut list["items"],
        format!("!(self.name in {RESERVED_VARIABLES:?})"),
        &format!("the operator sets {}; use another name", RESERVED_VARIABLES.join(", ")),
    );
}

fn forbid_root_user(schema: &mut Schema) {
    add_rule(
        get_root(schema),
        "!has(self.runAsUser) || self.runAsUser > 0".to_owned(),
        "runAsUser must be greater than 0, since these containers never run as root",
    );
}

fn get_root(schema: &mut Schema) -> &mut Value {
    schema.pointer_mut("").expect("the empty pointer is the root")
}

fn add_rule(schema: &mut Value, expression: String, message: &str) {
    let rule = json!(Rule::new(expression).message(message));
    match &mut schema["x-kubernetes-validations"] {
        Value::Array(rules) => rules.push(rule),
        absent => *absent = json!([rule]),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn crds_are_small_enough_for_a_client_side_apply() {
        // kubectl stores the whole manifest in an annotation, and annotations are limited to this.
        const MAX_ANNOTATION_BYTES: usize = 256 << 10;
        for crd in crate::generate_crds() {
            let size = serde_json::to_vec(&crd).unwrap().len();
            assert!(size < MAX_ANNOTATION_BYTES / 2, "{} has {size} bytes", crd.spec.names.kind);
        }
    }
}
