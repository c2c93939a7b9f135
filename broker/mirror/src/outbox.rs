//! Numbers the leader's operations, and queues them and its repair requests for each follower.

mod repairs;
mod volumes;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::connection::CHUNK_BYTES;
use crate::frame::{FileId, LeaderFrame, Operation, StreamPosition};
use repairs::Repair;
use volumes::VolumeReport;

/// A follower loses its session if its queue exceeds this by more than the largest write.
pub(crate) const MAX_QUEUE_BYTES: u64 = 32 << 20;

/// While a follower fsyncs, less than this stays queued, to share a packet with the next commit.
const MAX_HELD_BYTES: u64 = 64 << 10;

/// Identifies a session.
pub(crate) type FollowerId = u64;

/// A frame in a queue. Its data is shared between the followers.
#[derive(Clone, Debug)]
pub(crate) struct QueuedFrame {
    pub header: LeaderFrame,
    pub data: Bytes,
    /// The position after this frame.
    pub position: StreamPosition,
}

#[derive(Debug)]
struct Follower {
    hub: u32,
    queue: VecDeque<QueuedFrame>,
    /// The byte count of the last frame that left the queue.
    sent_byte_count: u64,
    /// The largest write since the queue was last empty.
    max_write_len: u64,
    /// An estimate of what the catch-up has yet to send.
    catch_up_bytes: u64,
    is_reconciled: bool,
    /// The last sequence number that it has fsynced.
    durable_sequence: u64,
    wakeup: Arc<Notify>,
    cancellation: CancellationToken,
}

/// The last sequence numbers for which the leader has requested an ack.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AckRequests {
    pub written: u64,
    pub durable: u64,
}

/// The leader's stream of operations.
#[derive(Debug, Default)]
pub(crate) struct Outbox {
    position: StreamPosition,
    ack_requests: AckRequests,
    followers: BTreeMap<FollowerId, Follower>,
    last_follower_id: FollowerId,
    /// The hubs that commits wait for, whether or not they have a session.
    in_sync_hubs: BTreeSet<u32>,
    /// The last report of each hub that is in sync or has a reconciled session.
    volumes: BTreeMap<u32, VolumeReport>,
    repairs: BTreeMap<FileId, Repair>,
    /// When leadership began, or a reconciled follower last left.
    last_follower_time: Option<Instant>,
}

impl Outbox {
    pub fn position(&self) -> StreamPosition {
        self.position
    }

    pub fn ack_requests(&self) -> AckRequests {
        self.ack_requests
    }

    pub fn last_follower_time(&self) -> Option<Instant> {
        self.last_follower_time
    }

    /// Ends all sessions. Sequence numbers continue.
    pub fn reset(&mut self) {
        self.followers.values().for_each(|follower| follower.cancellation.cancel());
        self.followers.clear();
        self.in_sync_hubs.clear();
        self.volumes.clear();
        self.repairs.clear();
        self.last_follower_time = Some(Instant::now());
    }

    /// Queues all later operations for a new follower.
    pub fn attach(
        &mut self,
        hub: u32,
        wakeup: Arc<Notify>,
        cancellation: CancellationToken,
    ) -> FollowerId {
        self.last_follower_id += 1;
        let follower = Follower {
            hub,
            queue: VecDeque::new(),
            sent_byte_count: self.position.byte_count,
            max_write_len: 0,
            catch_up_bytes: 0,
            is_reconciled: false,
            durable_sequence: 0,
            wakeup,
            cancellation,
        };
        self.followers.insert(self.last_follower_id, follower);
        self.last_follower_id
    }

    /// Ends the session `id`. A reader that waits for one of its repairs requests that again.
    pub fn detach(&mut self, id: FollowerId) {
        let Some(follower) = self.followers.remove(&id) else { return };
        follower.cancellation.cancel();
        if follower.is_reconciled {
            self.last_follower_time = Some(Instant::now());
        }
        self.repairs.retain(|_, repair| !repair.is_waiting_for(id));
        self.remove_obsolete_volumes();
    }

    pub fn set_catch_up_bytes(&mut self, id: FollowerId, bytes: u64) {
        self.followers.entry(id).and_modify(|follower| follower.catch_up_bytes = bytes);
    }

