//! The query and the result of browsing, which reads messages without consuming them.

use nsq_settings::{Condition, is_default};
use serde::{Deserialize, Serialize};

use crate::{ClientIdentity, FailureCause};

/// The position at which a query continues: a segment number, a block's offset in that segment, and
/// a message's index in that block.
pub type PageToken = (u64, u32, u16);

/// Selects up to `limit` messages of a topic or channel, from the position `start`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct BrowseQuery {
    pub topic: String,
    pub channel: Option<String>,
    pub id: Option<u64>,
    /// `from` and `to` are the inclusive bounds of the message timestamps.
    pub from: u64,
    pub to: u64,
    pub conditions: Vec<Condition>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<MessageState>,
    /// Only the dead letters that a redrive of this topic and channel returns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<(String, String)>,
    /// If it is set, the page has [`Page::tokens`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order: Option<MessageOrder>,
    pub limit: usize,
    pub start: PageToken,
}

/// The direction in which a query reads the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MessageOrder {
    Oldest,
    Newest,
}

impl MessageOrder {
    /// The position at which the first page starts.
    pub fn first_token(self) -> PageToken {
        match self {
            Self::Oldest => (0, 0, 0),
            Self::Newest => (u64::MAX, u32::MAX, u16::MAX),
        }
    }
}

/// The state of a message in one queue. A message in several queues is shown with the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MessageState {
    /// A consumer has it, or a broker has prefetched it for one.
    InFlight,
    Waiting,
    Deferred,
    /// It is about to move to its channel's dead-letter topic.
    DeadLetter,
    /// Every channel has finished it.
    Retained,
}

/// The result of one [`BrowseQuery`].
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Page {
    pub messages: Vec<BrowsedMessage>,
    /// `None` at the end of the log. A long scan stops early, so an empty page can have a token.
    pub next: Option<PageToken>,
    /// The position of each message, from which a query continues if only part of the page is used.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tokens: Vec<PageToken>,
}

/// A message as the HTTP API shows it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct BrowsedMessage {
    pub id: String,
    pub timestamp: u64,
    pub attempts: u16,
    /// `None` from a hub of release 0.1.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<MessageState>,
    /// When a deferred message is due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deferred_until: Option<u64>,
    /// Whether an ordered channel holds later messages back until this one is finished.
    #[serde(rename = "blocking", default, skip_serializing_if = "is_default")]
    pub is_blocking: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    /// Set instead of `body` if the body is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body_base64: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<BrowsedOrigin>,
}

/// A dead letter's original topic and channel, and its id, timestamp and attempts in that channel.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct BrowsedOrigin {
    pub topic: String,
    pub channel: String,
    pub id: String,
    pub timestamp: u64,
    pub attempts: u16,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cause: FailureCause,
    /// The client of the last attempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client: Option<ClientIdentity>,
}
