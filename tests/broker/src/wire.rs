//! Encoding and decoding of NSQ's TCP protocol.

use std::io::{self, Read};

/// The first bytes that a client sends.
pub const MAGIC: &[u8] = b"  V2";
/// The text of a heartbeat response.
pub const HEARTBEAT: &str = "_heartbeat_";

/// The frame type of a response.
pub const RESPONSE: u32 = 0;
/// The frame type of an error.
pub const ERROR: u32 = 1;
/// The frame type of a message.
pub const MESSAGE: u32 = 2;

/// Prefixes `body` with its length, as a big-endian `u32`.
pub fn encode_length_prefixed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

/// Encodes a command that has a body.
pub fn encode_command(line: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    [line.as_bytes(), b"\n", &encode_length_prefixed(body.as_ref())].concat()
}

/// Encodes the body of MPUB, or of a binary `/mpub`.
pub fn encode_batch(bodies: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut batch = (bodies.len() as u32).to_be_bytes().to_vec();
    bodies.iter().for_each(|body| batch.extend(encode_length_prefixed(body.as_ref())));
    batch
}

/// Splits the first frame off `input`, if it is complete, and returns its type and data.
#[inline]
pub fn split_frame<'a>(input: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let (len, rest) = input.split_first_chunk()?;
    let (frame, rest) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
    let (frame_type, data) = frame.split_first_chunk().expect("truncated frame type");
    *input = rest;
    Some((u32::from_be_bytes(*frame_type), data))
}

/// Reads a big-endian `u32` length, and then that many bytes.
pub fn read_length_prefixed(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    input.read_exact(&mut len)?;
    let mut body = vec![0; u32::from_be_bytes(len) as usize];
    input.read_exact(&mut body)?;
    Ok(body)
}

/// Reads one frame, and returns its type and data.
pub fn read_frame(input: &mut impl Read) -> io::Result<(u32, Vec<u8>)> {
    let frame = encode_length_prefixed(&read_length_prefixed(input)?);
    Ok(split_frame(&mut &frame[..]).map(|(frame_type, data)| (frame_type, data.to_vec())).unwrap())
}

/// The data of a [`MESSAGE`] frame.
pub struct Delivery<'a> {
    pub timestamp_ns: u64,
    pub attempts: u16,
    pub id: &'a [u8; 16],
    pub body: &'a [u8],
}

impl<'a> Delivery<'a> {
    /// Parses the data of a message frame. Panics if it is truncated.
    #[inline]
    pub fn parse(data: &'a [u8]) -> Self {
        let (timestamp, data) = data.split_first_chunk().expect("truncated message timestamp");
        let (attempts, data) = data.split_first_chunk().expect("truncated message attempt count");
        let (id, body) = data.split_first_chunk().expect("truncated message id");
        let (timestamp_ns, attempts) =
            (u64::from_be_bytes(*timestamp), u16::from_be_bytes(*attempts));
        Self { timestamp_ns, attempts, id, body }
    }
}
