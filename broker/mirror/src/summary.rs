//! Digests of files. A digest is a hash chain over the valid records, so that it can be extended
//! as the file grows, and then over the remaining bytes.

use std::io;

use nsq_log::{File, Position, Record};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

/// The size of a read. The bytes after the valid records are hashed in blocks of this size, so it is
/// part of the protocol.
const BLOCK_BYTES: u64 = 256 << 10;

/// A record's header, which contains its position and its CRC.
type RecordHeader = [u8; 16];

/// Describes a prefix of a file that consists of valid records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Summary {
    valid_len: u64,
    digest: u128,
    last_record_offset: u64,
    last_record_header: RecordHeader,
}

impl Summary {
    /// Returns a summary whose digest is meaningless, to check the records from `offset` on.
    pub fn start_at(offset: u64) -> Self {
        Self { valid_len: offset, ..Self::default() }
    }

    /// The length of the prefix.
    pub fn valid_len(&self) -> u64 {
        self.valid_len
    }

    /// Adds the valid records that follow the prefix and end at or before `max_len`.
    pub fn extend(
        mut self,
        file: Option<&dyn File>,
        segment: u64,
        max_len: u64,
    ) -> io::Result<Self> {
        let max_len = max_len.min(u32::MAX.into());
        while self.valid_len < max_len {
            let (start, remaining_len) = (self.valid_len, max_len - self.valid_len);
            let position = Position { segment, offset: start as u32 };
            let mut bytes = read_range(file, start, remaining_len.min(BLOCK_BYTES))?;
            if let Some(size) = Record::parse_size(position, &bytes)
                && size > bytes.len()
                && size as u64 <= remaining_len
            {
                bytes = read_range(file, start, size as u64)?;
            }
            for record in Record::parse_all(position, &bytes) {
                self.add_record(&bytes[(self.valid_len - start) as usize..][..record.size()]);
            }
            if self.valid_len == start {
                break;
            }
        }
        Ok(self)
    }

    /// Returns the digest of the first `len` bytes. The prefix must have been extended up to `len`.
    pub fn compute_digest(&self, file: Option<&dyn File>, len: u64) -> io::Result<u128> {
        (self.valid_len..len).step_by(BLOCK_BYTES as usize).try_fold(
            self.digest,
            |digest, offset| {
                Ok(extend_digest(digest, &read_range(file, offset, BLOCK_BYTES.min(len - offset))?))
            },
        )
    }

    /// Whether `file` has the same last record, which shows that a stored summary describes it.
    pub fn has_same_tail(&self, file: Option<&dyn File>) -> io::Result<bool> {
        let header = read_range(file, self.last_record_offset, size_of::<RecordHeader>() as u64)?;
        Ok(header == self.last_record_header)
    }

    fn add_record(&mut self, encoded: &[u8]) {
        *self = Self {
            valid_len: self.valid_len + encoded.len() as u64,
            digest: extend_digest(self.digest, encoded),
            last_record_offset: self.valid_len,
            last_record_header: *encoded.first_chunk().expect("a record has a header"),
        };
    }
}

fn extend_digest(digest: u128, bytes: &[u8]) -> u128 {
    xxh3_128([digest, xxh3_128(bytes)].map(u128::to_le_bytes).as_flattened())
}

/// Reads up to `len` bytes at `offset`. A missing file is empty.
pub(crate) fn read_range(file: Option<&dyn File>, offset: u64, len: u64) -> io::Result<Vec<u8>> {
    let Some(file) = file else { return Ok(Vec::new()) };
    let mut bytes = vec![0; len as usize];
    let read_len = file.read_at(&mut bytes, offset)?;
    bytes.truncate(read_len);
    Ok(bytes)
}
