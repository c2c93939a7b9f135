//! Frees segments, and releases the files and memory of an idle log.

use std::io;

use super::{EXTENSION, FlushRate, Log};
use crate::Position;
use crate::disk::ignore_not_found;
use crate::file_name::{SPARE_EXTENSION, format_file_name};

/// An idle log does not seal a segment below this size, so that a low write rate creates few files.
const MIN_IDLE_SEAL_BYTES: u32 = 128 << 10;

/// After writing this many segments, a log needs maintenance without waiting for a timer.
const SEGMENTS_PER_TRIM: u64 = 4;

/// One page, so that a probe allocates a file system block as an append does.
const PROBE_BYTES: usize = 4 << 10;

impl Log {
    /// The number and the size in bytes of each sealed segment, oldest first.
    pub fn sealed_segments(&self) -> impl DoubleEndedIterator<Item = (u64, u32)> {
        self.segments.range(..self.end.segment).map(|(number, segment)| (*number, segment.len))
    }

    /// Frees the sealed segment `number`. A corrupt one is renamed to `.damaged` and kept for
    /// diagnosis.
    pub fn free_segment(&mut self, number: u64) {
        let Some(is_corrupt) = self.segments.get(&number).map(|segment| segment.is_corrupt) else {
            return;
        };
        // The random part keeps a late removal from deleting a file of a recreated topic.
        let spare_name =
            format_file_name(number, &format!("{:x}.{SPARE_EXTENSION}", fastrand::u64(..)));
        let new_name = if is_corrupt { format_file_name(number, "damaged") } else { spare_name };
        match ignore_not_found(
            self.directory.rename(&format_file_name(number, EXTENSION), &new_name),
        ) {
            Ok(renamed) => {
                self.remove_segment(number);
                let is_reusable = self.compute_spare_bytes() < self.quota.available_bytes() / 8;
                let destination =
                    if is_reusable { &mut self.spare_files } else { &mut self.pending_deletes };
                destination.extend(renamed.filter(|()| !is_corrupt).map(|()| new_name));
            }
            Err(error) => tracing::warn!(%error, segment = number, "cannot free a segment"),
        }
    }

    /// Durably removes the records from `start` on. Call it before the first append. Their positions
    /// are not reused.
    pub fn truncate(&mut self, start: Position) -> io::Result<()> {
        let numbers = Vec::from_iter(self.segments.range(start.segment..).map(|(key, _)| *key));
        self.cache.clear();
        // The newest is first, so that an interruption leaves a prefix of the records.
        for number in numbers.into_iter().rev() {
            let len = start.max(Position::start_of(number)).offset;
            let file = self.directory.open(&format_file_name(number, EXTENSION))?;
            file.truncate(len.into())?;
            file.sync()?;
            self.set_segment_len(number, len);
            self.segments.entry(number).and_modify(|segment| segment.is_corrupt = false);
        }
        Ok(())
    }

    /// Whether so much was written since [`Self::trim_idle_resources`] that maintenance is due now.
    /// That is sooner if the quota would otherwise fill with finished segments.
    pub fn needs_trimming(&self) -> bool {
        let segment_bytes = u64::from(self.segment_bytes);
        self.bytes_since_trim >= segment_bytes
            && self.bytes_since_trim
                >= (SEGMENTS_PER_TRIM * segment_bytes).min(self.quota.available_bytes() / 3)
    }

    /// Whether anything was written since [`Self::trim_idle_resources`].
    pub fn has_writes_since_trim(&self) -> bool {
        self.bytes_since_trim > 0
    }

    /// Releases the spare files, cache and file handles that the write rate since the last call
    /// does not need. Call it periodically until [`Self::is_idle`].
    pub fn trim_idle_resources(&mut self) {
        if self.write_error().is_some() {
            let result = self.probe_write();
            self.record_write_result(result.as_ref().err());
        }
        let written_bytes = std::mem::take(&mut self.bytes_since_trim);
        let max_spare_count = 2 * written_bytes.div_ceil(self.segment_bytes.into()) as usize;
        let excess_count = self.spare_files.len().saturating_sub(max_spare_count);
        self.pending_deletes.extend(self.spare_files.drain(..excess_count));
        if written_bytes < u64::from(self.segment_bytes) {
            self.cache.release();
            self.reader = None;
        }
        self.flush_rate.decay();
        if written_bytes == 0
            && let Err(error) = self.close_writer()
        {
            tracing::warn!(%error, "cannot truncate an idle segment");
        }
    }

    /// Closes the active segment's file, and seals the segment unless it is small.
    fn close_writer(&mut self) -> io::Result<()> {
        self.flush_rate = FlushRate::default();
        let is_small = self.end.offset < MIN_IDLE_SEAL_BYTES.min(self.segment_bytes / 4).max(1);
        if self.writer.is_some() && !is_small {
            return self.seal_segment();
        }
        self.writer.take().map_or(Ok(()), |writer| self.truncate_after_records(&*writer))
    }

    /// Tests whether writes succeed again: writes zeros at the end, and truncates them. Zeros that
    /// remain after a crash are not a valid record.
    fn probe_write(&mut self) -> io::Result<()> {
        let writer = self.writer.take().map_or_else(|| self.open_writer(), Ok)?;
        let (writer, offset) = (self.writer.insert(writer), self.end.offset.into());
        // The bytes remain if the truncation fails, so they must pass an append's quota check.
        let fits_quota = self.quota.can_grow(self.used_bytes, PROBE_BYTES as u64);
        let len = if fits_quota { PROBE_BYTES } else { 1 };
        writer.write_at(&[0; PROBE_BYTES][..len], offset).and(writer.truncate(offset))
    }

    /// Whether the log has no open writer, no spare file, and nothing to flush or to retry.
    pub fn is_idle(&self) -> bool {
        self.writer.is_none()
            && self.write_error().is_none()
            && self.spare_files.is_empty()
            && self.truncated_segments.is_empty()
            && self.pending_deletes.is_empty()
            && self.unflushed_segments().next().is_none()
    }
}
