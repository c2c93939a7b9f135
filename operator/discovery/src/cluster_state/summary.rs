//! Aggregates the brokers' reports into the [`Overview`] that the operator reads.

use std::collections::{BTreeMap, BTreeSet};

use nsq_peer::ShardSummary;

use super::shards::{ShardLeader, find_replica};
use super::{BrokerState, ClusterState, ConnectionState, LiveBroker, RecordStatus};
use crate::endpoints::PodState;
use crate::overview::{Convergence, Overview, Stats};

/// Keeps the list of lagging brokers short enough for a condition message.
const MAX_LAGGING_BROKERS: usize = 5;

/// The revision of a broker, or of a namespace whose sidecars are not known yet.
struct BrokerRevision<'a> {
    description: String,
    /// `None` for a hub.
    namespace: Option<&'a str>,
    revision: u64,
}

impl ClusterState {
    /// Returns the convergence of the cluster, and with `includes_stats` its statistics.
    pub fn build_overview(&self, includes_stats: bool) -> Overview {
        let convergence = self.compute_convergence();
        let stats = if includes_stats { self.collect_stats() } else { Stats::default() };
        Overview { digest: convergence.compute_digest(), convergence, stats }
    }

    /// Compares the brokers' reports with the desired state.
    pub fn compute_convergence(&self) -> Convergence {
        let desired_revision = self.desired_state.revision;
        let revisions = self.list_revisions();
        let serving_hubs =
            self.iter_live_hubs().filter(|hub| hub.report.revision > 0 && !hub.report.is_draining);
        let replication = self.summarize_replication();
        let lagging = revisions.iter().filter(|broker| broker.revision < desired_revision);
        let (mut hub_revision, mut lagging_namespaces) = (desired_revision, BTreeMap::new());
        for &BrokerRevision { namespace, revision, .. } in lagging.clone() {
            let lowest = match namespace {
                Some(name) => lagging_namespaces.entry(name.to_owned()).or_insert(revision),
                None => &mut hub_revision,
            };
            *lowest = revision.min(*lowest);
        }
        let applied_revision = lagging_namespaces.values().copied().fold(hub_revision, u64::min);
        Convergence {
            desired_revision,
            applied_revision,
            lagging_namespaces,
            hub_revision: (hub_revision > applied_revision).then_some(hub_revision),
            lagging_brokers: lagging
                .take(MAX_LAGGING_BROKERS)
                .map(|broker| broker.description.clone())
                .collect(),
            migrated_topics: self.find_migrated_topics(),
            serving_hubs: serving_hubs.map(|hub| hub.endpoint.pod_name.clone()).collect(),
            drained_hubs: self.find_drained_hubs(),
            shards: self
                .list_loaded_shards()
                .into_iter()
                .map(ShardSummary::without_stats)
                .collect(),
            replicating_hubs: replication.replicating_hubs,
            are_records_lost: replication.are_records_lost,
        }
    }

    /// Returns no shard until the records have been read, since all would seem to have none.
    fn list_loaded_shards(&self) -> Vec<ShardSummary> {
        self.record_status.map(|_| self.summarize_replication().shards).unwrap_or_default()
    }

    fn find_drained_hubs(&self) -> BTreeSet<String> {
        let live = self.iter_live_hubs().filter_map(|hub| hub.endpoint.parse_hub_ordinal());
        let drained = live.chain(self.records.keys().copied()).filter(|hub| self.is_drained(*hub));
        drained.map(|hub| self.id.hub_pod_name(hub)).collect()
    }

    /// Whether the hub with `ordinal` is being decommissioned, and can be removed without a loss.
    fn is_drained(&self, ordinal: u32) -> bool {
        let hub = self.find_live_hub(ordinal);
        let is_empty = hub.is_none_or(|LiveBroker { pod_report, .. }| {
            pod_report.revision >= self.desired_state.revision && pod_report.unfinished == 0
        });
        if let Some(hub) = hub.filter(|hub| !hub.supports_replication) {
            return is_empty && hub.report.is_draining;
        }
        let is_shard_drained = match self.records.get(&ordinal) {
            Some(record) => record.is_retired(),
            None => hub.is_some_and(|hub| {
                find_replica(hub.report, ordinal).is_none_or(|replica| replica.stored_bytes == 0)
            }),
        };
        is_empty
            && is_shard_drained
            && ordinal >= self.desired_state.hubs
            && self.record_status == Some(RecordStatus::Current)
            && !self.iter_in_sync_hubs().any(|hub| hub == ordinal)
    }

    fn iter_in_sync_hubs(&self) -> impl Iterator<Item = u32> {
        self.records.values().flat_map(|record| record.in_sync.keys().copied())
    }

