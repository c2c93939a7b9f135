use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::eviction::MIN_ALLOWANCE_BYTES;

/// A log may grow to this multiple of the remaining free space. So one log takes at most four
/// fifths of the quota, and leaves space for the others.
const MAX_SIZE_TO_FREE_RATIO: u64 = 4;

/// The disk space and the cache memory that a set of logs shares.
#[derive(Debug)]
pub struct Quota {
    configured_bytes: u64,
    /// `configured_bytes`, or less if the volume is smaller.
    max_bytes: AtomicU64,
    has_eviction_limit: bool,
    /// `max_bytes`, or less if the file system has less free space.
    limit: AtomicU64,
    used: AtomicU64,
    cached_bytes: AtomicUsize,
}

impl Quota {
    /// Creates a quota of `max_bytes` of disk space.
    pub fn new(max_bytes: u64) -> Self {
        Self {
            configured_bytes: max_bytes,
            max_bytes: AtomicU64::new(max_bytes),
            has_eviction_limit: false,
            limit: AtomicU64::new(max_bytes),
            used: AtomicU64::new(0),
            cached_bytes: AtomicUsize::new(0),
        }
    }

    /// Sets whether the limit stays below the kubelet's eviction threshold. Enable it for logs on a
    /// Kubernetes node's own disk.
    pub fn with_eviction_limit(self, is_enabled: bool) -> Self {
        Self { has_eviction_limit: is_enabled, ..self }
    }

    /// The current limit in bytes.
    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    /// The total size of the logs in bytes.
    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// The bytes that remain below the limit.
    pub fn available_bytes(&self) -> u64 {
        self.limit().saturating_sub(self.used())
    }

    /// Whether a log of `log_bytes` may grow by `added_bytes`.
    pub(crate) fn can_grow(&self, log_bytes: u64, added_bytes: u64) -> bool {
        can_grow(log_bytes, added_bytes, self.available_bytes())
    }

    /// Whether the node's free space determines the limit, instead of `max_bytes`.
    pub(crate) fn is_limited_by_node_disk(&self) -> bool {
        self.has_eviction_limit && self.limit() < self.max_bytes.load(Relaxed)
    }

    /// Limits the logs to 90% of `volume_bytes` while the configured limit exceeds that capacity.
    /// A volume that shares a file system with others has a capacity that no measurement shows.
    pub fn set_volume_bytes(&self, volume_bytes: u64) {
        let fits = self.configured_bytes <= volume_bytes;
        let max_bytes = if fits { self.configured_bytes } else { volume_bytes / 10 * 9 };
        let previous_bytes = self.max_bytes.swap(max_bytes, Relaxed);
        // A limit that the free space has set stays until the next measurement.
        self.limit.update(Relaxed, Relaxed, |limit| {
            if limit == previous_bytes { max_bytes } else { limit.min(max_bytes) }
        });
    }

    /// Recomputes the limit from a measurement of the file system.
    pub fn update_limit(&self, available_bytes: u64, eviction_headroom: u64) {
        let used = self.used();
        let mut limit = self.max_bytes.load(Relaxed).min(used.saturating_add(available_bytes));
        if self.has_eviction_limit {
            limit = limit.min(used.saturating_add(eviction_headroom).max(MIN_ALLOWANCE_BYTES));
        }
        self.limit.store(limit, Relaxed);
    }

    /// Records that a log or a replica has grown by `bytes`.
    pub fn add_usage(&self, bytes: u64) {
        self.used.fetch_add(bytes, Relaxed);
    }

    /// Records that a log or a replica has shrunk by `bytes`.
    pub fn remove_usage(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    /// The total capacity of the logs' caches.
    pub(crate) fn cached_bytes(&self) -> usize {
        self.cached_bytes.load(Relaxed)
    }

    /// Records that one cache's capacity has changed from `old_bytes` to `new_bytes`.
    pub(crate) fn update_cached_bytes(&self, old_bytes: usize, new_bytes: usize) {
        self.cached_bytes.fetch_add(new_bytes.wrapping_sub(old_bytes), Relaxed);
    }
}

/// The quota of a hub that stores a copy of a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FollowerVolume {
    pub hub: u32,
    /// Includes the writes that the hub has yet to receive.
    pub used_bytes: u64,
    pub limit_bytes: u64,
}

impl FollowerVolume {
    /// The bytes that remain below the limit.
    pub fn available_bytes(&self) -> u64 {
        self.limit_bytes.saturating_sub(self.used_bytes)
    }
}

/// Whether a log of `log_bytes` may take `added_bytes` of `available_bytes`.
pub(crate) fn can_grow(log_bytes: u64, added_bytes: u64, available_bytes: u64) -> bool {
    available_bytes
        .checked_sub(added_bytes)
        .is_some_and(|free_bytes| log_bytes <= free_bytes.saturating_mul(MAX_SIZE_TO_FREE_RATIO))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limit_follows_a_volume_that_is_smaller_than_the_configured_limit() {
        let quota = Quota::new(950);
        for (volume_bytes, expected) in [(100, 90), (500, 450), (1000, 950), (5000, 950)] {
            quota.set_volume_bytes(volume_bytes);
            assert_eq!(quota.limit(), expected);
            quota.update_limit(u64::MAX, u64::MAX);
            assert_eq!(quota.limit(), expected);
        }
    }
}
