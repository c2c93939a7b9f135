//! Aggregates the brokers' `/stats` responses.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use nsq_peer::{ChannelReport, TopicReport};
use nsq_settings::{FlowLimit, PriorityDepths};
use serde::{Deserialize, Serialize};

use crate::error::CliError;

/// One broker's response to `/stats`.
#[derive(Deserialize)]
pub struct StatsResponse {
    health: String,
    topics: Option<Vec<TopicResponse>>,
}

#[derive(Deserialize)]
struct TopicResponse {
    topic_name: String,
    depth: u64,
    #[serde(default)]
    retained_count: u64,
    paused: bool,
    channels: Option<Vec<ChannelResponse>>,
}

#[derive(Deserialize)]
struct ChannelResponse {
    channel_name: String,
    clients: Option<Vec<ClientResponse>>,
    #[serde(flatten)]
    stats: ChannelStats,
}

#[derive(Deserialize)]
struct ClientResponse {
    ready_count: i64,
}

/// The statistics of all brokers at one time, summed by topic and channel.
#[derive(Serialize)]
pub struct StatsSnapshot {
    brokers: Vec<BrokerStatus>,
    topics: BTreeMap<String, TopicStats>,
    #[serde(skip)]
    time: Instant,
}

/// A broker's address and health.
#[derive(Serialize)]
pub struct BrokerStatus {
    address: String,
    reachable: bool,
    /// `OK`, or an error message.
    health: String,
}

/// A topic's statistics, summed over brokers.
#[derive(Default, Serialize)]
pub struct TopicStats {
    /// The number of messages that have not reached a channel.
    pub depth: u64,
    /// The number of messages that are kept for a rewind or a redrive, finished or not.
    #[serde(skip)]
    pub retained_count: u64,
    pub paused: bool,
    pub channels: BTreeMap<String, ChannelStats>,
}

/// A channel's statistics, summed over brokers.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ChannelStats {
    pub depth: u64,
    pub backend_depth: u64,
    pub in_flight_count: u64,
    pub deferred_count: u64,
    pub message_count: u64,
    pub requeue_count: u64,
    pub timeout_count: u64,
    /// The part of `depth` with each priority, if the channel has `priority`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_depths: Option<PriorityDepths>,
    /// The number of connections. One consumer may have several.
    pub client_count: u64,
    pub paused: bool,
    pub orphaned: bool,
    /// The setting that keeps queued messages from a ready consumer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limited_by: Option<FlowLimit>,
    /// When the next deferred message is due, in Unix seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_due_ts: Option<i64>,
    /// Whether a client has a RDY count above 0. Always `false` unless clients were requested.
    #[serde(skip)]
    pub has_ready_client: bool,
    /// Each broker's `message_count`, by address.
    #[serde(skip)]
    message_counts: HashMap<String, u64>,
}

/// A channel's throughput, in messages per second.
#[derive(Default, Serialize)]
pub struct Rates {
    pub ingress: u64,
    pub egress: u64,
}

impl BrokerStatus {
    /// Returns the HTTP address, without credentials.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Returns whether the broker responded to `/stats`.
    pub fn is_reachable(&self) -> bool {
        self.reachable
    }

    /// Returns why the broker is unhealthy or unreachable, or `None` if it is healthy.
    pub fn error(&self) -> Option<&str> {
        (self.health != "OK").then_some(&self.health)
    }
}

impl ChannelStats {
    /// Returns the number of messages that are queued, in flight or deferred.
    pub fn unfinished_count(&self) -> u64 {
        self.depth + self.in_flight_count + self.deferred_count
    }

    fn add(&mut self, broker: &str, other: &Self) {
        self.depth += other.depth;
        self.backend_depth += other.backend_depth;
        self.in_flight_count += other.in_flight_count;
        self.deferred_count += other.deferred_count;
        self.message_count += other.message_count;
        self.requeue_count += other.requeue_count;
        self.timeout_count += other.timeout_count;
        PriorityDepths::accumulate(&mut self.priority_depths, other.priority_depths);
        self.client_count += other.client_count;
        self.paused |= other.paused;
        self.orphaned |= other.orphaned;
        self.limited_by = self.limited_by.or(other.limited_by);
        self.next_due_ts = self.next_due_ts.into_iter().chain(other.next_due_ts).min();
        self.message_counts.insert(broker.to_owned(), other.message_count);
    }
}

