//! What a leader knows about its followers during one term, and what it has committed.

use std::collections::{BTreeMap, BTreeSet};

use nsq_peer::{ReplicaId, ShardRecord};

use crate::Member;

/// Positions in the stream of a term's writes. Both also cover all files of earlier terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Progress {
    /// The follower has applied the writes up to this sequence number.
    pub written: u64,
    /// The follower has fsynced the writes up to this sequence number.
    pub durable: u64,
}

/// The progress of the slowest replica that may be in sync. Neither field ever decreases, and each
/// is `None` until all of those replicas have the files of earlier terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Watermarks {
    pub written: Option<u64>,
    pub committed: Option<u64>,
}

/// The state of a leader, which is lost with its term.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Leader {
    /// The followers that have a stream, by hub ordinal.
    sessions: BTreeMap<u32, Session>,
    /// The hubs that keep up. The others are not added to the in-sync set, and are removed from it.
    responsive_hubs: BTreeSet<u32>,
    last_sequence: u64,
    watermarks: Watermarks,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Session {
    id: ReplicaId,
    /// `None` until the follower's files match the leader's.
    progress: Option<Progress>,
    /// Set while the watermarks wait for this follower, to their value when they began to. A busy
    /// follower never reaches the newest write, but it does reach this one.
    join_watermarks: Option<Watermarks>,
}

impl Leader {
    /// Starts a term in which the members of `record` count as responsive.
    pub fn new(record: &ShardRecord) -> Self {
        Self {
            sessions: BTreeMap::new(),
            responsive_hubs: record.in_sync.keys().copied().collect(),
            last_sequence: 0,
            watermarks: Watermarks::default(),
        }
    }

    pub fn watermarks(&self) -> Watermarks {
        self.watermarks
    }

    /// Replaces the stream to the hub of `member`.
    pub fn begin_session(&mut self, (hub, id): Member) {
        self.sessions.insert(hub, Session { id, progress: None, join_watermarks: None });
    }

    pub fn end_session(&mut self, hub: u32) {
        self.sessions.remove(&hub);
    }

    pub fn set_progress(&mut self, hub: u32, progress: Progress) {
        self.sessions.entry(hub).and_modify(|session| session.progress = Some(progress));
    }

    pub fn is_responsive(&self, hub: u32) -> bool {
        self.responsive_hubs.contains(&hub)
    }

    pub fn set_responsive(&mut self, hub: u32, is_responsive: bool) {
        if is_responsive {
            self.responsive_hubs.insert(hub);
        } else {
            self.responsive_hubs.remove(&hub);
        }
    }

    pub fn set_last_sequence(&mut self, sequence: u64) {
        self.last_sequence = self.last_sequence.max(sequence);
    }

    /// Returns the progress of `member`, if it has a stream and its files match the leader's.
    pub fn get_progress(&self, (hub, id): Member) -> Option<Progress> {
        self.sessions.get(&hub).filter(|session| session.id == id)?.progress
    }

    /// Whether `member` keeps up, and its hub has not turned out to have another replica.
    pub fn is_healthy(&self, (hub, id): Member) -> bool {
        self.responsive_hubs.contains(&hub)
            && self.sessions.get(&hub).is_none_or(|session| session.id == id)
    }

    /// Iterates over the followers for which the watermarks wait by the leader's own choice.
    pub fn iter_joining(&self) -> impl Iterator<Item = Member> {
        let sessions = self.sessions.iter();
        sessions.filter_map(|(hub, session)| session.join_watermarks.map(|_| (*hub, session.id)))
    }

    /// Iterates over the joining followers that have everything below the watermarks.
    pub fn iter_caught_up(&self) -> impl Iterator<Item = Member> {
        self.sessions.iter().filter_map(|(hub, session)| {
            let (progress, start) = session.progress.zip(session.join_watermarks)?;
            (Some(progress.written) >= start.written && Some(progress.durable) >= start.committed)
                .then_some((*hub, session.id))
        })
    }

    /// Lets responsive followers join, and raises the watermarks to the progress of those and of
    /// `required`, which is `None` while no write may commit.
    pub fn advance(&mut self, required: Option<impl Iterator<Item = Member>>) {
        for (hub, session) in &mut self.sessions {
            let may_join = session.progress.is_some() && self.responsive_hubs.contains(hub);
            session.join_watermarks =
                may_join.then(|| session.join_watermarks.unwrap_or(self.watermarks));
        }
        let Some(required) = required else { return };
        let own = Progress { written: self.last_sequence, durable: self.last_sequence };
        let slowest = required.chain(self.iter_joining()).try_fold(own, |slowest, member| {
            let Progress { written, durable } = self.get_progress(member)?;
            Some(Progress {
                written: written.min(slowest.written),
                durable: durable.min(slowest.durable),
            })
        });
        let Watermarks { written, committed } = &mut self.watermarks;
        *written = slowest.map(|progress| progress.written).max(*written);
        *committed = slowest.map(|progress| progress.durable).max(*committed);
    }
}
