//! The `status` command, and the table rows that it shares with `top`.

use bytesize::ByteSize;
use nsq_diagnosis::{
    Diagnosis, Finding, FindingCode, ShardState, classify_shard, format_hubs, list_in_sync_hubs,
};
use nsq_peer::ShardSummary;
use nsq_settings::FlowLimit;
use serde::Serialize;

use crate::broker_set;
use crate::context::Context;
use crate::diagnosis::{DiagnosisOutput, fetch_diagnosis, format_diagnosis};
use crate::output::{escape_for_terminal, format_json_line, format_table, print};
use crate::shards::{ShardsResponse, fetch_shards};
use crate::stats::{ChannelStats, StatsSnapshot};
use crate::values;

/// Show the brokers, shards, topics and channels, with their statistics
#[derive(clap::Args)]
#[command(after_help = "Examples:
  nsqctl status
  nsqctl status orders -o json | jq .topics.orders.channels.billing.depth")]
pub struct Args {
    /// Only this topic
    #[arg(value_parser = values::parse_name)]
    topic: Option<String>,
    #[command(flatten)]
    brokers: broker_set::Args,
}

#[derive(Serialize)]
struct StatusOutput<'a> {
    #[serde(flatten)]
    snapshot: &'a StatsSnapshot,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    shards: Vec<ShardOutput<'a>>,
    #[serde(flatten)]
    diagnosis: DiagnosisOutput<'a>,
}

#[derive(Serialize)]
struct ShardOutput<'a> {
    #[serde(flatten)]
    summary: &'a ShardSummary,
    state: ShardState,
}

impl Args {
    /// Prints the current statistics once.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let brokers = self.brokers.resolve_brokers(context).await?;
        let snapshot = brokers.fetch_stats(self.topic.as_deref()).await?.require_reachable()?;
        self.topic.as_ref().map(|topic| snapshot.get_topic(topic)).transpose()?;
        let diagnosis = fetch_diagnosis(&brokers, self.topic.as_deref()).await?;
        // The brokers' statistics are useful even while discovery is down.
        let ShardsResponse { shards, are_records_lost } = fetch_shards(&brokers)
            .await
            .inspect_err(|error| tracing::warn!("{error:#}"))
            .unwrap_or_default();
        if are_records_lost {
            tracing::warn!("the shards' records are lost, so their states may be wrong");
        }
        if context.is_json_output() {
            let shards = shards
                .iter()
                .map(|summary| ShardOutput { summary, state: classify_shard(summary) });
            let output = StatusOutput {
                snapshot: &snapshot,
                shards: shards.collect(),
                diagnosis: (&diagnosis).into(),
            };
            return print(format_json_line(&output)).await;
        }
        let headings = ["TOPIC", "CHANNEL", "DEPTH", "IN FLIGHT", "DEFERRED", "CLIENTS", "STATE"];
        let rows = build_rows(&snapshot).into_iter().map(|row| {
            let [depth, in_flight, deferred, clients] = row.format_counts();
            let (topic, channel) = (row.topic.to_owned(), row.channel_label().to_owned());
            [topic, channel, depth, in_flight, deferred, clients, row.state.to_owned()]
        });
        print(format!(
            "{}{}\n{}{}{}",
            format_broker_count(&brokers.describe(), &snapshot, count_full_disks(&diagnosis)),
            format_diagnosis(&diagnosis, Finding::is_problem),
            format_shard_table(&shards),
            format_table(headings, rows.collect()),
            format_priority_table(&snapshot)
        ))
        .await
    }
}

/// Formats `shards` as a table followed by an empty line, or as nothing if there are none.
fn format_shard_table(shards: &[ShardSummary]) -> String {
    if shards.is_empty() {
        return String::new();
    }
    let rows = shards.iter().map(|shard| {
        let max_lag_bytes = shard.replicas.iter().filter_map(|replica| replica.lag_bytes).max();
        [
            shard.shard.to_string(),
            shard.live_leader.map_or("-".to_owned(), |hub| format!("hub {hub}")),
            format_hubs(&list_in_sync_hubs(shard)),
            max_lag_bytes.map_or("-".to_owned(), |bytes| ByteSize(bytes).to_string()),
            format!("{:?}", classify_shard(shard)),
        ]
    });
    format_table(["SHARD", "LEADER", "IN SYNC", "LAG", "STATE"], rows.collect()) + "\n"
}

