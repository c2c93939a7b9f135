//! Parses the fields of a resource's `spec`.

use anyhow::{anyhow, bail, ensure};
use nsq_protocol::name;
use serde::de::DeserializeOwned;
use serde_yaml::{Mapping, Value};

/// Removes null fields, which Kubernetes treats as absent.
pub(super) fn remove_null_fields(fields: &mut Mapping) {
    fields.retain(|_, value| !value.is_null());
    fields.values_mut().filter_map(Value::as_mapping_mut).for_each(remove_null_fields);
}

/// Removes the string `field` from `spec`, and returns it.
pub(super) fn take_string(spec: &mut Mapping, field: &str) -> anyhow::Result<Option<String>> {
    match spec.remove(field) {
        None => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(_) => bail!("spec.{field}: it must be text"),
    }
}

/// Removes and validates the NSQ name in `field`, which defaults to the name of the `resource`.
pub(super) fn take_name(spec: &mut Mapping, field: &str, resource: &str) -> anyhow::Result<String> {
    let name = take_string(spec, field)?.unwrap_or_else(|| resource.to_owned());
    ensure!(
        name::is_valid(&name) && !name::is_ephemeral(&name),
        "spec.{field}: {name:?} is not a name of up to 64 letters, digits, '.', '_' and '-'"
    );
    Ok(name)
}

/// Deserializes `spec`. As in kubectl, an unknown field is an error.
pub(super) fn parse_settings<T: DeserializeOwned>(mut spec: Mapping) -> anyhow::Result<T> {
    // kubectl parses YAML 1.1, which has more boolean literals.
    if let Some(paused) = spec.get_mut("paused") {
        match paused.as_str().map(str::to_lowercase).as_deref() {
            Some("yes" | "y" | "on") => *paused = true.into(),
            Some("no" | "n" | "off") => *paused = false.into(),
            _ => {}
        }
    }
    let mut unknown_field = None;
    let mut record_unknown_field =
        |path: serde_ignored::Path| _ = unknown_field.get_or_insert(format_field_path(&path));
    let settings = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(
        Value::Mapping(spec),
        &mut record_unknown_field,
    ));
    if let Some(path) = unknown_field {
        bail!("{path}: unknown field");
    }
    settings.map_err(|error| anyhow!("spec.{}: {}", error.path(), error.inner()))
}

fn format_field_path(path: &serde_ignored::Path) -> String {
    use serde_ignored::Path::*;
    match path {
        Root => "spec".to_owned(),
        Seq { parent, index } => format!("{}[{index}]", format_field_path(parent)),
        Map { parent, key } => format!("{}.{key}", format_field_path(parent)),
        Some { parent } | NewtypeStruct { parent } | NewtypeVariant { parent } => {
            format_field_path(parent)
        }
    }
}
