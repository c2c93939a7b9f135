//! Keeps the delay queues' memory bounded, and lets compaction reach their spilled entries.

use std::io;

use crate::cursor::Run;
use crate::queue::Queue;
use crate::{MILLISECOND, Nanos, Now, SECOND, Topic};

/// How long to wait while the log cannot take new pages.
const BLOCKED_DELAY: Nanos = 20 * MILLISECOND;

/// How long to wait after a disk error.
const ERROR_DELAY: Nanos = SECOND;

/// The most sparse segments whose spilled entries one round of compaction looks for.
const MAX_LOADED_SEGMENTS: usize = 64;

impl Topic {
    /// Writes the later entries of each long delay queue to the log.
    pub(in crate::topic) fn spill_delay_queues(&mut self, now: Now) {
        let is_used = |queue: &Queue| queue.cursor().delay_queue().is_used();
        if !self.cursors.iter().any(is_used) {
            return;
        }
        let (now, old_end) = (now.monotonic, self.log.end());
        let threshold = self.deferred.compute_spill_threshold(&self.cursors, &self.config);
        for cursor in self.cursors.iter_mut().map(Queue::cursor_mut) {
            cursor.set_spill_threshold(threshold);
            if cursor.delay_queue().find_spill_time() > now {
                continue;
            }
            // Pages may use the part of the quota that no topic's messages can.
            let fits_quota =
                cursor.delay_queue().estimate_spill_bytes() <= self.config.quota.available_bytes();
            // An entry whose block has just been copied must be in memory for its relocation.
            if !fits_quota || !self.compactor.can_copy() {
                cursor.suspend_spilling(now + BLOCKED_DELAY);
            } else if let Err(error) = cursor.run_spill_step(&mut self.log, now) {
                tracing::warn!(%error, "failed to write the delay index; retrying");
                cursor.suspend_spilling(now + ERROR_DELAY);
            }
        }
        if self.log.end() != old_end {
            self.checkpointer.request_flush();
        }
    }

    /// Whether part of a delay index stays in memory until a flush. An edit or a redrive must then
    /// wait for one before its next batch, which may load more.
    pub fn has_unflushed_spill(&self) -> bool {
        self.cursors.iter().any(|queue| queue.cursor().delay_queue().has_unflushed_spill())
    }

    /// Brings some spilled entries of the segments that are due for compaction into memory, lowest
    /// blocks first, and moves pages out of those segments.
    pub(super) fn load_sparse_segments(&mut self, now: Nanos) -> io::Result<()> {
        if self.deferred.check_quota(&self.cursors).is_err() {
            return Ok(());
        }
        let mut remaining_count = u64::from(self.deferred.max_spill_threshold()).div_ceil(2);
        for segment in self.compactor.iter_due_segments(now).take(MAX_LOADED_SEGMENTS) {
            let iter_runs = || {
                self.cursors
                    .iter()
                    .flat_map(|queue| queue.cursor().delay_queue().iter_runs_of(segment))
            };
            let start = iter_runs().map(|run| *run.offsets().start()).min().unwrap_or(0);
            let window_len = Run::estimate_window_len(iter_runs(), remaining_count);
            let max_offset = start.saturating_add(window_len.unwrap_or(u32::MAX));
            let entry_count: u64 = iter_runs().map(|run| u64::from(run.remaining_count())).sum();
            for cursor in self.cursors.iter_mut().map(Queue::cursor_mut) {
                cursor.rewrite_pages_in(segment, &mut self.log)?;
                cursor.load_spilled(segment, 0..=max_offset, &mut self.log)?;
            }
            remaining_count = remaining_count.saturating_sub(entry_count);
            if remaining_count == 0 {
                break;
            }
        }
        Ok(())
    }
}
