//! The `can-i` command.

use anyhow::Context as _;
use clap::ValueEnum;
use nsq_api::gateway::Decision;
use nsq_client::build_target;

use super::search::add_context_if_not_found;
use crate::broker_set::{self, BrokerSet, BrokerSource};
use crate::context::Context;
use crate::error::{CliError, make_usage_error};
use crate::kubernetes::TicketDenied;
use crate::output::{escape_for_terminal, format_json_line, print};
use crate::values;

/// Check whether you or a pod may use a topic or a channel, and explain why
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kubectl nsq -n shop can-i empty orders billing
  kubectl nsq -n shop can-i subscribe orders billing --service-account finance/billing")]
pub struct Args {
    action: Action,
    #[arg(value_parser = values::parse_name)]
    topic: String,
    /// The channel [default: the topic itself]
    #[arg(value_parser = values::parse_name)]
    channel: Option<String>,
    /// Decide for the pods of this ServiceAccount
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    service_account: Option<String>,
    #[command(flatten)]
    brokers: broker_set::Args,
}

/// The rights, with the commands that need each as its aliases.
#[derive(Clone, Copy, ValueEnum)]
enum Action {
    Publish,
    /// Also written as tail
    #[value(alias = "tail")]
    Subscribe,
    /// Also written as peek, message, pause, unpause, empty, delete, rewind or redrive
    #[value(aliases = ["peek", "message", "pause", "unpause", "empty", "delete", "rewind", "redrive"])]
    Administer,
}

impl Args {
    /// Prints the decision and its reason. Fails if the action is not allowed.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let brokers = self.brokers.resolve_brokers(context).await?;
        let decision = match self.fetch_decision(&brokers).await {
            Err(error) if error.is::<TicketDenied>() => {
                Decision { allowed: false, reason: error.to_string() }
            }
            result => result?,
        };
        let answer = if decision.allowed { "yes" } else { "no" };
        print(match context.is_json_output() {
            true => format_json_line(&decision),
            false => format!("{answer}: {}\n", escape_for_terminal(&decision.reason)),
        })
        .await?;
        if decision.allowed { Ok(()) } else { Err(CliError::NotAllowed.into()) }
    }

    async fn fetch_decision(&self, brokers: &BrokerSet) -> anyhow::Result<Decision> {
        let action = self.action.to_possible_value().context("the action has no name")?;
        let mut params = vec![("action", action.get_name()), ("topic", &self.topic)];
        params.extend(self.channel.as_deref().map(|channel| ("channel", channel)));
        let mut address = (brokers.lookup_addresses().into_iter().next()).ok_or_else(|| {
            make_usage_error("can-i requires a cluster or --lookupd-http-address")
        })?;
        if let Some(account) = &self.service_account {
            let (namespace, name) = match (account.split_once('/'), brokers.source()) {
                (Some(parts), _) => parts,
                (None, BrokerSource::Kubernetes(cluster)) => (cluster.namespace(), &**account),
                (None, _) => {
                    return Err(make_usage_error("specify --service-account NAMESPACE/NAME"));
                }
            };
            params.extend([("namespace", namespace), ("service_account", name)]);
        } else if let Some(gateway) = brokers.gateway() {
            gateway.check_ticket_permission().await?;
            address = brokers.message_api_addresses().remove(0);
        }
        let response = brokers.http().get(&address, &build_target("/can-i", &params)).await;
        add_context_if_not_found(response, "can-i requires the discovery of a kube-nsq cluster")
    }
}
