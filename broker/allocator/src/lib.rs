//! A global allocator that counts the heap, and limits on the freed memory that malloc retains.
//!
//! This is the only crate with `unsafe` code. It forwards to the system allocator, and calls two
//! functions of glibc that take no pointer.

mod arenas;
mod counter;
mod glibc;

pub use arenas::{ArenaTrimmer, configure_arenas, read_private_bytes, use_single_arena};
pub use counter::{CountingAllocator, MAX_ERROR_BYTES_PER_THREAD, measure_heap};
pub use glibc::release_free_pages;
