//! The methods of [`Channel`] that find what blocks its deliveries.

use std::cmp::Reverse;

use nsq_peer::{BlockedKey, HungConsumer};

use super::Channel;
use crate::ordering::Sequencer;
use crate::range::StoredRange;
use crate::topic_log::TopicLog;
use crate::{Nanos, SECOND};

/// These bound the size of a report.
const MAX_HUNG_CONSUMERS: usize = 3;
const MAX_KEY_BYTES: usize = 128;

/// A message that has not failed blocks its key once it has been in flight for this long.
const MAX_FIRST_ATTEMPT_DURATION: Nanos = 300 * SECOND;

/// The key of one message, so that each report need not read the log.
#[derive(Debug)]
pub(super) struct CachedKey {
    message_id: u64,
    key: Option<String>,
}

impl Channel {
    /// Samples the clients, and returns the hung ones with the most messages in flight.
    pub fn find_hung_consumers(&mut self, now: Nanos) -> Vec<HungConsumer> {
        let mut consumers = Vec::from_iter(self.consumers.sample_stalls(now));
        consumers.sort_by_key(|consumer| Reverse(consumer.in_flight));
        consumers.truncate(MAX_HUNG_CONSUMERS);
        consumers
    }

    /// Returns the message that has blocked its successors the longest, without its key.
    pub fn find_blocking_message(&self, now: Nanos) -> Option<(StoredRange, BlockedKey)> {
        let sequencer = self.cursor.sequencer()?;
        let total_waiting_count = self.cursor.backlog().count() + sequencer.size().count;
        if total_waiting_count == 0 {
            return None;
        }
        let delayed = self.cursor.delay_queue().iter();
        let delayed = delayed.map(|entry| (entry.range, entry.key.due().time()));
        let candidates = delayed.chain(self.iter_in_flight().map(|range| (range, None)));
        let mut key_count = 0;
        // The sequencer emits messages singly.
        let blockers = candidates.filter_map(|(range, due_time)| {
            let message_id = range.messages.first_id;
            let (emit_time, waiting_count) = sequencer.inspect_outstanding(message_id)?;
            let blocked_key = BlockedKey {
                message_id,
                timestamp: range.timestamp(),
                since: emit_time.unwrap_or(range.timestamp()),
                attempts: range.messages.attempts,
                due_time: due_time.filter(|time| *time > now),
                waiting_count: waiting_count.unwrap_or(total_waiting_count),
                ..BlockedKey::default()
            };
            let is_overdue =
                emit_time.is_some_and(|time| now.saturating_sub(time) > MAX_FIRST_ATTEMPT_DURATION);
            let is_blocking =
                blocked_key.waiting_count > 0 && (range.messages.is_retry() || is_overdue);
            key_count += u64::from(is_blocking);
            is_blocking.then_some((range, blocked_key))
        });
        let (range, oldest) = blockers.min_by_key(|(_, key)| (key.since, key.message_id))?;
        Some((range, BlockedKey { other_key_count: key_count - 1, ..oldest }))
    }

    /// Returns the start of the ordering key of `message`, and whether that required a read of `log`.
    pub fn read_key(
        &mut self,
        message: &StoredRange,
        log: &mut TopicLog,
    ) -> (Option<String>, bool) {
        let message_id = message.messages.first_id;
        if let Some(cached) =
            self.cached_key.as_ref().filter(|cached| cached.message_id == message_id)
        {
            return (cached.key.clone(), false);
        }
        let key = self.cursor.sequencer().and_then(Sequencer::key).and_then(|pointer| {
            // A delivery reports a read error.
            let key = pointer.find(log.read_bodies(message).ok()??.next()?)?;
            Some(key[..key.floor_char_boundary(MAX_KEY_BYTES)].to_owned())
        });
        self.cached_key = Some(Box::new(CachedKey { message_id, key: key.clone() }));
        (key, true)
    }
}
