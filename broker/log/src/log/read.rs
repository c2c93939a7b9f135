//! Reads records, and recovers from torn writes, corrupt data and missing segments.

use std::io;

use super::{EXTENSION, Log, SegmentReader};
use crate::cache::{Chunk, PAGE_BYTES};
use crate::disk::ignore_not_found;
use crate::file_name::format_file_name;
use crate::{Position, Record, SkipCause};

impl Log {
    /// Returns the first record at or after `from`, skipping corrupt data and missing segments. An
    /// I/O error does not mark the data as corrupt, so the read can be retried.
    pub fn read_from(&mut self, mut from: Position) -> io::Result<Option<Record<'_>>> {
        while !self.cache.contains(from) {
            let Some((&number, segment)) = self.segments.range(from.segment..).next() else {
                return Ok(None);
            };
            from = from.max(Position::start_of(number));
            if from.offset >= segment.len {
                from = Position::start_of(number + 1);
            } else if !self.cache.contains(from)
                && !self.load_chunk(from, self.cache.compute_chunk_bytes())?
            {
                from = self.find_next_record(from)?;
            }
        }
        Ok(self.cache.get(from))
    }

    /// Returns the record at `position`, or `None` if it is corrupt or missing.
    pub fn read_at(&mut self, position: Position) -> io::Result<Option<Record<'_>>> {
        if !self.cache.contains(position) {
            self.load_chunk(position, PAGE_BYTES)?;
        }
        Ok(self.cache.get(position))
    }

    /// Advances a client-supplied `position` to a record boundary. A read from the middle of a
    /// record would mark the segment as corrupt.
    pub fn align(&mut self, position: Position) -> io::Result<Position> {
        let is_aligned = position >= self.end
            || position.offset == 0
            || self.read_records(&mut Vec::new(), position, PAGE_BYTES)? > 0;
        if is_aligned { Ok(position) } else { self.find_next_record(position) }
    }

    /// Drops the cached records, and keeps their buffers. Call it when none of them will be read
    /// again soon.
    pub fn clear_cache(&mut self) {
        self.cache.clear();
    }

    /// Caches the records from `position` on. Returns false, and marks the segment as corrupt, if
    /// there is no valid record at `position`.
    fn load_chunk(&mut self, position: Position, read_ahead_bytes: usize) -> io::Result<bool> {
        let mut bytes = self.cache.acquire_buffer(read_ahead_bytes);
        let valid_len = self.read_records(&mut bytes, position, read_ahead_bytes)?;
        bytes.truncate(valid_len);
        self.cache.insert(Chunk { start: position, bytes });

        if valid_len == 0
            && let Some(segment) = self.segments.get_mut(&position.segment)
        {
            let name = format_file_name(position.segment, EXTENSION);
            self.directory.check_skip(&name, position.offset, SkipCause::Corruption)?;
            segment.is_corrupt = true;
            let file = self.directory.path().join(name);
            tracing::error!(file = %file.display(), offset = position.offset, "skipping corrupt data");
        }
        Ok(valid_len > 0)
    }

    /// Reads `len` bytes, or the complete record at `position` if that is longer. Returns the total
    /// size of the leading valid records.
    fn read_records(
        &mut self,
        bytes: &mut Vec<u8>,
        position: Position,
        len: usize,
    ) -> io::Result<usize> {
        self.read_into(bytes, position, len)?;
        if let Some(size) = Record::parse_size(position, bytes).filter(|size| *size > bytes.len()) {
            self.read_into(bytes, position, size)?;
        }
        Ok(Record::parse_all(position, bytes).map(|record| record.size()).sum())
    }

    /// Returns the position of the segment's next valid record, or else the start of the next
    /// segment.
    fn find_next_record(&mut self, from: Position) -> io::Result<Position> {
        let rest = self.read_to_segment_end(from)?;
        Ok(Record::find_first(from, &rest)
            .map_or(Position::start_of(from.segment + 1), |record| record.position))
    }

    fn read_to_segment_end(&mut self, from: Position) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_into(&mut bytes, from, usize::MAX)?;
        Ok(bytes)
    }

    /// Reads up to `max_len` bytes. The segment's length bounds the read, even if `max_len` comes
    /// from a corrupt header.
    fn read_into(
        &mut self,
        bytes: &mut Vec<u8>,
        position: Position,
        max_len: usize,
    ) -> io::Result<()> {
        let len = self.segments.get(&position.segment).map_or(0, |segment| segment.len);
        bytes.resize(max_len.min(len.saturating_sub(position.offset) as usize), 0);
        if bytes.is_empty() {
            return Ok(());
        }
        let writer = self.writer.as_deref().filter(|_| position.segment == self.end.segment);
        if writer.is_none()
            && self.reader.as_ref().is_none_or(|reader| reader.segment != position.segment)
        {
            self.reader = None;
            let file = ignore_not_found(
                self.directory.open(&format_file_name(position.segment, EXTENSION)),
            )?;
            self.reader = file.map(|file| SegmentReader { segment: position.segment, file });
        }
        if let Some(file) = writer.or(self.reader.as_ref().map(|reader| &*reader.file)) {
            let len = file.read_at(bytes, position.offset.into())?;
            bytes.truncate(len);
        } else {
            let name = format_file_name(position.segment, EXTENSION);
            self.directory.check_skip(&name, position.offset, SkipCause::Corruption)?;
            let file = self.directory.path().join(name);
            tracing::error!(file = %file.display(), "skipping a missing segment");
            bytes.clear();
            self.remove_segment(position.segment);
        }
        Ok(())
    }

    /// Truncates the newest segment after its last valid record, but not before `checkpoint_end`.
    /// Invalid data before that was once complete, so it is corruption and is kept for diagnosis.
    pub(super) fn truncate_torn_tail(&mut self, checkpoint_end: Position) -> io::Result<()> {
        let Some((&number, _)) = self.segments.range(checkpoint_end.segment..).next_back() else {
            return Ok(());
        };
        let start = checkpoint_end.max(Position::start_of(number));
        let tail = self.read_to_segment_end(start)?;
        let mut valid_len = 0;
        while let Some(record) = Record::find_first(start.advance(valid_len), &tail[valid_len..]) {
            valid_len = (record.end().offset - start.offset) as usize;
        }
        if valid_len < tail.len() {
            let len = start.advance(valid_len).offset;
            let name = format_file_name(number, EXTENSION);
            self.directory.check_skip(&name, len, SkipCause::InvalidTail)?;
            self.directory.open(&name)?.truncate(len.into())?;
            self.set_segment_len(number, len);
            tracing::debug!(directory = %self.directory.path().display(), "truncated the log's torn tail");
        }
        self.reader = None;
        Ok(())
    }
}
