use std::io;

use nsq_log::{AppendError, Log, Position, QuotaPolicy, RecordWriter};
use nsq_protocol::Bodies;

use crate::Nanos;
use crate::block::{Block, Header};
use crate::range::StoredRange;

/// A topic's log, read as blocks, and the source of its message ids.
#[derive(Debug)]
pub(crate) struct TopicLog {
    storage: Log,
    next_message_id: u64,
    newest_timestamp: Nanos,
    loss_position: Position,
    last_read: BodyOffset,
}

/// Where a message is among the bodies of its block. Bodies can only be counted from the front, so
/// the read of a later message of that block continues from here.
#[derive(Clone, Copy, Debug, Default)]
struct BodyOffset {
    block: Position,
    index: usize,
    offset: usize,
}

impl TopicLog {
    /// Wraps an open log. Message ids count up from a random start, which needs no clock and no
    /// agreement between brokers.
    pub fn new(storage: Log, newest_timestamp: Nanos, random: &mut fastrand::Rng) -> Self {
        let next_message_id = random.u64(..u64::MAX - (1 << 56));
        let (loss_position, last_read) = Default::default();
        Self { storage, next_message_id, newest_timestamp, loss_position, last_read }
    }

    /// The underlying log, for its segments and its disk state.
    pub fn storage(&self) -> &Log {
        &self.storage
    }

    /// The underlying log, to flush it, free segments and release caches.
    pub fn storage_mut(&mut self) -> &mut Log {
        &mut self.storage
    }

    /// The position up to which blocks are written.
    pub fn end(&self) -> Position {
        self.storage.end()
    }

    /// The position up to which blocks are on the disk.
    pub fn flushed(&self) -> Position {
        self.storage.flushed()
    }

    /// The id of the next message that is published.
    pub fn next_message_id(&self) -> u64 {
        self.next_message_id
    }

    /// Marks `count` ids as used.
    pub fn consume_ids(&mut self, count: u64) {
        self.next_message_id += count;
    }

    /// The newest timestamp of any message that may still be in the log.
    pub fn newest_timestamp(&self) -> Nanos {
        self.newest_timestamp
    }

    /// Raises [`Self::newest_timestamp`] to `timestamp`.
    pub fn record_timestamp(&mut self, timestamp: Nanos) {
        self.newest_timestamp = self.newest_timestamp.max(timestamp);
    }

    /// The end of the log when a read last found messages to be corrupt or missing.
    pub fn loss_position(&self) -> Position {
        self.loss_position
    }

    /// Records that a read has found messages to be corrupt or missing.
    pub fn record_loss(&mut self) {
        self.loss_position = self.end();
    }

    /// Writes the records that `fill` adds, about `bytes` in total, and returns their position.
    pub fn append(
        &mut self,
        bytes: usize,
        policy: QuotaPolicy,
        fill: impl FnOnce(&mut RecordWriter),
    ) -> Result<Position, AppendError> {
        self.storage.append(bytes, policy, fill)
    }

    /// Reads the first block that starts in `start..end`.
    pub fn read_next(&mut self, start: Position, end: Position) -> io::Result<Option<Block<'_>>> {
        if start >= end {
            return Ok(None);
        }
        let record = self.storage.read_from(start)?;
        record.filter(|record| record.position < end).map(Block::decode).transpose()
    }

    /// Reads the block at `position`. Returns `None` if it is corrupt or missing.
    pub fn read_at(&mut self, position: Position) -> io::Result<Option<Block<'_>>> {
        self.storage.read_at(position)?.map(Block::decode).transpose()
    }

    /// Reads the bodies of `range`. Returns `None` if its block is corrupt or missing.
    pub fn read_bodies(&mut self, range: &StoredRange) -> io::Result<Option<Bodies<'_>>> {
        Ok(self.read_range(range)?.map(|(_, bodies)| bodies))
    }

    /// Like [`Self::read_bodies`], but also returns the block's header.
    pub fn read_range(&mut self, range: &StoredRange) -> io::Result<Option<(Header, Bodies<'_>)>> {
        let (requested, end) = (range.messages, self.end());
        // After a power failure, the position may hold an earlier write that had failed.
        let block = self.storage.read_at(range.position())?.map(Block::decode).transpose()?;
        let Some(block) = block.filter(|block| block.header.messages.contains(requested.first_id))
        else {
            self.loss_position = end;
            return Ok(None);
        };
        let stored = block.header.messages;
        let index = (requested.first_id - stored.first_id) as usize;
        let start = Some(self.last_read)
            .filter(|last| last.block == range.position() && last.index <= index)
            .unwrap_or_default();
        let rest = Bodies(block.bodies.0.get(start.offset..).unwrap_or_default());
        let (skipped, mut bodies) = rest.split_at(index - start.index);
        let offset = start.offset + skipped.0.len();
        self.last_read = BodyOffset { block: range.position(), index, offset };
        if requested.end_id() != stored.end_id() {
            bodies = bodies.split_at(requested.count.into()).0;
        }
        Ok(Some((block.header, bodies)))
    }
}

#[cfg(test)]
mod tests {
    use crate::test_support::{append_block, create_log};

    #[test]
    fn read_bodies_returns_only_the_requested_messages() {
        let mut log = create_log();
        let mut range = append_block(&mut log, &["a", "b", "c"]).to_range();
        range.take_front(1);
        let bodies = log.read_bodies(&range.take_front(1)).unwrap().unwrap();
        assert_eq!(bodies.collect::<Vec<_>>(), [b"b"]);
    }

    #[test]
    fn messages_of_several_blocks_can_be_read_in_any_order() {
        let mut log = create_log();
        let bodies = [["a", "bb", "ccc"], ["dddd", "e", "ff"]];
        let ranges = bodies.map(|bodies| append_block(&mut log, &bodies).to_range());
        for (block, index) in [(0, 1), (0, 2), (0, 2), (0, 0), (0, 1), (1, 2), (1, 1), (0, 2)] {
            let mut range = ranges[block];
            range.take_front(index as u64);
            let actual = log.read_bodies(&range.take_front(1)).unwrap().unwrap();
            assert!(actual.eq([bodies[block][index].as_bytes()]), "{block}, {index}");
        }
    }

    #[test]
    fn block_with_other_ids_counts_as_missing() {
        let mut log = create_log();
        let mut range = append_block(&mut log, &["a"]).to_range();
        range.messages.first_id += 1;
        assert!(log.read_bodies(&range).unwrap().is_none());
    }
}