    fn find_migrated_topics(&self) -> BTreeSet<String> {
        let is_migrated = |name: &str, source_shard: u32| {
            self.find_leader(source_shard).is_some_and(|ShardLeader { report, .. }| {
                report.revision >= self.desired_state.revision
                    && report
                        .topics
                        .iter()
                        .any(|topic| topic.name == name && topic.unmigrated_count == 0)
            })
        };
        let topics = self.desired_state.topics.iter();
        topics
            .filter_map(|(name, topic)| Some((name, topic.home?.moving_from?)))
            .filter(|(name, source_ordinal)| is_migrated(name, *source_ordinal))
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Returns the revision of everything that could accept a publish while
    /// unaware of a channel. An unknown revision counts as 0.
    fn list_revisions(&self) -> Vec<BrokerRevision<'_>> {
        // An in-sync replica can take over with the catalog that it has. Any other one first
        // copies the leader's, so a hub whose shard is led elsewhere is then like a sidecar.
        let desired_records = self.records.range(..self.desired_state.hubs);
        let promotable_hubs: BTreeSet<_> =
            desired_records.flat_map(|(_, record)| record.in_sync.keys().copied()).collect();
        let ordinals = &promotable_hubs | &(0..self.desired_state.hubs).collect();
        let hubs = ordinals.into_iter().filter_map(|ordinal| {
            let is_required =
                promotable_hubs.contains(&ordinal) || self.find_leader(ordinal).is_none();
            let hubs = self.brokers.iter().take_while(|(endpoint, _)| endpoint.is_hub());
            let matching = hubs.filter(|(endpoint, hub)| {
                endpoint.has_hub_ordinal(ordinal) && (is_required || hub.blocks_convergence())
            });
            let revision = matching.map(|(_, hub)| hub.revision).min();
            let revision = revision.or(is_required.then_some(0))?;
            Some(BrokerRevision {
                description: format!("hub {ordinal}"),
                namespace: None,
                revision,
            })
        });
        let sidecars = self
            .brokers
            .iter()
            .filter(|(endpoint, broker)| !endpoint.is_hub() && broker.blocks_convergence())
            .map(|(endpoint, broker)| BrokerRevision {
                description: format!("pod {}", endpoint.pod_name),
                namespace: Some(&endpoint.namespace),
                revision: broker.revision,
            });
        let namespaces = self.unsynced_namespaces.iter().map(|name| BrokerRevision {
            description: format!("namespace {name}"),
            namespace: Some(name),
            revision: 0,
        });
        hubs.chain(sidecars).chain(namespaces).collect()
    }

    fn collect_stats(&self) -> Stats {
        let mut stats = Stats { shards: self.list_loaded_shards(), ..Stats::default() };
        for LiveBroker { endpoint, pod_report: report, .. } in self.iter_live_brokers() {
            stats.cluster.sidecars += i64::from(!endpoint.is_hub());
            add_count(&mut stats.cluster.depth, report.count_unfinished_messages());
            for topic_report in &report.topics {
                let topic = stats.topics.entry(topic_report.name.clone()).or_default();
                topic.stats.brokers += 1;
                add_count(&mut topic.stats.depth, topic_report.depth);
                for channel_report in &topic_report.channels {
                    let channel = topic.channels.entry(channel_report.name.clone()).or_default();
                    add_count(&mut channel.depth, channel_report.depth);
                    add_count(&mut channel.in_flight, channel_report.in_flight);
                    add_count(&mut channel.deferred, channel_report.deferred);
                    channel.consumers = channel.consumers.max(channel_report.consumers.into());
                    channel.limited_by = channel.limited_by.or(channel_report.limited_by);
                }
                topic.stats.channels = topic.channels.len() as i64;
            }
        }
        stats.hubs_with_unreplicated_messages = (self.iter_live_hubs())
            .filter(|hub| {
                hub.report
                    .iter_brokers()
                    .any(|broker| broker.shard.is_none() && broker.unfinished > 0)
            })
            .filter_map(|hub| hub.endpoint.parse_hub_ordinal())
            .collect();
        let channels = stats.topics.values().flat_map(|topic| topic.channels.values());
        stats.cluster.consumers = channels.map(|channel| channel.consumers).sum();
        stats
    }
}

fn add_count(sum: &mut i64, count: u64) {
    *sum = sum.saturating_add_unsigned(count);
}

impl BrokerState {
    /// Whether the operator must wait for this sidecar, or this hub without a shard, to apply a revision. One that is not running
    /// retains all messages after it starts, until it has the catalog. One that is terminating and
    /// unreachable may be on a node that never recovers.
    fn blocks_convergence(&self) -> bool {
        match self.connection {
            ConnectionState::NotRunning => false,
            ConnectionState::Pending | ConnectionState::Unreachable => {
                self.pod_state == PodState::Active
            }
            ConnectionState::Live { .. } => true,
        }
    }
}

#[cfg(test)]
mod tests;
