use std::io;

use nsq_log::Position;
use nsq_memory::MemoryBudget;
use nsq_settings::{Condition, Filter, Ordering, Pointer};

use super::ChannelMetrics;
use super::message_filter::{FilterStep, MessageFilter};
use super::prioritizer::Prioritizer;
use super::retry_barriers::RetryBarriers;
use crate::cursor::{Cursor, DelayEntry, RangePrefix};
use crate::ordering::Sequencer;
use crate::range::{BacklogHead, StoredRange};
use crate::topic_log::TopicLog;
use crate::{CursorId, MessageRange, NEVER, Nanos, Now};

/// The most blocks that one call reads without finding a message, so that other work can run.
const MAX_BLOCK_READS: usize = 32;

/// What a [`Selector`] reads and changes.
pub(super) struct SelectContext<'a> {
    pub cursor: &'a mut Cursor,
    pub log: &'a mut TopicLog,
    pub metrics: &'a mut ChannelMetrics,
    /// Messages at or after this position are not selected yet.
    pub delivery_end: Option<Position>,
    pub now: Now,
}

impl SelectContext<'_> {
    fn is_deliverable(&self, range: &StoredRange) -> bool {
        self.delivery_end.is_none_or(|end| range.position() < end)
    }
}

/// Picks a cursor's next message according to the channel's filter, ordering and priority,
/// and orders retries against the backlog.
#[derive(Debug)]
pub(super) struct Selector {
    filter: MessageFilter,
    ordering: Option<Ordering>,
    prioritizer: Prioritizer,
    retry_barriers: RetryBarriers,
    /// The deferred quota is exhausted, so only retries are delivered.
    is_throttled: bool,
    /// When to select again, even if nothing else has changed.
    wakeup_time: Nanos,
}

impl Selector {
    /// Creates a selector without filter or ordering.
    pub fn new() -> Self {
        Self {
            filter: MessageFilter::default(),
            ordering: None,
            prioritizer: Prioritizer::default(),
            retry_barriers: RetryBarriers::default(),
            is_throttled: false,
            wakeup_time: NEVER,
        }
    }

    /// The filter, unless the channel receives every message.
    pub fn filter(&self) -> Option<&Filter> {
        self.filter.compiled()
    }

    /// See [`MessageFilter::set_conditions`].
    pub fn set_filter(&mut self, conditions: &[Condition], channel: &str) {
        self.filter.set_conditions(conditions, channel);
    }

    /// Sets the ordering of the messages in the backlog. Those in the sequencer keep theirs, and
    /// are delivered first.
    pub fn set_ordering(&mut self, ordering: Option<Ordering>) {
        self.ordering = ordering;
    }

    /// See [`Prioritizer::set_key`].
    pub fn set_priority_key(&mut self, key: Option<Pointer>, cursor: &mut Cursor) {
        self.prioritizer.set_key(key, cursor);
    }

    /// Classifies some of the messages whose priority is not known yet.
    #[inline]
    pub fn classify_messages(&mut self, context: &mut SelectContext) -> io::Result<()> {
        if self.prioritizer.classify_messages(!self.is_throttled, context)? {
            self.schedule_wakeup(context.now.monotonic);
        }
        Ok(())
    }

    /// Whether the channel has the `priority` setting.
    pub fn has_priority(&self) -> bool {
        self.prioritizer.has_key()
    }

    /// Whether only retries are delivered.
    pub fn is_throttled(&self) -> bool {
        self.is_throttled
    }

    /// Sets whether only retries are delivered.
    pub fn set_throttled(&mut self, is_throttled: bool) {
        self.is_throttled = is_throttled;
    }

    /// When the channel must dispatch again.
    pub fn deadline(&self) -> Nanos {
        self.wakeup_time
    }

    /// Requests a dispatch at `time` or earlier.
    pub fn schedule_wakeup(&mut self, time: Nanos) {
        self.wakeup_time = self.wakeup_time.min(time);
    }

    /// Clears the wake-up if it is due. The dispatch that follows schedules the next one.
    pub fn clear_due_wakeup(&mut self, now: Nanos) {
        if self.wakeup_time <= now {
            self.wakeup_time = NEVER;
        }
    }

    /// Orders the retries that have become due after the backlog up to `log_end`.
    pub fn update_retry_barriers(&mut self, cursor: &Cursor, log_end: Position) {
        self.retry_barriers.update(cursor.delay_queue(), log_end);
    }

