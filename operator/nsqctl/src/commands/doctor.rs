//! The `doctor` command.

mod objects;

use nsq_diagnosis::{Diagnosis, Finding, FindingCode, diagnose_objects};

use crate::broker_set::{self, BrokerSource};
use crate::context::Context;
use crate::diagnosis::{DiagnosisOutput, fetch_diagnosis, format_diagnosis};
use crate::error::{CliError, is_forbidden};
use crate::output::{format_json_line, print};
use crate::values;

/// Diagnose why messages are not being delivered, and suggest fixes
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  nsqctl doctor\n  nsqctl doctor orders -o json")]
pub struct Args {
    /// Check only this topic
    #[arg(value_parser = values::parse_name)]
    topic: Option<String>,
    #[command(flatten)]
    brokers: broker_set::Args,
}

impl Args {
    /// Prints the findings. Fails if any is a problem.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let (brokers, topic) =
            (self.brokers.resolve_brokers(context).await?, self.topic.as_deref());
        let mut diagnosis = match brokers.source() {
            BrokerSource::Kubernetes(cluster) => {
                diagnose_objects(&objects::fetch_object_state(cluster).await?, topic)
            }
            _ => Diagnosis::default(),
        };
        match fetch_diagnosis(&brokers, topic).await {
            Ok(broker_diagnosis) => diagnosis.merge(broker_diagnosis),
            Err(error) if brokers.gateway().is_some() && !is_forbidden(&error) => {
                let fix = "Ask the cluster's administrators to run doctor in its namespace.";
                diagnosis.add(Finding::new(FindingCode::NoDiscovery, format!("{error:#}"), fix));
            }
            Err(error) => return Err(error),
        }

        let text = format_diagnosis(&diagnosis, |_| true);
        print(match diagnosis.has_problems() {
            _ if context.is_json_output() => format_json_line(&DiagnosisOutput::from(&diagnosis)),
            false => format!("No problems found on {}.\n{text}", brokers.describe()),
            true => text,
        })
        .await?;
        if diagnosis.has_problems() { Err(CliError::ProblemsFound.into()) } else { Ok(()) }
    }
}
