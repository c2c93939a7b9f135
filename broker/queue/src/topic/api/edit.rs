//! Deletes, dead-letters or retries single messages for an administrator.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::ControlFlow;

use nsq_peer::{EditAction, EditCounts, Failure, FailureCause};

use crate::cursor::{DelayKey, RedriveLedger, Tombstones};
use crate::due::Due;
use crate::queue::Queue;
use crate::range::StoredRange;
use crate::topic::search::{FoundMessage, Holder, QueueEntry};
use crate::{CursorId, Now, PageToken, RETENTION_CURSOR, SearchQuery, Topic};

/// The most messages that one call edits, which bounds its pause.
const MAX_BATCH_MESSAGES: usize = 1024;

/// Why an edit stopped. It keeps the changes of earlier calls.
#[derive(Debug, thiserror::Error)]
pub enum EditError {
    /// [`EditAction::DeadLetter`] needs a channel with a dead-letter topic.
    #[error("the channel has no deadLetter setting")]
    NoDeadLetterTopic,
    /// A queue has too many removed messages that it has not reached.
    #[error(
        "a queue can have at most {} removed messages behind its first waiting one; try again once \
         consumers have passed them, or empty it",
        Tombstones::MAX_COUNT
    )]
    TooManyTombstones,
    /// No further retained dead letters can be recorded as deleted.
    #[error("{}", RedriveLedger::describe_limit())]
    LedgerFull,
    /// A selected message is in a handoff or in a spill, and so may have a second copy.
    #[error("a selected message is being copied to a hub or within the log; try again")]
    CopyInProgress,
    /// The log cannot be read.
    #[error("cannot read the log: {0}")]
    Read(#[from] io::Error),
}

/// The work of one call of [`Topic::edit_messages`].
#[derive(Default)]
struct EditBatch {
    /// Those that the action changes.
    entries: Vec<QueueEntry>,
    counts: EditCounts,
    next: Option<PageToken>,
}

impl Topic {
    /// Applies `action` to the matches from `start` on, from at most one segment, and adds them to
    /// `counts`, until the query's limit is edited. Returns where to continue, or `None` at the end.
    ///
    /// The changes are durable after [`Self::save_changes`] and a flush.
    pub fn edit_messages(
        &mut self,
        action: EditAction,
        query: &SearchQuery,
        start: PageToken,
        counts: &mut EditCounts,
        now: Now,
    ) -> Result<Option<PageToken>, EditError> {
        let channel = query.channel.as_deref().and_then(|name| self.cursors.find_channel(name));
        if action == EditAction::DeadLetter
            && !channel.is_some_and(|channel| channel.has_dead_letter_topic())
        {
            return Err(EditError::NoDeadLetterTopic);
        }
        let max_count = query.limit.saturating_sub(counts.edited as usize);
        let result = self.update_cursors(now, |topic| {
            if !topic.cursors.redrives().can_insert(MAX_BATCH_MESSAGES) {
                // It frees the records of the oldest dead letters, sooner than maintenance would.
                topic.expire_retained(now)?;
            }
            let mut batch = topic.select_batch(action, query, start, max_count, now)?;
            let found_count = (batch.counts.edited + batch.counts.skipped) as usize;
            if topic.load_spilled_entries(&batch.entries)? {
                batch = topic.select_batch(action, query, start, found_count, now)?;
            }
            if batch.entries.iter().any(|entry| entry.holder == Holder::Promoted) {
                topic.cursors.iter_mut().for_each(|queue| queue.cursor_mut().requeue_promoted());
                batch = topic.select_batch(action, query, start, found_count, now)?;
            }
            topic.check_editable(&batch.entries)?;
            topic.edit_entries(action, batch.entries, now);
            *counts += batch.counts;
            Ok(batch.next.filter(|_| batch.counts.edited < max_count as u64))
        });
        self.wake_links(now);
        result
    }

    /// Writes a checkpoint now, so that the next flush covers changes that are not in the log.
    pub fn save_changes(&mut self, now: Now) -> io::Result<()> {
        self.write_checkpoint(now)
    }

    fn select_batch(
        &mut self,
        action: EditAction,
        query: &SearchQuery,
        start: PageToken,
        max_count: usize,
        now: Now,
    ) -> io::Result<EditBatch> {
        let mut messages = Vec::new();
        let next = self.search_segment(query, start, now, |message| {
            if messages.len() >= max_count.min(MAX_BATCH_MESSAGES) {
                return ControlFlow::Break(());
            }
            let FoundMessage { header, entries, .. } = message;
            messages.push((header.is_redrivable_when_read(), entries));
            ControlFlow::Continue(())
        })?;
        let mut batch = EditBatch { next, ..EditBatch::default() };
        for (is_redrivable, mut entries) in messages {
            entries.retain(|entry| {
                is_applicable(action, entry, &self.cursors[entry.cursor_id], is_redrivable)
            });
            batch.counts.edited += u64::from(!entries.is_empty());
            batch.counts.skipped += u64::from(entries.is_empty());
            batch.entries.append(&mut entries);
        }
        Ok(batch)
    }

    /// Brings the spilled ones of `entries`, which must be in log order and in one segment, back
    /// into memory. Returns whether there were any.
    fn load_spilled_entries(&mut self, entries: &[QueueEntry]) -> io::Result<bool> {
        let mut bounds = BTreeMap::new();
        for entry in entries.iter().filter(|entry| matches!(entry.holder, Holder::Spilled(_))) {
            let position = entry.range.position();
            bounds.entry(entry.cursor_id).or_insert((position, position)).1 = position;
        }
        for (id, (first, last)) in &bounds {
            if let Some(queue) = self.cursors.get_mut(*id) {
                let offsets = first.offset..=last.offset;
                queue.cursor_mut().load_spilled(first.segment, offsets, &mut self.log)?;
            }
        }
        Ok(!bounds.is_empty())
    }

