//! Repairs the leader's files from its reconciled followers, while readers retry.

use std::io;
use std::time::Duration;

use nsq_log::SkipCause;

use super::merge::{Merge, list_invalid_ranges};
use crate::frame::FileId;
use crate::json_file::{is_json_file, is_valid_json};
use crate::outbox::FollowerId;
use crate::path::{get_parent, parse_segment_number};
use crate::replica::{State, Writer};

/// How long a repair waits for a follower that is not in sync, after the last reconciled one left.
const FOLLOWER_TIMEOUT: Duration = Duration::from_secs(5);

/// What becomes of invalid data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RepairStatus {
    /// It is a torn write, or no follower has valid data there.
    Unrepairable,
    /// A reply or a reconnection is expected soon.
    Pending,
    /// Only an in-sync follower that has not reconciled may have valid data there.
    AwaitingFollower,
}

/// Fails, and requests a repair, if a follower may have valid data at `offset` of the file `id`.
pub(super) fn check_skip(
    state: &mut State,
    id: FileId,
    offset: u64,
    cause: SkipCause,
) -> io::Result<()> {
    // Only a reconciliation tells a torn write from a committed record that is corrupt.
    let is_compared = cause == SkipCause::Corruption || state.outbox.are_in_sync_hubs_reconciled();
    if is_compared && poll_repair(state, id, offset, cause) == RepairStatus::Unrepairable {
        return Ok(());
    }
    let message =
        format!("the data at offset {offset} is corrupt, and awaits a repair from a replica");
    Err(io::Error::new(io::ErrorKind::ResourceBusy, message))
}

/// Requests a repair of the invalid data at `offset` of the file `id`, unless that cannot succeed.
pub(super) fn poll_repair(
    state: &mut State,
    id: FileId,
    offset: u64,
    cause: SkipCause,
) -> RepairStatus {
    let Some(file) = state.tree.files().get(&id) else { return RepairStatus::Unrepairable };
    // A reconciliation has already compared what the summary does not cover.
    let is_torn_write = cause == SkipCause::InvalidTail && offset >= file.summary.valid_len();
    if is_torn_write || file.unrepairable_ranges.iter().any(|range| range.contains(&offset)) {
        RepairStatus::Unrepairable
    } else if state.outbox.request_repair(id, &file.path, Some(offset))
        || state.outbox.last_follower_time().is_some_and(|time| time.elapsed() < FOLLOWER_TIMEOUT)
    {
        RepairStatus::Pending
    } else if state.outbox.are_in_sync_hubs_reconciled() {
        RepairStatus::Unrepairable
    } else {
        RepairStatus::AwaitingFollower
    }
}

/// Handles a follower's copy `remote` of the file `id`.
pub(super) fn handle_reply(
    writer: &Writer,
    follower_id: FollowerId,
    id: FileId,
    remote: &[u8],
) -> io::Result<()> {
    let (mut is_patched, mut invalid_ranges, mut read_tick) = (false, Vec::new(), 0);
    if let Some(reader) = writer.replica().open_reader(id)? {
        let (path, local) = (&reader.state().path, reader.read_range(0, u64::MAX)?);
        if let Some(segment) = parse_segment_number(path) {
            let merge = Merge::compute(segment, &local, remote, reader.state().len);
            is_patched = apply_merge(writer, path, Some(id), &merge, &local, remote)?;
            (invalid_ranges, read_tick) =
                (list_invalid_ranges(segment, &local), reader.open_tick());
        } else if is_json_file(path) {
            repair_json_file(writer, id, path, &local, remote)?;
        }
    }
    writer.update_state(|state| {
        let offsets = state.outbox.record_reply(id, follower_id, is_patched);
        if offsets.is_empty() {
            return;
        }
        if state.tree.files().get(&id).is_some_and(|file| file.change_tick < read_tick) {
            state.tree.mark_unrepairable(id, invalid_ranges.into_iter());
        }
        state.tree.mark_unrepairable(id, offsets.into_iter().map(|offset| offset..offset + 1));
        state.tree.discard_summary(id);
    })
}

/// Durably writes the patches of `merge` to the file `path`, if that is still the file
/// `expected_id`. Returns whether it wrote any.
pub(super) fn apply_merge(
    writer: &Writer,
    path: &str,
    expected_id: Option<FileId>,
    merge: &Merge,
    local: &[u8],
    remote: &[u8],
) -> io::Result<bool> {
    if merge.patches.is_empty() || writer.replica().lock_state().tree.find_file(path) != expected_id
    {
        return Ok(false);
    }
    let (id, file) = writer.open_file(path, true)?;
    let mut patched_bytes = 0;
    for range in &merge.patches {
        let old_bytes = &local[range.start.min(local.len())..range.end.min(local.len())];
        if writer.patch_file(id, &*file, range.start as u64, old_bytes, &remote[range.clone()])? {
            patched_bytes += range.len();
        }
    }
    writer.sync_file(id, &*file)?;
    writer.sync_directory(get_parent(path))?;
    let path = writer.replica().data().path().join(path);
    tracing::info!(file = %path.display(), patched_bytes, "restored records from a replica");
    Ok(patched_bytes > 0)
}

/// Overwrites the JSON file `path` with `remote` if only that is valid, unless a broker has replaced
/// `expected_id` with a newer version.
pub(super) fn repair_json_file(
    writer: &Writer,
    expected_id: FileId,
    path: &str,
    local: &[u8],
    remote: &[u8],
) -> io::Result<()> {
    if is_valid_json(local) || !is_valid_json(remote) {
        return Ok(());
    }
    let (id, file) = writer.open_file(path, false)?;
    if id != expected_id {
        return Ok(());
    }
    tracing::warn!(file = path, "replacing a corrupt file with a replica's");
    writer.write_file(id, &*file, remote, 0)?;
    writer.truncate_file(id, &*file, remote.len() as u64)?;
    writer.sync_file(id, &*file)
}
