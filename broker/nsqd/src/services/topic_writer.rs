use std::net::SocketAddr;
use std::time::Duration;

use nsq_log::{AppendError, Position};
use nsq_protocol::{Bodies, name};
use nsq_queue::PublishError::Append;
use nsq_queue::{Nanos, Topic};
use tokio::time::timeout;

use super::{Lifecycle, PublishError, TopicStorage};
use crate::worker::TopicHandle;

/// How long a publish to a full disk waits for a flush that frees space.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(2);

/// Writes client publishes to a topic's log.
pub struct TopicWriter<'a> {
    topic: &'a TopicHandle,
    storage: &'a TopicStorage,
    lifecycle: &'a Lifecycle,
}

/// The result of a successful write.
#[derive(Debug, Default)]
pub struct WriteReceipt {
    pub message_count: u64,
    /// The end of the log after the write.
    pub log_end: Position,
}

impl<'a> TopicWriter<'a> {
    /// Creates a writer for `topic`.
    pub fn new(
        topic: &'a TopicHandle,
        storage: &'a TopicStorage,
        lifecycle: &'a Lifecycle,
    ) -> Self {
        Self { topic, storage, lifecycle }
    }

    /// Writes the `batches` of `client`, if possible in a group commit with other clients.
    /// Returns `None` if the topic is deleted.
    pub async fn write(
        self,
        client: SocketAddr,
        batches: &[Bodies<'_>],
        delay: Nanos,
    ) -> Result<Option<WriteReceipt>, PublishError> {
        let write_group = |group: Bodies| Some(self.write_now(&[group], 0).ok()??.log_end);
        if delay == 0
            && let Some(member) = self.topic.join_group_commit(client, batches)
            && let Some(log_end) = member.commit(write_group).await
        {
            return Ok(Some(WriteReceipt { message_count: count_messages(batches), log_end }));
        }
        // A failed group writes nothing, so each member retries alone and gets its own result.
        let result = self.write_now(batches, delay);
        if let Err(PublishError::Rejected(Append(AppendError::Full { .. }))) = result
            && Box::pin(self.reclaim_space()).await
        {
            return self.write_now(batches, delay);
        }
        result
    }

    /// Waits until the topic's finished segments are freed. Returns false if it has none.
    async fn reclaim_space(&self) -> bool {
        let generation = self.topic.flush_generation();
        self.topic.with_topic(Topic::find_reclaimable_space) == Some(true)
            && timeout(RECLAIM_TIMEOUT, self.topic.request_flush(generation)).await.is_ok()
    }

    fn write_now(
        &self,
        batches: &[Bodies],
        delay: Nanos,
    ) -> Result<Option<WriteReceipt>, PublishError> {
        // As in Go NSQ, a full ephemeral topic discards messages and reports success.
        let discard = || {
            self.topic.record_discarded(count_messages(batches));
            Ok(Some(WriteReceipt::default()))
        };
        if self.storage.must_discard_publishes(self.topic.name()) {
            return discard();
        }
        let result = self.topic.with_topic(|topic, now| {
            // Checked under the topic's lock, so no write follows a drain that found it empty.
            if self.lifecycle.is_shutting_down() {
                return Err(PublishError::ShuttingDown);
            }
            let message_count = topic.publish(batches, delay, now)?;
            Ok(WriteReceipt { message_count, log_end: topic.log_end() })
        });
        if let Some(Err(PublishError::Rejected(Append(AppendError::Full { .. })))) = result
            && name::is_ephemeral(self.topic.name())
        {
            return discard();
        }
        result.transpose()
    }
}

fn count_messages(batches: &[Bodies]) -> u64 {
    batches.iter().copied().flatten().count() as u64
}

#[cfg(test)]
mod tests {
    use nsq_net::SocketAddrs;

    use super::*;
    use crate::services::Phase;
    use crate::services::fixture::Fixture;

    #[tokio::test]
    async fn writes_are_rejected_once_shutdown_begins() {
        let (Fixture { catalog, topics, .. }, lifecycle) = (Fixture::new(""), Lifecycle::default());
        let topic = catalog.get_or_create_topic("t").unwrap();
        let write = || {
            let writer = TopicWriter::new(&topic, topics.storage(), &lifecycle);
            writer.write(SocketAddrs::LOOPBACK.remote, &[Bodies(b"\0\0\0\x01x")], 0)
        };
        assert_eq!(write().await.unwrap().unwrap().message_count, 1);
        lifecycle.advance_to(Phase::Draining);
        assert!(matches!(write().await, Err(PublishError::ShuttingDown)));
        assert_eq!(topics.count_unfinished(), 1);
    }
}
