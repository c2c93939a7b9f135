//! Ordering by key: at most one message of each key is outstanding.
//!
//! A bounded number of messages wait in memory for their key. Beyond that bound a key *overflows*:
//! its messages are only counted as the channel reads them, and are found again in the log once
//! the key is unlocked. So a blocked key neither grows memory nor delays other keys.

use std::collections::VecDeque;
use std::io;
use std::ops::RangeInclusive;

use nsq_protocol::Bodies;
use nsq_settings::Pointer;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::body_cache::{BodyCache, CacheSlot};
use super::key_queue::{BufferedMessage, KeyQueue};
use super::scan_history::ScanHistory;
use super::{EmittedMessage, QueueSize};
use crate::block::Header;
use crate::range::{BacklogHead, MAX_STORED_VALUE, Relocation, StoredRange};
use crate::topic_log::TopicLog;
use crate::{CursorId, MILLISECOND, Nanos, SECOND};

/// The number of buffered messages at which the channel stops reading the backlog.
const MAX_BUFFERED: usize = 8192;

/// A key with this many buffered messages overflows. Few keys can be that busy, so few need a scan.
const MAX_BUFFERED_PER_KEY: usize = MAX_BUFFERED / 32;

/// The bounds of [`KeyedSequencer::spare_buffers`], which together have about a full buffer's size.
const MAX_SPARE_BUFFERS: usize = 1024;
const MAX_SPARE_CAPACITY: usize = MAX_BUFFERED / MAX_SPARE_BUFFERS;

/// The number of locked keys at which the channel stops reading the backlog.
const MAX_KEYS: usize = 100_000;

/// If the buffer is full, a key whose message has been outstanding for this long overflows.
const BLOCKED_KEY_TIMEOUT: Nanos = SECOND;

/// How often to check [`BLOCKED_KEY_TIMEOUT`] while the buffer is full.
pub(super) const BLOCKED_KEY_CHECK_INTERVAL: Nanos = 250 * MILLISECOND;

/// The most messages that one refill scans.
const MAX_SCANNED_PER_REFILL: usize = 4096;

/// The hash of an ordering key. Keys that collide share a queue, which only orders them more strictly.
type KeyHash = u64;

/// The hash that all messages without a key share.
const MISSING_KEY_HASH: KeyHash = 0;

/// Emits one message of each key at a time.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct KeyedSequencer {
    /// The field to order by. With `None`, the entire channel is one key.
    key: Option<Pointer>,
    /// Has an entry for each key with a ready, outstanding or waiting message.
    queues: FxHashMap<KeyHash, KeyQueue>,
    ready: VecDeque<ReadyMessage>,
    /// The key of each outstanding message, by message id.
    outstanding: FxHashMap<u64, KeyHash>,
    /// Unlocked keys whose next message is in their overflow.
    keys_to_refill: VecDeque<KeyHash>,
    history: ScanHistory,
    /// Messages were removed from the backlog, so the next read starts a new scan range.
    has_gap: bool,
    buffered_count: usize,
    /// The messages in [`KeyQueue::pinned`]. It is exact after [`Self::trim_memory`].
    #[serde(skip)]
    pinned_count: usize,
    #[serde(skip)]
    body_cache: BodyCache,
    /// The empty [`KeyQueue::buffered`] of unlocked keys, for reuse until [`Self::trim_memory`].
    #[serde(skip)]
    spare_buffers: Vec<VecDeque<BufferedMessage>>,
    size: QueueSize,
}

/// A message that holds its key's lock and has not been emitted.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct ReadyMessage {
    hash: KeyHash,
    message: StoredRange,
    #[serde(skip)]
    cache_slot: CacheSlot,
}

impl ReadyMessage {
    fn new_uncached(hash: KeyHash, message: StoredRange) -> Self {
        Self { hash, message, cache_slot: CacheSlot::default() }
    }
}

/// Returns `None` if `body` lacks the field `key`.
fn hash_key(key: Option<&Pointer>, body: &[u8]) -> Option<KeyHash> {
    match key {
        Some(key) => key.find(body).map(|value| xxhash_rust::xxh3::xxh3_64(value.as_bytes())),
        None => Some(MISSING_KEY_HASH),
    }
}

/// The methods without comments are described at [`super::Sequencer`].
impl KeyedSequencer {
    pub(super) fn new(key: Option<Pointer>) -> Self {
        Self { key, ..Self::default() }
    }

