//! `/metrics`. Values are collected at scrape time, so they add no cost to the hot path.

mod broker;
mod replicas;
mod series_set;

use std::collections::BTreeMap;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use futures::{StreamExt, stream};
use nsq_metrics::MetricsEncoder;
use nsq_queue::{Nanos, to_seconds};
use tokio::sync::mpsc;

use super::HostState;
use crate::host::{CombinedChannel, CombinedTopic, Host};
use crate::metrics::CounterSample;
use crate::stats::{CHANNEL_AGE_METRICS, CHANNEL_METRICS, TOPIC_METRICS};
use series_set::SeriesSet;

const PRIORITY_LABELS: [&str; nsq_settings::PRIORITY_COUNT] =
    ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"];

/// With thousands of channels the response has tens of megabytes, so it is streamed in chunks of
/// about this length.
const CHUNK_LEN: usize = 64 << 10;

/// The number of samples that are encoded between two checks of the chunk's length.
const SAMPLES_PER_BATCH: usize = 32;

/// `/metrics`.
pub(super) async fn handle_metrics(State(HostState(host)): State<HostState>) -> Response {
    let mut topics = Vec::new();
    for topic in host.iter_topic_stats(None, false) {
        topics.push(topic);
        tokio::task::consume_budget().await;
    }
    let (chunk_sender, mut chunk_receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut scrape =
            Scrape { host: &host, encoder: MetricsEncoder::with_process_metrics(), chunk_sender };
        broker::add_metrics(&mut scrape.encoder, &host);
        replicas::add_metrics(&mut scrape.encoder, &host.list_replicas());
        scrape.add_topics(&topics).await?;
        scrape.add_channels(&topics).await?;
        scrape.send_chunk().await
    });
    let chunks = stream::poll_fn(move |cx| chunk_receiver.poll_recv(cx));
    MetricsEncoder::build_response(Body::from_stream(chunks.map(Ok::<_, !>)))
}

/// Encodes one response, and sends it to the body stream in chunks.
struct Scrape<'a> {
    host: &'a Host,
    encoder: MetricsEncoder,
    chunk_sender: mpsc::Sender<String>,
}

