//! Reads a broker's frames from a stream.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use nsq_protocol::frame::{self, Frame, FrameHeader, MessageFrame};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::{Stream, with_timeout};

const MAX_RESPONSE_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 128 << 10;
const CLOSED_MESSAGE: &str = "the broker closed the connection";

/// The text of an error frame.
#[derive(Debug, thiserror::Error)]
#[error("the broker returned {0}")]
pub struct BrokerError(String);

impl BrokerError {
    fn new(text: &[u8]) -> Self {
        Self(String::from_utf8_lossy(text).into_owned())
    }

    /// The first word, such as `E_PUB_FAILED`.
    pub fn code(&self) -> &str {
        self.0.split(' ').next().unwrap_or_default()
    }
}

/// A frame that shares ownership of the read buffer.
pub enum OwnedFrame {
    Response(Bytes),
    Error(BrokerError),
    Message(MessageData),
}

/// The fields of a message frame.
pub struct MessageData {
    pub id: [u8; 16],
    pub timestamp_ns: u64,
    pub attempts: u16,
    pub body: Bytes,
}

/// Buffers a connection's input and splits it into frames.
#[derive(Default)]
pub struct FrameReader {
    input: BytesMut,
    max_msg_size: Option<NonZeroUsize>,
}

impl FrameReader {
    /// Creates a reader that rejects message bodies longer than `max_msg_size`.
    pub fn new(max_msg_size: Option<NonZeroUsize>) -> Self {
        Self { input: BytesMut::new(), max_msg_size }
    }

    /// Reads from `stream` once. Fails at the end of the stream, or after `read_timeout`.
    pub async fn fill_buffer(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        read_timeout: Duration,
    ) -> anyhow::Result<()> {
        if self.input.capacity() - self.input.len() < READ_BYTES / 4 {
            self.input.reserve(READ_BYTES);
        }
        let len =
            with_timeout("reading from the broker", read_timeout, stream.read_buf(&mut self.input))
                .await??;
        ensure!(len > 0, CLOSED_MESSAGE);
        Ok(())
    }

    /// Removes the next frame from the buffer, or returns `None` if it is incomplete.
    pub fn next_frame(&mut self) -> anyhow::Result<Option<OwnedFrame>> {
        let Some(header) = self.input.first_chunk() else { return Ok(None) };
        let header = FrameHeader::parse(header)?;
        if let Some((len, max_len)) = header.body_len().zip(self.max_msg_size) {
            ensure!(
                len <= max_len.get(),
                "a message of {len} bytes exceeds max_msg_size ({max_len})"
            );
        }
        let Some(frame) = frame::decode(&mut &self.input[..])? else { return Ok(None) };
        Ok(Some(match frame {
            Frame::Response(text) => OwnedFrame::Response(self.split_frame(header, text.len())),
            Frame::Error(text) => {
                OwnedFrame::Error(BrokerError::new(&self.split_frame(header, text.len())))
            }
            Frame::Message(MessageFrame { id: &id, timestamp_ns, attempts, body }) => {
                let body = self.split_frame(header, body.len());
                OwnedFrame::Message(MessageData { id, timestamp_ns, attempts, body })
            }
        }))
    }

    /// Removes the frame that starts with `header`, and returns its last `payload_len` bytes.
    fn split_frame(&mut self, header: FrameHeader, payload_len: usize) -> Bytes {
        self.input.advance(header.frame_len() - payload_len);
        self.input.split_to(payload_len).freeze()
    }
}

/// Reads one response and skips heartbeats. It never reads past the response, because the
/// following bytes may be encrypted or compressed.
pub async fn read_response(stream: &mut Stream) -> anyhow::Result<Vec<u8>> {
    loop {
        let mut header = [0; FrameHeader::LEN];
        stream.read_exact(&mut header).await.context(CLOSED_MESSAGE)?;
        let len =
            FrameHeader::parse(&header).context("this is not the TCP port of an nsqd")?.frame_len();
        ensure!(
            len <= MAX_RESPONSE_BYTES,
            "a response of {len} bytes exceeds the limit of {MAX_RESPONSE_BYTES}"
        );
        let mut bytes = header.to_vec();
        bytes.resize(len, 0);
        stream.read_exact(&mut bytes[FrameHeader::LEN..]).await?;
        match frame::decode(&mut &bytes[..])? {
            Some(Frame::Response(frame::HEARTBEAT)) => {}
            Some(Frame::Response(text)) => return Ok(text.to_vec()),
            Some(Frame::Error(text)) => bail!(BrokerError::new(text)),
            _ => bail!("expected a response frame, received a message"),
        }
    }
}
