//! The `message` commands, which delete, dead-letter or retry selected messages.

use anyhow::Context as _;
use nsq_client::build_target;
use nsq_peer::{EditAction, EditCounts};
use serde_json::{Value, json};

use super::search::{MessageSelection, count_messages, explain_missing_endpoint};
use crate::broker_set::{self, BrokerSet};
use crate::context::Context;
use crate::error::{CliError, make_usage_error};
use crate::output::{confirm, format_count, format_json_line, print};

/// Delete, dead-letter or retry single messages, selected as for peek
#[derive(clap::Args)]
#[command(after_help = "Examples:
  nsqctl message dead-letter orders billing --id 18f2a4c07b310000
  nsqctl message delete reminders --key /orderId --equals 42 --yes
  nsqctl message retry orders billing --state deferred")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Delete messages from one channel or from all; this also cancels delayed ones
    Delete(EditArgs),
    /// Move messages to their channel's dead-letter topic
    #[command(mut_arg("channel", |arg| arg.required(true)))]
    DeadLetter(EditArgs),
    /// Deliver messages now, without counting an attempt
    Retry(EditArgs),
}

#[derive(clap::Args)]
struct EditArgs {
    #[command(flatten)]
    selection: MessageSelection,
    /// Skip the confirmation prompt, which --id does too
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    brokers: broker_set::Args,
}

impl Args {
    /// Applies the action to the selected messages, and prints their count.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        match self.command {
            Command::Delete(args) => args.run(EditAction::Delete, context).await,
            Command::DeadLetter(args) => args.run(EditAction::DeadLetter, context).await,
            Command::Retry(args) => args.run(EditAction::Retry, context).await,
        }
    }
}

impl EditArgs {
    async fn run(self, action: EditAction, context: &Context) -> anyhow::Result<()> {
        let Self { selection, yes, brokers } = self;
        if !selection.has_condition() {
            return Err(make_usage_error(
                "select the messages with --id, --equals, --matches, --from, --to, --state or --origin",
            ));
        }
        let (brokers, queue) =
            (brokers.resolve_brokers(context).await?, selection.describe_queue());
        let params = selection.to_params();
        if !yes && !selection.has_id() {
            let (count, location) =
                (count_messages(&brokers, params.clone()).await?, brokers.describe());
            confirm(&format!("This will {action} {count} of {queue} on {location}."), false)
                .await?;
        }

        let EditCounts { edited, skipped } = send_edit(&brokers, action, &params).await?;
        if edited + skipped == 0 && selection.has_id() {
            return Err(CliError::NotFound(format!("{queue} has no such message")).into());
        }
        let field = action.response_field();
        let summary =
            format!("{} {} of {queue}", field.replace('_', "-"), format_count(edited, "message"));
        print(match skipped {
            _ if context.is_json_output() => {
                format_json_line(&json!({ field: edited, "skipped": skipped }))
            }
            0 => format!("{summary}\n"),
            _ => format!("{summary}, and skipped {skipped} to which {action} does not apply\n"),
        })
        .await
    }
}

async fn send_edit(
    brokers: &BrokerSet,
    action: EditAction,
    params: &[(&str, &str)],
) -> anyhow::Result<EditCounts> {
    let target = build_target(&format!("/messages/{action}"), params);
    let mut counts = EditCounts::default();
    for server in brokers.message_api_addresses() {
        let response = explain_missing_endpoint(brokers.http().post(&server, &target).await)?;
        let response: Value = serde_json::from_slice(&response)?;
        let get_count = |field: &str| {
            response[field]
                .as_u64()
                .with_context(|| format!("the response of {server} lacks {field}"))
        };
        counts += EditCounts {
            edited: get_count(action.response_field())?,
            skipped: get_count("skipped")?,
        };
    }
    Ok(counts)
}
