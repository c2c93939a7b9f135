//! The parameters of one model check.

use nsq_peer::Placement;

/// The size of the model's arrays.
pub const MAX_HUB_COUNT: usize = 3;

/// A cluster with one shard, and the bounds of its state space.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The placement that each hub knows when it starts.
    pub placement: Placement,
    /// A later placement, which each leader may learn at any time.
    pub next_placement: Option<Placement>,
    /// Whether the check starts with all replicas in sync, rather than before the first record.
    pub starts_in_sync: bool,
    /// Omits interleavings, so that higher bounds are feasible: acknowledgements arrive at once, a
    /// follower never cancels a promotion, and it reads the arbiter's record only to become leader.
    pub is_reduced: bool,
    /// Whether a leader without writes may ask to retire the shard.
    pub may_retire: bool,
    pub budget: Budget,
    pub injected_bug: Option<InjectedBug>,
}

/// How many more events of each kind may occur. Nothing else is bounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Budget {
    /// Writes by clients.
    pub writes: u8,
    /// Records that the arbiter accepts.
    pub records: u8,
    /// Crashes, power cuts, wiped volumes, replaced ids and restarted terms.
    pub failures: u8,
    /// Requested promotions, suspected followers and closed working streams. `None` is unlimited.
    pub timeouts: Option<u8>,
}

/// A protocol bug, which the model injects around the unchanged `Replica`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedBug {
    /// A wiped volume has the id of its predecessor.
    OrdinalAsReplicaId,
    /// A promotion that lost its compare-and-swap is repeated with the next version.
    RetryAfterConflict,
    /// A restart loses `StoredState::proposed`.
    WaitSetNotStored,
    /// A leader applies its proposal to remove a follower before the arbiter accepts it.
    EarlyWaitSetShrink,
    /// A leader does not record that it has proposed to add a follower.
    LateWaitSetExpansion,
    /// A stream starts although the follower has rejected its term.
    NoFencing,
    /// Reconciliation assumes that logs of equal length have equal contents.
    ReconcileByLength,
    /// A follower reports writes as durable before it has fsynced them.
    AckBeforeFsync,
    /// A leader takes a reconciled follower outside the wait set to have all of its writes.
    ExpandWhileBehind,
}

impl Config {
    /// Returns the configuration of `hub_count` hubs that start with an in-sync replica each.
    pub fn new(hub_count: u32, budget: Budget) -> Self {
        let placement = Placement { revision: 1, hub_count, replication_factor: hub_count };
        Self {
            placement,
            next_placement: None,
            starts_in_sync: true,
            is_reduced: false,
            may_retire: false,
            budget,
            injected_bug: None,
        }
    }

    pub fn has_bug(&self, bug: InjectedBug) -> bool {
        self.injected_bug == Some(bug)
    }

    /// Returns the number of hubs of the larger placement.
    pub fn count_hubs(&self) -> u32 {
        self.placement.hub_count.max(self.next_placement.map_or(0, |next| next.hub_count))
    }
}
