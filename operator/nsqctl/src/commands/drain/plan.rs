//! Decides from the source's statistics what to create, pause and move. No I/O.

use std::collections::BTreeMap;

use nsq_catalog::CatalogKey;
use nsq_protocol::name::is_ephemeral;

use crate::commands::admin::describe_key;
use crate::output::format_count;
use crate::stats::{ChannelStats, StatsSnapshot, TopicStats};

/// The source's channel through which the messages of a topic without channels are consumed.
pub const TOPIC_BACKLOG_CHANNEL: &str = "nsqctl_drain";

/// The work that one snapshot of the source shows.
#[derive(Default)]
pub struct Plan {
    /// Each queue by its key at the destination, with the number of messages to consume now.
    pub depths: BTreeMap<CatalogKey, u64>,
    /// The queues to pause at the destination, before the source is unpaused.
    pub destination_pauses: Vec<CatalogKey>,
    /// The source's HTTP calls, as the last segment of their path and their target.
    pub source_changes: Vec<(&'static str, CatalogKey)>,
    /// The sums over all queues. `depth` includes the topics' own.
    pub totals: ChannelStats,
}

impl Plan {
    /// Plans the topics in `selected_topics`, or all durable ones if that is empty.
    pub fn compute(snapshot: &StatsSnapshot, selected_topics: &[String]) -> anyhow::Result<Self> {
        for topic in selected_topics {
            snapshot.get_topic(topic)?;
        }
        let mut plan = Self::default();
        for (name, topic) in snapshot.topics() {
            if !is_ephemeral(name) && (selected_topics.is_empty() || selected_topics.contains(name))
            {
                plan.add_topic(name, topic)?;
            }
        }
        Ok(plan)
    }

    /// Whether the source has no message that is queued, in flight or deferred.
    pub fn is_empty(&self) -> bool {
        self.totals.unfinished_count() == 0
    }

    fn add_topic(&mut self, name: &str, topic: &TopicStats) -> anyhow::Result<()> {
        let topic_key = CatalogKey::for_topic(name);
        let is_topic_blocked = topic.paused && topic.depth > 0;
        let channels =
            Vec::from_iter(topic.channels.iter().filter(|(name, _)| !is_ephemeral(name)));
        self.totals.depth += topic.depth;
        if channels.is_empty() {
            self.depths.insert(topic_key.clone(), 0);
            self.destination_pauses.extend(is_topic_blocked.then(|| topic_key.clone()));
            if topic.depth > 0 {
                let key = CatalogKey::for_channel(name, TOPIC_BACKLOG_CHANNEL);
                self.source_changes.push(("create", key));
            }
        }
        if let Some(backlog) = topic.channels.get(TOPIC_BACKLOG_CHANNEL) {
            // Its messages are published to the topic, so the other channels would get them twice.
            anyhow::ensure!(
                channels.len() == 1 || backlog.unfinished_count() + topic.depth == 0,
                "the topic {name} has gained a channel at the source since {TOPIC_BACKLOG_CHANNEL} \
                 was created, so both may hold the same messages; delete \
                 {name}/{TOPIC_BACKLOG_CHANNEL} there, after saving any that are older than that \
                 channel with nsqctl to-file",
            );
        }
        for (channel_name, channel) in channels {
            let source_key = CatalogKey::for_channel(name, channel_name);
            let key = if channel_name == TOPIC_BACKLOG_CHANNEL { &topic_key } else { &source_key };
            self.depths.insert(key.clone(), channel.depth);
            self.totals.depth += channel.depth;
            self.totals.in_flight_count += channel.in_flight_count;
            self.totals.deferred_count += channel.deferred_count;
            self.totals.message_count += channel.message_count;

            // A topic's messages arrive in its channels, where only their own pause holds them.
            let is_blocked = channel.paused && channel.unfinished_count() + topic.depth > 0;
            if is_blocked || is_topic_blocked {
                anyhow::ensure!(
                    channel.client_count == 0,
                    "{} is paused at the source, and unpausing it would deliver to the {} of {}; \
                     disconnect those first",
                    describe_key(if is_blocked { &source_key } else { &topic_key }),
                    format_count(channel.client_count, "consumer"),
                    describe_key(&source_key),
                );
                self.destination_pauses.push(key.clone());
            }
            self.source_changes.extend(is_blocked.then_some(("unpause", source_key)));
        }
        self.source_changes.extend(is_topic_blocked.then_some(("unpause", topic_key)));
        Ok(())
    }
}
