//! A follower's session: it sends its manifest, and then applies, fsyncs and acks concurrently.

mod applier;
mod capacity;
mod staging;
mod target_set;

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::connection::{FrameReader, FrameWriter, HEARTBEAT_INTERVAL, split_stream};
use crate::frame::{FileId, FollowerFrame, LeaderFrame, ManifestEntry, StreamPosition};
use crate::replica::{Role, Writer};
use crate::tree::FileState;
use applier::Applier;

/// The delay of an fsync that no commit requests. It bounds the dirty data of a catch-up.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// How long a follower waits for the leader to read its last frame and to disconnect.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// What the follower has to report.
#[derive(Debug, Default)]
struct Status {
    /// `None` until the reconciliation has been applied.
    written: Option<StreamPosition>,
    /// `None` until the reconciliation has been fsynced.
    durable_sequence: Option<u64>,
    fetched_files: Vec<(FileId, Vec<u8>)>,
}

/// The state that the loops of a session share. Dropping it revokes the writer.
struct Session {
    writer: Writer,
    status: Mutex<Status>,
    sync_wakeup: Notify,
    ack_wakeup: Notify,
}

/// Runs a session until it fails.
pub(crate) async fn run_session<S: AsyncRead + AsyncWrite>(
    writer: Writer,
    stream: S,
    on_reconciled: impl FnOnce(),
) -> io::Error {
    let (status, sync_wakeup, ack_wakeup) = Default::default();
    let session = Session { writer, status, sync_wakeup, ack_wakeup };
    let (mut input, mut output) = split_stream(stream);
    let Err(error) = tokio::select! {
        biased;
        error = session.writer.wait_for_revocation() => Err(error),
        result = session.run(&mut input, &mut output, on_reconciled) => result,
    };
    drop(session);
    if !nsq_log::is_disk_full(&error) {
        return error;
    }
    let message = capacity::describe_error(&error);
    output.push_frame(&FollowerFrame::StorageFull { message: message.clone() });
    // Closing with unread input would reset the connection, and could discard that frame.
    let drain_input = async { while input.read_frame().await.is_ok() {} };
    let _ = timeout(CLOSE_TIMEOUT, output.flush_and_wait(drain_input)).await;
    io::Error::new(io::ErrorKind::StorageFull, message)
}

impl Session {
    async fn run<S: AsyncRead + AsyncWrite>(
        &self,
        input: &mut FrameReader<S, LeaderFrame>,
        output: &mut FrameWriter<S, FollowerFrame>,
        on_reconciled: impl FnOnce(),
    ) -> io::Result<Infallible> {
        let prepare = |writer: &Writer| writer.recover().and_then(|()| compute_manifest(writer));
        let manifest = output.flush_and_wait(self.writer.run_blocking(prepare)).await??;
        output.push_frame(&FollowerFrame::Manifest(manifest));
        // In this order, one poll applies a batch, starts its fsync and acks its write.
        tokio::select! {
            biased;
            result = capacity::run_measurement_loop(self.writer.replica()) => result,
            result = self.run_apply_loop(input) => result,
            result = self.run_sync_loop(on_reconciled) => result,
            result = self.run_ack_loop(output) => result,
        }
    }

    async fn run_apply_loop<S: AsyncRead>(
        &self,
        input: &mut FrameReader<S, LeaderFrame>,
    ) -> io::Result<Infallible> {
        let mut applier = Applier::new(self.writer.clone());
        loop {
            let frames: Vec<(LeaderFrame, Bytes)> = input.read_batch().await?;
            let is_inline = applier.can_apply_inline(&frames);
            let apply = move |_: &Writer| Ok((applier.apply_batch(frames)?, applier));
            let outcome;
            (outcome, applier) = if is_inline {
                apply(&self.writer)
            } else {
                self.writer.run_blocking(apply).await
            }?;
            if outcome.needs_write_ack || !outcome.fetched_files.is_empty() {
                self.ack_wakeup.notify_one();
            }
            {
                let mut status = self.status.lock();
                status.written = outcome.position.or(status.written);
                status.fetched_files.extend(outcome.fetched_files);
            }
            if outcome.is_commit {
                self.sync_wakeup.notify_one();
            }
            if !is_inline {
                // Input that is always ready must not starve the other loops.
                tokio::task::yield_now().await;
            }
        }
    }

    async fn run_sync_loop(&self, on_reconciled: impl FnOnce()) -> io::Result<Infallible> {
        let mut on_reconciled = Some(on_reconciled);
        loop {
            let _ = timeout(SYNC_INTERVAL, self.sync_wakeup.notified()).await;
            let written = self.status.lock().written;
            if self.writer.is_dirty() {
                self.writer.run_blocking(Writer::sync_dirty).await?;
            }
            let Some(written) = written else { continue };
            if let Some(on_reconciled) = on_reconciled.take() {
                self.writer.run_blocking(finish_reconciliation).await?;
                on_reconciled();
            }
            self.writer.check_revocation()?;
            if self.status.lock().durable_sequence.replace(written.sequence)
                != Some(written.sequence)
            {
                self.ack_wakeup.notify_one();
            }
        }
    }

    async fn run_ack_loop<S: AsyncWrite>(
        &self,
        output: &mut FrameWriter<S, FollowerFrame>,
    ) -> io::Result<Infallible> {
        loop {
            {
                let mut status = self.status.lock();
                if let Some((written, durable_sequence)) =
                    status.written.zip(status.durable_sequence)
                {
                    let quota = self.writer.replica().quota();
                    let (used_bytes, limit_bytes) = (quota.used(), quota.limit());
                    let ack =
                        FollowerFrame::Ack { written, durable_sequence, used_bytes, limit_bytes };
                    output.push_frame(&ack);
                }
                for (id, bytes) in status.fetched_files.drain(..) {
                    output.push_data_frame(&FollowerFrame::Contents { id }, bytes.into());
                }
            }
            output.flush().await?;
            let _ = timeout(HEARTBEAT_INTERVAL, self.ack_wakeup.notified()).await;
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.writer.revoke();
    }
}

fn compute_manifest(writer: &Writer) -> io::Result<Vec<ManifestEntry>> {
    let (replica, mut manifest) = (writer.replica(), Vec::new());
    let listing = replica.lock_state().tree.to_listing();
    for (id, path) in listing.files {
        writer.check_revocation()?;
        let FileState { len, needs_replacement, .. } =
            replica.get_file_state(id).unwrap_or_default();
        let digest = if needs_replacement { None } else { replica.compute_digest(id, len)? };
        let file = replica.get_file_state(id).unwrap_or_default();
        manifest.push(ManifestEntry { path, len, valid_len: file.summary.valid_len(), digest });
    }
    Ok(manifest)
}

/// Records that the files, which are durable, are the leader's.
fn finish_reconciliation(writer: &Writer) -> io::Result<()> {
    writer.mark_complete()?;
    // A stored digest of a replaced file would hide a difference before that file's last record.
    writer.replica().store_index();
    writer.update_state(|state| {
        state.role = Role::Following;
        state.health.clear_errors();
        state.tree.mark_scanned_tails_checked();
    })
}
