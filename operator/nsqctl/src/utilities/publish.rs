//! The `publish` command, also known as `to_nsq`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Context as _;
use clap::builder::{OsStringValueParser, TypedValueParser};
use futures::future::join_all;
use nsq_api::names;
use nsq_client::{BrokerError, Client, Producer};

use tokio::time::{Instant, sleep, sleep_until};

use super::line_reader::LineFormat;
use crate::context::Context;
use crate::values;

use crate::client::{build_config, create_dialer};
use crate::kubernetes::Cluster;
use crate::output::{Progress, format_count, format_json_line, print};

/// With delays that double from 100 ms, this many retries outlast a broker's restart.
const MAX_RETRIES: u32 = 7;

/// Publish each line of standard input
#[derive(clap::Args)]
#[command(after_help = "Examples:
  echo hello | nsqctl publish --topic orders
  to_nsq -topic orders -rate 100 -nsqd-tcp-address 127.0.0.1:4150 <orders.jsonl")]
pub struct Args {
    /// The topic
    #[arg(long, value_parser = values::parse_name)]
    topic: String,
    /// A message to publish instead of standard input; may be repeated
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["delimiter", "rate"])]
    message: Vec<String>,
    /// The byte that ends a message; all other bytes are published unchanged
    ///
    /// Without it, `nsqctl publish` reads text: it drops a byte-order mark, the CR of each CRLF, and
    /// blank lines. For `to_nsq` the default is a newline.
    #[arg(long, value_name = "BYTE", value_parser = OsStringValueParser::new().try_map(parse_delimiter))]
    delimiter: Option<u8>,
    /// The maximum number of messages per second; 0 is unlimited
    #[arg(long, default_value = "0", value_parser = values::parse_count::<u32>)]
    rate: u32,
    /// Defer each message by this long, such as 90s or 72h
    #[arg(long, value_name = "TIME", value_parser = values::parse_positive_duration)]
    delay: Option<Duration>,
    /// A broker; if repeated, each gets every message
    #[arg(long, value_name = "HOST:PORT", value_parser = values::parse_tcp_address)]
    nsqd_tcp_address: Vec<String>,
    /// A go-nsq client option, such as snappy or auth_secret,SECRET
    #[arg(long, value_name = "NAME,VALUE")]
    producer_opt: Vec<String>,
}

fn parse_delimiter(text: std::ffi::OsString) -> Result<u8, &'static str> {
    match text.as_encoded_bytes() {
        [byte] => Ok(*byte),
        br"\0" => Ok(0),
        _ => Err(r"expected one byte, or \0"),
    }
}

/// Creates one producer for each of `addresses` or, if there are none, one for the cluster's hubs.
async fn create_producers(
    context: &Context,
    addresses: &[String],
    options: &[String],
) -> anyhow::Result<Vec<Producer>> {
    let config = build_config(context, options)?;
    let cluster =
        Cluster::find_unless_addressed(context, !addresses.is_empty(), "--nsqd-tcp-address")
            .await?;
    let client = Client::new(config, create_dialer(cluster.as_ref()))?;
    let mut groups: Vec<_> = addresses.iter().map(|address| vec![address.clone()]).collect();
    if let Some(cluster) = cluster {
        groups.push(cluster.list_hub_addresses(names::TCP_PORT).await?);
    }
    groups.sort();
    groups.dedup();
    Ok(groups.into_iter().map(|group| Producer::new(client.clone(), group)).collect())
}

impl Args {
    /// Makes a newline the default delimiter, so that input is published byte for byte.
    pub fn disable_text_mode(&mut self) {
        self.delimiter.get_or_insert(b'\n');
    }