/// Formats an empty line and a table of the priorities that have queued messages, highest first, or
/// nothing if there are none.
fn format_priority_table(snapshot: &StatsSnapshot) -> String {
    let mut rows = Vec::new();
    for (topic_name, topic) in snapshot.topics() {
        for (name, channel) in &topic.channels {
            let depths = channel.priority_depths.unwrap_or_default().0.into_iter().enumerate();
            rows.extend(depths.rev().filter(|(_, depth)| *depth > 0).map(|(priority, depth)| {
                [topic_name.clone(), name.clone(), priority.to_string(), depth.to_string()]
            }));
        }
    }
    if rows.is_empty() {
        return String::new();
    }
    format!("\n{}", format_table(["TOPIC", "CHANNEL", "PRIORITY", "DEPTH"], rows))
}

fn count_full_disks(diagnosis: &Diagnosis) -> usize {
    diagnosis.findings().iter().filter(|finding| finding.code == FindingCode::DiskFull).count()
}

/// Formats the count of healthy brokers. `/stats` calls one with a full disk healthy.
fn format_broker_count(name: &str, snapshot: &StatsSnapshot, full_disk_count: usize) -> String {
    let count = snapshot.brokers().len();
    let healthy_count =
        count.saturating_sub(snapshot.unhealthy_brokers().count() + full_disk_count);
    format!("{name}: {healthy_count} of {count} brokers are healthy\n")
}

/// Formats the count of healthy brokers, followed by each unhealthy broker's error.
pub fn format_health_summary(name: &str, snapshot: &StatsSnapshot) -> String {
    let mut text = format_broker_count(name, snapshot, 0);
    for (broker, error) in snapshot.unhealthy_brokers() {
        text += &(escape_for_terminal(format!("  {}: {error}", broker.address())) + "\n");
    }
    text
}

/// A table row: a channel or, if `channel` is `None`, the messages queued in a topic itself.
pub struct Row<'a> {
    pub topic: &'a str,
    pub channel: Option<&'a str>,
    pub depth: u64,
    in_flight_count: u64,
    deferred_count: u64,
    client_count: u64,
    pub state: &'static str,
}

impl Row<'_> {
    /// Returns the text of the CHANNEL column.
    pub fn channel_label(&self) -> &str {
        self.channel.unwrap_or("(none)")
    }

    /// Returns the text of the DEPTH, IN FLIGHT, DEFERRED and CLIENTS columns.
    pub fn format_counts(&self) -> [String; 4] {
        [self.depth, self.in_flight_count, self.deferred_count, self.client_count]
            .map(|count| count.to_string())
    }
}

/// Returns a row for each channel, and for each topic that is paused, has a depth or has no
/// channel.
pub fn build_rows(snapshot: &StatsSnapshot) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    for (name, topic) in snapshot.topics() {
        if topic.channels.is_empty() || topic.depth > 0 || topic.paused {
            let state = if topic.paused { "paused" } else { "active" };
            rows.push(Row {
                topic: name,
                channel: None,
                depth: topic.depth,
                in_flight_count: 0,
                deferred_count: 0,
                client_count: 0,
                state,
            });
        }
        rows.extend(topic.channels.iter().map(|(channel, stats)| Row {
            topic: name,
            channel: Some(channel),
            depth: stats.depth,
            in_flight_count: stats.in_flight_count,
            deferred_count: stats.deferred_count,
            client_count: stats.client_count,
            state: match stats {
                ChannelStats { orphaned: true, .. } => "orphaned",
                ChannelStats { paused: true, .. } => "paused",
                _ if topic.paused => "topic-paused",
                ChannelStats { limited_by: Some(FlowLimit::RateLimit), .. } => "rate-limited",
                ChannelStats { limited_by: Some(FlowLimit::MaxInFlight), .. } => {
                    "in-flight-limited"
                }
                _ => "active",
            },
        }));
    }
    rows
}
