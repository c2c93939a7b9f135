use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::InvalidSetting;
use crate::syntax::PERIOD;

/// A positive duration such as `500ms`, `1h30m` or `7d`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Period {
    nanos: u64,
    text: String,
}

impl Period {
    /// The duration in nanoseconds.
    pub fn nanos(&self) -> u64 {
        self.nanos
    }

    /// Checks the syntax that the CRDs allow. Deserialization accepts more forms, because a stored
    /// catalog may contain them.
    pub(crate) fn validate(&self, field: &str) -> Result<(), InvalidSetting> {
        (PERIOD.matches(&self.text))
            .ok_or_else(|| InvalidSetting::new(field, PERIOD.format_error(&*self.text)))
    }
}

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        /// 100 years, which can be added to any timestamp without overflow.
        const MAX_PERIOD: Duration = Duration::from_hours(100 * 365 * 24);
        match humantime::parse_duration(&text) {
            Ok(period) if !period.is_zero() => {
                Ok(Self { nanos: period.min(MAX_PERIOD).as_nanos() as u64, text })
            }
            _ => Err(PERIOD.format_error(text)),
        }
    }
}

impl From<Period> for String {
    fn from(period: Period) -> Self {
        period.text
    }
}

#[cfg(feature = "schemars")]
impl schemars::JsonSchema for Period {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Period".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "string", "pattern": PERIOD.pattern() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_period_that_the_schema_allows_parses() {
        let longest = "9999999d".repeat(4);
        for (text, seconds) in [("1h30m", 5400), ("7d", 604_800), (&longest, 3_153_600_000)] {
            assert_eq!(Period::try_from(text.to_owned()).unwrap().nanos(), seconds * 1_000_000_000);
        }
    }
}
