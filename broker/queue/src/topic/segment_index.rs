use std::io;

use nsq_log::Position;

use crate::topic_log::TopicLog;

/// A segment of the usual size has about this many entries.
const ENTRIES_PER_SEGMENT: u32 = 128;

/// The positions of some blocks of one segment. A segment can only be read forward and from a block's
/// start, so this lets successive pages of a backward search read it once.
#[derive(Debug, Default)]
pub(super) struct SegmentIndex {
    /// In ascending order, from the segment's start.
    positions: Vec<Position>,
    /// The blocks before this position have been read.
    end: Position,
}

impl SegmentIndex {
    /// Returns the indexed positions of the segment of `last`, up to `last`.
    pub fn collect_positions(
        &mut self,
        last: Position,
        segment_bytes: u32,
        log: &mut TopicLog,
    ) -> io::Result<Vec<Position>> {
        let start = Position::start_of(last.segment);
        if self.positions.first() != Some(&start) {
            *self = Self { positions: vec![start], end: start };
        }
        while self.end <= last
            && let Some(block) = log.read_next(self.end, Position::start_of(last.segment + 1))?
        {
            let position = block.record.position;
            let previous = self.positions.last().unwrap_or(&start);
            if position.offset - previous.offset > segment_bytes / ENTRIES_PER_SEGMENT {
                self.positions.push(position);
            }
            self.end = block.record.end();
        }
        Ok(self.positions.iter().copied().take_while(|position| *position <= last).collect())
    }
}
