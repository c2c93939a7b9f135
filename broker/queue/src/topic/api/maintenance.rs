//! Maintenance expires messages, compacts the log, writes a checkpoint and requests a flush. It
//! repeats until the topic is idle.

use std::io;

use nsq_log::{Flush, Position};

use crate::block::StreamSequence;
use crate::channel::Channel;
use crate::queue::Queue;
use crate::range::BlockLocation;
use crate::topic::compactor::{
    LiveData, PendingCompaction, Relocations, truncate_ephemeral_backlogs,
};
use crate::topic::retention::RetentionBounds;
use crate::{Nanos, Now, RETENTION_CURSOR, Topic};

/// A flush that can run without access to the topic, and the state that it makes durable.
#[derive(Debug)]
pub struct PendingFlush {
    files: Flush,
    log_end: Position,
    journal_end: Position,
    sequences: Vec<StreamSequence>,
    dedup_end_number: u64,
    compaction: PendingCompaction,
}

impl PendingFlush {
    /// Syncs the files, and blocks until that is done.
    pub fn run(&self) -> io::Result<()> {
        self.files.run()
    }

    /// Whether it covers a write that no successful flush has covered.
    pub fn has_writes(&self) -> bool {
        self.files.has_writes()
    }

    /// Whether [`Self::run`] needs a thread that may block.
    pub fn is_blocking(&self) -> bool {
        self.files.is_blocking()
    }
}

impl Topic {
    /// Runs maintenance now: writes a checkpoint if anything has changed, and requests a flush.
    pub fn run_maintenance(&mut self, now: Now) {
        self.log.storage_mut().trim_idle_resources();
        self.receiver.remove_idle_streams(now.monotonic);
        let (expiry_delay, is_throttled) = self.update_cursors(now, |topic| {
            let expiry_delay = topic.expire_messages(now).unwrap_or_else(|error| {
                tracing::warn!(%error, "failed to drop expired messages");
                0
            });
            (
                expiry_delay,
                topic.deferred.throttle_channels(&mut topic.cursors, &topic.config.memory),
            )
        });
        self.spill_due_messages(now);
        self.trim_annotations(now);
        let has_changed = self.is_checkpoint_stale();
        let is_compacting = self.compact_log(now);
        if self.is_checkpoint_stale()
            && let Err(error) = self.write_checkpoint(now)
        {
            tracing::error!(%error, "failed to write a checkpoint");
            self.compactor.fail_checkpoint(&self.log);
        }
        if !has_changed {
            self.cursors.iter_channels_mut().for_each(Channel::free_idle_buffers);
        }
        self.checkpointer.request_flush();
        let is_busy = has_changed || is_throttled || is_compacting || !self.log.storage().is_idle();
        self.timers.restart_maintenance(if is_busy { 0 } else { expiry_delay }, now.monotonic);
    }

    /// Looks for finished segments after a write found the disk full. Returns whether a flush will
    /// free some.
    pub fn find_reclaimable_space(&mut self, now: Now) -> bool {
        if self.log.storage().has_writes_since_trim() || self.is_checkpoint_stale() {
            self.run_maintenance(now);
        }
        self.compactor.has_finished_segments()
    }

    /// The last error of a write to the log or the journal, until a later write succeeds.
    /// [`Self::run_maintenance`] makes such a write.
    pub fn write_error(&self) -> Option<&str> {
        self.log.storage().write_error().or(self.checkpointer.write_error())
    }

    /// Requests a flush without waiting for the next maintenance.
    pub fn request_flush(&mut self) {
        self.checkpointer.request_flush();
    }

    /// Whether the caller should call [`Self::begin_flush`].
    pub fn is_flush_requested(&self) -> bool {
        self.checkpointer.is_flush_requested()
    }

    /// Starts a flush of everything written so far. Call [`Self::end_flush`] before the next one.
    pub fn begin_flush(&mut self) -> PendingFlush {
        let compaction = self.compactor.begin_flush();
        let mut files = self.log.storage_mut().begin_flush(|segment| compaction.will_free(segment));
        PendingFlush {
            journal_end: self.checkpointer.begin_flush(&mut files),
            files,
            log_end: self.log.end(),
            sequences: self.receiver.collect_sequences(),
            dedup_end_number: self.appender.dedup_window().end_number(),
            compaction,
        }
    }

