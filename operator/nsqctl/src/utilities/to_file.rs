//! The `to-file` command, also known as `nsq_to_file`.

mod options;
mod template;
mod writer;

use std::collections::BTreeSet;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use nsq_client::{Consumer, Lookup, Message};
use regex::Regex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::subscription::{self, Subscriber};
use crate::context::Context;
use crate::error::make_usage_error;
use crate::values;
use options::FileOptions;
use template::FileNameTemplate;
use writer::{FileWriter, FlushMode};

/// How often an idle topic's file is checked for rotation.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Write messages to files, and finish each after it is fsynced
#[derive(clap::Args)]
#[command(after_help = "Examples:
  nsqctl to-file --topic orders --output-dir archive --gzip
  nsq_to_file -topic-pattern '^audit' -rotate-interval 15m -lookupd-http-address main-lookup:4161")]
pub struct Args {
    /// The topic; may be repeated
    #[arg(long, value_parser = values::parse_name, required_unless_present = "topic_pattern")]
    topic: Vec<String>,
    /// Only topics that match this pattern; without --topic, every matching topic that lookup lists
    #[arg(long, value_name = "PATTERN")]
    topic_pattern: Option<Regex>,
    /// How often to query lookup for new topics; 0 queries only once
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = values::parse_duration_or_infinite)]
    topic_refresh: Duration,
    /// The channel
    #[arg(long, default_value = "nsq_to_file", value_parser = values::parse_name)]
    channel: String,
    #[command(flatten)]
    file_options: FileOptions,
    /// The maximum time between a write and its fsync
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = values::parse_positive_duration)]
    sync_interval: Duration,
    /// The timeout for connecting to lookup
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = values::parse_positive_duration)]
    http_client_connect_timeout: Duration,
    /// The timeout for a request to lookup
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = values::parse_positive_duration)]
    http_client_request_timeout: Duration,
    /// Accepted for compatibility, and ignored
    #[arg(long = "log-prefix", hide = true)]
    _log_prefix: Option<String>,
    #[command(flatten)]
    source: subscription::Args,
}

impl Args {
    /// Writes every selected topic to files until a signal arrives.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let template =
            Arc::new(FileNameTemplate::new(&self.file_options).map_err(make_usage_error)?);
        // Install the handler now, or a SIGHUP before the first subscription would end the process.
        let _sighup = signal(SignalKind::hangup())?;
        let timeouts = (self.http_client_connect_timeout, self.http_client_request_timeout);
        let subscriber = self.source.build_subscriber_with(context, None, Some(timeouts)).await?;
        let lookup = subscriber.lookup().filter(|_| self.topic.is_empty());
        let is_selected = |topic: &String| {
            self.topic_pattern.as_ref().is_none_or(|pattern| pattern.is_match(topic))
        };
        let mut known_topics: BTreeSet<_> =
            self.topic.iter().filter(|topic| is_selected(topic)).cloned().collect();
        let has_pattern =
            self.topic_pattern.as_ref().is_some_and(|pattern| !pattern.as_str().is_empty());
        if known_topics.is_empty() && !(has_pattern && lookup.is_some()) {
            return Err(make_usage_error(
                "no topic is selected: specify a --topic that matches --topic-pattern, or a --topic-pattern and --lookupd-http-address",
            ));
        }

        let archive_topic = |topic| self.archive_topic(topic, &subscriber, template.clone());
        let mut topic_tasks: FuturesUnordered<_> =
            known_topics.iter().cloned().map(archive_topic).collect();
        let mut listing = Box::pin(list_topics_after(lookup, Duration::ZERO));
        loop {
            tokio::select! {
                () = context.shutdown().cancelled() => break,
                Some(result) = topic_tasks.next() => result?,
                topics = &mut listing => {
                    let new = topics.into_iter().filter(|topic| is_selected(topic) && known_topics.insert(topic.clone()));
                    topic_tasks.extend(new.map(archive_topic));
                    listing.set(list_topics_after(lookup, self.topic_refresh));
                }
            }
        }
        topic_tasks.collect::<Vec<_>>().await.into_iter().collect()
    }

    async fn archive_topic(
        &self,
        topic: String,
        subscriber: &Subscriber<'_>,
        template: Arc<FileNameTemplate>,
    ) -> anyhow::Result<()> {
        let writer = FileWriter::new(self.file_options.clone(), template, &topic)?;
        let mut consumer = subscriber.subscribe(&topic, &self.channel).await?;
        let result = self.write_messages(&mut consumer, writer).await;
        consumer.close().await;
        result
    }

    async fn write_messages(
        &self,
        consumer: &mut Consumer,
        mut writer: FileWriter,
    ) -> anyhow::Result<()> {
        let mut sighup = signal(SignalKind::hangup())?;
        let (mut unsynced, mut sync_deadline) = (Vec::new(), Instant::now() + IDLE_CHECK_INTERVAL);
        let mut is_last = false;
        while !is_last {
            let written = unsynced.len();
            let flush_mode = tokio::select! {
                batch = consumer.next() => {
                    is_last = batch.is_none();
                    unsynced.extend(batch.into_iter().flatten());
                    if written == 0 {
                        sync_deadline = Instant::now() + self.sync_interval;
                    }
                    match consumer.is_starved() {
                        _ if is_last => FlushMode::Close,
                        true => FlushMode::Sync,
                        false => FlushMode::Write,
                    }
                }
                _ = sighup.recv() => FlushMode::Close,
                () = sleep_until(sync_deadline) => FlushMode::Sync,
            };
            let write_batch = move || {
                let bodies =
                    unsynced[written..].iter().map(|message: &Message| &message.body()[..]);
                writer.write_bodies(bodies, flush_mode).map(|()| (writer, unsynced))
            };
            (writer, unsynced) = tokio::task::spawn_blocking(write_batch).await??;
            if flush_mode != FlushMode::Write {
                unsynced.drain(..).for_each(Message::finish);
                sync_deadline = Instant::now() + IDLE_CHECK_INTERVAL;
            }
        }
        Ok(())
    }
}

async fn list_topics_after(lookup: Option<&Lookup>, delay: Duration) -> BTreeSet<String> {
    let Some(lookup) = lookup else { return std::future::pending().await };
    tokio::time::sleep(delay).await;
    let listed = lookup.list_topics().await.inspect_err(|error| tracing::warn!("{error:#}"));
    // Topic names become part of a path, so invalid ones are dropped.
    listed.into_iter().flatten().filter(|topic| nsq_protocol::name::is_valid(topic)).collect()
}
