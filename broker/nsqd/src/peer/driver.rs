//! The I/O loop that both ends of a data link run.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use nsq_link::{HEARTBEAT_INTERVAL, IDLE_TIMEOUT, Link};
use nsq_memory::{MemoryBudget, MemoryPressure};
use nsq_peer::PeerFrame;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::MissedTickBehavior;

use super::catalog_sync::CatalogSync;
use super::outbox::Outbox;
use crate::Broker;
use crate::buffers::{InputBuffer, OutputBuffer};
use crate::limits::ReadThrottle;
use crate::limits::link::get_max_data_frame_len;

/// A link yields after it has merged this many bytes of catalog deltas, as more may follow at once.
const MIN_YIELD_CATALOG_BYTES: usize = 4 << 10;

/// The protocol logic of one end of a data link.
pub trait FrameHandler {
    /// Processes a received frame. An error closes the link.
    fn handle_frame(
        &mut self,
        frame: PeerFrame,
        payload: &[u8],
        outbox: &mut Outbox,
    ) -> io::Result<()>;

    /// Called when the link starts, and after each change to the catalog, topics or consumers.
    fn handle_broker_change(&mut self, outbox: &mut Outbox);

    /// The catalog state that the peer has been sent.
    fn catalog_sync(&mut self) -> &mut CatalogSync;

    /// Called every [`HEARTBEAT_INTERVAL`], and before the link closes at shutdown.
    fn handle_tick(&mut self, _outbox: &mut Outbox) {}
}

/// Runs `link` until it fails, or until the broker shuts down, which returns `Ok`.
pub async fn run_link<S: AsyncRead + AsyncWrite + Unpin>(
    broker: &Broker,
    link: Link<S>,
    handler: &mut impl FrameHandler,
) -> io::Result<()> {
    let mut connection = Connection::new(link, broker.memory());
    let (mut changes, mut close_signal) =
        (broker.watch_changes(), broker.lifecycle().register_link());
    let mut ticks = tokio::time::interval(HEARTBEAT_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // Counted in ticks, so that a stall of this process does not time the peer out.
    let mut idle_time = Duration::ZERO;

    handler.handle_broker_change(&mut connection.outbox);
    connection.dispatch_input(handler).await?;
    loop {
        if handler.catalog_sync().has_unsent_parts() && connection.outbox.is_queue_empty() {
            handler.catalog_sync().send_next_part(broker, &mut connection.outbox);
            tokio::task::yield_now().await;
        }
        let has_unsent_parts = handler.catalog_sync().has_unsent_parts();
        tokio::select! {
            biased;
            () = close_signal.wait_for_closing() => break,
            _ = ticks.tick() => {
                if idle_time >= IDLE_TIMEOUT {
                    let cause = format!("received nothing from the peer for {IDLE_TIMEOUT:?}");
                    return Err(io::Error::new(ErrorKind::TimedOut, cause));
                }
                if idle_time >= HEARTBEAT_INTERVAL {
                    connection.input.shrink();
                }
                idle_time += HEARTBEAT_INTERVAL;
                connection.outbox.send(PeerFrame::Heartbeat.encode());
                handler.handle_tick(&mut connection.outbox);
            }
            _ = changes.changed() => {
                handler.handle_broker_change(&mut connection.outbox);
                // Another thread can make changes faster than they are handled.
                if poll_fn(|cx| Poll::Ready(connection.poll_io(cx))).await?.is_ready() {
                    idle_time = Duration::ZERO;
                    connection.dispatch_input(handler).await?;
                }
            }
            has_input = poll_fn(|cx| match connection.poll_io(cx) {
                Poll::Pending if has_unsent_parts && connection.outbox.is_queue_empty() => {
                    Poll::Ready(Ok(false))
                }
                poll => poll.map_ok(|()| true),
            }) => if has_input? {
                idle_time = Duration::ZERO;
                connection.dispatch_input(handler).await?;
            },
        }
    }
    handler.handle_tick(&mut connection.outbox);
    tokio::select! {
        biased;
        // A closed broker sends nothing more: its pending replies would be rejections.
        () = broker.lifecycle().wait_until_closed() => {}
        // The broker is shutting down, so there is nothing to retry after an error.
        _ = connection.close() => {}
    }
    Ok(())
}

/// A link's stream and buffers.
struct Connection<S> {
    stream: S,
    memory: Arc<MemoryBudget>,
    input: InputBuffer,
    read_throttle: ReadThrottle,
    output: OutputBuffer,
    outbox: Outbox,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    fn new(link: Link<S>, memory: &Arc<MemoryBudget>) -> Self {
        let (stream, buffered_bytes) = link.into_parts();
        Self {
            stream,
            memory: memory.clone(),
            input: InputBuffer::new(buffered_bytes, memory.clone()),
            read_throttle: ReadThrottle::new(memory.clone()),
            output: OutputBuffer::new(memory.clone()),
            outbox: Outbox::default(),
        }
    }

    fn poll_write(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        self.output
            .poll_drain(cx, &mut self.stream, |cx, buffer| self.outbox.fill_buffer(cx, buffer))
    }

    /// Writes as much as the stream accepts, and is ready when it has read more input.
    fn poll_io(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        // Replies to a peer that does not read would accumulate in the outbox.
        if self.poll_write(cx)?.is_pending() && self.memory.has_reached(MemoryPressure::Critical) {
            return Poll::Pending;
        }
        let buffered_len = self.input.unread().len();
        let read_result = self
            .read_throttle
            .poll(cx, buffered_len, |cx| self.input.poll_fill(cx, &mut self.stream));
        let is_open = ready!(read_result).map_err(|error| {
            let cause = format!("cannot read a frame beyond {buffered_len} bytes: {error}");
            io::Error::new(ErrorKind::OutOfMemory, cause)
        })??;
        Poll::Ready(
            is_open.then_some(()).ok_or_else(|| io::Error::other("the peer closed the link")),
        )
    }

    /// Passes each complete frame in the input buffer to `handler`.
    async fn dispatch_input(&mut self, handler: &mut impl FrameHandler) -> io::Result<()> {
        while self.dispatch_frames(handler)? {
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Returns whether it has stopped at [`MIN_YIELD_CATALOG_BYTES`], and frames may remain.
    fn dispatch_frames(&mut self, handler: &mut impl FrameHandler) -> io::Result<bool> {
        let mut catalog_len = 0;
        let (mut unread, max_len) = (self.input.unread(), get_max_data_frame_len(&self.memory));
        while catalog_len < MIN_YIELD_CATALOG_BYTES
            && let Some((frame, payload)) = PeerFrame::decode(&mut unread, max_len)?
        {
            catalog_len += if matches!(frame, PeerFrame::CatalogDelta) { payload.len() } else { 0 };
            handler.handle_frame(frame, payload, &mut self.outbox)?;
        }
        if let consumed_len @ 1.. = self.input.unread().len() - unread.len() {
            self.input.consume(consumed_len);
            self.read_throttle.complete();
        }
        Ok(catalog_len >= MIN_YIELD_CATALOG_BYTES)
    }

    /// Writes the remaining frames and waits for the peer's EOF, which confirms that it read them.
    async fn close(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_write(cx)).await?;
        self.stream.shutdown().await?;
        tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await.map(drop)
    }
}
