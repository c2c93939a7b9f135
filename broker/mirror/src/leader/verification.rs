//! Checks a file before a catch-up ships it, so that no follower replicates avoidable corruption.

use std::io;

use nsq_log::{Position, Record, SkipCause};

use super::repair::{RepairStatus, poll_repair};
use crate::frame::FileId;
use crate::path::parse_segment_number;
use crate::replica::{FileReader, Role, State, Writer};
use crate::summary::Summary;
use crate::tree::FileState;

/// Whether a file may be shipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TransferReadiness {
    /// It is valid, or waiting would not help.
    Ready,
    /// A reply to a repair request is expected soon.
    AwaitingRepair,
    /// It is corrupt, and the in-sync follower on this hub may have it intact.
    AwaitingHub(u32),
}

/// Checks the CRCs from `offset` on, and requests a repair of invalid data. Fails if a commit could
/// otherwise acknowledge a corrupt write. `is_protected` is that of the session.
pub(super) fn verify_records(
    writer: &Writer,
    id: FileId,
    reader: &FileReader,
    offset: u64,
    is_protected: bool,
) -> io::Result<TransferReadiness> {
    let file = reader.state();
    let valid_len = reader.scan_records(Summary::start_at(offset), file.len)?.valid_len();
    let Some(segment) = parse_segment_number(&file.path).filter(|_| valid_len < file.len) else {
        return writer
            .update_state(|state| check_corrupt_write(state))?
            .map(|()| TransferReadiness::Ready);
    };
    let position = Position { segment, offset: valid_len as u32 };
    let rest = reader.read_range(valid_len, u64::MAX)?;
    // Neither is true of the stale data in a reused segment, or of preallocated zeros.
    let is_corrupt_record = Record::parse_size(position, &rest).is_some()
        || Record::find_first(position, &rest).is_some();
    writer.update_state(|state| {
        let readiness = poll_invalid_data(state, id, file, valid_len);
        check_corrupt_write(state)?;
        // Once it is in sync, this follower could replace the only one with an intact copy.
        let absent_hub = state.outbox.find_absent_in_sync_hub();
        let required_hub = absent_hub.filter(|_| is_corrupt_record && !is_protected);
        Ok(required_hub.map_or(readiness, TransferReadiness::AwaitingHub))
    })?
}

/// Requests a repair of the invalid data at `offset`. Sets [`State::has_corrupt_write`] if that may
/// be uncommitted, and no follower has it.
fn poll_invalid_data(
    state: &mut State,
    id: FileId,
    file: &FileState,
    offset: u64,
) -> TransferReadiness {
    // Stale data lies beyond `append_offset`. Each offset ends one term at most, since the data may
    // be committed and beyond repair.
    let may_be_uncommitted = state.role == Role::Leading
        && file.change_tick > state.first_access_tick
        && offset < file.append_offset
        && !file.corrupt_write_offsets.contains(&offset);
    if may_be_uncommitted {
        let is_unrepairable = file.unrepairable_ranges.iter().any(|range| range.contains(&offset));
        if is_unrepairable || !state.outbox.request_repair(id, &file.path, Some(offset)) {
            tracing::error!(file = &*file.path, offset, "a recent write is corrupt");
            state.tree.record_corrupt_write(id, offset);
            state.has_corrupt_write = true;
        }
        return TransferReadiness::AwaitingRepair;
    }
    // It must not wait for a follower to reconcile, since that may be its own.
    match poll_repair(state, id, offset, SkipCause::InvalidTail) {
        RepairStatus::Pending => return TransferReadiness::AwaitingRepair,
        // If this finds records, they reach the follower as live operations.
        RepairStatus::Unrepairable => _ = state.outbox.request_repair(id, &file.path, None),
        RepairStatus::AwaitingFollower => {}
    }
    TransferReadiness::Ready
}

fn check_corrupt_write(state: &State) -> io::Result<()> {
    if state.has_corrupt_write {
        let message = "a write of this term is corrupt on the leader";
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(())
}
