use rangemap::RangeSet;

use crate::MessageRange;

/// The ids of the dead letters that a redrive has found. A topic assigns consecutive ids, so these
/// form few ranges however many they are.
#[derive(Debug, Default)]
pub(super) struct FoundIds(RangeSet<u64>);

impl FoundIds {
    /// Whether no dead letter was found.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the dead letter `id` of the redriven channel was found.
    pub fn contains(&self, id: u64) -> bool {
        self.0.contains(&id)
    }

    /// Adds `id`. Returns false if it was found before.
    pub fn insert(&mut self, id: u64) -> bool {
        let is_new = !self.contains(id);
        self.0.insert(id..id + 1);
        is_new
    }

    /// Extends the preceding range over `messages`, which the redrive never looks up, so that the
    /// other messages of a shared topic leave no gaps.
    pub fn skip_unrelated(&mut self, messages: MessageRange) {
        if messages.count > 0 && self.contains(messages.first_id.wrapping_sub(1)) {
            self.0.insert(messages.first_id..messages.end_id());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::create_range;

    #[test]
    fn ids_between_unrelated_messages_form_one_range() {
        let mut ids = FoundIds::default();
        ids.skip_unrelated(create_range(7, 3).messages);
        assert!(ids.is_empty());
        for id in (10..1000).step_by(4) {
            assert!(ids.insert(id) && !ids.insert(id));
            ids.skip_unrelated(create_range(id + 1, 3).messages);
        }
        assert_eq!(ids.0.len(), 1);
    }
}
