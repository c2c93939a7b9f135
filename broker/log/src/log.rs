//! The segmented log and its append path.

mod error;
mod flushing;
mod maintenance;
mod preallocation;
mod read;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use crate::cache::Cache;
use crate::file_name::{
    SEGMENT_EXTENSION as EXTENSION, format_file_name, is_spare_file, parse_file_number,
};
use crate::quota::can_grow;
use crate::{Directory, File, LastError, NamespaceQuota, Position, Quota, RecordWriter};

pub use error::AppendError;
use preallocation::FlushRate;
pub use preallocation::MAX_PREALLOCATION_BYTES;

/// Whether the [`Quota`] applies to an append.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuotaPolicy {
    /// The append fails if it would exceed the quota.
    Enforce,
    /// The quota is not checked. For writes whose purpose is to free space.
    Bypass,
}

/// An append-only sequence of records in numbered segment files. Any sealed segment can be freed,
/// not only the oldest.
#[derive(Debug)]
pub struct Log {
    directory: Directory,
    quota: Arc<Quota>,
    namespace_quota: Option<Arc<NamespaceQuota>>,
    segment_bytes: u32,
    segments: BTreeMap<u64, Segment>,
    used_bytes: u64,
    /// The position of the next record. At offset 0, the active segment has no data yet.
    end: Position,
    writer: Option<Arc<dyn File>>,
    reader: Option<SegmentReader>,
    cache: Cache,
    /// Freed segment files, kept for reuse while the log is busy: overwriting pages in the page
    /// cache costs a quarter of appending new ones.
    spare_files: Vec<String>,
    /// The files that the next flush removes.
    pending_deletes: Vec<String>,
    flushed: Position,
    /// The segments whose truncation the next flush makes durable.
    truncated_segments: BTreeSet<u64>,
    flush_rate: FlushRate,
    /// Up to here, appends need no preallocation.
    allocated_end: Position,
    bytes_since_trim: u64,
    write_error: LastError,
    /// The size of the last append that a quota rejected, until one of that size fits.
    rejected_bytes: Option<u32>,
}

#[derive(Debug)]
struct Segment {
    len: u32,
    is_corrupt: bool,
}

/// The file of the segment that was read last.
#[derive(Debug)]
struct SegmentReader {
    segment: u64,
    file: Box<dyn File>,
}

impl Log {
    /// Opens the log in `directory`, and truncates a torn tail. `checkpoint_end` is the log's end
    /// at its readers' last checkpoint; no position before it is ever reused.
    pub fn open(
        directory: Directory,
        quota: Arc<Quota>,
        segment_bytes: u32,
        checkpoint_end: Position,
    ) -> io::Result<Self> {
        let mut log = Self {
            directory,
            cache: Cache::new(quota.clone()),
            quota,
            namespace_quota: None,
            segment_bytes,
            segments: BTreeMap::new(),
            used_bytes: 0,
            end: Position::default(),
            writer: None,
            reader: None,
            spare_files: Vec::new(),
            pending_deletes: Vec::new(),
            flushed: Position::default(),
            truncated_segments: BTreeSet::new(),
            flush_rate: FlushRate::default(),
            allocated_end: Position::default(),
            bytes_since_trim: 0,
            write_error: LastError::default(),
            rejected_bytes: None,
        };
        for (name, size) in log.directory.list_entries()? {
            if let Some(number) = parse_file_number(&name, EXTENSION) {
                log.set_segment_len(number, size.try_into().unwrap_or(u32::MAX));
            } else if is_spare_file(&name) {
                log.pending_deletes.push(name);
            }
        }
        let newest_segment = log.segments.keys().next_back().copied().unwrap_or(0);
        log.end = Position::start_of(newest_segment.max(checkpoint_end.segment) + 1);
        log.truncate_torn_tail(checkpoint_end)?;
        Ok(log)
    }

    /// The position of the next record, unless the append starts a new segment.
    pub fn end(&self) -> Position {
        self.end
    }