    /// Returns the first due entry of the delay queue that matches `is_suspect`, unless it is a
    /// retry behind some backlog.
    pub fn peek_due(
        &mut self,
        context: &mut SelectContext,
        memory: &MemoryBudget,
        is_suspect: bool,
    ) -> io::Result<Option<DelayEntry>> {
        context.cursor.load_due(context.log);
        let delay_queue = context.cursor.delay_queue();
        let Some(DelayEntry { key, range }) = delay_queue.peek_due_matching(is_suspect) else {
            return Ok(None);
        };
        // Throttling and memory pressure stop the priority queue, so the delay queue must drain directly.
        if !is_suspect
            && !self.is_throttled
            && context.cursor.has_priority_key()
            && !delay_queue.is_under_pressure(memory)
        {
            // The entry is delivered through the priority queue, once a dispatch has moved it there.
            if self.prioritizer.can_promote_due(context.cursor) {
                self.schedule_wakeup(context.now.monotonic);
            }
            return Ok(None);
        }
        if range.messages.is_retry()
            && context.cursor.priority_queue().is_none()
            && !self.is_ordered(context.cursor)
            && !self.is_throttled
            && !delay_queue.is_under_pressure(memory)
            && let Some(barrier) = self.retry_barriers.find_position(key)
            && self.peek_filtered(context)?.is_some_and(|head| head.range.position() < barrier)
        {
            return Ok(None);
        }
        // `peek_filtered` may have scheduled an entry with a lower key.
        let entry = context.cursor.delay_queue().peek_due_matching(is_suspect);
        Ok(entry.filter(|entry| context.is_deliverable(&entry.range)))
    }

    /// Returns the next messages for a first delivery. They stay until [`Self::take_next`].
    pub fn peek_next(&mut self, context: &mut SelectContext) -> io::Result<Option<StoredRange>> {
        while let Some(range) = self.peek_candidate(context)? {
            match context.cursor.take_prefix(range) {
                RangePrefix::Live(range) => return Ok(Some(range)),
                RangePrefix::Removed(range) => {
                    self.take_next(range.count(), context);
                    context.cursor.release_messages(range.messages);
                }
            }
        }
        Ok(None)
    }

    /// Like [`Self::peek_next`], but the messages may have tombstones.
    fn peek_candidate(&mut self, context: &mut SelectContext) -> io::Result<Option<StoredRange>> {
        if self.prioritizer.is_waiting(context.cursor, context.now.monotonic) {
            self.schedule_wakeup(context.now.monotonic);
            return Ok(None);
        }
        if context.cursor.priority_queue().is_some() {
            let head = self.peek_filtered(context)?;
            if head.is_some() || !context.cursor.remove_drained_priority_queue() {
                return Ok(head.map(|head| head.range));
            }
        }
        if !self.is_ordered(context.cursor) {
            return Ok(self.peek_filtered(context)?.map(|head| head.range));
        }
        for _ in 0..MAX_BLOCK_READS {
            let is_current = context.cursor.apply_ordering(self.ordering.as_ref());
            let Some(sequencer) = context.cursor.sequencer() else {
                return self.peek_candidate(context);
            };
            let next = sequencer.peek_next(context.now, !is_current);
            if next.is_some() && !sequencer.requires_read_ahead() {
                return Ok(next);
            } else if sequencer.needs_refill() {
                self.refill_sequencer(context)?;
            } else if !(is_current && sequencer.has_capacity() && self.feed_sequencer(context)?) {
                let has_backlog = context.cursor.backlog().count() > 0;
                if let Some(sequencer) = context.cursor.sequencer()
                    && let Some(delay) = sequencer.find_retry_delay(has_backlog, context.now)
                {
                    self.schedule_wakeup(context.now.monotonic + delay);
                }
                return Ok(next);
            }
        }
        self.schedule_wakeup(context.now.monotonic);
        Ok(None)
    }

    /// Removes `count` messages of the result of [`Self::peek_next`].
    pub fn take_next(&self, count: u64, context: &mut SelectContext) {
        let Some(sequencer) = context.cursor.sequencer_mut() else {
            return context.cursor.advance_backlog(count);
        };
        if let Some(emitted) = sequencer.emit_next(context.now) {
            context.metrics.counters_mut().late += u64::from(emitted.is_late);
            if self.ordering.is_none() {
                sequencer.release(emitted.id);
            }
        }
    }

    /// Moves a due entry into the sequencer, unless it has already passed through it. Returns
    /// false if the entry can be delivered directly.
    pub fn try_sequence(&self, entry: DelayEntry, context: &mut SelectContext) -> io::Result<bool> {
        let SelectContext { cursor, log, metrics, now, .. } = context;
        if self.ordering.is_some()
            && cursor.apply_ordering(self.ordering.as_ref())
            && !cursor.is_outstanding(entry.range.messages.first_id)
            && let Some(bodies) = log.read_bodies(&entry.range)?
            && let Some(sequencer) = cursor.sequencer_mut()
        {
            metrics.counters_mut().keyless += sequencer.push_delayed(entry.range, bodies, *now);
            cursor.take_delayed(entry.key, entry.range.count());
            return Ok(true);
        }
        Ok(false)
    }

    /// Returns the first messages of the backlog that match the filter and are not deferred.
    pub fn peek_filtered(
        &mut self,
        context: &mut SelectContext,
    ) -> io::Result<Option<BacklogHead>> {
        for _ in 0..MAX_BLOCK_READS * usize::from(MessageRange::MAX_COUNT) {
            let SelectContext { cursor, log, metrics, delivery_end, .. } = context;
            let step = self.filter.filter_head(cursor, log, metrics, *delivery_end)?;
            if let FilterStep::Done(head) = step {
                return Ok(head.filter(|head| context.is_deliverable(&head.range)));
            }
        }
        self.schedule_wakeup(context.now.monotonic);
        Ok(None)
    }

