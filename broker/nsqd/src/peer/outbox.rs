//! The queue of a data link's outgoing frames.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::stream::{AbortHandle, BoxStream, SelectAll, abortable, once};
use futures::{Stream, StreamExt};

/// Small frames are coalesced into one write, up to this many bytes.
const MAX_COALESCED_BYTES: usize = 64 << 10;

/// Encoded frames to send, and sources of further frames. The sources are polled only as fast as
/// the peer reads.
#[derive(Default)]
pub struct Outbox {
    /// Non-empty buffers that precede `queued_bytes`.
    shared_buffers: VecDeque<Bytes>,
    queued_bytes: Vec<u8>,
    sources: SelectAll<BoxStream<'static, Vec<u8>>>,
}

/// Removes a source from its [`Outbox`] when it is dropped.
pub struct SourceGuard(AbortHandle);

impl Drop for SourceGuard {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Outbox {
    /// Queues `frame` ahead of the sources' next frames.
    pub fn send(&mut self, frame: Vec<u8>) {
        self.queued_bytes.extend(frame);
    }

    /// Like [`Self::send`], but copies a large `frame` only as fast as the peer reads it.
    pub fn send_shared(&mut self, frame: Bytes) {
        if frame.len() <= MAX_COALESCED_BYTES {
            return self.queued_bytes.extend_from_slice(&frame);
        }
        let earlier =
            Some(std::mem::take(&mut self.queued_bytes)).filter(|bytes| !bytes.is_empty());
        self.shared_buffers.extend(earlier.map(Bytes::from).into_iter().chain([frame]));
    }

    /// Whether only the sources have frames left to send.
    pub fn is_queue_empty(&self) -> bool {
        self.shared_buffers.is_empty() && self.queued_bytes.is_empty()
    }

    /// Sends the output of `frame` when it resolves.
    pub fn send_when_ready(&mut self, frame: impl Future<Output = Vec<u8>> + Send + 'static) {
        self.sources.push(once(frame).boxed());
    }

    /// Sends each item of `frames` until the stream ends or the returned guard is dropped.
    #[must_use]
    pub fn add_source(
        &mut self,
        frames: impl Stream<Item = Vec<u8>> + Send + 'static,
    ) -> SourceGuard {
        let (frames, abort_handle) = abortable(frames);
        self.sources.push(frames.boxed());
        SourceGuard(abort_handle)
    }

    /// Replaces the contents of `buffer` with the frames that are ready to be written.
    pub fn fill_buffer(&mut self, cx: &mut Context, buffer: &mut Vec<u8>) {
        if let Some(shared) = self.shared_buffers.front_mut() {
            buffer.clear();
            buffer.extend_from_slice(&shared.split_to(shared.len().min(MAX_COALESCED_BYTES)));
            self.shared_buffers.pop_front_if(|shared| shared.is_empty());
            return;
        }
        *buffer = std::mem::take(&mut self.queued_bytes);
        while buffer.len() < MAX_COALESCED_BYTES
            && let Poll::Ready(Some(frame)) = self.sources.poll_next_unpin(cx)
        {
            if buffer.is_empty() {
                *buffer = frame;
            } else if frame.len() <= MAX_COALESCED_BYTES {
                buffer.extend(frame);
            } else {
                // A separate write costs less than the copy.
                self.queued_bytes = frame;
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    fn fill_next_buffer(outbox: &mut Outbox) -> Vec<u8> {
        let mut buffer = Vec::new();
        outbox.fill_buffer(&mut Context::from_waker(Waker::noop()), &mut buffer);
        buffer
    }

    #[test]
    fn large_frame_of_a_source_is_written_in_order_and_not_coalesced() {
        let mut outbox = Outbox::default();
        let frames = [vec![1], vec![2; MAX_COALESCED_BYTES + 1], vec![3]];
        let _source = outbox.add_source(futures::stream::iter(frames.clone()));
        assert_eq!([(); 3].map(|()| fill_next_buffer(&mut outbox)), frames);
    }

    #[test]
    fn shared_frame_is_written_in_order_and_in_bounded_buffers() {
        let (mut outbox, large_frame) = (Outbox::default(), vec![2; MAX_COALESCED_BYTES + 5]);
        outbox.send(vec![1]);
        outbox.send_shared(large_frame.clone().into());
        outbox.send(vec![3]);
        let buffers = [(); 5].map(|()| fill_next_buffer(&mut outbox));
        assert_eq!(buffers.each_ref().map(Vec::len), [1, MAX_COALESCED_BYTES, 5, 1, 0]);
        assert_eq!(buffers.concat(), [vec![1], large_frame, vec![3]].concat());
    }
}
