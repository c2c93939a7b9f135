//! Counts the heap without a shared write for each allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

/// A thread adds its allocations to the total once their net size exceeds this. The threads of a
/// broker together then stay far below the distance between two memory pressure levels.
pub const MAX_ERROR_BYTES_PER_THREAD: usize = 32 << 10;

/// Has two cache lines to itself, because processors fetch them in pairs.
#[repr(align(128))]
struct TotalBytes(AtomicIsize);

/// The bytes that one thread has allocated, less those that it has freed, since it last added them
/// to [`TOTAL_BYTES`].
struct PendingBytes(Cell<isize>);

static TOTAL_BYTES: TotalBytes = TotalBytes(AtomicIsize::new(0));

thread_local! {
    // The standard library guarantees that `thread_local!` never calls the global allocator.
    static PENDING_BYTES: PendingBytes = const { PendingBytes(Cell::new(0)) };
}

impl Drop for PendingBytes {
    fn drop(&mut self) {
        TOTAL_BYTES.0.fetch_add(self.0.get(), Relaxed);
    }
}

/// Returns the bytes that [`CountingAllocator`] has allocated and not freed. The result is off by
/// at most [`MAX_ERROR_BYTES_PER_THREAD`] for each running thread other than the caller.
#[inline]
pub fn measure_heap() -> usize {
    let pending_bytes = PENDING_BYTES.try_with(|pending| pending.0.get()).unwrap_or(0);
    // Negative if a free has reached the total before its allocation on another thread.
    (TOTAL_BYTES.0.load(Relaxed) + pending_bytes).max(0).cast_unsigned()
}

/// Records that an allocation's size has changed from `old_size` to `new_size`.
#[inline]
fn record_resize(old_size: usize, new_size: usize) {
    let change = new_size.wrapping_sub(old_size).cast_signed();
    let flushed_bytes = PENDING_BYTES.try_with(|PendingBytes(pending)| {
        pending.set(pending.get().wrapping_add(change));
        if pending.get().unsigned_abs() > MAX_ERROR_BYTES_PER_THREAD { pending.take() } else { 0 }
    });
    // An exiting thread may have dropped its `PENDING_BYTES` already.
    let flushed_bytes = flushed_bytes.unwrap_or(change);
    if flushed_bytes != 0 {
        TOTAL_BYTES.0.fetch_add(flushed_bytes, Relaxed);
    }
}

/// Calls [`record_resize`] unless `pointer` is null, which means failure. Returns `pointer`.
#[inline]
fn record_if_allocated(pointer: *mut u8, old_size: usize, new_size: usize) -> *mut u8 {
    if !pointer.is_null() {
        record_resize(old_size, new_size);
    }
    pointer
}

/// The system allocator, counted for [`measure_heap`]. It has no limit of its own.
pub struct CountingAllocator;

// SAFETY: Each method passes its arguments to `System` and returns its result. The counting neither
// allocates nor panics.
unsafe impl GlobalAlloc for CountingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: The caller upholds the same contract.
        record_if_allocated(unsafe { System.alloc(layout) }, 0, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: The caller upholds the same contract.
        record_if_allocated(unsafe { System.alloc_zeroed(layout) }, 0, layout.size())
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: The caller upholds the same contract, and `pointer` came from `System`.
        let new_pointer = unsafe { System.realloc(pointer, layout, new_size) };
        record_if_allocated(new_pointer, layout.size(), new_size)
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: The caller upholds the same contract, and `pointer` came from `System`.
        unsafe { System.dealloc(pointer, layout) };
        record_resize(layout.size(), 0);
    }
}
