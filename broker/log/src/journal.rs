use std::io;

use crate::disk::ignore_not_found;
use crate::file_name::{JOURNAL_EXTENSION as EXTENSION, format_file_name, parse_file_number};
use crate::{Directory, Flush, LastError, Position, Record, RecordWriter, SkipCause};

/// A journal is not rotated to a new snapshot below this size, or below the segment size if that is
/// smaller.
const MIN_ROTATION_BYTES: u32 = 64 << 10;

/// Crash-safe state, stored as a snapshot followed by incremental changes.
///
/// Each snapshot starts a new file, and the previous file is kept until the new one is flushed.
#[derive(Debug)]
pub struct Journal {
    directory: Directory,
    min_rotation_bytes: u32,
    end: Position,
    /// The size of the current file's snapshot. `None` if the next entry must be a snapshot.
    snapshot_size: Option<u32>,
    /// The files to remove once a newer snapshot is flushed.
    old_file_numbers: Vec<u64>,
    is_flushed: bool,
    is_new_file: bool,
    write_error: LastError,
}

impl Journal {
    /// Opens the journal in `directory`. Passes the newest valid snapshot to `replay`, and then
    /// each change that follows it.
    pub fn open(
        directory: Directory,
        segment_bytes: u32,
        mut replay: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<Self> {
        let entries = directory.list_entries()?;
        let mut file_numbers: Vec<_> =
            entries.iter().filter_map(|(name, _)| parse_file_number(name, EXTENSION)).collect();
        file_numbers.sort_unstable();
        for &number in file_numbers.iter().rev() {
            let name = format_file_name(number, EXTENSION);
            let bytes = directory.read(&name)?.unwrap_or_default();
            let mut replayed_len = 0;
            for record in Record::parse_all(Position::start_of(number), &bytes) {
                replay(record.payload)?;
                replayed_len += record.size();
            }
            if replayed_len < bytes.len() {
                directory.check_skip(&name, replayed_len as u32, SkipCause::InvalidTail)?;
                let file = directory.path().join(name);
                tracing::warn!(file = %file.display(), "ignoring the torn or corrupt tail of a checkpoint");
            }
            if replayed_len > 0 {
                break;
            }
        }
        Ok(Self {
            directory,
            min_rotation_bytes: MIN_ROTATION_BYTES.min(segment_bytes),
            end: Position::start_of(file_numbers.last().copied().unwrap_or(0)),
            snapshot_size: None,
            old_file_numbers: file_numbers,
            // The previous process may have crashed before its flush.
            is_flushed: false,
            is_new_file: true,
            write_error: LastError::default(),
        })
    }

    /// Whether the next entry must contain the complete state instead of a change.
    pub fn needs_snapshot(&self) -> bool {
        self.snapshot_size.is_none_or(|size| {
            self.end.offset > self.min_rotation_bytes.max(size.saturating_mul(2))
        })
    }

    /// Writes an entry whose payload `write` appends to the buffer. It does not fsync.
    pub fn append(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        let is_snapshot = self.needs_snapshot();
        let start = if is_snapshot { Position::start_of(self.end.segment + 1) } else { self.end };
        let mut buffer = Vec::new();
        RecordWriter::new(start, &mut buffer).push(write);
        let file = self.directory.open_or_create(&format_file_name(start.segment, EXTENSION));
        let result = file.and_then(|file| file.write_at(&buffer, start.offset.into()));
        let directory = self.directory.path().display();
        let operation = format_args!("write to the journal in {directory}");
        self.write_error.record(operation, result.as_ref().err());
        result?;

        if is_snapshot {
            self.old_file_numbers.extend(self.snapshot_size.map(|_| self.end.segment));
            self.snapshot_size = Some(buffer.len() as u32);
            self.is_new_file = true;
        }
        self.end = start.advance(buffer.len());
        self.is_flushed = false;
        Ok(())
    }

    /// The error of the last [`Self::append`], if that failed.
    pub fn write_error(&self) -> Option<&str> {
        self.write_error.message()
    }

    /// Adds the unflushed files to `flush`, and returns the position to pass to
    /// [`Self::end_flush`].
    pub fn begin_flush(&self, flush: &mut Flush) -> Position {
        if !self.is_flushed {
            let newest = self.snapshot_size.map(|_| self.end.segment);
            let file_numbers =
                newest.map_or_else(|| self.old_file_numbers.clone(), |number| vec![number]);
            let names = file_numbers.into_iter().map(|number| format_file_name(number, EXTENSION));
            flush.add_files(names, self.is_new_file);
        }
        self.end
    }

    /// Records a successful flush up to `flushed_end`, and removes the files that it made obsolete.
    pub fn end_flush(&mut self, flushed_end: Position) {
        self.is_flushed |= flushed_end == self.end;
        self.is_new_file &= flushed_end.segment != self.end.segment;
        if flushed_end.offset > 0 {
            self.old_file_numbers.retain(|&number| {
                number >= flushed_end.segment
                    || ignore_not_found(self.directory.remove(&format_file_name(number, EXTENSION)))
                        .is_err()
            });
        }
    }

    /// Whether there is nothing to flush and no file to remove.
    pub fn is_idle(&self) -> bool {
        self.is_flushed && self.old_file_numbers.is_empty()
    }

    /// Makes the next entry a snapshot.
    pub fn request_snapshot(&mut self) {
        self.old_file_numbers.extend(self.snapshot_size.take().map(|_| self.end.segment));
        self.end.offset = 0;
    }
}
