//! A segmented, checksummed log, and a journal for its readers' state, on a disk or in memory.
//!
//! [`Log`] and [`Journal`] never fsync. They collect that work in a [`Flush`] for another thread.

mod cache;
mod directory;
mod disk;
mod eviction;
mod file_name;
mod flush;
mod journal;
mod json_checksum;
mod last_error;
mod log;
mod namespace_quota;
mod position;
mod quota;
mod record;
mod store;

pub use directory::Directory;
pub use disk::{Disk, File, MemoryDisk, RealDisk, SkipCause, ignore_not_found};
pub use file_name::{is_spare_file, parse_record_file_number};
pub use flush::Flush;
pub use journal::Journal;
pub use json_checksum::{add_json_checksum, verify_json_checksum};
pub use last_error::{LastError, is_disk_full};
pub use log::{AppendError, Log, MAX_PREALLOCATION_BYTES, QuotaPolicy};
pub use namespace_quota::NamespaceQuota;
pub use position::Position;
pub use quota::{FollowerVolume, Quota};
pub use record::{Record, RecordWriter};
pub use store::{OpenError, Store};
