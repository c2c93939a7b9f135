//! Compares `CompressedStream` with the blocking streams of the `snap` and `flate2` crates.

use std::io::{self, Read};

use futures::FutureExt;
use nsq_protocol::{CompressedStream, Compression};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::input::{PacketReader, split_packets, split_parts};

/// Bounds the decoded size, whatever the input's compression ratio.
const MAX_DECODED_BYTES: u64 = 300_000;

/// Checks Snappy round trips and decoding against `snap`.
pub fn check_snappy(input: &[u8]) {
    let decoder = |stream: &[u8]| read_bounded(snap::read::FrameDecoder::new(stream));
    let encoder = |uncompressed: &[u8]| read_bounded(snap::read::FrameEncoder::new(uncompressed)).0;
    check_round_trips(Compression::Snappy, input, encoder, decoder);
    check_decoding(Compression::Snappy, input, decoder);
    check_decoding(Compression::Snappy, &build_snappy_stream(input), decoder);
}

/// Checks DEFLATE round trips and decoding against `flate2`.
pub fn check_deflate(input: &[u8]) {
    let level = input.len() as u32 % 9 + 1;
    let compression = Compression::Deflate { level };
    let decoder = |stream: &[u8]| {
        let mut decoder = flate2::bufread::DeflateDecoder::new(stream);
        let (bytes, is_valid) = read_bounded(&mut decoder);
        let has_reached_limit = bytes.len() as u64 == MAX_DECODED_BYTES;
        (bytes, is_valid && (has_reached_limit || decoder.get_ref().is_empty()))
    };
    let encoder = |uncompressed: &[u8]| {
        read_bounded(flate2::read::DeflateEncoder::new(
            uncompressed,
            flate2::Compression::new(level),
        ))
        .0
    };
    check_round_trips(compression, input, encoder, decoder);
    check_decoding(compression, input, decoder);
}

/// The decoded bytes, and whether the stream is valid, ignoring truncation.
type Decoded = (Vec<u8>, bool);

fn read_bounded(decoder: impl Read) -> Decoded {
    let mut bytes = Vec::new();
    let error = decoder.take(MAX_DECODED_BYTES).read_to_end(&mut bytes).err();
    (bytes, error.is_none_or(|error| error.kind() == io::ErrorKind::UnexpectedEof))
}

fn decode(compression: Compression, packets: Vec<&[u8]>) -> Decoded {
    let mut stream =
        CompressedStream::new(PacketReader(packets.into()), compression).take(MAX_DECODED_BYTES);
    let mut bytes = Vec::new();
    let is_valid = stream.read_to_end(&mut bytes).now_or_never().unwrap().is_ok();
    (bytes, is_valid)
}

/// Compares both decoders. On an invalid stream, they may output different amounts before failing.
fn check_decoding(
    compression: Compression,
    stream: &[u8],
    reference_decoder: impl Fn(&[u8]) -> Decoded,
) {
    let (expected, is_valid) = reference_decoder(stream);
    for (bytes, is_accepted) in
        [vec![stream], split_packets(stream)].map(|packets| decode(compression, packets))
    {
        assert!(bytes.starts_with(&expected) || expected.starts_with(&bytes));
        if bytes.len().max(expected.len()) < MAX_DECODED_BYTES as usize / 2 {
            assert!(!(is_valid && is_accepted) || bytes == expected);
            let is_truncated = compression == Compression::Snappy && has_truncated_chunk(stream);
            assert!(is_accepted == is_valid || (is_truncated && bytes == expected));
        }
    }
}

/// Returns whether the last chunk is truncated. Snappy decoders may validate a chunk either at its
/// header or once it is complete.
fn has_truncated_chunk(mut stream: &[u8]) -> bool {
    while let Some(header) = stream.first_chunk() {
        let Some(rest) = stream.get(4 + (u32::from_le_bytes(*header) >> 8) as usize..) else {
            return true;
        };
        stream = rest;
    }
    false
}

/// Checks that the reference decodes all that `CompressedStream` flushed, and the reverse.
fn check_round_trips(
    compression: Compression,
    input: &[u8],
    reference_encoder: impl Fn(&[u8]) -> Vec<u8>,
    reference_decoder: impl Fn(&[u8]) -> Decoded,
) {
    // Inputs with the prefix `long` are repeated to span several blocks.
    let uncompressed =
        input.repeat(if input.starts_with(b"long") { 100_000 / input.len() } else { 1 });
    let mut stream = Vec::new();
    let mut writer = CompressedStream::new(&mut stream, compression);
    for part in split_parts(&uncompressed) {
        writer.write_all(part).now_or_never().unwrap().unwrap();
        writer.flush().now_or_never().unwrap().unwrap();
    }
    assert!(reference_decoder(&stream) == (split_parts(&uncompressed).concat(), true));
    assert!(
        decode(compression, split_packets(&reference_encoder(&uncompressed)))
            == (uncompressed, true)
    );
}

/// Builds a Snappy stream with valid checksums. Each input part is a chunk type and its data.
fn build_snappy_stream(input: &[u8]) -> Vec<u8> {
    let mut stream = b"\xff\x06\0\0sNaPpY".to_vec();
    for (chunk_type, data) in split_parts(input).into_iter().filter_map(<[u8]>::split_first) {
        let is_small = snap::raw::decompress_len(data).is_ok_and(|len| len < 1 << 20);
        let uncompressed =
            (*chunk_type == 0 && is_small).then(|| snap::raw::Decoder::new().decompress_vec(data));
        let checksum = crc32c::crc32c(uncompressed.and_then(Result::ok).as_deref().unwrap_or(data));
        stream.extend(((data.len() as u32 + 4) << 8 | u32::from(*chunk_type)).to_le_bytes());
        stream.extend(checksum.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes());
        stream.extend(data);
    }
    stream
}
