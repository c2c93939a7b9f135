//! Snappy's framing format. The `snap` crate has it only for blocking streams.

use std::io;

use snap::raw::{Decoder, Encoder, decompress_len, max_compress_len};

use super::{BLOCK_BYTES, Codec, make_corruption_error};

const COMPRESSED: u8 = 0x00;
const UNCOMPRESSED: u8 = 0x01;
const FIRST_SKIPPABLE: u8 = 0x80;
const LAST_SKIPPABLE: u8 = 0xfe;
const STREAM_IDENTIFIER: &[u8] = b"\xff\x06\0\0sNaPpY";

/// The size of a chunk's type, length and checksum fields.
const HEADER_BYTES: usize = 8;

/// pynsq closes its connection if a read completes no chunk. At this size, a chunk ends in every
/// TLS record.
const CHUNK_BYTES: usize = (16 << 10) - HEADER_BYTES;

/// The snappy codec of one connection.
pub struct Snappy {
    encoder: Encoder,
    has_sent_identifier: bool,
    has_received_identifier: bool,
}

impl Snappy {
    /// Creates a codec at the start of a stream.
    pub fn new() -> Self {
        Self { encoder: Encoder::new(), has_sent_identifier: false, has_received_identifier: false }
    }

    fn encode_chunk(&mut self, block: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        let (start, data) = (out.len(), out.len() + HEADER_BYTES);
        out.resize(data + max_compress_len(block.len()), 0);
        let (mut chunk_type, mut len) =
            (COMPRESSED, self.encoder.compress(block, &mut out[data..])?);
        if len >= block.len() {
            (chunk_type, len) = (UNCOMPRESSED, block.len());
            out[data..][..len].copy_from_slice(block);
        }
        out.truncate(data + len);
        let type_and_len = (len as u32 + 4) << 8 | u32::from(chunk_type);
        out[start..][..4].copy_from_slice(&type_and_len.to_le_bytes());
        out[start + 4..data].copy_from_slice(&compute_checksum(block));
        Ok(())
    }
}

impl Codec for Snappy {
    fn encode(&mut self, block: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        if !std::mem::replace(&mut self.has_sent_identifier, true) {
            out.extend_from_slice(STREAM_IDENTIFIER);
        }
        block.chunks(CHUNK_BYTES).try_for_each(|part| self.encode_chunk(part, out))
    }

    fn decode(&mut self, input: &[u8], out: &mut Vec<u8>) -> io::Result<usize> {
        let Some(header) = input.first_chunk() else { return Ok(0) };
        let (chunk_type, len) = (header[0], (u32::from_le_bytes(*header) >> 8) as usize);
        if !self.has_received_identifier && chunk_type != STREAM_IDENTIFIER[0] {
            return Err(make_corruption_error("the snappy stream identifier is missing"));
        }
        if len > 4 + max_compress_len(BLOCK_BYTES) {
            return Err(make_corruption_error(format!(
                "snappy chunk length {len} exceeds the format's limit"
            )));
        }
        let Some(chunk) = input.get(..4 + len) else { return Ok(0) };
        match chunk_type {
            COMPRESSED | UNCOMPRESSED => decode_chunk(chunk_type, &chunk[4..], out)?,
            // pynsq repeats the stream identifier before every command.
            _ if chunk == STREAM_IDENTIFIER => self.has_received_identifier = true,
            FIRST_SKIPPABLE..=LAST_SKIPPABLE => {}
            _ => {
                return Err(make_corruption_error(format!(
                    "invalid snappy chunk type {chunk_type}"
                )));
            }
        }
        Ok(chunk.len())
    }
}

fn decode_chunk(chunk_type: u8, chunk: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let (expected, data) = chunk
        .split_first_chunk()
        .ok_or_else(|| make_corruption_error("snappy chunk is too short for its checksum"))?;
    let len = if chunk_type == COMPRESSED {
        decompress_len(data).map_err(make_corruption_error)?
    } else {
        data.len()
    };
    if len > BLOCK_BYTES {
        return Err(make_corruption_error(format!(
            "snappy chunk decompresses to {len} bytes, above {BLOCK_BYTES}"
        )));
    }
    if chunk_type == COMPRESSED {
        out.resize(len, 0);
        Decoder::new().decompress(data, out).map_err(make_corruption_error)?;
    } else {
        out.extend_from_slice(data);
    }
    (compute_checksum(out) == *expected)
        .ok_or_else(|| make_corruption_error("snappy checksum mismatch"))
}

fn compute_checksum(block: &[u8]) -> [u8; 4] {
    crc32c::crc32c(block).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
