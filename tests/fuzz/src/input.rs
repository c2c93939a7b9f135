//! Helpers that split and frame fuzzer input.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, ReadBuf};

/// Unlike a length prefix, a separator stays valid when a mutation inserts or removes bytes.
const SEPARATOR: &[u8] = b"<|>";

/// Splits `input` at each separator. Returns at least one part.
pub fn split_parts(input: &[u8]) -> Vec<&[u8]> {
    let mut start = 0;
    let ends = memchr::memmem::find_iter(input, SEPARATOR).chain([input.len()]);
    ends.map(|end| &input[std::mem::replace(&mut start, end + SEPARATOR.len())..end]).collect()
}

/// Splits `bytes` into packets of random sizes, seeded by their checksum for reproducibility.
pub fn split_packets(mut bytes: &[u8]) -> Vec<&[u8]> {
    let mut rng = fastrand::Rng::with_seed(crc32fast::hash(bytes).into());
    let max_packet_len = rng.choice([2, 9, 200]).unwrap().max(bytes.len() / 40);
    let mut packets = Vec::new();
    while !bytes.is_empty() {
        packets.extend(bytes.split_off(..rng.usize(1..=max_packet_len).min(bytes.len())));
    }
    packets
}

/// Returns `bytes` prefixed with their length as a big-endian `u32`.
pub fn add_length_prefix(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// Removes one value encoded by [`add_length_prefix`] from the front of `input`.
pub fn take_length_prefixed<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = u32::from_be_bytes(*input.first_chunk()?);
    Some(&input.split_off(..4 + len as usize)?[4..])
}

/// A reader that returns at most one packet per read.
pub struct PacketReader<'a>(pub std::collections::VecDeque<&'a [u8]>);

impl AsyncRead for PacketReader<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if let Some(packet) = self.0.pop_front() {
            let (head, tail) = packet.split_at(packet.len().min(buffer.remaining()));
            buffer.put_slice(head);
            if !tail.is_empty() {
                self.0.push_front(tail);
            }
        }
        Poll::Ready(Ok(()))
    }
}
