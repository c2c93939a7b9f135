//! The unit in which handoff and prefetch carry messages.

use nsq_protocol::Bodies;
use serde::{Deserialize, Serialize};

use crate::Nanos;

/// Messages with consecutive ids and the same metadata, and their bodies.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct MessageBatch<'a> {
    /// The id of the first message.
    #[serde(with = "postcard::fixint::le")]
    pub first_id: u64,
    /// The number of messages.
    pub count: u16,
    /// The number of deliveries that have ended without a FIN.
    pub attempts: u16,
    /// The time of the publish.
    #[serde(with = "postcard::fixint::le")]
    pub timestamp: Nanos,
    /// The bodies, each with a length prefix.
    #[serde(with = "serde_bytes")]
    pub bodies: &'a [u8],
}

impl MessageBatch<'_> {
    /// The most messages in a batch.
    pub const MAX_COUNT: u16 = 256;

    /// Whether `bodies` has exactly `count` bodies, and the ids are safe from overflow.
    pub(crate) fn is_valid(&self) -> bool {
        let mut bodies = Bodies(self.bodies);
        self.count <= Self::MAX_COUNT
            && self.first_id < u64::MAX - 2 * u64::from(Self::MAX_COUNT)
            && bodies.by_ref().count() == usize::from(self.count)
            && bodies.0.is_empty()
    }
}
