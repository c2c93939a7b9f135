//! The `bench` command.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use clap::value_parser;
use nsq_client::{Client, build_target};
use nsq_load::{
    Generator, MAX_RDY_COUNT, Nsq, PublishMethod, Workload, compute_percentile,
    format_channel_name, into_plain_socket, measure_latencies,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;

use crate::broker_set::{self, BrokerSet, BrokerSource};
use crate::client::{build_config, create_dialer};
use crate::context::Context;
use crate::error::is_not_found;
use crate::output::{Progress, format_json_line, format_table, print};
use crate::values;

/// Benchmark one broker on a temporary topic, verifying every message
///
/// With port forwarding the API server is the bottleneck, so run this in a pod to measure the
/// broker itself. The topic is deleted afterwards.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  nsqctl bench --nsqd-http-address 127.0.0.1:4151
  nsqctl bench --size 1024 --batch 1 --channels 4 --duration 10s
  nsqctl bench --latency -o json")]
pub struct Args {
    /// How long to publish
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = values::parse_positive_duration)]
    duration: Duration,
    /// The size of each message body
    #[arg(long, value_name = "BYTES", default_value = "200")]
    #[arg(value_parser = value_parser!(u32).range(8..=1 << 26))]
    size: u32,
    /// Messages in each MPUB; 1 uses PUB [default: 100, or as many as fill 1 MiB]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=4000))]
    batch: Option<u32>,
    /// The number of publishing connections
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = value_parser!(u16).range(1..))]
    producers: u16,
    /// The maximum number of unacknowledged commands per producer
    #[arg(long, value_name = "COUNT", default_value = "1000", value_parser = value_parser!(u64).range(1..))]
    pipeline: u64,
    /// Channels, each with one consumer; with 0, the broker stores all that is published
    #[arg(long, value_name = "COUNT", default_value = "1")]
    channels: u16,
    /// Measure the latency from publish to delivery, at 1,000 messages a second
    #[arg(long, conflicts_with_all = ["batch", "producers", "pipeline", "channels"])]
    latency: bool,
    /// The broker's TCP address [default: the port that its /info reports]
    #[arg(long, value_name = "HOST:PORT", value_parser = values::parse_tcp_address, requires = "nsqd_http_address")]
    nsqd_tcp_address: Option<String>,
    /// A go-nsq client option, such as snappy or tls_v1
    #[arg(long, value_name = "NAME,VALUE")]
    client_opt: Vec<String>,
    #[command(flatten)]
    brokers: broker_set::Args,
}

#[derive(Deserialize)]
struct InfoResponse {
    tcp_port: u16,
}

impl Args {
    /// Runs the benchmark, prints its results and deletes its topic.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let brokers = self.brokers.resolve_brokers(context).await?;
        brokers.require_whole_cluster("bench")?;
        let cluster = if let BrokerSource::Kubernetes(cluster) = brokers.source() {
            Some(cluster)
        } else {
            None
        };
        let client = Client::new(build_config(context, &self.client_opt)?, create_dialer(cluster))?;
        let (http, tcp) = context.run_interruptible(self.find_addresses(&brokers)).await?;

        let topic = format!("bench-{:016x}", fastrand::u64(..));
        let target = build_target("/topic/delete", &[("topic", &topic)]);
        let delete = async || match brokers.http().post(&http, &target).await {
            Err(error) if !is_not_found(&error) => Err(error),
            _ => Ok(()),
        };
        delete()
            .await
            .context("the benchmark was not started, because it cannot delete its topic")?;
        let results = self.run_benchmark(&client, &tcp, &topic, context).await;
        let deleted = delete().await.with_context(|| format!("cannot delete the topic {topic}"));

