//! Produces and merges the updates that brokers exchange and store.

use super::{Catalog, Record};
use crate::{CatalogEntry, CatalogKey, CatalogUpdate};

/// How far ahead of a hub's clock a sidecar's creation time may be. A deletion must be later still.
const MAX_CLOCK_SKEW_NS: u64 = 60_000_000_000;

/// Selects the entries of a [`CatalogUpdate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpdateScope {
    /// Durable entries, and admin changes to ephemeral ones. Hubs send this.
    All,
    /// Only the durable entries that were created on this broker. Sidecars send this.
    CreatedLocally,
}

impl UpdateScope {
    fn select_entry(self, key: &CatalogKey, record: &Record) -> Option<CatalogEntry> {
        match self {
            Self::All if key.is_ephemeral() => record.entry.to_admin_changes(),
            Self::All => Some(record.entry.clone()),
            Self::CreatedLocally => {
                (record.is_created_locally && !key.is_ephemeral()).then(|| record.entry.clone())
            }
        }
    }
}

impl Catalog {
    /// Returns the entries in `scope` that have changed since [`Self::sequence`] was `sequence`.
    pub fn collect_changes_since(&self, sequence: u64, scope: UpdateScope) -> CatalogUpdate {
        let entries = (self.iter_changed_keys(sequence))
            .filter_map(|key| Some((key.clone(), scope.select_entry(key, &self.records[key])?)));
        CatalogUpdate {
            revision: self.revision,
            hub_count: self.desired_hub_count,
            default_acks: self.default_acks,
            creation_policy: self.creation_policy,
            quotas: self.collect_quota_change(sequence).filter(|_| scope == UpdateScope::All),
            lacks_history: self.has_desired_state() && !self.has_history,
            is_partial: false,
            entries: entries.collect(),
        }
    }

    /// Whether more than `count` entries have changed since `sequence`.
    pub fn has_more_changes_than(&self, sequence: u64, count: usize) -> bool {
        self.iter_changed_keys(sequence).nth(count).is_some()
    }

    /// Returns a part of [`Self::collect_changes_since`], and the first topic of the next part. It has
    /// whole topics from `first_topic` on, which is empty at first, and about `entry_count` entries.
    pub fn collect_part(
        &self,
        sequence: u64,
        scope: UpdateScope,
        first_topic: &str,
        entry_count: usize,
    ) -> (CatalogUpdate, Option<String>) {
        let has_quotas = first_topic.is_empty() && scope == UpdateScope::All;
        let quotas = self.collect_quota_change(sequence).filter(|_| has_quotas);
        let mut part = CatalogUpdate { quotas, is_partial: true, ..CatalogUpdate::default() };
        let records = self.records.range(CatalogKey::for_topic(first_topic)..);
        for (key, record) in records.filter(|(_, record)| record.sequence > sequence) {
            if part.entries.len() >= entry_count
                && part.entries.last().is_some_and(|(last, _)| last.topic != key.topic)
            {
                return (part, Some(key.topic.clone()));
            }
            part.entries.extend(scope.select_entry(key, record).map(|entry| (key.clone(), entry)));
        }
        (part, None)
    }

    /// Returns all durable entries.
    pub fn to_snapshot(&self) -> CatalogUpdate {
        let records =
            self.records.iter().filter(|(key, record)| record.sequence > 0 && !key.is_ephemeral());
        CatalogUpdate {
            entries: records.map(|(key, record)| (key.clone(), record.entry.clone())).collect(),
            quotas: self.collect_quota_change(0),
            ..self.collect_changes_since(self.sequence, UpdateScope::All)
        }
    }

    /// Returns the time with which to record that a sidecar has created `key` at `creation_time`, or
    /// `None` if that has no effect. A tenant controls its sidecar's clock.
    pub fn limit_creation_time(
        &self,
        key: &CatalogKey,
        creation_time: u64,
        now: u64,
    ) -> Option<u64> {
        let (absent, max_time) = (CatalogEntry::default(), now.saturating_add(MAX_CLOCK_SKEW_NS));
        self.get(key).unwrap_or(&absent).limit_creation_time(creation_time, max_time)
    }

    /// Merges an update from another broker or from disk. Entries with invalid names are ignored.
    pub fn merge(&mut self, update: CatalogUpdate) {
        for (key, received) in update.entries {
            let current = self.get(&key);
            // Most entries arrive once on every link.
            if current == Some(&received) || !key.is_valid() {
                continue;
            }
            let existed = current.is_some_and(CatalogEntry::exists);
            let exists = self.edit_entry(&key, |entry| entry.merge(received)).entry.exists();
            if existed && !exists {
                self.remove_topic_if_unused(&key.topic);
            }
        }
        self.merge_default_acks(update.default_acks);
        self.merge_creation_policy(update.creation_policy);
        if let Some((revision, quotas)) = &update.quotas {
            self.merge_quotas(*revision, quotas);
        }
        if update.revision > 0 && !update.lacks_history {
            self.mark_history_complete();
        }
        self.advance_revision(update.revision, update.hub_count);
    }
}
