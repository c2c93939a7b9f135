use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Index;
use std::sync::Arc;

use nsq_memory::MemoryBudget;

use crate::block::{Block, TargetCursors};
use crate::channel::Channel;
use crate::cursor::{Backlog, Cursor};
use crate::queue::Queue;
use crate::topic_log::TopicLog;
use crate::{CursorId, FIRST_CHANNEL_CURSOR, Nanos, TOPIC_CURSOR};

/// A topic's internal cursors and channels, by id and by name.
///
/// The internal cursors always exist, and a channel's id is never reused.
#[derive(Debug)]
pub(crate) struct CursorSet {
    queues: BTreeMap<CursorId, Queue>,
    ids_by_name: BTreeMap<String, CursorId>,
    next_id: CursorId,
    /// The channels that were removed since the last checkpoint.
    removed_ids: BTreeSet<CursorId>,
    needs_checkpoint: bool,
    needs_snapshot: bool,
    memory: Arc<MemoryBudget>,
}

impl Index<CursorId> for CursorSet {
    type Output = Queue;

    fn index(&self, id: CursorId) -> &Queue {
        &self.queues[&id]
    }
}

impl CursorSet {
    /// Creates the empty internal cursors. New channels get ids from `next_id` on.
    pub fn new(next_id: CursorId, memory: Arc<MemoryBudget>) -> Self {
        let create_internal = |id| (id, Queue::Internal(Box::new(Cursor::new(id))));
        Self {
            queues: (TOPIC_CURSOR..FIRST_CHANNEL_CURSOR).map(create_internal).collect(),
            ids_by_name: BTreeMap::new(),
            next_id: next_id.max(FIRST_CHANNEL_CURSOR),
            removed_ids: BTreeSet::new(),
            needs_checkpoint: false,
            needs_snapshot: false,
            memory,
        }
    }

    /// The id of the next channel.
    pub fn next_id(&self) -> CursorId {
        self.next_id
    }

    /// The number of channels.
    pub fn channel_count(&self) -> usize {
        self.ids_by_name.len()
    }

    /// The ids of the channels that were removed since the last checkpoint.
    pub fn removed_ids(&self) -> &BTreeSet<CursorId> {
        &self.removed_ids
    }

    /// Whether there is a change that a replay of the log would not repeat, such as a new, removed,
    /// emptied or rewound channel. It must be checkpointed before the next append.
    pub fn needs_checkpoint(&self) -> bool {
        self.needs_checkpoint
    }

    /// Whether a cursor was added, which only a snapshot may record.
    pub fn needs_snapshot(&self) -> bool {
        self.needs_snapshot
    }

    /// Whether anything has changed since [`Self::mark_saved`].
    pub fn is_dirty(&self) -> bool {
        self.needs_checkpoint || self.iter().any(|queue| queue.cursor().is_dirty())
    }

    /// Iterates over all queues in id order.
    pub fn iter(&self) -> impl Iterator<Item = &Queue> {
        self.queues.values()
    }

