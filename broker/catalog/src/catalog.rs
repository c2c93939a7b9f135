//! The catalog's storage and queries. Each submodule handles one source of changes.

mod access;
mod admin;
mod declarations;
mod gossip;
mod owners;
mod quotas;
mod retained;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nsq_protocol::name;
use nsq_settings::Acks;

use crate::{CatalogEntry, CatalogKey, CreationPolicy, DefaultAcks, Home};
pub use gossip::UpdateScope;
pub use owners::NameRecord;
pub use quotas::NameCounts;
pub use retained::{RetainedOwners, RetainedTopic};

/// The topics and channels known to a broker, including tombstones of deleted ones.
///
/// It is a CRDT: merges are commutative and idempotent. So brokers forward whatever has changed
/// locally, and an update from a stale broker reverts nothing.
#[derive(Debug, Default)]
pub struct Catalog {
    revision: u64,
    /// The newest revision in any entry. It exceeds `revision` while one is partly applied.
    entry_revision: u64,
    has_history: bool,
    desired_hub_count: u32,
    default_acks: Option<DefaultAcks>,
    creation_policy: CreationPolicy,
    access_version: u64,
    quota_state: quotas::QuotaState,
    /// Boxed, because the nodes of a map that was filled in order are half empty.
    records: BTreeMap<CatalogKey, Box<Record>>,
    sequence: u64,
    /// An index of `records` by [`Record::sequence`].
    keys_by_sequence: BTreeMap<u64, CatalogKey>,
    /// The ephemeral keys of `records`, which every link lists after every change.
    ephemeral_keys: BTreeSet<CatalogKey>,
    /// The keys of `records` that are [`CatalogEntry::is_retained`], which every report lists.
    retained_keys: BTreeSet<CatalogKey>,
    /// The number of `records` that are [`CatalogEntry::is_in_desired_state`].
    desired_entry_count: usize,
    /// The number of the other `records` that exist.
    existing_undeclared_count: usize,
    changed_topics: BTreeSet<String>,
    previous_homes: BTreeMap<String, Option<Home>>,
    have_shared_settings_changed: bool,
}

/// An entry, with the state that is local to this broker.
#[derive(Debug, Default)]
struct Record {
    entry: CatalogEntry,
    /// The catalog's sequence number at the entry's last change.
    sequence: u64,
    is_created_locally: bool,
    /// What the entry was last counted as.
    charge: Option<Arc<quotas::Charge>>,
}

impl Catalog {
    /// The revision of the newest [`crate::DesiredState`] that the entries reflect. It starts at 0.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Whether the entries reflect any desired state.
    pub fn has_desired_state(&self) -> bool {
        self.revision > 0
    }

    /// Whether it has a desired state, and also the owners of the retained names, which only other
    /// brokers know. The catalog on a new volume starts without them.
    pub fn has_history(&self) -> bool {
        self.has_history && self.has_desired_state()
    }

    /// Records that no broker has entries from before this catalog started which it lacks.
    pub fn mark_history_complete(&mut self) {
        self.sequence += u64::from(!std::mem::replace(&mut self.has_history, true));
    }

    /// The desired number of hubs, once it is known.
    pub fn desired_hub_count(&self) -> Option<u32> {
        self.has_desired_state().then_some(self.desired_hub_count)
    }

    /// The level of the topics that declare none, once it is known.
    pub fn default_acks(&self) -> Option<Acks> {
        self.default_acks.map(|default| default.level)
    }

    /// A local sequence number that increases with every change.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Returns the entry of `key`, which may be a tombstone.
    pub fn get(&self, key: &CatalogKey) -> Option<&CatalogEntry> {
        self.records.get(key).map(|record| &record.entry)
    }

    /// Whether the entry of `key` exists and is not deleted.
    pub fn contains(&self, key: &CatalogKey) -> bool {
        self.get(key).is_some_and(CatalogEntry::exists)
    }

    /// Whether `topic` or any of its channels exists.
    pub fn has_topic(&self, topic: &str) -> bool {
        self.iter_existing_entries(topic).next().is_some()
    }

    /// Whether the desired state has all that a report says about `topic` while it has no message.
    pub fn is_described_by_declarations(&self, topic: &str) -> bool {
        self.contains(&CatalogKey::for_topic(topic))
            && self
                .iter_existing_entries(topic)
                .all(|(_, entry)| entry.is_described_by_declaration())
    }

