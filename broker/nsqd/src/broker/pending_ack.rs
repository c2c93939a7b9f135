//! The second half of a publish: the wait for its `acks` level.

use std::sync::Arc;
use std::time::Duration;

use nsq_catalog::CatalogKey;
use nsq_log::Position;
use nsq_queue::Nanos;
use nsq_settings::Acks;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::Broker;
use crate::services::{CloseSignal, PublishError, Unconfirmed};
use crate::worker::{FlushGeneration, TopicHandle};

/// How often a wait for a handoff checks the hubs' rejections, which recur at this interval.
const REJECTION_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A requested flush or handoff. It proceeds without being awaited, so that pipelined publishes
/// share it.
pub(crate) struct PendingAck {
    topic: Arc<TopicHandle>,
    receiver: oneshot::Receiver<()>,
    is_handoff: bool,
    /// On the wall clock, like the catalog's deletion times.
    write_time: Nanos,
    /// Shutdown waits until this is dropped, so that the client gets its reply.
    close_signal: CloseSignal,
}

impl PendingAck {
    /// Requests the level `acks` for a write that began at `generation` and ended at `log_end`.
    pub(super) fn request(
        broker: &Broker,
        topic: &Arc<TopicHandle>,
        acks: Acks,
        generation: FlushGeneration,
        log_end: Position,
    ) -> Self {
        let is_handoff = broker.requires_handoff(acks);
        let receiver = match acks {
            _ if is_handoff => topic.wait_for_handoff(log_end),
            Acks::Replicated => topic.request_replication(generation),
            Acks::Local | Acks::Fsync | Acks::Hub => topic.request_flush(generation),
        };
        Self {
            topic: topic.clone(),
            receiver,
            is_handoff,
            write_time: broker.node.clock().now().wall,
            close_signal: broker.lifecycle.register_link(),
        }
    }

    /// Waits until the level is reached, or fails at `deadline`.
    pub async fn wait(mut self, broker: &Broker, deadline: Instant) -> Result<(), PublishError> {
        let result = self.wait_for_result(broker, deadline).await.map_err(PublishError::from);
        result.inspect_err(|error| broker.record_rejection(error))
    }

    async fn wait_for_result(
        &mut self,
        broker: &Broker,
        deadline: Instant,
    ) -> Result<(), Unconfirmed> {
        loop {
            let check_time = deadline.min(Instant::now() + REJECTION_CHECK_INTERVAL);
            tokio::select! {
                biased;
                result = &mut self.receiver => {
                    return result.or_else(|_| self.check_dropped_request(broker));
                }
                // The links close, while a flush can still complete.
                () = self.close_signal.wait_for_closing(), if self.is_handoff => {
                    return Err(Unconfirmed::ShuttingDown);
                }
                () = sleep_until(check_time) => {}
            }
            if self.is_handoff
                && let Some(reason) = self.topic.find_hub_limit()
            {
                return Err(Unconfirmed::HubAtLimit(reason));
            }
            if check_time == deadline {
                return Err(self.describe_timeout(broker));
            }
        }
    }

    /// Succeeds if the topic dropped the request because it was deleted after the write: the
    /// message is then discarded on request, as it would be after its `OK`.
    fn check_dropped_request(&self, broker: &Broker) -> Result<(), Unconfirmed> {
        let is_deleted = broker.catalog.read(|catalog| {
            let entry = catalog.get(&CatalogKey::for_topic(self.topic.name()));
            entry.is_some_and(|entry| entry.cutoff_time() >= self.write_time)
        });
        match self.topic.with_topic(|_, _| ()) {
            // Shutdown has fallen back to a hub's unreplicated store.
            Some(()) if self.is_handoff && broker.lifecycle.is_shutting_down() => {
                Err(Unconfirmed::ShuttingDown)
            }
            Some(()) if self.is_handoff => Err(Unconfirmed::LogCorrupt),
            Some(()) => Err(Unconfirmed::FlushFailed),
            None => is_deleted.ok_or(Unconfirmed::TopicClosed),
        }
    }

    fn describe_timeout(&self, broker: &Broker) -> Unconfirmed {
        let timeout = broker.options().ack_timeout;
        if !self.is_handoff {
            return Unconfirmed::FlushTimeout { timeout };
        }
        let cause = match self.topic.find_last_hub_rejection() {
            _ if broker.peers.hub_link_count() == 0 => "no hub is connected".to_owned(),
            Some(reason) => format!("the last rejection was: {reason}"),
            None => "no hub has responded".to_owned(),
        };
        Unconfirmed::HandoffTimeout { timeout, cause }
    }
}
