//! Opens a topic, and recovers its state from the journal and the log.

use std::io;

use nsq_log::{Directory, Log, Position};

use crate::block::DedupEntry;
use crate::clock_shift::ClockShift;
use crate::cursor_set::CursorSet;
use crate::dedup_window::DedupWindow;
use crate::handoff::{HandoffReceiver, HandoffSender};
use crate::topic::gap::truncate_at_gap;
use crate::topic::recovery::{UnclaimedMessages, recover_from_log};
use crate::topic::{Appender, Checkpointer, Compactor, DeferredReservation, Timers, TopicCounters};
use crate::topic_log::TopicLog;
use crate::{Now, Routing, TOPIC_CURSOR, Topic, TopicConfig};

impl Topic {
    /// Opens the topic in `directory`, which may be empty. [`Self::reconcile`] must be called next.
    pub fn open(directory: Directory, config: TopicConfig, now: Now) -> io::Result<Self> {
        let (checkpointer, saved) = Checkpointer::open(directory.clone(), config.segment_bytes)?;
        let (has_checkpoint, checkpoint) = (saved.has_checkpoint(), saved.checkpoint);
        let mut storage =
            Log::open(directory, config.quota.clone(), config.segment_bytes, checkpoint.log_end)?;
        storage.end_flush(checkpoint.log_flushed);
        let mut cursors = CursorSet::new(checkpoint.next_cursor_id, config.memory.clone());
        saved.cursors.restore(&mut cursors);

        let clock_shift = ClockShift::new(checkpoint.time, checkpoint.skewed_wall_time, now);
        let mut random = fastrand::Rng::with_seed(config.seed);
        let mut topic = Self {
            settings: Default::default(),
            routing: Routing::default(),
            is_paused: false,
            lease: None,
            delivers_after_flush: false,
            log: TopicLog::new(storage, checkpoint.newest_timestamp, &mut random),
            cursors,
            appender: Appender::new(DedupWindow::from_saved(
                checkpoint.dedup_keys.into_iter().map(|entry| shift_key(entry, clock_shift)),
            )),
            checkpointer,
            compactor: Compactor::default(),
            sender: HandoffSender::new(random),
            receiver: HandoffReceiver::from_saved(checkpoint.sequences),
            timers: Timers::new(),
            deferred: DeferredReservation::new(config.deferred_quota.clone()),
            unclaimed: UnclaimedMessages::default(),
            counters: TopicCounters::default(),
            is_at_limit: false,
            dead_letter_counter: None,
            segment_index: None,
            config,
        };
        topic.compactor.record_pages(&topic.cursors);
        if has_checkpoint {
            topic.recover_tail(checkpoint.log_flushed, checkpoint.log_end, clock_shift)?;
        } else {
            recover_from_log(&mut topic.log, topic.cursors.get_internal_mut(TOPIC_CURSOR))?;
        }
        if has_checkpoint && !clock_shift.is_zero() {
            topic
                .cursors
                .iter_mut()
                .for_each(|queue| queue.cursor_mut().shift_due_times(clock_shift));
        }
        topic.timers.schedule_periodic_maintenance(now.monotonic);
        Ok(topic)
    }

    /// Recovers what was written after a checkpoint that saw the log at `flushed` and `saved_end`.
    fn recover_tail(
        &mut self,
        flushed: Position,
        saved_end: Position,
        clock_shift: ClockShift,
    ) -> io::Result<()> {
        let old_sequences = self.receiver.collect_sequences();
        let old_key_end = self.appender.dedup_window().end_number();
        let is_replicated = self.log.storage().directory().is_replicated();
        if is_replicated {
            truncate_at_gap(&mut self.log, self.receiver.flushed_sequences())?;
        }
        self.replay_log(flushed.min(saved_end), saved_end, clock_shift)?;
        let drops_retries = self.receiver.collect_sequences() != old_sequences
            || self.appender.dedup_window().end_number() != old_key_end;
        if drops_retries {
            self.unclaimed = UnclaimedMessages::scan(
                &mut self.log,
                saved_end,
                self.cursors.next_id(),
                clock_shift,
            )?;
        }
        // The page cache may hide a failed fsync. Messages whose retries are dropped must be durable,
        // and on a shard no gap may precede a commit.
        if (drops_retries || is_replicated) && self.log.storage().rewrite_unflushed().is_err() {
            self.receiver.fail_flush();
            self.appender.dedup_window_mut().discard_unflushed();
        }
        Ok(())
    }

    /// Restores the sequence numbers and keys from `position` on, and the messages from `saved_end` on.
    fn replay_log(
        &mut self,
        mut position: Position,
        saved_end: Position,
        clock_shift: ClockShift,
    ) -> io::Result<()> {
        let (end, mut is_contiguous) = (self.log.end(), true);
        while let Some(block) = self.log.read_next(position, end)? {
            // A power failure may have kept a sequence number, but not the messages before it.
            is_contiguous &= block.record.position == position || block.record.position.offset == 0;
            position = block.record.end();
            let header = &block.header;
            if let Some(sequence) =
                header.sequence.filter(|_| is_contiguous && !header.requires_flush())
            {
                self.receiver.record_sequence(sequence);
            }
            if let Some(keys) = &header.keys {
                let keys = keys.iter().map(|entry| shift_key(entry, clock_shift));
                self.appender.dedup_window_mut().restore(keys);
            }
            if block.record.position >= saved_end && header.messages.count > 0 {
                let timestamp = header.messages.timestamp;
                self.cursors.accept(&block);
                self.log.record_timestamp(timestamp);
            }
        }
        Ok(())
    }
}

fn shift_key(entry: DedupEntry, clock_shift: ClockShift) -> DedupEntry {
    DedupEntry { time: clock_shift.apply(entry.time), ..entry }
}
