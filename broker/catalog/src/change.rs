//! Admin changes to the catalog, and their errors.

use serde::{Deserialize, Serialize};

use crate::CatalogKey;

/// An admin request that changes a topic or a channel.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Change {
    /// The operation to apply.
    pub action: Action,
    /// The name of the topic.
    pub topic: String,
    /// The name of the channel, or `None` to change the topic itself.
    pub channel: Option<String>,
}

impl Change {
    /// Returns the key of the topic or channel to change. As in a serialized [`CatalogKey`], an
    /// empty channel name refers to the topic.
    pub fn to_key(&self) -> CatalogKey {
        CatalogKey::new(&self.topic, self.channel.as_deref().filter(|name| !name.is_empty()))
    }
}

/// The operation of a [`Change`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Action {
    /// Creates the topic or channel, unless it exists.
    Create,
    /// Deletes the channel, or the topic and its channels.
    Delete,
    /// Discards the queued messages.
    Empty,
    /// Stops delivery.
    Pause,
    /// Resumes delivery.
    Unpause,
    /// Delivers the topic's retained messages to the channel again.
    Rewind {
        /// The earliest timestamp to deliver, in nanoseconds since the Unix epoch.
        to: u64,
    },
}

/// The reason that an admin request failed.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, thiserror::Error)]
pub enum AdminError {
    /// The topic does not exist.
    #[error("no such topic")]
    TopicNotFound,
    /// The channel does not exist.
    #[error("no such channel")]
    ChannelNotFound,
    /// The request conflicts with the desired state.
    #[error("the request conflicts with a Topic or Channel resource; change that resource instead")]
    Declared,
    /// The request is invalid, so a retry fails too.
    #[error("{0}")]
    Invalid(String),
    /// The broker cannot execute the request now, but a retry may succeed.
    #[error("{0}")]
    Unavailable(String),
}
