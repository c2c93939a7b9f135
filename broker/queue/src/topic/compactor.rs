//! Frees the segments that no cursor needs, and compacts those of which little is needed.

mod live_data;

use std::collections::{BTreeMap, BTreeSet};

use nsq_log::{AppendError, Position, QuotaPolicy};
use nsq_protocol::Bodies;

use crate::block::Header;
use crate::cursor::Run;
use crate::cursor_set::CursorSet;
use crate::range::BlockLocation;
use crate::topic_log::TopicLog;
use crate::{MessageRange, Nanos, SECOND};
pub(super) use live_data::{LiveData, truncate_ephemeral_backlogs};

/// A segment is sparse if it is at least this many times as large as its live messages.
const SPARSE_RATIO: u64 = 4;

/// How long a segment must stay sparse before it is compacted. Most messages are finished by then.
const COMPACTION_DELAY: Nanos = SECOND;

/// The bytes after which one round compacts no further segment, which bounds its pause.
const MAX_COMPACTED_BYTES: u64 = 4 << 20;

/// Maps the positions of old blocks to their copies.
pub(super) type Relocations = BTreeMap<Position, BlockLocation>;

/// Decides which segments to free, and copies live messages out of sparse ones.
///
/// Both take effect only after a successful flush, so that a power failure leaves either the
/// original or the copy.
#[derive(Debug, Default)]
pub(super) struct Compactor {
    /// Segments that no cursor needs, to be freed after the next flush.
    finished_segments: BTreeSet<u64>,
    /// Whether the flush in progress frees segments.
    is_freeing: bool,
    /// Since when each sparse segment has been sparse.
    sparse_since: BTreeMap<u64, Nanos>,
    /// Copies that replace their originals after the next flush.
    relocations: Relocations,
    /// The first segment with such copies, which no cursor refers to yet.
    first_copy_segment: Option<u64>,
    /// The last checkpoint still refers to the originals.
    has_unsaved_relocations: bool,
    /// The last checkpoint that is known to be on the disk still refers to the originals.
    has_unflushed_relocations: bool,
    /// While flushes fail, copies would only fill the disk.
    has_flush_failed: bool,
    /// The segments with pages of the delay index to which some checkpoint has referred.
    page_segments: BTreeSet<u64>,
}

/// The work that a successful flush allows.
#[derive(Debug)]
pub(super) struct PendingCompaction {
    finished_segments: BTreeSet<u64>,
    relocations: Relocations,
    /// The flush includes a checkpoint with all earlier relocations.
    includes_earlier_relocations: bool,
}

impl PendingCompaction {
    /// Whether `segment` will be freed, and so need not be flushed.
    pub fn will_free(&self, segment: u64) -> bool {
        self.finished_segments.contains(&segment)
    }
}

impl Compactor {
    /// Whether the log may take copies: flushes succeed, and no earlier copy waits for one.
    pub fn can_copy(&self) -> bool {
        self.first_copy_segment.is_none() && !self.has_flush_failed
    }

    /// Whether the flush in progress or the next one frees a segment.
    pub fn has_finished_segments(&self) -> bool {
        self.is_freeing || !self.finished_segments.is_empty()
    }

    /// Iterates over the segments that have been sparse long enough to be compacted.
    pub fn iter_due_segments(&self, now: Nanos) -> impl Iterator<Item = u64> {
        let due =
            self.sparse_since.iter().filter(move |(_, since)| *since + COMPACTION_DELAY <= now);
        due.map(|(segment, _)| *segment)
    }

