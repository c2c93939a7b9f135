use serde::{Deserialize, Serialize};

/// A byte position in a sequence of numbered files. No two records ever have the same position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Position {
    /// The file's number.
    pub segment: u64,
    /// The byte offset in that file.
    pub offset: u32,
}

impl Position {
    /// Returns the first position of `segment`.
    pub fn start_of(segment: u64) -> Self {
        Self { segment, offset: 0 }
    }

    /// Returns the position that is `bytes` further in the same segment.
    pub(crate) fn advance(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u32, ..self }
    }

    /// Encodes the position as the first 8 bytes of a record header.
    pub(crate) fn to_le_bytes(self) -> [u8; 8] {
        (self.segment << 32 | u64::from(self.offset)).to_le_bytes()
    }
}
