use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::InvalidSetting;
use crate::syntax::POINTER;

const MAX_CHARS: usize = 256;

/// A JSON pointer (RFC 6901), such as `/customer/id`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pointer {
    text: String,
    tokens: Vec<String>,
}

impl TryFrom<String> for Pointer {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let has_invalid_escape = text.split('~').skip(1).any(|rest| !rest.starts_with(['0', '1']));
        if !text.starts_with('/') || has_invalid_escape {
            return Err(POINTER.format_error(text));
        }
        let tokens = text
            .split('/')
            .skip(1)
            .map(|token| token.replace("~1", "/").replace("~0", "~"))
            .collect();
        Ok(Self { text, tokens })
    }
}

impl From<Pointer> for String {
    fn from(pointer: Pointer) -> Self {
        pointer.text
    }
}

#[cfg(feature = "schemars")]
impl schemars::JsonSchema for Pointer {
    fn schema_name() -> Cow<'static, str> {
        "Pointer".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "string", "maxLength": MAX_CHARS, "pattern": POINTER.pattern() })
    }
}

impl Pointer {
    /// The pointer as it was written.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Checks the length limit. `field` is the setting's path, for the error.
    pub(crate) fn validate(&self, field: &str) -> Result<(), InvalidSetting> {
        InvalidSetting::require_at_most(MAX_CHARS, self.text.chars().count(), field, "characters")
    }

    /// Returns the value in `body` as text: the contents of a string, or the JSON source of any
    /// other type. Returns `None` if `body` is not JSON, or if the value is absent or null.
    pub fn find<'a>(&self, body: &'a [u8]) -> Option<Cow<'a, str>> {
        crate::json_search::find_text(body, &self.tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_value(pointer: &str, body: &str) -> Option<String> {
        Pointer::try_from(pointer.to_owned()).unwrap().find(body.as_bytes()).map(Cow::into_owned)
    }

    #[test]
    fn finds_values_as_text() {
        let body = r#" {"x": {"id": 0}, "a/b": {"id": "\u00e9", "n": [5, 1.50, {"~": true}]}, "\u0069d": "7"} "#;
        for (pointer, expected) in
            [("/id", "7"), ("/a~1b/id", "é"), ("/a~1b/n/1", "1.50"), ("/a~1b/n/2/~0", "true")]
        {
            assert_eq!(find_value(pointer, body).as_deref(), Some(expected), "{pointer}");
        }
        for pointer in [
            "/none",
            "/id/deeper",
            "/a~1b/n/3",
            "/a~1b/n/9",
            "/a~1b/n/first",
            "/a~1b/n/01",
            "/a~1b/n/+1",
        ] {
            assert_eq!(find_value(pointer, body), None, "{pointer}");
        }
    }

    #[test]
    fn last_duplicate_counts() {
        assert_eq!(find_value("/a/b", r#"{"a":{"b":1},"a":{"b":2,"\u0062":3}}"#).unwrap(), "3");
        assert_eq!(find_value("/a/b", r#"{"a":{"b":1},"a":{}}"#), None);
    }

    #[test]
    fn other_values_may_be_any_valid_json() {
        let deeply_nested = format!("{}{}", "[".repeat(1000), "]".repeat(1000));
        for value in [r#""\ud83d""#, "1e999", &"9".repeat(5000), &deeply_nested] {
            let body = format!(r#"{{"x": {value}, "a": [{value}, {{"id": 7}}], "y": {value}}}"#);
            assert_eq!(find_value("/a/1/id", &body).unwrap(), "7");
            assert_eq!(find_value("/a/1/id", &format!("{body},")), None);
        }
        assert_eq!(find_value("/0", &format!("[{deeply_nested}]")).unwrap(), deeply_nested);
    }

    #[test]
    fn only_the_value_must_be_valid_unicode() {
        let pointer = Pointer::try_from("/id".to_owned()).unwrap();
        assert_eq!(pointer.find(b"{\"x\": \"\xff\", \"id\": 7}").unwrap(), "7");
        assert_eq!(pointer.find(b"{\"id\": \"\xff\"}"), None);
        assert_eq!(pointer.find(br#"{"id": "\ud83d"}"#), None);
    }

    #[test]
    fn invalid_json_and_null_have_no_value() {
        let deeply_nested = format!(r#"{{"x": {}"#, "[".repeat(100_000));
        for body in ["", "id", r#"{"id": null}"#, r#"{"id": 1"#, r#"{"id": 1} {"#, &deeply_nested] {
            assert_eq!(find_value("/id", body), None);
        }
    }
}
