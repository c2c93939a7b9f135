//! Moves dead letters to the dead-letter topic.
//!
//! A dead letter is copied to the other topic, flushed there, and only then removed here. A crash
//! in between leaves it in both.

use std::io;

use nsq_log::{Position, QuotaPolicy};
use nsq_protocol::Bodies;

use crate::block::{BLOCK_OVERHEAD_BYTES, Header};
use crate::channel::Channel;
use crate::cursor::{DelayEntry, DelayKey};
use crate::due::Due;
use crate::queue::Queue;
use crate::{CursorId, MessageRange, Now, Origin, PublishError, Route, Topic};

/// A batch is full at this size, which bounds its memory.
const MAX_BATCH_BYTES: usize = 1 << 20;

/// A batch is full with this many ranges, which bounds the pause that it causes.
pub(super) const MAX_BATCH_RANGES: usize = 2048;

/// Dead letters in transit to or from the dead-letter topic.
#[derive(Debug, Default)]
pub struct DeadLetterBatch {
    messages: Vec<DeadLetter>,
    bytes: usize,
    /// The entries to remove from the source topic once the messages are durable in the other.
    source_entries: Vec<EntryRef>,
    /// The retained dead letters to record as redriven then.
    pub(super) redriven_positions: Vec<Position>,
    /// The original topic and channel, and the position before which all of theirs are redriven then.
    pub(super) watermark: Option<(String, String, Position)>,
    /// The dead letters that `watermark` newly covers.
    pub(super) watermarked_positions: Vec<Position>,
    /// The messages of each of `source_entries`, if those are a channel's dead letters.
    source_messages: Vec<MessageRange>,
}

/// One message of a [`DeadLetterBatch`].
#[derive(Debug)]
pub(super) struct DeadLetter {
    pub origin: Origin,
    /// The body with its length prefix.
    pub encoded_body: Vec<u8>,
}

/// Identifies an entry in one of a topic's delay queues.
#[derive(Clone, Copy, Debug)]
pub(super) struct EntryRef {
    pub cursor_id: CursorId,
    pub key: DelayKey,
}

impl DeadLetterBatch {
    /// The number of messages.
    pub fn count(&self) -> u64 {
        self.messages.len() as u64
    }

    pub(super) fn messages(&self) -> &[DeadLetter] {
        &self.messages
    }

    /// The approximate size of the messages in a log.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= MAX_BATCH_BYTES || self.source_entries.len() >= MAX_BATCH_RANGES
    }

    pub(super) fn push_message(&mut self, origin: Origin, body: &[u8]) {
        let mut encoded_body = Vec::new();
        Bodies::push(&mut encoded_body, body);
        self.bytes += encoded_body.len() + origin.count_name_bytes() + BLOCK_OVERHEAD_BYTES;
        self.messages.push(DeadLetter { origin, encoded_body });
    }

    pub(super) fn push_source_entry(&mut self, entry: EntryRef) {
        self.source_entries.push(entry);
    }
}

impl Topic {
    /// Yields the channels whose dead letters this broker must move.
    pub fn iter_channels_with_dead_letters(&self) -> impl Iterator<Item = &str> {
        let channels = self.cursors.iter_channels().filter(|_| self.routing.route == Route::Direct);
        channels
            .filter(|channel| channel.cursor().delay_queue().dead_letter_count() > 0)
            .map(Channel::name)
    }

    /// Reads one batch of the dead letters of `channel`. `topic` is this topic's name.
    pub fn read_dead_letters(&mut self, topic: &str, channel: &str) -> io::Result<DeadLetterBatch> {
        let (mut batch, mut lost_count) = (DeadLetterBatch::default(), 0);
        let Some(source) = self.cursors.find_channel_mut(channel) else { return Ok(batch) };
        for DelayEntry { key, range } in source.cursor().delay_queue().iter_dead_letters() {
            if batch.is_full() {
                break;
            }
            let MessageRange { first_id, attempts, timestamp, .. } = range.messages;
            let bodies = self.log.read_bodies(&range)?;
            lost_count += if bodies.is_none() { range.count() } else { 0 };
            for (id, body) in (first_id..).zip(bodies.unwrap_or_default()) {
                let (topic, channel) = (topic.to_owned(), channel.to_owned());
                let failure = source.cursor().annotations().failures.get(id);
                let failure = Some(failure.cloned().unwrap_or_default());
                batch.push_message(
                    Origin { topic, channel, id, attempts, timestamp, failure },
                    body,
                );
            }
            batch.push_source_entry(EntryRef { cursor_id: source.cursor().id(), key });
            batch.source_messages.push(range.messages);
        }
        source.metrics_mut().record_lost(lost_count);
        Ok(batch)
    }

