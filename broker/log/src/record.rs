//! The record format: position (8 bytes), CRC-32 (4), payload length (4) and payload.
//!
//! The position lets a reader find the next record after corrupt data. It also invalidates stale
//! records in a recycled file, because that file has a new segment number.

use crate::Position;

const HEADER_LEN: usize = 16;

/// A record that has been read from a log or a journal.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// The position of the record's header.
    pub position: Position,
    /// The bytes that were appended.
    pub payload: &'a [u8],
}

impl<'a> Record<'a> {
    /// The position that follows this record.
    pub fn end(&self) -> Position {
        self.position.advance(self.size())
    }

    /// The encoded size in bytes, including the header.
    pub fn size(&self) -> usize {
        HEADER_LEN + self.payload.len()
    }

    /// Returns the record size that the header states, if `bytes` start with a header for
    /// `position`.
    pub fn parse_size(position: Position, bytes: &[u8]) -> Option<usize> {
        let header: &[u8; HEADER_LEN] = bytes.first_chunk()?;
        let len = u32::from_le_bytes(*header.last_chunk()?);
        header.starts_with(&position.to_le_bytes()).then_some(HEADER_LEN + len as usize)
    }

    /// Parses the record at the start of `bytes`, without verifying its checksum.
    pub(crate) fn parse_unchecked(position: Position, bytes: &'a [u8]) -> Option<Self> {
        Some(Self { position, payload: bytes.get(HEADER_LEN..Self::parse_size(position, bytes)?)? })
    }

    /// Parses consecutive records from the start of `bytes`, up to the first incomplete or corrupt
    /// one.
    pub fn parse_all(mut position: Position, mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let record = Self::parse_unchecked(position, bytes)?;
            let (encoded, rest) = bytes.split_at(record.size());
            if encoded[8..12] != compute_checksum(encoded) {
                return None;
            }
            (position, bytes) = (record.end(), rest);
            Some(record)
        })
    }

    /// Returns the first valid record at any offset in `bytes`, which start at `position`.
    pub fn find_first(position: Position, bytes: &'a [u8]) -> Option<Self> {
        (0..bytes.len())
            .find_map(|offset| Self::parse_all(position.advance(offset), &bytes[offset..]).next())
    }
}

/// Returns the CRC-32 of a record's length and payload.
fn compute_checksum(encoded: &[u8]) -> [u8; 4] {
    crc32fast::hash(&encoded[12..]).to_le_bytes()
}

/// Encodes records into a write buffer.
#[derive(Debug)]
pub struct RecordWriter<'a> {
    /// The position of the buffer's first byte.
    start: Position,
    buffer: &'a mut Vec<u8>,
}

impl<'a> RecordWriter<'a> {
    /// Creates a writer that appends to `buffer`, whose first byte is at `start`.
    pub(crate) fn new(start: Position, buffer: &'a mut Vec<u8>) -> Self {
        Self { start, buffer }
    }

    /// Adds a record whose payload `write` appends to the buffer, and returns its position.
    pub fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Position {
        let start_offset = self.buffer.len();
        let position = self.start.advance(start_offset);
        self.buffer.extend_from_slice(&[0; HEADER_LEN]);
        write(self.buffer);
        let encoded = &mut self.buffer[start_offset..];
        let len = (encoded.len() - HEADER_LEN) as u32;
        encoded[..8].copy_from_slice(&position.to_le_bytes());
        encoded[12..16].copy_from_slice(&len.to_le_bytes());
        let checksum = compute_checksum(encoded);
        encoded[8..12].copy_from_slice(&checksum);
        position
    }
}
