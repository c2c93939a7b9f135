//! A client for nsqlookupd's HTTP API.

use std::collections::BTreeSet;

use futures::future::join_all;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{ApiError, HttpClient, build_target};

/// Queries several lookup servers and merges their responses. A query fails only if all servers
/// fail.
#[derive(Clone)]
pub struct Lookup {
    http: HttpClient,
    addresses: Vec<String>,
}

/// A broker listed by lookup.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Node {
    broadcast_address: String,
    tcp_port: u16,
    http_port: u16,
}

impl Node {
    /// Returns the `host:port` of the broker's TCP protocol.
    pub fn tcp_address(&self) -> String {
        self.format_address(self.tcp_port)
    }

    /// Returns the `host:port` of the broker's HTTP API.
    pub fn http_address(&self) -> String {
        self.format_address(self.http_port)
    }

    fn format_address(&self, port: u16) -> String {
        match self.broadcast_address.trim_matches(['[', ']']) {
            host if host.contains(':') => format!("[{host}]:{port}"),
            host => format!("{host}:{port}"),
        }
    }
}

#[derive(Default, Deserialize)]
struct NodesResponse {
    producers: Option<Vec<Node>>,
}

#[derive(Default, Deserialize)]
struct TopicsResponse {
    topics: Option<Vec<String>>,
}

impl Lookup {
    /// Creates a client for the servers at `addresses`, each a `host:port` or a URL.
    pub fn new(http: HttpClient, addresses: Vec<String>) -> Self {
        Self { http, addresses }
    }

    /// Returns the servers' addresses.
    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// Returns the brokers that have `topic`.
    pub async fn find_brokers(&self, topic: &str) -> anyhow::Result<BTreeSet<Node>> {
        self.query_all(&build_target("/lookup", &[("topic", topic)]), |response: NodesResponse| {
            response.producers
        })
        .await
    }

    /// Returns all registered brokers.
    pub async fn list_brokers(&self) -> anyhow::Result<BTreeSet<Node>> {
        self.query_all("/nodes", |response: NodesResponse| response.producers).await
    }

    /// Returns the names of all registered topics.
    pub async fn list_topics(&self) -> anyhow::Result<BTreeSet<String>> {
        self.query_all("/topics", |response: TopicsResponse| response.topics).await
    }

    async fn query_all<A: DeserializeOwned + Default, T: Ord>(
        &self,
        target: &str,
        extract_items: impl Fn(A) -> Option<Vec<T>>,
    ) -> anyhow::Result<BTreeSet<T>> {
        let requests = self.addresses.iter().map(|address| self.http.get::<A>(address, target));
        let (mut merged, mut failures) = (BTreeSet::new(), Vec::new());
        for response in join_all(requests).await {
            match response {
                Ok(response) => merged.extend(extract_items(response).unwrap_or_default()),
                Err(error) if is_unknown_topic(&error) => {}
                Err(error) => failures.push(error.context("lookup failed")),
            }
        }
        let last_error = (failures.len() == self.addresses.len()).then(|| failures.pop()).flatten();
        failures.iter().for_each(|failure| tracing::warn!("{failure:#}"));
        last_error.map_or(Ok(merged), Err)
    }
}

fn is_unknown_topic(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|error| error.message == "TOPIC_NOT_FOUND")
}