    /// The directory of the segments.
    pub fn directory(&self) -> &Directory {
        &self.directory
    }

    /// Whether the segment `number` has a file.
    pub fn has_segment(&self, number: u64) -> bool {
        self.segments.contains_key(&number)
    }

    /// The total size of the segments.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    /// The bytes that remain in the quotas that apply to this log.
    pub fn available_bytes(&self) -> u64 {
        let namespace_bytes = self.namespace_quota.iter().map(|quota| quota.available_bytes());
        namespace_bytes.fold(self.quota.available_bytes(), u64::min)
    }

    /// Counts the log against `quota`, instead of the previous one.
    pub fn set_namespace_quota(&mut self, quota: Option<Arc<NamespaceQuota>>) {
        quota.iter().for_each(|quota| quota.update_usage(0, self.used_bytes));
        let previous = std::mem::replace(&mut self.namespace_quota, quota);
        previous.iter().for_each(|quota| quota.update_usage(self.used_bytes, 0));
    }

    /// Writes the records that `fill` adds, about `bytes` in total, with one system call, and
    /// returns the first one's position. They then survive a process crash, but are not fsynced.
    pub fn append(
        &mut self,
        bytes: usize,
        quota_policy: QuotaPolicy,
        fill: impl FnOnce(&mut RecordWriter),
    ) -> Result<Position, AppendError> {
        let result = self.write_records(bytes, quota_policy, fill);
        match &result {
            Ok(_) => self.record_write_result(None),
            Err(AppendError::Io(error)) => self.record_write_result(Some(error)),
            Err(AppendError::Full { .. } | AppendError::NamespaceFull { .. }) => {
                // The cap lets an append that can never fit be forgotten too.
                self.rejected_bytes = Some(bytes.min(self.segment_bytes as usize) as u32);
            }
        }
        result
    }

    /// Returns the error that the last rejected append would get now, if any.
    pub fn recheck_rejection(&mut self) -> Option<AppendError> {
        let error = self.check_quotas(self.rejected_bytes?.into()).err();
        self.rejected_bytes.take_if(|_| error.is_none());
        error
    }

    /// The last write error. A successful write by an append or by [`Self::trim_idle_resources`]
    /// clears it.
    pub fn write_error(&self) -> Option<&str> {
        self.write_error.message()
    }

    fn record_write_result(&mut self, error: Option<&io::Error>) {
        let directory = self.directory.path().display();
        self.write_error.record(format_args!("write to the log in {directory}"), error);
    }

    fn write_records(
        &mut self,
        bytes: usize,
        quota_policy: QuotaPolicy,
        fill: impl FnOnce(&mut RecordWriter),
    ) -> Result<Position, AppendError> {
        if self.end.offset as usize + bytes > self.segment_bytes as usize {
            self.seal_segment()?;
        }
        if quota_policy == QuotaPolicy::Enforce {
            self.check_quotas(bytes as u64)?;
        }
        let writer = match &mut self.writer {
            Some(writer) => writer,
            None => {
                let writer = self.open_writer()?;
                self.writer.insert(writer)
            }
        };

        let start = self.end;
        let chunk = self.cache.reserve_tail(start, bytes);
        let old_len = chunk.bytes.len();
        fill(&mut RecordWriter::new(chunk.start, &mut chunk.bytes));
        let written = &chunk.bytes[old_len..];
        if let Err(error) = writer.write_at(written, start.offset.into()) {
            chunk.bytes.truncate(old_len);
            // If this fails too, a restart may recover the rejected records, which loses no data.
            let _ = writer.truncate(start.offset.into());
            return Err(error.into());
        }
        self.bytes_since_trim += written.len() as u64;
        self.end = start.advance(written.len());
        self.set_segment_len(start.segment, self.end.offset);
        Ok(start)
    }

