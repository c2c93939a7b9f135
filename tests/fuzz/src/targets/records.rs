//! The input's parts form a file: those that start with an even byte become valid records, and the
//! others are copied unchanged. A log returns every valid record, and a journal returns those
//! before the first corruption.

use std::sync::Arc;

use nsq_log::{Directory, Journal, Log, Position, Quota};

use crate::input::split_parts;

/// Appends a record to segment `number`, using the layout in `docs/architecture.md`.
pub fn push_record(file: &mut Vec<u8>, number: u32, payload: &[u8]) {
    let checksummed = [&(payload.len() as u32).to_le_bytes(), payload].concat();
    file.extend(
        [file.len() as u32, number, crc32fast::hash(&checksummed)].map(u32::to_le_bytes).concat(),
    );
    file.extend(checksummed);
}

/// Writes `file` as segment `number` with the given extension.
pub fn write_segment(directory: &Directory, number: u32, extension: &str, file: &[u8]) {
    directory.replace(&format!("{number:010}.{extension}"), file).unwrap();
}

fn parse_record_at(file: &[u8], offset: usize) -> Option<&[u8]> {
    let read_u32 =
        |index: usize| Some(u32::from_le_bytes(*file.get(offset + 4 * index..)?.first_chunk()?));
    (read_u32(0)? as usize == offset && read_u32(1)? == 1).then_some(())?;
    let checksummed = file.get(offset + 12..offset + 16 + read_u32(3)? as usize)?;
    (crc32fast::hash(checksummed) == read_u32(2)?).then(|| &checksummed[4..])
}

/// Compares the records that a log and a journal read with a reference parser's.
pub fn check(input: &[u8]) {
    let mut file = Vec::new();
    for part in split_parts(input) {
        match part.first() {
            Some(byte) if byte % 2 == 1 => file.extend(part),
            _ => push_record(&mut file, 1, part),
        }
    }
    let (mut valid_records, mut valid_prefix_count, mut offset) = (Vec::new(), None, 0);
    while offset < file.len() {
        let record = parse_record_at(&file, offset);
        valid_prefix_count = valid_prefix_count.or(record.is_none().then_some(valid_records.len()));
        valid_records.extend(record);
        offset += record.map_or(1, |payload| 16 + payload.len());
    }

    // The file is either the log's active segment or was complete at the last checkpoint.
    for known_end in [Position::default(), Position::start_of(2)] {
        let directory = Directory::in_memory();
        write_segment(&directory, 1, "log", &file);
        let mut log =
            Log::open(directory, Arc::new(Quota::new(u64::MAX)), 4096, known_end).unwrap();
        let (mut actual, mut position) = (Vec::new(), Position::default());
        while let Some(record) = log.read_from(position).unwrap() {
            actual.push(record.payload.to_vec());
            position = record.end();
        }
        assert_eq!(actual, valid_records);
    }

    let (directory, mut entries) = (Directory::in_memory(), Vec::new());
    write_segment(&directory, 1, "state", &file);
    let replay = |entry: &[u8]| {
        entries.push(entry.to_vec());
        Ok(())
    };
    Journal::open(directory, 4096, replay).unwrap();
    assert_eq!(entries, valid_records[..valid_prefix_count.unwrap_or(valid_records.len())]);
}