    /// Publishes the dead letters of `batch` as new messages that record their origin.
    pub fn publish_dead_letters(
        &mut self,
        batch: &DeadLetterBatch,
        now: Now,
    ) -> Result<(), PublishError> {
        let (mut template, stage) = self.create_header(now);
        self.append(batch.bytes, QuotaPolicy::Enforce, now, |writer| {
            for DeadLetter { origin, encoded_body } in &batch.messages {
                let header = Header { origin: Some(Box::new(origin.clone())), ..template.clone() };
                template.messages.first_id += writer.write(header, stage, &[Bodies(encoded_body)]);
            }
        })?;
        self.log.consume_ids(batch.count());
        self.counters.published += batch.count();
        Ok(())
    }

    /// Removes the messages of `batch`, which must be durable in the other topic.
    pub fn remove_dead_letters(&mut self, batch: &DeadLetterBatch, now: Now) {
        self.update_cursors(now, |topic| {
            for &position in &batch.redriven_positions {
                topic.cursors.redrives_mut().insert(position);
            }
            if let Some((name, channel, position)) = &batch.watermark {
                let ledger = topic.cursors.redrives_mut();
                ledger.raise_watermark(name, channel, *position);
                batch.watermarked_positions.iter().for_each(|position| ledger.remove(*position));
            }
            for (index, &EntryRef { cursor_id, key }) in batch.source_entries.iter().enumerate() {
                let Some(queue) = topic.cursors.get_mut(cursor_id) else { continue };
                if !remove_entry(queue, key)
                    && let Some(messages) =
                        batch.source_messages.get(index).filter(|messages| messages.count > 1)
                {
                    find_fragments(queue, messages)
                        .into_iter()
                        .for_each(|key| _ = remove_entry(queue, key));
                }
            }
        });
    }
}

/// Removes the entry `key` from the delay queue. Returns false if there is none.
fn remove_entry(queue: &mut Queue, key: DelayKey) -> bool {
    let Some(range) = queue.cursor_mut().take_delayed(key, u64::MAX) else { return false };
    queue.cursor_mut().release_messages(range.messages);
    if let Some(channel) = queue.as_channel_mut().filter(|_| key.due() == Due::DeadLetter) {
        channel.metrics_mut().counters_mut().dead_lettered += range.count();
        let failures = &mut channel.cursor_mut().annotations_mut().failures;
        (range.messages.first_id..range.messages.end_id()).for_each(|id| _ = failures.remove(id));
    }
    true
}

/// Returns the keys of the entries into which a deletion has split the dead letters `messages`.
fn find_fragments(queue: &Queue, messages: &MessageRange) -> Vec<DelayKey> {
    // A redriven message has its old id, but a new timestamp.
    let fragments = queue.cursor().delay_queue().iter_dead_letters().filter(|entry| {
        messages.contains(entry.range.messages.first_id)
            && messages.timestamp == entry.range.timestamp()
    });
    fragments.map(|entry| entry.key).collect()
}

#[cfg(test)]
impl Topic {
    /// Removes what release 0.1.0 does not record, here and from `batch`.
    pub(crate) fn remove_failures(&mut self, batch: &mut DeadLetterBatch) {
        batch.messages.iter_mut().for_each(|message| message.origin.failure = None);
        for channel in self.cursors.iter_channels_mut() {
            channel.cursor_mut().annotations_mut().failures = Default::default();
        }
    }
}
