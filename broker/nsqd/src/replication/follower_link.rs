//! The leader's end of its two links to one follower: heartbeats, and the stream of file changes.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use nsq_mirror::SessionOptions;
use nsq_peer::{FollowerResponse, LeaderRequest, RequestKind};
use nsq_queue::Nanos;
use nsq_replication::{LagDetector, Progress};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::leadership::Leadership;
use super::{HEARTBEAT_INTERVAL, LAG_TIMEOUT, ReplicationLink, into_stream};
use crate::worker::CommitGate;

/// A follower whose last response is older than this counts as silent.
const MAX_RESPONSE_AGE: Nanos = 3 * nsq_replication::HEARTBEAT_INTERVAL;
/// The delay after a follower had no space for the replica, or was too old a release to replicate.
const SLOW_RETRY_DELAY: Duration = Duration::from_secs(2);
/// A leader on whose disk no pending fsync has completed for this long lets a follower take over.
const SYNC_STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Replicates one term to the follower on one hub.
pub struct FollowerLink {
    leadership: Arc<Leadership>,
    hub: u32,
    state: Mutex<FollowerState>,
}

#[derive(Clone, Copy, Default)]
struct FollowerState {
    last_response_time: Option<Nanos>,
    is_leaving: bool,
    /// `None` until the current stream has reconciled the follower's files.
    durable_sequence: Option<u64>,
    /// The last stream ended during its reconciliation, and no later one has completed that.
    has_failed_to_reconcile: bool,
    /// The follower is in sync and knows of a commit that this hub's volume may lack, so it must take
    /// over with its files unchanged.
    is_ahead: bool,
}

impl FollowerLink {
    pub fn new(leadership: Arc<Leadership>, hub: u32) -> Self {
        Self { leadership, hub, state: Mutex::default() }
    }

    /// Maintains both links until it is dropped.
    pub async fn run(self) {
        let heartbeats = self.run_with_retries("heartbeat link", || self.send_heartbeats());
        let stream = self.run_with_retries("stream", || self.send_stream());
        tokio::join!(heartbeats, stream, self.monitor_lag());
    }

