//! The methods of [`PriorityQueue`] that add messages.

use std::io;

use nsq_protocol::Bodies;
use nsq_settings::{PRIORITY_COUNT, Pointer};

use super::classification::{PriorityClass, parse_priority};
use super::{Partition, PriorityQueue};
use crate::CursorId;
use crate::block::Block;
use crate::cursor::{Backlog, IndexSet, Selection};
use crate::range::StoredRange;
use crate::topic_log::TopicLog;

/// Messages that have been classified by this many keys keep their last priority when the key
/// changes again. Each key can multiply the number of partitions by ten.
const MAX_KEY_COUNT: usize = 3;

impl PriorityQueue {
    /// Whether messages wait to be classified by a new key.
    pub fn has_stale_partition(&self) -> bool {
        self.partitions.iter().any(|partition| partition.is_stale && partition.backlog.count() > 0)
    }

    /// Returns the number of messages with an invalid priority that were added since the last call.
    pub fn take_invalid_count(&mut self) -> u64 {
        std::mem::take(&mut self.invalid_count)
    }

    /// Replaces the key. Without one, the messages keep their priorities.
    pub fn set_key(&mut self, key: Option<&Pointer>) {
        self.key = key.cloned();
        self.partitions.retain(|partition| partition.backlog.count() > 0);
        for partition in &mut self.partitions {
            let class = partition.backlog.selection();
            let priority = key.and_then(|key| class.find_priority(key));
            partition.is_stale =
                key.is_some() && priority.is_none() && class.key_count() < MAX_KEY_COUNT;
            partition.priority = priority.unwrap_or(partition.priority);
        }
        self.record_gap();
    }

    /// Records that the next messages to be added may follow some that were removed.
    pub fn record_gap(&mut self) {
        self.partitions.iter_mut().for_each(|partition| partition.has_gap = true);
    }

    /// Adds a block that has just been written for the cursor `target_id`.
    pub fn push(&mut self, target_id: CursorId, block: &Block) {
        let indexes = (0..block.header.messages.count).into();
        self.push_selected(&PriorityClass::default(), target_id, block, indexes);
    }

    /// Classifies the first block of a stale partition, or else of `backlog`.
    pub fn classify_next_block(
        &mut self,
        backlog: &mut Backlog,
        log: &mut TopicLog,
    ) -> io::Result<()> {
        let is_source = |partition: &Partition| partition.is_stale && partition.backlog.count() > 0;
        let Some(index) = self.partitions.iter().position(is_source) else {
            return self.classify_first_block(backlog, &PriorityClass::default(), log);
        };
        // Partitions are only appended meanwhile, so `index` stays valid.
        let placeholder = Backlog::new(PriorityClass::default());
        let mut source = std::mem::replace(&mut self.partitions[index].backlog, placeholder);
        let class = source.selection().clone();
        let result = self.classify_first_block(&mut source, &class, log);
        self.partitions[index].backlog = source;
        result
    }

    /// Adds messages from the delay queue. `bodies` is `None` if they are lost, which their delivery
    /// reports. `is_new` says that they have not been classified before.
    pub fn push_due(&mut self, mut range: StoredRange, bodies: Option<Bodies>, is_new: bool) {
        let priorities = self.key.iter().flat_map(|key| {
            bodies.into_iter().flatten().map(move |body| parse_priority(key, body))
        });
        let mut priorities = priorities.peekable();
        while range.count() > 0 {
            let Some(priority) = priorities.next() else { return self.due.push(0, range) };
            let count = 1 + std::iter::from_fn(|| priorities.next_if_eq(&priority)).count() as u64;
            if is_new && priority.is_none() {
                self.invalid_count += count;
            }
            self.due.push(priority.unwrap_or_default(), range.take_front(count));
        }
    }

    fn classify_first_block(
        &mut self,
        source: &mut Backlog<impl Selection>,
        class: &PriorityClass,
        log: &mut TopicLog,
    ) -> io::Result<()> {
        // A read skips extents whose blocks are lost.
        let old_extent_count = source.extent_count();
        source.peek_head(log)?;
        if source.extent_count() < old_extent_count {
            self.record_gap();
        }
        let old_extent_count = source.extent_count();
        if let Some((target_id, block, indexes)) = source.pop_block(log)? {
            self.push_selected(class, target_id, &block, indexes);
        }
        // The blocks between two extents may have been removed.
        if source.extent_count() < old_extent_count {
            self.record_gap();
        }
        Ok(())
    }

    /// Adds the messages `indexes` of `block`, which are in `class`, to the partitions of its subclasses.
    fn push_selected(
        &mut self,
        class: &PriorityClass,
        target_id: CursorId,
        block: &Block,
        indexes: IndexSet,
    ) {
        let Some(key) = &self.key else { return };
        let is_entire_block = indexes.count_indexes() == u64::from(block.header.messages.count);
        let mut indexes_by_priority = [IndexSet::default(); PRIORITY_COUNT];
        let messages = (0..block.header.messages.count).zip(block.bodies);
        for (index, body) in messages.filter(|(index, _)| indexes.contains(*index)) {
            let priority = parse_priority(key, body);
            self.invalid_count += u64::from(priority.is_none());
            indexes_by_priority[usize::from(priority.unwrap_or_default())].insert(index);
        }
        for (priority, indexes) in (0..).zip(indexes_by_priority) {
            if indexes.find_first().is_none() {
                continue;
            }
            let is_match = |partition: &Partition| {
                partition.backlog.selection().is_subclass(class, key, priority)
            };
            let index = self.partitions.iter().position(is_match).unwrap_or_else(|| {
                let backlog = Backlog::new(class.create_subclass(key, priority));
                self.partitions.push(Partition {
                    backlog,
                    priority,
                    is_stale: false,
                    has_gap: false,
                });
                self.partitions.len() - 1
            });
            let Partition { backlog, has_gap, .. } = &mut self.partitions[index];
            if is_entire_block {
                backlog.cache_selection(block.record.position, indexes);
            }
            backlog.push_selected(target_id, block, indexes, !std::mem::take(has_gap));
        }
    }
}
