//! Records which namespace owns each name, and keeps another from taking it over.

use std::collections::BTreeSet;

use nsq_settings::{Rights, is_default};
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{CatalogEntry, CatalogKey, DeclaredTopic};

/// What the catalog records about a name, from which the operator decides who may declare it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NameRecord {
    /// See [`CatalogEntry::rights`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rights: Option<Rights>,
    /// When it was first created, if it exists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_creation_time: Option<u64>,
    /// Whether it is declared, or is the orphaned channel of a deleted resource.
    #[serde(skip_serializing_if = "is_default")]
    pub was_declared: bool,
}

impl Catalog {
    /// Returns the record of the topic or channel `key`.
    pub fn get_name_record(&self, key: &CatalogKey) -> NameRecord {
        let entry = self.get(key);
        let first_creation_time = match key.is_topic() {
            // A topic exists while any of its channels does.
            true => self
                .iter_subtree(key)
                .filter_map(|(_, entry)| entry.find_first_creation_time())
                .min(),
            false => entry.and_then(CatalogEntry::find_first_creation_time),
        };
        NameRecord {
            rights: entry.and_then(CatalogEntry::rights).cloned(),
            first_creation_time,
            was_declared: entry.is_some_and(CatalogEntry::was_declared),
        }
    }

    /// Whether `key` has an owner. A dead-letter topic has one before it exists.
    pub(super) fn has_owner(&self, key: &CatalogKey) -> bool {
        self.get_owner(key).is_some()
    }

    /// Returns the keys of the topic `name` that `topic` gives to another owner without a transfer.
    /// The operator declares one only while it cannot read the catalog.
    pub(super) fn find_takeovers(&self, name: &str, topic: &DeclaredTopic) -> BTreeSet<CatalogKey> {
        let topic_key = CatalogKey::for_topic(name);
        let (Some(owner), Some(rights), false) =
            (self.get_owner(&topic_key), &topic.rights, topic.is_transferred)
        else {
            return BTreeSet::new();
        };
        let is_topic_takeover = owner != rights.owner;
        let channel_keys = topic.channels.keys().filter_map(|channel| {
            let key = CatalogKey::for_channel(name, channel);
            let has_other_owner = (self.find_owner(&key))
                .is_some_and(|owner| Some(owner) != topic.find_channel_owner(channel));
            (is_topic_takeover || has_other_owner).then_some(key)
        });
        channel_keys.chain(is_topic_takeover.then_some(topic_key)).collect()
    }

    /// Applies the rights in `topic` to the topic `name` and its channels, except to `takeovers`.
    pub(super) fn reserve_rights(
        &mut self,
        name: &str,
        topic: &DeclaredTopic,
        takeovers: &BTreeSet<CatalogKey>,
        revision: u64,
    ) {
        let Some(rights) = &topic.rights else { return };
        let mut reserve = |key: CatalogKey, rights: Option<&Rights>| {
            if key.is_valid() && !takeovers.contains(&key) {
                self.edit_entry(&key, |entry| entry.reserve(rights, revision));
            }
        };
        reserve(CatalogKey::for_topic(name), Some(rights));
        for channel in topic.channels.keys() {
            let rights = topic.channel_owners.get(channel).map(|owner| Rights::with_owner(owner));
            reserve(CatalogKey::for_channel(name, channel), rights.as_ref());
        }
    }

    /// Releases the rights of the topic `name` and its channels, unless `topic` has them.
    pub(super) fn release_rights(
        &mut self,
        name: &str,
        topic: Option<&DeclaredTopic>,
        revision: u64,
    ) {
        let is_released = |key: &CatalogKey| match (topic, &key.channel) {
            (Some(topic), Some(channel)) => !topic.channels.contains_key(channel),
            (topic, _) => topic.is_none(),
        };
        let released = (self.iter_entries(name))
            .filter(|(key, entry)| entry.is_reserved() && !entry.is_declared() && is_released(key));
        for key in Vec::from_iter(released.map(|(key, _)| key.clone())) {
            let has_messages = key.is_topic() && self.has_topic(&key.topic);
            self.edit_entry(&key, |entry| entry.release(has_messages, revision));
        }
    }

    fn get_owner(&self, key: &CatalogKey) -> Option<&str> {
        Some(&self.find_rights(key)?.owner)
    }
}
