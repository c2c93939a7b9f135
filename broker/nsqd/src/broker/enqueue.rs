//! Stores another broker's backlog, in the channel that had it.

use std::fmt::Display;

use base64::prelude::{BASE64_STANDARD, Engine};
use nsq_catalog::{AdminError, CatalogKey};
use nsq_protocol::Bodies;

use super::Broker;
use crate::services::PublishError;

impl Broker {
    /// Adds the messages in `bodies_base64` to the channel `key` alone, or publishes them to the
    /// topic `key`. It returns once they are fsynced, and on a shard committed, whatever the
    /// topic's `acks`, because the caller then drops its own copy.
    pub(super) async fn enqueue_messages(
        &self,
        key: &CatalogKey,
        bodies_base64: &str,
    ) -> Result<(), AdminError> {
        let create_error = |cause: &dyn Display| AdminError::Unavailable(cause.to_string());
        let encoded = (BASE64_STANDARD.decode(bodies_base64))
            .map_err(|error| AdminError::Invalid(error.to_string()))?;
        let max_msg_size = self.options().size_limits().max_msg_size;
        let bodies = Bodies::parse(&encoded, max_msg_size).map_err(|error| {
            let cause = error.cause;
            AdminError::Invalid(format!(
                "{cause}: expected messages with a size from 1 to --max-msg-size ({max_msg_size})"
            ))
        })?;
        self.catalog.read(|catalog| {
            catalog.has_topic(&key.topic).ok_or(AdminError::TopicNotFound)?;
            (key.is_topic() || catalog.contains(key)).ok_or(AdminError::ChannelNotFound)
        })?;
        if encoded.is_empty() {
            return Ok(());
        }
        if self.node.is_sidecar() || self.catalog.is_decommissioning() || !self.has_quorum() {
            return Err(create_error(&"this hub leads no shard that can commit new messages"));
        }

        let topic =
            self.catalog.get_or_create_topic(&key.topic).map_err(|error| create_error(&error))?;
        let generation = topic.flush_generation();
        let result = topic.with_topic(|topic, now| match &key.channel {
            _ if self.lifecycle.is_shutting_down() => Err(PublishError::ShuttingDown),
            Some(channel) => Ok(topic.enqueue(channel, bodies, now)?),
            None => Ok(topic.publish(&[bodies], 0, now).map(|_| true)?),
        });
        match result.ok_or_else(|| create_error(&"the topic was closed"))? {
            Ok(true) => (topic.request_flush(generation).await)
                .map_err(|_| create_error(&"cannot flush the log; the messages may be delivered")),
            Ok(false) => Err(AdminError::ChannelNotFound),
            Err(error) => Err(create_error(&error)),
        }
    }
}
