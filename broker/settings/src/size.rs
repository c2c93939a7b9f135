use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::syntax::SIZE;

/// A number of bytes such as `1000000`, `512Mi` or `10G`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "serde_json::Value")]
pub struct Size(pub u64);

impl TryFrom<serde_json::Value> for Size {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        let text = value.as_str().filter(|text| SIZE.matches(text));
        let bytes = text.and_then(|text| text.parse::<ByteSize>().ok()).map(|size| size.as_u64());
        let number = value.as_f64().filter(|number| number.fract() == 0.0);
        let bytes = bytes.or(number.map(|number| number as u64)).filter(|bytes| *bytes > 0);
        bytes.map(Self).ok_or_else(|| SIZE.format_error(value))
    }
}

#[cfg(feature = "schemars")]
impl schemars::JsonSchema for Size {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let pattern = SIZE.pattern();
        schemars::json_schema!({ "x-kubernetes-int-or-string": true, "minimum": 1, "pattern": pattern })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sizes_parse_as_kubernetes_quantities() {
        for (value, bytes) in
            [(json!(7), 7), (json!("7"), 7), (json!("2k"), 2000), (json!("1.5Gi"), 3 << 29)]
        {
            assert_eq!(Size::try_from(value), Ok(Size(bytes)));
        }
        for value in
            [json!(0), json!(-1), json!(1.5), json!("5m"), json!("1 GB"), json!("big"), json!(null)]
        {
            assert!(Size::try_from(value).is_err());
        }
    }
}
