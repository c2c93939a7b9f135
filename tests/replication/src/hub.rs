//! One hub: the real `Replica`, with abstract files and streams.

use std::sync::Arc;

use nsq_peer::{Placement, ReplicaId, Term};
use nsq_replication::{Progress, Replica, StoredState};

use crate::config::MAX_HUB_COUNT;
use crate::write_set::WriteSet;

/// The only shard of the model.
const SHARD: u32 = 0;

/// The state of a hub. `Replica::stored` counts as fsynced at the end of each action.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hub {
    /// Shared between states until it changes.
    pub replica: Arc<Replica>,
    pub files: WriteSet,
    /// What remains of `files` after a power cut.
    pub durable_files: WriteSet,
    /// On a leader, the number of writes that it had when its term began.
    pub inherited_count: u64,
    /// On a leader, its end of the stream to each hub.
    pub sessions: [Option<Session>; MAX_HUB_COUNT],
    /// On a follower, its end of the stream from a leader.
    pub stream: Option<Stream>,
    /// The last term that the hub has led. Only the properties read it, so it survives a wipe.
    pub last_led_term: Option<Term>,
}

/// The leader's end of a stream, which may outlive the follower's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Session {
    /// The newest acknowledgement in transit.
    pub pending_ack: Option<Progress>,
}

/// The follower's end of a stream, which may outlive the leader's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    /// The hub that has the other end, until it closes that.
    pub leader: Option<u32>,
    /// The leader's files, as far as it has sent them.
    pub sent_files: WriteSet,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// `snapshot` will replace the files. Unless `is_atomic`, they may be destroyed first.
    Reconciling {
        snapshot: WriteSet,
        is_atomic: bool,
    },
    Streaming,
}

impl Hub {
    /// Returns a hub with an empty volume.
    pub fn new(ordinal: u32, id: ReplicaId, placement: Placement) -> Self {
        Self {
            replica: Arc::new(start_replica(ordinal, StoredState::new(id), placement)),
            files: WriteSet::default(),
            durable_files: WriteSet::default(),
            inherited_count: 0,
            sessions: Default::default(),
            stream: None,
            last_led_term: None,
        }
    }

    pub fn is_leader(&self) -> bool {
        self.replica.leading_term().is_some()
    }

    /// Returns the version of the newest record that the hub knows, or 0.
    pub fn get_known_version(&self) -> u64 {
        self.replica.record().map_or(0, |record| record.version)
    }

    /// Returns the sequence number in this leader's term of the last write of `files`.
    pub fn to_sequence(&self, files: WriteSet) -> u64 {
        files.len().saturating_sub(self.inherited_count)
    }

    /// Returns the writes that this leader may acknowledge. They include those of earlier terms,
    /// which a client's retransmission is deduplicated against.
    pub fn get_committed_writes(&self) -> WriteSet {
        let committed = self.replica.watermarks().committed;
        let count = committed.map_or(0, |sequence| self.inherited_count + sequence);
        self.files.to_prefix(count).intersection(self.durable_files)
    }

    pub fn replace_files(&mut self, files: WriteSet) {
        (self.files, self.durable_files) = (files, files);
    }
}

/// Returns the replica of a process that starts with `stored`.
pub fn start_replica(ordinal: u32, stored: StoredState, placement: Placement) -> Replica {
    let mut replica = Replica::new(ordinal, SHARD, stored);
    replica.handle_placement(placement);
    replica
}
