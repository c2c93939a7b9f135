//! The counters that a sidecar reports to a hub, because its own are lost with its pod.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The message counts of one topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Totals {
    /// The number of messages published to the topic.
    pub published: u64,
    /// The number of messages finished, by channel name.
    pub finished: BTreeMap<String, u64>,
}
