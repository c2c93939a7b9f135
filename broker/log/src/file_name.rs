//! The names of segment and journal files, such as `0000000042.log`.

pub(crate) const SEGMENT_EXTENSION: &str = "log";
pub(crate) const JOURNAL_EXTENSION: &str = "state";
pub(crate) const SPARE_EXTENSION: &str = "spare";

/// Returns the name of file `number`, zero-padded so that names sort numerically.
pub(crate) fn format_file_name(number: u64, extension: &str) -> String {
    format!("{number:010}.{extension}")
}

/// Returns the number in `name`, or `None` if it is not a numbered file with `extension`.
pub(crate) fn parse_file_number(name: &str, extension: &str) -> Option<u64> {
    name.strip_suffix(extension)?.strip_suffix('.')?.parse().ok()
}

/// Returns the number in the name of a segment or journal file, which its records' positions contain.
pub fn parse_record_file_number(name: &str) -> Option<u64> {
    parse_file_number(name, SEGMENT_EXTENSION)
        .or_else(|| parse_file_number(name, JOURNAL_EXTENSION))
}

/// Whether `name` is a freed segment, whose contents are never read.
pub fn is_spare_file(name: &str) -> bool {
    name.ends_with(SPARE_EXTENSION)
}
