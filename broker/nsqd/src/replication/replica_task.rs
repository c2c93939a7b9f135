//! The task that owns one replica. It feeds events to the state machine, stores its state, and
//! starts and stops what that state calls for.

mod follower;
mod status;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use nsq_peer::{FollowerResponse, HubLocation, LeaderRequest, ShardDirectory, ShardRecord, Term};
use nsq_replication::{LeaderDetector, Replica};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, MissedTickBehavior, interval};
use tokio_util::task::AbortOnDropHandle;

use super::leadership::Leadership;
use super::shared_replica::SharedReplica;
use super::term_task::run_term;
use super::{HEARTBEAT_INTERVAL, LAG_TIMEOUT, ReplicationLink};
use crate::worker::CommitGate;
use follower::FollowerSession;
pub use status::TaskStatus;

/// A proposal is repeated this often.
const PROPOSAL_INTERVAL: Duration = Duration::from_millis(300);

/// A request to a [`ReplicaTask`].
pub enum Event {
    /// A heartbeat or a handover. Dropping the sender closes the leader's link.
    Request(LeaderRequest, oneshot::Sender<FollowerResponse>),
    /// The first frame of a stream, and its link.
    Stream(LeaderRequest, Box<ReplicationLink>),
    ForcePromotion {
        version: u64,
    },
}

/// What a [`ReplicaTask`] receives from the hub.
pub struct Inputs {
    pub events: mpsc::Receiver<Event>,
    pub directory: watch::Receiver<Option<Arc<ShardDirectory>>>,
    pub is_shutting_down: watch::Receiver<bool>,
}

/// Runs one replica.
pub struct ReplicaTask {
    shared: Arc<SharedReplica>,
    inputs: Inputs,
    status: watch::Sender<TaskStatus>,
    leader_detector: LeaderDetector,
    locations: BTreeMap<u32, HubLocation>,
    term: Option<LedTerm>,
    session: Option<FollowerSession>,
    last_proposal: Option<(ShardRecord, Instant)>,
    /// The version of the record at the previous step.
    last_version: Option<u64>,
    /// Set during shutdown, once this hub leads no more.
    exit_deadline: Option<Instant>,
}

/// A term that this hub leads. Dropping it closes the shard.
struct LedTerm {
    leadership: Arc<Leadership>,
    task: AbortOnDropHandle<()>,
}

impl Drop for LedTerm {
    fn drop(&mut self) {
        self.leadership.end();
    }
}

impl ReplicaTask {
    pub fn new(
        shared: Arc<SharedReplica>,
        inputs: Inputs,
        status: watch::Sender<TaskStatus>,
    ) -> Self {
        let (was_follower, last_version) = shared.with_replica(|replica| {
            let (state, version) =
                (replica.stored(), replica.record().map(|record| record.version));
            let has_led = replica.leading_term().is_some()
                && state.data_term.is_some_and(|term| term.epoch == state.term.epoch);
            (version.is_some() && !has_led, version)
        });
        Self {
            leader_detector: LeaderDetector::new(was_follower, shared.now()),
            locations: BTreeMap::new(),
            term: None,
            session: None,
            last_proposal: None,
            exit_deadline: None,
            last_version,
            shared,
            inputs,
            status,
        }
    }

