//! Encodes messages into blocks, after deduplication and the channels' filters.

use std::collections::VecDeque;

use nsq_log::RecordWriter;
use nsq_protocol::Bodies;
use nsq_settings::{Filter, Pointer};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::block::{DedupKeys, Fingerprint, Header, MAX_BLOCK_BYTES, TargetCursors};
use crate::dedup_window::DedupWindow;
use crate::{CursorId, MessageRange, Nanos};

/// How many keys are looked up in succession, so that their cache misses overlap.
const DEDUP_BATCH_SIZE: usize = 64;

/// The steps that messages have already passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// They have yet to be deduplicated and retained.
    NeedsDeduplication,
    /// They have yet to be fanned out to the channels.
    NeedsFanOut,
    /// Their header names their targets.
    HasTargets,
}

/// The cursors that receive a topic's new messages.
#[derive(Debug, Default)]
pub(super) struct FanOut {
    /// The targets of a message that matches every filter.
    pub targets: TargetCursors,
    /// The ids of those targets.
    pub target_ids: Vec<CursorId>,
    pub filters: Vec<CursorFilter>,
    pub is_retained: bool,
}

/// The filter of one channel.
#[derive(Debug)]
pub(super) struct CursorFilter {
    pub cursor_id: CursorId,
    pub filter: Filter,
}

/// What one append has excluded. It counts only if the append succeeds.
#[derive(Debug, Default)]
pub(super) struct AppendCounts {
    pub duplicates: u64,
    pub keyless: u64,
    /// Parallel to [`FanOut::filters`], or empty.
    pub filtered: Vec<u64>,
}

/// Adds blocks to one append.
pub(super) struct BlockWriter<'a, 'r> {
    pub records: &'a mut RecordWriter<'r>,
    pub fan_out: &'a FanOut,
    /// `None` if the topic does not deduplicate.
    pub dedup_key: Option<&'a Pointer>,
    pub dedup_window: &'a mut DedupWindow,
    pub counts: &'a mut AppendCounts,
    pub now: Nanos,
}

/// The result of a message's deduplication.
#[derive(Clone, Copy, Default)]
struct DedupResult {
    /// `None` if the message has no key.
    fingerprint: Option<Fingerprint>,
    is_duplicate: bool,
}

/// Consecutive messages with the same targets, which will share a block.
#[derive(Default)]
struct PendingBlock {
    count: u16,
    bodies: Vec<u8>,
    fingerprints: Vec<u8>,
    excluded_ids: Vec<CursorId>,
}

impl BlockWriter<'_, '_> {
    /// Writes the bodies of `batches` in blocks based on `header`, with consecutive ids from that
    /// of `header`. Returns the number of ids used.
    pub fn write(&mut self, mut header: Header, stage: Stage, batches: &[Bodies]) -> u64 {
        if stage != Stage::HasTargets {
            header.targets = self.fan_out.targets.clone();
            header.is_retained |= stage == Stage::NeedsDeduplication
                && (self.fan_out.is_retained || header.is_redrivable_when_read());
        }
        // A dead letter is its message's last copy, even if an earlier one had the same key.
        let dedup_key = self
            .dedup_key
            .filter(|_| stage == Stage::NeedsDeduplication && header.origin.is_none());
        let first_id = header.messages.first_id;
        if dedup_key.is_some() || (stage != Stage::HasTargets && !self.fan_out.filters.is_empty()) {
            let (sequence, old_duplicates) = (header.sequence.take(), self.counts.duplicates);
            self.write_filtered(&mut header, dedup_key, batches);
            header.sequence = sequence;
            if self.counts.duplicates > old_duplicates {
                header.set_requires_flush();
            }
        } else {
            self.write_verbatim(&mut header, batches);
        }
        // A sequence number is in the block with its batch's last message, or else in an empty block after it.
        if header.sequence.is_some() {
            header.messages.count = 0;
            self.records.push(|output| header.encode(output));
        }
        header.messages.first_id - first_id
    }

