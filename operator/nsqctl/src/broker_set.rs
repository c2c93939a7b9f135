//! Reaches the brokers' HTTP API: by address, through lookup, or in an NsqCluster.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use futures::{StreamExt, stream};
use hyper::header::HeaderName;
use nsq_api::gateway::BrokerStats;
use nsq_api::names;
use nsq_client::{HttpClient, Lookup, Node, build_target};
use nsq_flags::redact_address;
use serde::de::DeserializeOwned;

use crate::client::create_dialer;
use crate::context::Context;
use crate::kubernetes::{Cluster, Gateway};
use crate::stats::StatsSnapshot;
use crate::values;

/// Limited because each request may be a stream through the API server.
const MAX_CONCURRENT_REQUESTS: usize = 32;

/// The flags that select brokers by their HTTP API.
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A broker's HTTP port; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_parser = values::parse_http_address)]
    nsqd_http_address: Vec<String>,
    /// A lookup server that lists the brokers; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_parser = values::parse_http_address)]
    #[arg(conflicts_with = "nsqd_http_address")]
    lookupd_http_address: Vec<String>,
    /// A file with the admin token, which requests that modify state or read messages require
    /// unless they arrive over loopback
    #[arg(long, value_name = "FILE", env = "NSQ_ADMIN_TOKEN_FILE")]
    admin_token_file: Option<PathBuf>,
    /// The timeout for connecting
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = values::parse_positive_duration)]
    http_client_connect_timeout: Duration,
    /// The timeout for a request
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::parse_positive_duration)]
    http_client_request_timeout: Duration,
}

/// The brokers that a command operates on.
pub struct BrokerSet {
    http: HttpClient,
    source: BrokerSource,
}

/// How brokers are discovered.
pub enum BrokerSource {
    Direct(Vec<String>),
    Lookup(Box<Lookup>),
    Kubernetes(Arc<Cluster>),
}

impl Args {
    /// Resolves the flags to a set of brokers, using the kubeconfig if no address was given.
    pub async fn resolve_brokers(&self, context: &Context) -> anyhow::Result<BrokerSet> {
        let (nsqd_addresses, addresses) =
            (&self.nsqd_http_address, self.lookupd_http_address.clone());
        let flags = "--nsqd-http-address or --lookupd-http-address";
        let has_addresses = nsqd_addresses.len() + addresses.len() > 0;
        let cluster = Cluster::find_unless_addressed(context, has_addresses, flags).await?;
        let mut http = HttpClient::new(
            create_dialer(cluster.as_ref()),
            self.http_client_connect_timeout,
            self.http_client_request_timeout,
        );
        if cluster.is_some() {
            // A broker treats a request as loopback only if its Host header is loopback too.
            http = http.with_header(hyper::header::HOST, "localhost")?;
        }
        // A forwarded port has no identity, so Events can name the user only by this header.
        if let Some(cluster) = cluster.as_ref().filter(|cluster| cluster.gateway().is_none())
            && let Ok(user) = cluster.fetch_user_name().await
        {
            let name = HeaderName::from_static(nsq_peer::USER_HEADER);
            http = http.with_header(name, &user.replace(char::is_control, " "))?;
        }
        if let Some(file) = &self.admin_token_file {
            let token = std::fs::read_to_string(file);
            let token = token.with_context(|| format!("cannot read {}", file.display()))?;
            http = http.with_bearer_token(token.trim())?;
        }
        let source = match cluster {
            Some(cluster) => BrokerSource::Kubernetes(cluster),
            None if addresses.is_empty() => BrokerSource::Direct(nsqd_addresses.clone()),
            None => BrokerSource::Lookup(Box::new(Lookup::new(http.clone(), addresses))),
        };
        Ok(BrokerSet { http, source })
    }
}

impl BrokerSet {
    /// Returns the HTTP client, which sends the admin token.
    pub fn http(&self) -> &HttpClient {
        &self.http
    }

    /// Returns how brokers are discovered.
    pub fn source(&self) -> &BrokerSource {
        &self.source
    }

    /// Describes the set for messages, without credentials.
    pub fn describe(&self) -> String {
        let addresses = match &self.source {
            BrokerSource::Direct(addresses) => addresses,
            BrokerSource::Lookup(lookup) => lookup.addresses(),
            BrokerSource::Kubernetes(cluster) => return format!("NsqCluster {}", cluster.id()),
        };
        addresses.iter().map(|address| redact_address(address)).collect::<Vec<_>>().join(", ")
    }

