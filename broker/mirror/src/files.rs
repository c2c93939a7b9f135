use std::io;
use std::sync::Arc;
use std::time::Duration;

use nsq_log::{Directory, Quota};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::path::is_topic_path;
use crate::replica::{Replica, Role, Writer};
use crate::{Source, follower, scrubber};

/// The files of one shard on one hub.
///
/// [`Self::receive`], [`Self::lead`] and [`Self::clear`] each fence whichever of them came before,
/// and wait until it can write no more.
#[derive(Debug)]
pub struct ReplicaFiles {
    replica: Arc<Replica>,
}

impl ReplicaFiles {
    /// Opens or creates the replica in `directory`, and completes an interrupted install. It blocks.
    /// The files count against `quota`, except while a broker's logs do that.
    pub fn open(directory: Directory, quota: Arc<Quota>) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { replica: Replica::open(directory, quota)? }))
    }

    /// The total size of the files.
    pub fn stored_bytes(&self) -> u64 {
        self.replica.lock_state().tree.total_bytes()
    }

    /// Whether there is no topic.
    pub fn is_empty(&self) -> bool {
        !self.replica.lock_state().tree.directories().iter().any(|path| is_topic_path(path))
    }

    /// False from the start of an unprotected reconciliation until its end, also across restarts.
    pub fn is_complete(&self) -> bool {
        self.replica.lock_state().is_complete
    }

    /// Whether an fsync, a read or a leader's mutation has failed, or the scrubber has found
    /// corruption while not leading. A complete reconciliation replaces the affected files and resets
    /// this, and so does [`Self::clear`].
    pub fn is_unreliable(&self) -> bool {
        self.replica.lock_state().health.has_error()
    }

    /// Whether the replica is unreliable because of a failed read. As a leader, it may then be unable
    /// to reconcile a follower.
    pub fn has_read_error(&self) -> bool {
        self.replica.lock_state().health.has_read_error()
    }

    /// Returns for how long an fsync has been pending while none has completed.
    pub fn measure_sync_stall(&self) -> Duration {
        self.replica.lock_state().health.measure_sync_stall()
    }

    /// Whether the last reconciliation had no space to stage its files, but would fit unprotected.
    pub fn needs_in_place_reconciliation(&self) -> bool {
        self.replica.lock_state().needs_in_place_reconciliation
    }

    /// Runs a follower's session until it fails. Calls `on_reconciled` once the files are durably
    /// the leader's. The error's kind is `StorageFull` if the replica does not fit.
    pub async fn receive(
        &self,
        stream: impl AsyncRead + AsyncWrite,
        on_reconciled: impl FnOnce(),
    ) -> io::Error {
        follower::run_session(Writer::acquire(&self.replica), stream, on_reconciled).await
    }

    /// Makes the files durable, and returns the source for leading with them. They count as complete
    /// from now on.
    pub async fn lead(&self) -> io::Result<Arc<Source>> {
        let writer = Writer::acquire(&self.replica);
        let prepare = |writer: &Writer| {
            writer.recover()?;
            writer.sync_dirty()?;
            writer.mark_complete()
        };
        writer.run_blocking(prepare).await?;
        writer.update_state(|state| {
            state.role = Role::Recovering;
            state.outbox.reset();
        })?;
        Ok(Arc::new(Source::new(writer)))
    }

    /// Deletes the data. If that is interrupted, the replica is incomplete.
    pub async fn clear(&self) -> io::Result<()> {
        let clear = |writer: &Writer| writer.recover().and_then(|()| writer.clear());
        Writer::acquire(&self.replica).run_blocking(clear).await
    }

    /// Computes and stores digests, and checks the records' CRCs. It runs until it is dropped.
    pub async fn run_scrubber(&self) {
        scrubber::run_scrubber(&self.replica).await;
    }
}
