//! Computes how much a sidecar may write to its node's file system before the kubelet evicts pods.

/// By default the kubelet evicts below 10% free on nodefs and 15% on imagefs, which are often one
/// file system. The margin covers what the node's sidecars write between two measurements.
const MIN_FREE_BYTES_PERCENT: u64 = 17;

/// The kubelet's default of 5%, with the same margin.
const MIN_FREE_INODES_PERCENT: u64 = 7;

/// The bytes that a sidecar may store even without headroom. Image garbage collection starts only at 15%
/// free, so healthy nodes come this close to eviction, and their pods must still publish.
pub(crate) const MIN_ALLOWANCE_BYTES: u64 = 64 << 20;

/// A file system's total and available bytes or inodes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub total: u64,
    pub available: u64,
}

impl Capacity {
    fn subtract_reserve(self, percent: u64) -> u64 {
        self.available.saturating_sub(self.total / 100 * percent)
    }
}

/// Returns the bytes that can be written before either eviction threshold is near.
pub(crate) fn compute_headroom(bytes: Capacity, inodes: Capacity) -> u64 {
    // A file system that allocates inodes on demand, such as btrfs, reports a total of 0.
    let lacks_inodes = inodes.total > 0 && inodes.subtract_reserve(MIN_FREE_INODES_PERCENT) == 0;
    if lacks_inodes { 0 } else { bytes.subtract_reserve(MIN_FREE_BYTES_PERCENT) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Quota;

    const MIB: u64 = 1 << 20;
    const GIB: u64 = 1 << 30;

    #[test]
    fn headroom_ends_above_the_kubelet_thresholds() {
        for (free_gib, total_inodes, free_inodes, expected_gib) in [
            (50, 1000, 500, 33),
            (18, 1000, 500, 1),
            (16, 1000, 500, 0),
            (50, 1000, 80, 33),
            (50, 1000, 60, 0),
            (50, 0, 0, 33),
        ] {
            let bytes = Capacity { total: 100 * GIB, available: free_gib * GIB };
            let inodes = Capacity { total: total_inodes, available: free_inodes };
            assert_eq!(compute_headroom(bytes, inodes), expected_gib * GIB, "{bytes:?} {inodes:?}");
        }
    }

    #[test]
    fn only_a_node_disk_quota_is_limited_by_headroom() {
        for (used, available, headroom, node_disk_limit, own_volume_limit) in [
            (0, 50 * GIB, 33 * GIB, GIB, GIB),
            (100 * MIB, 17 * GIB, 200 * MIB, 300 * MIB, GIB),
            (100 * MIB, 16 * GIB, 0, 100 * MIB, GIB),
            (MIB, 16 * GIB, 0, 64 * MIB, GIB),
            (MIB, 2 * MIB, 0, 3 * MIB, 3 * MIB),
        ] {
            let limits = [true, false].map(|is_on_node_disk| {
                let quota = Quota::new(GIB).with_eviction_limit(is_on_node_disk);
                quota.add_usage(used);
                quota.update_limit(available, headroom);
                quota.limit()
            });
            assert_eq!(limits, [node_disk_limit, own_volume_limit]);
        }
    }
}
