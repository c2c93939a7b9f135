//! The `top` command.

use std::cmp::Reverse;
use std::io::{IsTerminal, stdout};
use std::time::Duration;

use serde_json::json;

use super::status::{build_rows, format_health_summary};
use crate::broker_set;
use crate::context::Context;
use crate::output::{format_json_line, format_table, print};
use crate::stats::StatsSnapshot;
use crate::values;

/// Watch the channels' rates and depths, sorted by depth
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  nsqctl top\n  nsqctl top orders --interval 5s -o json")]
pub struct Args {
    /// Only this topic
    #[arg(value_parser = values::parse_name)]
    topic: Option<String>,
    /// The time between samples
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = values::parse_positive_duration)]
    interval: Duration,
    /// Exit after this many samples
    #[arg(long)]
    count: Option<u64>,
    #[command(flatten)]
    brokers: broker_set::Args,
}

impl Args {
    /// Prints samples until `--count` is reached or a signal arrives.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        context.shutdown().run_until_cancelled(self.print_samples(context)).await.unwrap_or(Ok(()))
    }

    async fn print_samples(self, context: &Context) -> anyhow::Result<()> {
        let brokers = self.brokers.resolve_brokers(context).await?;
        let mut previous = brokers.fetch_stats(self.topic.as_deref()).await?.require_reachable()?;
        for sample in 0..self.count.unwrap_or(u64::MAX) {
            // Rates need two samples, so take the second one early.
            let max_delay = if sample == 0 { Duration::from_millis(500) } else { Duration::MAX };
            tokio::time::sleep(self.interval.min(max_delay)).await;
            let snapshot = brokers.fetch_stats(self.topic.as_deref()).await?;
            let page = || {
                format_health_summary(&brokers.describe(), &snapshot)
                    + "\n"
                    + &format_channel_table(&snapshot, &previous)
            };
            print(match () {
                () if context.is_json_output() => format_json(&snapshot, &previous),
                () if stdout().is_terminal() => format_screen(&page()),
                () => page() + "\n",
            })
            .await?;
            previous = snapshot;
        }
        Ok(())
    }
}

fn format_channel_table(snapshot: &StatsSnapshot, previous: &StatsSnapshot) -> String {
    let mut rows = build_rows(snapshot);
    rows.sort_by_key(|row| Reverse(row.depth));
    let rows = rows.into_iter().map(|row| {
        let rates = row.channel.map(|channel| snapshot.compute_rates(previous, row.topic, channel));
        let rates = rates.unwrap_or_default();
        let [depth, in_flight, deferred, clients] = row.format_counts();
        let cells: [&dyn ToString; 9] = [
            &row.topic,
            &row.channel_label(),
            &rates.ingress,
            &rates.egress,
            &depth,
            &in_flight,
            &deferred,
            &clients,
            &row.state,
        ];
        cells.map(ToString::to_string)
    });
    let headings =
        ["TOPIC", "CHANNEL", "IN/S", "OUT/S", "DEPTH", "IN FLIGHT", "DEFERRED", "CLIENTS", "STATE"];
    format_table(headings, rows.collect())
}

fn format_json(snapshot: &StatsSnapshot, previous: &StatsSnapshot) -> String {
    let mut sample = json!(snapshot);
    for (name, topic) in snapshot.topics() {
        for channel in topic.channels.keys() {
            sample["topics"][name]["channels"][channel]["rates"] =
                json!(snapshot.compute_rates(previous, name, channel));
        }
    }
    format_json_line(&sample)
}

/// Overwrites the previous page without changing terminal modes, so nothing needs restoring on
/// exit.
fn format_screen(page: &str) -> String {
    let size = rustix::termios::tcgetwinsize(stdout()).ok().filter(|size| size.ws_row > 0);
    let (rows, columns) = size.map_or((24, 80), |size| (size.ws_row.into(), size.ws_col.into()));
    let lines =
        page.lines().take(usize::max(rows, 2) - 1).map(|line| format!("\x1b[K{line:.columns$}\n"));
    format!("\x1b[H{}\x1b[J", lines.collect::<String>())
}
