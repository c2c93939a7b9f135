//! The flags shared by the utilities that consume, and the subscriber built from them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use nsq_api::names;
use nsq_client::{Client, Consumer, HttpClient, Lookup, Source};

use crate::client::{build_config, create_dialer};
use crate::context::Context;
use crate::kubernetes::Cluster;
use crate::values;

/// The flags that select the brokers to consume from, and configure the consumer.
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A broker to consume from; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_parser = values::parse_tcp_address)]
    nsqd_tcp_address: Vec<String>,
    /// A lookup server that lists the brokers; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_parser = values::parse_http_address)]
    #[arg(conflicts_with = "nsqd_tcp_address")]
    lookupd_http_address: Vec<String>,
    /// The maximum number of messages in flight per topic [default: 200]
    #[arg(long, value_name = "COUNT", value_parser = values::parse_count::<u32>)]
    max_in_flight: Option<u32>,
    /// A go-nsq client option, such as snappy or auth_secret,SECRET
    #[arg(long, value_name = "NAME,VALUE")]
    consumer_opt: Vec<String>,
}

/// Starts consumers with the same client and brokers.
pub struct Subscriber<'a> {
    context: &'a Context,
    client: Client,
    source: Source,

    lookup: Option<Lookup>,
}

impl Args {
    /// Builds a subscriber from the flags.
    pub async fn build_subscriber<'a>(
        &self,
        context: &'a Context,
    ) -> anyhow::Result<Subscriber<'a>> {
        self.build_subscriber_with(context, None, None).await
    }

    /// Builds a subscriber whose `max_in_flight` is at most `in_flight_limit`. `timeouts` replaces
    /// the connect and request timeouts for lookup.
    pub async fn build_subscriber_with<'a>(
        &self,
        context: &'a Context,
        in_flight_limit: Option<u32>,
        timeouts: Option<(Duration, Duration)>,
    ) -> anyhow::Result<Subscriber<'a>> {
        let flags = "--nsqd-tcp-address or --lookupd-http-address";
        let cluster = Cluster::find_unless_addressed(context, self.has_addresses(), flags);
        self.create_subscriber(context, cluster, in_flight_limit, timeouts).await
    }

    /// Builds a subscriber of the flags' addresses or, if there are none, of `cluster`.
    pub async fn build_subscriber_or<'a>(
        &self,
        context: &'a Context,
        cluster: Arc<Cluster>,
    ) -> anyhow::Result<Subscriber<'a>> {
        let cluster = std::future::ready(Ok((!self.has_addresses()).then_some(cluster)));
        self.create_subscriber(context, cluster, None, None).await
    }

    /// Returns whether the flags have the address of a broker or of a lookup server.
    pub fn has_addresses(&self) -> bool {
        self.nsqd_tcp_address.len() + self.lookupd_http_address.len() > 0
    }

    /// Awaits `cluster` after validating the options, so that a usage error needs no API server.
    async fn create_subscriber<'a>(
        &self,
        context: &'a Context,
        cluster: impl Future<Output = anyhow::Result<Option<Arc<Cluster>>>>,
        in_flight_limit: Option<u32>,
        timeouts: Option<(Duration, Duration)>,
    ) -> anyhow::Result<Subscriber<'a>> {
        let mut config = build_config(context, &self.consumer_opt)?;
        config.max_in_flight = self
            .max_in_flight
            .unwrap_or(config.max_in_flight)
            .min(in_flight_limit.unwrap_or(u32::MAX));
        let (brokers, mut addresses) =
            (self.nsqd_tcp_address.clone(), self.lookupd_http_address.clone());
        let cluster = cluster.await?;
        let dial = create_dialer(cluster.as_ref());

        let default_timeout = config.lookupd_poll_timeout;
        let (connect_timeout, request_timeout) =
            timeouts.unwrap_or((default_timeout, default_timeout));
        let mut http = HttpClient::new(dial.clone(), connect_timeout, request_timeout);
        if let Some(secret) = config.auth_secret.as_ref().filter(|_| config.lookupd_authorization) {
            http = http.with_bearer_token(secret)?;
        }
        addresses.extend(cluster.as_ref().map(|cluster| cluster.read_only_lookup_address()));
        let lookup = (!addresses.is_empty()).then(|| Lookup::new(http, addresses));
        let source = match (cluster, &lookup) {
            (Some(cluster), _) => {
                Source::Brokers(cluster.list_hub_addresses(names::TCP_PORT).await?)
            }
            (None, Some(lookup)) => Source::Lookup(Box::new(lookup.clone())),
            (None, None) => Source::Brokers(brokers),
        };
        Ok(Subscriber { context, client: Client::new(config, dial)?, source, lookup })
    }
}

impl Subscriber<'_> {
    /// Returns the lookup servers, or `None` if brokers were given by address.
    pub fn lookup(&self) -> Option<&Lookup> {
        self.lookup.as_ref()
    }

    /// Starts a consumer of `channel` of `topic`.
    pub async fn subscribe(&self, topic: &str, channel: &str) -> anyhow::Result<Consumer> {
        let (client, source) = (self.client.clone(), self.source.clone());
        Consumer::start(client, source, (topic, channel), self.context.shutdown()).await
    }

    /// Starts one consumer for each distinct name in `topics`.
    pub async fn subscribe_all<'t>(
        &self,
        topics: &'t [String],
        channel: &str,
    ) -> anyhow::Result<Vec<(&'t str, Consumer)>> {
        let subscribe = async |topic: &'t String| {
            anyhow::Ok((topic.as_str(), self.subscribe(topic, channel).await?))
        };
        try_join_all(BTreeSet::from_iter(topics).into_iter().map(subscribe)).await
    }
}
