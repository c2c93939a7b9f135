//! The hub's side of direct delivery: which subscriptions have a handoff's messages in flight.
//!
//! Such messages get a block of their own with the due time [`Due::IMMEDIATELY`]. A backlog skips a
//! block with a due time, and a replay of the log makes it deliverable.

use std::collections::VecDeque;

use crate::block::{Block, Header};
use crate::cursor_set::CursorSet;
use crate::due::Due;
use crate::{ConsumerKey, CursorId, MessageRange, Nanos};

/// The directly delivered messages of one handoff in the order of their blocks, each with the
/// subscriptions that have them in flight.
#[derive(Debug, Default)]
pub(crate) struct DirectTargets(VecDeque<(MessageRange, Vec<ConsumerKey>)>);

impl DirectTargets {
    /// Moves the channels of the subscriptions `keys` out of `target_ids`, and returns the header of
    /// their block. Returns `None` if no key is an active subscription of a target.
    pub fn split_off(
        &mut self,
        header: &Header,
        target_ids: &mut Vec<CursorId>,
        keys: impl Iterator<Item = ConsumerKey>,
        cursors: &CursorSet,
    ) -> Option<Header> {
        let is_extracted = |key: &ConsumerKey| {
            let channel = cursors.get(key.cursor_id).and_then(|queue| queue.as_channel());
            channel.is_some_and(|channel| channel.is_active_downstream(key.slot))
                && target_ids.extract_if(.., |id| *id == key.cursor_id).count() > 0
        };
        let keys: Vec<_> = keys.filter(is_extracted).collect();
        if keys.is_empty() {
            return None;
        }
        let targets = cursors.encode_targets(keys.iter().map(|key| key.cursor_id).collect());
        self.0.push_back((header.messages, keys));
        Some(Header {
            due: Some(Due::IMMEDIATELY),
            targets,
            origin: header.origin.clone(),
            ..Header::new(header.messages)
        })
    }

    /// Whether the memory budget allows all subscriptions more messages in flight.
    pub fn has_memory(&self, cursors: &CursorSet) -> bool {
        let mut keys = self.0.iter().flat_map(|(_, keys)| keys);
        keys.all(|key| {
            cursors[key.cursor_id]
                .as_channel()
                .is_some_and(|channel| channel.has_memory_for(key.slot))
        })
    }

    /// Adds a block of the handoff to its subscriptions, or else to its cursors.
    pub fn accept(&mut self, cursors: &mut CursorSet, block: &Block, now: Nanos) {
        let is_direct = block.header.due == Some(Due::IMMEDIATELY);
        let Some((messages, keys)) = self.0.front().filter(|_| is_direct) else {
            return cursors.accept(block);
        };
        for key in keys {
            if let Some(channel) = cursors.get_channel_mut(key.cursor_id) {
                channel.accept_direct(block, key.slot, now);
            }
        }
        if block.header.messages.end_id() == messages.end_id() {
            self.0.pop_front();
        }
    }
}