    async fn run_with_retries<F: Future<Output = io::Result<()>>>(
        &self,
        name: &str,
        attempt: impl Fn() -> F,
    ) {
        let mut last_message = String::new();
        loop {
            let mut delay = HEARTBEAT_INTERVAL;
            if let Err(error) = attempt().await {
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::Unsupported) {
                    delay = SLOW_RETRY_DELAY;
                }
                if std::mem::replace(&mut last_message, error.to_string()) != last_message {
                    let shard = self.leadership.shared().shard();
                    tracing::warn!(shard, hub = self.hub, %error, "no {name} to a follower");
                }
            }
            sleep(delay).await;
        }
    }

    async fn connect(&self) -> io::Result<ReplicationLink> {
        timeout(LAG_TIMEOUT, self.leadership.shared().hub().connect(self.hub)).await?
    }

    /// Sends a request, and returns the response unless the follower knows a later term.
    async fn send_request(
        &self,
        link: &mut ReplicationLink,
        kind: RequestKind,
    ) -> io::Result<FollowerResponse> {
        let (shared, term) = (self.leadership.shared(), self.leadership.term());
        let record = self.leadership.update(|replica| replica.record().cloned()).flatten();
        let record = record.ok_or_else(|| io::Error::other("the term has ended"))?;
        let (shard, commit_mark) = (shared.shard(), self.leadership.refresh_commit_mark());
        let response: FollowerResponse = timeout(LAG_TIMEOUT, async {
            link.send(&LeaderRequest { shard, term, record, kind, commit_mark }).await?;
            link.receive().await
        })
        .await??;
        if let Some(record) = &response.record
            && shared.with_replica(|replica| replica.handle_record(record))
        {
            shared.notify_change();
        }
        self.compare_commit_marks(&response);
        match response.is_accepted {
            true => Ok(response),
            false => Err(io::Error::other(format!("it follows a term later than {term:?}"))),
        }
    }

    /// Sets [`FollowerState::is_ahead`].
    fn compare_commit_marks(&self, response: &FollowerResponse) {
        let shared = self.leadership.shared();
        let is_ahead =
            self.leadership.compare_commit_marks((self.hub, response.id), response.commit_mark);
        if is_ahead {
            self.state.lock().last_response_time = Some(shared.now());
        }
        if !std::mem::replace(&mut self.state.lock().is_ahead, is_ahead) && is_ahead {
            let (shard, hub) = (shared.shard(), self.hub);
            tracing::info!(shard, hub, "handing a shard over to a replica with a later commit");
            shared.notify_change();
        }
    }

    fn is_disk_stalled(&self) -> bool {
        self.leadership.shared().files().measure_sync_stall() >= SYNC_STALL_TIMEOUT
    }

    /// Fails if this hub's disk prevents both commits and a handover. Without heartbeats, an in-sync
    /// follower takes over.
    fn check_local_disk(&self) -> io::Result<()> {
        let cause = if self.is_disk_stalled() {
            format!("no fsync has completed for {SYNC_STALL_TIMEOUT:?}")
        } else if self.leadership.shared().files().has_read_error()
            && !self.leadership.has_quorum()
            && self.state.lock().has_failed_to_reconcile
        {
            "a file is unreadable, and the follower cannot reconcile".to_owned()
        } else {
            return Ok(());
        };
        Err(io::Error::other(format!("heartbeats are suspended, since on this hub {cause}")))
    }

    async fn send_heartbeats(&self) -> io::Result<()> {
        let (mut link, shared) = (self.connect().await?, self.leadership.shared());
        let mut changes = shared.watch_changes();
        loop {
            let kind = match self.state.lock().is_ahead {
                true => RequestKind::Handover { is_leaving: false },
                false => self.leadership.select_request_kind(self.hub),
            };
            let send_time = shared.now();
            if kind == RequestKind::Heartbeat {
                self.check_local_disk()?;
            }
            let FollowerResponse { id, is_leaving, .. } =
                self.send_request(&mut link, kind).await?;
            // Without its lease and its fsync, this hub neither delivers in order nor commits.
            if !self.state.lock().is_ahead {
                self.leadership.renew_lease((self.hub, id), send_time);
            }
            self.state.lock().last_response_time = Some(shared.now());
            self.state.lock().is_leaving = is_leaving;
            if is_leaving && !self.leadership.is_awaiting_commit_marks() {
                self.set_responsive(false);
            }
            _ = timeout(HEARTBEAT_INTERVAL, changes.changed()).await;
        }
    }

    async fn send_stream(&self) -> io::Result<()> {
        let leadership = &self.leadership;
        let mut changes = leadership.shared().watch_changes();
        while leadership.is_awaiting_commit_marks() {
            _ = timeout(HEARTBEAT_INTERVAL, changes.changed()).await;
        }
        let mut link = self.connect().await?;
        let response = self.send_request(&mut link, RequestKind::Stream).await?;
        let detector = leadership.shared().rollback_detector();
        let Some(options) = leadership.update(|replica| SessionOptions {
            hub: self.hub,
            is_protected: replica.begin_session((self.hub, response.id)),
            is_same_history: response
                .data_term
                .is_some_and(|term| Some(term) == replica.stored().data_term),
            may_be_ahead: detector.may_be_rolled_back()
                && response.commit_mark >= detector.commit_mark(),
        }) else {
            return Ok(());
        };
        let handle_progress = |nsq_mirror::Progress { written, durable, lag_bytes }| {
            leadership
                .update(|replica| replica.handle_progress(self.hub, Progress { written, durable }));
            leadership.set_lag_bytes(self.hub, Some(lag_bytes));
            if self.state.lock().durable_sequence.replace(durable).is_none() {
                self.state.lock().has_failed_to_reconcile = false;
                leadership.shared().notify_change();
            }
        };
        let error = leadership.source().send(into_stream(link), options, handle_progress).await;
        let is_reconciled = self.state.lock().durable_sequence.is_some();
        self.state.lock().has_failed_to_reconcile = !is_reconciled;
        self.end_session();
        Err(error)
    }

    fn end_session(&self) {
        self.state.lock().durable_sequence = None;
        self.leadership.update(|replica| replica.end_session(self.hub));
        self.leadership.set_lag_bytes(self.hub, None);
    }

    async fn monitor_lag(&self) {
        let (shared, source) = (self.leadership.shared(), self.leadership.source());
        let is_in_sync = shared.with_replica(|replica| {
            replica.record().is_some_and(|record| record.in_sync.contains_key(&self.hub))
        });
        let mut detector = LagDetector::new(is_in_sync, shared.now());
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            if self.is_disk_stalled() {
                // The follower is silent for lack of heartbeats. It must stay in sync to take over.
                continue;
            }
            if let Some(bytes) = source.estimate_catch_up_bytes(self.hub) {
                self.leadership.set_lag_bytes(self.hub, Some(bytes));
            }
            let (state, now) = (*self.state.lock(), shared.now());
            let is_silent =
                state.last_response_time.is_none_or(|time| time + MAX_RESPONSE_AGE < now);
            if !is_silent && self.leadership.is_awaiting_commit_marks() {
                // It lags for lack of a stream, and must stay in sync to take over.
                self.set_responsive(true);
                continue;
            }
            let durable_sequence = state.durable_sequence.filter(|_| !is_silent);
            let is_responsive =
                detector.check(durable_sequence, source.request_commit(), now) && !state.is_leaving;
            self.set_responsive(is_responsive);
        }
    }

    /// Wakes the shard's tasks only on a change, since a wake-up causes another heartbeat.
    fn set_responsive(&self, is_responsive: bool) {
        let was_responsive = self.leadership.update(|replica| {
            let was_responsive = replica.is_responsive(self.hub);
            replica.set_responsive(self.hub, is_responsive);
            was_responsive
        });
        if was_responsive == Some(!is_responsive) {
            self.leadership.shared().notify_change();
        }
    }
}

impl Drop for FollowerLink {
    fn drop(&mut self) {
        self.end_session();
    }
}
