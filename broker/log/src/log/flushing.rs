//! Tracks which part of the log is durable, and prepares its flushes.

use std::io;

use super::{EXTENSION, Log};
use crate::file_name::format_file_name;
use crate::{Flush, Position};

impl Log {
    /// The position up to which the log is durable, except for consumed segments that flushes
    /// skipped.
    pub fn flushed(&self) -> Position {
        self.flushed
    }

    /// Prepares a flush up to [`Self::end`]. It skips the segments for which `is_consumed` is true.
    pub fn begin_flush(&mut self, is_consumed: impl Fn(u64) -> bool) -> Flush {
        self.preallocate_for_flush();
        let pending_deletes = std::mem::take(&mut self.pending_deletes);
        let is_first = self.flushed == Position::default();
        let mut flush = Flush::new(self.directory.clone(), is_first, pending_deletes);
        let mut live_segments = std::mem::take(&mut self.truncated_segments);
        live_segments.extend(self.unflushed_segments());
        live_segments.retain(|number| !is_consumed(*number));
        if let Some(writer) = &self.writer
            && live_segments.remove(&self.end.segment)
        {
            flush.set_open_file(writer.clone());
        }
        let has_new_files =
            self.unflushed_segments().any(|number| Position::start_of(number) >= self.flushed);
        flush.add_files(
            live_segments.into_iter().map(|number| format_file_name(number, EXTENSION)),
            has_new_files,
        );
        flush
    }

    /// Queues the files that `flush` could not remove, for the next flush to retry.
    pub fn restore_pending_deletes(&mut self, flush: Flush) {
        self.pending_deletes.extend(flush.into_pending_deletes());
    }

    /// Records that everything before `end` is durable.
    pub fn end_flush(&mut self, end: Position) {
        self.flushed = self.flushed.max(end);
    }

    /// Writes the unflushed data again, so that the next flush includes it. After a failed fsync,
    /// the kernel may mark pages as clean that it never wrote.
    pub fn rewrite_unflushed(&self) -> io::Result<()> {
        for number in self.unflushed_segments() {
            let file = self.directory.open(&format_file_name(number, EXTENSION))?;
            let start = self.flushed.max(Position::start_of(number)).offset;
            let mut bytes = vec![0; (self.segments[&number].len - start) as usize];
            let len = file.read_at(&mut bytes, start.into())?;
            file.write_at(&bytes[..len], start.into())?;
        }
        Ok(())
    }

    pub(super) fn unflushed_segments(&self) -> impl Iterator<Item = u64> {
        let segments = self.segments.range(self.flushed.segment..);
        segments
            .filter(|&(&segment, file)| Position { segment, offset: file.len } > self.flushed)
            .map(|(number, _)| *number)
    }
}