    /// The number of entries, including tombstones.
    pub fn entry_count(&self) -> usize {
        self.records.len()
    }

    /// The number of entries that the desired state does not have, including tombstones.
    pub fn undeclared_entry_count(&self) -> usize {
        self.records.len() - self.desired_entry_count
    }

    /// The number of existing topics and channels that the desired state does not have.
    pub fn existing_undeclared_count(&self) -> usize {
        self.existing_undeclared_count
    }

    /// Iterates over the names and entries of the existing channels of `topic`.
    pub fn iter_channels<'a>(
        &'a self,
        topic: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a CatalogEntry)> {
        self.iter_existing_entries(topic)
            .filter_map(|(key, entry)| Some((key.channel.as_deref()?, entry)))
    }

    /// Iterates over the keys of all existing topics and channels.
    pub fn iter_existing_keys(&self) -> impl Iterator<Item = &CatalogKey> {
        self.records.iter().filter(|(_, record)| record.entry.exists()).map(|(key, _)| key)
    }

    /// Iterates over the existing channels that are ephemeral or belong to an ephemeral topic.
    pub fn iter_ephemeral_channels(&self) -> impl Iterator<Item = &CatalogKey> {
        self.ephemeral_keys.iter().filter(|key| !key.is_topic() && self.contains(key))
    }

    /// Returns the topics whose entries have changed since the last call.
    pub fn take_changed_topics(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.changed_topics)
    }

    /// Returns the topics whose home has changed since the last call, with the home that each had then.
    pub fn take_previous_homes(&mut self) -> BTreeMap<String, Option<Home>> {
        std::mem::take(&mut self.previous_homes)
    }

    /// Returns whether the default level or the quotas, which can apply to any topic, have changed
    /// since the last call.
    pub fn take_shared_settings_changed(&mut self) -> bool {
        std::mem::take(&mut self.have_shared_settings_changed)
    }

    /// Creates a topic or channel for a client of this broker, unless it exists.
    pub fn create(&mut self, key: &CatalogKey, now: u64) {
        if !self.contains(key) {
            self.edit_entry(key, |entry| entry.create(now)).is_created_locally = true;
        }
    }

    /// Records a topic or channel that was found on disk. A later deletion still takes precedence.
    pub fn restore_entry(&mut self, key: &CatalogKey, creation_time: u64) {
        let restored = CatalogEntry::with_creation_time(creation_time);
        self.edit_entry(key, |entry| entry.merge(restored)).is_created_locally = true;
    }

    /// Removes an unused ephemeral channel without leaving a tombstone.
    pub fn remove_channel(&mut self, key: &CatalogKey) {
        self.remove_entry(key);
        self.remove_topic_if_unused(&key.topic);
    }

    /// Drops the tombstones whose last change was at or before `cutoff_time`.
    pub fn purge_tombstones(&mut self, cutoff_time: u64) {
        let expired = self.records.extract_if(.., |_, record| record.entry.is_expired(cutoff_time));
        for (key, record) in expired {
            self.ephemeral_keys.remove(&key);
            self.retained_keys.remove(&key);
            self.keys_by_sequence.remove(&record.sequence);
            self.quota_state.remove_charge(record.charge);
        }
    }

    /// An ephemeral topic is removed with its last channel.
    fn remove_topic_if_unused(&mut self, topic: &str) {
        if name::is_ephemeral(topic) && self.iter_channels(topic).next().is_none() {
            self.remove_entry(&CatalogKey::for_topic(topic));
        }
    }

    /// Removes an entry, unless it is a tombstone that other brokers may not have received yet.
    fn remove_entry(&mut self, key: &CatalogKey) {
        if !self.get(key).is_some_and(CatalogEntry::is_tombstone)
            && let Some(record) = self.records.remove(key)
        {
            self.sequence += 1;
            self.ephemeral_keys.remove(key);
            self.retained_keys.remove(key);
            self.desired_entry_count -= usize::from(record.entry.is_in_desired_state());
            self.existing_undeclared_count -= usize::from(is_existing_undeclared(&record.entry));
            self.keys_by_sequence.remove(&record.sequence);
            self.quota_state.remove_charge(record.charge);
            self.changed_topics.insert(key.topic.clone());
        }
    }

    fn advance_revision(&mut self, revision: u64, desired_hub_count: u32) {
        if revision > self.revision {
            (self.revision, self.desired_hub_count) = (revision, desired_hub_count);
            self.sequence += 1;
        }
    }

    fn merge_default_acks(&mut self, received: Option<DefaultAcks>) {
        if received > self.default_acks {
            let previous_level = self.default_acks();
            self.default_acks = received;
            self.sequence += 1;
            self.have_shared_settings_changed |= self.default_acks() != previous_level;
        }
    }

    /// Deletes a channel, or a topic and those of its channels that no other namespace declares.
    fn delete_subtree(&mut self, key: &CatalogKey, now: u64) {
        let entries = (self.iter_subtree(key))
            .filter(|(_, entry)| !(entry.is_declared() && entry.rights().is_some()));
        let mut keys = BTreeSet::from_iter(entries.map(|(key, _)| key.clone()));
        keys.extend(self.has_owner(key).then(|| key.clone()));
        for key in keys {
            self.edit_entry(&key, |entry| entry.delete(now));
        }
    }

    /// Iterates over the existing entries of a channel, or of a topic and its channels.
    fn iter_subtree<'a>(
        &'a self,
        root: &'a CatalogKey,
    ) -> impl Iterator<Item = (&'a CatalogKey, &'a CatalogEntry)> {
        self.iter_existing_entries(&root.topic)
            .filter(move |(key, _)| root.is_topic() || *key == root)
    }

    fn iter_existing_entries<'a>(
        &'a self,
        topic: &'a str,
    ) -> impl Iterator<Item = (&'a CatalogKey, &'a CatalogEntry)> {
        self.iter_entries(topic).filter(|(_, entry)| entry.exists())
    }

    /// Iterates over the entries of a topic and its channels, including tombstones.
    fn iter_entries<'a>(
        &'a self,
        topic: &'a str,
    ) -> impl Iterator<Item = (&'a CatalogKey, &'a CatalogEntry)> {
        (self.records.range(CatalogKey::for_topic(topic)..))
            .take_while(move |(key, _)| key.topic == topic)
            .map(|(key, record)| (key, &record.entry))
    }

    /// Iterates over the keys of the entries that have changed since `sequence`.
    fn iter_changed_keys(&self, sequence: u64) -> impl Iterator<Item = &CatalogKey> {
        self.keys_by_sequence.range(sequence + 1..).map(|(_, key)| key)
    }

    /// The only way to modify an entry, so that every change is sequenced and reported.
    fn edit_entry(
        &mut self,
        key: &CatalogKey,
        edit: impl FnOnce(&mut CatalogEntry),
    ) -> &mut Record {
        let record = self.records.entry(key.clone()).or_default();
        let previous = record.entry.clone();
        edit(&mut record.entry);
        if record.entry != previous {
            self.ephemeral_keys.extend(key.is_ephemeral().then(|| key.clone()));
            if record.entry.is_retained() {
                self.retained_keys.insert(key.clone());
            } else {
                self.retained_keys.remove(key);
            }
            self.desired_entry_count += usize::from(record.entry.is_in_desired_state());
            self.desired_entry_count -= usize::from(previous.is_in_desired_state());
            self.existing_undeclared_count += usize::from(is_existing_undeclared(&record.entry));
            self.existing_undeclared_count -= usize::from(is_existing_undeclared(&previous));
            self.access_version += u64::from(access::is_access_change(&previous, &record.entry));
            self.entry_revision = self.entry_revision.max(record.entry.find_last_revision());
            if record.entry.home() != previous.home() {
                self.previous_homes.entry(key.topic.clone()).or_insert(previous.home());
            }
            self.sequence += 1;
            self.keys_by_sequence.remove(&std::mem::replace(&mut record.sequence, self.sequence));
            self.keys_by_sequence.insert(self.sequence, key.clone());
            self.changed_topics.insert(key.topic.clone());
        }
        record
    }
}

fn is_existing_undeclared(entry: &CatalogEntry) -> bool {
    entry.exists() && !entry.is_in_desired_state()
}