    /// Marks the finished segments and, if `may_relocate` is set, compacts sparse ones. Returns
    /// whether some of that work remains.
    pub fn compact(
        &mut self,
        log: &mut TopicLog,
        live_data: &LiveData,
        may_relocate: bool,
        now: Nanos,
    ) -> bool {
        let live_bytes = live_data.estimate_bytes_by_segment(log, self.first_copy_segment);
        let mut sparse_since = BTreeMap::new();
        for (segment, length) in log.storage().sealed_segments() {
            if live_bytes[&segment] == 0 {
                self.finished_segments.insert(segment);
            } else if live_bytes[&segment].saturating_mul(SPARSE_RATIO) <= length.into() {
                sparse_since
                    .insert(segment, self.sparse_since.get(&segment).copied().unwrap_or(now));
            }
        }
        self.sparse_since = sparse_since;

        let (mut selected_segments, mut selected_bytes) = (BTreeSet::new(), 0);
        if may_relocate && self.can_copy() {
            for segment in self.iter_due_segments(now) {
                if selected_bytes < MAX_COMPACTED_BYTES {
                    selected_segments.insert(segment);
                    selected_bytes += live_bytes[&segment];
                }
            }
        }
        if !selected_segments.is_empty() {
            let mut blocks = live_data.collect_ids_by_block(&selected_segments).into_iter();
            if let Err(error) =
                blocks.try_for_each(|(position, ids)| self.copy_block(position, &ids, log))
            {
                tracing::warn!(%error, segments = ?selected_segments, "failed to compact log segments");
            }
        }
        !self.sparse_since.is_empty() || !self.finished_segments.is_empty()
    }

    /// Records that a checkpoint has all applied relocations.
    pub fn record_checkpoint(&mut self) {
        self.has_unsaved_relocations = false;
    }

    /// Records that a checkpoint refers to the current pages of `cursors`.
    pub fn record_pages(&mut self, cursors: &CursorSet) {
        let runs = cursors.iter().flat_map(|queue| queue.cursor().delay_queue().iter_runs());
        self.page_segments.extend(runs.filter_map(Run::pages_end).map(|end| end.segment));
    }

    /// Records a failed checkpoint. Segments are still freed, since nothing else helps a full disk,
    /// unless the last checkpoint needs them for unfinished messages.
    pub fn fail_checkpoint(&mut self, log: &TopicLog) {
        if self.has_unsaved_relocations {
            self.finished_segments.clear();
        }
        // Pages index earlier blocks, so they are needed only if an earlier segment remains.
        let mut segments = log.storage().sealed_segments().map(|(segment, _)| segment);
        if let Some(first_kept) = segments.find(|segment| !self.finished_segments.contains(segment))
        {
            self.finished_segments
                .retain(|segment| *segment < first_kept || !self.page_segments.contains(segment));
        }
    }

    /// Takes the work that waits for the next flush.
    pub fn begin_flush(&mut self) -> PendingCompaction {
        self.is_freeing = !self.finished_segments.is_empty();
        PendingCompaction {
            finished_segments: std::mem::take(&mut self.finished_segments),
            relocations: std::mem::take(&mut self.relocations),
            includes_earlier_relocations: !self.has_unsaved_relocations,
        }
    }

    /// Frees the finished segments. Returns the relocations, which the caller must apply and then
    /// save in a snapshot.
    pub fn complete_flush(
        &mut self,
        pending: PendingCompaction,
        log: &mut TopicLog,
    ) -> Relocations {
        for segment in pending.finished_segments {
            log.storage_mut().free_segment(segment);
            self.page_segments.remove(&segment);
        }
        (self.is_freeing, self.has_flush_failed) = (false, false);
        self.has_unflushed_relocations &= !pending.includes_earlier_relocations;
        if !pending.relocations.is_empty() {
            self.first_copy_segment = None;
            (self.has_unsaved_relocations, self.has_unflushed_relocations) = (true, true);
        }
        pending.relocations
    }

    /// Records a failed flush, which may also have lost the copies and checkpoints written meanwhile.
    pub fn fail_flush(&mut self) {
        self.is_freeing = false;
        self.finished_segments.clear();
        self.relocations.clear();
        (self.first_copy_segment, self.has_flush_failed) = (None, true);
        self.has_unsaved_relocations = self.has_unflushed_relocations;
    }

