//! Renders the CRDs as YAML and as a reference page.

use std::fmt::Write;

use serde_json::Value;

const INTRODUCTION: &str = include_str!("reference.md");

/// Fields of Kubernetes' own types, whose subfields the reference omits.
const KUBERNETES_TYPE_FIELDS: [&str; 6] = [
    "clientPeers",
    "conditions",
    "monitoringPeers",
    "namespaceSelector",
    "podTemplate",
    "tolerations",
];

/// Returns the CRDs as a multi-document YAML file.
pub fn render_crds() -> anyhow::Result<String> {
    let mut text = String::new();
    for crd in nsq_api::generate_crds() {
        let mut crd = serde_json::to_value(crd)?;
        // Deleting a CRD deletes its resources, so uninstalling must not.
        crd["metadata"]["annotations"]["helm.sh/resource-policy"] = "keep".into();
        write!(text, "---\n{}", serde_yaml::to_string(&crd)?)?;
    }
    Ok(text)
}

/// Returns a Markdown page with a table of fields for each CRD.
pub fn render_reference() -> anyhow::Result<String> {
    let mut text = INTRODUCTION.to_owned();
    for crd in nsq_api::generate_crds() {
        let schema = &serde_json::to_value(&crd.spec.versions[0].schema)?["openAPIV3Schema"];
        writeln!(text, "\n## {}\n\n{}\n", crd.spec.names.kind, format_description(schema))?;
        writeln!(text, "| Field | Type | Default | Meaning |\n| --- | --- | --- | --- |")?;
        for section in ["spec", "status"] {
            write_field_rows(&mut text, section, &schema["properties"][section])?;
        }
    }
    Ok(text)
}

fn write_field_rows(text: &mut String, path: &str, object: &Value) -> std::fmt::Result {
    for (name, field) in object["properties"].as_object().into_iter().flatten() {
        let is_required = object["required"]
            .as_array()
            .is_some_and(|names| names.contains(&name.as_str().into()));
        let default = match &field["default"] {
            _ if is_required => "required".to_owned(),
            _ if path.starts_with("status") => String::new(),
            Value::String(value) => format!("`{value}`"),
            Value::Number(number) => format!("`{number}`"),
            _ => String::new(),
        };
        let path = format!("{path}.{name}");
        writeln!(
            text,
            "| `{path}` | {} | {default} | {} |",
            format_type(field),
            format_description(field)
        )?;
        if !KUBERNETES_TYPE_FIELDS.contains(&name.as_str()) {
            write_field_rows(text, &path, field)?;
            write_field_rows(text, &format!("{path}[]"), &field["items"])?;
        }
    }
    Ok(())
}

fn format_type(field: &Value) -> String {
    if let Some(values) = field["enum"].as_array() {
        let values = values.iter().filter_map(Value::as_str).map(|value| format!("`{value}`"));
        return values.collect::<Vec<_>>().join(", ");
    }
    match (field["type"].as_str(), field["minimum"].as_f64().zip(field["maximum"].as_f64())) {
        (None, _) => "quantity".to_owned(),
        (_, Some((min, max))) => format!("{min} to {max}"),
        (Some("array"), _) => "list".to_owned(),
        (Some(other), _) => other.to_owned(),
    }
}

fn format_description(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().replace('\n', " ")
}
