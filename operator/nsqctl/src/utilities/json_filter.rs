//! The JSON filter of `nsq_to_nsq`.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::value::RawValue;

/// Filters JSON bodies. Values are copied verbatim, so large numbers keep every digit.
#[derive(clap::Args)]
pub struct JsonFilter {
    /// Pass only JSON objects that have this field
    #[arg(long, value_name = "FIELD", default_value = "", hide_default_value = true)]
    require_json_field: String,
    /// Pass only objects whose required field equals this string or number
    #[arg(long, value_name = "VALUE", default_value = "", hide_default_value = true)]
    require_json_value: String,
    /// Keep only this field of each object; may be repeated
    #[arg(long, value_name = "FIELD")]
    whitelist_json_field: Vec<String>,
}

impl JsonFilter {
    /// Logs a warning if `--require-json-value` has no effect. Go's utility ignores it too.
    pub fn warn_if_value_is_unused(&self) {
        if self.require_json_field.is_empty() && !self.require_json_value.is_empty() {
            tracing::warn!("--require-json-value has no effect without --require-json-field");
        }
    }

    /// Returns the body to publish, or `None` if the message is filtered out.
    pub fn apply(&self, body: &Bytes) -> serde_json::Result<Option<Bytes>> {
        let (required, allowed_fields) = (&self.require_json_field, &self.whitelist_json_field);
        if required.is_empty() && allowed_fields.is_empty() {
            return Ok(Some(body.clone()));
        }
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(body)?;
        if !required.is_empty()
            && !fields.get(required).is_some_and(|value| self.matches_required_value(value.get()))
        {
            return Ok(None);
        }
        if allowed_fields.is_empty() {
            return Ok(Some(body.clone()));
        }
        fields.retain(|name, _| allowed_fields.contains(name));
        Ok(Some(serde_json::to_vec(&fields)?.into()))
    }

    fn matches_required_value(&self, json: &str) -> bool {
        let expected = &self.require_json_value;
        if expected.is_empty() {
            return true;
        }
        if json.starts_with('"') {
            return serde_json::from_str::<String>(json).is_ok_and(|text| text == *expected);
        }
        match (json.parse::<i128>(), expected.parse::<i128>()) {
            (Ok(actual), Ok(expected)) => actual == expected,
            _ => json.parse::<f64>().is_ok_and(|actual| expected.parse() == Ok(actual)),
        }
    }
}
