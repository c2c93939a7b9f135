//! Reads Go nsqd's disk queues.
//!
//! `NAME.diskqueue.meta.dat` stores the read position in the files `NAME.diskqueue.NUMBER.dat`. A
//! record consists of its size, a timestamp, the attempt count, a hexadecimal id and the body.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::Context;
use nsq_catalog::CatalogKey;
use nsq_log::{Directory, ignore_not_found};
use nsq_protocol::MessageId;
use nsq_queue::{ImportedMessage, MessageRange};
use serde::{Deserialize, Serialize};

use crate::config::MAX_SIZE_BYTES;

const HEADER_BYTES: usize = 4 + 8 + 2 + 16;

/// Returns Go nsqd's name for the queue of `key`.
pub fn format_queue_name(key: &CatalogKey) -> String {
    match &key.channel {
        Some(channel) => format!("{}:{channel}", key.topic),
        None => key.topic.clone(),
    }
}

/// The position and id of a message. The id detects a queue that was deleted and recreated.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct DiskQueuePosition {
    file: u64,
    offset: u64,
    id: u64,
}

/// The data files of every queue, by file number.
pub struct DiskQueueFiles {
    directory: Directory,
    queues: BTreeMap<CatalogKey, BTreeMap<u64, PathBuf>>,
}

impl DiskQueueFiles {
    /// Finds the queue files in `directory`.
    pub fn list(directory: &Directory) -> io::Result<Self> {
        let mut queues = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (file, _) in directory.list_entries()? {
            let Some((queue, remaining)) = file.rsplit_once(".diskqueue.") else { continue };
            if let Some(number) = remaining.strip_suffix(".dat").and_then(|text| text.parse().ok())
            {
                let key = match queue.split_once(':') {
                    Some((topic, channel)) => CatalogKey::for_channel(topic, channel),
                    None => CatalogKey::for_topic(queue),
                };
                let files = queues.entry(key).or_default();
                files.insert(number, directory.path().join(&file));
            } else if remaining.ends_with(".bad") {
                tracing::warn!("IMPORT: skipping {file:?}, which Go nsqd marked as corrupt");
            }
        }
        Ok(Self { directory: directory.clone(), queues })
    }

    /// The keys of the queues that have data files.
    pub fn queues(&self) -> impl Iterator<Item = CatalogKey> {
        self.queues.keys().cloned()
    }

    /// Opens a reader at Go nsqd's read position, or after `last_imported` if that is later. It
    /// reads to the end of the files, because the saved write position is stale if Go nsqd was
    /// killed.
    pub fn open(
        &self,
        key: &CatalogKey,
        last_imported: Option<DiskQueuePosition>,
    ) -> anyhow::Result<DiskQueueReader> {
        let files = self.queues.get(key).cloned().unwrap_or_default();
        let reader = |(first_number, offset): (u64, u64)| {
            let to_file_entry = |(&number, path): (&u64, &PathBuf)| {
                (number, path.clone(), if number == first_number { offset } else { 0 })
            };
            DiskQueueReader {
                remaining: files.range(first_number..).map(to_file_entry).collect(),
                ..DiskQueueReader::default()
            }
        };
        let start = self.read_position(key)?;
        if let Some(DiskQueuePosition { file, offset, id }) =
            last_imported.filter(|position| (position.file, position.offset) >= start)
        {
            let mut reader = reader((file, offset));
            if reader.peek_id()? == Some(id) {
                reader.read(1)?;
                return Ok(reader);
            }
        }
        Ok(reader(start))
    }

    /// Returns the file number and offset of Go nsqd's next unread message.
    fn read_position(&self, key: &CatalogKey) -> anyhow::Result<(u64, u64)> {
        let name = format!("{}.diskqueue.meta.dat", format_queue_name(key));
        let Some(meta) = ignore_not_found(std::fs::read(self.directory.path().join(&name)))
            .with_context(|| name.clone())?
        else {
            return Ok((0, 0));
        };
        let parse = || {
            let (file, offset) = str::from_utf8(&meta).ok()?.lines().nth(1)?.split_once(',')?;
            file.parse().ok().zip(offset.parse().ok())
        };
        Ok(parse().unwrap_or_else(|| {
            tracing::error!("IMPORT: {name} is corrupt, so finished messages may be redelivered");
            (0, 0)
        }))
    }
}

