//! Kubernetes resource quantities.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use nsq_settings::syntax::QUANTITY;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const SUFFIXES: [(&str, f64); 12] = [
    ("", 1.0),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
];

/// A Kubernetes resource quantity, such as `250m`, `64Mi` or `2`.
///
/// Every value that the schema accepts deserializes, because one resource that fails to deserialize
/// would stop the watch on all resources of its kind.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(from = "Value")]
pub struct Quantity(String);

/// The schema of a [`Quantity`] that may be a number with a fraction. CEL rules cannot read it.
pub(crate) struct FractionalQuantity;

/// The error for text that is not a valid [`Quantity`].
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{}", QUANTITY.format_error(self.0.as_str()))]
pub struct ParseQuantityError(String);

impl Quantity {
    /// Creates a quantity from a constant, without validation.
    pub fn from_static(text: &'static str) -> Self {
        Self(text.to_owned())
    }

    /// Returns the value in base units (cores or bytes), or 0 if the text is invalid.
    pub fn to_f64(&self) -> f64 {
        parse_value(&self.0).unwrap_or_default()
    }

    /// Returns the value rounded to whole bytes. Rounding up would make 1.1G exceed 1100M.
    pub fn to_bytes(&self) -> u64 {
        self.to_f64().round() as u64
    }

    /// Returns the value in thousandths, which is the precision of CPU amounts.
    pub fn to_millis(&self) -> u64 {
        (self.to_f64() * 1000.0).round() as u64
    }

    /// Rejects an amount of memory below 1Mi, such as 512m, which Kubernetes reads as 0.512 bytes.
    pub fn validate_memory(&self) -> Result<(), String> {
        let bytes = self.to_f64();
        if bytes == 0.0 || bytes >= f64::from(1 << 20) {
            return Ok(());
        }
        let number = self.0.trim_end_matches(char::is_alphabetic);
        let unit = if number.starts_with("0.") { "Gi" } else { "Mi" };
        let cause =
            if self.0.ends_with('m') { ", since m means thousandths of a byte" } else { "" };
        Err(format!("{self} is less than 1Mi{cause}; did you mean {number}{unit}?"))
    }
}

fn parse_value(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(|character: char| character.is_ascii_alphabetic());
    let (_, scale) = SUFFIXES.iter().find(|(suffix, _)| *suffix == &text[number.len()..])?;
    let is_decimal = number.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    Some(number.parse::<f64>().ok().filter(|_| is_decimal)? * scale)
}

impl From<Value> for Quantity {
    fn from(value: Value) -> Self {
        match value {
            Value::String(text) => Self(text),
            other => Self(other.to_string()),
        }
    }
}

impl FromStr for Quantity {
    type Err = ParseQuantityError;

    fn from_str(text: &str) -> Result<Self, ParseQuantityError> {
        parse_value(text)
            .map(|_| Self(text.to_owned()))
            .ok_or_else(|| ParseQuantityError(text.to_owned()))
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "minimum": 0,
            "pattern": QUANTITY.pattern(),
        })
    }
}

impl JsonSchema for FractionalQuantity {
    fn schema_name() -> Cow<'static, str> {
        "FractionalQuantity".into()
    }

    /// `x-kubernetes-int-or-string` rejects 0.5, and a schema has no other union of types.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-preserve-unknown-fields": true,
            "minimum": 0,
            "pattern": QUANTITY.pattern(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_numbers_and_suffixes() {
        for (json, value) in [
            ("2", 2.0),
            ("0.5", 0.5),
            ("[true]", 0.0),
            ("10737418240", 10737418240.0),
            (r#""250m""#, 0.25),
            (r#""1.5Gi""#, 1610612736.0),
            (r#""3M""#, 3e6),
        ] {
            assert_eq!(serde_json::from_str::<Quantity>(json).unwrap().to_f64(), value, "{json}");
        }
    }

    #[test]
    fn rejects_invalid_text() {
        for text in ["", "Mi", "64MB", "64 Mi", "-1", "1e3", "inf", "1..2", "$(HOME)"] {
            assert_eq!(text.parse::<Quantity>(), Err(ParseQuantityError(text.to_owned())));
        }
    }
}