        let results = results?;
        let rows = results.as_object().into_iter().flatten();
        let rows = rows.map(|(name, value)| [name.replace('_', " "), value.to_string()]).collect();
        print(if context.is_json_output() {
            format_json_line(&results)
        } else {
            format_table([&tcp, ""], rows)
        })
        .await?;
        deleted
    }

    async fn find_addresses(&self, brokers: &BrokerSet) -> anyhow::Result<(String, String)> {
        let http = brokers
            .list_admin_addresses()
            .await?
            .into_iter()
            .next()
            .context("no broker was found")?;
        let InfoResponse { tcp_port } = brokers.http().get(&http, "/info").await?;
        let url: hyper::Uri = http.parse()?;
        let reported_address = || format!("{}:{tcp_port}", url.host().unwrap_or_default());
        Ok((http, self.nsqd_tcp_address.clone().unwrap_or_else(reported_address)))
    }

    async fn run_benchmark(
        &self,
        client: &Client,
        address: &str,
        topic: &str,
        context: &Context,
    ) -> anyhow::Result<Value> {
        let (mut producers, mut consumers) = (Vec::new(), Vec::new());
        for index in 0..self.channels.into() {
            let mut connection =
                client.subscribe(address, topic, &format_channel_name(index)).await?;
            let ready = format!("RDY {}\n", connection.max_rdy_count.min(MAX_RDY_COUNT));
            connection.stream.write_all(ready.as_bytes()).await?;
            connection.stream.flush().await?;
            consumers.push(into_plain_socket(connection.stream)?);
        }
        for _ in 0..self.producers {
            producers.push(into_plain_socket(client.connect(address).await?.stream)?);
        }
        let (topic, duration, workload) = (topic.to_owned(), self.duration, self.build_workload());
        if !self.latency {
            let shutdown = context.shutdown().clone();
            let run = move || {
                measure_throughput(&topic, workload, (producers, consumers), duration, &shutdown)
            };
            return tokio::task::spawn_blocking(run).await?;
        }
        let sockets = (producers.remove(0), consumers.remove(0));
        let run = move || measure_latencies(sockets, &topic, workload.body_len, duration);
        let mut latencies =
            context.run_interruptible(async { tokio::task::spawn_blocking(run).await? }).await?;
        let [p50, p99] =
            [50, 99].map(|percent| compute_percentile(&mut latencies, percent).round() as u64);
        Ok(json!({ "messages": latencies.len(), "p50_microseconds": p50, "p99_microseconds": p99 }))
    }

    fn build_workload(&self) -> Workload {
        let batch = self.batch.unwrap_or(((1 << 20) / self.size).clamp(1, 100));
        Workload {
            method: if batch == 1 {
                PublishMethod::Pub
            } else {
                PublishMethod::Mpub(batch as usize)
            },
            body_len: self.size as usize,
            producers: self.producers.into(),
            pipeline: self.pipeline,
            channels: self.channels.into(),
            ..Workload::END_TO_END
        }
    }
}

/// Measures throughput for `duration`, or until `shutdown` is cancelled.
fn measure_throughput(
    topic: &str,
    workload: Workload,
    (mut producers, consumers): (Vec<TcpStream>, Vec<TcpStream>),
    duration: Duration,
    shutdown: &CancellationToken,
) -> anyhow::Result<Value> {
    let mut generator = Generator::new(Nsq, workload)?;
    generator.add_topic(topic, || producers.pop().context("fewer sockets than producers"))?;
    for (channel, socket) in consumers.into_iter().enumerate() {
        generator.add_consumer(0, channel, socket)?;
    }
    let (start, mut progress) = (Instant::now(), Progress::new());
    generator.run(u64::MAX, |generator| {
        progress.show(format_args!("{} published", generator.acknowledged_count()));
        start.elapsed() >= duration || shutdown.is_cancelled()
    })?;
    let rate = generator.completed_count() as f64 / start.elapsed().as_secs_f64();
    generator.run_to_completion(0)?;
    Ok(json!({
        "published": generator.acknowledged_count(),
        "delivered": generator.delivered_count(),
        "messages_per_second": rate.round() as u64,
        "bytes_per_second": (rate * workload.body_len as f64).round() as u64,
    }))
}
