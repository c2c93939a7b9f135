//! Applies the leader's frames to a follower's files.

use std::collections::BTreeSet;
use std::io;

use bytes::Bytes;

use super::capacity::check_capacity;
use super::target_set::TargetSet;
use crate::connection::CHUNK_BYTES;
use crate::frame::{
    FileId, LeaderFrame, Listing, MAX_FRAME_LEN, Operation, StreamPosition, create_frame_error,
};
use crate::replica::Writer;

/// Writing this much to the page cache takes about as long as waking another thread.
const MAX_INLINE_BYTES: usize = 128 << 10;

/// What a batch asks the session to do.
#[derive(Debug, Default)]
pub(super) struct BatchOutcome {
    /// The position of the batch's last mark.
    pub position: Option<StreamPosition>,
    pub is_commit: bool,
    /// Whether the batch has a mark whose ack must not wait for an fsync.
    pub needs_write_ack: bool,
    pub fetched_files: Vec<(FileId, Vec<u8>)>,
}

#[derive(Debug)]
enum Phase {
    AwaitingListing,
    /// The follower reconciles in place, with a leader that has `required_bytes`.
    InPlace {
        required_bytes: u64,
    },
    Staging {
        required_bytes: u64,
    },
    Live,
}

/// Applies a session's frames in order.
#[derive(Debug)]
pub(super) struct Applier {
    writer: Writer,
    phase: Phase,
    targets: TargetSet,
}

impl Applier {
    pub fn new(writer: Writer) -> Self {
        Self { targets: TargetSet::new(writer.clone()), writer, phase: Phase::AwaitingListing }
    }

    /// Whether `frames` are only small writes, which need no blocking thread.
    pub fn can_apply_inline(&self, frames: &[(LeaderFrame, Bytes)]) -> bool {
        use LeaderFrame::{Apply, Heartbeat, Mark};
        matches!(self.phase, Phase::Live)
            && frames.iter().map(|(_, data)| data.len()).sum::<usize>() <= MAX_INLINE_BYTES
            && (frames.iter()).all(|frame| {
                matches!(frame.0, Heartbeat | Mark { .. } | Apply(Operation::Write { .. }))
            })
    }

    pub fn apply_batch(&mut self, frames: Vec<(LeaderFrame, Bytes)>) -> io::Result<BatchOutcome> {
        let result = self.apply_frames(frames);
        if let Phase::Staging { required_bytes } = self.phase
            && result.as_ref().is_err_and(nsq_log::is_disk_full)
            && let Err(error) = self.abort_staging(required_bytes)
        {
            tracing::warn!(%error, "cannot remove the staged files from a full volume");
        }
        result
    }

    /// Frees the staged files' space, which the hub's other shards need for their checkpoints.
    fn abort_staging(&mut self, required_bytes: u64) -> io::Result<()> {
        // The size of the old and the staged files is what the volume is known to hold.
        let max_bytes = self.writer.replica().lock_state().tree.total_bytes();
        self.targets.close_files();
        self.writer.recover()?;
        let fits_in_place = required_bytes <= max_bytes
            && check_capacity(self.writer.replica(), required_bytes).is_ok();
        self.writer.update_state(|state| state.needs_in_place_reconciliation = fits_in_place)
    }

    fn apply_frames(&mut self, frames: Vec<(LeaderFrame, Bytes)>) -> io::Result<BatchOutcome> {
        let mut outcome = BatchOutcome::default();
        for (header, data) in frames {
            match (header, matches!(self.phase, Phase::AwaitingListing)) {
                (LeaderFrame::Heartbeat, _) => self.targets.close_files(),
                (LeaderFrame::Fetch { id, path }, _) => {
                    outcome.fetched_files.push((id, self.read_file(&path)?));
                }
                (LeaderFrame::Begin { listing, is_protected }, true) => {
                    self.begin_reconciliation(&listing, is_protected)?;
                }
                (LeaderFrame::Apply(operation), false) => {
                    self.targets.apply_operation(&operation, &data).map_err(|error| {
                        let path = self.writer.replica().data().path().display();
                        io::Error::new(error.kind(), format!("{operation:?} in {path}: {error}"))
                    })?;
                }
                (LeaderFrame::Mark { position, is_commit }, false) => {
                    self.targets.install_staged_files()?;
                    self.phase = Phase::Live;
                    outcome.position = Some(position);
                    outcome.is_commit |= is_commit;
                    outcome.needs_write_ack |= !is_commit;
                }
                _ => {
                    return Err(create_frame_error(
                        "a session must start with exactly one listing",
                    ));
                }
            }
        }
        // Other shards may be catching up on the same volume.
        if let Phase::InPlace { required_bytes } = self.phase {
            check_capacity(self.writer.replica(), required_bytes)?;
        }
        Ok(outcome)
    }

    fn begin_reconciliation(&mut self, listing: &Listing, is_protected: bool) -> io::Result<()> {
        if is_protected {
            self.phase = Phase::Staging { required_bytes: listing.total_bytes };
        } else {
            check_capacity(self.writer.replica(), listing.total_bytes)?;
            self.phase = Phase::InPlace { required_bytes: listing.total_bytes };
            self.writer.mark_incomplete()?;
            let file_paths = listing.files.iter().map(|(_, path)| path);
            let paths: BTreeSet<&str> =
                file_paths.chain(&listing.directories).map(|path| &**path).collect();
            self.writer.remove_matching(|path| !paths.contains(path))?;
        }
        self.targets.add_listing(listing, is_protected)
    }

    /// Returns the contents of the file `path`, which are empty if it is missing or unreadable.
    fn read_file(&self, path: &str) -> io::Result<Vec<u8>> {
        let replica = self.writer.replica();
        let Some(id) = replica.lock_state().tree.find_file(path) else { return Ok(Vec::new()) };
        let max_len = (MAX_FRAME_LEN - CHUNK_BYTES) as u64;
        let reader = replica.open_reader(id)?;
        Ok(reader.and_then(|reader| reader.read_range(0, max_len).ok()).unwrap_or_default())
    }
}
