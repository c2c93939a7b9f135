use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use futures::FutureExt;
use futures::future::BoxFuture;
use nsq_mirror::Source;
use nsq_peer::{CommitMark, HubLocation, RequestKind, Term};
use nsq_queue::Nanos;
use nsq_replication::{Lease, Member, Replica, Watermarks};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::shared_replica::SharedReplica;
use crate::worker::{CommitGate, LeadershipLost};

/// The state of one term that this hub leads. It is the commit gate of the shard's topics.
pub struct Leadership {
    term: Term,
    shared: Arc<SharedReplica>,
    source: Arc<Source>,
    /// `None` once the term has ended.
    commit_state: watch::Sender<Option<CommitState>>,
    /// The hubs that are known to be on another node.
    remote_hubs: Mutex<BTreeSet<u32>>,
    /// The hubs that have responded, and have no in-sync replica with a later commit mark.
    compared_hubs: Mutex<BTreeSet<u32>>,
    lease: Mutex<Lease>,
    lease_expiry_time: AtomicU64,
    has_quorum: AtomicBool,
    is_open: AtomicBool,
    /// The hub that must take over, and the request that tells it so.
    handover: Mutex<Option<(u32, RequestKind)>>,
    follower_lag_bytes: Mutex<BTreeMap<u32, u64>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct CommitState {
    watermarks: Watermarks,
    /// Whether an in-sync follower is on another node.
    spans_nodes: bool,
}

impl Leadership {
    /// Begins `term`, whose writes go through `source`. Nothing commits before [`Self::refresh`].
    pub fn new(term: Term, shared: Arc<SharedReplica>, source: Arc<Source>) -> Self {
        Self {
            term,
            shared,
            source,
            commit_state: watch::Sender::new(Some(CommitState::default())),
            remote_hubs: Mutex::default(),
            compared_hubs: Mutex::default(),
            lease: Mutex::default(),
            lease_expiry_time: AtomicU64::new(0),
            has_quorum: AtomicBool::new(false),
            is_open: AtomicBool::new(false),
            handover: Mutex::default(),
            follower_lag_bytes: Mutex::default(),
        }
    }

    pub fn term(&self) -> Term {
        self.term
    }

    pub fn shared(&self) -> &Arc<SharedReplica> {
        &self.shared
    }

    pub fn source(&self) -> &Arc<Source> {
        &self.source
    }

    /// Runs `action` on the state machine, and completes the commits that it allows. Returns `None`
    /// if the term has ended.
    pub fn update<R>(&self, action: impl FnOnce(&mut Replica) -> R) -> Option<R> {
        self.shared.with_replica(|replica| {
            let result = (replica.leading_term() == Some(self.term)).then(|| action(replica))?;
            let remote_hubs = self.remote_hubs.lock();
            let mut hubs = replica.record().into_iter().flat_map(|record| record.in_sync.keys());
            let spans_nodes = hubs.any(|hub| remote_hubs.contains(hub));
            let new = CommitState { watermarks: replica.watermarks(), spans_nodes };
            self.commit_state.send_if_modified(|state| {
                state.as_mut().is_some_and(|state| std::mem::replace(state, new) != new)
            });
            Some(result)
        })
    }

    /// Recomputes what depends on the in-sync set. It must precede each proposal, whose new members
    /// the lease needs too.
    pub fn refresh(&self, locations: &BTreeMap<u32, HubLocation>) {
        let own = locations.get(&self.shared.hub().ordinal());
        let remote =
            locations.iter().filter(|(_, other)| own.is_some_and(|own| own.node != other.node));
        *self.remote_hubs.lock() = remote.map(|(hub, _)| *hub).collect();
        self.update(|replica| {
            self.source.set_in_sync_hubs(replica.iter_wait_set().map(|(hub, _)| hub));
            self.has_quorum.store(replica.has_quorum(), Relaxed);
            self.publish_lease(replica);
        });
        self.refresh_commit_mark();
    }

    /// Advances the replica's commit mark to this term's last commit, and returns it.
    pub fn refresh_commit_mark(&self) -> CommitMark {
        self.update(|replica| {
            // The watermark alone may stem from a rolled-back record that has no followers.
            if let Some(sequence) = replica.watermarks().committed
                && replica.are_followers_reconciled()
            {
                self.shared.update_rollback_detector(|detector| {
                    detector.handle_reconciliation(self.term);
                    detector.handle_commit(CommitMark { term: self.term, sequence });
                });
            }
        });
        self.shared.rollback_detector().commit_mark()
    }

    /// Returns whether `member`, which has responded with `commit_mark`, must take over because this
    /// hub's volume may be rolled back.
    pub fn compare_commit_marks(&self, (hub, id): Member, commit_mark: CommitMark) -> bool {
        let is_in_sync = self.shared.with_replica(|replica| {
            replica.record().is_some_and(|record| record.contains(hub, id))
        });
        let detector = self.shared.rollback_detector();
        // A follower's mark rises once it has reconciled in this term.
        let is_ahead = is_in_sync
            && detector.is_behind(commit_mark)
            && !self.compared_hubs.lock().contains(&hub);
        if !is_ahead && self.compared_hubs.lock().insert(hub) && detector.may_be_rolled_back() {
            self.shared.notify_change();
        }
        is_ahead
    }

