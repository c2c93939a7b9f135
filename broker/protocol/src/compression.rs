//! Stream compression, as negotiated by IDENTIFY. Clients and brokers use the same codecs.

mod deflate;
mod snappy;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The maximum uncompressed size of a snappy chunk. Data is encoded and decoded in blocks of this
/// size, so memory use is independent of the compression ratio.
const BLOCK_BYTES: usize = 64 << 10;

const READ_BYTES: usize = 32 << 10;

/// A compression algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Snappy,
    Deflate { level: u32 },
}

trait Codec: Send {
    /// Compresses `block` and appends it to `out`, flushed so that the peer can decode it at once.
    fn encode(&mut self, block: &[u8], out: &mut Vec<u8>) -> io::Result<()>;

    /// Decodes a prefix of `input` into `out`, which is empty. Returns the number of bytes
    /// consumed.
    fn decode(&mut self, input: &[u8], out: &mut Vec<u8>) -> io::Result<usize>;
}

/// A stream that is compressed in both directions.
pub struct CompressedStream<S> {
    stream: S,
    codec: Box<dyn Codec>,
    received: Buffer,
    decoded: Buffer,
    encoded: Buffer,
}

/// A byte buffer with a read offset.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    consumed: usize,
}

impl Buffer {
    fn unread(&self) -> &[u8] {
        &self.bytes[self.consumed..]
    }

    /// Drops the consumed bytes and returns the buffer, for appending.
    fn compact(&mut self) -> &mut Vec<u8> {
        self.bytes.drain(..std::mem::take(&mut self.consumed));
        &mut self.bytes
    }
}

impl<S> CompressedStream<S> {
    /// Wraps `stream`, compressing writes and decompressing reads.
    pub fn new(stream: S, compression: Compression) -> Self {
        let codec: Box<dyn Codec> = match compression {
            Compression::Snappy => Box::new(snappy::Snappy::new()),
            Compression::Deflate { level } => Box::new(deflate::Deflate::new(level)),
        };
        let (received, decoded, encoded) = Default::default();
        Self { stream, codec, received, decoded, encoded }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for CompressedStream<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.decoded.unread().is_empty() {
            // A small input can take long to decompress, so yield to other tasks.
            let budget = ready!(tokio::task::coop::poll_proceed(cx));
            let consumed_len = this.codec.decode(this.received.unread(), this.decoded.compact())?;
            this.received.consumed += consumed_len;
            if consumed_len > 0 || !this.decoded.unread().is_empty() {
                budget.made_progress();
                continue;
            }
            drop(budget);
            let received = this.received.compact();
            received.reserve(READ_BYTES);
            let stream = Pin::new(&mut this.stream);
            if ready!(tokio_util::io::poll_read_buf(stream, cx, received))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
        let len = this.decoded.unread().len().min(buffer.remaining());
        buffer.put_slice(&this.decoded.unread()[..len]);
        this.decoded.consumed += len;
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> CompressedStream<S> {
    fn poll_send(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while !self.encoded.unread().is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, self.encoded.unread()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                len => self.encoded.consumed += len,
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for CompressedStream<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_send(cx))?;
        let block = &bytes[..bytes.len().min(BLOCK_BYTES)];
        if !block.is_empty() {
            this.codec.encode(block, this.encoded.compact())?;
        }
        Poll::Ready(Ok(block.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

fn make_corruption_error(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