    pub(super) fn key(&self) -> Option<&Pointer> {
        self.key.as_ref()
    }

    pub(super) fn size(&self) -> QueueSize {
        self.size
    }

    pub(super) fn has_capacity(&self) -> bool {
        match self.key {
            Some(_) => self.buffered_count < MAX_BUFFERED && self.queues.len() < MAX_KEYS,
            // With a single key, reading ahead could find nothing else to deliver.
            None => self.queues.is_empty(),
        }
    }

    pub(super) fn has_delayed_capacity(&self) -> bool {
        self.pinned_count < 2 * MAX_BUFFERED && self.queues.len() < MAX_KEYS + MAX_KEYS / 8
    }

    pub(super) fn is_consistent(&self) -> bool {
        let overflows = self.queues.values().filter_map(|queue| queue.overflow);
        let mut sizes = overflows.map(|overflow| overflow.size);
        let in_memory_count = self.iter_ranges().count() as u64;
        self.size.count
            == sizes.clone().map(|size| size.count).fold(in_memory_count, u64::saturating_add)
            && sizes.all(|size| size.count > 0 && size.bytes < MAX_STORED_VALUE)
            && self.buffered_count == self.count_buffered()
            && self.keys_to_refill.iter().all(|hash| self.queues.contains_key(hash))
            && self.history.end().range_number < MAX_STORED_VALUE
    }

    pub(super) fn needs_refill(&self) -> bool {
        !self.keys_to_refill.is_empty()
    }

    pub(super) fn is_outstanding(&self, id: u64) -> bool {
        self.outstanding.contains_key(&id)
    }

    pub(super) fn inspect_outstanding(&self, id: u64) -> Option<(Option<Nanos>, Option<u64>)> {
        let queue = self.queues.get(self.outstanding.get(&id)?)?;
        Some((queue.emit_time, self.key.is_some().then(|| queue.count_messages())))
    }

    pub(super) fn is_overflowed(
        &self,
        header: &Header,
        message: &StoredRange,
        body: &[u8],
    ) -> bool {
        let hash = hash_key(self.key(), body).unwrap_or(MISSING_KEY_HASH);
        let overflow = self.queues.get(&hash).and_then(|queue| queue.overflow);
        overflow.is_some_and(|overflow| self.history.contains(overflow.start, header, message))
    }

    pub(super) fn iter_outstanding(&self) -> impl Iterator<Item = u64> {
        self.outstanding.keys().copied()
    }

    pub(super) fn record_gap(&mut self) {
        self.has_gap = true;
    }

