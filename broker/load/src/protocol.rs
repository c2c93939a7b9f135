//! The wire protocols that the generator can use.

use anyhow::{bail, ensure};
use nsq_protocol::Bodies;
use nsq_protocol::frame::{self, MessageFrame};

use crate::PublishMethod;

/// Encodes commands and decodes frames for one kind of broker.
pub trait WireProtocol: Copy {
    /// The command that responds to a heartbeat.
    const HEARTBEAT_RESPONSE: &[u8];

    /// Encodes a command that publishes a batch of copies of `body`, and is acknowledged by one
    /// [`Frame::Ok`].
    fn encode_publish(self, topic: &str, method: PublishMethod, body: &[u8]) -> Vec<u8>;

    /// Removes the first frame from `input`, or returns `None` if it is incomplete. Fails on an
    /// error frame.
    fn decode_frame<'a>(self, input: &mut &'a [u8]) -> anyhow::Result<Option<Frame<'a>>>;

    /// Appends the command that finishes the message `id` to `output`.
    fn encode_finish(self, id: &[u8], output: &mut Vec<u8>);

    /// Appends the command that requeues the message `id` without delay to `output`.
    fn encode_requeue(self, id: &[u8], output: &mut Vec<u8>);
}

/// A frame from a broker, independent of the wire protocol.
pub enum Frame<'a> {
    Ok,
    Heartbeat,
    Message { attempts: u16, id: &'a [u8], body: &'a [u8] },
}

impl<'a> Frame<'a> {
    /// Fails for an error frame, and for a response other than OK or a heartbeat.
    #[inline]
    fn from_frame(frame: frame::Frame<'a>) -> anyhow::Result<Self> {
        match frame {
            frame::Frame::Message(MessageFrame { attempts, id, body, .. }) => {
                Ok(Self::Message { attempts, id, body })
            }
            frame::Frame::Response(frame::OK) => Ok(Self::Ok),
            frame::Frame::Response(frame::HEARTBEAT) => Ok(Self::Heartbeat),
            frame::Frame::Response(text) | frame::Frame::Error(text) => {
                bail!("the broker returned {}", text.escape_ascii())
            }
        }
    }
}

/// NSQ, over TCP and HTTP.
#[derive(Clone, Copy)]
pub struct Nsq;

impl WireProtocol for Nsq {
    const HEARTBEAT_RESPONSE: &[u8] = b"NOP\n";

    fn encode_publish(self, topic: &str, method: PublishMethod, body: &[u8]) -> Vec<u8> {
        let tcp = |line: String, body: &[u8]| {
            let mut command = line.into_bytes();
            Bodies::push(&mut command, body);
            command
        };
        let http = |target: String, body: &[u8]| {
            let headers = format!("Host: localhost\r\nContent-Length: {}\r\n", body.len());
            [format!("POST {target} HTTP/1.1\r\n{headers}\r\n").as_bytes(), body].concat()
        };
        let mut batch = (method.batch_size() as u32).to_be_bytes().to_vec();
        (0..method.batch_size()).for_each(|_| Bodies::push(&mut batch, body));
        match method {
            PublishMethod::Pub => tcp(format!("PUB {topic}\n"), body),
            PublishMethod::Dpub(delay) => {
                tcp(format!("DPUB {topic} {}\n", delay.as_millis()), body)
            }
            PublishMethod::Mpub(_) => tcp(format!("MPUB {topic}\n"), &batch),
            PublishMethod::HttpPub => http(format!("/pub?topic={topic}"), body),
            PublishMethod::HttpMpub(_) => http(format!("/mpub?topic={topic}&binary=true"), &batch),
        }
    }

    #[inline]
    fn decode_frame<'a>(self, input: &mut &'a [u8]) -> anyhow::Result<Option<Frame<'a>>> {
        match frame::decode(input) {
            Ok(frame) => frame.map(Frame::from_frame).transpose(),
            // An HTTP status line is never a valid frame header.
            Err(_) if input.starts_with(b"HTTP") => decode_http_response(input),
            Err(error) => Err(error.into()),
        }
    }

    #[inline]
    fn encode_finish(self, id: &[u8], output: &mut Vec<u8>) {
        let mut finish = *b"FIN 0123456789abcdef\n";
        finish[4..20].copy_from_slice(id);
        output.extend_from_slice(&finish);
    }

    fn encode_requeue(self, id: &[u8], output: &mut Vec<u8>) {
        [b"REQ ", id, b" 0\n"].iter().for_each(|part| output.extend_from_slice(part));
    }
}

/// Consumes `input` once it holds a complete response. HTTP producers do not pipeline requests.
fn decode_http_response<'a>(input: &mut &'a [u8]) -> anyhow::Result<Option<Frame<'a>>> {
    if !(input.ends_with(b"\r\n\r\nOK") || input.ends_with(b"}")) {
        return Ok(None);
    }
    ensure!(input.starts_with(b"HTTP/1.1 200"), "the broker returned {}", input.escape_ascii());
    *input = &[];
    Ok(Some(Frame::Ok))
}
