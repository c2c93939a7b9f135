use std::io;
use std::sync::Arc;

use nsq_catalog::CatalogKey;
use nsq_queue::{ConsumerKey, ConsumerKind, Now, Topic};

use super::{CatalogService, ChangeNotifier, PeerSet};
use crate::worker::TopicHandle;

/// A consumer's subscription to a channel. Dropping it unsubscribes the consumer, and removes an
/// ephemeral channel that is then unused.
#[derive(Debug)]
pub struct Subscription {
    topic: Arc<TopicHandle>,
    consumer_key: ConsumerKey,
    channel_key: CatalogKey,
    peers: Arc<PeerSet>,
    changes: ChangeNotifier,
}

impl Subscription {
    /// Subscribes to a channel. The topic and the channel are created if they do not exist.
    pub fn open(
        topic_name: &str,
        channel_name: &str,
        kind: ConsumerKind,
        catalog: &CatalogService,
        peers: Arc<PeerSet>,
        changes: ChangeNotifier,
    ) -> io::Result<Self> {
        let channel_key = CatalogKey::for_channel(topic_name, channel_name);
        let (topic, consumer_key) = loop {
            let topic = catalog.create_and_open(&channel_key)?;
            let subscribe = || topic.with_topic(|topic, _| topic.subscribe(channel_name, kind));
            let result = match channel_key.is_ephemeral() {
                // Another consumer's exit must not remove the channel as this one joins it.
                true => catalog.run_while_present(&channel_key, &topic, subscribe),
                false => subscribe(),
            };
            match result {
                Some(Some(consumer_key)) => break (topic, consumer_key),
                // Another thread has just removed it.
                None => {}
                Some(None) => {
                    let cause = format!("cannot create channel {channel_name} of {topic_name}");
                    return Err(io::Error::other(cause));
                }
            }
        };
        if matches!(kind, ConsumerKind::Client(_)) {
            changes.notify();
        }
        Ok(Self { topic, consumer_key, channel_key, peers, changes })
    }

    /// Runs `action` with the topic locked, and passes it the consumer's key. Returns `None` if the
    /// topic is deleted.
    #[inline]
    pub fn with_topic<R>(
        &self,
        action: impl FnOnce(&mut Topic, ConsumerKey, Now) -> R,
    ) -> Option<R> {
        self.topic.with_topic(|topic, now| action(topic, self.consumer_key, now))
    }

    /// The topic of the channel.
    #[inline]
    pub fn topic(&self) -> &Arc<TopicHandle> {
        &self.topic
    }

    /// The name of the channel.
    pub fn channel_name(&self) -> &str {
        self.channel_key.channel.as_deref().expect("the key is that of a channel")
    }

    /// Identifies the consumer to its topic.
    #[inline]
    pub fn consumer_key(&self) -> ConsumerKey {
        self.consumer_key
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let channel_name = self.channel_key.channel.as_deref();
        let has_clients = |topic: &Topic| {
            topic.iter_channels_with_clients().any(|(name, _)| Some(name) == channel_name)
        };
        let was_last_client = self.topic.with_topic(|topic, now| {
            let had_clients = has_clients(topic);
            topic.unsubscribe(self.consumer_key, now);
            had_clients && !has_clients(topic)
        });
        if self.channel_key.is_ephemeral() {
            self.peers.release_channel(&self.channel_key);
        }
        if was_last_client == Some(true) {
            self.changes.notify();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::services::fixture::Fixture;

    #[tokio::test]
    async fn only_an_ephemeral_channel_is_removed_with_its_last_subscription() {
        let Fixture { catalog, topics, peers } = Fixture::new("");
        for (channel, expected_to_remain) in [("c", true), ("c#ephemeral", false)] {
            let subscriptions = [(); 2].map(|()| {
                let kind = ConsumerKind::Downstream { supports_isolation: true };
                let changes = topics.changes().clone();
                Subscription::open("t", channel, kind, &catalog, peers.clone(), changes).unwrap()
            });
            for subscription in subscriptions {
                assert!(subscription.topic().has_channel(channel));
            }
            assert_eq!(topics.get("t").unwrap().has_channel(channel), expected_to_remain);
        }
    }
}
