//! Injects bit flips and finds the affected messages, using the layout in `docs/architecture.md`.

use std::ops::Range;
use std::path::Path;

use fastrand::Rng;
use nsq_storage_tests::FaultyDisk;

use crate::broker::TOPIC_DIRECTORY;
use crate::model::{BODY_PREFIX, MessageNumber, parse_number};

const HEADER_LEN: usize = 16;

/// Returns the names and sizes of the topic's files whose names end with `suffix`.
pub fn list_topic_files(disk: &FaultyDisk, suffix: &str) -> Vec<(String, u64)> {
    let mut files = disk.list_file_sizes(Path::new(TOPIC_DIRECTORY));
    files.retain(|(name, _)| name.ends_with(suffix));
    files
}

/// Flips a bit in a random record of file `name` and returns the messages in that record.
///
/// `fixes_checksum` recomputes the checksum, which simulates a reader that does not verify it.
pub fn flip_random_bit(
    disk: &FaultyDisk,
    name: &str,
    fixes_checksum: bool,
    rng: &mut Rng,
) -> Vec<MessageNumber> {
    let path = Path::new(TOPIC_DIRECTORY).join(name);
    let file = disk.read_file(&path);
    let segment_number =
        name.split('.').next().and_then(|segment_number| segment_number.parse().ok()).unwrap();
    let Some(range) = rng.choice(find_records(segment_number, &file)) else { return Vec::new() };
    let mut record = file[range.clone()].to_vec();
    let starts = memchr::memmem::find_iter(&record, BODY_PREFIX);
    let numbers = starts.filter_map(|start| parse_number(&record[start..])).collect();

    let target_len = if rng.u8(..4) == 0 { HEADER_LEN } else { record.len() };
    record[rng.usize(..target_len)] ^= 1 << rng.u8(..8);
    if fixes_checksum {
        let checksum = crc32fast::hash(&record[12..]);
        record[8..12].copy_from_slice(&checksum.to_le_bytes());
    }
    tracing::info!(name, ?range, ?numbers, "flipped a bit");
    disk.corrupt(&path, range.start, &record);
    numbers
}

fn find_records(segment_number: u32, file: &[u8]) -> Vec<Range<usize>> {
    let read_u32 = |offset: usize| Some(u32::from_le_bytes(*file.get(offset..)?.first_chunk()?));
    let parse_record_at = |start: usize| {
        (read_u32(start)? == start as u32 && read_u32(start + 4)? == segment_number)
            .then_some(())?;
        let end = start + HEADER_LEN + read_u32(start + 12)? as usize;
        (crc32fast::hash(file.get(start + 12..end)?) == read_u32(start + 8)?).then_some(start..end)
    };
    (0..file.len()).filter_map(parse_record_at).collect()
}
