//! The steps of the model, and when each is enabled.

use crate::cluster::Cluster;
use crate::config::Config;
use crate::hub::{Phase, Stream};

/// One atomic step. A field without a name is a hub's ordinal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The hub sends the result of `Replica::plan_proposal`.
    Propose(u32),
    AcceptProposal {
        index: usize,
    },
    LearnRecord {
        hub: u32,
        version: u64,
    },
    LearnPlacement(u32),
    /// After a timeout, or with `keeps_leader` in a planned handover.
    RequestPromotion {
        hub: u32,
        keeps_leader: bool,
    },
    CancelPromotion(u32),
    RequestRetirement(u32),
    SetResponsive {
        leader: u32,
        follower: u32,
        is_responsive: bool,
    },
    Write(u32),
    Fsync(u32),
    OpenStream {
        leader: u32,
        follower: u32,
    },
    CloseSession {
        leader: u32,
        follower: u32,
    },
    /// The intermediate state of a reconciliation in place, in which no write is readable.
    DestroyFiles(u32),
    Reconcile(u32),
    ApplyWrite(u32),
    DeliverAck {
        leader: u32,
        follower: u32,
    },
    Fail(u32, Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Crash,
    PowerCut,
    WipeVolume,
    /// A follower finds its files corrupt, and deletes them.
    ReplaceId,
    /// A leader resumes after a handover that did not complete in time.
    RestartTerm,
}

impl Action {
    /// Whether the action counts against `Budget::timeouts` in `cluster`.
    pub fn is_timeout(self, cluster: &Cluster) -> bool {
        match self {
            Self::RequestPromotion { .. } => true,
            Self::SetResponsive { is_responsive, .. } => !is_responsive,
            Self::CloseSession { leader, follower } => cluster.is_connected(leader, follower),
            _ => false,
        }
    }
}

/// Appends the actions that are enabled in `cluster`. Some may have no effect.
pub fn list_actions(config: &Config, cluster: &Cluster, actions: &mut Vec<Action>) {
    let proposal_count = cluster.arbiter().proposals().len();
    actions.extend((0..proposal_count).map(|index| Action::AcceptProposal { index }));
    for (ordinal, hub) in cluster.iter_hubs() {
        for record in cluster.arbiter().records() {
            let affects_leadership = hub.is_leader() || record.leader == ordinal;
            if record.version > hub.get_known_version()
                && (affects_leadership || !config.is_reduced)
            {
                actions.push(Action::LearnRecord { hub: ordinal, version: record.version });
            }
        }
        if hub.files != hub.durable_files {
            actions.push(Action::Fsync(ordinal));
        }
        if hub.is_leader() {
            list_leader_actions(config, cluster, ordinal, actions);
        } else if cluster.budget().records > 0 {
            let request = |keeps_leader| Action::RequestPromotion { hub: ordinal, keeps_leader };
            actions.extend([request(false), request(true)]);
        }
        if !hub.is_leader() && !config.is_reduced {
            actions.push(Action::CancelPromotion(ordinal));
        }
        actions.push(Action::Propose(ordinal));
        if let Some(Stream { phase, sent_files, .. }) = hub.stream {
            if matches!(phase, Phase::Reconciling { is_atomic: false, .. }) && !hub.files.is_empty()
            {
                actions.push(Action::DestroyFiles(ordinal));
            }
            if phase != Phase::Streaming {
                actions.push(Action::Reconcile(ordinal));
            } else if hub.files.len() < sent_files.len() {
                actions.push(Action::ApplyWrite(ordinal));
            }
        }
        if cluster.budget().failures > 0 {
            let role_failure =
                if hub.is_leader() { Failure::RestartTerm } else { Failure::ReplaceId };
            let failures = [Failure::Crash, Failure::PowerCut, Failure::WipeVolume, role_failure];
            actions.extend(failures.map(|failure| Action::Fail(ordinal, failure)));
        }
    }
    if cluster.budget().timeouts == Some(0) {
        actions.retain(|action| !action.is_timeout(cluster));
    }
}

fn list_leader_actions(config: &Config, cluster: &Cluster, leader: u32, actions: &mut Vec<Action>) {
    let hub = cluster.get_hub(leader);
    if cluster.budget().writes > 0 {
        actions.push(Action::Write(leader));
    }
    if config.may_retire && hub.files.is_empty() {
        actions.push(Action::RequestRetirement(leader));
    }
    if config.next_placement.is_some() {
        actions.push(Action::LearnPlacement(leader));
    }
    let follower_hubs = hub.replica.list_follower_hubs();
    for (follower, session) in (0..).zip(hub.sessions) {
        if let Some(session) = session {
            actions.push(Action::CloseSession { leader, follower });
            actions.extend(session.pending_ack.map(|_| Action::DeliverAck { leader, follower }));
        }
        if follower_hubs.contains(&follower) {
            if session.is_none() {
                actions.push(Action::OpenStream { leader, follower });
            }
            let set = |is_responsive| Action::SetResponsive { leader, follower, is_responsive };
            actions.extend([set(false), set(true)]);
        }
    }
}
