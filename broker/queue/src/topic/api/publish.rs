//! The write path: checks the limits, appends blocks, and passes them to their cursors.

use std::io;

use nsq_log::{Position, QuotaPolicy};
use nsq_memory::MemoryPressure;
use nsq_protocol::Bodies;

use crate::block::{Block, Header, TargetCursors};
use crate::channel::Channel;
use crate::cursor_set::CursorSet;
use crate::due::Due;
use crate::topic::appender::AppendRequest;
use crate::topic::block_writer::{BlockWriter, Stage};
use crate::topic::limits::LimitEnforcer;
use crate::{INGRESS_CURSOR, MessageRange, Nanos, Now, PublishError, Topic};

impl Topic {
    /// Writes the messages of all `batches` at once, deferred by `delay`, and delivers what it can.
    /// Returns their number. If it fails, none is in the log.
    pub fn publish(
        &mut self,
        batches: &[Bodies],
        delay: Nanos,
        now: Now,
    ) -> Result<u64, PublishError> {
        let bytes: usize = batches.iter().map(|bodies| bodies.0.len()).sum();
        if bytes == 0 {
            return Ok(0);
        }
        if delay > 0 {
            self.check_can_defer(MemoryPressure::Moderate)?;
        }
        let (mut header, stage) = self.create_header(now);
        header.due = Due::from_delay(delay, now.monotonic);
        let mut count = 0;
        let result = self.append(bytes, QuotaPolicy::Enforce, now, |writer| {
            count = writer.write(header, stage, batches);
        });
        // Recovery can replay part of a failed write, so its ids are not used again.
        self.log.consume_ids(count);
        result?;
        self.counters.published += count;
        self.counters.published_bytes += bytes as u64 - 4 * count;
        Ok(count)
    }

    /// Returns the header and the stage of messages that enter the cluster at this broker.
    pub(super) fn create_header(&self, now: Now) -> (Header, Stage) {
        let first_id = self.log.next_message_id();
        let header =
            Header::new(MessageRange { first_id, timestamp: now.wall, ..MessageRange::default() });
        // On a hub, new messages must not overtake those in the ingress cursor.
        let has_ingress = || {
            self.cursors[INGRESS_CURSOR].cursor().backlog().count() > 0
                || self.sender.iter_unacked_of(INGRESS_CURSOR).next().is_some()
        };
        if !self.routing.fans_out_locally || (self.routing.ordinal.is_some() && has_ingress()) {
            (
                Header { targets: TargetCursors::Only(vec![INGRESS_CURSOR]), ..header },
                Stage::HasTargets,
            )
        } else {
            (header, Stage::NeedsDeduplication)
        }
    }

    /// Writes the blocks that `fill` adds, about `bytes` in total, and dispatches them.
    pub(super) fn append(
        &mut self,
        bytes: usize,
        policy: QuotaPolicy,
        now: Now,
        fill: impl FnOnce(&mut BlockWriter),
    ) -> Result<(), PublishError> {
        self.append_with(bytes, policy, now, fill, CursorSet::accept)
    }

    /// Like [`Self::append`], but `accept` adds each block that has messages to its cursors.
    pub(super) fn append_with(
        &mut self,
        bytes: usize,
        policy: QuotaPolicy,
        now: Now,
        fill: impl FnOnce(&mut BlockWriter),
        accept: impl FnMut(&mut CursorSet, &Block),
    ) -> Result<(), PublishError> {
        self.timers.schedule_periodic_maintenance(now.monotonic);
        self.write_required_checkpoint(now)?;
        if policy == QuotaPolicy::Enforce {
            self.appender.check_memory(&self.config.memory)?;
            let result = self.create_limit_enforcer().check(now);
            self.is_at_limit = matches!(result, Err(PublishError::AtLimit { .. }));
            result?;
        }
        // Without the log's cache, one buffer is reused, and stays in the CPU's cache.
        let will_read_log =
            |channel: &Channel| channel.cursor().depth() > 0 && channel.consumer_count() > 0;
        if !self.cursors.iter_channels().any(will_read_log) && !self.sender.has_pending_messages() {
            self.log.storage_mut().clear_cache();
        }

        let request = AppendRequest { bytes, policy, now: now.monotonic };
        let position = self.appender.append(request, &mut self.log, &mut self.cursors, fill)?;
        self.request_flush_for_delivery();
        self.update_cursors(now, |topic| topic.apply_appended(position, accept))?;
        self.create_limit_enforcer().drop_excess();
        if self.log.storage().needs_trimming() {
            self.timers.schedule_maintenance(now.monotonic);
        }
        Ok(())
    }

    /// Fails if the deferred quota is exhausted, or the heap has reached `pressure`.
    pub(super) fn check_can_defer(&mut self, pressure: MemoryPressure) -> Result<(), PublishError> {
        self.deferred.check_quota(&self.cursors)?;
        Ok(self.config.memory.check_below(pressure)?)
    }

    /// Borrows the parts to which the `limits` setting applies.
    pub(super) fn create_limit_enforcer(&mut self) -> LimitEnforcer<'_> {
        let Self { settings, cursors, log, counters, .. } = self;
        LimitEnforcer { settings, cursors, log, dropped_count: &mut counters.dropped }
    }

    /// Passes the blocks from `position` on to their cursors and to the handoff receiver.
    fn apply_appended(
        &mut self,
        mut position: Position,
        mut accept: impl FnMut(&mut CursorSet, &Block),
    ) -> io::Result<()> {
        let end = self.log.end();
        while let Some(block) = self.log.read_next(position, end)? {
            position = block.record.end();
            let MessageRange { count, timestamp, .. } = block.header.messages;
            if let Some(sequence) = block.header.sequence {
                self.receiver.record_sequence(sequence);
            }
            if count > 0 {
                accept(&mut self.cursors, &block);
                self.log.record_timestamp(timestamp);
            } else if let Some(keys) = &block.header.keys {
                // Keys without messages came from another hub, so the appender has not recorded them.
                self.appender.dedup_window_mut().restore(keys.iter());
            }
        }
        Ok(())
    }
}