    /// Runs until the hub shuts down, and this replica is no longer needed for commits.
    pub async fn run(mut self) {
        let mut changes = self.shared.watch_changes();
        let mut ticks = interval(HEARTBEAT_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut has_failed = false;
        self.inputs.directory.mark_changed();
        while !self.may_exit() {
            let term_end = OptionFuture::from(self.term.as_mut().map(|term| &mut term.task));
            let mut response = None;
            tokio::select! {
                biased;
                Some(_) = term_end => self.handle_term_end(),
                Ok(()) = self.inputs.directory.changed() => self.handle_directory(),
                Ok(()) = self.inputs.is_shutting_down.changed() => self.shared.notify_change(),
                Some(event) = self.inputs.events.recv() => response = self.handle_event(event),
                _ = changes.changed() => {}
                _ = ticks.tick() => self.handle_tick(),
            }
            let error = self.apply_state().await.err();
            if std::mem::replace(&mut has_failed, error.is_some()) || has_failed {
                self.shared
                    .set_error(error.map(|error| format!("cannot store the replica: {error}")));
            }
            if let Some(response) = response.filter(|_| !has_failed) {
                self.respond(response);
            }
            self.publish_status();
        }
    }

    fn is_shutting_down(&self) -> bool {
        *self.inputs.is_shutting_down.borrow()
    }

    /// A follower stays until its leader has removed it, so that commits do not wait for a timeout.
    fn may_exit(&mut self) -> bool {
        if !self.is_shutting_down() || self.term.is_some() {
            return false;
        }
        let deadline = *self.exit_deadline.get_or_insert(Instant::now() + LAG_TIMEOUT);
        let is_needed = self.session.as_ref().is_some_and(FollowerSession::is_running)
            && self.shared.with_replica(|replica| replica.is_in_sync());
        !is_needed || Instant::now() >= deadline
    }

    /// The leader has closed the shard, and no successor has taken over.
    fn handle_term_end(&mut self) {
        if let Some(term) = self.term.take() {
            term.leadership.update(Replica::restart_term);
        }
    }

    fn handle_directory(&mut self) {
        let Some(directory) = self.inputs.directory.borrow_and_update().clone() else { return };
        self.locations.clone_from(&directory.hubs);
        let has_data = !self.shared.files().is_empty();
        self.shared.with_replica(|replica| {
            replica.handle_placement(directory.placement);
            match directory.records.as_ref().map(|records| records.get(&self.shared.shard())) {
                Some(Some(record)) => {
                    replica.handle_record(record);
                    if record.is_retired() {
                        replica.request_bootstrap(false);
                    }
                }
                Some(None) => replica.request_bootstrap(has_data),
                None => {}
            }
        });
    }

    fn handle_tick(&mut self) {
        let now = self.shared.now();
        if let Some(term) = &self.term {
            self.leader_detector.reset(now);
            if term.leadership.lease_expiry_time() > now {
                self.shared.record_in_sync();
            }
            return;
        }
        self.leave_in_sync_set_if_full();
        self.leader_detector.advance_time(now);
        if self.leader_detector.is_timed_out() && !self.is_shutting_down() {
            self.shared.with_replica(|replica| replica.request_promotion(false));
        }
    }

    /// Makes the disk, the tasks and the arbiter follow the state machine, in the order that
    /// [`Replica`] requires.
    async fn apply_state(&mut self) -> io::Result<()> {
        let (proposal, state, leading_term) = self.shared.with_replica(|replica| {
            (replica.plan_proposal(), replica.stored().clone(), replica.leading_term())
        });
        self.term.take_if(|term| Some(term.leadership.term()) != leading_term);
        self.session.take_if(|session| session.term() != state.term || !session.is_running());
        if let Some(record) = &state.record
            && self.last_version.replace(record.version) != Some(record.version)
        {
            self.handle_new_record(record);
        }
        self.term.iter().for_each(|term| term.leadership.refresh(&self.locations));
        self.shared.store().await?;
        self.discard_files_if_obsolete(state.record.as_ref()).await?;
        if let Some(term) = leading_term.filter(|_| self.term.is_none() && !self.is_shutting_down())
        {
            self.start_term(term).await?;
        }
        proposal.into_iter().for_each(|record| self.propose(record));
        Ok(())
    }

    fn handle_new_record(&mut self, record: &ShardRecord) {
        let ShardRecord { version, epoch, leader, .. } = *record;
        let in_sync: Vec<_> = record.in_sync.keys().collect();
        tracing::info!(
            shard = self.shared.shard(),
            version,
            epoch,
            leader,
            ?in_sync,
            "new shard record"
        );
        // The leader was alive when it proposed this.
        self.leader_detector.reset(self.shared.now());
        self.shared.notify_change();
    }

    async fn start_term(&mut self, term: Term) -> io::Result<()> {
        let source = self.shared.files().lead().await?;
        let leadership = Arc::new(Leadership::new(term, self.shared.clone(), source));
        leadership.refresh(&self.locations);
        let task = tokio::spawn(run_term(
            leadership.clone(),
            self.leader_detector.lease_expiry_time(),
            self.inputs.is_shutting_down.clone(),
        ));
        self.term = Some(LedTerm { leadership, task: AbortOnDropHandle::new(task) });
        Ok(())
    }

    fn propose(&mut self, record: ShardRecord) {
        let is_due = (self.last_proposal.as_ref())
            .is_none_or(|(last, time)| *last != record || time.elapsed() >= PROPOSAL_INTERVAL);
        if is_due {
            self.shared.hub().replication().propose(self.shared.shard(), record.clone());
            self.last_proposal = Some((record, Instant::now()));
        }
    }
}
