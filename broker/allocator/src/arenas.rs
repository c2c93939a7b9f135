//! Keeps resident memory close to the counted heap.
//!
//! glibc gives threads separate arenas, and memory that is freed in one is not reused by another.
//! Left alone, each arena would stay at its own peak, and their sum can far exceed the heap's.

use std::num::NonZeroUsize;
use std::time::Duration;

use crate::glibc::{MallocOption, set_malloc_option};
use crate::{measure_heap, release_free_pages};

/// Resident memory may exceed the heap by the memory limit divided by this. It is a third of what
/// the memory budget leaves beyond the heap.
const RETAINED_BYTES_DIVISOR: usize = 16;

/// Above the largest command by default, so that its buffer is reused instead of mapped each time.
const MMAP_THRESHOLD_BYTES: usize = 8 << 20;

/// A check reads one file of `/proc`, so this takes well under a thousandth of a core.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Makes all threads share one arena, which reuses all freed memory. Call it before starting a thread.
pub fn use_single_arena() {
    set_malloc_option(MallocOption::ArenaMax, 1);
}

/// Limits the arenas of a process with `worker_count` threads and `memory_limit` bytes. Call it
/// before starting a thread.
///
/// With one worker there is one arena. With more, each has its own, so that they do not share its
/// lock, and the caller must run the returned trimmer.
pub fn configure_arenas(worker_count: NonZeroUsize, memory_limit: usize) -> Option<ArenaTrimmer> {
    if worker_count == NonZeroUsize::MIN {
        use_single_arena();
        return None;
    }
    // One more for the main thread, and one for the trimmer's.
    let arena_count = worker_count.get().saturating_add(2);
    let max_retained_bytes = memory_limit / RETAINED_BYTES_DIVISOR;
    set_malloc_option(MallocOption::ArenaMax, arena_count);
    // Only this threshold releases the end of an arena. By default it rises to 64 MiB for each.
    set_malloc_option(MallocOption::TrimThreshold, max_retained_bytes / arena_count);
    // The call above stops glibc from raising this one from 128 KiB.
    set_malloc_option(MallocOption::MmapThreshold, MMAP_THRESHOLD_BYTES);
    Some(ArenaTrimmer { max_retained_bytes, baseline_bytes: 0 })
}

/// Releases the free pages of all arenas when they add up to a share of the memory limit.
pub struct ArenaTrimmer {
    max_retained_bytes: usize,
    /// The least excess since the last release. It is stacks and fragmentation, which another
    /// release would not free.
    baseline_bytes: usize,
}

impl ArenaTrimmer {
    /// Calls [`Self::trim_if_needed`] periodically.
    pub fn run_loop(mut self) -> ! {
        loop {
            std::thread::sleep(CHECK_INTERVAL);
            self.trim_if_needed();
        }
    }

    /// Releases the free pages if there are too many, and returns whether it did.
    pub fn trim_if_needed(&mut self) -> bool {
        let excess_bytes = measure_excess();
        self.baseline_bytes = self.baseline_bytes.min(excess_bytes);
        let is_needed = excess_bytes - self.baseline_bytes > self.max_retained_bytes;
        if is_needed {
            release_free_pages();
            self.baseline_bytes = measure_excess();
        }
        is_needed
    }
}

/// Returns the bytes of private resident memory beyond the heap.
fn measure_excess() -> usize {
    read_private_bytes().saturating_sub(measure_heap())
}

/// Returns this process's resident anonymous memory in bytes, or 0 if `/proc` is unavailable.
pub fn read_private_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status.lines().find_map(|line| line.strip_circumfix("RssAnon:", "kB"));
    kibibytes.and_then(|number| number.trim().parse::<usize>().ok()).unwrap_or(0) << 10
}