    /// Publishes standard input until it ends or a signal arrives.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let mut producers =
            create_producers(context, &self.nsqd_tcp_address, &self.producer_opt).await?;
        for producer in &mut producers {
            producer.set_delay(self.delay);
            context.run_interruptible(producer.connect()).await?;
        }
        let mut published = 0;
        let result = self.publish(&mut producers, &mut published, context).await;
        result.with_context(|| {
            format!("stopped after {}", format_count(published as u64, "message"))
        })?;
        if context.is_json_output() {
            print(format_json_line(&serde_json::json!({ "published": published }))).await?;
        }
        Ok(())
    }

    async fn publish(
        &self,
        producers: &mut [Producer],
        published: &mut usize,
        context: &Context,
    ) -> anyhow::Result<()> {
        if !self.message.is_empty() {
            let bodies = Vec::from_iter(self.message.iter().map(String::as_bytes));
            return self.publish_batch(producers, &bodies, published, context).await;
        }
        let format = self.delimiter.map_or(LineFormat::Text, LineFormat::Delimited);
        let mut chunks = format.spawn_stdin_reader();
        let mut progress = (!io::stdin().is_terminal()).then(Progress::new);
        // The rate is enforced in steps of 10 ms or one message, whichever is longer.
        let batch_size = if self.rate == 0 { usize::MAX } else { self.rate.div_ceil(100) as usize };
        let mut next_send_time = Instant::now();

        while let Some(chunk) =
            context.shutdown().run_until_cancelled(chunks.recv()).await.flatten()
        {
            for lines in format.split_lines(&chunk?).chunks(batch_size) {
                if self.rate > 0 {
                    if context
                        .shutdown()
                        .run_until_cancelled(sleep_until(next_send_time))
                        .await
                        .is_none()
                    {
                        return Ok(());
                    }
                    let time = Duration::from_secs(lines.len() as u64) / self.rate;
                    next_send_time = (next_send_time + time).max(Instant::now());
                }
                self.publish_batch(producers, lines, published, context).await?;
                progress
                    .iter_mut()
                    .for_each(|progress| progress.show(format_args!("{published} published")));
            }
        }
        Ok(())
    }

    /// Publishes `bodies` to every producer, and adds those that all acknowledged to `published`.
    async fn publish_batch(
        &self,
        producers: &mut [Producer],
        bodies: &[&[u8]],
        published: &mut usize,
        context: &Context,
    ) -> anyhow::Result<()> {
        let sends = producers
            .iter_mut()
            .map(|producer| publish_with_retries(producer, &self.topic, bodies, context));
        let (counts, results): (Vec<_>, Vec<_>) = join_all(sends).await.into_iter().unzip();
        *published += counts.into_iter().min().unwrap_or(0);
        results.into_iter().collect()
    }
}

/// Publishes `lines`, and resends the unacknowledged ones after a connection failure, or to each
/// other broker after a rejection. Returns the number acknowledged, with the result.
async fn publish_with_retries(
    producer: &mut Producer,
    topic: &str,
    lines: &[&[u8]],
    context: &Context,
) -> (usize, anyhow::Result<()>) {
    let (mut acknowledged, mut retries, mut rejection_count) = (0, 0, 0);
    while let Err(error) = producer.publish(topic, &lines[acknowledged..]).await {
        acknowledged += error.acknowledged;
        rejection_count += usize::from(error.is_rejection);
        let is_final = match error.is_rejection {
            true => {
                !is_specific_to_broker(&error.cause) || rejection_count >= producer.broker_count()
            }
            false => retries == MAX_RETRIES,
        };
        if is_final || context.shutdown().is_cancelled() {
            return (acknowledged, Err(error.cause));
        }
        tracing::warn!("{:#}; retrying", error.cause);
        if !error.is_rejection {
            sleep(Duration::from_millis(100 << retries)).await;
            retries += 1;
        }
    }
    (lines.len(), Ok(()))
}

/// Whether another broker may accept what one has rejected with `error`, as when its disk is full.
fn is_specific_to_broker(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().map(BrokerError::code);
    matches!(code, Some("E_PUB_FAILED" | "E_DPUB_FAILED"))
}