    fn check_editable(&self, entries: &[QueueEntry]) -> Result<(), EditError> {
        let retained_count =
            entries.iter().filter(|entry| entry.holder == Holder::Retention).count();
        if retained_count > 0 && !self.cursors.redrives().can_insert(retained_count) {
            return Err(EditError::LedgerFull);
        }
        let mut tombstone_counts = BTreeMap::new();
        for &QueueEntry { cursor_id, holder, .. } in entries {
            if let Holder::Handoff(_) | Holder::Promoted | Holder::Spilled(_) = holder {
                return Err(EditError::CopyInProgress);
            } else if holder == Holder::Backlog {
                let tombstones = &self.cursors[cursor_id].cursor().annotations().tombstones;
                let count = tombstone_counts.entry(cursor_id).or_insert(tombstones.count());
                *count += 1;
                if *count > Tombstones::MAX_COUNT {
                    return Err(EditError::TooManyTombstones);
                }
            }
        }
        Ok(())
    }

    fn edit_entries(&mut self, action: EditAction, entries: Vec<QueueEntry>, now: Now) {
        // Splitting an entry of a delay queue changes its key, so each is split only once.
        let mut delayed_ids = BTreeMap::<(CursorId, DelayKey), BTreeSet<u64>>::new();
        for &QueueEntry { cursor_id, holder, range, .. } in &entries {
            if let Holder::DelayQueue(key) = holder {
                delayed_ids.entry((cursor_id, key)).or_default().insert(range.messages.first_id);
            }
        }
        for ((cursor_id, key), ids) in delayed_ids {
            if let Some(queue) = self.cursors.get_mut(cursor_id) {
                remove_delayed(queue, key, &ids);
            }
        }
        for QueueEntry { cursor_id, holder, range, .. } in entries {
            let Some(queue) = self.cursors.get_mut(cursor_id) else { continue };
            let removed = match holder {
                Holder::Backlog => {
                    queue.cursor_mut().annotations_mut().tombstones.insert(&range);
                    Some(range)
                }
                Holder::DelayQueue(_) => Some(range),
                Holder::Consumer => {
                    queue.as_channel_mut().and_then(|channel| channel.revoke_delivery(&range))
                }
                Holder::Retention => {
                    queue.cursor_mut().annotations_mut().redrives.insert(range.position());
                    None
                }
                Holder::Handoff(_) | Holder::Promoted | Holder::Spilled(_) => None,
            };
            removed.into_iter().for_each(|message| apply_action(action, queue, message, now));
        }
        for cursor in self.cursors.iter_mut().map(Queue::cursor_mut) {
            if !cursor.annotations().tombstones.is_empty() && cursor.sequencer().is_none() {
                // It frees the removed messages at the head early. A dispatch reports a read error.
                _ = cursor.peek_live_backlog(&mut self.log);
            }
        }
    }
}

/// Whether `action` changes the message of `entry` in `queue`.
fn is_applicable(
    action: EditAction,
    entry: &QueueEntry,
    queue: &Queue,
    is_redrivable: bool,
) -> bool {
    match action {
        _ if entry.cursor_id == RETENTION_CURSOR => action == EditAction::Delete && is_redrivable,
        EditAction::Delete => true,
        _ if entry.holder.due() == Some(Due::DeadLetter) => false,
        EditAction::DeadLetter => true,
        // Ordering and priority decide when a message leaves the backlog.
        EditAction::Retry => {
            entry.holder != Holder::Backlog
                || queue.as_channel().is_some_and(|channel| {
                    !channel.is_ordered() && channel.cursor().priority_queue().is_none()
                })
        }
    }
}

/// Removes the messages `ids` from the entry `key` of the delay queue.
fn remove_delayed(queue: &mut Queue, key: DelayKey, ids: &BTreeSet<u64>) {
    let cursor = queue.cursor_mut();
    let Some(mut remaining) = cursor.take_delayed(key, u64::MAX) else { return };
    for end_id in ids.iter().copied().chain([remaining.messages.end_id()]) {
        let kept = remaining.take_front(end_id - remaining.messages.first_id);
        if kept.count() > 0 {
            cursor.schedule(key.due(), kept);
        }
        remaining.take_front(1);
    }
}

/// Applies `action` to a `message` that has been removed from `queue`.
fn apply_action(action: EditAction, queue: &mut Queue, message: StoredRange, now: Now) {
    let cursor = queue.cursor_mut();
    match action {
        EditAction::Delete => cursor.release_messages(message.messages),
        EditAction::DeadLetter => {
            let failure = Failure { cause: FailureCause::Administrator, client: None };
            let failures = &mut cursor.annotations_mut().failures;
            failures.insert(message.messages.first_id, failure, now.monotonic);
            cursor.schedule(Due::DeadLetter, message);
            cursor.release_messages(message.messages);
        }
        EditAction::Retry => _ = cursor.schedule(Due::IMMEDIATELY, message),
    }
    if let Some(channel) = queue.as_channel_mut() {
        let counters = channel.metrics_mut().counters_mut();
        counters.deleted += u64::from(action == EditAction::Delete);
        counters.retried += u64::from(action == EditAction::Retry);
    }
}
