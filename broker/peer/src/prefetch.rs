//! The payloads of prefetch, by which a downstream broker consumes from a hub with credit.

use serde::{Deserialize, Serialize};

use crate::{MessageBatch, Nanos, decode_all, encode};

/// Messages that a hub delivers to a downstream broker. The hub keeps them until they are settled.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct PrefetchedBatch<'a> {
    /// The messages, of which there is at least one.
    #[serde(borrow)]
    pub messages: MessageBatch<'a>,
    /// How many consecutive deliveries have ended with a client's disconnect. Only a link that
    /// supports isolation carries it.
    pub disconnect_count: u8,
}

impl<'a> PrefetchedBatch<'a> {
    /// Appends the encoded batch to `output`.
    #[inline]
    pub fn encode(&self, output: &mut Vec<u8>, supports_isolation: bool) {
        if supports_isolation { encode(output, self) } else { encode(output, &self.messages) }
    }

    /// Decodes consecutive batches. Returns `None` if one is malformed.
    pub fn decode_all(bytes: &'a [u8], supports_isolation: bool) -> Option<Vec<Self>> {
        let batches: Vec<Self> = if supports_isolation {
            decode_all(bytes)?
        } else {
            decode_all(bytes)?
                .into_iter()
                .map(|messages| Self { messages, disconnect_count: 0 })
                .collect()
        };
        batches
            .iter()
            .all(|batch| batch.messages.count > 0 && batch.messages.is_valid())
            .then_some(batches)
    }
}

/// How a delivery ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Outcome {
    /// The client sent FIN.
    Finished,
    /// The client sent REQ.
    Requeued {
        /// How long to defer the messages.
        delay: Nanos,
    },
    /// The message timeout expired.
    TimedOut,
    /// The client disconnected with only this message in flight.
    Disconnected,
    /// No client received the messages, or a broker cancelled the delivery. It counts no attempt.
    Unused,
    /// The client disconnected with several messages in flight, any of which may be the cause.
    /// It is sent only to a hub that supports isolation.
    DisconnectedWithOthers,
}

/// The outcome of messages with consecutive ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Settlement {
    /// The id of the first message.
    pub first_id: u64,
    /// The number of messages.
    pub count: u16,
    /// How their delivery ended.
    pub outcome: Outcome,
}

impl Settlement {
    /// Appends the settlement to `settlements`, or merges it into the last one if it continues that.
    #[inline]
    pub fn append_to(self, settlements: &mut Vec<Self>) {
        if let Some(last) = settlements.last_mut()
            && last.first_id.wrapping_add(last.count.into()) == self.first_id
            && last.outcome == self.outcome
            && let Some(count) = last.count.checked_add(self.count)
        {
            last.count = count;
        } else {
            settlements.push(self);
        }
    }
}

/// How much a hub may have sent since the subscription began. Unlike a balance, a cumulative total
/// does not race with the batches in transit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Credit {
    /// The number of messages.
    pub messages: u64,
    /// The size of their bodies.
    pub bytes: u64,
}

/// What a downstream broker sends to its hub.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct FlowUpdate {
    /// The outcomes since the previous update.
    pub settlements: Vec<Settlement>,
    /// The current credit.
    pub credit: Credit,
}

impl FlowUpdate {
    /// Reclassifies the disconnects of a broker without isolation support, which reports all of
    /// them as [`Outcome::Disconnected`].
    pub fn infer_shared_disconnects(&mut self) {
        let is_disconnect = |settlement: &Settlement| settlement.outcome == Outcome::Disconnected;
        let disconnects = self.settlements.iter().filter(|settlement| is_disconnect(settlement));
        if disconnects.map(|settlement| u64::from(settlement.count)).sum::<u64>() > 1 {
            for settlement in
                self.settlements.iter_mut().filter(|settlement| is_disconnect(settlement))
            {
                settlement.outcome = Outcome::DisconnectedWithOthers;
            }
        }
    }
}
