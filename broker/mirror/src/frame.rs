//! The encoding of a session's frames, and of the mirror's own files.
//!
//! A frame is its length (4 bytes), a CRC-32 (4), a header in postcard's encoding, and raw data.

use std::io;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const PREFIX_LEN: usize = 8;

/// Fits the prefix and the header of a write, a mark or an ack.
const USUAL_HEAD_LEN: usize = 48;

/// Exceeds any manifest and any segment. A buffer grows only with the bytes that arrive.
pub(crate) const MAX_FRAME_LEN: usize = 1 << 30;

/// Identifies a file across renames, within one process.
pub type FileId = u64;

/// A mutation of the leader's files.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Operation {
    CreateDirectory {
        path: Arc<str>,
    },
    RemoveDirectory {
        path: Arc<str>,
    },
    CreateFile {
        id: FileId,
        path: Arc<str>,
    },
    /// Writes the frame's data.
    Write {
        id: FileId,
        offset: u64,
    },
    Truncate {
        id: FileId,
        len: u64,
    },
    /// Renames a file within its directory, over the file `replaced_id` if there is one.
    Rename {
        id: FileId,
        path: Arc<str>,
        replaced_id: Option<FileId>,
    },
    RemoveFile {
        id: FileId,
    },
    /// Extends a file with zeros, from the offset `start` to `end`.
    Preallocate {
        id: FileId,
        start: u64,
        end: u64,
    },
}

/// A point in the stream of operations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct StreamPosition {
    /// The sequence number of the last operation.
    pub sequence: u64,
    /// The total size of the operations so far.
    pub byte_count: u64,
}

/// The leader's tree at the start of a session.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Listing {
    pub directories: Vec<Arc<str>>,
    pub files: Vec<(FileId, Arc<str>)>,
    pub total_bytes: u64,
}

/// The header of a frame from the leader.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum LeaderFrame {
    #[default]
    Heartbeat,
    /// Starts the reconciliation. The follower keeps its files at the listed paths.
    Begin {
        listing: Listing,
        is_protected: bool,
    },
    Apply(Operation),
    /// Requests an ack: at once, or with `is_commit` after an fsync. The first one ends the
    /// reconciliation.
    Mark {
        position: StreamPosition,
        is_commit: bool,
    },
    /// Requests [`FollowerFrame::Contents`] for a repair of the leader's file `id`.
    Fetch {
        id: FileId,
        path: Arc<str>,
    },
}

/// One of a follower's files at the start of a session.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct ManifestEntry {
    pub path: Arc<str>,
    pub len: u64,
    /// The length of the leading valid records.
    pub valid_len: u64,
    /// `None` if the file must be sent again, whatever it contains.
    pub digest: Option<u128>,
}

/// The header of a frame from a follower.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum FollowerFrame {
    #[default]
    Heartbeat,
    Manifest(Vec<ManifestEntry>),
    Ack {
        written: StreamPosition,
        durable_sequence: u64,
        /// The usage of the hub's quota by all of its shards, including the operations to `written`.
        used_bytes: u64,
        limit_bytes: u64,
    },
    /// The frame's data is the requested file. It is empty if the file is missing.
    Contents {
        id: FileId,
    },
    /// The replica does not fit, and the session ends.
    StorageFull {
        message: String,
    },
}

/// Returns the part of a frame that precedes `data`, so that the data need not be copied.
pub fn encode_frame_head(header: &impl Serialize, data: &[u8]) -> Vec<u8> {
    let mut head = Vec::with_capacity(USUAL_HEAD_LEN);
    head.extend_from_slice(&[0; PREFIX_LEN]);
    postcard::to_extend(header, &mut head).expect("a header has no sequence of unknown length");
    let (prefix, header) = head.split_at_mut(PREFIX_LEN);
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(header);
    hasher.update(data);
    prefix[..4].copy_from_slice(&((header.len() + data.len()) as u32).to_le_bytes());
    prefix[4..].copy_from_slice(&hasher.finalize().to_le_bytes());
    head
}

/// Removes the first frame from `input`, and returns its header and data. Returns `None` if the
/// frame is incomplete.
pub fn decode_frame<T: DeserializeOwned>(input: &mut BytesMut) -> io::Result<Option<(T, Bytes)>> {
    let Some(mut prefix) = input.get(..PREFIX_LEN) else { return Ok(None) };
    let (len, expected_checksum) = (prefix.get_u32_le() as usize, prefix.get_u32_le());
    if len > MAX_FRAME_LEN {
        return Err(create_frame_error(format!("length {len} exceeds {MAX_FRAME_LEN} bytes")));
    }
    if input.len() < PREFIX_LEN + len {
        return Ok(None);
    }
    input.advance(PREFIX_LEN);
    let body = input.split_to(len).freeze();
    let checksum = crc32fast::hash(&body);
    if checksum != expected_checksum {
        return Err(create_frame_error(format!(
            "CRC {checksum:x}, expected {expected_checksum:x}"
        )));
    }
    let (header, data) = postcard::take_from_bytes(&body).map_err(create_frame_error)?;
    Ok(Some((header, body.slice_ref(data))))
}

/// Returns how many bytes the first frame of `input` lacks, or 0 if its length has not arrived.
pub(crate) fn count_missing_bytes(input: &[u8]) -> usize {
    let len = input.first_chunk().map_or(0, |len| PREFIX_LEN + u32::from_le_bytes(*len) as usize);
    len.saturating_sub(input.len())
}

/// Encodes `value` as the contents of a file.
pub fn encode_file(value: &impl Serialize) -> Vec<u8> {
    encode_frame_head(value, &[])
}

/// Decodes what [`encode_file`] returned. Returns `None` if `bytes` are corrupt.
pub fn decode_file<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    decode_frame(&mut bytes.into()).ok()?.map(|(value, _)| value)
}

/// Returns the error for a frame that is malformed, or that the protocol does not allow here.
pub(crate) fn create_frame_error(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("invalid replication frame: {cause}"))
}
