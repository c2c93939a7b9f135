//! The `rewind` and `redrive` commands, which make a channel redeliver messages.

use jiff::Timestamp;
use nsq_client::{ApiError, build_target};
use nsq_peer::RewindPreview;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::search::explain_missing_endpoint;
use crate::broker_set::{self, BrokerSet};
use crate::context::Context;
use crate::output::{confirm, format_count, format_json_line, print};
use crate::values;

/// Redeliver a topic's retained messages, starting from a given time
#[derive(clap::Args)]
#[command(after_help = "Examples:
  nsqctl rewind orders billing --to 2h
  nsqctl rewind orders billing --to Beginning --yes")]
pub struct Rewind {
    /// Beginning, a time such as 2030-01-31T09:00:00Z, or 15m for that long ago
    #[arg(long, value_name = "TIME", value_parser = values::parse_time)]
    to: String,
    /// Skip the confirmation prompt
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    resource: ChannelArgs,
}

/// Return a channel's dead letters to it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  nsqctl peek orders.billing.dead
  nsqctl redrive orders billing")]
pub struct Redrive {
    /// Only the dead letter with this id
    #[arg(long)]
    id: Option<String>,
    #[command(flatten)]
    resource: ChannelArgs,
}

#[derive(clap::Args)]
struct ChannelArgs {
    #[arg(value_parser = values::parse_name)]
    topic: String,
    #[arg(value_parser = values::parse_name)]
    channel: String,
    #[command(flatten)]
    brokers: broker_set::Args,
}

impl Rewind {
    /// Reports how many messages will be redelivered, asks for confirmation, and rewinds the
    /// channel.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let (ChannelArgs { topic, channel, brokers }, to) = (&self.resource, self.to.as_str());
        let brokers = brokers.resolve_brokers(context).await?;
        brokers.fetch_stats(Some(topic)).await?.require_reachable()?.get_channel(topic, channel)?;
        let target =
            build_target("/channel/rewind", &[("topic", topic), ("channel", channel), ("to", to)]);
        let (preview, location) = (fetch_preview(&brokers, &target).await?, brokers.describe());
        let messages = preview.map_or("the retained messages".into(), |preview| {
            format_count(preview.count, "message")
        });
        let history = preview.map(describe_history).transpose()?.unwrap_or_default();
        let warning = format!(
            "To rewind {topic}/{channel} on {location} delivers {messages} again.{history}"
        );
        confirm(&warning, self.yes).await?;

        // The count changes while the prompt waits.
        let preview = if self.yes { preview } else { fetch_preview(&brokers, &target).await? };
        let count = preview.map(|preview| preview.count);
        for server in brokers.message_api_addresses() {
            brokers.http().post(&server, &target).await?;
        }
        print(match count {
            _ if context.is_json_output() => format_json_line(
                &json!({ "done": "rewind", "topic": topic, "channel": channel, "to": to, "count": count }),
            ),
            Some(0) => format!("the channel {topic}/{channel} has no message to replay since {to}\n"),
            Some(count) => format!(
                "rewound the channel {topic}/{channel} to {to}, which replays {}\n",
                format_count(count, "message")
            ),
            None => format!("rewound the channel {topic}/{channel} to {to}\n"),
        })
        .await
    }
}

/// Sums the previews of the rewind `target`. Returns `None` if a shard cannot count, because it has
/// no leader or runs release 0.1.0, neither of which prevents the rewind.
async fn fetch_preview(brokers: &BrokerSet, target: &str) -> anyhow::Result<Option<RewindPreview>> {
    let is_unavailable = |error: &ApiError| matches!(error.status.as_u16(), 405 | 503);
    let responses = brokers.fetch_from_each(brokers.message_api_addresses(), target).await;
    let previews = responses.into_iter().map(|(_, response)| response);
    match previews.sum::<anyhow::Result<RewindPreview>>() {
        Err(error) if error.downcast_ref().is_some_and(is_unavailable) => Ok(None),
        result => explain_missing_endpoint(result).map(Some),
    }
}

fn describe_history(
    RewindPreview { retained, oldest, .. }: RewindPreview,
) -> anyhow::Result<String> {
    let Some(oldest) = oldest else { return Ok(" The topic retains no message.".to_owned()) };
    let (messages, time) =
        (format_count(retained, "message"), Timestamp::from_nanosecond(oldest.into())?);
    Ok(format!(" The topic retains {messages}, since {time:.0}."))
}

#[derive(Deserialize, Serialize)]
struct RedriveResponse {
    redriven: u64,
}

impl Redrive {
    /// Moves dead letters back to the channel, and prints their count.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let ChannelArgs { topic, channel, brokers } = &self.resource;
        let brokers = brokers.resolve_brokers(context).await?;
        let mut params = vec![("topic", topic.as_str()), ("channel", channel)];
        params.extend(self.id.as_deref().map(|id| ("id", id)));
        let mut redriven = 0;
        for server in brokers.message_api_addresses() {
            let response = explain_missing_endpoint(
                brokers.http().post(&server, &build_target("/channel/redrive", &params)).await,
            )?;
            redriven += serde_json::from_slice::<RedriveResponse>(&response)?.redriven;
        }
        print(match context.is_json_output() {
            true => format_json_line(&RedriveResponse { redriven }),
            false => {
                format!("returned {} to {topic}/{channel}\n", format_count(redriven, "dead letter"))
            }
        })
        .await
    }
}
