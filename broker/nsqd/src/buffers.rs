//! A connection's input and output buffers. They grow with the actual traffic, and shrink when
//! idle.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use nsq_memory::{MemoryBudget, MemoryPressure};
use tokio::io::{AsyncRead, AsyncWrite};

const MIN_READ_BYTES: usize = 512;

/// Larger reads save few system calls, and no longer fit in the CPU cache.
const MAX_READ_BYTES: usize = 256 << 10;
const MAX_READ_BYTES_UNDER_PRESSURE: usize = 4 << 10;

/// Bytes that were read from a stream and are not consumed yet.
#[derive(Debug)]
pub struct InputBuffer {
    bytes: Vec<u8>,
    /// The capacity for the next read: twice the size at which a read last filled the buffer.
    read_size: usize,
    memory: Arc<MemoryBudget>,
}

impl InputBuffer {
    /// Creates a buffer whose unread input is `bytes`.
    pub fn new(bytes: Vec<u8>, memory: Arc<MemoryBudget>) -> Self {
        Self { bytes, read_size: 0, memory }
    }

    /// The bytes that are not consumed yet.
    pub fn unread(&self) -> &[u8] {
        &self.bytes
    }

    /// Removes and returns all unread bytes, together with their allocation.
    pub fn take_unread(&mut self) -> Vec<u8> {
        self.read_size = 0;
        std::mem::take(&mut self.bytes)
    }

    /// Discards the first `len` unread bytes.
    pub fn consume(&mut self, len: usize) {
        self.bytes.drain(..len);
        // Free the capacity now: many other connections may buffer a large command before this one
        // reads again.
        if self.memory.has_reached(MemoryPressure::High) {
            self.bytes.shrink_to(2 * self.bytes.len());
        }
    }

    /// Appends input from `stream`. Returns `false` at the end of the stream.
    pub fn poll_fill(
        &mut self,
        cx: &mut Context,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> Poll<io::Result<bool>> {
        let (len, capacity) = (self.bytes.len(), self.bytes.capacity());
        if len == capacity || capacity < self.read_size {
            let max_read_size = if self.memory.has_reached(MemoryPressure::High) {
                MAX_READ_BYTES_UNDER_PRESSURE
            } else {
                MAX_READ_BYTES
            };
            // Bytes read past the end of a large command must be moved, so grow in small steps.
            let min_capacity =
                if len == capacity { len + len.min(MAX_READ_BYTES / 2).max(len / 8) } else { len };
            self.bytes.reserve_exact(
                self.read_size.clamp(MIN_READ_BYTES, max_read_size).max(min_capacity) - len,
            );
        }
        let read = tokio_util::io::poll_read_buf(Pin::new(stream), cx, &mut self.bytes)?;
        if self.bytes.len() == self.bytes.capacity() {
            self.read_size = MAX_READ_BYTES.min(2 * self.bytes.len());
        } else if read.is_pending() && self.memory.has_reached(MemoryPressure::Low) {
            self.bytes.shrink_to(2 * len);
        }
        read.map(|len| Ok(len > 0))
    }

    /// Frees unused capacity.
    pub fn shrink(&mut self) {
        self.bytes.shrink_to(MIN_READ_BYTES);
        self.read_size = 0;
    }
}

/// Bytes that are waiting to be written to a stream.
#[derive(Debug)]
pub struct OutputBuffer {
    bytes: Vec<u8>,
    written_len: usize,
    is_flushed: bool,
    memory: Arc<MemoryBudget>,
}

impl OutputBuffer {
    /// Creates an empty buffer.
    pub fn new(memory: Arc<MemoryBudget>) -> Self {
        Self { bytes: Vec::new(), written_len: 0, is_flushed: false, memory }
    }

    /// The number of bytes that are not written yet.
    pub fn unsent_len(&self) -> usize {
        self.bytes.len() - self.written_len
    }

    /// Writes to `stream`, and calls `refill` whenever the buffer is empty. Flushes the stream once
    /// `refill` adds nothing.
    pub fn poll_drain(
        &mut self,
        cx: &mut Context,
        stream: &mut (impl AsyncWrite + Unpin),
        mut refill: impl FnMut(&mut Context, &mut Vec<u8>),
    ) -> Poll<io::Result<()>> {
        loop {
            if self.written_len == self.bytes.len() {
                self.bytes.clear();
                self.written_len = 0;
                refill(cx, &mut self.bytes);
                if self.bytes.is_empty() {
                    if self.memory.has_reached(MemoryPressure::Low) {
                        self.shrink();
                    }
                    break;
                }
            }
            self.is_flushed = false;
            match ready!(Pin::new(&mut *stream).poll_write(cx, &self.bytes[self.written_len..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                len => self.written_len += len,
            }
        }
        if !self.is_flushed {
            ready!(Pin::new(stream).poll_flush(cx))?;
            self.is_flushed = true;
        }
        Poll::Ready(Ok(()))
    }

    /// Frees unused capacity.
    pub fn shrink(&mut self) {
        self.bytes.shrink_to_fit();
    }
}
