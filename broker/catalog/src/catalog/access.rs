//! The part of the catalog that access decisions depend on.

use nsq_settings::Rights;

use super::Catalog;
use crate::{CatalogEntry, CatalogKey, CreationPolicy};

impl Catalog {
    /// Returns the owner and the access lists of a topic or channel, if it has an owner.
    pub fn find_rights(&self, key: &CatalogKey) -> Option<&Rights> {
        self.get(key)?.rights()
    }

    /// Returns the namespace that declares or has declared `key`.
    pub fn find_owner(&self, key: &CatalogKey) -> Option<&str> {
        let entry = self.get(key)?;
        let find_topic_rights = || self.find_rights(&CatalogKey::for_topic(&key.topic));
        Some(
            &entry
                .rights()
                .or_else(|| entry.was_declared().then(find_topic_rights).flatten())?
                .owner,
        )
    }

    /// Whether some members may not publish or may not subscribe to `topic`.
    pub fn is_restricted(&self, topic: &str) -> bool {
        self.find_rights(&CatalogKey::for_topic(topic)).is_some_and(Rights::is_restricted)
    }

    /// Whether clients may use only the topics that are declared.
    pub fn forbids_undeclared_topics(&self) -> bool {
        self.creation_policy.forbids_undeclared_topics
    }

    /// A local number that increases whenever an access decision may have changed.
    pub fn access_version(&self) -> u64 {
        self.access_version
    }

    pub(super) fn set_creation_policy(&mut self, forbids_undeclared_topics: bool, revision: u64) {
        if forbids_undeclared_topics != self.forbids_undeclared_topics() {
            self.merge_creation_policy(CreationPolicy { revision, forbids_undeclared_topics });
        }
    }

    pub(super) fn merge_creation_policy(&mut self, received: CreationPolicy) {
        if received > self.creation_policy {
            self.creation_policy = received;
            self.sequence += 1;
            self.access_version += 1;
        }
    }
}

/// Whether two versions of an entry may lead to different access decisions.
pub(super) fn is_access_change(previous: &CatalogEntry, current: &CatalogEntry) -> bool {
    previous.rights() != current.rights()
        || previous.is_declared() != current.is_declared()
        || previous.is_reserved() != current.is_reserved()
}
