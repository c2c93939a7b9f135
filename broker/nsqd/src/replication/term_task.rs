//! Runs one term as leader: links to the followers, opens the shard, and ends the term on purpose.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use nsq_queue::Nanos;
use nsq_replication::Replica;
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::follower_link::FollowerLink;
use super::leadership::Leadership;
use super::{HEARTBEAT_INTERVAL, LAG_TIMEOUT};
use crate::Hub;
use crate::worker::CommitGate;

/// How long a new leader waits for in-sync followers that it can neither reach nor remove. Nothing
/// commits without them, but the backlog can be delivered.
const RECONCILE_TIMEOUT: Duration = Duration::from_secs(5);
/// The time in which clients link to a restarted hub, before it gets its shard back.
const FAILBACK_DELAY: Duration = Duration::from_secs(1);
/// The delay between two attempts to open the shard.
const REOPEN_DELAY: Duration = Duration::from_secs(1);
/// How long the last FINs and the last checkpoint may take, with a quorum and without one.
const DRAIN_TIMEOUT: Duration = Hub::MAX_FIN_TIMEOUT.saturating_add(Duration::from_secs(4));
const NO_QUORUM_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the shard stays closed for a successor that has not taken over.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);

/// Why a leader closes its shard.
enum StopReason {
    /// The hub is shutting down, or cannot use its replica.
    Leaving,
    /// The shard's own hub is in sync again.
    PreferredLeader,
    /// A scale-down has drained the shard.
    Drained,
}

/// Leads until the shard has been closed and no successor has ended the term. The shard opens only
/// after `earliest_open_time`, when the lease of its previous leader has expired.
pub async fn run_term(
    leadership: Arc<Leadership>,
    earliest_open_time: Nanos,
    is_shutting_down: watch::Receiver<bool>,
) {
    let task = TermTask { leadership, is_shutting_down };
    tokio::select! {
        biased;
        () = task.maintain_follower_links() => {}
        () = task.lead(earliest_open_time) => {}
    }
}

struct TermTask {
    leadership: Arc<Leadership>,
    is_shutting_down: watch::Receiver<bool>,
}

impl TermTask {
    /// Returns once a write is corrupt and cannot commit. In the next term, its sender resends it.
    async fn maintain_follower_links(&self) {
        let mut tasks = BTreeMap::new();
        self.wait_for(|| {
            let hubs =
                self.leadership.update(|replica| replica.list_follower_hubs()).unwrap_or_default();
            tasks.retain(|hub, _| hubs.contains(hub));
            for hub in hubs {
                tasks.entry(hub).or_insert_with(|| {
                    let link = FollowerLink::new(self.leadership.clone(), hub);
                    AbortOnDropHandle::new(tokio::spawn(link.run()))
                });
            }
            self.leadership.source().has_corrupt_write().then_some(())
        })
        .await;
    }

    async fn lead(&self, earliest_open_time: Nanos) {
        let shared = self.leadership.shared();
        sleep_until(shared.hub().clock().to_instant(earliest_open_time)).await;
        self.wait_for_commit_marks().await;
        // The followers may have records that are corrupt here, or know of a later epoch.
        let is_reconciled =
            || self.leadership.update(|replica| replica.are_followers_reconciled()) == Some(true);
        let may_open = || (is_reconciled() || *self.is_shutting_down.borrow()).then_some(());
        _ = timeout(RECONCILE_TIMEOUT, self.wait_for(may_open)).await;
        let reason = match self.open_shard().await {
            true => self.wait_for_stop_reason().await,
            false => StopReason::Leaving,
        };
        match reason {
            StopReason::Leaving => self.hand_over(true).await,
            StopReason::PreferredLeader => self.hand_over(false).await,
            StopReason::Drained => {
                // It must accept nothing more for as long as the retirement may still succeed.
                self.leadership.close_shard();
                self.propose(Replica::request_retirement).await;
            }
        }
    }

    /// Waits until the followers have shown that this hub's volume is not rolled back, or for shutdown.
    async fn wait_for_commit_marks(&self) {
        let is_done =
            || !self.leadership.is_awaiting_commit_marks() || *self.is_shutting_down.borrow();
        let wait = || self.wait_for(|| is_done().then_some(()));
        if timeout(RECONCILE_TIMEOUT, wait()).await.is_err() {
            let message = "a leader in a new pod waits for its in-sync followers, which may know of later commits";
            self.leadership.shared().set_error(Some(message.to_owned()));
            wait().await;
        }
    }

