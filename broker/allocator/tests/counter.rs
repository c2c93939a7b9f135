//! One test, because it measures the whole process.

use std::cell::RefCell;
use std::hint::black_box;
use std::sync::Barrier;
use std::thread;

use nsq_allocator::{CountingAllocator, MAX_ERROR_BYTES_PER_THREAD, measure_heap};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const THREAD_COUNT: usize = 8;

/// The test harness's own thread may flush what it has pending at any time.
const HARNESS_ERROR_BYTES: usize = 2 * MAX_ERROR_BYTES_PER_THREAD;

#[test]
fn heap_is_counted_within_the_error_bound() {
    check_each_allocator_method();
    check_running_threads();
    check_exited_threads();
}

#[track_caller]
fn assert_near(heap_bytes: usize, expected_bytes: usize, running_thread_count: usize) {
    let max_error = running_thread_count * MAX_ERROR_BYTES_PER_THREAD + HARNESS_ERROR_BYTES;
    assert!(
        heap_bytes.abs_diff(expected_bytes) <= max_error,
        "measured {heap_bytes} bytes, expected {expected_bytes} within {max_error}"
    );
}

fn check_each_allocator_method() {
    let initial_bytes = measure_heap();
    let mut buffer = black_box(Vec::<u8>::with_capacity(1 << 20));
    let zeroed = black_box(vec![0_u8; 2 << 20]);
    assert_near(measure_heap(), initial_bytes + (3 << 20), 0);
    buffer.reserve_exact(4 << 20);
    assert_near(measure_heap(), initial_bytes + (6 << 20), 0);
    assert!(black_box(&mut buffer).try_reserve_exact(1 << 60).is_err());
    assert!(black_box(&mut Vec::<u8>::new()).try_reserve_exact(1 << 60).is_err());
    buffer.shrink_to(1 << 20);
    assert_near(measure_heap(), initial_bytes + (3 << 20), 0);
    drop((buffer, zeroed));
    assert_near(measure_heap(), initial_bytes, 0);
}

fn check_running_threads() {
    let (initial_bytes, barrier) = (measure_heap(), Barrier::new(THREAD_COUNT + 1));
    let allocate_small_blocks = || {
        let _blocks = black_box([(); 10_000].map(|()| Box::new([0_u8; 100])));
        barrier.wait();
        barrier.wait();
    };
    let heap_bytes = thread::scope(|scope| {
        let threads = [(); THREAD_COUNT].map(|()| scope.spawn(allocate_small_blocks));
        barrier.wait();
        let heap_bytes = measure_heap();
        barrier.wait();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        heap_bytes
    });
    assert_near(heap_bytes, initial_bytes + THREAD_COUNT * 1_000_000, THREAD_COUNT);
}

/// Each thread exits with pending bytes, and frees a block in a thread-local's destructor.
fn check_exited_threads() {
    thread_local! {
        static LOCAL_BLOCK: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    }
    let initial_bytes = measure_heap();
    let allocate_blocks = || {
        LOCAL_BLOCK.with_borrow_mut(|block| block.reserve_exact(5000));
        Vec::<u8>::with_capacity(10_000)
    };
    let blocks = [(); 200].map(|()| thread::spawn(allocate_blocks).join().unwrap());
    assert_near(measure_heap(), initial_bytes + 2_000_000, 0);
    drop(black_box(blocks));
    assert_near(measure_heap(), initial_bytes, 0);
}
