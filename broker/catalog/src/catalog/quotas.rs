//! Charges each topic and channel to a namespace, and enforces the quotas on their numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nsq_settings::{QuotaExceeded, Quotas};
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::CatalogKey;
use crate::versioned::Versioned;

/// The numbers of topics and of channels of one namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct NameCounts {
    /// The number of topics.
    pub topics: u32,
    /// The number of channels.
    pub channels: u32,
}

/// The count that an entry is in.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Charge {
    namespace: String,
    is_topic: bool,
    /// Whether the namespace owns the entry, and has not merely created it.
    is_owned: bool,
}

/// The cluster's quotas, and what each namespace uses of them.
#[derive(Debug, Default)]
pub(super) struct QuotaState {
    /// Versioned by revision.
    quotas: Versioned<Quotas>,
    /// The catalog's sequence number at the last change of `quotas`.
    change_sequence: u64,
    /// The number of entries with each charge. It lacks the edits after `count_sequence`.
    counts: BTreeMap<Arc<Charge>, u32>,
    count_sequence: u64,
}

impl QuotaState {
    /// Counts an entry, and returns the copy of `charge` that all such entries share.
    fn add_charge(&mut self, charge: Charge) -> Arc<Charge> {
        let entry = self.counts.entry(Arc::new(charge));
        let shared = entry.key().clone();
        *entry.or_default() += 1;
        shared
    }

    /// Reverts [`Self::add_charge`].
    pub(super) fn remove_charge(&mut self, charge: Option<Arc<Charge>>) {
        if let Some(count) = charge.and_then(|charge| self.counts.get_mut(&charge)) {
            *count -= 1;
        }
    }
}

impl Catalog {
    /// The quotas of the cluster's members.
    pub fn quotas(&self) -> &Quotas {
        &self.quota_state.quotas.value
    }

    /// Returns the namespace whose quota `key` counts against: its owner, or else its creator.
    pub fn find_charged_namespace(&self, key: &CatalogKey) -> Option<&str> {
        self.find_owner(key).or_else(|| self.get(key)?.creator())
    }

    /// Records that `namespace` is about to create `key`, and creates its topic, unless they exist.
    /// Fails if it has `quota_factor` times its quota of either.
    pub fn charge_creation(
        &mut self,
        key: &CatalogKey,
        namespace: &str,
        quota_factor: u32,
        now: u64,
    ) -> Result<(), QuotaExceeded> {
        let topic_key = CatalogKey::for_topic(&key.topic);
        let new_topic = (self.find_charged_namespace(&topic_key).is_none()
            && !self.contains(&topic_key))
        .then_some(&topic_key);
        let new_channel = (!key.is_topic() && !self.contains(key)).then_some(key);
        let quota = self.quotas().get(namespace);
        let checks =
            [(new_topic, "topics", quota.topics), (new_channel, "channels", quota.channels)];
        for (new_key, field, limit) in checks {
            if let Some((new_key, limit)) = new_key.zip(limit)
                && self.count_charged(namespace, new_key.is_topic())
                    >= limit.saturating_mul(quota_factor)
            {
                return Err(QuotaExceeded { namespace: namespace.to_owned(), field, limit });
            }
        }
        for key in new_topic.into_iter().chain(new_channel) {
            self.edit_entry(key, |entry| entry.set_creator(namespace));
        }
        // A sidecar may report only a channel, and the creator of an unused entry would expire.
        self.create(&topic_key, now);
        Ok(())
    }

    /// Counts the existing names that each namespace owns, whether they are declared or retained.
    pub fn count_owned_names(&mut self) -> BTreeMap<String, NameCounts> {
        self.update_charges();
        let mut owned = BTreeMap::<_, NameCounts>::new();
        for (charge, count) in self.quota_state.counts.iter().filter(|(charge, _)| charge.is_owned)
        {
            let counts = owned.entry(charge.namespace.clone()).or_default();
            *(if charge.is_topic { &mut counts.topics } else { &mut counts.channels }) = *count;
        }
        owned
    }

    /// Returns the quotas with their revision, if they have changed since `sequence`.
    pub(super) fn collect_quota_change(&self, sequence: u64) -> Option<(u64, Quotas)> {
        let QuotaState { quotas, change_sequence, .. } = &self.quota_state;
        (*change_sequence > sequence).then(|| quotas.clone().into())
    }

    /// Takes `quotas` if they differ and `revision` is later.
    pub(super) fn merge_quotas(&mut self, revision: u64, quotas: &Quotas) {
        if quotas != self.quotas() && revision > self.quota_state.quotas.version {
            self.sequence += 1;
            self.quota_state.quotas = (revision, quotas.clone()).into();
            self.quota_state.change_sequence = self.sequence;
            self.have_shared_settings_changed = true;
        }
    }

    /// Counts the topics, or else the channels, that are charged to `namespace`.
    fn count_charged(&mut self, namespace: &str, is_topic: bool) -> u32 {
        self.update_charges();
        let charges = [false, true].map(|is_owned| Charge {
            namespace: namespace.to_owned(),
            is_topic,
            is_owned,
        });
        charges.iter().filter_map(|charge| self.quota_state.counts.get(charge)).sum()
    }

    /// Counts the entries again that have changed since the last call. Each query of a count does
    /// so, and a call after each edit keeps that short.
    pub fn update_charges(&mut self) {
        let count_sequence = std::mem::replace(&mut self.quota_state.count_sequence, self.sequence);
        let mut keys = BTreeSet::new();
        for key in self.iter_changed_keys(count_sequence) {
            match key.is_topic() {
                // Its channels may have changed their owner with it.
                true => keys.extend(self.iter_entries(&key.topic).map(|(key, _)| key.clone())),
                false => _ = keys.insert(key.clone()),
            }
        }
        for key in keys {
            let charge =
                self.compute_charge(&key).map(|charge| self.quota_state.add_charge(charge));
            let record = self.records.get_mut(&key).expect("the key is that of a record");
            self.quota_state.remove_charge(std::mem::replace(&mut record.charge, charge));
        }
    }

    fn compute_charge(&self, key: &CatalogKey) -> Option<Charge> {
        let entry = self.get(key).filter(|entry| entry.exists() || entry.creator().is_some())?;
        let owner = self.find_owner(key);
        let namespace = owner.or(entry.creator())?.to_owned();
        Some(Charge { namespace, is_topic: key.is_topic(), is_owned: owner.is_some() })
    }
}