    /// Whether this hub's volume may be rolled back, and a follower of the wait set is ahead or has not
    /// responded. Until that changes, the shard stays closed and no follower's files change.
    pub fn is_awaiting_commit_marks(&self) -> bool {
        self.shared.rollback_detector().may_be_rolled_back()
            && self.shared.with_replica(|replica| {
                replica.iter_wait_set().any(|(hub, _)| !self.compared_hubs.lock().contains(&hub))
            })
    }

    /// Records that `member` has accepted a heartbeat that was sent at `send_time`.
    pub fn renew_lease(&self, member: Member, send_time: Nanos) {
        self.lease.lock().renew(member, send_time);
        self.update(|replica| self.publish_lease(replica));
    }

    /// Whether the shard's broker is open.
    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub fn mark_open(&self) {
        self.is_open.store(true, Relaxed);
        self.shared.notify_change();
    }

    /// Stops all writes and deliveries for the rest of the term.
    pub fn close_shard(&self) {
        // The links close first. A write that failed on an open one would be rejected, and its
        // sender would then resend it under a new stream id, which the next leader cannot deduplicate.
        self.shared.hub().close_shard(self.shared.shard());
        self.source.fence();
        self.is_open.store(false, Relaxed);
    }

    /// Closes the shard, and fails the pending commits.
    pub fn end(&self) {
        self.close_shard();
        self.commit_state.send_replace(None);
    }

    /// Tells `successor` to take over. The shard must be closed.
    pub fn hand_over(&self, successor: u32, is_leaving: bool) {
        let handover = Some((successor, RequestKind::Handover { is_leaving }));
        if std::mem::replace(&mut *self.handover.lock(), handover) != handover {
            self.shared.notify_change();
        }
    }

    /// Returns the kind of the next periodic request to `hub`.
    pub fn select_request_kind(&self, hub: u32) -> RequestKind {
        let handover = self.handover.lock().filter(|(successor, _)| *successor == hub);
        handover.map_or(RequestKind::Heartbeat, |(_, kind)| kind)
    }

    /// The bytes that each connected follower has yet to receive.
    pub fn follower_lag_bytes(&self) -> BTreeMap<u32, u64> {
        self.follower_lag_bytes.lock().clone()
    }

    /// Sets the lag of the follower on `hub`, which is `None` without a stream.
    pub fn set_lag_bytes(&self, hub: u32, lag_bytes: Option<u64>) {
        let mut lags = self.follower_lag_bytes.lock();
        match lag_bytes {
            Some(bytes) => lags.insert(hub, bytes),
            None => lags.remove(&hub),
        };
    }

    fn publish_lease(&self, replica: &Replica) {
        let expiry_time = self.lease.lock().compute_expiry_time(replica.iter_wait_set());
        self.lease_expiry_time.store(expiry_time, Relaxed);
    }

    /// Returns a future that completes once `decide` returns whether `sequence` is replicated.
    fn wait_for_sequence(
        &self,
        sequence: u64,
        decide: fn(CommitState, u64) -> Option<bool>,
    ) -> BoxFuture<'static, Result<(), LeadershipLost>> {
        self.update(|replica| replica.handle_write(sequence));
        let mut receiver = self.commit_state.subscribe();
        let get_result = move |state: &Option<CommitState>| {
            state.map_or(Some(false), |state| decide(state, sequence))
        };
        async move {
            let state = receiver.wait_for(|state| get_result(state).is_some()).await;
            state
                .ok()
                .filter(|state| get_result(state) == Some(true))
                .map(drop)
                .ok_or(LeadershipLost)
        }
        .boxed()
    }
}

impl fmt::Debug for Leadership {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Leadership").field("term", &self.term).finish_non_exhaustive()
    }
}

impl CommitGate for Leadership {
    fn request_commit(&self) -> BoxFuture<'static, Result<(), LeadershipLost>> {
        self.wait_for_sequence(self.source.request_commit(), |state, sequence| {
            (state.watermarks.committed >= Some(sequence)).then_some(true)
        })
    }

    fn request_replication(&self) -> Option<BoxFuture<'static, Result<(), LeadershipLost>>> {
        let spans_nodes = self.commit_state.borrow().is_some_and(|state| state.spans_nodes);
        // It fails if the last follower on another node leaves meanwhile. The caller then commits.
        spans_nodes.then(|| {
            self.wait_for_sequence(self.source.request_write_ack(), |state, sequence| {
                (state.watermarks.written >= Some(sequence)).then_some(state.spans_nodes)
            })
        })
    }

    fn has_quorum(&self) -> bool {
        self.has_quorum.load(Relaxed)
    }

    fn lease_expiry_time(&self) -> Nanos {
        self.lease_expiry_time.load(Relaxed)
    }
}
