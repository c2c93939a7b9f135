//! An in-memory disk with only POSIX's durability guarantees and seeded fault injection.

mod disk;

pub use disk::{DiskBug, DiskOperation, DiskStats, FaultyDisk};
