//! The admin requests that discovery forwards to brokers, and their responses.

use std::collections::BTreeMap;

use nsq_catalog::{CatalogKey, Change, NameCounts, NameRecord};
use serde::{Deserialize, Serialize};

use crate::{BrowseQuery, EditAction, EditCounts, Page, RewindPreview};

/// An administrative operation on a broker.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum AdminRequest {
    /// Changes the catalog. One hub applies the change, and catalog deltas propagate it.
    Change(Change),
    /// Moves the hub's dead letters back to their original channel: the one with `id`, or all.
    Redrive { topic: String, channel: String, id: Option<u64> },
    /// Reads messages without consuming them.
    Browse(BrowseQuery),
    /// Applies `action` to the messages that `query` selects. It requires
    /// [`crate::REPLICATION_VERSION`].
    EditMessages { action: EditAction, query: BrowseQuery },
    /// Adds length-prefixed messages to the channel `key` alone, or publishes them to the topic
    /// `key`. It requires [`crate::REPLICATION_VERSION`].
    Enqueue { key: CatalogKey, bodies_base64: String },
    /// Lists a topic's clients. Sidecars handle it too, since it exposes no more than `/stats`.
    Clients { topic: String },
    /// Reads the catalog's record of each name. It requires [`crate::REPLICATION_VERSION`].
    GetNameRecords(Vec<CatalogKey>),
    /// Counts the names that each namespace owns. It requires [`crate::REPLICATION_VERSION`].
    CountOwnedNames,
    /// Counts what a rewind to the timestamp `to` would add. It requires
    /// [`crate::REPLICATION_VERSION`].
    PreviewRewind { topic: String, channel: String, to: u64 },
}

impl AdminRequest {
    /// Names the operation, if a hub of link version 2 would misread the request or ignore part of it.
    pub fn find_version_3_operation(&self) -> Option<&'static str> {
        match self {
            Self::EditMessages { .. } => Some("edit messages"),
            Self::Enqueue { .. } => Some("enqueue messages"),
            Self::PreviewRewind { .. } => Some("count the messages of a rewind"),
            Self::Browse(BrowseQuery { state, origin, order, .. })
                if state.is_some() || origin.is_some() || order.is_some() =>
            {
                Some("browse with state, origin or order")
            }
            _ => None,
        }
    }
}

/// The result of a successful [`AdminRequest`].
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum AdminResponse {
    /// The change was applied.
    Done,
    /// The number of dead letters that were moved.
    Redriven(u64),
    Page(Page),
    Edited(EditCounts),
    Clients(Vec<ClientConnection>),
    /// In the order of the request's keys.
    NameRecords(Vec<NameRecord>),
    /// By namespace.
    OwnedNames(BTreeMap<String, NameCounts>),
    RewindPreview(RewindPreview),
}

/// A client's connection to one broker, as a consumer or a producer of one topic.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ClientConnection {
    /// `None` for a producer.
    pub channel: Option<String>,
    pub client_id: String,
    pub hostname: String,
    pub user_agent: String,
    pub address: std::net::SocketAddr,
    /// The time at which the client connected.
    pub connected: u64,
    pub tls: bool,
    /// The client's RDY count.
    pub ready: u64,
    pub in_flight: u64,
    pub finished: u64,
    pub requeued: u64,
    pub published: u64,
}
