use nsq_settings::{Acks, Quotas, is_default};
use serde::{Deserialize, Serialize};

use crate::{CatalogEntry, CatalogKey};

/// The serialized form of a catalog: a delta on a link, or a full snapshot in `catalog.json`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct CatalogUpdate {
    /// The sender's [`crate::Catalog::revision`].
    pub revision: u64,
    /// The desired number of hubs at `revision`.
    #[serde(rename = "hubs")]
    pub hub_count: u32,
    /// The cluster's default level, if the sender knows it.
    #[serde(rename = "defaultAcks", default, skip_serializing_if = "Option::is_none")]
    pub default_acks: Option<DefaultAcks>,
    /// Whether clients may create topics.
    #[serde(rename = "creationPolicy", default, skip_serializing_if = "is_default")]
    pub creation_policy: CreationPolicy,
    /// The members' quotas and the revision that set them, if they have changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quotas: Option<(u64, Quotas)>,
    /// Whether the sender has a revision, but not [`crate::Catalog::has_history`].
    #[serde(rename = "lacksHistory", default, skip_serializing_if = "is_default")]
    pub lacks_history: bool,
    /// Whether it is a part of a larger delta, whose last update has the revision.
    #[serde(rename = "partial", default, skip_serializing_if = "is_default")]
    pub is_partial: bool,
    /// The entries to merge.
    pub entries: Vec<(CatalogKey, CatalogEntry)>,
}

/// A cluster's default `acks` level. A merge takes the maximum.
///
/// It has a revision of its own, because release 0.1.0 relays a catalog's revision without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct DefaultAcks {
    /// The newest revision that is known to declare `level`.
    pub revision: u64,
    /// The level of the topics that declare none.
    pub level: Acks,
}

/// The cluster's `autoCreateTopics`. A merge takes the maximum, as of [`DefaultAcks`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CreationPolicy {
    /// A revision that declares this policy.
    pub revision: u64,
    /// Whether clients may use only the topics that are declared.
    pub forbids_undeclared_topics: bool,
}

impl CatalogUpdate {
    /// Creates an update that only creates each key, at the time that it is paired with.
    pub fn from_creations(creations: impl IntoIterator<Item = (CatalogKey, u64)>) -> Self {
        let entries = creations
            .into_iter()
            .map(|(key, creation_time)| (key, CatalogEntry::with_creation_time(creation_time)));
        Self { entries: entries.collect(), ..Self::default() }
    }
}
