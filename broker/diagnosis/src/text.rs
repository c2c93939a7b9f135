//! Formats the values in findings.

use std::time::{Duration, UNIX_EPOCH};

use nsq_peer::Nanos;

use crate::SECOND;

/// Bounds the text that a client or a sidecar can put into a finding.
const MAX_TEXT_BYTES: usize = 256;

/// Formats `count` followed by `noun` in the singular or the plural.
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats `duration` in its two largest units, such as `3m 20s`.
pub fn format_duration(duration: Nanos) -> String {
    let text = humantime::format_duration(Duration::from_secs(duration / SECOND)).to_string();
    Vec::from_iter(text.split(' ').take(2)).join(" ")
}

/// Formats the Unix `time` in RFC 3339, to the second.
pub fn format_time(time: Nanos) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(time)).to_string()
}

/// Returns the start of an untrusted `text`.
pub(crate) fn truncate_text(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// Formats a number of messages and the age of the `oldest`, such as `5 messages, the oldest 3m old`.
pub(crate) fn format_backlog(count: u64, oldest: Option<Nanos>, now: Nanos) -> String {
    let age = oldest.filter(|_| count > 0).map(|time| format_duration(now.saturating_sub(time)));
    let age = age.map(|age| format!(", the oldest {age} old")).unwrap_or_default();
    format_count(count, "message") + &age
}
