//! Runs loads on nats-server for comparison. A subject represents a topic, and a subscription a
//! channel.

mod cluster;

use anyhow::{Context, bail, ensure};
pub use cluster::NatsCluster;
use nsq_load::{Frame, PublishMethod, WireProtocol};

/// The prefix that turns a subject into that of its acknowledgements.
const REPLY_PREFIX: &str = "ok.";

/// The NATS wire protocol, with or without JetStream acknowledgements.
#[derive(Clone, Copy)]
pub struct Nats {
    is_jetstream: bool,
}

impl WireProtocol for Nats {
    const HEARTBEAT_RESPONSE: &[u8] = b"PONG\r\n";

    /// Like MPUB, a batch gets one response: JetStream's acknowledgement of its last message, or a
    /// PONG.
    fn encode_publish(self, topic: &str, method: PublishMethod, body: &[u8]) -> Vec<u8> {
        let publish = |reply: &str| {
            [format!("PUB {topic} {reply}{}\r\n", body.len()).as_bytes(), body, b"\r\n"].concat()
        };
        let last = if self.is_jetstream {
            publish(&format!("{REPLY_PREFIX}{topic} "))
        } else {
            [publish(""), b"PING\r\n".into()].concat()
        };
        [publish("").repeat(method.batch_size() - 1), last].concat()
    }

    #[inline]
    fn decode_frame<'a>(self, input: &mut &'a [u8]) -> anyhow::Result<Option<Frame<'a>>> {
        let Some(end) = memchr::memchr(b'\n', input) else { return Ok(None) };
        let (line, rest) = (input[..end].trim_ascii_end(), &input[end + 1..]);
        if !line.starts_with(b"MSG ") {
            *input = rest;
            return match line {
                b"PONG" => Ok(Some(Frame::Ok)),
                b"PING" => Ok(Some(Frame::Heartbeat)),
                _ => bail!("nats-server returned {}", line.escape_ascii()),
            };
        }
        let (head, len) = split_last_field(line)?;
        let len = len.iter().fold(0, |len, digit| 10 * len + usize::from(digit & 0xf));
        let Some((body, rest)) = rest.split_at_checked(len + 2) else { return Ok(None) };
        *input = rest;
        if line["MSG ".len()..].starts_with(REPLY_PREFIX.as_bytes()) {
            ensure!(body.starts_with(b"{\"stream\""), "JetStream returned {}", body.escape_ascii());
            return Ok(Some(Frame::Ok));
        }
        Ok(Some(Frame::Message { attempts: 1, id: split_last_field(head)?.1, body: &body[..len] }))
    }

    #[inline]
    fn encode_finish(self, id: &[u8], output: &mut Vec<u8>) {
        if self.is_jetstream {
            [b"PUB ", id, b" 0\r\n\r\n"].iter().for_each(|part| output.extend_from_slice(part));
        }
    }

    fn encode_requeue(self, _: &[u8], _: &mut Vec<u8>) {
        unreachable!("no load that requeues runs on NATS")
    }
}

fn split_last_field(line: &[u8]) -> anyhow::Result<(&[u8], &[u8])> {
    let space =
        line.iter().rposition(|byte| *byte == b' ').context("a MSG line has too few fields")?;
    Ok((&line[..space], &line[space + 1..]))
}
