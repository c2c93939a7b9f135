//! Appends due messages to the log again when a channel with `priority` has more of them than its
//! memory holds. They then wait in the backlog of their priority, and hide no higher one.

use nsq_log::QuotaPolicy;
use nsq_protocol::Bodies;

use crate::block::{BLOCK_OVERHEAD_BYTES, Block, Header, TargetCursors};
use crate::cursor::{Cursor, PriorityQueue};
use crate::cursor_set::CursorSet;
use crate::range::StoredRange;
use crate::topic::block_writer::{BlockWriter, Stage};
use crate::{CursorId, Now, PublishError, Route, Topic};

impl Topic {
    /// Starts a spill in each channel that needs one, and requests the flush that ends it.
    pub(super) fn spill_due_messages(&mut self, now: Now) {
        // The last checkpoint would have both originals and copies, and a restart delivers both.
        if self.routing.route == Route::Shutdown {
            return;
        }
        for id in self.collect_cursor_ids(Cursor::needs_spill) {
            let Some(queue) = self.cursors[id].cursor().priority_queue() else { continue };
            let bytes = queue.due_messages().measure_spill_bytes();
            if !self.can_append_copies(bytes, now) {
                continue;
            }
            let Some(queue) = self.get_priority_queue_mut(id) else { continue };
            let ranges = queue.due_messages_mut().begin_spill();
            let result = self.append_copies(id, &ranges, now);
            let end = self.log.end();
            if let Err(error) = result {
                tracing::debug!(%error, "failed to spill due messages; they stay in the delay queue");
                self.end_spill(id, true, now);
            } else if let Some(queue) = self.get_priority_queue_mut(id) {
                queue.due_messages_mut().set_spill_end(Some(end));
                self.request_flush();
            }
        }
    }

    /// Ends the spills that a flush has covered or, unless it `has_succeeded`, may have lost.
    pub(super) fn end_spills(&mut self, has_succeeded: bool, now: Now) {
        let has_spill = |cursor: &Cursor| {
            cursor.priority_queue().is_some_and(|queue| queue.due_messages().has_spill())
        };
        let ids = self.collect_cursor_ids(has_spill);
        ids.iter().for_each(|id| self.end_spill(*id, !has_succeeded, now));
        if has_succeeded && !ids.is_empty() {
            self.spill_due_messages(now);
        }
    }

    fn end_spill(&mut self, id: CursorId, may_be_lost: bool, now: Now) {
        let flushed = self.log.flushed();
        self.update_channel(id, now, |channel| {
            channel.cursor_mut().end_spill(flushed, may_be_lost)
        });
    }

    fn collect_cursor_ids(&self, predicate: impl Fn(&Cursor) -> bool) -> Vec<CursorId> {
        let cursors = self.cursors.iter_channels().map(|channel| channel.cursor());
        cursors.filter(|cursor| predicate(cursor)).map(Cursor::id).collect()
    }

    fn get_priority_queue_mut(&mut self, id: CursorId) -> Option<&mut PriorityQueue> {
        self.cursors.get_mut(id)?.cursor_mut().priority_queue_mut()
    }

    /// Whether the log would accept `bytes` of copies. A spill that it rejects has read all of its
    /// messages, and reads them again to requeue them.
    fn can_append_copies(&mut self, bytes: u64, now: Now) -> bool {
        self.write_error().is_none()
            && self.appender.check_memory(&self.config.memory).is_ok()
            && self.create_limit_enforcer().check(now).is_ok()
            && self.log.storage().check_quotas(bytes + BLOCK_OVERHEAD_BYTES as u64).is_ok()
    }

    /// Appends `ranges`, with their ids and attempts, for the channel `id` alone.
    fn append_copies(
        &mut self,
        id: CursorId,
        ranges: &[StoredRange],
        now: Now,
    ) -> Result<(), PublishError> {
        let (mut copies, mut lost_count) = (Vec::new(), 0);
        for range in ranges {
            let Some((Header { origin, .. }, bodies)) = self.log.read_range(range)? else {
                lost_count += range.count();
                continue;
            };
            let targets = TargetCursors::Only(vec![id]);
            copies.push((
                Header { targets, origin, ..Header::new(range.messages) },
                bodies.0.to_vec(),
            ));
        }
        let bytes = ranges.iter().map(StoredRange::bytes).sum::<u64>() as usize;
        let fill = |writer: &mut BlockWriter| {
            for (header, bodies) in copies {
                writer.write(header, Stage::HasTargets, &[Bodies(&bodies)]);
            }
        };
        // The channel's counters already include these messages.
        let accept = |cursors: &mut CursorSet, block: &Block| {
            if let Some(channel) = cursors.get_channel_mut(id) {
                channel.cursor_mut().add_block(block, false);
                channel.cursor_mut().take_invalid_priority_count();
            }
        };
        self.append_with(bytes, QuotaPolicy::Enforce, now, fill, accept)?;
        if let Some(queue) = self.cursors.get_mut(id) {
            queue.record_lost(lost_count);
        }
        Ok(())
    }
}
