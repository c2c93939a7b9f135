//! Converts a hub's data directory to format 2, in which its topics belong to its own shard.
//!
//! `FORMAT` changes first, so a release that knows only format 1 rejects the directory before any
//! topic has moved. `shards/` appears last, by a rename. Until then the migration is incomplete,
//! and each start repeats it.

use std::io;

use super::format::{Format, FormatFile};
use super::{SHARDS_DIRECTORY, TOPICS_DIRECTORY};
use crate::Directory;
use crate::disk::ignore_not_found;

const STAGING_DIRECTORY: &str = "shards.new";
const CATALOG_FILE: &str = "catalog.json";

/// Makes `root` a format-2 directory, unless it is one. Its topics, if any, move to shard `ordinal`.
pub(super) fn migrate_to_shards(
    root: &Directory,
    format_file: &FormatFile,
    format: Option<Format>,
    ordinal: u32,
) -> io::Result<()> {
    let entries = root.list_entries()?;
    let has_entry = |expected: &str| entries.iter().any(|(name, _)| name == expected);
    let is_complete = has_entry(SHARDS_DIRECTORY);
    // Written again after an interruption, since its fsync may have failed.
    if !is_complete || format != Some(Format::Sharded) {
        format_file.write(Format::Sharded)?;
        format_file.sync()?;
    }
    if !is_complete {
        let staging = root.child(STAGING_DIRECTORY);
        let shard = staging.child(&ordinal.to_string());
        let data = shard.child("data");
        staging.create()?;
        if has_entry(TOPICS_DIRECTORY) {
            data.create()?;
            // The destination must be durable first, or a power loss could orphan the topics.
            [root, &staging, &shard].into_iter().try_for_each(Directory::sync)?;
            if let Some(catalog) = root.read(CATALOG_FILE)? {
                data.replace(CATALOG_FILE, &catalog)?;
            }
            root.move_entry(TOPICS_DIRECTORY, &data)?;
            tracing::info!(shard = ordinal, "moved the topics of format 1 to the hub's shard");
        }
        // Also if an earlier process moved the topics, and was killed before this fsync.
        ignore_not_found(data.sync())?;
        root.sync()?;
        root.rename(STAGING_DIRECTORY, SHARDS_DIRECTORY)?;
    }
    // A new `topics/` must not be durable before `shards/`, or it would be migrated too.
    root.sync()
}
