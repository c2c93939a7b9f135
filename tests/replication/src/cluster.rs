//! The state of the model, and the part of a hub's driver that surrounds each call to `Replica`.

mod control;
mod failures;
mod streams;

use std::sync::Arc;

use nsq_peer::ReplicaId;
use nsq_replication::Replica;

use crate::action::Action;
use crate::arbiter::Arbiter;
use crate::config::{Budget, Config};
use crate::hub::Hub;
use crate::write_set::WriteSet;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cluster {
    hubs: Vec<Hub>,
    arbiter: Arc<Arbiter>,
    budget: Budget,
    history: History,
}

/// What has happened so far. Only the properties read it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct History {
    /// The writes for which a client may have received `OK`.
    pub acked_writes: WriteSet,
    /// Whether a hub has begun to lead a term that is not above the last one that it led.
    pub has_reused_term: bool,
    /// Whether a record has added a replica to the in-sync set.
    pub has_expanded: bool,
    /// Whether a leader has made the in-sync set smaller.
    pub has_shrunk: bool,
}

impl Cluster {
    /// Returns empty hubs, of which the first has asked to start the shard.
    pub fn new(config: &Config) -> Self {
        let create_hub =
            |ordinal| Hub::new(ordinal, ReplicaId(u64::from(ordinal)), config.placement);
        let mut cluster = Self {
            hubs: (0..config.count_hubs()).map(create_hub).collect(),
            arbiter: Arc::default(),
            budget: Budget { records: u8::MAX, ..config.budget },
            history: History::default(),
        };
        cluster.update_replica(0, |replica| replica.request_bootstrap(false));
        cluster
    }

    /// Ends the setup, so that `budget` and the history apply from this state on.
    pub fn reset_bounds(&mut self, budget: Budget) {
        (self.budget, self.history) = (budget, History::default());
    }

    pub fn arbiter(&self) -> &Arbiter {
        &self.arbiter
    }

    pub fn budget(&self) -> Budget {
        self.budget
    }

    pub fn history(&self) -> History {
        self.history
    }

    pub fn get_hub(&self, ordinal: u32) -> &Hub {
        &self.hubs[ordinal as usize]
    }

    pub fn iter_hubs(&self) -> impl Iterator<Item = (u32, &Hub)> {
        (0..).zip(&self.hubs)
    }

    /// Returns the state after `action`, or `None` if that has no effect.
    pub fn apply_action(&self, config: &Config, action: Action) -> Option<Self> {
        let mut next = self.clone();
        next.run_action(config, action);
        // A promotion that the arbiter can never accept has no effect on another hub.
        let has_no_effect =
            matches!(action, Action::RequestPromotion { .. }) && next.arbiter == self.arbiter;
        if has_no_effect || next == *self {
            return None;
        }
        next.budget.failures -= u8::from(matches!(action, Action::Fail(..)));
        if let Some(timeouts) = &mut next.budget.timeouts {
            *timeouts -= u8::from(action.is_timeout(self));
        }
        // Acknowledging at the first opportunity is the worst case for every property.
        let committed = next.hubs.iter().map(Hub::get_committed_writes);
        next.history.acked_writes = committed.fold(next.history.acked_writes, WriteSet::union);
        next.remove_known_records();
        next.remove_finished_streams();
        Some(next)
    }

    fn run_action(&mut self, config: &Config, action: Action) {
        match action {
            Action::Propose(hub) => self.send_proposal(config, hub),
            Action::AcceptProposal { index } => self.accept_proposal(config, index),
            Action::LearnRecord { hub, version } => self.deliver_record(hub, version),
            Action::LearnPlacement(hub) => {
                let placement = config.next_placement.expect("the action requires next_placement");
                self.update_replica(hub, |replica| replica.handle_placement(placement));
            }
            Action::RequestPromotion { hub, keeps_leader } => {
                self.request_promotion(config, hub, keeps_leader);
            }
            Action::CancelPromotion(hub) => self.update_replica(hub, Replica::cancel_promotion),
            Action::RequestRetirement(hub) => self.update_replica(hub, Replica::request_retirement),
            Action::SetResponsive { leader, follower, is_responsive } => {
                self.update_replica(leader, |replica| {
                    replica.set_responsive(follower, is_responsive)
                });
            }
            Action::Write(leader) => self.append_write(config, leader),
            Action::Fsync(hub) => self.sync_files(config, hub),
            Action::OpenStream { leader, follower } => self.open_stream(config, leader, follower),
            Action::CloseSession { leader, follower } => self.close_session(leader, follower),
            Action::DestroyFiles(hub) => self.get_hub_mut(hub).replace_files(WriteSet::default()),
            Action::Reconcile(follower) => self.reconcile_files(config, follower),
            Action::ApplyWrite(follower) => self.apply_write(config, follower),
            Action::DeliverAck { leader, follower } => self.deliver_ack(config, leader, follower),
            Action::Fail(hub, failure) => self.inject_failure(config, hub, failure),
        }
    }

    fn get_hub_mut(&mut self, ordinal: u32) -> &mut Hub {
        &mut self.hubs[ordinal as usize]
    }

    /// Calls `update`, and stops following or leading a term that is then no longer the stored one.
    fn update_replica<T>(&mut self, ordinal: u32, update: impl FnOnce(&mut Replica) -> T) -> T {
        let replica = Arc::make_mut(&mut self.get_hub_mut(ordinal).replica);
        let previous_term = replica.stored().term;
        let result = update(replica);
        if replica.stored().term != previous_term {
            self.reset_role(ordinal);
        }
        result
    }

    /// Closes the hub's ends of all streams, and begins the term that its replica leads, if any.
    fn reset_role(&mut self, ordinal: u32) {
        for follower in 0..self.hubs.len() as u32 {
            self.detach_stream(ordinal, follower);
        }
        let hub = &mut self.hubs[ordinal as usize];
        (hub.stream, hub.inherited_count) = (None, 0);
        if let term @ Some(_) = hub.replica.leading_term() {
            self.history.has_reused_term |= term <= hub.last_led_term;
            (hub.last_led_term, hub.inherited_count) = (term, hub.files.len());
        }
    }
}
