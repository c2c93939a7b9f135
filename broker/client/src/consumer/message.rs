//! A message delivered to a consumer.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::Subscription;
use crate::frame_reader::MessageData;

/// A message in flight. Dropping it requeues it immediately, unless it was finished or failed.
pub struct Message {
    data: MessageData,
    subscription: Arc<Subscription>,
    /// The delay of the REQ that is sent on drop. `None` sends FIN instead.
    requeue_delay: Option<Duration>,
}

impl Message {
    /// Creates a message whose FIN or REQ is sent on `subscription`.
    pub(super) fn new(data: MessageData, subscription: Arc<Subscription>) -> Self {
        Self { data, subscription, requeue_delay: Some(Duration::ZERO) }
    }

    /// Returns the id that the broker assigned.
    pub fn id(&self) -> &[u8; 16] {
        &self.data.id
    }

    /// Returns the publish time, in Unix nanoseconds.
    pub fn timestamp_ns(&self) -> u64 {
        self.data.timestamp_ns
    }

    /// Returns the number of deliveries, including this one.
    pub fn attempts(&self) -> u16 {
        self.data.attempts
    }

    /// Returns the body.
    pub fn body(&self) -> &Bytes {
        &self.data.body
    }

    /// Finishes the message and records a success.
    pub fn finish(self) {
        self.subscription.shared().record_result(true);
        self.discard();
    }

    /// Finishes the message without counting it as a success, which would shorten a backoff.
    pub fn discard(mut self) {
        self.requeue_delay = None;
    }

    /// Requeues the message with a delay proportional to its attempts, and makes the consumer back
    /// off.
    pub fn fail(mut self) {
        let config = &self.subscription.shared().client.config;
        let delay = config.default_requeue_delay.saturating_mul(self.attempts().into());
        self.requeue_delay = Some(delay.min(config.max_requeue_delay));
        self.subscription.shared().record_result(false);
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        self.subscription.send_response(self.id(), self.requeue_delay);
    }
}
