//! Finds the messages that a query selects, and the cursors that have them.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::{ControlFlow, RangeInclusive};

use nsq_log::Position;
use nsq_peer::MessageState;
use nsq_settings::Filter;

use crate::block::{Block, Header};
use crate::cursor::{DelayKey, MAX_RUN_ENTRIES, PriorityQueue, Run};
use crate::due::Due;
use crate::handoff::HandoffSender;
use crate::queue::Queue;
use crate::range::StoredRange;
use crate::topic_log::TopicLog;
use crate::{CursorId, Nanos, Now, Topic};

/// Selects messages from those that are unfinished or retained.
#[derive(Debug)]
pub struct SearchQuery {
    /// Only the messages that this channel has not finished.
    pub channel: Option<String>,
    /// Only the message with this id, or the dead letters that had it.
    pub id: Option<u64>,
    /// Only messages with a timestamp in this range.
    pub timestamps: RangeInclusive<Nanos>,
    /// Only messages whose bodies match.
    pub filter: Filter,
    /// Only messages in this state.
    pub state: Option<MessageState>,
    /// Only the dead letters that a redrive of this topic and channel returns.
    pub origin: Option<(String, String)>,
    /// The most messages on a page, or in an edit.
    pub limit: usize,
}

/// The position in the log at which a search continues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageToken {
    /// The position of the block.
    pub block: Position,
    /// The index of the message within the block.
    pub index: u16,
}

/// The part of a queue that has a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    /// The backlog, a priority's partition or the sequencer.
    Backlog,
    DelayQueue(DelayKey),
    /// A run of the delay queue.
    Spilled(Due),
    /// The due messages of a priority queue.
    Promoted,
    Consumer,
    Handoff(Due),
    Retention,
}

/// Messages as one queue has them.
#[derive(Clone, Copy, Debug)]
pub(super) struct QueueEntry {
    pub cursor_id: CursorId,
    pub holder: Holder,
    pub range: StoredRange,
    /// Whether an ordered channel holds later messages back for these.
    pub is_outstanding: bool,
}

/// One selected message.
pub(super) struct FoundMessage<'a> {
    pub token: PageToken,
    pub header: &'a Header,
    pub body: &'a [u8],
    /// There is at least one, and each has only this message.
    pub entries: Vec<QueueEntry>,
}

impl Holder {
    /// When the messages can be delivered, if they were scheduled.
    pub fn due(self) -> Option<Due> {
        match self {
            Self::DelayQueue(key) => Some(key.due()),
            Self::Spilled(due) | Self::Handoff(due) => Some(due),
            Self::Backlog | Self::Promoted | Self::Consumer | Self::Retention => None,
        }
    }

    /// Returns the state of the messages at `now`.
    pub fn get_state(self, now: Now) -> MessageState {
        match (self, self.due()) {
            (Self::Consumer, _) => MessageState::InFlight,
            (Self::Retention, _) => MessageState::Retained,
            (_, Some(Due::DeadLetter)) => MessageState::DeadLetter,
            (_, Some(Due::At(time))) if time > now.monotonic => MessageState::Deferred,
            _ => MessageState::Waiting,
        }
    }
}

impl QueueEntry {
    /// Creates the entry of messages that `queue` will read from the log.
    fn new_queued(queue: &Queue, range: StoredRange) -> Self {
        let holder = if queue.is_retention() { Holder::Retention } else { Holder::Backlog };
        Self { cursor_id: queue.id(), holder, range, is_outstanding: false }
    }

    /// Returns the part of the entry with the message `id`.
    fn select_message(mut self, id: u64) -> Option<Self> {
        self.range.messages.contains(id).then(|| {
            self.range.take_front(id - self.range.messages.first_id);
            Self { range: self.range.take_front(1), ..self }
        })
    }
}

impl SearchQuery {
    fn may_match_block(&self, header: &Header) -> bool {
        self.timestamps.contains(&header.messages.timestamp)
            && self.id.is_none_or(|id| header.messages.contains(id) || header.has_origin_id(id))
            && self.origin.as_ref().is_none_or(|(topic, channel)| {
                (header.origin.as_ref())
                    .is_some_and(|origin| (&origin.topic, &origin.channel) == (topic, channel))
            })
    }

    fn matches_message(&self, header: &Header, id: u64, body: &[u8]) -> bool {
        self.id.is_none_or(|only_id| only_id == id || header.has_origin_id(only_id))
            && self.filter.matches(body)
    }
}

/// The entries of some consecutive blocks of one segment, apart from those in backlogs.
struct BlockIndex {
    entries: BTreeMap<Position, Vec<QueueEntry>>,
    last_position: Position,
}

