//! Reads what a follower lacks, while the leader keeps writing.
//!
//! A read may see operations that the follower has not received yet. They follow it in the stream,
//! and repeating them is harmless, so the files are equal once the stream has passed the last read.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::verification::{TransferReadiness, verify_records};
use crate::connection::CHUNK_BYTES;
use crate::frame::{FileId, Listing, ManifestEntry, Operation};
use crate::replica::{FileReader, Replica, Writer};

/// A step compares at most this much unindexed data, so that live operations wait only briefly.
const MAX_COMPARED_BYTES: u64 = 16 << 20;

/// A file costs at least as much as reading this many bytes.
const MIN_FILE_BYTES: u64 = 32 << 10;

/// The pause of a catch-up whose next file is being repaired.
const REPAIR_RETRY_DELAY: Duration = Duration::from_millis(50);

/// The same, if the repair needs a follower that is absent.
const ABSENT_HUB_RETRY_DELAY: Duration = Duration::from_millis(500);

/// The file that is being sent.
#[derive(Debug)]
struct Transfer {
    id: FileId,
    reader: FileReader,
    offset: u64,
}

/// The output of [`CatchUp::read_step`].
#[derive(Debug, Default)]
pub(super) struct Step {
    pub operations: Vec<(Operation, Vec<u8>)>,
    /// The pause before the next step, if a file was postponed until its repair.
    pub delay: Option<Duration>,
}

/// The files that remain to be compared and sent.
#[derive(Debug)]
pub(super) struct CatchUp {
    /// Each with the follower's file at the same path, and the bytes by which that is shorter.
    files: VecDeque<(FileId, Option<ManifestEntry>, u64)>,
    /// The total of those byte counts.
    queued_bytes: u64,
    transfer: Option<Transfer>,
    is_protected: bool,
    /// The last hub that a file has waited for.
    awaited_hub: Option<u32>,
}

impl CatchUp {
    pub fn new(
        replica: &Replica,
        listing: &Listing,
        manifest: Vec<ManifestEntry>,
        is_protected: bool,
    ) -> Self {
        let mut entries: BTreeMap<Arc<str>, _> =
            manifest.into_iter().map(|entry| (entry.path.clone(), entry)).collect();
        let to_queued_file = |(id, path): &(FileId, Arc<str>)| {
            let (entry, file) = (entries.remove(path), replica.get_file_state(*id));
            let follower_len = entry.as_ref().map_or(0, |entry| entry.len);
            (*id, entry, file.map_or(0, |file| file.len.saturating_sub(follower_len)))
        };
        let files: VecDeque<_> = listing.files.iter().map(to_queued_file).collect();
        let queued_bytes = files.iter().map(|(_, _, bytes)| bytes).sum();
        Self { queued_bytes, files, transfer: None, is_protected, awaited_hub: None }
    }

    /// Returns the bytes that remain, assuming that each file of the follower is a valid prefix.
    pub fn estimate_remaining_bytes(&self) -> u64 {
        let get_unsent_bytes =
            |transfer: &Transfer| transfer.reader.state().len.saturating_sub(transfer.offset);
        self.queued_bytes + self.transfer.as_ref().map_or(0, get_unsent_bytes)
    }

    pub fn is_finished(&self) -> bool {
        self.files.is_empty() && self.transfer.is_none()
    }

    /// Returns about one chunk of operations. They must be sent before any live operation that is
    /// still queued.
    pub fn read_step(&mut self, writer: &Writer) -> io::Result<Step> {
        let (mut step, mut data_len, mut compared_bytes) = (Step::default(), 0, 0);
        while data_len < CHUNK_BYTES && compared_bytes < MAX_COMPARED_BYTES && step.delay.is_none()
        {
            if let Some(Transfer { id, reader, offset }) = &mut self.transfer {
                let is_removed = writer.replica().get_file_state(*id).is_none();
                let chunk = reader.read_range(*offset, CHUNK_BYTES as u64)?;
                if is_removed || chunk.is_empty() {
                    self.transfer = None;
                    continue;
                }
                let operation = Operation::Write { id: *id, offset: *offset };
                (*offset, data_len) = (*offset + chunk.len() as u64, data_len + chunk.len());
                step.operations.push((operation, chunk));
            } else if let Some((id, entry, missing_bytes)) = self.files.pop_front() {
                self.queued_bytes -= missing_bytes;
                let Some(file) = writer.replica().get_file_state(id) else { continue };
                compared_bytes += MIN_FILE_BYTES.max(file.len - file.summary.valid_len());
                self.begin_transfer(writer, id, entry, &mut step)?;
            } else {
                break;
            }
        }
        Ok(step)
    }

    /// Starts to send the file `id`, except for the follower's `entry` if that is a prefix of it.
    fn begin_transfer(
        &mut self,
        writer: &Writer,
        id: FileId,
        entry: Option<ManifestEntry>,
        step: &mut Step,
    ) -> io::Result<()> {
        let replica = writer.replica();
        let prefix = match &entry {
            Some(entry @ ManifestEntry { digest: Some(_), .. }) => {
                (replica.compute_digest(id, entry.len)? == entry.digest).then_some(entry)
            }
            _ => None,
        };
        if prefix
            .zip(replica.get_file_state(id))
            .is_some_and(|(prefix, file)| prefix.len == file.len)
        {
            return Ok(());
        }
        let Some(reader) = replica.open_reader(id)? else { return Ok(()) };
        let offset = prefix.map_or(0, |prefix| prefix.valid_len);
        step.delay = match verify_records(writer, id, &reader, offset, self.is_protected)? {
            TransferReadiness::Ready => None,
            TransferReadiness::AwaitingRepair => Some(REPAIR_RETRY_DELAY),
            TransferReadiness::AwaitingHub(hub) => {
                if self.awaited_hub.replace(hub) != Some(hub) {
                    let file = replica.data().path().join(&*reader.state().path);
                    let message = "a catch-up waits for the in-sync hub that can repair a file";
                    tracing::warn!(file = %file.display(), hub, "{message}");
                }
                Some(ABSENT_HUB_RETRY_DELAY)
            }
        };
        if step.delay.is_some() {
            self.files.push_back((id, entry, 0));
            return Ok(());
        }
        if prefix.is_none() {
            step.operations.push((Operation::Truncate { id, len: 0 }, Vec::new()));
        }
        self.transfer =
            Some(Transfer { id, reader, offset: prefix.map_or(0, |prefix| prefix.len) });
        Ok(())
    }
}
