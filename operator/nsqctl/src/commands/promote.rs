//! The `promote` command.

use anyhow::{Context as _, ensure};
use bytesize::ByteSize;
use jiff::Timestamp;
use nsq_diagnosis::{find_newest_replica, format_hubs, list_in_sync_hubs};
use nsq_peer::{ReplicaSummary, ShardSummary};
use serde_json::json;

use crate::broker_set;
use crate::context::Context;
use crate::error::make_usage_error;
use crate::output::{confirm, format_json_line, format_table, print};
use crate::shards::fetch_shards;

/// Make an out-of-sync replica the leader of its shard, losing the messages that it lacks
///
/// Use it only if every in-sync replica is permanently lost. While one is reachable, the shard
/// fails over automatically, and this command is rejected.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nsqctl promote --shard 0 --hub 1")]
pub struct Args {
    /// The shard that has no leader
    #[arg(long)]
    shard: u32,
    /// The ordinal of the hub whose replica becomes the leader
    #[arg(long, value_name = "ORDINAL")]
    hub: u32,
    /// Skip the confirmation prompt
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    brokers: broker_set::Args,
}

impl Args {
    /// Reports what the promotion loses, asks for confirmation, and promotes the replica.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let Self { shard, hub, .. } = self;
        let brokers = self.brokers.resolve_brokers(context).await?;
        brokers.require_whole_cluster("promote")?;
        let server = brokers.lookup_addresses().into_iter().next().ok_or_else(|| {
            make_usage_error("promote requires a cluster or --lookupd-http-address")
        })?;
        let (response, location) = (fetch_shards(&brokers).await?, brokers.describe());
        ensure!(
            !response.are_records_lost,
            "the shards' records are lost; start every hub, so that discovery rebuilds them"
        );
        let summary = response.shards.iter().find(|summary| summary.shard == shard);
        let summary =
            summary.ok_or_else(|| make_usage_error(format!("{location} has no shard {shard}")))?;
        let replica = find_candidate(summary, hub).map_err(make_usage_error)?;
        let warning = format!(
            "Reachable replicas of shard {shard} on {location}:\n{}\n{}",
            format_replica_table(summary),
            describe_loss(summary, replica)
        );
        confirm(&warning, self.yes).await?;

        // The version makes discovery reject the request if the record has changed since the prompt.
        let target = format!("/shard/promote?shard={shard}&hub={hub}&version={}", summary.version);
        let response = brokers.http().post(&server, &target).await;
        response.with_context(|| format!("cannot promote hub {hub} to lead shard {shard}"))?;
        print(match context.is_json_output() {
            true => format_json_line(&json!({ "done": "promote", "shard": shard, "hub": hub })),
            false => format!("promoted hub {hub} to lead shard {shard}\n"),
        })
        .await
    }
}

/// Returns the replica on `hub`, or the reason that it must not be promoted.
fn find_candidate(summary: &ShardSummary, hub: u32) -> Result<&ReplicaSummary, String> {
    let shard = summary.shard;
    let in_sync_hubs = list_in_sync_hubs(summary);
    if summary.leader.is_none() || !in_sync_hubs.is_empty() {
        return Err(match in_sync_hubs.is_empty() {
            true => format!("shard {shard} has not started, and starts when hub {shard} does"),
            false => format!(
                "shard {shard} needs no forced promotion: it is in sync on the reachable {}",
                format_hubs(&in_sync_hubs)
            ),
        });
    }
    summary.replicas.iter().find(|replica| replica.hub == hub).ok_or_else(|| {
        let hubs = format_hubs(&summary.replicas.iter().map(|replica| replica.hub).collect());
        format!("hub {hub} is unreachable or has no replica of shard {shard}; reported by: {hubs}")
    })
}

fn get_last_in_sync_time(replica: &ReplicaSummary) -> Option<Timestamp> {
    Timestamp::from_nanosecond(nsq_diagnosis::get_last_in_sync_time(replica)?.into()).ok()
}

fn format_replica_table(summary: &ShardSummary) -> String {
    let rows = summary.replicas.iter().map(|replica| {
        [
            replica.hub.to_string(),
            format!("{:?}", replica.state),
            ByteSize(replica.stored_bytes).to_string(),
            get_last_in_sync_time(replica)
                .map_or("unknown".to_owned(), |time| format!("{time:.3}")),
            replica.error.clone().unwrap_or_else(|| "-".to_owned()),
        ]
    });
    format_table(["HUB", "STATE", "SIZE", "LAST IN SYNC", "ERROR"], rows.collect())
}

fn describe_loss(summary: &ShardSummary, replica: &ReplicaSummary) -> String {
    let (shard, hub) = (summary.shard, replica.hub);
    let time = get_last_in_sync_time(replica);
    let loss = match time {
        Some(time) => format!("everything committed to shard {shard} after {time:.3}"),
        None if replica.stored_bytes == 0 => {
            format!("all of shard {shard}, an unknown amount, because the replica is empty")
        }
        None => format!(
            "an unknown amount of shard {shard}, possibly all of it, because the replica has never \
             been in sync or its catch-up was interrupted"
        ),
    };
    let mut text = format!(
        "Promoting hub {hub} loses {loss}. This includes acknowledged messages.\n\
         Finished messages may be redelivered.\n\
         The shard was last in sync on {}. If that data returns, it is overwritten.",
        format_hubs(&summary.in_sync_hubs)
    );
    if let Some(newest) = find_newest_replica(summary)
        && get_last_in_sync_time(newest) > time
    {
        text += &format!("\nHub {} has a more recent replica, which is overwritten.", newest.hub);
    }
    text
}
