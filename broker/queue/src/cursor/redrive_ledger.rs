use std::collections::{BTreeMap, BTreeSet, VecDeque};

use nsq_log::Position;
use serde::{Deserialize, Serialize};

use crate::{Nanos, Origin, SECOND};

/// How long a dead letter stays redrivable after it was read, unless its topic has `retention`.
const REDRIVE_WINDOW: Nanos = 7 * 24 * 3600 * SECOND;

/// Expiry times are rounded up to this, which bounds the number of [`ReadMark`]s.
const EXPIRY_RESOLUTION: Nanos = 3600 * SECOND;

/// The most dead letters that are recorded singly. Every checkpoint of the ledger stores them all.
const MAX_POSITIONS: usize = 50_000;

/// Which of a topic's retained dead letters have been redriven, and when they were read. A dead
/// letter has a block of its own, whose position identifies it.
///
/// Checkpoints store it, so the order of its fields is fixed.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct RedriveLedger {
    /// By original topic and channel, the position before which all were redriven.
    watermarks: BTreeMap<String, BTreeMap<String, Position>>,
    /// Those that were redriven or deleted singly.
    positions: BTreeSet<Position>,
    /// In ascending order.
    read_marks: VecDeque<ReadMark>,
}

/// The dead letters before `position` have been read, and expire at a wall-clock time.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct ReadMark {
    position: Position,
    expiry_time: Nanos,
}

impl RedriveLedger {
    /// Whether nothing is recorded.
    pub fn is_empty(&self) -> bool {
        self.watermarks.is_empty() && self.positions.is_empty() && self.read_marks.is_empty()
    }

    /// Whether the dead letter at `position` was redriven or deleted.
    pub fn contains(&self, position: Position, origin: &Origin) -> bool {
        position < self.get_watermark(&origin.topic, &origin.channel)
            || self.positions.contains(&position)
    }

    /// Returns the position before which all dead letters from `channel` of `topic` were redriven.
    pub fn get_watermark(&self, topic: &str, channel: &str) -> Position {
        let watermark = self.watermarks.get(topic).and_then(|channels| channels.get(channel));
        watermark.copied().unwrap_or_default()
    }

    /// Whether `count` more dead letters can be recorded singly.
    pub fn can_insert(&self, count: usize) -> bool {
        self.positions.len() + count <= MAX_POSITIONS
    }

    /// Returns the error message for a failed [`Self::can_insert`].
    pub fn describe_limit() -> String {
        format!(
            "a topic can retain at most {MAX_POSITIONS} dead letters that were deleted or redriven \
             singly; redrive all of their channel's, or try again once older ones have left it"
        )
    }

    /// Drops the single record of `position`, which a watermark covers.
    pub fn remove(&mut self, position: Position) {
        self.positions.remove(&position);
    }

    /// Records that the dead letter at `position` was redriven or deleted.
    pub fn insert(&mut self, position: Position) {
        self.positions.insert(position);
    }

    /// Records that all dead letters from `channel` of `topic` before `position` were redriven.
    pub fn raise_watermark(&mut self, topic: &str, channel: &str, position: Position) {
        let channels = self.watermarks.entry(topic.to_owned()).or_default();
        let watermark = channels.entry(channel.to_owned()).or_default();
        *watermark = position.max(*watermark);
    }

    /// The position before which dead letters are known to have been read.
    pub fn read_position(&self) -> Option<Position> {
        self.read_marks.back().map(|mark| mark.position)
    }

    /// Records that the dead letters before `position` have been read by `wall_time`.
    pub fn record_read(&mut self, position: Position, wall_time: Nanos) {
        let expiry_time = (wall_time + REDRIVE_WINDOW).next_multiple_of(EXPIRY_RESOLUTION);
        match self.read_marks.back_mut() {
            Some(last) if last.expiry_time >= expiry_time => last.position = position,
            _ => self.read_marks.push_back(ReadMark { position, expiry_time }),
        }
    }

    /// Returns the position before which dead letters have expired at `wall_time`.
    pub fn find_expired_end(&self, wall_time: Nanos) -> Option<Position> {
        let expired = self.read_marks.iter().take_while(|mark| mark.expiry_time <= wall_time);
        expired.last().map(|mark| mark.position)
    }

    /// The wall-clock time at which the next dead letters expire.
    pub fn next_expiry_time(&self) -> Option<Nanos> {
        self.read_marks.front().map(|mark| mark.expiry_time)
    }

    /// Drops the records of the dead letters before `start`.
    pub fn remove_before(&mut self, start: Position) {
        self.positions = self.positions.split_off(&start);
        self.read_marks.retain(|mark| mark.position > start);
        self.watermarks.retain(|_, channels| {
            channels.retain(|_, watermark| *watermark > start);
            !channels.is_empty()
        });
    }
}
