//! The leader's side: the mirroring directory, and a session for each follower.

mod catch_up;
mod disk;
mod merge;
mod recovery;
mod repair;
mod session;
mod verification;

use std::io;
use std::sync::Arc;

use nsq_log::Directory;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::replica::Writer;
use disk::MirrorDisk;

/// What the leader knows about a follower at the start of a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SessionOptions {
    /// The ordinal of the follower's hub.
    pub hub: u32,
    /// The follower may be promoted at any instant, so it must reconcile atomically.
    pub is_protected: bool,
    /// Its files are a crash state of the same term as the leader's, so they can also supply
    /// missing records and files.
    pub is_same_history: bool,
    /// The leader's files may be rolled back to before the follower's, so that a topic's directories
    /// share no record.
    pub may_be_ahead: bool,
}

/// How far a reconciled follower has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The sequence number of the last operation that it has applied.
    pub written: u64,
    /// The sequence number of the last operation that it has fsynced.
    pub durable: u64,
    /// The size of the operations after `written`.
    pub lag_bytes: u64,
}

/// A leader's files, whose mutations are numbered and streamed to its followers.
#[derive(Debug)]
pub struct Source {
    writer: Writer,
    directory: Directory,
}

impl Source {
    pub(crate) fn new(writer: Writer) -> Self {
        let disk = Arc::new(MirrorDisk::new(writer.clone()));
        let directory = Directory::new(disk, writer.replica().data().path()).into_replicated();
        Self { directory, writer }
    }

    /// Returns the mirrored directory. Until its first use, sessions may also restore records past
    /// the end of a file, and missing files and topics.
    pub fn directory(&self) -> Directory {
        self.directory.clone()
    }

    /// The sequence number that covers all mutations so far.
    pub fn last_sequence(&self) -> u64 {
        self.writer.replica().lock_state().outbox.position().sequence
    }

    /// Makes the followers fsync all mutations so far, and returns [`Self::last_sequence`].
    pub fn request_commit(&self) -> u64 {
        self.writer.replica().lock_state().outbox.request_commit()
    }

    /// Makes the followers ack all mutations so far without waiting for an fsync, and returns
    /// [`Self::last_sequence`].
    pub fn request_write_ack(&self) -> u64 {
        self.writer.replica().lock_state().outbox.request_write_ack()
    }

    /// Sets the hubs that commits wait for. Even while one of them has no session, no corrupt data is
    /// skipped before it has been asked, and its volume limits the appends.
    pub fn set_in_sync_hubs(&self, hubs: impl IntoIterator<Item = u32>) {
        let hubs = hubs.into_iter().collect();
        let _ = self.writer.update_state(|state| state.outbox.set_in_sync_hubs(hubs));
    }

    /// Returns about how many bytes the follower on `hub` lacks, while its catch-up is running.
    pub fn estimate_catch_up_bytes(&self, hub: u32) -> Option<u64> {
        self.writer.replica().lock_state().outbox.estimate_catch_up_bytes(hub)
    }

    /// Whether a write of this leader has become corrupt before a follower received it. No follower
    /// reconciles any more, so that it cannot commit. The broker must open the files again in a new
    /// term, to find out what is missing.
    pub fn has_corrupt_write(&self) -> bool {
        self.writer.replica().lock_state().has_corrupt_write
    }

    /// Makes every later mutation fail, and ends the sessions.
    pub fn fence(&self) {
        self.writer.revoke();
    }

    /// Runs the session of one follower until it fails. `on_progress` is first called once the
    /// follower has reconciled and fsynced, and then on every ack: at least twice a second. The
    /// error's kind is `StorageFull` if the replica does not fit on the follower.
    pub async fn send(
        &self,
        stream: impl AsyncRead + AsyncWrite,
        options: SessionOptions,
        on_progress: impl FnMut(Progress),
    ) -> io::Error {
        let Err(error) = tokio::select! {
            biased;
            error = self.writer.wait_for_revocation() => Err(error),
            result = session::run_session(&self.writer, stream, options, on_progress) => result,
        };
        error
    }
}
