//! Finds the records that a follower's copy of a file has and the leader's lacks.

use std::ops::Range;

use nsq_log::{Position, Record};

/// The result of comparing two copies of a record file.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Merge {
    /// The ranges of the remote copy to write to the local one.
    pub patches: Vec<Range<usize>>,
    /// The copies share a record, so they are not different files that have the same name.
    pub is_related: bool,
}

impl Merge {
    /// Compares the copies of file number `segment`, and patches only up to `max_end`. Copies whose
    /// valid records conflict are unrelated, and have no patches.
    pub fn compute(segment: u64, local: &[u8], remote: &[u8], max_end: u64) -> Self {
        let (local_records, mut merge) = (list_records(segment, local), Self::default());
        for (range, payload_len) in list_records(segment, remote) {
            let index = local_records.partition_point(|(other, _)| other.end <= range.start);
            let is_equal = |part: Range<usize>| local.get(part.clone()) == remote.get(part);
            if local_records.get(index).is_some_and(|(other, _)| other.start < range.end) {
                if !is_equal(range) {
                    return Self::default();
                }
                merge.is_related = true;
            } else if range.end as u64 <= max_end {
                // A flipped bit leaves either the header or the payload intact.
                let payload_start = range.end - payload_len;
                merge.is_related |= is_equal(range.start..payload_start)
                    || (payload_len > 0 && is_equal(payload_start..range.end));
                match merge.patches.last_mut() {
                    Some(last) if last.end == range.start => last.end = range.end,
                    _ => merge.patches.push(range),
                }
            }
        }
        merge
    }
}

/// Returns the ranges of `bytes`, and past their end, that hold no valid record.
pub(super) fn list_invalid_ranges(segment: u64, bytes: &[u8]) -> Vec<Range<u64>> {
    let (mut ranges, mut start) = (Vec::new(), 0);
    for (record, _) in list_records(segment, bytes) {
        ranges.extend(Some(start..record.start as u64).filter(|range| !range.is_empty()));
        start = record.end as u64;
    }
    ranges.push(start..u64::MAX);
    ranges
}

/// Returns the range and the payload length of each valid record.
fn list_records(segment: u64, bytes: &[u8]) -> Vec<(Range<usize>, usize)> {
    let (mut records, mut position) = (Vec::new(), Position::start_of(segment));
    while let Some(record) = Record::find_first(position, &bytes[position.offset as usize..]) {
        position = record.end();
        records.push((
            record.position.offset as usize..position.offset as usize,
            record.payload.len(),
        ));
    }
    records
}
