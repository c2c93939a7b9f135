//! One test, because it measures the whole process.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::hint::black_box;
use std::num::NonZeroUsize;
use std::sync::{Barrier, Mutex};
use std::thread;

use nsq_allocator::{CountingAllocator, configure_arenas, read_private_bytes};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const MIB: usize = 1 << 20;
const MEMORY_LIMIT: usize = 64 * MIB;
const WORKER_COUNT: NonZeroUsize = NonZeroUsize::new(6).unwrap();
const BLOCK_LEN: usize = 16 << 10;

/// Allocates 24 MiB, and frees all but the middle block, which splits the arena's free memory into
/// an inner part and an end.
fn allocate_and_free_blocks() -> Vec<u8> {
    // Freeing a mapped block would raise glibc's default thresholds.
    drop(black_box(Vec::<u8>::with_capacity(30 * MIB)));
    let mut blocks = Vec::from_iter((0..24 * MIB / BLOCK_LEN).map(|_| vec![1_u8; BLOCK_LEN]));
    black_box(&mut blocks).swap_remove(12 * MIB / BLOCK_LEN)
}

#[test]
fn memory_freed_by_several_threads_does_not_stay_resident() {
    let trimmer = Mutex::new(configure_arenas(WORKER_COUNT, MEMORY_LIMIT).unwrap());
    let (initial_bytes, barrier) = (read_private_bytes(), Barrier::new(WORKER_COUNT.get()));
    let run_worker = || {
        let mut trimmer = trimmer.lock().unwrap();
        let _block = allocate_and_free_blocks();
        let trims = [trimmer.trim_if_needed(), trimmer.trim_if_needed()];
        let growth_bytes = read_private_bytes().saturating_sub(initial_bytes);
        drop(trimmer);
        // The next thread would reuse the arena of one that has exited.
        barrier.wait();
        (trims, growth_bytes)
    };
    let results = thread::scope(|scope| {
        let threads = [(); WORKER_COUNT.get()].map(|()| scope.spawn(run_worker));
        threads.map(|thread| thread.join().unwrap())
    });
    for (trims, growth_bytes) in results {
        assert!(growth_bytes < MEMORY_LIMIT / 8, "resident memory grew by {growth_bytes} bytes");
        assert_eq!(trims, [true, false]);
    }
}
