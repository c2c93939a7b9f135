//! The actions that carry writes from a leader to its followers, and acknowledgements back.

use std::sync::Arc;

use nsq_replication::Progress;

use super::Cluster;
use crate::config::{Config, InjectedBug};
use crate::hub::{Phase, Session, Stream};

impl Cluster {
    /// Whether both ends of a stream from `leader` to `follower` are open.
    pub fn is_connected(&self, leader: u32, follower: u32) -> bool {
        self.get_hub(follower).stream.is_some_and(|stream| stream.leader == Some(leader))
    }

    /// Runs the handshake. The leader ignores the record in the response, which it may learn by
    /// another action, so that safety is shown not to depend on that.
    pub(super) fn open_stream(&mut self, config: &Config, leader: u32, follower: u32) {
        let sender = Arc::clone(&self.get_hub(leader).replica);
        let (term, record) = sender.leading_term().zip(sender.record()).expect("the hub leads");
        let is_accepted =
            self.update_replica(follower, |replica| replica.accept_leader(term, record));
        if !is_accepted && !config.has_bug(InjectedBug::NoFencing) {
            return;
        }
        let member = (follower, self.get_hub(follower).replica.stored().id);
        let is_protected = self.update_replica(leader, |replica| replica.begin_session(member));
        self.get_hub_mut(leader).sessions[follower as usize] = Some(Session::default());
        let snapshot = self.get_hub(leader).files;
        let phase = Phase::Reconciling { snapshot, is_atomic: is_protected };
        self.get_hub_mut(follower).stream =
            Some(Stream { leader: Some(leader), sent_files: snapshot, phase });
    }

    pub(super) fn close_session(&mut self, leader: u32, follower: u32) {
        self.update_replica(leader, |replica| replica.end_session(follower));
        self.detach_stream(leader, follower);
    }

    /// Closes the leader's end. The follower may still receive what was sent.
    pub(super) fn detach_stream(&mut self, leader: u32, follower: u32) {
        self.get_hub_mut(leader).sessions[follower as usize] = None;
        if let Some(stream) = &mut self.get_hub_mut(follower).stream {
            stream.leader.take_if(|ordinal| *ordinal == leader);
        }
    }

    /// Drops the detached streams that can change nothing more, which merges equivalent states.
    pub(super) fn remove_finished_streams(&mut self) {
        for hub in &mut self.hubs {
            hub.stream.take_if(|stream| {
                stream.leader.is_none()
                    && stream.phase == Phase::Streaming
                    && stream.sent_files == hub.files
            });
        }
    }

    pub(super) fn append_write(&mut self, config: &Config, leader: u32) {
        let write = config.budget.writes - self.budget.writes;
        self.budget.writes -= 1;
        let hub = self.get_hub_mut(leader);
        hub.files.insert(write);
        let sequence = hub.to_sequence(hub.files);
        self.update_replica(leader, |replica| replica.handle_write(sequence));
        let streams = self.hubs.iter_mut().flat_map(|hub| &mut hub.stream);
        for stream in streams.filter(|stream| stream.leader == Some(leader)) {
            stream.sent_files.insert(write);
        }
    }

    pub(super) fn reconcile_files(&mut self, config: &Config, follower: u32) {
        let hub = self.get_hub_mut(follower);
        let stream = hub.stream.as_mut().expect("the action requires a stream");
        let Phase::Reconciling { snapshot: mut files, .. } = stream.phase else { return };
        stream.phase = Phase::Streaming;
        if config.has_bug(InjectedBug::ReconcileByLength) {
            files = hub.files.to_prefix(files.len()).union(files.to_suffix(hub.files.len()));
        }
        hub.replace_files(files);
        self.send_ack(config, follower);
    }

    pub(super) fn apply_write(&mut self, config: &Config, follower: u32) {
        let hub = self.get_hub_mut(follower);
        let stream = hub.stream.expect("the action requires a stream");
        hub.files = hub.files.union(stream.sent_files.to_suffix(hub.files.len()).to_prefix(1));
        self.send_ack(config, follower);
    }

    pub(super) fn sync_files(&mut self, config: &Config, ordinal: u32) {
        let hub = self.get_hub_mut(ordinal);
        hub.durable_files = hub.files;
        self.send_ack(config, ordinal);
    }

    pub(super) fn deliver_ack(&mut self, config: &Config, leader: u32, follower: u32) {
        let hub = self.get_hub_mut(leader);
        let session = hub.sessions[follower as usize].as_mut();
        let mut progress =
            session.and_then(|session| session.pending_ack.take()).expect("an ack is pending");
        if config.has_bug(InjectedBug::ExpandWhileBehind)
            && hub.replica.iter_wait_set().all(|(ordinal, _)| ordinal != follower)
        {
            let sequence = hub.to_sequence(hub.files);
            progress = Progress { written: sequence, durable: sequence };
        }
        self.update_replica(leader, |replica| replica.handle_progress(follower, progress));
    }

    /// Reports the progress of `follower`, if it is reconciled with a connected leader.
    fn send_ack(&mut self, config: &Config, follower: u32) {
        let hub = self.get_hub(follower);
        let Some(Stream { leader: Some(leader), phase: Phase::Streaming, .. }) = hub.stream else {
            return;
        };
        let skips_fsync = config.has_bug(InjectedBug::AckBeforeFsync);
        let (written, durable) =
            (hub.files, if skips_fsync { hub.files } else { hub.durable_files });
        let receiver = self.get_hub_mut(leader);
        let progress = Progress {
            written: receiver.to_sequence(written),
            durable: receiver.to_sequence(durable),
        };
        receiver.sessions[follower as usize] = Some(Session { pending_ack: Some(progress) });
        if config.is_reduced {
            self.deliver_ack(config, leader, follower);
        }
    }
}
