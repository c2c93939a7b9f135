//! Tracks the space on the followers' volumes, which limits the leader's appends.

use nsq_log::FollowerVolume;

use super::{FollowerId, Outbox};
use crate::frame::StreamPosition;

/// A follower's quota, once it had applied the stream up to `byte_count`.
#[derive(Debug)]
pub(super) struct VolumeReport {
    used_bytes: u64,
    limit_bytes: u64,
    byte_count: u64,
}

impl Outbox {
    /// Makes the follower `id` a source of repairs, and records its quota as of `written`. Sends
    /// what was held until it had fsynced up to `durable_sequence`.
    pub fn record_ack(
        &mut self,
        id: FollowerId,
        written: StreamPosition,
        durable_sequence: u64,
        used_bytes: u64,
        limit_bytes: u64,
    ) {
        let Some(follower) = self.followers.get_mut(&id) else { return };
        (follower.is_reconciled, follower.durable_sequence) = (true, durable_sequence);
        if durable_sequence >= self.ack_requests.durable && !follower.queue.is_empty() {
            follower.wakeup.notify_one();
        }
        let report = VolumeReport { used_bytes, limit_bytes, byte_count: written.byte_count };
        self.volumes.insert(follower.hub, report);
    }

    /// Returns the volume that will have the least space once it has all operations so far.
    pub fn find_fullest_follower(&self) -> Option<FollowerVolume> {
        let volumes = self.volumes.iter().map(|(hub, report)| {
            let lag_bytes = self.position.byte_count.saturating_sub(report.byte_count);
            let used_bytes = report.used_bytes.saturating_add(lag_bytes);
            FollowerVolume { hub: *hub, used_bytes, limit_bytes: report.limit_bytes }
        });
        volumes.min_by_key(FollowerVolume::available_bytes)
    }

    pub(super) fn remove_obsolete_volumes(&mut self) {
        let mut volumes = std::mem::take(&mut self.volumes);
        volumes.retain(|hub, _| self.in_sync_hubs.contains(hub) || self.is_reconciled(*hub));
        self.volumes = volumes;
    }
}
