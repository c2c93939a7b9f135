use std::io;

use nsq_settings::Pointer;

use super::selector::SelectContext;
use crate::cursor::Cursor;
use crate::{Nanos, SECOND};

/// How long deliveries wait for an existing backlog to be classified. After that, the highest
/// priority that is known goes first, so that a very large backlog does not stop the channel.
const CLASSIFICATION_TIMEOUT: Nanos = 10 * SECOND;

/// Applies a channel's `priority` setting to its cursor.
#[derive(Debug, Default)]
pub(super) struct Prioritizer {
    key: Option<Pointer>,
    /// Until when deliveries wait, while the cursor has an unclassified backlog.
    classification_deadline: Option<Nanos>,
    has_read_error: bool,
}

impl Prioritizer {
    /// Sets the location of the priority in a body, for the queued messages too.
    pub fn set_key(&mut self, key: Option<Pointer>, cursor: &mut Cursor) {
        cursor.apply_priority_key(key.as_ref());
        self.key = key;
    }

    /// Whether the channel has the setting.
    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Whether nothing may be delivered until more messages are classified.
    #[inline]
    pub fn is_waiting(&self, cursor: &Cursor, now: Nanos) -> bool {
        // Without a sequencer or a priority queue, the last ordered message has just been finished.
        self.key.is_some()
            && ((cursor.sequencer().is_none() && cursor.priority_queue().is_none())
                || self.classification_deadline.is_some_and(|deadline| now < deadline))
    }

    /// Whether due messages could be classified at once. After a read error, that must wait.
    pub fn can_promote_due(&self, cursor: &Cursor) -> bool {
        !self.has_read_error && cursor.can_promote_due()
    }

    /// Classifies some of the backlog, and of the due messages if `includes_due` is set. Returns
    /// whether more remain.
    #[inline]
    pub fn classify_messages(
        &mut self,
        includes_due: bool,
        context: &mut SelectContext,
    ) -> io::Result<bool> {
        let SelectContext { cursor, log, metrics, now, .. } = context;
        // A read error must not stop the delivery of what is classified.
        let deadline = self.classification_deadline.take();
        if self.key.is_none() && cursor.priority_queue().is_none() {
            return Ok(false);
        }
        if self.key.is_some() && !cursor.has_priority_key() {
            cursor.apply_priority_key(self.key.as_ref());
        }
        cursor.remove_drained_priority_queue();
        self.has_read_error = true;
        cursor.classify_backlog(log)?;
        if includes_due {
            cursor.promote_due_to_priority_queue(log)?;
        }
        self.has_read_error = false;
        metrics.counters_mut().invalid_priority += cursor.take_invalid_priority_count();
        let has_more =
            cursor.has_unclassified_backlog() || (includes_due && cursor.can_promote_due());
        if cursor.has_unclassified_backlog() {
            self.classification_deadline =
                deadline.or(Some(now.monotonic + CLASSIFICATION_TIMEOUT));
        }
        Ok(has_more)
    }
}