/// Reads one queue's messages in order.
#[derive(Default)]
pub struct DiskQueueReader {
    /// The number, path and start offset of each unopened file.
    remaining: VecDeque<(u64, PathBuf, u64)>,
    current: Option<Segment>,
    peeked: Option<(DiskQueuePosition, ImportedMessage)>,
    last: Option<DiskQueuePosition>,
}

impl DiskQueueReader {
    /// Returns the id of the next message without consuming it.
    pub fn peek_id(&mut self) -> anyhow::Result<Option<u64>> {
        while self.peeked.is_none() {
            if let Some(segment) = &mut self.current {
                self.peeked =
                    segment.read_message().with_context(|| segment.path.display().to_string())?;
                self.current.take_if(|_| self.peeked.is_none());
            } else if let Some((number, path, offset)) = self.remaining.pop_front() {
                let name = path.display().to_string();
                self.current = Some(Segment::open(number, path, offset).context(name)?);
            } else {
                break;
            }
        }
        Ok(self.peeked.as_ref().map(|(position, _)| position.id))
    }

    /// Reads messages until their total size reaches `bytes`.
    pub fn read(&mut self, bytes: usize) -> anyhow::Result<Vec<ImportedMessage>> {
        let (mut messages, mut total) = (Vec::new(), 0);
        while total < bytes
            && self.peek_id()?.is_some()
            && let Some((position, message)) = self.peeked.take()
        {
            total += HEADER_BYTES + message.body.len();
            self.last = Some(position);
            messages.push(message);
        }
        Ok(messages)
    }

    /// The position of the last message that was read.
    pub fn last_position(&self) -> Option<DiskQueuePosition> {
        self.last
    }
}

/// One open data file.
struct Segment {
    number: u64,
    path: PathBuf,
    file: BufReader<File>,
    offset: u64,
    len: u64,
}

impl Segment {
    fn open(number: u64, path: PathBuf, offset: u64) -> io::Result<Self> {
        let mut file = File::open(&path)?;
        file.seek(SeekFrom::Start(offset))?;
        Ok(Self { number, path, offset, len: file.metadata()?.len(), file: BufReader::new(file) })
    }

    /// Reads the next message. An invalid header ends the file.
    fn read_message(&mut self) -> io::Result<Option<(DiskQueuePosition, ImportedMessage)>> {
        let remaining_len = self.len.saturating_sub(self.offset);
        let mut header = [0; HEADER_BYTES];
        if remaining_len >= HEADER_BYTES as u64 {
            self.file.read_exact(&mut header)?;
        }
        let Some((message_range, size)) =
            parse_header(&header).filter(|(_, size)| *size <= remaining_len)
        else {
            if remaining_len > 0 {
                let (file, offset) = (self.path.display(), self.offset);
                tracing::error!(
                    "IMPORT: {file} is corrupt at {offset}; skipping {remaining_len} bytes"
                );
            }
            return Ok(None);
        };
        let mut body = vec![0; size as usize - HEADER_BYTES];
        self.file.read_exact(&mut body)?;
        let position = DiskQueuePosition {
            file: self.number,
            offset: self.offset,
            id: message_range.first_id,
        };
        self.offset += size;
        Ok(Some((position, ImportedMessage { range: message_range, body })))
    }
}

/// Parses a record's header, and returns it with the size of the whole record.
fn parse_header(header: &[u8; HEADER_BYTES]) -> Option<(MessageRange, u64)> {
    let (size, remaining) = header.split_first_chunk()?;
    let (timestamp, remaining) = remaining.split_first_chunk()?;
    let (attempts, id) = remaining.split_first_chunk()?;
    let message_range = MessageRange {
        // Go nsqd's ids are non-negative 64-bit signed integers.
        first_id: MessageId::from_hex(id.try_into().ok()?).filter(|id| id.0 >> 63 == 0)?.0,
        count: 1,
        attempts: u16::from_be_bytes(*attempts),
        timestamp: u64::from_be_bytes(*timestamp),
        ..MessageRange::default()
    };
    let size = 4 + u64::from(u32::from_be_bytes(*size));
    (1..=MAX_SIZE_BYTES)
        .contains(&size.saturating_sub(HEADER_BYTES as u64))
        .then_some((message_range, size))
}
