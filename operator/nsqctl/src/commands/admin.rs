//! The `pause`, `unpause`, `empty` and `delete` commands.

use std::fmt;

use anyhow::Context as _;
use nsq_catalog::CatalogKey;
use nsq_client::build_target;
use serde::Deserialize;
use serde_json::json;

use crate::broker_set::{self, BrokerSet, BrokerSource};
use crate::context::Context;
use crate::error::{CliError, is_not_found};
use crate::output::{confirm, format_count, format_json_line, print};
use crate::stats::ChannelStats;
use crate::values;

/// An administrative operation on a topic or a channel.
#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Pause,
    Unpause,
    Empty,
    Delete,
}

/// Writes the last segment of the operation's HTTP path.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Pause => "pause",
            Self::Unpause => "unpause",
            Self::Empty => "empty",
            Self::Delete => "delete",
        })
    }
}

/// The topic or channel that an action applies to.
#[derive(clap::Args)]
pub struct Args {
    #[arg(value_parser = values::parse_name)]
    topic: String,
    /// The channel [default: the topic itself]
    #[arg(value_parser = values::parse_name)]
    channel: Option<String>,
    #[command(flatten)]
    brokers: broker_set::Args,
}

/// The arguments of an action that discards messages.
#[derive(clap::Args)]
pub struct DestructiveArgs {
    /// Skip the confirmation prompt
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    resource: Args,
}

#[derive(Deserialize)]
struct InfoResponse {
    role: Option<String>,
}

impl DestructiveArgs {
    /// Reports how many messages `action` discards, asks for confirmation, and applies it.
    pub async fn run(self, action: Action, context: &Context) -> anyhow::Result<()> {
        let Args { topic, channel, brokers } = &self.resource;
        let brokers = brokers.resolve_brokers(context).await?;
        let snapshot = brokers.fetch_stats(Some(topic)).await?.require_reachable()?;
        let topic_stats = snapshot.get_topic(topic)?;
        let count = match channel {
            Some(channel) => snapshot.get_channel(topic, channel)?.unfinished_count(),
            None if action == Action::Empty => topic_stats.depth,
            None => {
                topic_stats.depth
                    + topic_stats.channels.values().map(ChannelStats::unfinished_count).sum::<u64>()
            }
        };
        let (resource, location) = (describe_key(&self.resource.to_key()), brokers.describe());
        let mut warning = format!(
            "To {action} {resource} on {location} discards {}.",
            format_count(count, "message")
        );
        if channel.is_none() && !topic_stats.channels.is_empty() {
            let effect = if action == Action::Empty {
                "keep their messages"
            } else {
                "are deleted too, and their messages are included"
            };
            warning += &format!(" Its channels {effect}.");
        }
        if channel.is_none() && topic_stats.retained_count > 0 {
            warning += &format!(
                " It also discards the history for rewinds and redrives: {}.",
                format_count(topic_stats.retained_count, "retained message")
            );
        }
        if let unreachable_count @ 1.. = snapshot.unreachable_brokers().count() {
            warning += &format!(
                " {} did not respond, and may hold more.",
                format_count(unreachable_count as u64, "broker")
            );
        }
        confirm(&warning, self.yes).await?;
        self.resource.apply(action, &brokers, context).await
    }
}

impl Args {
    /// Applies `action` without confirmation.
    pub async fn run(self, action: Action, context: &Context) -> anyhow::Result<()> {
        self.apply(action, &self.brokers.resolve_brokers(context).await?, context).await
    }

    fn to_key(&self) -> CatalogKey {
        CatalogKey::new(&self.topic, self.channel.as_deref())
    }

    async fn apply(
        &self,
        action: Action,
        brokers: &BrokerSet,
        context: &Context,
    ) -> anyhow::Result<()> {
        let key = self.to_key();
        apply_action(action, &key, brokers).await?;
        let resource = describe_key(&key);
        print(match context.is_json_output() {
            true => format_json_line(
                &json!({ "done": action.to_string(), "topic": self.topic, "channel": self.channel }),
            ),
            false if action == Action::Empty => format!("emptied {resource}\n"),
            false => format!("{action}d {resource}\n"),
        })
        .await
    }
}

/// Names the topic or channel `key` in a message.
pub(super) fn describe_key(key: &CatalogKey) -> String {
    match &key.channel {
        Some(channel) => format!("the channel {}/{channel}", key.topic),
        None => format!("the topic {}", key.topic),
    }
}

/// Returns `path` with the parameters that name `key`.
pub(super) fn build_key_target(path: &str, key: &CatalogKey) -> String {
    let mut params = vec![("topic", key.topic.as_str())];
    params.extend(key.channel.as_deref().map(|channel| ("channel", channel)));
    build_target(path, &params)
}

/// Returns the target of NSQ's call `verb`, such as `pause`, for the topic or channel `key`.
pub(super) fn build_change_target(verb: impl fmt::Display, key: &CatalogKey) -> String {
    let kind = if key.is_topic() { "topic" } else { "channel" };
    build_key_target(&format!("/{kind}/{verb}"), key)
}

/// Applies `action` to the topic or channel `key` on all of `brokers`.
pub(super) async fn apply_action(
    action: Action,
    key: &CatalogKey,
    brokers: &BrokerSet,
) -> anyhow::Result<()> {
    let target = build_change_target(action, key);
    let (mut is_found, mut failure) = (false, None);
    for address in select_recipients(action, brokers).await? {
        match brokers.http().post(&address, &target).await {
            Ok(_) => is_found = true,
            Err(error) if is_not_found(&error) => {}
            Err(error) => failure = Some(error),
        }
    }
    let resource = describe_key(key);
    if let Some(error) = failure {
        let scope = if is_found { " on every broker" } else { "" };
        return Err(error).with_context(|| format!("cannot {action} {resource}{scope}"));
    }
    if !is_found {
        return Err(CliError::NotFound(format!("{resource} does not exist")).into());
    }
    Ok(())
}

/// Returns the addresses to send `action` to. One hub applies it to its whole cluster, while
/// standalone brokers each need the request.
async fn select_recipients(action: Action, brokers: &BrokerSet) -> anyhow::Result<Vec<String>> {
    let addresses = brokers.list_admin_addresses().await?;
    let is_hub = |info: &anyhow::Result<InfoResponse>| {
        info.as_ref().is_ok_and(|info| info.role.as_deref() == Some("hub"))
    };
    let infos = brokers.fetch_from_each(addresses.clone(), "/info").await;
    Ok(match (infos.into_iter().find(|(_, info)| is_hub(info)), brokers.source()) {
        (_, BrokerSource::Direct(_)) => addresses,
        (Some((hub, _)), _) => vec![hub],
        // Delete the registration too, or brokers would recreate the topic's channels from
        // nsqlookupd.
        (None, BrokerSource::Lookup(lookup)) if action == Action::Delete => {
            [lookup.addresses(), &addresses].concat()
        }
        (None, _) => addresses,
    })
}
