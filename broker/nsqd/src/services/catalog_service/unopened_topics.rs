//! A shard opens a topic at its first use. Until then the topic is only in the catalog, from which
//! its statistics and reports are derived.

use std::sync::Arc;

use nsq_catalog::{Catalog, CatalogEntry, CatalogKey};
use nsq_peer::{ChannelReport, TopicReport};
use nsq_queue::{ChannelStats, TopicStats};
use nsq_settings::PriorityDepths;

use super::CatalogService;
use crate::worker::TopicHandle;

impl CatalogService {
    /// Returns the topic `name`. A shard opens it if it exists.
    pub fn get_or_open_topic(&self, name: &str) -> Option<Arc<TopicHandle>> {
        match self.node.ordinal() {
            // A task retries a failure.
            Some(_) => self.open_unless_failed(name).ok()?,
            None => self.topics.get(name),
        }
    }

    /// Returns the sorted names of the broker's topics, whether they are open or not.
    pub fn list_topic_names(&self) -> Vec<String> {
        if self.node.ordinal().is_none() {
            return self.topics.list().iter().map(|topic| topic.name().to_owned()).collect();
        }
        self.read(|catalog| {
            let mut names = Vec::from_iter(catalog.iter_existing_keys().map(|key| &key.topic));
            names.dedup();
            names.into_iter().cloned().collect()
        })
    }

    /// Returns the statistics of the topic `name`, if this shard has it and has not opened it.
    pub fn collect_unopened_stats(&self, name: &str) -> Option<TopicStats> {
        self.read(|catalog| self.is_unopened(catalog, name).then(|| create_stats(catalog, name)))
    }

    /// Returns the reports of the unopened topics that the desired state does not describe, or
    /// whose dead letters may be on this shard.
    pub fn create_unopened_reports(&self) -> Vec<TopicReport> {
        let reconciler = self.reconciler.lock();
        let names = reconciler.report_index().list_topics(|name| self.topics.contains(name));
        let names = names.into_iter().filter(|name| self.is_unopened(reconciler.catalog(), name));
        names.map(|name| create_report(reconciler.catalog(), name)).collect()
    }

    fn is_unopened(&self, catalog: &Catalog, name: &str) -> bool {
        self.node.ordinal().is_some()
            && !self.topics.contains(name)
            && self.topics.get_open_error(name).is_none()
            && catalog.has_topic(name)
    }
}

fn create_stats(catalog: &Catalog, name: &str) -> TopicStats {
    let entry = catalog.get(&CatalogKey::for_topic(name));
    let channels = catalog.iter_channels(name).map(|(name, entry)| ChannelStats {
        name: name.to_owned(),
        creation_time: entry.creation_time(),
        empty_cutoff_time: entry.cutoff_time(),
        priority_depths: create_priority_depths(entry),
        is_paused: entry.is_paused(),
        is_orphaned: entry.is_orphaned(),
        ..ChannelStats::default()
    });
    TopicStats {
        creation_time: entry.map_or(0, CatalogEntry::creation_time),
        is_paused: entry.is_some_and(CatalogEntry::is_paused),
        channels: channels.collect(),
        ..TopicStats::default()
    }
}

fn create_report(catalog: &Catalog, name: &str) -> TopicReport {
    let channels = catalog.iter_channels(name).map(|(name, entry)| ChannelReport {
        name: name.to_owned(),
        orphaned: entry.is_orphaned(),
        paused: entry.is_paused(),
        priority_depths: create_priority_depths(entry),
        ..ChannelReport::default()
    });
    TopicReport {
        name: name.to_owned(),
        paused: catalog.get(&CatalogKey::for_topic(name)).is_some_and(CatalogEntry::is_paused),
        is_restricted: catalog.is_restricted(name),
        channels: channels.collect(),
        ..TopicReport::default()
    }
}

fn create_priority_depths(channel: &CatalogEntry) -> Option<PriorityDepths> {
    channel.channel_settings()?.priority.as_ref().map(|_| PriorityDepths::default())
}
