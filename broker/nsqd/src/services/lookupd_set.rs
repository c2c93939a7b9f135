//! The configured nsqlookupd servers, and queries to their HTTP API.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use nsq_catalog::CatalogKey;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::services::OutboundHttp;

/// How long a query waits for the first connection attempt to an nsqlookupd.
const FIRST_CONNECTION_TIMEOUT: Duration = Duration::from_secs(2);

/// The configured nsqlookupd servers and their connection states, by TCP address.
#[derive(Debug)]
pub struct LookupdSet {
    states: watch::Sender<BTreeMap<String, LookupdState>>,
    http_client: Arc<OutboundHttp>,
}

/// The result of connecting to one nsqlookupd.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LookupdState {
    Pending,
    Failed,
    /// This state outlasts the TCP connection, because the HTTP address may still respond.
    Identified {
        http_address: String,
    },
}

impl LookupdSet {
    /// Creates a set in which no server was contacted yet.
    pub fn new(addresses: &[String], http_client: Arc<OutboundHttp>) -> Self {
        let lookupds = Self { states: watch::Sender::default(), http_client };
        lookupds.set_addresses(addresses);
        lookupds
    }

    /// The TCP addresses, in sorted order.
    pub fn addresses(&self) -> Vec<String> {
        self.states.borrow().keys().cloned().collect()
    }

    /// Replaces the addresses. Those that remain keep their state.
    pub fn set_addresses(&self, addresses: &[String]) {
        self.states.send_modify(|states| {
            states.retain(|address, _| addresses.contains(address));
            for address in addresses {
                states.entry(address.clone()).or_insert(LookupdState::Pending);
            }
        });
    }

    /// Returns a receiver that is notified of every change.
    pub fn subscribe(&self) -> watch::Receiver<BTreeMap<String, LookupdState>> {
        self.states.subscribe()
    }

    /// Whether no server is configured.
    pub fn is_empty(&self) -> bool {
        self.states.borrow().is_empty()
    }

    /// Records the result of a connection attempt. A failure never replaces a success.
    pub fn record_state(&self, address: &str, state: LookupdState) {
        self.states.send_if_modified(|states| {
            let should_replace =
                |old: &&mut _| state != LookupdState::Failed || **old == LookupdState::Pending;
            states.get_mut(address).filter(should_replace).map(|old| *old = state).is_some()
        });
    }

    /// Opens a TCP connection to the server at `address`.
    pub async fn connect(&self, address: &str) -> anyhow::Result<nsq_client::Stream> {
        self.http_client.connect(address).await
    }

    /// Returns the channels that any server lists for `topic`. A server that fails is skipped, and
    /// so are ephemeral channels: with no consumer here, they would never be deleted.
    pub async fn fetch_durable_channels(&self, topic: &str) -> BTreeSet<CatalogKey> {
        let query = async |address: String| {
            let channels = self.query_channels(&address, topic).await;
            channels.unwrap_or_else(|error| {
                tracing::warn!(
                    "LOOKUPD {address}: cannot query the channels of {topic}: {error:#}"
                );
                Vec::new()
            })
        };
        let channels = join_all(self.addresses().into_iter().map(query)).await;
        (channels.iter().flatten())
            .map(|channel| CatalogKey::for_channel(topic, channel))
            .filter(|key| key.is_valid() && !key.has_ephemeral_channel_name())
            .collect()
    }

    /// Requests `/channels` from the server whose TCP address is `address`.
    async fn query_channels(&self, address: &str, topic: &str) -> anyhow::Result<Vec<String>> {
        #[derive(Deserialize)]
        struct ChannelsResponse {
            channels: Option<Vec<String>>,
        }

        let mut updates = self.subscribe();
        let is_attempted =
            |states: &BTreeMap<_, _>| states.get(address) != Some(&LookupdState::Pending);
        let state = async { updates.wait_for(is_attempted).await.ok()?.get(address).cloned() };
        let Ok(Some(LookupdState::Identified { http_address })) =
            timeout(FIRST_CONNECTION_TIMEOUT, state).await
        else {
            anyhow::bail!("no connection has succeeded yet");
        };
        let topic = String::from_iter(form_urlencoded::byte_serialize(topic.as_bytes()));
        let url = format!("http://{http_address}/channels?topic={topic}").parse()?;
        Ok(self
            .http_client
            .fetch_json::<ChannelsResponse>(url, None)
            .await?
            .channels
            .unwrap_or_default())
    }
}
