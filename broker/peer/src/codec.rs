//! The binary encoding of data frames: postcard, in which the order of fields and variants is fixed.

use std::convert::Infallible;
use std::io;

use postcard::{DeserializerError, UnexpectedEnd};
use serde::{Deserialize, Serialize};

/// The error of decoding a data frame or its payload.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error(
        "invalid peer frame: length {len} exceeds the {max_len} bytes that the memory limit allows"
    )]
    TooLong { len: usize, max_len: usize },
    #[error("invalid peer frame: {0}")]
    Postcard(DeserializerError<UnexpectedEnd, Infallible>),
    #[error("invalid peer frame: cannot parse the catalog delta: {0}")]
    CatalogDelta(serde_json::Error),
}

impl From<DecodeError> for io::Error {
    fn from(error: DecodeError) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

/// Appends the encoding of `value` to `out`.
pub fn encode(out: &mut Vec<u8>, value: &impl Serialize) {
    // `to_extend` would copy message bodies one byte at a time.
    *out = postcard::serialize_with_flavor(value, std::mem::take(out))
        .expect("peer types have no unsized sequences");
}

/// Decodes the value at the start of `bytes`.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    postcard::from_bytes(bytes).map_err(DecodeError::Postcard)
}

/// Decodes consecutive values. Returns `None` if one is malformed.
pub fn decode_all<'a, T: Deserialize<'a>>(mut bytes: &'a [u8]) -> Option<Vec<T>> {
    let mut values = Vec::new();
    while !bytes.is_empty() {
        let value;
        (value, bytes) = postcard::take_from_bytes(bytes).ok()?;
        values.push(value);
    }
    Some(values)
}
