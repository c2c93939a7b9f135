//! The mirrored files that are JSON. They are replaced as a whole, and have no records.

pub(crate) fn is_json_file(path: &str) -> bool {
    path.ends_with(".json")
}

/// Whether `bytes` parse, and match their checksum if they have one.
pub(crate) fn is_valid_json(bytes: &[u8]) -> bool {
    // A tree of values would take many times the size of a large catalog.
    nsq_log::verify_json_checksum(bytes)
        && str::from_utf8(bytes)
            .is_ok_and(|text| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok())
}
