//! Imports the messages that Go NSQ has stored, in the form of a handoff.

use nsq_peer::{Handoff, HandoffBatch, HandoffCursor};
use nsq_protocol::Bodies;

use crate::{FIRST_CHANNEL_CURSOR, MessageRange, NEVER, Now, ReceiveError, TOPIC_CURSOR, Topic};

/// One message to import.
#[derive(Debug)]
pub struct ImportedMessage {
    /// The id, timestamp and attempts, which the message keeps. `count` must be 1.
    pub range: MessageRange,
    /// The body, without a length prefix.
    pub body: Vec<u8>,
}

impl Topic {
    /// Adds `messages` to `channel_name`, or else to the topic's own queue. They are numbered
    /// from `first_sequence` within `stream_id`, and numbers that were imported before are skipped.
    pub fn import(
        &mut self,
        channel_name: Option<&str>,
        stream_id: u64,
        first_sequence: u64,
        messages: &[ImportedMessage],
        now: Now,
    ) -> Result<(), ReceiveError> {
        let cursor_index = channel_name.map_or(TOPIC_CURSOR, |_| FIRST_CHANNEL_CURSOR);
        let (mut batches, mut bodies) = (Vec::new(), Vec::new());
        for ImportedMessage { range, body } in messages {
            bodies.clear();
            Bodies::push(&mut bodies, body);
            let (cursor_indexes, messages) = (vec![cursor_index], range.to_batch(&bodies));
            nsq_peer::encode(
                &mut batches,
                &HandoffBatch { cursor_indexes, messages, ..HandoffBatch::default() },
            );
        }
        // `emptied` is `NEVER`, so that an emptied channel accepts old timestamps too.
        let cursors =
            [None, None, None, channel_name].map(|name| HandoffCursor::new(name, 0, NEVER)).into();
        // A broker that forwards its messages accepts only a fallback handoff.
        let handoff =
            Handoff { stream_id, first_sequence, is_fallback: true, cursors, batches: &batches };
        self.receive_handoff(&handoff, None, now)
    }
}