    /// Packs bodies into as few blocks as possible, and leaves the next id in `header`.
    fn write_verbatim(&mut self, header: &mut Header, batches: &[Bodies]) {
        let mut sequence = header.sequence.take();
        let mut batches = batches.iter().copied();
        let mut remaining = Bodies::default();
        loop {
            // The header has the number of bodies, so they are counted before they are copied.
            let sources = std::iter::once(remaining).chain(batches.clone());
            let (mut count, mut bytes) = (0, 0);
            while count < MessageRange::MAX_COUNT && bytes < MAX_BLOCK_BYTES {
                if let Some(body) = remaining.next() {
                    (count, bytes) = (count + 1, bytes + 4 + body.len());
                } else if let Some(batch) = batches.next() {
                    remaining = batch;
                } else {
                    break;
                }
            }
            if count == 0 {
                header.sequence = sequence;
                return;
            }
            header.messages.count = count;
            header.sequence = sequence.take_if(|_| remaining.0.is_empty() && batches.len() == 0);
            self.records.push(|output| {
                header.encode(output);
                for Bodies(encoded) in sources {
                    let length = encoded.len().min(bytes);
                    output.extend_from_slice(&encoded[..length]);
                    bytes -= length;
                    if bytes == 0 {
                        break;
                    }
                }
            });
            header.messages.first_id += u64::from(count);
        }
    }

    /// Deduplicates and filters each message, and leaves the next id in `header`.
    fn write_filtered(
        &mut self,
        header: &mut Header,
        dedup_key: Option<&Pointer>,
        batches: &[Bodies],
    ) {
        self.counts.filtered.resize(self.fan_out.filters.len(), 0);
        let (mut block, mut excluded_ids) = (PendingBlock::default(), Vec::new());
        let (mut unchecked, mut results) = (batches.iter().copied().flatten(), VecDeque::new());
        for body in unchecked.clone() {
            if let Some(key) = dedup_key.filter(|_| results.is_empty()) {
                self.deduplicate(key, unchecked.by_ref().take(DEDUP_BATCH_SIZE), &mut results);
            }
            let DedupResult { fingerprint, is_duplicate } = results.pop_front().unwrap_or_default();
            if is_duplicate {
                self.finish_block(&mut block, header);
                header.messages.first_id += 1;
                continue;
            }

            excluded_ids.clear();
            for (entry, filtered_count) in
                self.fan_out.filters.iter().zip(&mut self.counts.filtered)
            {
                if !entry.filter.matches(body) {
                    excluded_ids.push(entry.cursor_id);
                    *filtered_count += 1;
                }
            }
            if excluded_ids != block.excluded_ids
                || block.count == MessageRange::MAX_COUNT
                || block.bodies.len() >= MAX_BLOCK_BYTES
            {
                self.finish_block(&mut block, header);
                block.excluded_ids.clone_from(&excluded_ids);
            }
            Bodies::push(&mut block.bodies, body);
            block.fingerprints.extend_from_slice(fingerprint.as_slice().as_flattened());
            block.count += 1;
        }
        self.finish_block(&mut block, header);
    }

    /// Adds the values at `key` in `bodies` to the window. `results` must be empty.
    fn deduplicate<'b>(
        &mut self,
        key: &Pointer,
        bodies: impl Iterator<Item = &'b [u8]>,
        results: &mut VecDeque<DedupResult>,
    ) {
        // The pointer seeds the hash, so that changing the setting cannot cause false duplicates.
        let seed = xxh3_64(key.as_str().as_bytes());
        results.extend(bodies.map(|body| {
            let hash = key.find(body).map(|value| xxh3_128_with_seed(value.as_bytes(), seed));
            DedupResult { fingerprint: hash.map(u128::to_le_bytes), is_duplicate: false }
        }));
        for DedupResult { fingerprint, is_duplicate } in results {
            *is_duplicate = fingerprint
                .is_some_and(|fingerprint| !self.dedup_window.insert(fingerprint, self.now));
            self.counts.keyless += u64::from(fingerprint.is_none());
            self.counts.duplicates += u64::from(*is_duplicate);
        }
    }

    /// Writes `block`, unless nothing would read it, and leaves it empty.
    fn finish_block(&mut self, block: &mut PendingBlock, header: &mut Header) {
        if block.count == 0 {
            return;
        }
        header.targets = if block.excluded_ids.is_empty() {
            self.fan_out.targets.clone()
        } else {
            let ids = self.fan_out.target_ids.iter().copied();
            TargetCursors::Only(ids.filter(|id| !block.excluded_ids.contains(id)).collect())
        };
        let fingerprints = std::mem::take(&mut block.fingerprints);
        header.keys =
            (!fingerprints.is_empty()).then_some(DedupKeys { time: self.now, fingerprints });
        header.messages.count = std::mem::take(&mut block.count);
        if header.is_retained || header.keys.is_some() || !header.targets.is_empty() {
            self.records.push(|output| {
                header.encode(output);
                output.extend_from_slice(&block.bodies);
            });
        }
        header.messages.first_id += u64::from(header.messages.count);
        if let Some(keys) = header.keys.take() {
            block.fingerprints = keys.fingerprints;
            block.fingerprints.clear();
        }
        block.bodies.clear();
    }
}
