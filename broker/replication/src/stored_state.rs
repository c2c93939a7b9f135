use std::collections::BTreeSet;

use nsq_peer::{ReplicaId, ShardRecord, Term};
use serde::{Deserialize, Serialize};

/// A replica, identified by its hub's ordinal and its id.
pub type Member = (u32, ReplicaId);

/// What a [`crate::Replica`] must find again after a crash.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct StoredState {
    pub id: ReplicaId,
    /// The highest term that the replica has led or followed. It rejects lower ones.
    pub term: Term,
    /// The newest record that the replica knows.
    pub record: Option<ShardRecord>,
    /// The replicas that this leader has proposed to add to `record`. Such a proposal can succeed at
    /// any later time, so commits wait for them until a newer record arrives.
    pub proposed: BTreeSet<Member>,
    /// Whether this leader has proposed to retire the shard. That too can succeed at any later time,
    /// even after a restart, so nothing commits until a newer record arrives.
    pub is_retiring: bool,
    /// The term of which the replica's files are a past state, if that is known.
    pub data_term: Option<Term>,
}

impl StoredState {
    /// Returns the state of a replica that has never run.
    pub fn new(id: ReplicaId) -> Self {
        Self {
            id,
            term: Term::default(),
            record: None,
            proposed: BTreeSet::new(),
            is_retiring: false,
            data_term: None,
        }
    }

    /// Makes this a new replica, which is in no in-sync set, because its files may lack writes that
    /// the old one has acknowledged.
    pub fn replace_id(&mut self, id: ReplicaId) {
        (self.id, self.proposed, self.data_term) = (id, BTreeSet::new(), None);
    }
}