    /// Appends a copy without targets of the messages `live_ids` of the block at `position`. Finished
    /// messages between them become empty bodies, so that ids stay consecutive.
    fn copy_block(
        &mut self,
        position: Position,
        live_ids: &BTreeSet<u64>,
        log: &mut TopicLog,
    ) -> Result<(), AppendError> {
        let (Some(&first_id), Some(&last_id)) = (live_ids.first(), live_ids.last()) else {
            return Ok(());
        };
        let Some(block) = log.read_at(position)? else { return Ok(()) };
        let original = block.header.messages;
        let messages =
            MessageRange { first_id, count: (last_id - first_id + 1) as u16, ..original };
        let mut payload = Vec::new();
        let Header { due, origin, .. } = block.header;
        Header { due, origin, ..Header::new(messages) }.encode(&mut payload);
        for (id, body) in
            (original.first_id..).zip(block.bodies).filter(|(id, _)| messages.contains(*id))
        {
            Bodies::push(&mut payload, if live_ids.contains(&id) { body } else { &[] });
        }
        let copy_position = log.append(payload.len(), QuotaPolicy::Bypass, |records| {
            records.push(|output| output.extend_from_slice(&payload));
        })?;
        let bytes_per_message =
            (log.end().offset - copy_position.offset).div_ceil(live_ids.len() as u32);
        self.first_copy_segment.get_or_insert(copy_position.segment);
        self.relocations
            .insert(position, BlockLocation { position: copy_position, bytes_per_message });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TOPIC_CURSOR;
    use crate::due::Due;
    use crate::handoff::HandoffSender;
    use crate::range::StoredRange;
    use crate::test_support::{SEGMENT_BYTES, append_block, create_log, create_memory_budget};

    /// Creates a log with one sealed segment, and returns its first message.
    fn create_sealed_log() -> (TopicLog, StoredRange) {
        let mut log = create_log();
        let message = append_block(&mut log, &["live"]).to_range();
        while log.end().segment == message.segment() {
            append_block(&mut log, &[&"x".repeat(SEGMENT_BYTES as usize / 4)]);
        }
        (log, message)
    }

    fn compact_log(
        compactor: &mut Compactor,
        log: &mut TopicLog,
        live: Option<StoredRange>,
        now: Nanos,
    ) {
        let mut cursors = CursorSet::new(0, create_memory_budget());
        live.into_iter().for_each(|range| {
            _ = cursors.get_internal_mut(TOPIC_CURSOR).schedule(Due::IMMEDIATELY, range)
        });
        let sender = &HandoffSender::new(fastrand::Rng::with_seed(1));
        compactor.compact(
            log,
            &LiveData { cursors: &cursors, sender, needs_unflushed_log: false },
            true,
            now,
        );
    }

    #[test]
    fn finished_segment_is_freed_only_after_a_successful_flush() {
        let ((mut log, _), mut compactor) = (create_sealed_log(), Compactor::default());
        compact_log(&mut compactor, &mut log, None, 0);
        compactor.fail_flush();
        let pending = compactor.begin_flush();
        compactor.complete_flush(pending, &mut log);
        compact_log(&mut compactor, &mut log, None, 0);
        assert_eq!(log.storage().sealed_segments().count(), 1);
        let pending = compactor.begin_flush();
        compactor.complete_flush(pending, &mut log);
        assert_eq!(log.storage().sealed_segments().count(), 0);
    }

    #[test]
    fn live_message_is_copied_out_of_a_sparse_segment_after_the_delay() {
        let ((mut log, message), mut compactor) = (create_sealed_log(), Compactor::default());
        let old_end = log.end();
        compact_log(&mut compactor, &mut log, Some(message), 0);
        assert_eq!(log.end(), old_end);
        compact_log(&mut compactor, &mut log, Some(message), COMPACTION_DELAY);
        let pending = compactor.begin_flush();
        assert!(!pending.will_free(message.segment()));
        let location = compactor.complete_flush(pending, &mut log)[&message.position()];
        let bodies = log.read_bodies(&StoredRange { location, ..message }).unwrap().unwrap();
        assert_eq!(bodies.collect::<Vec<_>>(), [b"live"]);
    }
}
