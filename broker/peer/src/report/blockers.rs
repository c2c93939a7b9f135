//! The parts of a report that say why messages are not accepted or delivered.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::Nanos;

/// The limit at which a topic rejects publishes.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum StorageLimit {
    Disk {
        /// `None` if the reporting broker's own volume is the full one.
        follower_hub: Option<u32>,
        /// Whether the kubelet's eviction threshold determines the limit.
        is_node_disk_low: bool,
    },
    NamespaceQuota {
        namespace: String,
        used_bytes: u64,
        limit_bytes: u64,
    },
    /// The topic's `limits`, with `whenFull: Refuse`.
    TopicLimit {
        /// Whether the full queue is a channel, and not the topic's own.
        is_channel: bool,
        /// `maxSize` or `maxAge`.
        setting: String,
    },
}

/// The unfinished message that has kept its successors in an ordered channel waiting the longest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct BlockedKey {
    /// The start of the key, which is part of the body. `None` if the message has no key.
    pub key: Option<String>,
    pub message_id: u64,
    /// The time of the message's publish.
    pub timestamp: Nanos,
    /// The time of its first delivery.
    pub since: Nanos,
    /// The number of its failed deliveries.
    pub attempts: u16,
    /// When it is delivered again. `None` if it is due or in flight.
    pub due_time: Option<Nanos>,
    /// The number of messages that wait for it.
    pub waiting_count: u64,
    /// The number of other blocked keys in the channel.
    pub other_key_count: u64,
}

/// A connection that has had messages in flight for unusually long without a FIN or REQ.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct HungConsumer {
    /// From the client's IDENTIFY, as is `hostname`.
    pub client_id: String,
    pub hostname: String,
    pub address: SocketAddr,
    pub in_flight: u64,
    pub since: Nanos,
}
