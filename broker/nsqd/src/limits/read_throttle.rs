//! Throttles the reading of large commands, requests and frames under memory pressure.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{BoxFuture, MaybeDone, maybe_done};
use nsq_memory::{MemoryBudget, MemoryLimitExceeded, MemoryPressure};
use tokio::sync::{Mutex, MutexGuard};

use super::StallTimeout;

/// Input up to this size is never throttled.
const MAX_SMALL_BYTES: usize = 4 << 10;
/// Input up to this size is throttled from `Critical` pressure, and larger input from `High`.
const MAX_MEDIUM_BYTES: usize = 32 << 10;

/// Receiving this much more of a command counts as progress, and restarts the stall timeout.
const PROGRESS_BYTES: usize = 64 << 10;

/// Executing a command may allocate this many times its size.
const ALLOCATION_FACTOR: usize = 3;

/// Held by the one connection that may read a large command under memory pressure.
static LARGE_READ_LOCK: Mutex<()> = Mutex::const_new(());
/// Counts the progress made by throttled connections, which waiting connections observe.
static PROGRESS_COUNT: AtomicU64 = AtomicU64::new(0);

/// The throttling state of one connection's partly read command. Under memory pressure, large
/// commands are read one at a time, so that each can complete and free its buffer.
pub struct ReadThrottle {
    lock: Option<MaybeDone<BoxFuture<'static, MutexGuard<'static, ()>>>>,
    last_progress_count: u64,
    len_at_last_progress: usize,
    stall_timeout: StallTimeout,
    memory: Arc<MemoryBudget>,
}

impl ReadThrottle {
    /// Creates the throttle of a connection that has no buffered input.
    pub fn new(memory: Arc<MemoryBudget>) -> Self {
        let stall_timeout = StallTimeout::new(memory.clone());
        Self { lock: None, last_progress_count: 0, len_at_last_progress: 0, stall_timeout, memory }
    }

    /// Calls `read` if the budget allows buffering more than `buffered_len` bytes. Fails if the
    /// command cannot fit in memory, or if the stall timeout expires.
    #[inline]
    pub fn poll<T>(
        &mut self,
        cx: &mut Context,
        buffered_len: usize,
        read: impl FnOnce(&mut Context) -> Poll<T>,
    ) -> Poll<Result<T, MemoryLimitExceeded>> {
        if buffered_len <= MAX_SMALL_BYTES {
            return read(cx).map(Ok);
        }
        if buffered_len >= self.len_at_last_progress + PROGRESS_BYTES {
            self.record_progress(buffered_len);
        }
        if self.try_acquire_lock(cx, buffered_len) {
            if !self.memory.can_allocate(ALLOCATION_FACTOR * buffered_len) {
                return Poll::Ready(Err(self.memory.create_error()));
            }
            if let Poll::Ready(result) = read(cx) {
                return Poll::Ready(Ok(result));
            }
        } else if let progress_count = PROGRESS_COUNT.load(Relaxed)
            && std::mem::replace(&mut self.last_progress_count, progress_count) != progress_count
        {
            // The lock holder is making progress, so waiting for the lock is not a stall.
            self.stall_timeout.restart();
        }
        self.stall_timeout.poll_expired(cx).map(Err)
    }

    /// Returns whether reading may continue, which under memory pressure requires the lock.
    fn try_acquire_lock(&mut self, cx: &mut Context, buffered_len: usize) -> bool {
        let threshold = if buffered_len > MAX_MEDIUM_BYTES {
            MemoryPressure::High
        } else {
            MemoryPressure::Critical
        };
        if !self.memory.has_reached(threshold) {
            self.lock = None;
            return true;
        }
        let lock = self.lock.get_or_insert_with(|| maybe_done(LARGE_READ_LOCK.lock().boxed()));
        let had_lock = matches!(lock, MaybeDone::Done(_));
        let has_lock = lock.poll_unpin(cx).is_ready();
        if has_lock && !had_lock {
            self.stall_timeout.restart();
        }
        has_lock
    }

    /// Records that the buffered command was executed, and releases the lock.
    #[inline]
    pub fn complete(&mut self) {
        self.record_progress(0);
        self.lock = None;
    }

    #[inline]
    fn record_progress(&mut self, buffered_len: usize) {
        if self.lock.is_some() {
            PROGRESS_COUNT.fetch_add(1, Relaxed);
        }
        self.len_at_last_progress = buffered_len;
        self.stall_timeout.restart();
    }
}
