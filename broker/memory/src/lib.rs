//! The memory budget of a process, and its memory pressure levels.
//!
//! A program's allocator counts its heap, so the budget includes every allocation that a client can
//! cause. No allocation ever fails: code that can grow first checks the [`MemoryPressure`].

mod budget;
mod host;
mod pressure;

pub use budget::{MemoryBudget, MemoryLimitExceeded};
pub use host::read_host_memory_limit;
pub use pressure::MemoryPressure;
