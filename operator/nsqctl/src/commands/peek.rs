//! The `peek` command.

use std::io::{IsTerminal, stdout};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;

use nsq_peer::{BrowsedMessage, BrowsedOrigin, ClientIdentity, MessageState};

use super::search::{MessageSearch, MessageSelection};
use crate::broker_set;
use crate::context::Context;
use crate::output::{escape_for_terminal, format_json_line, print};

/// Search stored messages without consuming them
#[derive(clap::Args)]
#[command(after_help = "Examples:
  nsqctl peek orders billing --newest-first
  nsqctl peek orders --from 15m --key /customer/id --equals 42
  nsqctl peek orders.billing.dead --limit 0 -o json")]
pub struct Args {
    #[command(flatten)]
    selection: MessageSelection,
    /// The maximum number of messages to show; 0 is unlimited
    #[arg(long, value_name = "COUNT", default_value = "20")]
    limit: usize,
    /// Start with the newest message
    #[arg(long)]
    newest_first: bool,
    /// Print only the bodies, unaltered unless they go to a terminal
    #[arg(long)]
    bodies: bool,
    #[command(flatten)]
    brokers: broker_set::Args,
}

impl Args {
    /// Prints the matching messages, one page at a time.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let brokers = self.brokers.resolve_brokers(context).await?;
        let limit = if self.limit == 0 { usize::MAX } else { self.limit };
        let mut params = self.selection.to_params();
        params.extend(self.newest_first.then_some(("order", "newest")));
        let mut search = MessageSearch::new(&brokers, params, limit);
        while let Some(page) = search.fetch_page().await? {
            let mut text = Vec::new();
            for message in page {
                text.extend(self.format_message(message, context)?);
            }
            if !text.is_empty() {
                search.hide_progress();
                print(text).await?;
            }
        }
        Ok(())
    }

    fn format_message(
        &self,
        message: BrowsedMessage,
        context: &Context,
    ) -> anyhow::Result<Vec<u8>> {
        if context.is_json_output() {
            return Ok(format_json_line(&message).into());
        }
        let mut body = match &message.body_base64 {
            Some(encoded) => BASE64_STANDARD.decode(encoded)?,
            None => message.body.as_deref().unwrap_or_default().into(),
        };
        if !self.bodies {
            let time = Timestamp::from_nanosecond(message.timestamp.into())?;
            let prefix = format!("{}  {time:.3}  {}", message.id, describe_message(&message)?);
            body.splice(..0, prefix.bytes());
        }
        if !self.bodies || stdout().is_terminal() {
            body = escape_for_terminal(body).into();
        }
        body.push(b'\n');
        Ok(body)
    }
}

/// Describes a message's state unless it is waiting, and a dead letter's origin, each in parentheses.
fn describe_message(message: &BrowsedMessage) -> anyhow::Result<String> {
    let mut notes = Vec::new();
    if let Some(time) = message.deferred_until {
        notes.push(format!("deferred until {:.0}", Timestamp::from_nanosecond(time.into())?));
    }
    notes.extend(match message.state {
        Some(MessageState::InFlight) => Some("in flight".to_owned()),
        Some(MessageState::DeadLetter) => Some("being dead-lettered".to_owned()),
        Some(MessageState::Retained) => Some("retained".to_owned()),
        Some(MessageState::Waiting | MessageState::Deferred) | None => None,
    });
    notes.extend(message.is_blocking.then(|| "blocks later messages".to_owned()));
    if let Some(BrowsedOrigin { topic, channel, id, attempts, cause, client, .. }) = &message.origin
    {
        let client =
            client.as_ref().map(|ClientIdentity { client_id, address, broker, .. }| {
                format!(", client {client_id} from {address} at {broker}")
            });
        notes.push(format!("was {id}: {cause}{}", client.unwrap_or_default()));
        notes.push(format!("from {topic}/{channel} after {attempts} attempts"));
    }
    Ok(notes.iter().map(|note| format!("({note}) ")).collect())
}
