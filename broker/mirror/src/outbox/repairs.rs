//! Queues the leader's requests for its followers' copies of a file, and collects the replies.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use super::{FollowerId, Outbox, QueuedFrame};
use crate::frame::{FileId, LeaderFrame};

/// A file that has been requested from the reconciled followers.
#[derive(Debug, Default)]
pub(super) struct Repair {
    pending_followers: BTreeSet<FollowerId>,
    /// The offsets at which readers found corruption, unless a follower has supplied records since.
    offsets: BTreeSet<u64>,
    /// The last request went to every in-sync hub.
    is_exhaustive: bool,
}

impl Repair {
    pub fn is_waiting_for(&self, id: FollowerId) -> bool {
        self.pending_followers.contains(&id)
    }
}

impl Outbox {
    /// Requests the file `id` from each reconciled follower, unless that is in progress. An `offset`
    /// that they could not repair is requested again only once every in-sync hub has reconciled.
    /// Returns whether a reply is pending.
    pub fn request_repair(&mut self, id: FileId, path: &Arc<str>, offset: Option<u64>) -> bool {
        if !self.followers.values().any(|follower| follower.is_reconciled) {
            return false;
        }
        let is_exhaustive = self.are_in_sync_hubs_reconciled();
        let repair = self.repairs.entry(id).or_default();
        let is_repeated = offset.is_some_and(|offset| !repair.offsets.insert(offset));
        if repair.pending_followers.is_empty() && (is_exhaustive || !is_repeated) {
            repair.is_exhaustive = is_exhaustive;
            let followers =
                self.followers.iter_mut().filter(|(_, follower)| follower.is_reconciled);
            for (follower_id, follower) in followers {
                let header = LeaderFrame::Fetch { id, path: path.clone() };
                let frame = QueuedFrame { header, data: Bytes::new(), position: self.position };
                follower.queue.push_back(frame);
                follower.wakeup.notify_one();
                repair.pending_followers.insert(*follower_id);
            }
        }
        !repair.pending_followers.is_empty()
    }

    /// Records a follower's reply to a repair. Once every in-sync hub has replied, returns the
    /// offsets that no follower could repair.
    pub fn record_reply(
        &mut self,
        id: FileId,
        follower_id: FollowerId,
        is_patched: bool,
    ) -> BTreeSet<u64> {
        let Some(repair) = self.repairs.get_mut(&id) else { return BTreeSet::new() };
        repair.pending_followers.remove(&follower_id);
        if is_patched {
            repair.offsets.clear();
        }
        let is_decided = repair.is_exhaustive || repair.offsets.is_empty();
        if !repair.pending_followers.is_empty() || !is_decided {
            return BTreeSet::new();
        }
        self.repairs.remove(&id).unwrap_or_default().offsets
    }
}