impl Scrape<'_> {
    async fn add_topics(&mut self, topics: &[CombinedTopic]) -> Option<()> {
        let host = self.host;
        let topics = SeriesSet::new(["topic"], topics.iter().map(|topic| ([&*topic.name], topic)));
        for (name, help, read) in TOPIC_METRICS {
            self.add_metric(name, help, &topics, |topic| read(&topic.stats) as f64).await?;
        }
        self.add_metric(
            "nsq_topic_oldest_message_age_seconds",
            "The age of the oldest message in the topic's own queue.",
            &topics,
            |topic| compute_age(host, topic.stats.oldest_timestamp),
        )
        .await?;
        self.add_metric(
            "nsq_topic_discarded_total",
            "Messages that an ephemeral topic discarded at its size limit.",
            &topics,
            |topic| topic.discarded_count as f64,
        )
        .await?;
        if !host.shared().node.is_in_client_pod() {
            self.add_metric(
                "nsq_cluster_topic_messages_total",
                "Messages published here or to sidecars that report here. Hubs add up to the cluster.",
                &topics,
                |topic| topic.cluster_published_count as f64,
            ).await?;
        }
        Some(())
    }

    async fn add_channels(&mut self, topics: &[CombinedTopic]) -> Option<()> {
        let host = self.host;
        let channels = SeriesSet::new(["topic", "channel"], iter_channels(topics));
        for (name, help, read) in CHANNEL_METRICS {
            self.add_metric(name, help, &channels, |channel| read(&channel.stats) as f64).await?;
        }
        for (name, help, read) in CHANNEL_AGE_METRICS {
            self.add_metric(name, help, &channels, |channel| {
                compute_age(host, read(&channel.stats))
            })
            .await?;
        }
        self.add_metric(
            "nsq_channel_priority_depth",
            "Messages of one priority that wait for a consumer, in a channel with priority.",
            &collect_priority_depths(topics),
            |depth| depth,
        )
        .await?;
        if !host.shared().node.is_in_client_pod() {
            self.add_metric(
                "nsq_cluster_channel_finished_total",
                "Messages finished here or at sidecars that report here. Hubs add up to the cluster.",
                &channels,
                |channel| channel.cluster_finished_count as f64,
            ).await?;
        }
        for batch in channels.durable().chunks(SAMPLES_PER_BATCH) {
            self.encoder.add_histograms(
                "nsq_channel_latency_seconds",
                "The time from publish to FIN.",
                batch.iter().map(|(labels, channel)| {
                    let latencies = &channel.stats.finish_latencies;
                    (labels, latencies.total_seconds(), latencies.iter_cumulative_counts())
                }),
            );
            self.send_chunk_if_full().await?;
        }
        Some(())
    }

    /// Adds one metric, whose value for each of `series` is the result of `read_value`.
    async fn add_metric<T: Copy, const N: usize>(
        &mut self,
        name: &'static str,
        help: &str,
        series: &SeriesSet<'_, T, N>,
        read_value: impl Fn(T) -> f64,
    ) -> Option<()> {
        let aggregated = self.aggregate_samples(name, series.iter_ephemeral(&read_value));
        for batch in series.durable().chunks(SAMPLES_PER_BATCH) {
            let samples = batch.iter().map(|(labels, source)| (labels, read_value(*source)));
            self.encoder.add_labeled(name, help, samples);
            self.send_chunk_if_full().await?;
        }
        self.encoder.add(name, help, series.label_names(), aggregated);
        Some(())
    }

    /// Returns the value of each aggregate series of the metric `name`.
    fn aggregate_samples<'a, const N: usize>(
        &self,
        name: &'static str,
        samples: impl Iterator<Item = CounterSample<'a, N>>,
    ) -> BTreeMap<[&'a str; N], f64> {
        if name.ends_with("_total") {
            return self.host.shared().metrics.aggregate_ephemeral(name, samples);
        }
        let is_additive = !["_seconds", "_paused"].iter().any(|suffix| name.ends_with(suffix));
        let mut aggregated = BTreeMap::new();
        for CounterSample { series_labels, value, .. } in samples {
            let aggregate: &mut f64 = aggregated.entry(series_labels).or_default();
            *aggregate = if is_additive { *aggregate + value } else { aggregate.max(value) };
        }
        aggregated
    }

    async fn send_chunk_if_full(&mut self) -> Option<()> {
        if self.encoder.text_len() < CHUNK_LEN { Some(()) } else { self.send_chunk().await }
    }

    /// Sends the encoded text as one chunk. Returns `None` if the client has disconnected.
    async fn send_chunk(&mut self) -> Option<()> {
        self.chunk_sender.send(self.encoder.take_text()).await.ok()
    }
}

/// Yields each channel of `topics` with the names of its topic and of itself.
fn iter_channels(topics: &[CombinedTopic]) -> impl Iterator<Item = ([&str; 2], &CombinedChannel)> {
    topics.iter().flat_map(|topic| {
        topic.channels.iter().map(|channel| ([&*topic.name, &channel.stats.name], channel))
    })
}

/// Returns the depth of each priority, in the channels of `topics` that have priorities.
fn collect_priority_depths(topics: &[CombinedTopic]) -> SeriesSet<'_, f64, 3> {
    let depths = iter_channels(topics).flat_map(|([topic_name, channel_name], channel)| {
        let depths = channel.stats.priority_depths.into_iter().flat_map(|depths| depths.0);
        (PRIORITY_LABELS.into_iter().zip(depths))
            .map(move |(priority, depth)| ([topic_name, channel_name, priority], depth as f64))
    });
    SeriesSet::new(["topic", "channel", "priority"], depths)
}

/// Returns the seconds since `timestamp` by the clock of `host`, or 0 if there is none.
fn compute_age(host: &Host, timestamp: Option<Nanos>) -> f64 {
    timestamp
        .map_or(0.0, |then| to_seconds(host.shared().node.clock().now().wall.saturating_sub(then)))
}
