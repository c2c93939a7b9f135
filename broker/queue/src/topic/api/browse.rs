//! Reads messages without consuming them.

use std::collections::VecDeque;
use std::io;
use std::ops::{ControlFlow, Range};

use nsq_log::Position;
use nsq_peer::MessageState;

use crate::topic::search::{FoundMessage, QueueEntry};
use crate::{Nanos, Now, Origin, PageToken, SearchQuery, Topic};

/// A page ends once its bodies reach this size.
const MAX_PAGE_BYTES: usize = 4 << 20;

/// A message that a search has found.
#[derive(Debug)]
pub struct SearchMatch {
    /// Its position in the log.
    pub token: PageToken,
    /// The message id.
    pub id: u64,
    /// The time of the publish.
    pub timestamp: Nanos,
    /// The highest number of attempts in any searched channel.
    pub attempts: u16,
    /// The least of its states in the searched channels.
    pub state: MessageState,
    /// The wall-clock time at which it is due, if `state` is deferred.
    pub due_time: Option<Nanos>,
    /// Whether an ordered channel holds later messages back until this one is finished.
    pub is_blocking: bool,
    /// Where it failed, if it is a dead letter.
    pub origin: Option<Origin>,
    /// The body.
    pub body: Vec<u8>,
}

impl SearchQuery {
    /// Whether `page` has reached the limit on its messages or its size.
    pub fn is_page_full(&self, page: &[SearchMatch]) -> bool {
        page.len() >= self.limit
            || page.iter().map(|found| found.body.len()).sum::<usize>() >= MAX_PAGE_BYTES
    }
}

impl SearchMatch {
    fn new(FoundMessage { token, header, body, entries }: FoundMessage, now: Now) -> Self {
        let get_state = |entry: &QueueEntry| entry.holder.get_state(now);
        let state = entries.iter().map(get_state).fold(MessageState::Retained, Ord::min);
        let delays = (entries.iter())
            .filter(|entry| state == MessageState::Deferred && get_state(entry) == state)
            .filter_map(|entry| Some(entry.holder.due()?.to_delay(now.monotonic)));
        Self {
            token,
            id: entries[0].range.messages.first_id,
            timestamp: header.messages.timestamp,
            attempts: entries.iter().map(|entry| entry.range.messages.attempts).fold(0, Ord::max),
            state,
            due_time: delays.min().map(|delay| now.wall.saturating_add(delay)),
            is_blocking: entries.iter().any(|entry| entry.is_outstanding),
            origin: header.origin.as_deref().cloned(),
            body: body.to_vec(),
        }
    }
}

impl Topic {
    /// Adds the matches from `start` on to `page`, from at most one segment. Returns where to
    /// continue, or `None` at the end of the log.
    pub fn browse(
        &mut self,
        query: &SearchQuery,
        start: PageToken,
        page: &mut Vec<SearchMatch>,
        now: Now,
    ) -> io::Result<Option<PageToken>> {
        self.search_segment(query, start, now, |message| {
            if query.is_page_full(page) {
                return ControlFlow::Break(());
            }
            page.push(SearchMatch::new(message, now));
            ControlFlow::Continue(())
        })
    }

    /// Like [`Self::browse`], but from `start` towards the beginning of the log.
    pub fn browse_backward(
        &mut self,
        query: &SearchQuery,
        start: PageToken,
        page: &mut Vec<SearchMatch>,
        now: Now,
    ) -> io::Result<Option<PageToken>> {
        let Some(segment) = self.find_segment_up_to(start.block.segment) else { return Ok(None) };
        let last = start.min(create_last_token(segment));
        let positions = self.segment_index.get_or_insert_default().collect_positions(
            last.block,
            self.config.segment_bytes,
            &mut self.log,
        )?;
        // Each search has a fixed cost, so each covers twice as much of the segment as the last.
        let (mut remaining_count, mut step) = (positions.len(), 1);
        let mut end = Position { offset: last.block.offset.saturating_add(1), ..last.block };
        while remaining_count > 0 {
            (remaining_count, step) = (remaining_count.saturating_sub(step), 2 * step);
            let blocks = positions[remaining_count]..end;
            end = blocks.start;
            for found in self.find_last_matches(query, blocks, last, now)?.into_iter().rev() {
                if query.is_page_full(page) {
                    return Ok(Some(found.token));
                }
                page.push(found);
            }
        }
        let previous = segment.checked_sub(1).and_then(|number| self.find_segment_up_to(number));
        Ok(previous.map(create_last_token))
    }

    /// Returns the last matches in `blocks` up to `last`: a page, and one more that starts the next.
    fn find_last_matches(
        &mut self,
        query: &SearchQuery,
        blocks: Range<Position>,
        last: PageToken,
        now: Now,
    ) -> io::Result<VecDeque<SearchMatch>> {
        let mut matches = VecDeque::new();
        let mut next_token = Some(PageToken { block: blocks.start, index: 0 });
        while let Some(token) = next_token.filter(|token| *token <= last) {
            next_token = self.search_segment_before(query, token, blocks.end, now, |message| {
                if message.token > last {
                    return ControlFlow::Break(());
                }
                if matches.len() > query.limit {
                    matches.pop_front();
                }
                matches.push_back(SearchMatch::new(message, now));
                ControlFlow::Continue(())
            })?;
        }
        Ok(matches)
    }

    /// Returns the highest segment number of the log that is at most `max_number`.
    fn find_segment_up_to(&self, max_number: u64) -> Option<u64> {
        let sealed = self.log.storage().sealed_segments().map(|(number, _)| number);
        sealed.chain([self.log.end().segment]).rfind(|number| *number <= max_number)
    }
}

/// Creates a token that follows every message of `segment`.
fn create_last_token(segment: u64) -> PageToken {
    PageToken { block: Position { segment, offset: u32::MAX }, index: u16::MAX }
}