    /// Iterates over all queues in id order.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.queues.values_mut()
    }

    /// Iterates over the channels in id order.
    pub fn iter_channels(&self) -> impl Iterator<Item = &Channel> {
        self.iter().filter_map(Queue::as_channel)
    }

    /// Iterates over the channels in id order.
    pub fn iter_channels_mut(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.iter_mut().filter_map(Queue::as_channel_mut)
    }

    /// Iterates over the channels in name order.
    pub fn iter_channels_by_name(&self) -> impl Iterator<Item = &Channel> {
        self.ids_by_name.values().filter_map(|id| self[*id].as_channel())
    }

    /// Returns the queue with `id`.
    pub fn get(&self, id: CursorId) -> Option<&Queue> {
        self.queues.get(&id)
    }

    /// Returns the queue with `id`.
    pub fn get_mut(&mut self, id: CursorId) -> Option<&mut Queue> {
        self.queues.get_mut(&id)
    }

    /// Returns the channel with `id`.
    pub fn get_channel_mut(&mut self, id: CursorId) -> Option<&mut Channel> {
        self.get_mut(id)?.as_channel_mut()
    }

    /// Returns the internal cursor with `id`.
    pub fn get_internal_mut(&mut self, id: CursorId) -> &mut Cursor {
        self.get_mut(id).expect("internal cursors are never removed").cursor_mut()
    }

    /// Returns the id of the channel `name`.
    pub fn find_id(&self, name: &str) -> Option<CursorId> {
        self.ids_by_name.get(name).copied()
    }

    /// Returns the channel `name`.
    pub fn find_channel(&self, name: &str) -> Option<&Channel> {
        self[self.find_id(name)?].as_channel()
    }

    /// Returns the channel `name`.
    pub fn find_channel_mut(&mut self, name: &str) -> Option<&mut Channel> {
        self.get_channel_mut(self.find_id(name)?)
    }

    /// Returns the shortest encoding of the targets `ids`, which must be distinct.
    pub fn encode_targets(&self, ids: Vec<CursorId>) -> TargetCursors {
        let is_all_channels = !ids.is_empty()
            && ids.len() == self.channel_count()
            && ids.iter().all(|id| *id >= FIRST_CHANNEL_CURSOR);
        if is_all_channels { TargetCursors::AllChannels } else { TargetCursors::Only(ids) }
    }

    /// Adds `cursor` as the channel `name`, or as an internal cursor if that is `None`.
    pub fn insert(&mut self, name: Option<&str>, cursor: Cursor) {
        let id = cursor.id();
        let queue = match name {
            Some(name) => {
                self.ids_by_name.insert(name.to_owned(), id);
                Queue::Channel(Box::new(Channel::new(name, cursor, self.memory.clone())))
            }
            None => Queue::Internal(Box::new(cursor)),
        };
        if !queue.is_ephemeral() {
            (self.needs_checkpoint, self.needs_snapshot) = (true, true);
        }
        self.queues.insert(id, queue);
    }

    /// Returns the channel `name`, which is created empty if it does not exist.
    pub fn get_or_create_channel(&mut self, name: &str) -> &mut Channel {
        if self.find_id(name).is_none() {
            self.insert(Some(name), Cursor::new(self.next_id));
            self.next_id += 1;
        }
        self.find_channel_mut(name).expect("the channel exists or was just inserted")
    }

    /// Removes the channels whose names match `predicate`, and returns their ids.
    pub fn remove_channels(&mut self, predicate: impl Fn(&str) -> bool) -> Vec<CursorId> {
        let removed = self.ids_by_name.extract_if(.., |name, _| predicate(name));
        let ids: Vec<_> = removed.map(|(_, id)| id).collect();
        for id in &ids {
            self.queues.remove(id);
            self.removed_ids.insert(*id);
            self.needs_checkpoint = true;
        }
        ids
    }

    /// Adds a block that has just been written to the queues that it targets.
    pub fn accept(&mut self, block: &Block) {
        let targets = self.queues.iter_mut().filter(|(id, _)| block.header.has_target(**id));
        targets.for_each(|(_, queue)| queue.accept(block));
    }

    /// Empties the queue `id` up to `cutoff_time`. Returns false if that had been done already.
    pub fn empty(
        &mut self,
        id: CursorId,
        cutoff_time: Nanos,
        log: &mut TopicLog,
    ) -> io::Result<bool> {
        let Some(queue) =
            self.get_mut(id).filter(|queue| queue.cursor().empty_cutoff_time() < cutoff_time)
        else {
            return Ok(false);
        };
        queue.empty(cutoff_time, log)?;
        self.needs_checkpoint = true;
        Ok(true)
    }

    /// Adds the `retained` messages to the channel `id`.
    pub fn rewind(
        &mut self,
        id: CursorId,
        retained: &Backlog,
        log: &mut TopicLog,
    ) -> io::Result<()> {
        if let Some(channel) = self.get_channel_mut(id) {
            let added_count = channel.cursor_mut().rewind(retained, log)?;
            channel.metrics_mut().counters_mut().messages += added_count;
            self.needs_checkpoint = true;
        }
        Ok(())
    }

    /// Moves the topic cursor's messages to the channels that match `is_recipient`, if there are any.
    pub fn fan_out_topic_cursor(
        &mut self,
        is_recipient: impl Fn(&Channel) -> bool,
        log: &mut TopicLog,
    ) {
        const { assert!(TOPIC_CURSOR == 0, "the topic cursor must be the first queue") };
        let mut queues = self.queues.values_mut();
        let source = queues.next().map(Queue::cursor_mut);
        let Some(source) = source.filter(|source| source.waiting_count() > 0) else { return };
        let mut has_recipient = false;
        for channel in
            queues.filter_map(Queue::as_channel_mut).filter(|channel| is_recipient(channel))
        {
            channel.inherit(source, log);
            has_recipient = true;
        }
        if has_recipient {
            source.clear();
            self.needs_checkpoint = true;
        }
    }

    /// Records that a checkpoint has the current state.
    pub fn mark_saved(&mut self) {
        self.iter_mut().for_each(|queue| queue.cursor_mut().mark_saved());
        self.removed_ids.clear();
        (self.needs_checkpoint, self.needs_snapshot) = (false, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::due::Due;
    use crate::test_support::{create_log, create_memory_budget, create_range};

    #[test]
    fn recreated_channel_gets_a_new_id() {
        let mut cursors = CursorSet::new(0, create_memory_budget());
        let old_id = cursors.get_or_create_channel("work").cursor().id();
        cursors.mark_saved();
        assert_eq!(cursors.remove_channels(|_| true), [old_id]);
        assert!(cursors.needs_checkpoint() && cursors.removed_ids().contains(&old_id));
        assert_eq!(cursors.get_or_create_channel("work").cursor().id(), old_id + 1);
    }

    #[test]
    fn only_a_durable_channel_needs_a_snapshot() {
        let mut cursors = CursorSet::new(0, create_memory_budget());
        cursors.get_or_create_channel("tail#ephemeral");
        assert!(!cursors.needs_snapshot());
        cursors.get_or_create_channel("work");
        assert!(cursors.needs_snapshot());
    }

    #[test]
    fn topic_cursor_keeps_its_messages_until_a_channel_takes_them() {
        let (mut cursors, mut log) = (CursorSet::new(0, create_memory_budget()), create_log());
        cursors.get_internal_mut(TOPIC_CURSOR).schedule(Due::IMMEDIATELY, create_range(0, 2));
        let id = cursors.get_or_create_channel("work").cursor().id();
        for (is_recipient, expected_depths) in [(false, [2, 0]), (true, [0, 2])] {
            cursors.fan_out_topic_cursor(|_| is_recipient, &mut log);
            assert_eq!([TOPIC_CURSOR, id].map(|id| cursors[id].cursor().depth()), expected_depths);
        }
    }
}
