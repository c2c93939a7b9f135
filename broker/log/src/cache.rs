use std::collections::VecDeque;
use std::sync::Arc;

use crate::{Position, Quota, Record};

/// Large enough to amortize a system call, and small enough to stay in the CPU cache.
const CHUNK_BYTES: usize = 128 << 10;

/// Enough for consumers that lag by their RDY count, or read at different positions.
const MAX_CHUNK_COUNT: usize = 16;

/// The cache budget of all logs of one quota. Above it, each log keeps only its newest chunk.
const MAX_TOTAL_BYTES: usize = 8 << 20;

/// The initial read size for a single record, without read-ahead.
pub(crate) const PAGE_BYTES: usize = 4096;

/// A log's recently written and read-ahead records. All are complete and verified.
#[derive(Debug)]
pub(crate) struct Cache {
    /// Ordered from newest to oldest.
    chunks: VecDeque<Chunk>,
    free_buffers: Vec<Vec<u8>>,
    quota: Arc<Quota>,
    /// This cache's share of [`Quota::cached_bytes`].
    accounted_bytes: usize,
}

/// Consecutive encoded records from one segment.
#[derive(Debug)]
pub(crate) struct Chunk {
    pub start: Position,
    pub bytes: Vec<u8>,
}

impl Chunk {
    fn end(&self) -> Position {
        self.start.advance(self.bytes.len())
    }

    fn contains(&self, position: Position) -> bool {
        (self.start..self.end()).contains(&position)
    }
}

impl Cache {
    /// Creates an empty cache whose memory is accounted in `quota`.
    pub fn new(quota: Arc<Quota>) -> Self {
        Self { chunks: VecDeque::new(), free_buffers: Vec::new(), quota, accounted_bytes: 0 }
    }

    /// Whether the byte at `position` is cached.
    pub fn contains(&self, position: Position) -> bool {
        self.chunks.iter().any(|chunk| chunk.contains(position))
    }

    /// Returns the record at `position`, if it is cached.
    pub fn get(&self, position: Position) -> Option<Record<'_>> {
        let chunk = self.chunks.iter().find(|chunk| chunk.contains(position))?;
        Record::parse_unchecked(
            position,
            &chunk.bytes[(position.offset - chunk.start.offset) as usize..],
        )
    }

    /// Returns the target size of a new chunk, which shrinks as the shared budget fills.
    pub fn compute_chunk_bytes(&self) -> usize {
        self.compute_max_capacity().clamp(PAGE_BYTES, CHUNK_BYTES)
    }

    /// Returns a chunk that ends at `end` and has capacity for about `bytes` more.
    pub fn reserve_tail(&mut self, end: Position, bytes: usize) -> &mut Chunk {
        // A large write has many records, so allow for their headers.
        let bytes = bytes + bytes / 64;
        let can_extend = |chunk: &Chunk| {
            chunk.end() == end && chunk.bytes.len() + bytes <= chunk.bytes.capacity()
        };
        match self.chunks.iter().position(can_extend) {
            Some(index) => &mut self.chunks[index],
            None => {
                let mut buffer = self.acquire_buffer(bytes);
                buffer.clear();
                self.insert(Chunk { start: end, bytes: buffer })
            }
        }
    }

    /// Returns a buffer for at least `bytes`, and evicts old chunks to stay within the budget. Its
    /// contents are arbitrary, so that a read need not zero it again.
    pub fn acquire_buffer(&mut self, bytes: usize) -> Vec<u8> {
        let (max_capacity, bytes) =
            (self.compute_max_capacity(), bytes.max(self.compute_chunk_bytes()));
        let mut buffer = None;
        loop {
            // An oversized buffer is not reused, or one large write would inflate all later chunks.
            buffer =
                buffer.or_else(|| self.free_buffers.pop_if(|last| last.capacity() <= 2 * bytes));
            let is_full =
                self.chunks.len() >= MAX_CHUNK_COUNT || self.capacity() + bytes > max_capacity;
            if !is_full && (buffer.is_some() || self.free_buffers.is_empty()) {
                break;
            }
            if self.free_buffers.pop().is_none() {
                let Some(oldest) = self.chunks.pop_back() else { break };
                self.free_buffers.push(oldest.bytes);
            }
        }
        let mut buffer = buffer.unwrap_or_default();
        buffer.reserve_exact(bytes.saturating_sub(buffer.len()));
        self.update_quota(self.capacity() + buffer.capacity());
        buffer
    }

    /// Adds `chunk` as the newest.
    pub fn insert(&mut self, chunk: Chunk) -> &mut Chunk {
        self.chunks.push_front(chunk);
        &mut self.chunks[0]
    }

    /// Drops the cached records, and keeps their buffers for reuse.
    pub fn clear(&mut self) {
        self.free_buffers.extend(self.chunks.drain(..).rev().map(|chunk| chunk.bytes));
    }

    /// Drops the cached records and frees all buffers.
    pub fn release(&mut self) {
        (self.chunks, self.free_buffers) = Default::default();
        self.update_quota(0);
    }

    fn capacity(&self) -> usize {
        self.chunks
            .iter()
            .map(|chunk| &chunk.bytes)
            .chain(&self.free_buffers)
            .map(Vec::capacity)
            .sum()
    }

    /// Returns half of the budget that the other caches leave, so that some always remains.
    fn compute_max_capacity(&self) -> usize {
        MAX_TOTAL_BYTES.saturating_sub(self.quota.cached_bytes() - self.accounted_bytes) / 2
    }

    fn update_quota(&mut self, bytes: usize) {
        if bytes != self.accounted_bytes {
            self.quota
                .update_cached_bytes(std::mem::replace(&mut self.accounted_bytes, bytes), bytes);
        }
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.update_quota(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_zeros(cache: &mut Cache, end: &mut Position, len: usize) {
        cache.reserve_tail(*end, len).bytes.extend(vec![0; len]);
        *end = end.advance(len);
    }

    #[test]
    fn many_logs_and_large_writes_stay_within_one_budget() {
        for (log_count, len) in [(1, 200), (1, 1600 << 10), (100, 200), (100, 20 << 10)] {
            let quota = Arc::new(Quota::new(u64::MAX));
            let mut caches: Vec<_> =
                (0..log_count).map(|_| (Cache::new(quota.clone()), Position::default())).collect();
            for _ in 0..(32 << 20) / (log_count * len) {
                caches.iter_mut().for_each(|(cache, end)| write_zeros(cache, end, len));
            }
            let total_capacity: usize = caches.iter().map(|(cache, _)| cache.capacity()).sum();
            assert!(
                total_capacity <= MAX_TOTAL_BYTES + log_count * 2 * len.max(PAGE_BYTES),
                "{log_count} of {len}: {total_capacity}"
            );
            let contains_last_write = |(cache, end): &(Cache, Position)| {
                cache.contains(Position { offset: end.offset - len as u32, ..*end })
            };
            assert!(caches.iter().all(contains_last_write));
            drop(caches);
            assert_eq!(quota.cached_bytes(), 0);
        }
    }
}
