//! The names of topics and channels.

/// The maximum length of a name in bytes, including any `#ephemeral` suffix.
pub const MAX_LEN: usize = 64;

const EPHEMERAL_SUFFIX: &str = "#ephemeral";

/// Returns `bytes` as text if they are a valid topic or channel name.
pub fn parse(bytes: &[u8]) -> Option<&str> {
    let stem = bytes.strip_suffix(EPHEMERAL_SUFFIX.as_bytes()).unwrap_or(bytes);
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-');
    if bytes.len() > MAX_LEN || stem.is_empty() || !stem.iter().all(is_allowed) {
        return None;
    }
    std::str::from_utf8(bytes).ok()
}

/// Returns whether `name` is a valid topic or channel name.
pub fn is_valid(name: &str) -> bool {
    parse(name.as_bytes()).is_some()
}

/// Returns whether `name` ends in `#ephemeral`.
pub fn is_ephemeral(name: &str) -> bool {
    name.ends_with(EPHEMERAL_SUFFIX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn validation_matches_go_nsqd() {
        for name in ["a", "..", "A-b_c.9", "a#ephemeral", &"n".repeat(64)] {
            assert!(is_valid(name), "{name}");
        }
        for name in ["", "#ephemeral", "a b", "a/b", "é", "a#ephemeral#ephemeral", &"n".repeat(65)]
        {
            assert!(!is_valid(name), "{name}");
        }
    }
}
