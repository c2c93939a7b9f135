//! The response of `/api/overview`: the brokers' reports, aggregated by topic and channel.
//!
//! `static/api.js` documents the JSON fields.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{SystemTime, UNIX_EPOCH};

use nsq_lookup::{Node, PodLocation, ReplicationSummary, Topology};
use nsq_peer::{ChannelReport, ShardSummary, TopicReport};
use nsq_settings::{ChannelSettings, FlowLimit, PriorityDepths, TopicSettings};
use serde::Serialize;

/// The brokers and topics of a cluster.
#[derive(Serialize)]
pub struct Overview<'a> {
    name: &'a str,
    /// The server's Unix time in nanoseconds. The UI computes ages from it, because the browser's
    /// clock may be wrong.
    now: u64,
    #[serde(rename = "wanted_hubs")]
    desired_hub_count: u32,
    brokers: Vec<BrokerSummary<'a>>,
    topics: BTreeMap<&'a str, TopicSummary<'a>>,
    shards: Vec<ShardSummary>,
    are_records_lost: bool,
}

#[derive(Serialize)]
struct BrokerSummary<'a> {
    name: &'a str,
    address: SocketAddr,
    http_port: u16,
    #[serde(rename = "place")]
    location: &'a Option<PodLocation>,
    is_hub: bool,
    supports_replication: bool,
    #[serde(rename = "leaving")]
    is_decommissioning: bool,
    #[serde(rename = "topics")]
    topic_count: usize,
    #[serde(rename = "unfinished")]
    unfinished_count: u64,
    disk_used: u64,
    disk_limit: Option<u64>,
    #[serde(rename = "fault")]
    disk_error: &'a Option<String>,
}

#[derive(Default, Serialize)]
struct TopicSummary<'a> {
    declared: Option<&'a TopicSettings>,
    paused: bool,
    #[serde(rename = "brokers")]
    broker_count: u32,
    depth: u64,
    #[serde(rename = "oldest")]
    oldest_timestamp: Option<u64>,
    published: u64,
    retained: u64,
    channels: BTreeMap<&'a str, ChannelSummary<'a>>,
}

#[derive(Default, Serialize)]
struct ChannelSummary<'a> {
    declared: Option<&'a ChannelSettings>,
    dead_letter_topic: Option<String>,
    dead_letters: u64,
    paused: bool,
    orphaned: bool,
    depth: u64,
    in_flight: u64,
    deferred: u64,
    #[serde(rename = "oldest")]
    oldest_timestamp: Option<u64>,
    due_since: Option<u64>,
    next_due_time: Option<u64>,
    limited_by: Option<FlowLimit>,
    #[serde(rename = "consumers")]
    consumer_count: u32,
    finished: u64,
    requeued: u64,
    timed_out: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority_depths: Option<PriorityDepths>,
}

impl<'a> Overview<'a> {
    /// Aggregates `topology` and `replication` for the cluster `name`.
    pub fn new(name: &'a str, topology: &'a Topology, replication: ReplicationSummary) -> Self {
        let (nodes, desired_state) = (topology.nodes(), topology.desired_state());
        let mut topics = BTreeMap::<_, TopicSummary>::new();
        for (topic_name, declared) in desired_state.iter_declared_topics() {
            let topic = topics.entry(&**topic_name).or_default();
            topic.declared = declared.settings.as_ref();
            for (name, settings) in &declared.channels {
                let channel = topic.channels.entry(name).or_default();
                channel.declared = Some(settings);
                channel.dead_letter_topic = settings
                    .dead_letter
                    .as_ref()
                    .map(|dead_letter| dead_letter.resolve_topic_name(topic_name, name));
            }
        }
        for report in nodes.iter().flat_map(|node| &node.report.topics) {
            topics.entry(&report.name).or_default().add_report(report);
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let brokers = nodes.iter().map(|node| BrokerSummary::new(node, &replication)).collect();
        Self {
            name,
            now: now.as_nanos() as u64,
            desired_hub_count: desired_state.hubs,
            brokers,
            topics,
            shards: replication.shards,
            are_records_lost: replication.are_records_lost,
        }
    }
}

impl<'a> BrokerSummary<'a> {
    fn new(
        Node { address, location, report, .. }: &'a Node,
        replication: &ReplicationSummary,
    ) -> Self {
        Self {
            name: &report.name,
            address: SocketAddr::new(*address, report.tcp_port),
            http_port: report.http_port,
            location,
            is_hub: report.is_hub,
            supports_replication: report.is_hub
                && replication.replicating_hubs.contains(&report.name),
            is_decommissioning: report.is_draining,
            topic_count: report.topics.len(),
            unfinished_count: report.count_unfinished_messages(),
            disk_used: report.disk_used,
            disk_limit: report.disk_limit,
            disk_error: &report.disk_error,
        }
    }
}

impl<'a> TopicSummary<'a> {
    fn add_report(&mut self, report: &'a TopicReport) {
        self.paused |= report.paused;
        self.broker_count += 1;
        self.depth += report.depth;
        self.oldest_timestamp = self.oldest_timestamp.into_iter().chain(report.oldest).min();
        self.published += report.published;
        self.retained += report.retained;
        for channel in &report.channels {
            self.channels.entry(&channel.name).or_default().add_report(channel);
        }
    }
}

impl ChannelSummary<'_> {
    fn add_report(&mut self, report: &ChannelReport) {
        self.paused |= report.paused;
        self.orphaned |= report.orphaned;
        self.depth += report.depth;
        self.in_flight += report.in_flight;
        self.deferred += report.deferred;
        self.oldest_timestamp = self.oldest_timestamp.into_iter().chain(report.oldest).min();
        // Release 0.1.0 reports only `oldest`.
        let due_since = report.due_since.or(report.oldest.filter(|_| report.depth > 0));
        self.due_since = self.due_since.into_iter().chain(due_since).min();
        self.next_due_time = self.next_due_time.into_iter().chain(report.next_due_time).min();
        self.limited_by = self.limited_by.or(report.limited_by);
        // A consumer connects to every broker, so a sum would count it repeatedly.
        self.consumer_count = self.consumer_count.max(report.consumers);
        self.finished += report.finished;
        self.requeued += report.requeued;
        self.timed_out += report.timed_out;
        self.dead_letters += report.dead_letters;
        PriorityDepths::accumulate(&mut self.priority_depths, report.priority_depths);
    }
}
