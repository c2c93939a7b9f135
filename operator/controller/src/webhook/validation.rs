//! Checks an NsqCluster, Topic or Channel for violations that its schema cannot express or explain.
//!
//! The API server calls a mutating webhook before it checks the schema, so an error from here
//! replaces the one that quotes a regular expression. Without the operator, the schema still applies.

use std::collections::HashMap;
use std::sync::LazyLock;

use nsq_api::{Channel, NsqCluster, Resources, Topic};
use nsq_settings::ChannelSettings;
use nsq_settings::syntax::Syntax;
use serde::Deserialize;
use serde_json::{Value, json};

/// The schema of `spec`, by kind.
static SPEC_SCHEMAS: LazyLock<HashMap<String, Value>> = LazyLock::new(|| {
    let schemas = nsq_api::generate_crds().map(|crd| {
        let mut schema = json!(crd.spec.versions[0].schema);
        (crd.spec.names.kind, schema["openAPIV3Schema"]["properties"]["spec"].take())
    });
    schemas.into()
});

/// What the resource under review refers to. Each field is `None` if that object does not exist, so
/// that resources can be applied in any order.
#[derive(Default)]
pub struct References {
    /// The number of hubs of a Topic's NsqCluster.
    pub hub_count: Option<i32>,
    /// The NSQ name of a Channel's Topic.
    pub topic_name: Option<String>,
}

/// Returns the violations in `object` that `old_object` does not have, so that a stored resource
/// can always be applied again and edited.
pub fn list_new_violations(
    kind: &str,
    object: &Value,
    old_object: Option<&Value>,
    references: &References,
) -> Vec<String> {
    let mut violations = list_violations(kind, object, references);
    if let Some(old_object) = old_object.filter(|_| !violations.is_empty()) {
        let old_violations = list_violations(kind, old_object, references);
        violations.retain(|violation| !old_violations.contains(violation));
    }
    violations
}

fn list_violations(kind: &str, object: &Value, references: &References) -> Vec<String> {
    let mut violations = Vec::new();
    if let Some(schema) = SPEC_SCHEMAS.get(kind) {
        check_syntax("spec", &object["spec"], schema, &mut violations);
    }
    if !violations.is_empty() {
        return violations;
    }
    // The schema explains why an object is undecodable.
    match kind {
        "NsqCluster" => NsqCluster::deserialize(object).map(|cluster| check_cluster(&cluster)),
        "Topic" => {
            Topic::deserialize(object).map(|topic| Vec::from_iter(check_topic(&topic, references)))
        }
        _ => Channel::deserialize(object)
            .map(|channel| Vec::from_iter(check_channel(&channel, references))),
    }
    .unwrap_or_default()
}

/// Describes each value below `path` that does not match the `pattern` of its schema.
fn check_syntax(path: &str, value: &Value, schema: &Value, violations: &mut Vec<String>) {
    if schema.is_null() || value.is_null() {
        return;
    }
    if let Some(syntax) = schema["pattern"].as_str().and_then(Syntax::find_by_pattern) {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        if !syntax.matches(&text) {
            violations.push(format!("{path}: {}", syntax.format_error(value.clone())));
        }
    }
    for (name, field) in value.as_object().into_iter().flatten() {
        let schema = schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]);
        check_syntax(&format!("{path}.{name}"), field, schema, violations);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        check_syntax(&format!("{path}[{index}]"), item, &schema["items"], violations);
    }
}

fn check_cluster(cluster: &NsqCluster) -> Vec<String> {
    let (spec, size) = (&cluster.spec, &cluster.spec.hubs.storage.size);
    let mut violations = [
        check_resources("spec.hubs.resources", &spec.hubs.pod.resources),
        check_resources("spec.discovery.resources", &spec.discovery.pod.resources),
        check_resources("spec.sidecar.resources", &spec.sidecar.resources),
    ]
    .concat();
    if let Some(limit) =
        spec.hubs.disk_limit.as_ref().filter(|limit| limit.to_bytes() > size.to_bytes())
    {
        // It omits the size, so that raising that is never a new violation.
        violations.push(format!(
            "spec.hubs.diskLimit: {limit} exceeds the volume; raise spec.hubs.storage.size to at \
             least that, or omit diskLimit to use 90% of the volume"
        ));
    }
    violations
}

fn check_resources(path: &str, Resources { requests, limits }: &Resources) -> Vec<String> {
    let memory_violations = [("requests", requests), ("limits", limits)].map(|(section, list)| {
        let error = list.memory.as_ref()?.validate_memory().err()?;
        Some(format!("{path}.{section}.memory: {error}"))
    });
    let cpu_violation = (requests.cpu.as_ref().zip(limits.cpu.as_ref()))
        .filter(|(request, limit)| request.to_millis() > limit.to_millis())
        .map(|(request, limit)| {
            format!("{path}: the cpu request must not exceed its limit, but {request} > {limit}")
        });
    memory_violations.into_iter().chain([cpu_violation]).flatten().collect()
}

fn check_topic(topic: &Topic, references: &References) -> Option<String> {
    let (hub, hub_count) = (topic.spec.home_hub?, references.hub_count?);
    (hub >= hub_count).then(|| {
        format!(
            "spec.homeHub: NsqCluster {} has no hub {hub}; use an ordinal from 0 to {}, or first \
             raise its spec.hubs.replicas",
            topic.spec.cluster,
            hub_count - 1
        )
    })
}

fn check_channel(channel: &Channel, references: &References) -> Option<String> {
    // The schema covers the other settings, and compiling a filter can take milliseconds.
    let ChannelSettings { dead_letter, start_from, .. } = channel.spec.settings.clone();
    let settings = ChannelSettings { dead_letter, start_from, ..ChannelSettings::default() };
    let topic = references.topic_name.as_deref().unwrap_or_default();
    settings.validate(topic, channel.channel_name()).err().map(|error| format!("spec.{error}"))
}

#[cfg(test)]
mod tests;
