use crate::block::DedupKeys;
use crate::channel::DirectHandoff;
use crate::cursor_set::CursorSet;
use crate::range::ScheduledRange;
use crate::{CursorId, Nanos};

/// The memory that a batch uses, so that a stream's window bounds that too.
const BATCH_OVERHEAD_BYTES: u64 = 512;

/// A batch that has left its cursors, and that no hub has acknowledged.
#[derive(Debug)]
pub(crate) struct UnackedBatch {
    pub payload: Payload,
    /// The cursors that the messages came from.
    pub cursor_ids: Vec<CursorId>,
    /// The channels that had the messages in flight or prefetch them locally. They are valid only for the batch's
    /// first transmission, since they name subscriptions on that link.
    pub direct_handoffs: Vec<DirectHandoff>,
}

/// The contents of a batch.
#[derive(Debug)]
pub(crate) enum Payload {
    Messages(ScheduledRange),
    /// Deduplication keys for the topic's new home hub.
    Keys(DedupKeys),
}

impl UnackedBatch {
    /// The messages, unless the batch has keys.
    pub fn messages(&self) -> Option<ScheduledRange> {
        match self.payload {
            Payload::Messages(messages) => Some(messages),
            Payload::Keys(_) => None,
        }
    }

    /// Records in `cursors` that a hub has acknowledged the batch. Returns whether the caller must
    /// dispatch.
    pub fn complete(self, cursors: &mut CursorSet, now: Nanos) -> bool {
        let mut is_deliverable = false;
        for handoff in self.direct_handoffs {
            let Some(channel) = cursors.get_channel_mut(handoff.cursor_id) else { continue };
            if self.cursor_ids.contains(&handoff.cursor_id) {
                is_deliverable |= channel.complete_direct_handoff(handoff, now);
            } else {
                // The channel has been emptied.
                channel.cancel_direct_handoff(handoff);
            }
        }
        for id in self.cursor_ids {
            cursors.get_mut(id).into_iter().for_each(|queue| queue.cursor_mut().mark_dirty());
        }
        is_deliverable
    }

    /// Removes the channels with direct deliveries from the batch, and returns the messages to them.
    /// Returns whether there were any, in which case the caller must dispatch.
    pub fn revoke_direct_handoffs(&mut self, cursors: &mut CursorSet, now: Nanos) -> bool {
        let Some(ScheduledRange { range, .. }) = self.messages() else { return false };
        let has_direct_handoffs = !self.direct_handoffs.is_empty();
        for handoff in self.direct_handoffs.drain(..) {
            let Some(channel) = cursors.get_channel_mut(handoff.cursor_id) else { continue };
            if let Some(index) = self.cursor_ids.iter().position(|id| *id == handoff.cursor_id) {
                if channel.revoke_direct_handoff(handoff, range, now) {
                    self.cursor_ids.remove(index);
                }
            } else {
                // The channel has been emptied.
                channel.cancel_direct_handoff(handoff);
            }
        }
        has_direct_handoffs
    }

    /// What the batch counts against its stream's window.
    pub fn window_bytes(&self) -> u64 {
        match &self.payload {
            Payload::Messages(messages) => BATCH_OVERHEAD_BYTES + messages.range.bytes(),
            Payload::Keys(keys) => BATCH_OVERHEAD_BYTES + keys.fingerprints.len() as u64,
        }
    }
}
