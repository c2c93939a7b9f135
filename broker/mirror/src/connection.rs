//! Reads and writes a session's frames, with heartbeats and an idle timeout.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::marker::PhantomData;
use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::{Instant, timeout, timeout_at};

use crate::frame::{count_missing_bytes, decode_frame, encode_frame_head};

/// Well below the 2 s of silence after which a leader drops a follower from its in-sync set.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

/// The same as on other links.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// The data per frame and per batch: large enough to amortize a system call and a thread wake-up.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;

/// The read buffer's minimum free space: one TLS record.
const MIN_READ_BYTES: usize = 16 << 10;

/// A buffer that has held more than this, such as a fetched segment, is shrunk afterwards.
const MAX_RETAINED_BYTES: usize = 4 * CHUNK_BYTES;

/// The most buffers in one write, as in `writev`.
const MAX_SLICE_COUNT: usize = 1024;

/// Splits `stream` into a reader of `I` and a writer of `O`.
pub(crate) fn split_stream<S: AsyncRead + AsyncWrite, I, O>(
    stream: S,
) -> (FrameReader<S, I>, FrameWriter<S, O>) {
    let (reader, writer) = tokio::io::split(stream);
    (
        FrameReader { stream: reader, buffer: BytesMut::new(), header: PhantomData },
        FrameWriter {
            stream: writer,
            unsent: VecDeque::new(),
            last_flush_time: Instant::now(),
            header: PhantomData,
        },
    )
}

/// Receives frames with headers of type `T`.
pub(crate) struct FrameReader<S, T> {
    stream: ReadHalf<S>,
    buffer: BytesMut,
    header: PhantomData<T>,
}

impl<S: AsyncRead, T: DeserializeOwned> FrameReader<S, T> {
    /// Waits for the next frame.
    pub async fn read_frame(&mut self) -> io::Result<(T, Bytes)> {
        loop {
            if let Some((header, data)) = decode_frame(&mut self.buffer)? {
                if data.len() > MAX_RETAINED_BYTES {
                    self.buffer = self.buffer[..].into();
                }
                return Ok((header, data));
            }
            if self.buffer.capacity() - self.buffer.len() < MIN_READ_BYTES {
                // With capacity for the rest of its frame, the buffered part is copied only once.
                let missing_len = count_missing_bytes(&self.buffer).min(CHUNK_BYTES);
                self.buffer.reserve(missing_len + 4 * MIN_READ_BYTES);
            }
            let read = timeout(IDLE_TIMEOUT, self.stream.read_buf(&mut self.buffer));
            let len = read.await.map_err(|_| {
                let message = format!("the replication peer sent nothing for {IDLE_TIMEOUT:?}");
                io::Error::new(io::ErrorKind::TimedOut, message)
            })??;
            if len == 0 {
                let message = "the replication peer closed the connection";
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
            }
        }
    }

    /// Waits for a frame, and returns it with the others that are available without waiting.
    pub async fn read_batch(&mut self) -> io::Result<Vec<(T, Bytes)>> {
        let (mut frames, mut data_len) = (vec![self.read_frame().await?], 0);
        while data_len < CHUNK_BYTES {
            let frame = tokio::select! {
                biased;
                frame = self.read_frame() => frame?,
                () = std::future::ready(()) => break,
            };
            data_len += size_of::<T>() + frame.1.len();
            frames.push(frame);
        }
        Ok(frames)
    }
}

/// Sends frames with headers of type `T`, whose default value is a heartbeat.
pub(crate) struct FrameWriter<S, T> {
    stream: WriteHalf<S>,
    /// Non-empty buffers: each frame's head, and then its data.
    unsent: VecDeque<Bytes>,
    last_flush_time: Instant,
    header: PhantomData<T>,
}

impl<S: AsyncWrite, T: Serialize + Default> FrameWriter<S, T> {
    /// Buffers a frame without data until [`Self::flush`].
    pub fn push_frame(&mut self, header: &T) {
        self.push_data_frame(header, Bytes::new());
    }

    /// Buffers a frame until [`Self::flush`]. It does not copy `data`.
    pub fn push_data_frame(&mut self, header: &T, data: Bytes) {
        self.unsent.push_back(encode_frame_head(header, &data).into());
        self.unsent.extend(Some(data).filter(|data| !data.is_empty()));
    }

    /// Sends the buffered frames, or a heartbeat if there are none and one is due. If it is
    /// cancelled, the next call continues.
    pub async fn flush(&mut self) -> io::Result<()> {
        if self.unsent.is_empty() {
            if self.last_flush_time.elapsed() < HEARTBEAT_INTERVAL {
                return Ok(());
            }
            self.unsent.shrink_to_fit();
            self.push_frame(&T::default());
        }
        while !self.unsent.is_empty() {
            let buffers = self.unsent.iter().take(MAX_SLICE_COUNT);
            let slices = Vec::from_iter(buffers.map(|buffer| IoSlice::new(buffer)));
            match self.stream.write_vectored(&slices).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                len => self.discard_sent(len),
            }
        }
        self.last_flush_time = Instant::now();
        self.stream.flush().await
    }

    /// Sends the buffered frames, and then heartbeats until `future` completes.
    pub async fn flush_and_wait<R>(&mut self, future: impl Future<Output = R>) -> io::Result<R> {
        let mut future = pin!(future);
        loop {
            self.flush().await?;
            let deadline = self.last_flush_time + HEARTBEAT_INTERVAL;
            if let Ok(output) = timeout_at(deadline, &mut future).await {
                return Ok(output);
            }
        }
    }

    fn discard_sent(&mut self, mut len: usize) {
        while let Some(buffer) = self.unsent.pop_front_if(|buffer| buffer.len() <= len) {
            len -= buffer.len();
        }
        if let Some(buffer) = self.unsent.front_mut() {
            buffer.advance(len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn frames_survive_partial_writes_and_a_cancelled_flush() {
        let (sender, receiver) = tokio::io::duplex(7);
        let (_, mut output) = split_stream::<_, u8, u8>(sender);
        let (mut input, _) = split_stream::<_, u8, u8>(receiver);
        let frames = Vec::from_iter((0..20).map(|len| (len, Bytes::from(vec![len; len.into()]))));
        frames.iter().for_each(|(header, data)| output.push_data_frame(header, data.clone()));
        timeout(HEARTBEAT_INTERVAL, output.flush()).await.unwrap_err();
        let assert_frames = async {
            for expected in &frames {
                assert_eq!(&input.read_frame().await.unwrap(), expected);
            }
        };
        tokio::join!(output.flush(), assert_frames).0.unwrap();
    }
}