    pub(super) fn take_cached_body(&mut self, message: &StoredRange) -> Option<Bodies<'_>> {
        self.body_cache.remove(self.ready.front()?.cache_slot, message)
    }

    pub(super) fn push_backlog(&mut self, head: &BacklogHead, bodies: Bodies) -> u64 {
        let range_number = self.history.record_read(head, std::mem::take(&mut self.has_gap));
        self.size.add(&head.range);
        let (mut remaining, mut keyless_count) = (head.range, 0);
        for body in bodies {
            let (message, hash) = (remaining.take_front(1), hash_key(self.key(), body));
            keyless_count += u64::from(hash.is_none());
            let hash = hash.unwrap_or(MISSING_KEY_HASH);
            let Some(queue) = self.queues.get_mut(&hash) else {
                self.lock_key(hash, message);
                continue;
            };
            if queue.overflow.is_some() || queue.buffered.len() >= MAX_BUFFERED_PER_KEY {
                queue.add_to_overflow(range_number, message);
            } else {
                let cache_slot = self.body_cache.insert(&message, body);
                queue.buffered.push_back(BufferedMessage { range_number, message, cache_slot });
                self.buffered_count += 1;
            }
        }
        keyless_count
    }

    /// Adds one message. Returns whether it has the key.
    pub(super) fn push_delayed(&mut self, message: StoredRange, body: &[u8]) -> bool {
        let found_hash = hash_key(self.key(), body);
        let hash = found_hash.unwrap_or(MISSING_KEY_HASH);
        self.size.add(&message);
        if let Some(queue) = self.queues.get_mut(&hash) {
            queue.pinned.push_back(message);
            self.pinned_count += 1;
        } else {
            self.lock_key(hash, message);
        }
        found_hash.is_some()
    }

    pub(super) fn peek_next(&self) -> Option<StoredRange> {
        self.ready.front().map(|ready| ready.message)
    }

    pub(super) fn emit_next(&mut self, now: Nanos) -> Option<EmittedMessage> {
        let ReadyMessage { hash, message, .. } = self.ready.pop_front()?;
        let id = message.messages.first_id;
        self.size.subtract(&message);
        self.queues.entry(hash).or_default().emit_time = Some(now);
        // Two messages rarely have the same id. The first one's key must not stay locked then.
        if let Some(other_hash) = self.outstanding.insert(id, hash) {
            self.unlock_key(other_hash);
        }
        Some(EmittedMessage { id, is_late: false })
    }

    pub(super) fn release(&mut self, id: u64) {
        if let Some(hash) = self.outstanding.remove(&id) {
            self.unlock_key(hash);
        }
    }

    /// The scan for one key also refills the other overflowed keys that it passes.
    pub(super) fn refill(
        &mut self,
        log: &mut TopicLog,
        is_selected: impl Fn(&[u8], CursorId) -> bool,
    ) -> io::Result<u64> {
        let Some(&refilled_hash) = self.keys_to_refill.front() else { return Ok(0) };
        let overflow = self.queues[&refilled_hash].overflow;
        let start = overflow.map_or(self.history.end(), |overflow| overflow.start);
        // Capacity only shrinks during a scan, so a queue that has some has skipped no message.
        let has_capacity = |queue: &KeyQueue, buffered_count| {
            queue.buffered.len()
                < if buffered_count < 2 * MAX_BUFFERED { MAX_BUFFERED_PER_KEY } else { 1 }
        };
        let mut scanned_count = 0;
        let end = self.history.scan(start, log, |position, message, body, target_id| {
            scanned_count += 1;
            let hash = hash_key(self.key.as_ref(), body).unwrap_or(MISSING_KEY_HASH);
            if let Some(queue) = self.queues.get_mut(&hash)
                && has_capacity(queue, self.buffered_count)
                && let Some(overflow) = &mut queue.overflow
                && (start..=position).contains(&overflow.start)
                && is_selected(body, target_id)
            {
                overflow.start = position.successor();
                overflow.oldest_timestamp = message.timestamp();
                overflow.size.subtract(&message);
                queue.overflow.take_if(|overflow| overflow.size.count == 0);
                let (range_number, cache_slot) =
                    (position.range_number, self.body_cache.insert(&message, body));
                queue.buffered.push_back(BufferedMessage { range_number, message, cache_slot });
                self.buffered_count += 1;
            }
            let queue = &self.queues[&refilled_hash];
            scanned_count < MAX_SCANNED_PER_REFILL
                && queue.overflow.is_some()
                && has_capacity(queue, self.buffered_count)
        })?;

        let mut missing = QueueSize::default();
        for queue in self.queues.values_mut() {
            if has_capacity(queue, self.buffered_count)
                && let Some(overflow) = &mut queue.overflow
                && (start..=end).contains(&overflow.start)
            {
                overflow.start = end;
                if end == self.history.end() {
                    missing.add(overflow.size);
                    queue.overflow = None;
                }
            }
        }
        self.size.subtract(missing);
        self.keys_to_refill.rotate_left(1);
        self.recheck_keys_to_refill();
        Ok(missing.count)
    }

    pub(super) fn trim_memory(&mut self, now: Nanos) {
        if self.buffered_count >= MAX_BUFFERED {
            let is_timed_out = |emit_time| now.abs_diff(emit_time) >= BLOCKED_KEY_TIMEOUT;
            for queue in
                self.queues.values_mut().filter(|queue| queue.emit_time.is_some_and(is_timed_out))
            {
                self.buffered_count -= queue.buffered.len();
                for buffered in std::mem::take(&mut queue.buffered) {
                    queue.add_to_overflow(buffered.range_number, buffered.message);
                }
            }
        }
        self.spare_buffers = Vec::new();
        self.pinned_count = self.queues.values().map(|queue| queue.pinned.len()).sum();
        self.body_cache.clear_if_stale(self.buffered_count + self.ready.len());
        let first_needed = self.queues.values().filter_map(KeyQueue::find_first_range_number).min();
        self.history.remove_before(first_needed.unwrap_or(u64::MAX));
    }

    pub(super) fn iter_ranges(&self) -> impl Iterator<Item = StoredRange> {
        let ready = self.ready.iter().map(|ready| &ready.message);
        ready.chain(self.queues.values().flat_map(KeyQueue::iter_ranges)).copied()
    }

    pub(super) fn iter_rescan_segments(&self) -> impl Iterator<Item = RangeInclusive<u64>> {
        let start = self.queues.values().filter_map(|queue| Some(queue.overflow?.start)).min();
        start.into_iter().flat_map(|start| self.history.iter_segments(start))
    }

    pub(super) fn find_oldest_timestamp(&self) -> Option<Nanos> {
        let waiting = self.queues.values().filter_map(KeyQueue::find_oldest_timestamp);
        waiting.chain(self.peek_next().map(|message| message.timestamp())).min()
    }

    pub(super) fn drop_before(&mut self, cutoff_time: Nanos) -> u64 {
        let mut dropped = QueueSize::default();
        self.queues.values_mut().for_each(|queue| dropped.add(queue.drop_before(cutoff_time)));
        self.buffered_count = self.count_buffered();
        for ready in std::mem::take(&mut self.ready) {
            if ready.message.timestamp() >= cutoff_time {
                self.ready.push_back(ready);
            } else {
                dropped.add(&ready.message);
                self.unlock_key(ready.hash);
            }
        }
        self.recheck_keys_to_refill();
        self.size.subtract(dropped);
        dropped.count
    }

    /// An overflow cannot be shortened without a scan, so the oldest one is dropped entirely.
    pub(super) fn drop_oldest(&mut self) -> u64 {
        let Some(oldest_timestamp) = self.find_oldest_timestamp() else { return 0 };
        for overflow in self.queues.values_mut().filter_map(|queue| queue.overflow.as_mut()) {
            if overflow.oldest_timestamp <= oldest_timestamp {
                overflow.newest_timestamp = oldest_timestamp;
            }
        }
        self.drop_before(oldest_timestamp + 1)
    }

    pub(super) fn relocate(&mut self, relocation: impl Relocation) {
        let is_relocated = |buffered: &BufferedMessage| {
            relocation(buffered.message.location) != buffered.message.location
        };
        for queue in self.queues.values_mut() {
            let count = queue.buffered.iter().rposition(is_relocated).map_or(0, |index| index + 1);
            self.buffered_count -= count;
            queue.pinned.extend(queue.buffered.drain(..count).map(|buffered| buffered.message));
        }
        let pinned = self.queues.values_mut().flat_map(|queue| &mut queue.pinned);
        for message in pinned.chain(self.ready.iter_mut().map(|ready| &mut ready.message)) {
            message.location = relocation(message.location);
        }
    }

    fn count_buffered(&self) -> usize {
        self.queues.values().map(|queue| queue.buffered.len()).sum()
    }

    /// Locks a key that has no queue, and makes `message` ready.
    fn lock_key(&mut self, hash: KeyHash, message: StoredRange) {
        let buffered = self.spare_buffers.pop().unwrap_or_default();
        self.queues.insert(hash, KeyQueue { buffered, ..KeyQueue::default() });
        self.ready.push_back(ReadyMessage::new_uncached(hash, message));
    }

    /// Passes a key's lock to the next message in its queue.
    fn unlock_key(&mut self, hash: KeyHash) {
        let Some(queue) = self.queues.get_mut(&hash) else { return };
        queue.emit_time = None;
        if let Some(message) = queue.pinned.pop_front() {
            self.pinned_count = self.pinned_count.saturating_sub(1);
            self.ready.push_back(ReadyMessage::new_uncached(hash, message));
        } else if let Some(BufferedMessage { message, cache_slot, .. }) = queue.buffered.pop_front()
        {
            self.buffered_count -= 1;
            self.ready.push_back(ReadyMessage { hash, message, cache_slot });
        } else if queue.overflow.is_some() {
            self.keys_to_refill.push_back(hash);
        } else {
            let is_small = (1..=MAX_SPARE_CAPACITY).contains(&queue.buffered.capacity());
            if is_small && self.spare_buffers.len() < MAX_SPARE_BUFFERS {
                self.spare_buffers.push(std::mem::take(&mut queue.buffered));
            }
            self.queues.remove(&hash);
        }
    }

    fn recheck_keys_to_refill(&mut self) {
        std::mem::take(&mut self.keys_to_refill).into_iter().for_each(|hash| self.unlock_key(hash));
    }
}
