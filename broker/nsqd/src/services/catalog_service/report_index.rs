//! Finds the topics that a shard must report although it has not opened them, without a scan of the
//! catalog.

use std::collections::{BTreeMap, BTreeSet};

use nsq_catalog::Catalog;

/// An index of a shard's catalog.
#[derive(Debug, Default)]
pub(super) struct ReportIndex {
    /// The topics that are not [`Catalog::is_described_by_declarations`].
    undescribed_topics: BTreeSet<String>,
    /// The dead-letter topics of each topic that has any.
    dead_letter_targets: BTreeMap<String, Vec<String>>,
}

impl ReportIndex {
    /// Indexes the topic `name` again, after a change of its entries in `catalog`.
    pub fn update_topic(&mut self, catalog: &Catalog, name: &str) {
        if catalog.has_topic(name) && !catalog.is_described_by_declarations(name) {
            self.undescribed_topics.insert(name.to_owned());
        } else {
            self.undescribed_topics.remove(name);
        }
        let targets = Vec::from_iter(catalog.iter_channels(name).filter_map(|(channel, entry)| {
            Some(entry.channel_settings()?.dead_letter.as_ref()?.resolve_topic_name(name, channel))
        }));
        if targets.is_empty() {
            self.dead_letter_targets.remove(name);
        } else {
            self.dead_letter_targets.insert(name.to_owned(), targets);
        }
    }

    /// Returns the topics that the desired state does not describe, and those with a dead-letter
    /// topic that satisfies `is_open`.
    pub fn list_topics(&self, is_open: impl Fn(&str) -> bool) -> BTreeSet<&String> {
        let sources = (self.dead_letter_targets.iter())
            .filter(|(_, targets)| targets.iter().any(|target| is_open(target)));
        sources.map(|(source, _)| source).chain(&self.undescribed_topics).collect()
    }
}
