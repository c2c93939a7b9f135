//! The `drain` command, which moves all messages of another nsqd, each into the channel that has it.

mod destination;
mod plan;
mod source;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use futures::{StreamExt, stream};
use nsq_catalog::CatalogKey;
use nsq_client::Consumer;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::destination::Destination;
use self::plan::Plan;
use self::source::SourceBroker;
use super::admin::describe_key;
use crate::context::Context;
use crate::error::CliError;
use crate::output::{format_count, format_json_line, format_table, print};
use crate::{broker_set, values};

/// Also the time between the two empty snapshots that end the command. One would not do, because
/// Go nsqd counts a message nowhere while it passes it from one queue to the next.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Ends a queue's turn if another consumer has taken its messages. Go nsqd buffers for 250 ms.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// Ends a long queue's turn, so that progress is logged.
const MAX_MESSAGES_PER_TURN: u64 = 200_000;
/// The number of requests that the destination handles at once.
const MAX_CONCURRENT_QUEUES: usize = 4;

/// Move every message of another nsqd here, each into the channel that has it
///
/// Creates the source's topics and channels, and exits once the source is empty. It waits for
/// messages that are deferred or in flight. What is paused at the source arrives paused.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  nsqctl -n shop drain --from old-nsqd:4151
  nsqctl drain --from old-nsqd:4151 --topic orders --nsqd-http-address 127.0.0.1:4151")]
pub struct Args {
    #[command(flatten)]
    source: source::Args,
    /// Only this topic; may be repeated
    #[arg(long, value_parser = values::parse_name)]
    topic: Vec<String>,
    #[command(flatten, next_help_heading = "The destination, unless the kubeconfig names it")]
    destination: broker_set::Args,
}

/// What has been done with one channel, or with the messages of a topic that has none.
#[derive(Default)]
struct Outcome {
    moved_count: u64,
    is_paused: bool,
}

struct Drain {
    source: SourceBroker,
    destination: Destination,
    outcomes: BTreeMap<CatalogKey, Outcome>,
}

impl Args {
    /// Drains the source, and prints what was moved, also after an error or a signal.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let connect = async {
            let source = self.source.connect(context).await?;
            let brokers = self.destination.resolve_brokers(context).await?;
            let destination = Destination::connect(brokers, source.info()).await?;
            Ok(Drain { source, destination, outcomes: BTreeMap::new() })
        };
        let mut drain = context.run_interruptible(connect).await?;
        let result = drain.run_until_empty(&self.topic, context).await;
        let printed = print(drain.format_outcomes(result.is_ok(), context)).await;
        result.and(printed)
    }
}

impl Drain {
    async fn run_until_empty(
        &mut self,
        topics: &[String],
        context: &Context,
    ) -> anyhow::Result<()> {
        let (mut empty_message_count, mut next_log_time) = (None, Instant::now());
        loop {
            let plan = context.run_interruptible(self.prepare_queues(topics)).await?;
            let previous_count = empty_message_count;
            empty_message_count = plan.is_empty().then_some(plan.totals.message_count);
            if plan.is_empty() && previous_count == empty_message_count {
                return Ok(());
            }
            if !plan.is_empty() && Instant::now() >= next_log_time {
                let totals = &plan.totals;
                tracing::info!(
                    "moved {}; the source has {} queued, {} in flight and {} deferred",
                    format_count(self.count_moved(), "message"),
                    totals.depth,
                    totals.in_flight_count,
                    totals.deferred_count
                );
                next_log_time = Instant::now() + LOG_INTERVAL;
            }
            self.move_backlogs(&plan, context).await?;
            if context.shutdown().is_cancelled() {
                return Err(CliError::Interrupted.into());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Reads the source's statistics, and makes its messages consumable. The source changes last, so
    /// that a repeated run finds all that an interrupted one has not done.
    async fn prepare_queues(&mut self, topics: &[String]) -> anyhow::Result<Plan> {
        let plan = Plan::compute(&self.source.fetch_stats().await?, topics)?;
        for key in plan.depths.keys() {
            if !self.outcomes.contains_key(key) {
                self.destination.prepare_queue(key).await?;
                self.outcomes.insert(key.clone(), Outcome::default());
            }
        }
        for key in &plan.destination_pauses {
            self.destination.pause_queue(key).await?;
            self.outcomes.entry(key.clone()).or_default().is_paused = true;
        }
        for (verb, key) in &plan.source_changes {
            self.source.apply_change(verb, key).await?;
        }
        Ok(plan)
    }

    /// Gives each queue that has messages one turn. After an error, the others stop cleanly.
    async fn move_backlogs(&mut self, plan: &Plan, context: &Context) -> anyhow::Result<()> {
        let (source, destination) = (&self.source, &self.destination);
        let stop = &context.shutdown().child_token();
        let queues = self.outcomes.iter_mut().filter_map(|(key, outcome)| {
            Some((key, outcome, *plan.depths.get(key).filter(|depth| **depth > 0)?))
        });
        let turns = queues.map(|(key, outcome, depth)| async move {
            let end_count = outcome.moved_count + depth.min(MAX_MESSAGES_PER_TURN);
            let turn = async {
                let mut consumer = source.subscribe(key, stop).await?;
                let result =
                    move_messages(&mut consumer, destination, key, outcome, end_count, stop).await;
                consumer.close().await;
                result
            };
            (turn.await.inspect_err(|_| stop.cancel()))
                .with_context(|| format!("cannot move {}", describe_key(key)))
        });
        let results: Vec<_> =
            stream::iter(turns).buffer_unordered(MAX_CONCURRENT_QUEUES).collect().await;
        results.into_iter().collect()
    }

    fn count_moved(&self) -> u64 {
        self.outcomes.values().map(|outcome| outcome.moved_count).sum()
    }

    fn format_outcomes(&self, is_drained: bool, context: &Context) -> String {
        if context.is_json_output() {
            let queues = self.outcomes.iter().map(|(key, outcome)| {
                json!({
                    "topic": key.topic,
                    "channel": key.channel,
                    "moved": outcome.moved_count,
                    "paused": outcome.is_paused,
                })
            });
            let queues = Vec::from_iter(queues);
            return format_json_line(&json!({ "drained": is_drained, "queues": queues }));
        }
        let rows = self.outcomes.iter().map(|(key, outcome)| {
            [
                key.topic.clone(),
                key.channel.clone().unwrap_or_else(|| "-".to_owned()),
                outcome.moved_count.to_string(),
                if outcome.is_paused { "paused" } else { "" }.to_owned(),
            ]
        });
        format!(
            "{}moved {} to {}; {}\n",
            format_table(["TOPIC", "CHANNEL", "MOVED", "STATE"], rows.collect()),
            format_count(self.count_moved(), "message"),
            self.destination.describe(),
            if is_drained { "none are left" } else { "run it again for the rest" }
        )
    }
}

/// Moves messages until `outcome` counts `end_count`, or `consumer` is idle or stopped. A message is
/// finished only once the destination has stored it.
async fn move_messages(
    consumer: &mut Consumer,
    destination: &Destination,
    key: &CatalogKey,
    outcome: &mut Outcome,
    end_count: u64,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    while outcome.moved_count < end_count
        && let Ok(Some(mut messages)) = timeout(IDLE_TIMEOUT, consumer.next()).await
    {
        while !messages.is_empty() && !stop.is_cancelled() {
            let stored_count = destination.enqueue_prefix(key, &messages).await?;
            messages.drain(..stored_count).for_each(|message| message.finish());
            outcome.moved_count += stored_count as u64;
        }
    }
    Ok(())
}