    /// Returns the flags with which another command selects the same set, without credentials.
    pub fn list_flags(&self) -> Vec<String> {
        let (flag, addresses) = match &self.source {
            BrokerSource::Direct(addresses) => ("nsqd-http-address", &addresses[..]),
            BrokerSource::Lookup(lookup) => ("lookupd-http-address", lookup.addresses()),
            BrokerSource::Kubernetes(cluster) => {
                return cluster.id().list_nsqctl_flags(cluster.namespace());
            }
        };
        addresses
            .iter()
            .flat_map(|address| [format!("--{flag}"), redact_address(address)])
            .collect()
    }

    /// Returns the cluster's gateway, if the set is reached from a member namespace.
    pub fn gateway(&self) -> Option<&Gateway> {
        match &self.source {
            BrokerSource::Kubernetes(cluster) => cluster.gateway(),
            _ => None,
        }
    }

    /// Fails if the set is reached from a member namespace, where `command` is not available.
    pub fn require_whole_cluster(&self, command: &str) -> anyhow::Result<()> {
        let location = self.describe();
        anyhow::ensure!(
            self.gateway().is_none(),
            "only the administrators of {location} may run {command}, in its own namespace"
        );
        Ok(())
    }

    /// Returns the addresses of the lookup servers, of which directly addressed brokers have none.
    pub fn lookup_addresses(&self) -> Vec<String> {
        match &self.source {
            BrokerSource::Direct(_) => Vec::new(),
            BrokerSource::Lookup(lookup) => lookup.addresses().to_vec(),
            BrokerSource::Kubernetes(cluster) => vec![cluster.read_only_lookup_address()],
        }
    }

    /// Returns the HTTP addresses of all brokers.
    pub async fn list_addresses(&self) -> anyhow::Result<Vec<String>> {
        match &self.source {
            BrokerSource::Direct(addresses) => Ok(addresses.clone()),
            BrokerSource::Lookup(lookup) => {
                Ok(lookup.list_brokers().await?.iter().map(Node::http_address).collect())
            }
            BrokerSource::Kubernetes(cluster) => cluster.list_broker_addresses().await,
        }
    }

    /// Returns the HTTP addresses of the brokers that accept administrative requests.
    pub async fn list_admin_addresses(&self) -> anyhow::Result<Vec<String>> {
        match &self.source {
            BrokerSource::Kubernetes(cluster) if cluster.gateway().is_some() => {
                Ok(vec![cluster.lookup_address()])
            }
            BrokerSource::Kubernetes(cluster) => cluster.list_hub_addresses(names::HTTP_PORT).await,
            _ => self.list_addresses().await,
        }
    }

    /// Returns the HTTP addresses of servers that together cover all stored messages.
    pub fn message_api_addresses(&self) -> Vec<String> {
        match &self.source {
            BrokerSource::Direct(addresses) => addresses.clone(),
            BrokerSource::Lookup(lookup) => lookup.addresses()[..1].to_vec(),
            BrokerSource::Kubernetes(cluster) => vec![cluster.lookup_address()],
        }
    }

    /// Sends a GET for `target` to each of `addresses` concurrently, and returns the results in
    /// order.
    pub async fn fetch_from_each<T: DeserializeOwned>(
        &self,
        addresses: Vec<String>,
        target: &str,
    ) -> Vec<(String, anyhow::Result<T>)> {
        let fetch = async |address: String| {
            let response = self.http.get(&address, target).await;
            (address, response)
        };
        stream::iter(addresses).map(fetch).buffered(MAX_CONCURRENT_REQUESTS).collect().await
    }

    /// Fetches and aggregates the brokers' statistics, for all topics or only for `topic`.
    pub async fn fetch_stats(&self, topic: Option<&str>) -> anyhow::Result<StatsSnapshot> {
        self.query_stats(topic, false).await
    }

    /// Like [`Self::fetch_stats`], but also finds out which channels have a ready client.
    pub async fn fetch_stats_with_clients(
        &self,
        topic: Option<&str>,
    ) -> anyhow::Result<StatsSnapshot> {
        self.query_stats(topic, true).await
    }

    async fn query_stats(
        &self,
        topic: Option<&str>,
        include_clients: bool,
    ) -> anyhow::Result<StatsSnapshot> {
        let include_clients = if include_clients { "true" } else { "false" };
        let mut params = vec![
            ("format", "json"),
            ("include_mem", "false"),
            ("include_clients", include_clients),
        ];
        params.extend(topic.map(|topic| ("topic", topic)));
        let target = build_target("/stats", &params);
        Ok(StatsSnapshot::new(match self.gateway() {
            Some(gateway) => {
                let brokers: Vec<BrokerStats<_>> =
                    self.http.get(&gateway.viewer_address(), &target).await?;
                let to_pair = |BrokerStats { address, response }| {
                    (address, response.map_err(anyhow::Error::msg))
                };
                brokers.into_iter().map(to_pair).collect()
            }
            None => self.fetch_from_each(self.list_addresses().await?, &target).await,
        }))
    }
}
