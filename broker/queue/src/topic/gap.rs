//! Removes the blocks that follow a gap in a shard's uncommitted writes.
//!
//! A power failure or corruption can destroy a block and keep later ones. If no in-sync replica has
//! the block, neither it nor they were committed. Their senders resend all of them, so keeping the
//! later ones would deliver them out of order.

use std::collections::BTreeMap;
use std::io;

use nsq_log::Position;

use crate::block::StreamSequence;
use crate::handoff::FAILED_FLUSH_MARKER;
use crate::topic_log::TopicLog;

/// Truncates `log` at its first gap after the flushed position, at which the handoff streams had
/// reached `sequences`.
pub(super) fn truncate_at_gap(log: &mut TopicLog, sequences: &[StreamSequence]) -> io::Result<()> {
    // A failed flush can leave a gap that committed blocks follow.
    if !sequences.contains(&FAILED_FLUSH_MARKER)
        && let Some(position) = find_gap(log, sequences)?
    {
        let directory = log.storage().directory().path().display();
        tracing::warn!(%directory, ?position, "discarding the uncommitted blocks after a gap");
        log.storage_mut().truncate(position)?;
    }
    Ok(())
}

fn find_gap(log: &mut TopicLog, sequences: &[StreamSequence]) -> io::Result<Option<Position>> {
    let mut last_sequences =
        BTreeMap::from_iter(sequences.iter().map(|entry| (entry.stream_id, entry.sequence)));
    let (mut position, end) = (log.flushed(), log.end());
    let first_segment = position.segment;
    while let Some(block) = log.read_next(position, end)? {
        let (start, next_position) = (block.record.position, block.record.end());
        let skips_sequence =
            block.header.sequence.is_some_and(|StreamSequence { stream_id, sequence }| {
                sequence > last_sequences.insert(stream_id, sequence).unwrap_or(0) + 1
            });
        // A missing segment may have been freed, after a later checkpoint that is lost.
        let first_expected_segment = position.segment.max(1);
        if !(first_expected_segment..start.segment)
            .all(|segment| log.storage().has_segment(segment))
        {
            break;
        }
        let segment_start = Position::start_of(start.segment);
        let expected_start = position.max(segment_start);
        if start > expected_start {
            return Ok(Some(expected_start));
        }
        // Invalid data at the end of a segment may be stale, so only a stream shows a gap there.
        if skips_sequence && start.segment > first_segment {
            return Ok(Some(segment_start));
        }
        position = next_position;
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use nsq_log::{Directory, QuotaPolicy};

    use super::*;
    use crate::block::Header;
    use crate::test_support::{SEGMENT_BYTES, encode_bodies, open_log};

    const STREAM_ID: u64 = 7;

    /// Writes the batches 1 to 9 of a stream, three to a segment. Returns their positions.
    fn write_batches(directory: &Directory) -> Vec<Position> {
        let mut log = open_log(directory);
        let body = "x".repeat(SEGMENT_BYTES as usize / 4);
        let write_batch = |sequence| {
            let sequence = Some(StreamSequence { stream_id: STREAM_ID, sequence });
            let mut payload = Vec::new();
            Header { sequence, ..Header::default() }.encode(&mut payload);
            payload.extend(encode_bodies(&[&body]));
            log.append(payload.len(), QuotaPolicy::Enforce, |records| {
                records.push(|output| output.extend(&payload));
            })
        };
        (1..=9).map(write_batch).map(Result::unwrap).collect()
    }

    fn format_segment_name(position: Position) -> String {
        format!("{:010}.log", position.segment)
    }

    fn corrupt_block(directory: &Directory, position: Position) {
        let file = directory.open(&format_segment_name(position)).unwrap();
        file.write_at(&[0xff; 8], position.offset.into()).unwrap();
    }

    /// Recovers with a checkpoint at `flushed`, and returns the sequence numbers that remain on disk.
    fn recover(directory: &Directory, flushed: Position, saved: StreamSequence) -> Vec<u64> {
        let mut log = open_log(directory);
        log.storage_mut().end_flush(flushed);
        truncate_at_gap(&mut log, &[saved]).unwrap();
        let (mut log, mut position) = (open_log(directory), Position::default());
        let read_sequence = || {
            let block = log.read_next(position, log.end()).unwrap()?;
            position = block.record.end();
            block.header.sequence.map(|entry| entry.sequence)
        };
        std::iter::from_fn(read_sequence).collect()
    }

    fn create_sequence(sequence: u64) -> StreamSequence {
        StreamSequence { stream_id: STREAM_ID, sequence }
    }

    #[test]
    fn log_ends_at_the_first_corrupt_block_after_the_flushed_position() {
        for corrupt_index in 1..9 {
            let directory = Directory::in_memory();
            let positions = write_batches(&directory);
            corrupt_block(&directory, positions[corrupt_index]);
            let expected = Vec::from_iter(1..=corrupt_index as u64);
            assert_eq!(recover(&directory, positions[1], create_sequence(1)), expected);
        }
    }

    #[test]
    fn log_ends_with_a_segment_that_has_lost_its_tail() {
        let directory = Directory::in_memory();
        let positions = write_batches(&directory);
        let file = directory.open(&format_segment_name(positions[4])).unwrap();
        file.truncate(positions[4].offset.into()).unwrap();
        assert_eq!(recover(&directory, positions[1], create_sequence(1)), [1, 2, 3, 4]);
    }

    #[test]
    fn blocks_that_may_be_committed_are_kept() {
        let directory = Directory::in_memory();
        let positions = write_batches(&directory);
        // Stale data at the end of a segment is no gap.
        let file = directory.open(&format_segment_name(positions[3])).unwrap();
        file.write_at(&[0xff; 100], file.size().unwrap()).unwrap();
        corrupt_block(&directory, positions[1]);
        let expected = [1, 3, 4, 5, 6, 7, 8, 9];
        assert_eq!(recover(&directory, positions[2], create_sequence(2)), expected);
        assert_eq!(recover(&directory, positions[0], FAILED_FLUSH_MARKER), expected);

        directory.remove(&format_segment_name(positions[3])).unwrap();
        assert_eq!(recover(&directory, positions[2], create_sequence(2)), [1, 3, 7, 8, 9]);
    }
}
