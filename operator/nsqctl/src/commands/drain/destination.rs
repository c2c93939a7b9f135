//! The cluster or standalone broker into which `drain` moves messages.

use std::time::Duration;

use anyhow::Context as _;
use bytes::Bytes;
use nsq_catalog::CatalogKey;
use nsq_client::{ApiError, Message};
use nsq_protocol::Bodies;
use serde_json::Value;
use tokio::time::sleep;

use crate::broker_set::{BrokerSet, BrokerSource};
use crate::commands::admin::{
    Action, apply_action, build_change_target, build_key_target, describe_key,
};
use crate::error::{is_not_found, make_usage_error};

const ENQUEUE_PATH: &str = "/messages/enqueue";
/// Half of what the route accepts. A larger message is sent alone.
const MAX_REQUEST_BYTES: usize = 1 << 20;
/// With delays that double from 100 ms, this many retries outlast a failover.
const MAX_RETRIES: u32 = 8;

/// A kube-nsq cluster or broker.
pub struct Destination {
    brokers: BrokerSet,
    address: String,
}

impl Destination {
    /// Fails if `brokers` are more than one destination, or include the one with `source_info`.
    pub async fn connect(brokers: BrokerSet, source_info: &Value) -> anyhow::Result<Self> {
        let Ok([address]) = <[_; 1]>::try_from(brokers.message_api_addresses()) else {
            return Err(make_usage_error("specify --nsqd-http-address only once"));
        };
        if !matches!(brokers.source(), BrokerSource::Kubernetes(_)) {
            let addresses = brokers.list_admin_addresses().await?;
            let infos = brokers.fetch_from_each::<Value>(addresses, "/info").await;
            if infos.iter().any(|(_, info)| info.as_ref().is_ok_and(|info| info == source_info)) {
                let cause = format!("--from is the destination, {}", brokers.describe());
                return Err(make_usage_error(cause));
            }
        }
        Ok(Self { brokers, address })
    }

    /// Names the destination in a message.
    pub fn describe(&self) -> String {
        self.brokers.describe()
    }

    /// Checks that messages may be added to the topic or channel `key`, and creates it if necessary.
    pub async fn prepare_queue(&self, key: &CatalogKey) -> anyhow::Result<()> {
        let (http, queue) = (self.brokers.http(), describe_key(key));
        match http.post(&self.address, &build_key_target(ENQUEUE_PATH, key)).await {
            Err(error) if is_not_found(&error) && self.brokers.gateway().is_some() => {
                Err(error.context(format!("declare {queue} first, or use --topic to omit it")))
            }
            Err(error) if is_not_found(&error) => {
                for key in [&CatalogKey::for_topic(&key.topic), key] {
                    (http.post(&self.address, &build_change_target("create", key)).await)
                        .with_context(|| format!("cannot create {queue}"))?;
                }
                Ok(())
            }
            Err(error) if error.downcast_ref().is_some_and(is_unknown_route) => {
                Err(error.context(format!("the destination must be kube-nsq, with {ENQUEUE_PATH}")))
            }
            result => result.map(drop).with_context(|| format!("cannot add messages to {queue}")),
        }
    }

    /// Pauses the topic or channel `key`.
    pub async fn pause_queue(&self, key: &CatalogKey) -> anyhow::Result<()> {
        apply_action(Action::Pause, key, &self.brokers).await
    }

    /// Stores as many of the first `messages` as fit one request, and returns their number. A retry
    /// can store them twice.
    pub async fn enqueue_prefix(
        &self,
        key: &CatalogKey,
        messages: &[Message],
    ) -> anyhow::Result<usize> {
        let (mut encoded, mut count) = (Vec::new(), 0);
        for body in messages.iter().map(Message::body) {
            if count > 0 && encoded.len() + body.len() > MAX_REQUEST_BYTES {
                break;
            }
            Bodies::push(&mut encoded, body);
            count += 1;
        }
        let (target, body) = (build_key_target(ENQUEUE_PATH, key), Bytes::from(encoded));
        let mut retries = 0;
        while let Err(error) =
            self.brokers.http().post_body(&self.address, &target, body.clone()).await
        {
            // A new channel may not have reached the topic's home hub yet.
            let is_permanent = !is_not_found(&error)
                && error
                    .downcast_ref()
                    .is_some_and(|error: &ApiError| error.status.is_client_error());
            if is_permanent || retries == MAX_RETRIES {
                return Err(error);
            }
            tracing::warn!("{error:#}; retrying");
            sleep(Duration::from_millis(100 << retries)).await;
            retries += 1;
        }
        Ok(count)
    }
}

fn is_unknown_route(error: &ApiError) -> bool {
    error.message == "NOT_FOUND"
}
