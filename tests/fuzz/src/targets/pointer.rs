//! The input is a JSON pointer and a body. `Pointer::find` must agree with `serde_json`.

use nsq_settings::Pointer;
use serde_json::Value;

use crate::input::split_parts;

/// Compares `Pointer::find` with `Value::pointer`.
pub fn check(input: &[u8]) {
    let [text, body, ..] = split_parts(input)[..] else { return };
    let text = String::from_utf8_lossy(text).into_owned();
    let Ok(pointer) = Pointer::try_from(text.clone()) else { return };
    let actual = pointer.find(body);
    let Ok(document) = serde_json::from_slice::<Value>(body) else {
        // Skipped values need not parse as a `Value`: they may be too deep, too large or invalid
        // Unicode.
        let is_json = serde_json::from_slice::<serde::de::IgnoredAny>(body).is_ok();
        return assert!(is_json || actual.is_none());
    };
    match document.pointer(&text) {
        None | Some(Value::Null) => assert_eq!(actual, None),
        Some(Value::String(text)) => assert_eq!(actual.as_deref(), Some(text.as_str())),
        Some(value) => assert_eq!(serde_json::from_str::<Value>(&actual.unwrap()).unwrap(), *value),
    }
}