    /// Returns the unsent bytes of the session with `hub`, unless that has reconciled.
    pub fn estimate_catch_up_bytes(&self, hub: u32) -> Option<u64> {
        let follower = self
            .followers
            .values()
            .find(|follower| follower.hub == hub && !follower.is_reconciled)?;
        Some(follower.catch_up_bytes + (self.position.byte_count - follower.sent_byte_count))
    }

    pub fn set_in_sync_hubs(&mut self, hubs: BTreeSet<u32>) {
        self.in_sync_hubs = hubs;
        self.remove_obsolete_volumes();
    }

    /// Whether every in-sync hub can serve a repair.
    pub fn are_in_sync_hubs_reconciled(&self) -> bool {
        self.in_sync_hubs.iter().all(|hub| self.is_reconciled(*hub))
    }

    /// Returns an in-sync hub without a session, which has therefore not been asked for records.
    pub fn find_absent_in_sync_hub(&self) -> Option<u32> {
        let is_absent = |hub: &u32| self.followers.values().all(|follower| follower.hub != *hub);
        self.in_sync_hubs.iter().copied().find(is_absent)
    }

    fn is_reconciled(&self, hub: u32) -> bool {
        self.followers.values().any(|follower| follower.hub == hub && follower.is_reconciled)
    }

    /// Adds an operation that has no data.
    pub fn push_operation(&mut self, operation: Operation) {
        self.push_frame(operation, Bytes::new(), 0);
    }

    /// Adds a write, in frames of bounded size. Without followers it copies nothing.
    pub fn push_write(&mut self, id: FileId, offset: u64, bytes: &[u8]) {
        if self.followers.is_empty() {
            self.position.sequence += 1;
            self.position.byte_count += bytes.len() as u64;
            return;
        }
        for (chunk, offset) in bytes.chunks(CHUNK_BYTES).zip((offset..).step_by(CHUNK_BYTES)) {
            let data = Bytes::copy_from_slice(chunk);
            self.push_frame(Operation::Write { id, offset }, data, bytes.len() as u64);
        }
    }

    /// Makes the followers fsync all operations so far, and returns the last one's sequence number.
    pub fn request_commit(&mut self) -> u64 {
        self.request_ack(|requests| &mut requests.durable)
    }

    /// Like [`Self::request_commit`], but the followers ack before any fsync.
    pub fn request_write_ack(&mut self) -> u64 {
        self.request_ack(|requests| &mut requests.written)
    }

    /// Moves about `max_bytes` of a follower's queue to `frames`.
    pub fn take_frames(&mut self, id: FollowerId, max_bytes: usize, frames: &mut Vec<QueuedFrame>) {
        let Some(follower) = self.followers.get_mut(&id) else { return };
        let end_byte_count = follower.sent_byte_count + max_bytes as u64;
        while let Some(frame) = follower.queue.pop_front() {
            follower.sent_byte_count = frame.position.byte_count;
            frames.push(frame);
            if follower.sent_byte_count >= end_byte_count {
                return follower.wakeup.notify_one();
            }
        }
        follower.max_write_len = 0;
        follower.queue.shrink_to(frames.len().max(64));
    }

    fn request_ack(&mut self, select_request: fn(&mut AckRequests) -> &mut u64) -> u64 {
        let sequence = self.position.sequence;
        if std::mem::replace(select_request(&mut self.ack_requests), sequence) < sequence {
            self.followers.values().for_each(|follower| follower.wakeup.notify_one());
        }
        sequence
    }

    fn push_frame(&mut self, operation: Operation, data: Bytes, write_len: u64) {
        self.position.sequence += 1;
        self.position.byte_count += (size_of::<QueuedFrame>() + data.len()) as u64;
        let frame =
            QueuedFrame { header: LeaderFrame::Apply(operation), data, position: self.position };
        let mut lagging_ids = Vec::new();
        for (id, follower) in &mut self.followers {
            follower.max_write_len = follower.max_write_len.max(write_len);
            follower.queue.push_back(frame.clone());
            let queued_bytes = self.position.byte_count - follower.sent_byte_count;
            let is_syncing = follower.durable_sequence < self.ack_requests.durable;
            if !is_syncing || queued_bytes >= MAX_HELD_BYTES {
                follower.wakeup.notify_one();
            }
            if queued_bytes > MAX_QUEUE_BYTES + follower.max_write_len {
                lagging_ids.push(*id);
            }
        }
        lagging_ids.into_iter().for_each(|id| self.detach(id));
    }
}