impl StatsSnapshot {
    /// Sums the responses, which are paired with their brokers' addresses.
    pub fn new(responses: Vec<(String, anyhow::Result<StatsResponse>)>) -> Self {
        let (mut brokers, mut topics) = (Vec::new(), BTreeMap::<_, TopicStats>::new());
        for (address, response) in responses {
            let address = nsq_flags::redact_address(&address);
            let reachable = response.is_ok();
            let StatsResponse { health, topics: broker_topics } =
                response.unwrap_or_else(|error| StatsResponse {
                    health: format!("{error:#}"),
                    topics: None,
                });
            for entry in broker_topics.into_iter().flatten() {
                let topic = topics.entry(entry.topic_name).or_default();
                topic.depth += entry.depth;
                topic.retained_count += entry.retained_count;
                topic.paused |= entry.paused;
                for entry in entry.channels.into_iter().flatten() {
                    let channel = topic.channels.entry(entry.channel_name).or_default();
                    channel.add(&address, &entry.stats);
                    let mut clients = entry.clients.iter().flatten();
                    channel.has_ready_client |= clients.any(|client| client.ready_count > 0);
                }
            }
            brokers.push(BrokerStatus { address, reachable, health });
        }
        Self { brokers, topics, time: Instant::now() }
    }

    /// Returns the brokers that were queried.
    pub fn brokers(&self) -> &[BrokerStatus] {
        &self.brokers
    }

    /// Returns the topics by name.
    pub fn topics(&self) -> &BTreeMap<String, TopicStats> {
        &self.topics
    }

    /// Converts the topics to the form in which a broker reports them, as far as `/stats` has it.
    pub fn to_topic_reports(&self) -> Vec<TopicReport> {
        let to_channel_report = |(name, stats): (&String, &ChannelStats)| ChannelReport {
            name: name.clone(),
            depth: stats.depth,
            in_flight: stats.in_flight_count,
            deferred: stats.deferred_count,
            consumers: stats.client_count as u32,
            unready_consumers: if stats.has_ready_client { 0 } else { stats.client_count as u32 },
            orphaned: stats.orphaned,
            paused: stats.paused,
            next_due_time: stats
                .next_due_ts
                .map(|time| time.unsigned_abs().saturating_mul(1_000_000_000)),
            limited_by: stats.limited_by,
            ..ChannelReport::default()
        };
        let to_topic_report = |(name, stats): (&String, &TopicStats)| TopicReport {
            name: name.clone(),
            depth: stats.depth,
            paused: stats.paused,
            channels: stats.channels.iter().map(to_channel_report).collect(),
            ..TopicReport::default()
        };
        self.topics.iter().map(to_topic_report).collect()
    }

    /// Returns each unhealthy or unreachable broker with its error.
    pub fn unhealthy_brokers(&self) -> impl Iterator<Item = (&BrokerStatus, &str)> {
        self.brokers.iter().filter_map(|broker| Some((broker, broker.error()?)))
    }

    /// Returns each broker that did not respond, with its error.
    pub fn unreachable_brokers(&self) -> impl Iterator<Item = (&BrokerStatus, &str)> {
        self.unhealthy_brokers().filter(|(broker, _)| !broker.reachable)
    }

    /// Fails if there are brokers and none of them responded.
    pub fn require_reachable(self) -> anyhow::Result<Self> {
        match self.brokers.first() {
            Some(first) if self.unreachable_brokers().count() == self.brokers.len() => {
                anyhow::bail!("{}", first.health)
            }
            _ => Ok(self),
        }
    }

    /// Returns the statistics of `topic`, or a not-found error.
    pub fn get_topic(&self, topic: &str) -> Result<&TopicStats, CliError> {
        self.topics
            .get(topic)
            .ok_or_else(|| CliError::NotFound(format!("the topic {topic} does not exist")))
    }

    /// Returns the statistics of `channel` in `topic`, or a not-found error.
    pub fn get_channel(&self, topic: &str, channel: &str) -> Result<&ChannelStats, CliError> {
        let make_error =
            || CliError::NotFound(format!("the topic {topic} has no channel {channel}"));
        self.get_topic(topic)?.channels.get(channel).ok_or_else(make_error)
    }

    /// Computes a channel's rates since `previous`. Counters are compared per broker, because they
    /// reset when a broker restarts.
    pub fn compute_rates(&self, previous: &Self, topic: &str, channel: &str) -> Rates {
        let (Ok(now), Ok(before)) =
            (self.get_channel(topic, channel), previous.get_channel(topic, channel))
        else {
            return Rates::default();
        };
        let count_increase = |(broker, count): (&String, &u64)| {
            count.saturating_sub(*before.message_counts.get(broker).unwrap_or(count))
        };
        let ingress_count: u64 = now.message_counts.iter().map(count_increase).sum();
        let seconds = (self.time - previous.time).as_secs_f64();
        let rate = |count: u64| (count as f64 / seconds).round() as u64;
        Rates {
            ingress: rate(ingress_count),
            egress: rate((ingress_count + before.depth).saturating_sub(now.depth)),
        }
    }
}
