//! Applies [`nsq_auth::authorize`] to the recorded owners, for brokers and discovery alike.

use nsq_auth::{Action, Denial, Principal, Resource};
use nsq_catalog::{Catalog, CatalogKey};
use nsq_settings::Rights;

/// The records that access decisions depend on.
pub trait OwnerRecords {
    /// Returns the owner and the access lists of `topic`, if it has an owner.
    fn find_topic_rights(&self, topic: &str) -> Option<&Rights>;

    /// Returns the namespace that declares or has declared `channel` of `topic`.
    fn find_channel_owner(&self, topic: &str, channel: &str) -> Option<&str>;

    /// See [`Resource::lacks_required_declaration`].
    fn lacks_required_declaration(&self, topic: &str) -> bool;
}

/// Fails unless `records` allow `principal` to perform `action` on `topic`, or on its `channel`.
pub fn check_rights(
    records: &impl OwnerRecords,
    principal: &Principal,
    action: Action,
    topic: &str,
    channel: Option<&str>,
) -> Result<(), Denial> {
    let resource = Resource {
        topic,
        channel,
        topic_rights: records.find_topic_rights(topic),
        channel_owner: channel.and_then(|channel| records.find_channel_owner(topic, channel)),
        lacks_required_declaration: records.lacks_required_declaration(topic),
    };
    nsq_auth::authorize(principal, action, resource)
}

impl OwnerRecords for Catalog {
    fn find_topic_rights(&self, topic: &str) -> Option<&Rights> {
        self.find_rights(&CatalogKey::for_topic(topic))
    }

    fn find_channel_owner(&self, topic: &str, channel: &str) -> Option<&str> {
        self.find_owner(&CatalogKey::for_channel(topic, channel))
    }

    fn lacks_required_declaration(&self, topic: &str) -> bool {
        self.forbids_undeclared_topics()
            && !(self.get(&CatalogKey::for_topic(topic)))
                .is_some_and(|entry| entry.is_declared() || entry.is_reserved())
    }
}
