//! The syntax of Prometheus's text format.

use core::fmt::NumBuffer;
use std::fmt::Write;

pub(crate) const CONTENT_TYPE: &str = "text/plain; version=0.0.4";

/// Appends one line. Its name and its labels are each the concatenation of two parts.
#[inline(always)]
pub(crate) fn push_sample(text: &mut String, name: [&str; 2], labels: [&str; 2], value: f64) {
    text.push_str(name[0]);
    text.push_str(name[1]);
    if labels != ["", ""] {
        text.push('{');
        text.push_str(labels[0]);
        text.push_str(labels[1]);
        text.push('}');
    }
    text.push(' ');
    push_number(text, value);
    text.push('\n');
}

/// Appends a help text, or a label value if `is_quoted` is set.
pub(crate) fn push_escaped(text: &mut String, mut value: &str, is_quoted: bool) {
    let is_special = |byte| matches!(byte, b'\\' | b'\n') || (is_quoted && byte == b'"');
    while let Some(index) = value.bytes().position(is_special) {
        let special = &value[index..=index];
        text.extend([&value[..index], "\\", if special == "\n" { "n" } else { special }]);
        value = &value[index + 1..];
    }
    text.push_str(value);
}

/// Appends `value`. Most are integers, which are much faster to format as such.
pub(crate) fn push_number(text: &mut String, value: f64) {
    match value as u32 {
        integer if f64::from(integer) == value => {
            text.push_str(integer.format_into(&mut NumBuffer::new()));
        }
        _ if value == f64::INFINITY => text.push_str("+Inf"),
        _ => write!(text, "{value}").expect("writing to a String cannot fail"),
    }
}