    /// Retries until the shard is open. Returns false if the hub shuts down first, or if a follower
    /// can try instead.
    async fn open_shard(&self) -> bool {
        let (leadership, shared) = (&self.leadership, self.leadership.shared());
        let (shard, term) = (shared.shard(), leadership.term());
        while !*self.is_shutting_down.borrow() {
            leadership.update(|replica| replica.set_data_term(term));
            shared.wait_until_stored(|state| state.data_term == Some(term)).await;
            let directory = leadership.source().directory();
            let result =
                shared.hub().open_shard(shard, term.epoch, directory, leadership.clone()).await;
            let Some(successor) = leadership.update(|replica| replica.find_successor()) else {
                // Another thread has ended the term, perhaps before the broker was there to close.
                leadership.close_shard();
                return false;
            };
            match result {
                Ok(()) => {
                    tracing::info!(shard, epoch = term.epoch, "leading a shard");
                    shared.set_error(None);
                    leadership.mark_open();
                    return true;
                }
                Err(error) => shared.record_open_failure(&error),
            }
            if successor.is_some() {
                break;
            }
            sleep(REOPEN_DELAY).await;
        }
        false
    }

    async fn wait_for_stop_reason(&self) -> StopReason {
        loop {
            let reason = self.wait_for(|| self.find_stop_reason()).await;
            if matches!(reason, StopReason::Drained) || *self.is_shutting_down.borrow() {
                return reason;
            }
            if matches!(reason, StopReason::PreferredLeader) {
                sleep(FAILBACK_DELAY).await;
            }
            // Without a working arbiter, the handover would close the shard and then fail.
            if timeout(LAG_TIMEOUT, self.propose(Replica::request_new_version)).await.is_ok()
                && let Some(reason) = self.find_stop_reason()
            {
                return reason;
            }
        }
    }

    fn find_stop_reason(&self) -> Option<StopReason> {
        let shared = self.leadership.shared();
        let (successor, placement) =
            self.leadership.update(|replica| (replica.find_successor(), replica.placement()))?;
        let is_surplus = placement.is_some_and(|placement| shared.shard() >= placement.hub_count);
        if *self.is_shutting_down.borrow()
            || (successor.is_some() && shared.files().is_unreliable())
        {
            Some(StopReason::Leaving)
        } else if is_surplus && shared.hub().is_shard_drained(shared.shard()) {
            Some(StopReason::Drained)
        } else {
            (successor == Some(shared.shard())).then_some(StopReason::PreferredLeader)
        }
    }

    /// Drains the shard, and asks a follower to take over. A success ends the term, and this task.
    async fn hand_over(&self, is_leaving: bool) {
        let (leadership, shared) = (&self.leadership, self.leadership.shared());
        let drain_timeout =
            if leadership.has_quorum() { DRAIN_TIMEOUT } else { NO_QUORUM_DRAIN_TIMEOUT };
        _ = timeout(drain_timeout, shared.hub().drain_shard(shared.shard())).await;
        let successor = leadership.update(|replica| replica.find_successor()).flatten();
        leadership.close_shard();
        if let Some(successor) = successor {
            tracing::info!(shard = shared.shard(), successor, "handing a shard over");
            leadership.hand_over(successor, is_leaving);
            let is_unresponsive = |replica: &mut Replica| !replica.is_responsive(successor);
            _ = timeout(HANDOVER_TIMEOUT, self.wait_for_replica(is_unresponsive)).await;
        }
    }

    /// Makes a proposal with `request`, and waits for a newer record.
    async fn propose(&self, request: fn(&mut Replica)) {
        let get_version = |replica: &mut Replica| replica.record().map(|record| record.version);
        let version = self.leadership.update(|replica| {
            request(replica);
            get_version(replica)
        });
        self.leadership.shared().notify_change();
        self.wait_for_replica(|replica| Some(get_version(replica)) != version).await;
    }

    async fn wait_for_replica(&self, predicate: impl Fn(&mut Replica) -> bool) {
        self.wait_for(|| self.leadership.update(&predicate).filter(|is_met| *is_met)).await;
    }

    /// Calls `check` after each change and each heartbeat interval, until it returns a value.
    async fn wait_for<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        let mut changes = self.leadership.shared().watch_changes();
        loop {
            if let Some(value) = check() {
                return value;
            }
            _ = timeout(HEARTBEAT_INTERVAL, changes.changed()).await;
        }
    }
}