/// Indexes the entries of `queues` from the block at `start` to the end of its segment, or as far as
/// a bounded number of spilled ones reaches.
fn index_blocks(
    start: Position,
    queues: &[&Queue],
    sender: &HandoffSender,
    log: &mut TopicLog,
) -> io::Result<BlockIndex> {
    let runs =
        queues.iter().flat_map(|queue| queue.cursor().delay_queue().iter_runs_of(start.segment));
    let window_len = Run::estimate_window_len(runs, MAX_RUN_ENTRIES.into()).unwrap_or(u32::MAX);
    let last_position = Position { offset: start.offset.saturating_add(window_len), ..start };
    let mut entries = BTreeMap::<_, Vec<_>>::new();
    for queue in queues {
        let (cursor, cursor_id) = (queue.cursor(), queue.id());
        let delayed =
            cursor.delay_queue().iter().map(|entry| (Holder::DelayQueue(entry.key), entry.range));
        let delivered = queue.as_channel().into_iter().flat_map(|channel| channel.iter_delivered());
        let sequenced =
            cursor.sequencer().into_iter().flat_map(|sequencer| sequencer.collect_ranges());
        let promoted = cursor.priority_queue().into_iter().flat_map(PriorityQueue::iter_ranges);
        let unacked = sender.iter_unacked_of(cursor_id);
        let all = delayed
            .chain(delivered.map(|range| (Holder::Consumer, range)))
            .chain(sequenced.map(|range| (Holder::Backlog, range)))
            .chain(promoted.map(|range| (Holder::Promoted, range)))
            .chain(unacked.map(|messages| (Holder::Handoff(messages.due), messages.range)));
        let mut add_entry = |holder, range: StoredRange| {
            if (start..=last_position).contains(&range.position()) {
                let is_outstanding =
                    holder != Holder::Backlog && cursor.is_outstanding(range.messages.first_id);
                let entry = QueueEntry { cursor_id, holder, range, is_outstanding };
                entries
                    .entry(range.position())
                    .or_insert_with(|| Vec::with_capacity(1))
                    .push(entry);
            }
        };
        all.for_each(|(holder, range)| add_entry(holder, range));
        cursor.delay_queue().scan_spilled(start.segment, log, |entry| {
            add_entry(Holder::Spilled(entry.key.due()), entry.range);
        })?;
    }
    Ok(BlockIndex { entries, last_position })
}

/// Returns the entries of `block` in the backlogs of `queues`.
fn collect_queued(block: &Block, queues: &[&Queue]) -> Vec<QueueEntry> {
    let entries = queues.iter().flat_map(|queue| {
        queue.cursor().iter_queued(block).map(|range| QueueEntry::new_queued(queue, range))
    });
    entries.collect()
}

impl Topic {
    /// Passes the matches from `start` on to `visit`, from at most one segment. Returns where to
    /// continue: at the match for which `visit` breaks, or `None` at the end of the log.
    pub(super) fn search_segment(
        &mut self,
        query: &SearchQuery,
        start: PageToken,
        now: Now,
        visit: impl FnMut(FoundMessage) -> ControlFlow<()>,
    ) -> io::Result<Option<PageToken>> {
        self.search_segment_before(query, start, self.log.end(), now, visit)
    }

    /// Like [`Self::search_segment`], but only in the blocks that start before `end`.
    pub(super) fn search_segment_before(
        &mut self,
        query: &SearchQuery,
        start: PageToken,
        end: Position,
        now: Now,
        mut visit: impl FnMut(FoundMessage) -> ControlFlow<()>,
    ) -> io::Result<Option<PageToken>> {
        let aligned_start = self.log.storage_mut().align(start.block)?;
        let first_block = self.log.read_next(aligned_start, end)?;
        let Some(mut position) = first_block.map(|block| block.record.position) else {
            return Ok(None);
        };
        let segment_end = Position::start_of(position.segment + 1);
        let is_searched =
            |queue: &&Queue| query.channel.is_none() || query.channel.as_deref() == queue.name();
        let queues: Vec<_> = self.cursors.iter().filter(is_searched).collect();
        let mut lazy_index = None;

        while let Some(block) = self.log.read_next(position, segment_end.min(end))? {
            let block_position = block.record.position;
            if block.header.messages.count == 0 || !query.may_match_block(&block.header) {
                position = block.record.end();
                continue;
            }
            let Some(BlockIndex { entries: indexed_entries, last_position }) = &lazy_index else {
                // Indexing reads the log, so the next iteration reads this block again.
                lazy_index =
                    Some(index_blocks(block_position, &queues, &self.sender, &mut self.log)?);
                continue;
            };
            if block_position > *last_position {
                return Ok(Some(PageToken { block: block_position, index: 0 }));
            }
            position = block.record.end();
            let is_redriven = self.cursors.is_redriven(&block);
            let is_hidden = match query.origin {
                Some(_) if is_redriven => continue,
                Some(_) => !block.header.is_redrivable_when_read(),
                None => is_redriven && self.settings.retention.is_none(),
            };
            let start_index = if block.record.position == start.block { start.index } else { 0 };
            let queued = LazyCell::new(|| collect_queued(&block, &queues));
            let mut remaining = block.to_range();
            for (index, body) in (0..).zip(block.bodies) {
                let message = remaining.take_front(1);
                let id = message.messages.first_id;
                if index < start_index || !query.matches_message(&block.header, id, body) {
                    continue;
                }
                let indexed = indexed_entries.get(&block_position).into_iter().flatten();
                let held = indexed.chain(&*queued).filter_map(|entry| entry.select_message(id));
                let overflowed = queues.iter().filter(|queue| {
                    let sequencer = queue.cursor().sequencer();
                    sequencer.is_some_and(|sequencer| {
                        sequencer.is_overflowed(&block.header, &message, body)
                    })
                });
                let overflowed = overflowed.map(|queue| QueueEntry::new_queued(queue, message));
                let is_selected = |entry: &QueueEntry| {
                    let tombstones =
                        &self.cursors[entry.cursor_id].cursor().annotations().tombstones;
                    query.state.is_none_or(|state| state == entry.holder.get_state(now))
                        && match entry.holder {
                            Holder::Backlog => !tombstones.contains(&message),
                            Holder::Retention => !is_hidden,
                            _ => true,
                        }
                };
                let entries: Vec<_> = held.chain(overflowed).filter(is_selected).collect();
                let token = PageToken { block: block_position, index };
                if !entries.is_empty()
                    && visit(FoundMessage { token, header: &block.header, body, entries })
                        .is_break()
                {
                    return Ok(Some(token));
                }
            }
        }
        Ok((segment_end < end).then_some(PageToken { block: segment_end, index: 0 }))
    }
}
