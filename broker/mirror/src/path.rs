//! Paths within a replica's data directory: `FILE`, `topics/TOPIC` and `topics/TOPIC/FILE`.

use std::io;

pub(crate) const TOPICS: &str = "topics";

/// The suffix of a deleted topic's directory, which is not mirrored.
pub(crate) const DELETED_SUFFIX: &str = ".deleted";

/// The suffix of a file or directory that a follower has received but not installed.
pub(crate) const STAGED_SUFFIX: &str = ".staged";

/// Returns the directory that contains `path`. That of a top-level entry is empty.
pub(crate) fn get_parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// Returns the last component of `path`.
pub(crate) fn get_file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// Returns the path of the entry `name` in `directory`.
pub(crate) fn join_path(directory: &str, name: &str) -> String {
    if directory.is_empty() { name.to_owned() } else { format!("{directory}/{name}") }
}

/// Returns the segment number of a file that consists of records.
pub(crate) fn parse_segment_number(path: &str) -> Option<u64> {
    nsq_log::parse_record_file_number(get_file_name(path))
}

/// Whether `path` is a topic's directory.
pub(crate) fn is_topic_path(path: &str) -> bool {
    get_parent(path) == TOPICS && has_valid_name(path)
}

/// Whether `path` is a top-level file or a topic's file.
pub(crate) fn is_file_path(path: &str) -> bool {
    has_valid_name(path)
        && if path.contains('/') { is_topic_path(get_parent(path)) } else { path != TOPICS }
}

/// Fails unless `path`, which came from a peer or from a stored file, satisfies `is_valid`.
pub(crate) fn validate_path(path: &str, is_valid: fn(&str) -> bool) -> io::Result<()> {
    if is_valid(path) {
        return Ok(());
    }
    let message = format!("path {path:?} is outside the mirrored tree");
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}

fn has_valid_name(path: &str) -> bool {
    let name = get_file_name(path);
    !matches!(name, "" | "." | "..")
        && !name.contains('\0')
        && !name.ends_with(DELETED_SUFFIX)
        && !name.ends_with(STAGED_SUFFIX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_inside_the_tree_are_valid() {
        assert!(is_file_path("catalog.json") && is_file_path("topics/a/1.log"));
        assert!(is_topic_path("topics/a"));
        let invalid_paths = ["", "..", "/a", "../a", "topics", "topics/..", "topics/../a", "a/b/c"];
        let reserved_paths = ["topics/a.deleted", "topics/a.staged/b", "topics/a/b/c", "topics//a"];
        for path in invalid_paths.into_iter().chain(reserved_paths) {
            assert!(!is_file_path(path) && !is_topic_path(path), "{path}");
        }
    }
}
