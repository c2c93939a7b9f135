//! Encodes and decodes the frames that a broker sends: responses, errors and messages.

mod decoder;

pub use decoder::{DecodeError, Frame, FrameHeader, MessageFrame, decode};

use crate::{Error, MessageId};

/// The response to a successful command.
pub const OK: &[u8] = b"OK";
/// A periodic response, to which the client replies with any command.
pub const HEARTBEAT: &[u8] = b"_heartbeat_";
/// The response to CLS. No messages follow it.
pub const CLOSE_WAIT: &[u8] = b"CLOSE_WAIT";

/// The frame type of a response.
pub const RESPONSE: u32 = 0;
/// The frame type of an error.
pub const ERROR: u32 = 1;
/// The frame type of a message.
pub const MESSAGE: u32 = 2;

/// The bytes before a message's body: size, frame type, timestamp, attempts and id.
pub const MESSAGE_HEADER_LEN: usize = 4 + 4 + 8 + 2 + 16;

/// Appends a response frame containing `text` to `out`.
pub fn encode_response(out: &mut Vec<u8>, text: &[u8]) {
    encode_frame(out, RESPONSE, text);
}

/// Appends an error frame to `out`.
pub fn encode_error(out: &mut Vec<u8>, error: &Error) {
    encode_frame(out, ERROR, error.to_string().trim_end().as_bytes());
}

fn encode_frame(out: &mut Vec<u8>, frame_type: u32, data: &[u8]) {
    out.extend_from_slice(&(data.len() as u32 + 4).to_be_bytes());
    out.extend_from_slice(&frame_type.to_be_bytes());
    out.extend_from_slice(data);
}

/// Appends a message frame to `out` for each body. They share `timestamp_ns` and `attempts`, and
/// have consecutive ids from `first_id`.
pub fn encode_messages<'a>(
    out: &mut Vec<u8>,
    first_id: MessageId,
    timestamp_ns: u64,
    attempts: u16,
    bodies: impl Iterator<Item = &'a [u8]>,
) {
    let mut header = [0; MESSAGE_HEADER_LEN];
    header[4..8].copy_from_slice(&MESSAGE.to_be_bytes());
    header[8..16].copy_from_slice(&timestamp_ns.to_be_bytes());
    header[16..18].copy_from_slice(&attempts.to_be_bytes());
    for (id, body) in (first_id.0..).zip(bodies) {
        let size = (MESSAGE_HEADER_LEN - 4 + body.len()) as u32;
        header[..4].copy_from_slice(&size.to_be_bytes());
        header[18..].copy_from_slice(&MessageId(id).to_hex());
        out.extend_from_slice(&header);
        out.extend_from_slice(body);
    }
}
