//! The owners that the catalog records, and the desired state no longer has.

use std::collections::BTreeMap;

use nsq_settings::{Rights, is_default};
use serde::{Deserialize, Serialize};

use super::Catalog;

/// By topic name.
pub type RetainedOwners = BTreeMap<String, RetainedTopic>;

/// The ownership that has outlived the resources of a topic or of its channels.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct RetainedTopic {
    /// `None` unless the topic itself is retained.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rights: Option<Rights>,
    /// The namespace of each retained channel.
    #[serde(rename = "channelOwners", skip_serializing_if = "is_default")]
    pub channel_owners: BTreeMap<String, String>,
}

impl Catalog {
    /// Collects the topics and channels that have an owner, and are not in the desired state.
    pub fn collect_retained_owners(&self) -> RetainedOwners {
        let mut owners = RetainedOwners::new();
        for key in &self.retained_keys {
            let Some(owner) = self.find_owner(key) else { continue };
            let topic = owners.entry(key.topic.clone()).or_default();
            match &key.channel {
                Some(channel) => _ = topic.channel_owners.insert(channel.clone(), owner.to_owned()),
                None => topic.rights = self.find_rights(key).cloned(),
            }
        }
        owners
    }
}
