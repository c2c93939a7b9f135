//! Busy-polls a socket for up to 100 µs after each write, to avoid a thread wake-up.
//!
//! By default, NSQ clients publish one message at a time and have one in flight. On a virtual
//! machine, parking and waking the thread between two messages costs more than processing them.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

/// The approximate time that a local client needs to wake up and respond.
const POLL_DURATION: Duration = Duration::from_micros(100);

/// The maximum backoff, at which a slow client costs 0.1 µs of polling per write.
const MAX_BACKOFF_WRITES: u16 = 1023;

/// A stream whose reads busy-poll after a write, as long as the client responds quickly.
pub struct BusyPollStream<S> {
    socket: S,
    busy_poll: BusyPoll,
}

/// Decides when to busy-poll, with exponential backoff after each poll that times out.
#[derive(Default)]
struct BusyPoll {
    deadline: Option<Instant>,
    /// The number of writes to skip after a poll that timed out.
    backoff_writes: u16,
    /// The number of writes that remain to be skipped.
    remaining_skips: u16,
}

impl BusyPoll {
    /// Starts polling after a write, unless backing off.
    fn record_write(&mut self, now: impl FnOnce() -> Instant) {
        if self.remaining_skips > 0 {
            self.remaining_skips -= 1;
        } else if self.deadline.is_none() {
            self.deadline = Some(now() + POLL_DURATION);
        }
    }

    /// Records the result of a read, and returns whether to poll again without parking.
    fn record_read(&mut self, has_response: bool, now: impl FnOnce() -> Instant) -> bool {
        let Some(deadline) = self.deadline.take() else { return false };
        if now() >= deadline {
            self.backoff_writes = MAX_BACKOFF_WRITES.min(2 * self.backoff_writes + 1);
            self.remaining_skips = self.backoff_writes;
        } else if has_response {
            self.backoff_writes /= 2;
        } else {
            self.deadline = Some(deadline);
        }
        self.deadline.is_some()
    }
}

impl<S> BusyPollStream<S> {
    /// Wraps `socket`.
    pub fn new(socket: S) -> Self {
        Self { socket, busy_poll: BusyPoll::default() }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for BusyPollStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.socket).poll_read(cx, buffer);
        if self.busy_poll.record_read(read.is_ready(), Instant::now) {
            // Schedules this task again, after the other tasks and the I/O driver have run.
            let _ = pin!(tokio::task::yield_now()).poll(cx);
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for BusyPollStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write(cx, bytes);
        self.busy_poll.record_write(Instant::now);
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many of `write_count` writes start a busy poll, if the client responds after
    /// `delay`.
    fn count_busy_polls(busy_poll: &mut BusyPoll, write_count: usize, delay: Duration) -> usize {
        let start = Instant::now();
        let run_round_trip = |_: &usize| {
            busy_poll.record_write(|| start);
            let is_polling = busy_poll.record_read(false, || start);
            assert!(!busy_poll.record_read(true, || start + delay));
            is_polling
        };
        (0..write_count).filter(run_round_trip).count()
    }

    #[test]
    fn busy_poll_backs_off_for_slow_clients() {
        let mut busy_poll = BusyPoll::default();
        assert_eq!(count_busy_polls(&mut busy_poll, 1000, POLL_DURATION / 2), 1000);
        assert!(count_busy_polls(&mut busy_poll, 100_000, 2 * POLL_DURATION) < 110);
        count_busy_polls(&mut busy_poll, MAX_BACKOFF_WRITES.into(), POLL_DURATION / 2);
        assert_eq!(count_busy_polls(&mut busy_poll, 1000, POLL_DURATION / 2), 1000);
    }

    #[test]
    fn busy_poll_stops_at_its_deadline() {
        let (mut busy_poll, start) = (BusyPoll::default(), Instant::now());
        busy_poll.record_write(|| start);
        busy_poll.record_write(|| start + POLL_DURATION / 2);
        assert!(!busy_poll.record_read(false, || start + POLL_DURATION));
    }
}
