//! Finds the messages in the log that the last checkpoint does not account for.

use std::collections::BTreeMap;
use std::io;

use nsq_log::Position;

use crate::block::{Block, TargetCursors};
use crate::channel::Channel;
use crate::clock_shift::ClockShift;
use crate::cursor::{Cursor, CursorState};
use crate::due::Due;
use crate::range::ScheduledRange;
use crate::topic_log::TopicLog;
use crate::{CursorId, MessageRange, TOPIC_CURSOR};

/// Messages that may target a channel that the checkpoint lacks. A power failure can undo the
/// creation of a channel, and yet keep the blocks that were written after it.
#[derive(Debug, Default)]
pub(super) struct UnclaimedMessages(Vec<ScheduledRange>);

impl UnclaimedMessages {
    /// Scans the log from `position` for blocks that may target a cursor from `next_cursor_id` on.
    /// `clock_shift` is applied to their due times.
    pub fn scan(
        log: &mut TopicLog,
        mut position: Position,
        next_cursor_id: CursorId,
        clock_shift: ClockShift,
    ) -> io::Result<Self> {
        let (end, mut found) = (log.end(), Vec::new());
        while let Some(block) = log.read_next(position, end)? {
            position = block.record.end();
            let may_have_unknown_target = match &block.header.targets {
                TargetCursors::AllChannels => true,
                TargetCursors::Only(ids) => ids.iter().any(|id| *id >= next_cursor_id),
            };
            if may_have_unknown_target && block.header.messages.count > 0 {
                let due = get_recovered_due(&block).shift(clock_shift);
                found.push(ScheduledRange { due, range: block.to_range() });
            }
        }
        Ok(Self(found))
    }

    /// Gives a new `channel` the messages that were published since its creation. A topic's only
    /// channel gets older ones too.
    pub fn copy_to(&self, channel: &mut Channel, is_only_channel: bool, log: &mut TopicLog) {
        if !channel.is_ephemeral() {
            let start_time = if is_only_channel { 0 } else { channel.cursor().creation_time() };
            let messages =
                self.0.iter().copied().filter(|entry| entry.range.timestamp() >= start_time);
            channel.inherit(&Cursor::restore(TOPIC_CURSOR, CursorState::default(), messages), log);
        }
    }
}

/// Adds all messages of a log without a checkpoint to `cursor`, since their cursors are unknown.
pub(super) fn recover_from_log(log: &mut TopicLog, cursor: &mut Cursor) -> io::Result<()> {
    let (mut position, end) = (Position::default(), log.end());
    let mut recovered = BTreeMap::<u64, MessageRange>::new();
    while let Some(block) = log.read_next(position, end)? {
        position = block.record.end();
        let (messages, due, mut range) =
            (block.header.messages, get_recovered_due(&block), block.to_range());
        let is_recovered =
            |id| recovered.range(..=id).next_back().is_some_and(|(_, found)| found.contains(id));
        if messages.count == 0 {
            continue;
        } else if !block.header.targets.is_empty() {
            cursor.schedule(due, range);
        } else if is_recovered(messages.first_id) {
            continue;
        } else {
            // A compacted copy whose original was freed. Its finished messages have empty bodies.
            for body in block.bodies {
                let message = range.take_front(1);
                if !body.is_empty() {
                    cursor.schedule(due, message);
                }
            }
        }
        recovered.insert(messages.first_id, messages);
        log.record_timestamp(messages.timestamp);
    }
    if !recovered.is_empty() {
        let messages = cursor.waiting_count();
        tracing::error!(
            messages,
            "a topic has lost its checkpoint; its channels receive its entire log again"
        );
    }
    Ok(())
}

/// A dead letter becomes due, since its channel is unknown.
fn get_recovered_due(block: &Block) -> Due {
    block.header.due.filter(|due| *due != Due::DeadLetter).unwrap_or(Due::IMMEDIATELY)
}
