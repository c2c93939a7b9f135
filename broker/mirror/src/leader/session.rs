//! The leader's session with one follower.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::catch_up::CatchUp;
use super::recovery::Recovery;
use super::{Progress, SessionOptions, repair};
use crate::connection::{CHUNK_BYTES, FrameReader, FrameWriter, split_stream};
use crate::frame::{FollowerFrame, LeaderFrame, ManifestEntry, StreamPosition, create_frame_error};
use crate::outbox::{AckRequests, FollowerId, MAX_QUEUE_BYTES, QueuedFrame};
use crate::replica::Writer;

/// Live operations get up to this much of the connection for each chunk of a catch-up.
const LIVE_BYTES_PER_STEP: usize = 8 * CHUNK_BYTES;

type Input<S> = FrameReader<S, FollowerFrame>;
type Output<S> = FrameWriter<S, LeaderFrame>;

/// A follower's queue in the outbox. Dropping it detaches the follower.
struct Subscription<'a> {
    writer: &'a Writer,
    id: FollowerId,
    wakeup: Arc<Notify>,
}

/// Runs a session until it fails.
pub(super) async fn run_session<S: AsyncRead + AsyncWrite>(
    writer: &Writer,
    stream: S,
    options @ SessionOptions { hub, is_protected, is_same_history, .. }: SessionOptions,
    on_progress: impl FnMut(Progress),
) -> io::Result<Infallible> {
    let (mut input, mut output) = split_stream(stream);
    let (FollowerFrame::Manifest(mut manifest), _) =
        output.flush_and_wait(read_reply(&mut input)).await??
    else {
        return Err(create_frame_error("expected a manifest"));
    };
    if is_same_history || is_protected {
        manifest = recover_records(writer, &mut input, &mut output, manifest, options).await?;
    }

    let (wakeup, cancellation) = (Arc::new(Notify::new()), CancellationToken::new());
    let (id, position, listing) = writer.update_state(|state| {
        let id = state.outbox.attach(hub, wakeup.clone(), cancellation.clone());
        (id, state.outbox.position(), state.tree.to_listing())
    })?;
    let subscription = Subscription { writer, id, wakeup };
    let catch_up = CatchUp::new(writer.replica(), &listing, manifest, is_protected);
    output.push_frame(&LeaderFrame::Begin { listing, is_protected });
    tokio::select! {
        biased;
        () = cancellation.cancelled() => {
            writer.check_revocation()?;
            Err(io::Error::other(format!("the follower lags by more than {MAX_QUEUE_BYTES} bytes")))
        }
        result = subscription.run_ack_loop(&mut input, on_progress) => result,
        result = subscription.run_send_loop(&mut output, catch_up, position) => result,
    }
}

/// Returns the next frame that is not a heartbeat.
async fn read_reply<S: AsyncRead>(input: &mut Input<S>) -> io::Result<(FollowerFrame, Bytes)> {
    loop {
        match input.read_frame().await? {
            (FollowerFrame::Heartbeat, _) => {}
            (FollowerFrame::StorageFull { message }, _) => {
                return Err(io::Error::new(io::ErrorKind::StorageFull, message));
            }
            frame => return Ok(frame),
        }
    }
}

/// Takes the records that only the follower has. Returns `manifest`.
async fn recover_records<S: AsyncRead + AsyncWrite>(
    writer: &Writer,
    input: &mut Input<S>,
    output: &mut Output<S>,
    manifest: Vec<ManifestEntry>,
    options: SessionOptions,
) -> io::Result<Vec<ManifestEntry>> {
    let plan = move |writer: &Writer| Ok((Recovery::plan(writer, &manifest, options)?, manifest));
    let (mut recovery, manifest) = output.flush_and_wait(writer.run_blocking(plan)).await??;
    while let Some(path) = recovery.pop_path() {
        output.push_frame(&LeaderFrame::Fetch { id: 0, path: path.clone() });
        let (FollowerFrame::Contents { .. }, remote) =
            output.flush_and_wait(read_reply(input)).await??
        else {
            return Err(create_frame_error(format!("expected the contents of {path:?}")));
        };
        let merge =
            move |writer: &Writer| recovery.merge_file(writer, &path, &remote).map(|()| recovery);
        recovery = output.flush_and_wait(writer.run_blocking(merge)).await??;
    }
    Ok(manifest)
}

