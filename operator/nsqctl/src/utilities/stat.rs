//! The `stat` command, also known as `nsq_stat`.

use std::num::NonZeroU64;
use std::time::Duration;

use serde_json::json;

use crate::broker_set;
use crate::context::Context;
use crate::output::{format_json_line, print};
use crate::stats::{ChannelStats, Rates};
use crate::values;

const HEADING: &str = "\
------rate------+----------------depth----------------+--------------metadata---------------
ingress  egress |   total     mem    disk inflt   def |     req     t-o         msgs clients
";
const LINES_PER_HEADING: u64 = 25;

/// Print a channel's statistics, one line per interval
#[derive(clap::Args)]
#[command(after_help = "Examples:
  nsqctl stat --topic orders --channel billing
  nsq_stat -topic orders -channel billing -count 5 -lookupd-http-address 127.0.0.1:4161")]
pub struct Args {
    /// The topic
    #[arg(long, value_parser = values::parse_name)]
    topic: String,
    /// The channel
    #[arg(long, value_parser = values::parse_name)]
    channel: String,
    /// The time between lines
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = values::parse_positive_duration)]
    interval: Duration,
    /// Exit after this many lines
    #[arg(long)]
    count: Option<NonZeroU64>,
    #[command(flatten)]
    brokers: broker_set::Args,
}

impl Args {
    /// Prints lines until `--count` is reached or a signal arrives.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        context.shutdown().run_until_cancelled(self.print_samples(context)).await.unwrap_or(Ok(()))
    }

    async fn print_samples(&self, context: &Context) -> anyhow::Result<()> {
        let (brokers, topic, channel) =
            (self.brokers.resolve_brokers(context).await?, &self.topic, &self.channel);
        let fetch_sample = async || {
            let snapshot = brokers.fetch_stats(Some(topic)).await?.require_reachable()?;
            snapshot.unreachable_brokers().for_each(|(_, error)| tracing::warn!("{error}"));
            snapshot.get_channel(topic, channel)?;
            anyhow::Ok(snapshot)
        };
        let mut previous = fetch_sample().await?;
        for line_index in 0..self.count.map_or(u64::MAX, NonZeroU64::get) {
            if line_index % LINES_PER_HEADING == 0 && !context.is_json_output() {
                print(HEADING).await?;
            }
            tokio::time::sleep(self.interval).await;
            let snapshot = fetch_sample().await?;
            let rates = snapshot.compute_rates(&previous, topic, channel);
            let stats = snapshot.get_channel(topic, channel)?;
            let mut entry = json!(stats);
            entry["rates"] = json!(rates);
            print(if context.is_json_output() {
                format_json_line(&entry)
            } else {
                format_line(&rates, stats)
            })
            .await?;
            previous = snapshot;
        }
        Ok(())
    }
}

fn format_line(Rates { ingress, egress }: &Rates, stats: &ChannelStats) -> String {
    let ChannelStats { depth, backend_depth: disk, in_flight_count, deferred_count, .. } = stats;
    let ChannelStats { requeue_count, timeout_count, message_count, client_count, .. } = stats;
    let memory = depth.saturating_sub(*disk);
    format!(
        "{ingress:7} {egress:7} | {depth:7} {memory:7} {disk:7} {in_flight_count:5} \
         {deferred_count:5} | {requeue_count:7} {timeout_count:7} {message_count:12} \
         {client_count:7}\n"
    )
}
