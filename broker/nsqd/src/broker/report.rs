//! Describes the broker to discovery, and to its own lookup API and admin UI.

use nsq_peer::{ClientConnection, Report};

use super::Broker;
use crate::services::{add_dead_letter_counts, create_topic_report};

impl Broker {
    /// Collects the broker's status and a summary of each topic, without the process's state.
    pub(crate) fn create_report(&self) -> Report {
        let (revision, is_decommissioning) =
            (self.catalog.applied_revision(), self.catalog.is_decommissioning());
        let (tcp_port, http_port) = self.options().broadcast_ports();
        // First, so that a topic that opens meanwhile is not missed.
        let unopened_topics = self.catalog.create_unopened_reports();
        let mut topics = Vec::from_iter(self.topics.list().iter().filter_map(|topic| {
            let is_restricted = self.catalog.read(|catalog| catalog.is_restricted(topic.name()));
            create_topic_report(topic, &self.node, is_restricted)
        }));
        topics.extend(unopened_topics);
        topics.sort_by(|left, right| left.name.cmp(&right.name));
        topics.dedup_by(|topic, first| topic.name == first.name);
        add_dead_letter_counts(&mut topics, &self.catalog, &self.topics);
        Report {
            name: self.node.name().to_owned(),
            is_hub: self.node.is_hub(),
            tcp_port,
            http_port,
            revision,
            is_draining: is_decommissioning || self.lifecycle.is_shutting_down(),
            unfinished: self.topics.count_unfinished(),
            disk_error: self.topics.find_disk_error(),
            topics,
            shard: self.node.ordinal(),
            ..Report::default()
        }
    }

    /// Describes the consumers and producers of the topic `name`.
    pub(super) fn list_connections(&self, name: &str) -> Vec<ClientConnection> {
        let stats = self.topics.get(name).and_then(|topic| topic.collect_stats());
        self.clients().list_connections(name, &stats.unwrap_or_default().channels)
    }
}
