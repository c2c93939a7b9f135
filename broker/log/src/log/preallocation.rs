//! Writes zeros ahead of a log that is flushed often. An fsync after an append must also write the
//! file's metadata, which takes two to three times as long as one after an overwrite.

use std::io;

use super::Log;
use crate::{File, Position};

/// With the halving at each trim, about 32 flushes a second.
const MIN_FLUSH_COUNT: u64 = 16;

/// Above this, writing each block twice costs more than the metadata.
const MAX_MEAN_FLUSH_BYTES: u64 = 64 << 10;

/// How many flushes one preallocation serves, within its size limits.
const FLUSHES_PER_PREALLOCATION: u64 = 64;
const MIN_PREALLOCATION_BYTES: u64 = 64 << 10;

/// The most zeros that a log writes ahead of its records.
pub const MAX_PREALLOCATION_BYTES: u64 = 1 << 20;

/// The zeros count against no quota, so each quota must have this multiple of them available.
const QUOTA_MARGIN: u64 = 32;

/// The number and the total size of recent flushes.
#[derive(Debug, Default)]
pub(super) struct FlushRate {
    flush_count: u64,
    byte_count: u64,
}

impl FlushRate {
    /// Halves the weight of the flushes so far.
    pub fn decay(&mut self) {
        (self.flush_count, self.byte_count) = (self.flush_count / 2, self.byte_count / 2);
    }

    fn record_flush(&mut self, bytes: u64) {
        self.flush_count += 1;
        self.byte_count += bytes;
    }

    /// Returns the mean size of a flush, if they are frequent and small enough for a preallocation.
    fn compute_mean_bytes(&self) -> Option<u64> {
        let mean_bytes = self.byte_count.checked_div(self.flush_count)?;
        (self.flush_count >= MIN_FLUSH_COUNT && mean_bytes <= MAX_MEAN_FLUSH_BYTES)
            .then_some(mean_bytes)
    }
}

impl Log {
    /// Counts a flush that is about to begin, and extends the active segment's file if the next
    /// flushes would otherwise do so.
    pub(super) fn preallocate_for_flush(&mut self) {
        let start = self.flushed.max(Position::start_of(self.end.segment));
        if start < self.end {
            self.flush_rate.record_flush((self.end.offset - start.offset).into());
            if let Some(mean_bytes) = self.flush_rate.compute_mean_bytes()
                && self.end.advance(2 * mean_bytes as usize) > self.allocated_end
                && let Err(error) = self.extend_active_file(mean_bytes * FLUSHES_PER_PREALLOCATION)
            {
                // The next append reports a lasting error.
                tracing::debug!(%error, "cannot preallocate a segment");
                self.flush_rate = FlushRate::default();
            }
        }
    }

    /// Removes what follows the active segment's records: zeros, or a reused file's stale data.
    pub(super) fn truncate_after_records(&mut self, writer: &dyn File) -> io::Result<()> {
        self.allocated_end = Position::default();
        if writer.size()? > self.end.offset.into() {
            writer.truncate(self.end.offset.into())?;
            self.truncated_segments.insert(self.end.segment);
        }
        Ok(())
    }

    /// Makes the active segment's file about `bytes` longer than its records.
    fn extend_active_file(&mut self, bytes: u64) -> io::Result<()> {
        let bytes = bytes.clamp(MIN_PREALLOCATION_BYTES, MAX_PREALLOCATION_BYTES);
        let Some(writer) = &self.writer else { return Ok(()) };
        let start = writer.size()?.max(self.end.offset.into());
        let end = (u64::from(self.end.offset) + bytes).min(self.segment_bytes.into());
        self.allocated_end = Position { offset: start.max(end) as u32, ..self.end };
        if start < end && self.check_quotas(QUOTA_MARGIN * (end - start)).is_ok() {
            writer.write_zeros(start..end)?;
        }
        Ok(())
    }
}
