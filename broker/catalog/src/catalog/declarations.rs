//! Applies the desired state that Topic and Channel resources declare. Topics are independent, so a
//! revision can be applied in steps, and only to the topics that it affects.

use std::collections::BTreeSet;

use nsq_settings::DeletionPolicy;

use super::Catalog;
use crate::settings_encoding::share_settings;
use crate::{CatalogKey, Declaration, DeclaredTopic, DefaultAcks, DesiredState};

impl Catalog {
    /// Updates the entries to match `desired_state`, unless its revision is stale.
    pub fn apply_desired_state(&mut self, desired_state: &DesiredState) {
        self.apply_desired_topics(desired_state, &self.list_outdated_topics(desired_state, None));
        self.complete_revision(desired_state);
    }

    /// Returns the topics that may differ from `desired_state`, in the order in which to apply them.
    /// `previous` is the last state that was completed, and the sequence number at its start.
    pub fn list_outdated_topics(
        &self,
        desired_state: &DesiredState,
        previous: Option<(&DesiredState, u64)>,
    ) -> Vec<String> {
        if self.is_stale(desired_state) {
            return Vec::new();
        }
        let topics = &desired_state.topics;
        let names: BTreeSet<_> = match previous {
            Some((previous, sequence)) if previous.is_partial == desired_state.is_partial => {
                let changed =
                    topics.iter().filter(|(name, topic)| previous.topics.get(*name) != Some(topic));
                let removed = previous.topics.keys().filter(|name| !topics.contains_key(*name));
                let edited = self.iter_changed_keys(sequence).map(|key| &key.topic);
                changed.map(|(name, _)| name).chain(removed).chain(edited).collect()
            }
            _ => self.records.keys().map(|key| &key.topic).chain(topics.keys()).collect(),
        };
        let mut names = Vec::from_iter(names.into_iter().cloned());
        // A dead-letter topic gets its rights before a channel can move messages to it.
        names.sort_by_cached_key(|name| topics.get(name).is_some_and(DeclaredTopic::is_declared));
        names
    }

    /// Returns the topics that have a declaration which `desired_state` lacks.
    pub fn list_topics_with_removals(&self, desired_state: &DesiredState) -> Vec<String> {
        let is_kept = |key: &CatalogKey| {
            desired_state.topics.get(&key.topic).is_some_and(|topic| match &key.channel {
                Some(channel) => topic.channels.contains_key(channel),
                None => topic.settings.is_some(),
            })
        };
        let removed =
            self.records.iter().filter(|(key, record)| record.entry.is_declared() && !is_kept(key));
        let mut names = Vec::from_iter(removed.map(|(key, _)| key.topic.clone()));
        names.dedup();
        names
    }

    /// Updates the topics `names` and their channels to match `desired_state`, unless it is stale.
    pub fn apply_desired_topics(&mut self, desired_state: &DesiredState, names: &[String]) {
        if !self.is_stale(desired_state) {
            names.iter().for_each(|name| self.apply_desired_topic(desired_state, name));
        }
    }

    /// Takes the revision and the cluster's settings from `desired_state`, whose outdated topics
    /// must have been applied. Returns `false` if it is stale.
    pub fn complete_revision(&mut self, desired_state: &DesiredState) -> bool {
        if self.is_stale(desired_state) {
            return false;
        }
        let revision = desired_state.revision;
        self.set_creation_policy(desired_state.forbids_undeclared_topics, revision);
        self.merge_quotas(revision, &desired_state.quotas);
        self.merge_default_acks(
            desired_state.default_acks.map(|level| DefaultAcks { revision, level }),
        );
        self.advance_revision(revision, desired_state.hubs);
        true
    }

    fn is_stale(&self, desired_state: &DesiredState) -> bool {
        // A discovery of release 0.1.0 relays a state without the fields that it does not know.
        let is_incomplete_copy = desired_state.default_acks.is_none()
            && self.default_acks.is_some_and(|default| default.revision == desired_state.revision);
        desired_state.revision < self.revision.max(self.entry_revision) || is_incomplete_copy
    }

    fn apply_desired_topic(&mut self, desired_state: &DesiredState, name: &str) {
        let (revision, topic) = (desired_state.revision, desired_state.topics.get(name));
        let takeovers = topic.map(|topic| self.find_takeovers(name, topic)).unwrap_or_default();
        self.apply_deletion_policies(desired_state, name);
        if let Some(topic) = topic {
            for (key, declaration) in iter_declarations(name, topic) {
                if key.is_valid() && !takeovers.contains(&key) {
                    self.edit_entry(&key, |entry| entry.set_declaration(declaration, revision));
                }
            }
            self.reserve_rights(name, topic, &takeovers, revision);
        }
        if !desired_state.is_partial {
            self.release_rights(name, topic, revision);
        }

        let (key, home) = (CatalogKey::for_topic(name), topic.and_then(|topic| topic.home));
        let has_home = self.get(&key).is_some_and(|entry| entry.home().is_some());
        if key.is_valid() && (home.is_some() || has_home && !desired_state.is_partial) {
            self.edit_entry(&key, |entry| entry.set_home(home, revision));
        }
    }

    /// Applies the deletion policy of each declared entry of the topic `name` that `desired_state`
    /// does not declare.
    fn apply_deletion_policies(&mut self, desired_state: &DesiredState, name: &str) {
        let (revision, topic) = (desired_state.revision, desired_state.topics.get(name));
        let get_policy = |key: &CatalogKey, declared_policy| match (topic, &key.channel) {
            (Some(topic), None) if topic.settings.is_some() => None,
            (Some(topic), Some(channel)) if topic.channels.contains_key(channel) => None,
            (Some(topic), Some(channel)) if topic.suspended_channels.contains(channel) => {
                Some(DeletionPolicy::Retain)
            }
            _ => (!desired_state.is_partial).then_some(declared_policy),
        };
        let removed = self.iter_entries(name).filter_map(|(key, entry)| {
            get_policy(key, entry.deletion_policy()?).map(|policy| (key.clone(), policy))
        });
        // Channels come before their topic, so that deleting the topic deletes its orphans too.
        for (key, policy) in Vec::from_iter(removed).into_iter().rev() {
            let is_orphaned = policy == DeletionPolicy::Retain && !key.is_topic();
            let declaration = if is_orphaned { Declaration::Orphaned } else { Declaration::None };
            self.edit_entry(&key, |entry| entry.set_declaration(declaration, revision));
            if policy == DeletionPolicy::Delete {
                self.delete_subtree(&key, revision);
            }
        }
    }
}

fn iter_declarations(
    name: &str,
    topic: &DeclaredTopic,
) -> impl Iterator<Item = (CatalogKey, Declaration)> {
    let own = (topic.settings.iter()).map(|settings| {
        (CatalogKey::for_topic(name), Declaration::Topic(Box::new(settings.clone())))
    });
    own.chain(topic.channels.iter().map(|(channel, settings)| {
        let declaration = Declaration::Channel(share_settings(settings.clone()));
        (CatalogKey::for_channel(name, channel), declaration)
    }))
}