    /// Applies the result of [`PendingFlush::run`].
    pub fn end_flush(&mut self, flush: PendingFlush, succeeded: bool, now: Now) {
        let flushed_end = succeeded.then_some(flush.log_end);
        self.cursors.iter_mut().for_each(|queue| queue.cursor_mut().end_flush(flushed_end));
        if succeeded {
            self.log.storage_mut().end_flush(flush.log_end);
            self.checkpointer.complete_flush(flush.journal_end);
            self.receiver.mark_flushed(flush.sequences);
            self.appender.dedup_window_mut().mark_flushed(flush.dedup_end_number);
            let relocations = self.compactor.complete_flush(flush.compaction, &mut self.log);
            self.apply_relocations(&relocations);
            if self.delivers_after_flush {
                self.update_cursors(now, |_| {});
            }
        } else {
            // The kernel may have dropped the pages that it could not write, so none counts as written.
            self.checkpointer.fail_flush();
            self.receiver.fail_flush();
            self.appender.dedup_window_mut().discard_unflushed();
            self.compactor.fail_flush();
        }
        self.log.storage_mut().restore_pending_deletes(flush.files);
        self.end_spills(succeeded, now);
        if self.is_checkpoint_stale()
            || !self.log.storage().is_idle()
            || !self.checkpointer.is_idle()
        {
            self.timers.schedule_periodic_maintenance(now.monotonic);
        }
    }

    /// Returns the current bounds of the retention cursor.
    pub(in crate::topic) fn compute_retention_bounds(&self, now: Now) -> RetentionBounds {
        let cursor = self.cursors[RETENTION_CURSOR].cursor();
        RetentionBounds::new(self.settings.retention.as_ref(), cursor, self.log.storage(), now)
    }

    fn is_checkpoint_stale(&self) -> bool {
        self.checkpointer.is_stale(&self.cursors, &self.log)
    }

    /// Drops the keys and messages that exceed a limit. Returns the delay after which more may.
    fn expire_messages(&mut self, now: Now) -> io::Result<Nanos> {
        let key_delay = self.appender.expire_keys(now.monotonic);
        self.create_limit_enforcer().drop_excess();
        let retention_delay = self.expire_retained(now)?;
        Ok(self.create_limit_enforcer().drop_expired(now)?.min(key_delay).min(retention_delay))
    }

    /// Drops the annotations of messages that have left their cursors.
    fn trim_annotations(&mut self, now: Now) {
        for cursor in self.cursors.iter_mut().map(Queue::cursor_mut) {
            cursor.trim_tombstones();
            if !cursor.annotations().failures.is_empty()
                && cursor.delay_queue().dead_letter_count() == 0
                && self.sender.count_unacked(cursor.id()) == 0
            {
                cursor.annotations_mut().failures.remove_expired(now.monotonic);
            }
        }
    }

    /// Returns whether segments remain to be compacted or freed.
    fn compact_log(&mut self, now: Now) -> bool {
        truncate_ephemeral_backlogs(&mut self.cursors, &mut self.log, &self.config);
        // A publisher that waits for a hub's acknowledgement identifies its messages by log position.
        let may_relocate = !self.routing.route.hands_off_all();
        if may_relocate
            && self.compactor.can_copy()
            && let Err(error) = self.load_sparse_segments(now.monotonic)
        {
            tracing::warn!(%error, "failed to read the delay index for compaction");
        }
        let needs_unflushed_log = self.receiver.has_streams()
            || self.appender.dedup_window().key_count() > 0
            || self.log.storage().directory().is_replicated();
        let live_data =
            LiveData { cursors: &self.cursors, sender: &self.sender, needs_unflushed_log };
        self.compactor.compact(&mut self.log, &live_data, may_relocate, now.monotonic)
    }

    fn apply_relocations(&mut self, relocations: &Relocations) {
        if !relocations.is_empty() {
            let relocation = |location: BlockLocation| {
                relocations.get(&location.position).copied().unwrap_or(location)
            };
            self.cursors.iter_mut().for_each(|queue| queue.relocate(relocation));
            self.sender.relocate(relocation);
            self.checkpointer.request_snapshot();
        }
    }
}