    /// Whether the messages of `cursor` pass through a sequencer.
    pub fn is_ordered(&self, cursor: &Cursor) -> bool {
        self.ordering.is_some() || cursor.sequencer().is_some()
    }

    /// Moves the head of the backlog into the sequencer. Returns false if there is none.
    fn feed_sequencer(&mut self, context: &mut SelectContext) -> io::Result<bool> {
        let Some(head) = self.peek_filtered(context)? else { return Ok(false) };
        let SelectContext { cursor, log, metrics, now, .. } = context;
        match log.read_bodies(&head.range)?.zip(cursor.sequencer_mut()) {
            Some((bodies, sequencer)) => {
                metrics.counters_mut().keyless += sequencer.push_backlog(&head, bodies, *now);
            }
            None => metrics.record_lost(head.range.count()),
        }
        cursor.advance_backlog(head.range.count());
        Ok(true)
    }

    fn refill_sequencer(&self, context: &mut SelectContext) -> io::Result<()> {
        let cursor_id = context.cursor.id();
        let is_selected =
            |body: &[u8], target_id: CursorId| target_id == cursor_id || self.filter.matches(body);
        let refill = |sequencer: &mut Sequencer| sequencer.refill(context.log, is_selected);
        let missing_count = context.cursor.sequencer_mut().map_or(Ok(0), refill)?;
        context.metrics.record_lost(missing_count);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::FIRST_CHANNEL_CURSOR;
    use crate::due::Due;
    use crate::test_support::{NOW, append_block, create_log, create_range};

    /// Takes messages one at a time until the selector has none, and returns them.
    fn take_available(selector: &mut Selector, context: &mut SelectContext) -> Vec<StoredRange> {
        let take_message = || {
            let message = selector.peek_next(context).unwrap()?.take_front(1);
            selector.take_next(1, context);
            Some(message)
        };
        std::iter::from_fn(take_message).collect()
    }

    #[test]
    fn one_message_per_key_is_outstanding() {
        let (log, cursor) = (&mut create_log(), &mut Cursor::new(FIRST_CHANNEL_CURSOR));
        let block = append_block(log, &[r#"{"k":1}"#, r#"{"k":1}"#, r#"{"k":2}"#]);
        cursor.add_block(&block, false);
        let mut range = block.to_range();
        let [first, second, third] = [(); 3].map(|()| range.take_front(1));
        let mut selector = Selector::new();
        selector.set_ordering(serde_json::from_value(json!({ "key": "/k" })).unwrap());

        let context = &mut SelectContext {
            cursor,
            log,
            metrics: &mut Default::default(),
            delivery_end: None,
            now: NOW,
        };
        assert_eq!(take_available(&mut selector, context), [first, third]);
        context.cursor.release_messages(first.messages);
        assert_eq!(take_available(&mut selector, context), [second]);
    }

    #[test]
    fn due_messages_bypass_the_priority_queue_under_memory_pressure() {
        const MEMORY_LIMIT: usize = 128 << 20;
        let (log, cursor) = (&mut create_log(), &mut Cursor::new(FIRST_CHANNEL_CURSOR));
        let mut selector = Selector::new();
        selector.set_priority_key(Some(Pointer::try_from("/p".to_owned()).unwrap()), cursor);
        for id in 0..2000 {
            cursor.schedule(Due::IMMEDIATELY, create_range(id, 1));
        }

        let context = &mut SelectContext {
            cursor,
            log,
            metrics: &mut Default::default(),
            delivery_end: None,
            now: NOW,
        };
        for (heap_bytes, is_expected) in [(0, false), (MEMORY_LIMIT, true)] {
            let memory = MemoryBudget::new(MEMORY_LIMIT, move || heap_bytes);
            assert_eq!(selector.peek_due(context, &memory, false).unwrap().is_some(), is_expected);
        }
    }

    #[test]
    fn inherited_messages_are_filtered_when_they_are_read() {
        let (log, mut source) = (&mut create_log(), Cursor::new(FIRST_CHANNEL_CURSOR));
        let block = append_block(log, &["no", "no", "yes"]);
        source.add_block(&block, false);
        let mut expected = block.to_range();
        expected.take_front(2);
        let cursor = &mut Cursor::new(FIRST_CHANNEL_CURSOR + 1);
        cursor.copy_messages_from(&source, log);
        let mut selector = Selector::new();
        selector
            .set_filter(&[serde_json::from_value(json!({ "matches": "yes" })).unwrap()], "work");

        let context = &mut SelectContext {
            cursor,
            log,
            metrics: &mut Default::default(),
            delivery_end: None,
            now: NOW,
        };
        assert_eq!(take_available(&mut selector, context), [expected]);
        assert_eq!(context.metrics.counters().filtered, 2);
    }
}
