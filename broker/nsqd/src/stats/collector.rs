//! Collects statistics from the process's topics and clients.

use std::collections::BTreeMap;

use nsq_protocol::Compression;
use nsq_queue::{ChannelStats, ConsumerStats, LatencyHistogram, SECOND};

use super::snapshot::{
    ChannelSnapshot, ClientSnapshot, LatencySummary, PublishCount, TopicSnapshot,
};
use crate::host::{CombinedChannel, Host};
use crate::services::ClientInfo;

/// Collects statistics. The default collects every topic and channel, and no clients.
#[derive(Default)]
pub struct StatsCollector<'a> {
    clients: Option<&'a BTreeMap<u64, ClientInfo>>,
    topic_filter: Option<&'a str>,
    channel_filter: Option<&'a str>,
}

impl<'a> StatsCollector<'a> {
    /// Creates a collector that includes `clients`, and only the topic and channel that are named.
    pub fn new(
        clients: Option<&'a BTreeMap<u64, ClientInfo>>,
        topic_filter: Option<&'a str>,
        channel_filter: Option<&'a str>,
    ) -> Self {
        Self { clients, topic_filter, channel_filter }
    }

    /// Returns the statistics of the matching topics and their channels.
    pub fn collect_topics(&self, host: &Host) -> Vec<TopicSnapshot<'a>> {
        let quantiles = &host.shared().options.stats.e2e_processing_latency_percentiles;
        let topics = host.iter_topic_stats(self.topic_filter, true).map(|topic| {
            let (mut topic_latency, mut channels) = (LatencyHistogram::default(), Vec::new());
            for CombinedChannel { stats, latency, .. } in topic.channels {
                topic_latency.merge(&latency);
                if self.channel_filter.is_none_or(|name| name == stats.name) {
                    channels.push(
                        self.collect_channel(stats, LatencySummary::new(&latency, quantiles)),
                    );
                }
            }
            TopicSnapshot {
                topic_name: topic.name,
                depth: topic.stats.depth,
                backend_depth: topic.stats.depth,
                message_count: topic.stats.published,
                message_bytes: topic.stats.published_bytes,
                retained_count: topic.stats.retained,
                paused: topic.stats.is_paused,
                e2e_processing_latency: LatencySummary::new(
                    &topic_latency,
                    if channels.is_empty() { &[] } else { quantiles },
                ),
                channels,
            }
        });
        topics.filter(|topic| self.channel_filter.is_none() || !topic.channels.is_empty()).collect()
    }

    fn collect_channel(&self, stats: ChannelStats, latency: LatencySummary) -> ChannelSnapshot<'a> {
        let collect_consumers = |clients: &'a BTreeMap<u64, ClientInfo>| {
            let collect_consumer = |consumer: &ConsumerStats| {
                Some(self.collect_client(clients.get(&consumer.connection_id)?, consumer))
            };
            stats.consumers.iter().filter_map(collect_consumer).collect()
        };
        ChannelSnapshot {
            depth: stats.depth,
            backend_depth: stats.depth,
            in_flight_count: stats.in_flight,
            deferred_count: stats.deferred,
            priority_depths: stats.priority_depths,
            message_count: stats.counters.messages,
            requeue_count: stats.counters.requeued,
            timeout_count: stats.counters.timed_out,
            client_count: stats.consumers.len(),
            clients: self.clients.map(collect_consumers),
            paused: stats.is_paused,
            orphaned: stats.is_orphaned,
            limited_by: stats.limited_by,
            next_due_ts: stats.next_due_time.map(|time| time / SECOND),
            e2e_processing_latency: latency,
            channel_name: stats.name,
        }
    }

    /// Returns the statistics of the clients that have published, or `None` if there are none.
    pub fn collect_producers(&self) -> Option<Vec<ClientSnapshot<'a>>> {
        let producers = self.clients?.values().filter(|client| !client.published_counts.is_empty());
        let producers: Vec<_> = producers
            .map(|client| self.collect_client(client, &ConsumerStats::default()))
            .collect();
        (!producers.is_empty()).then_some(producers)
    }

    fn collect_client(
        &self,
        client: &'a ClientInfo,
        consumer: &ConsumerStats,
    ) -> ClientSnapshot<'a> {
        let published = client
            .published_counts
            .iter()
            .filter(|(topic, _)| self.topic_filter.is_none_or(|name| name == *topic));
        ClientSnapshot {
            client_id: &client.client_id,
            hostname: &client.hostname,
            version: "V2",
            remote_address: client.remote_address,
            state: client.state as u8,
            ready_count: consumer.ready_count,
            in_flight_count: consumer.in_flight,
            message_count: consumer.delivered,
            finish_count: consumer.finished,
            requeue_count: consumer.requeued,
            connect_ts: client.connect_time / SECOND,
            sample_rate: client.sample_rate,
            deflate: matches!(client.compression, Some(Compression::Deflate { .. })),
            snappy: client.compression == Some(Compression::Snappy),
            authed: client.grant.is_some(),
            auth_identity: client.grant.as_ref().map_or("", |grant| grant.identity()),
            auth_identity_url: client.grant.as_ref().map_or("", |grant| grant.identity_url()),
            user_agent: &client.user_agent,
            topology_zone: &client.topology_zone,
            topology_region: &client.topology_region,
            pub_counts: published
                .map(|(topic, count)| PublishCount { topic, count: *count })
                .collect(),
            tls: client.tls.is_some(),
            tls_cipher_suite: client.tls.as_ref().map_or("", |tls| &tls.cipher_suite),
            tls_version: client.tls.as_ref().map_or("", |tls| tls.version),
            tls_negotiated_protocol: "",
            // Go nsqd reports `true` for every TLS connection.
            tls_negotiated_protocol_is_mutual: client.tls.is_some(),
        }
    }
}