    /// Fails if the namespace's quota, the local one or a follower's lacks `bytes`.
    #[inline]
    pub fn check_quotas(&self, bytes: u64) -> Result<(), AppendError> {
        self.namespace_quota.iter().try_for_each(|quota| quota.check_growth(bytes))?;
        self.check_quota(bytes)?;
        self.check_follower_quota(bytes)
    }

    /// Fails if the log may not grow by `bytes`. Measures the file system again for each new
    /// segment, and before a rejection.
    fn check_quota(&self, bytes: u64) -> Result<(), AppendError> {
        if self.end.offset > 0 && self.quota.can_grow(self.used_bytes, bytes) {
            return Ok(());
        }
        let spare_bytes = self.compute_spare_bytes();
        self.quota.update_limit(
            self.directory.read_available_bytes()?.saturating_add(spare_bytes),
            self.directory.measure_eviction_headroom()?.saturating_add(spare_bytes),
        );
        if self.quota.can_grow(self.used_bytes, bytes) {
            return Ok(());
        }
        Err(AppendError::Full {
            log_bytes: self.used_bytes,
            total_bytes: self.quota.used(),
            limit_bytes: self.quota.limit(),
            is_node_disk_low: self.quota.is_limited_by_node_disk(),
            follower_hub: None,
        })
    }

    /// Fails if the log's copy on a follower may not grow by `bytes`.
    fn check_follower_quota(&self, bytes: u64) -> Result<(), AppendError> {
        let Some(volume) = self.directory.disk().find_fullest_follower() else { return Ok(()) };
        let available_bytes = volume.available_bytes().saturating_add(self.compute_spare_bytes());
        if can_grow(self.used_bytes, bytes, available_bytes) {
            return Ok(());
        }
        Err(AppendError::Full {
            log_bytes: self.used_bytes,
            total_bytes: volume.used_bytes,
            limit_bytes: volume.limit_bytes,
            is_node_disk_low: false,
            follower_hub: Some(volume.hub),
        })
    }

    fn compute_spare_bytes(&self) -> u64 {
        self.spare_files.len() as u64 * u64::from(self.segment_bytes)
    }

    /// Opens the active segment's file. A new segment reuses a spare file if there is one.
    fn open_writer(&mut self) -> io::Result<Arc<dyn File>> {
        let name = format_file_name(self.end.segment, EXTENSION);
        if self.end.offset == 0
            && let Some(spare) = self.spare_files.pop()
        {
            self.directory
                .rename(&spare, &name)
                .inspect_err(|_| self.pending_deletes.push(spare))?;
        }
        self.directory.open_or_create(&name).map(Arc::from)
    }

    /// Closes the active segment, and truncates what follows its records.
    fn seal_segment(&mut self) -> io::Result<()> {
        if self.end.offset > 0 {
            let writer = self.writer.take().map_or_else(|| self.open_writer(), Ok)?;
            self.truncate_after_records(&*writer)?;
            self.end = Position::start_of(self.end.segment + 1);
        }
        Ok(())
    }

    /// Records the length of segment `number`, and updates the usage of the log and the quota.
    fn set_segment_len(&mut self, number: u64, len: u32) {
        let segment = self.segments.entry(number).or_insert(Segment { len: 0, is_corrupt: false });
        let (old_len, new_len) =
            (u64::from(std::mem::replace(&mut segment.len, len)), u64::from(len));
        self.used_bytes = self.used_bytes + new_len - old_len;
        self.namespace_quota.iter().for_each(|quota| quota.update_usage(old_len, new_len));
        match new_len.checked_sub(old_len) {
            Some(added_bytes) => self.quota.add_usage(added_bytes),
            None => self.quota.remove_usage(old_len - new_len),
        }
    }

    fn remove_segment(&mut self, number: u64) -> Option<Segment> {
        self.set_segment_len(number, 0);
        self.reader.take_if(|reader| reader.segment == number);
        self.segments.remove(&number)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.quota.remove_usage(self.used_bytes);
        self.set_namespace_quota(None);
    }
}
