//! The publishes of one connection that wait for a hub or a flush, and the order of their replies.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use nsq_memory::{MemoryBudget, MemoryPressure};
use nsq_protocol::{Error, frame};

/// Each uses about 500 bytes. At 5 ms for a commit, this allows 200,000 writes a second.
const MAX_ENTRY_COUNT: usize = 1024;

/// Applies from `Low` memory pressure.
const MAX_ENTRY_COUNT_UNDER_PRESSURE: usize = 16;

/// Bounds the unwritten messages and the queued replies, except for those of the last entry.
const MAX_BYTES: usize = 256 << 10;

/// The length of an `OK` frame.
const OK_FRAME_LEN: usize = 10;

/// Completes when a written publish has reached its `acks` level.
pub type AckFuture = BoxFuture<'static, Result<(), Error>>;

/// Completes when a publish is written to the log.
pub type WriteFuture = BoxFuture<'static, Result<AckFuture, Error>>;

/// Writes publishes and releases their replies in the order of the commands. The first failure
/// discards everything that follows it, since a publish's error is fatal.
#[derive(Default)]
pub struct WaitingPublishes {
    /// Frames that no waiting publish precedes.
    ready_frames: Vec<u8>,
    written: VecDeque<Entry<AckFuture>>,
    /// These follow all of `written`.
    unwritten: VecDeque<Entry<WriteFuture>>,
    byte_count: usize,
    is_write_failed: bool,
}

struct Entry<F> {
    future: F,
    /// The replies to the commands between the previous entry and this one.
    preceding_frames: Vec<u8>,
    command_count: usize,
    byte_count: usize,
}

impl WaitingPublishes {
    /// Whether no publish is waiting.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.written.is_empty() && self.unwritten.is_empty()
    }

    /// Whether the next publish must be added with [`Self::push_unwritten`], to keep the order.
    #[inline]
    pub fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    /// Whether the connection must execute no more commands until some publishes have completed.
    #[inline]
    pub fn is_full(&self, memory: &MemoryBudget) -> bool {
        let entry_count = self.written.len() + self.unwritten.len();
        entry_count > 0
            && (self.is_write_failed
                || entry_count >= MAX_ENTRY_COUNT
                || self.byte_count >= MAX_BYTES
                || entry_count >= MAX_ENTRY_COUNT_UNDER_PRESSURE
                    && memory.has_reached(MemoryPressure::Low))
    }

    /// The frames that can be sent now. A frame that is no reply may be appended at any time.
    #[inline]
    pub fn ready_frames(&mut self) -> &mut Vec<u8> {
        &mut self.ready_frames
    }

    /// The length of [`Self::ready_frames`].
    #[inline]
    pub fn ready_len(&self) -> usize {
        self.ready_frames.len()
    }

    /// Adds `command_count` written commands, whose replies follow the frames taken from `frames`.
    pub fn push_written(&mut self, frames: &mut Vec<u8>, command_count: usize, ack: AckFuture) {
        let entry = self.create_entry(ack, frames, command_count, 0);
        self.written.push_back(entry);
    }

    /// Like [`Self::push_written`], for commands whose `message_bytes` are still in memory.
    pub fn push_unwritten(
        &mut self,
        frames: &mut Vec<u8>,
        command_count: usize,
        message_bytes: usize,
        write: WriteFuture,
    ) {
        let entry = self.create_entry(write, frames, command_count, message_bytes);
        self.unwritten.push_back(entry);
    }

    /// Advances the publishes, and appends their replies to [`Self::ready_frames`]. On an error,
    /// which the caller sends, no publish remains.
    pub fn poll_replies(&mut self, cx: &mut Context) -> Result<(), Error> {
        self.poll_writes(cx);
        while let Some(entry) = self.written.front_mut() {
            self.ready_frames.append(&mut entry.preceding_frames);
            let Poll::Ready(result) = entry.future.poll_unpin(cx) else { return Ok(()) };
            if let Err(error) = result {
                *self = Self {
                    ready_frames: std::mem::take(&mut self.ready_frames),
                    ..Self::default()
                };
                return Err(error);
            }
            for _ in 0..entry.command_count {
                frame::encode_response(&mut self.ready_frames, frame::OK);
            }
            self.byte_count -= entry.byte_count;
            self.written.pop_front();
        }
        if let Some(entry) = self.unwritten.front_mut() {
            self.ready_frames.append(&mut entry.preceding_frames);
        }
        Ok(())
    }

    /// Frees unused capacity.
    pub fn shrink(&mut self) {
        self.ready_frames.shrink_to_fit();
        self.written.shrink_to_fit();
        self.unwritten.shrink_to_fit();
    }

    fn poll_writes(&mut self, cx: &mut Context) {
        while let Some(entry) = self.unwritten.front_mut()
            && let Poll::Ready(result) = entry.future.poll_unpin(cx)
            && let Some(Entry { preceding_frames, command_count, byte_count, .. }) =
                self.unwritten.pop_front()
        {
            let future = result.unwrap_or_else(|error| {
                self.unwritten.clear();
                self.is_write_failed = true;
                ready(Err(error)).boxed()
            });
            self.written.push_back(Entry { future, preceding_frames, command_count, byte_count });
        }
    }

    fn create_entry<F>(
        &mut self,
        future: F,
        frames: &mut Vec<u8>,
        command_count: usize,
        message_bytes: usize,
    ) -> Entry<F> {
        let byte_count = frames.len() + command_count * OK_FRAME_LEN + message_bytes;
        self.byte_count += byte_count;
        // `frames` keeps its capacity, which may be far larger than its contents.
        Entry { future, preceding_frames: frames.split_off(0), command_count, byte_count }
    }
}