impl Subscription<'_> {
    async fn run_ack_loop<S: AsyncRead>(
        &self,
        input: &mut Input<S>,
        mut on_progress: impl FnMut(Progress),
    ) -> io::Result<Infallible> {
        loop {
            match read_reply(input).await? {
                (
                    FollowerFrame::Ack {
                        written,
                        durable_sequence: durable,
                        used_bytes,
                        limit_bytes,
                    },
                    _,
                ) => {
                    let position = self.writer.update_state(|state| {
                        state.outbox.record_ack(self.id, written, durable, used_bytes, limit_bytes);
                        state.outbox.position()
                    })?;
                    if durable > written.sequence || written.sequence > position.sequence {
                        let cause = format!("ack of {durable} and {written:?} at {position:?}");
                        return Err(create_frame_error(cause));
                    }
                    let lag_bytes = position.byte_count.saturating_sub(written.byte_count);
                    on_progress(Progress { written: written.sequence, durable, lag_bytes });
                }
                (FollowerFrame::Contents { id }, remote) => {
                    let follower_id = self.id;
                    let merge = move |writer: &Writer| {
                        repair::handle_reply(writer, follower_id, id, &remote)
                    };
                    self.writer.run_blocking(merge).await?;
                }
                _ => return Err(create_frame_error("a second manifest")),
            }
        }
    }

    async fn run_send_loop<S: AsyncWrite>(
        &self,
        output: &mut Output<S>,
        mut catch_up: CatchUp,
        mut position: StreamPosition,
    ) -> io::Result<Infallible> {
        let mut frames = Vec::new();
        loop {
            let remaining_bytes = catch_up.estimate_remaining_bytes();
            self.writer
                .update_state(|state| state.outbox.set_catch_up_bytes(self.id, remaining_bytes))?;
            if catch_up.is_finished() {
                break;
            }
            let read = move |writer: &Writer| Ok((catch_up.read_step(writer)?, catch_up));
            let step;
            (step, catch_up) = output.flush_and_wait(self.writer.run_blocking(read)).await??;
            for (operation, data) in step.operations {
                output.push_data_frame(&LeaderFrame::Apply(operation), data.into());
            }
            self.push_live_frames(output, LIVE_BYTES_PER_STEP, &mut frames, &mut position)?;
            if let Some(delay) = step.delay {
                output.flush_and_wait(tokio::time::sleep(delay)).await?;
            }
        }
        // The first mark must cover every operation that a read of the catch-up has seen.
        let first_sequence = self.writer.update_state(|state| state.outbox.position().sequence)?;
        // The sequence numbers of the last mark without a commit, and of the last with one.
        let (mut written_mark, mut commit_mark) = (None, None);
        loop {
            let requests =
                self.push_live_frames(output, CHUNK_BYTES, &mut frames, &mut position)?;
            let sequence = Some(position.sequence);
            if position.sequence >= first_sequence {
                let needs_commit = commit_mark < Some(requests.durable);
                let is_unmarked = !needs_commit && written_mark.max(commit_mark) < sequence;
                if is_unmarked || written_mark < Some(requests.written) {
                    output.push_frame(&LeaderFrame::Mark { position, is_commit: false });
                    written_mark = sequence;
                }
                if needs_commit {
                    output.push_frame(&LeaderFrame::Mark { position, is_commit: true });
                    commit_mark = sequence;
                }
            }
            output.flush_and_wait(self.wakeup.notified()).await?;
            // Another task is about to request the commit of a write, and both can share a packet.
            tokio::task::yield_now().await;
        }
    }

    /// Buffers about `max_bytes` of the queue, and advances `position`. `frames` is a reusable buffer.
    fn push_live_frames<S: AsyncWrite>(
        &self,
        output: &mut Output<S>,
        max_bytes: usize,
        frames: &mut Vec<QueuedFrame>,
        position: &mut StreamPosition,
    ) -> io::Result<AckRequests> {
        let requests = self.writer.update_state(|state| {
            state.outbox.take_frames(self.id, max_bytes, frames);
            state.outbox.ack_requests()
        })?;
        for frame in frames.drain(..) {
            output.push_data_frame(&frame.header, frame.data);
            *position = frame.position;
        }
        Ok(requests)
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.writer.replica().lock_state().outbox.detach(self.id);
    }
}
