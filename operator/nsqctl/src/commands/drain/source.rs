//! The broker that `drain` empties. It needs only the calls that Go nsqd has.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use nsq_catalog::CatalogKey;
use nsq_client::{Client, Consumer, HttpClient, Source, TcpDialer};
use nsq_flags::redact_address;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::plan::TOPIC_BACKLOG_CHANNEL;
use crate::client::build_config;
use crate::commands::admin::{build_change_target, describe_key};
use crate::context::Context;
use crate::stats::StatsSnapshot;
use crate::values;

const HTTP_TIMEOUT: Duration = Duration::from_secs(30);

/// The flags that select the source.
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The HTTP port of the nsqd to drain
    #[arg(long, value_name = "HOST:PORT", value_parser = values::parse_http_address)]
    from: String,
    /// Its TCP port [default: the host of --from, with the port that it reports]
    #[arg(long, value_name = "HOST:PORT", value_parser = values::parse_tcp_address)]
    from_tcp_address: Option<String>,
    /// A go-nsq client option for it, such as tls_v1 or auth_secret,SECRET
    #[arg(long, value_name = "NAME,VALUE")]
    consumer_opt: Vec<String>,
}

/// A broker outside any cluster.
pub struct SourceBroker {
    http: HttpClient,
    http_address: String,
    client: Client,
    tcp_address: String,
    info: Value,
}

impl Args {
    /// Reads the source's `/info`, and fails if it is not a broker that can be drained.
    pub async fn connect(&self, context: &Context) -> anyhow::Result<SourceBroker> {
        let client = Client::new(build_config(context, &self.consumer_opt)?, Arc::new(TcpDialer))?;
        let http = HttpClient::new(Arc::new(TcpDialer), HTTP_TIMEOUT, HTTP_TIMEOUT);
        let name = redact_address(&self.from);
        let info: Value = (http.get(&self.from, "/info").await)
            .with_context(|| format!("--from {name} must be the HTTP port of an nsqd"))?;
        ensure!(
            info["role"].is_null(),
            "--from {name} belongs to an NsqCluster, whose brokers cannot be drained one at a time"
        );
        let tcp_address = match &self.from_tcp_address {
            Some(address) => address.clone(),
            None => {
                let port = info["tcp_port"].as_u64().with_context(|| {
                    format!("--from {name} is no nsqd, or has no TCP port; see --from-tcp-address")
                })?;
                let url: hyper::Uri = self.from.parse()?;
                format!("{}:{port}", url.host().unwrap_or_default())
            }
        };
        Ok(SourceBroker { http, http_address: self.from.clone(), client, tcp_address, info })
    }
}

impl SourceBroker {
    /// Returns the response to `/info`, which identifies the process.
    pub fn info(&self) -> &Value {
        &self.info
    }

    /// Fetches the statistics of all topics.
    pub async fn fetch_stats(&self) -> anyhow::Result<StatsSnapshot> {
        let target = "/stats?format=json&include_mem=false&include_clients=false";
        let response = self.http.get(&self.http_address, target).await;
        StatsSnapshot::new(vec![(self.http_address.clone(), response)]).require_reachable()
    }

    /// Makes NSQ's call `verb` for the topic or channel `key`.
    pub async fn apply_change(&self, verb: &str, key: &CatalogKey) -> anyhow::Result<()> {
        (self.http.post(&self.http_address, &build_change_target(verb, key)).await.map(drop))
            .with_context(|| format!("cannot {verb} {} at the source", describe_key(key)))
    }

    /// Subscribes to the messages that belong in the destination's queue `key`.
    pub async fn subscribe(
        &self,
        key: &CatalogKey,
        stop: &CancellationToken,
    ) -> anyhow::Result<Consumer> {
        let brokers = Source::Brokers(vec![self.tcp_address.clone()]);
        let channel = key.channel.as_deref().unwrap_or(TOPIC_BACKLOG_CHANNEL);
        Consumer::start(self.client.clone(), brokers, (&key.topic, channel), stop).await
    }
}
