//! Read-only queries about a topic's channels and messages.

use crate::channel::Channel;
use crate::{
    ChannelStats, CursorId, INGRESS_CURSOR, Nanos, RETENTION_CURSOR, TOPIC_CURSOR, Topic,
    TopicStats,
};

impl Topic {
    /// Whether the channel `name` exists.
    pub fn has_channel(&self, name: &str) -> bool {
        self.cursors.find_id(name).is_some()
    }

    /// The number of clients and downstream brokers of `channel`.
    pub fn consumer_count(&self, channel: &str) -> usize {
        self.cursors.find_channel(channel).map_or(0, Channel::consumer_count)
    }

    /// Counts the clients of `channel`, without downstream brokers.
    pub fn count_clients(&self, channel: &str) -> usize {
        self.cursors.find_channel(channel).map_or(0, Channel::count_clients)
    }

    /// Counts the messages in flight in all channels, including prefetched ones.
    pub fn count_in_flight(&self) -> u64 {
        self.cursors.iter_channels().map(Channel::count_in_flight).sum()
    }

    /// Whether a hub has yet to acknowledge messages or keys that were handed off to it.
    pub fn has_unacked_handoffs(&self) -> bool {
        self.sender.iter_unacked().next().is_some()
            || self.sender.iter_unacked_keys().next().is_some()
    }

    /// Yields the name and the creation time of each channel that has clients, and so can prefetch.
    pub fn iter_channels_with_clients(&self) -> impl Iterator<Item = (&str, Nanos)> {
        let channels = self.cursors.iter_channels().filter(|channel| channel.count_clients() > 0);
        channels.map(|channel| (channel.name(), channel.cursor().creation_time()))
    }

    /// Counts what would be lost with this log: each durable cursor's messages, and the
    /// deduplication keys.
    pub fn count_unfinished(&self) -> u64 {
        let durable =
            self.cursors.iter().filter(|queue| !self.config.is_ephemeral && !queue.is_ephemeral());
        let message_counts = durable.map(|queue| {
            self.count_waiting(queue.id())
                + queue.iter_in_flight().map(|range| range.count()).sum::<u64>()
        });
        let key_count =
            self.appender.dedup_window().key_count() + self.sender.iter_unacked_keys().count();
        message_counts.sum::<u64>() + key_count as u64
    }

    /// Counts what must reach the topic's new home hub before that takes over. The ingress cursor
    /// follows later.
    pub fn count_unmigrated(&self) -> u64 {
        self.count_unfinished().saturating_sub(self.count_waiting(INGRESS_CURSOR))
    }

    /// Returns the statistics of the topic and its channels.
    pub fn collect_stats(&self) -> TopicStats {
        let find_oldest = |id| {
            [self.cursors[id].cursor().estimate_oldest_timestamp(), self.find_oldest_unacked(id)]
        };
        let count_live = |id| {
            let removed_count = self.cursors[id].cursor().annotations().tombstones.count();
            self.count_waiting(id).saturating_sub(removed_count)
        };
        let dedup_counters = self.appender.counters();
        TopicStats {
            creation_time: self.cursors[TOPIC_CURSOR].cursor().creation_time(),
            depth: count_live(TOPIC_CURSOR) + count_live(INGRESS_CURSOR),
            oldest_timestamp: [TOPIC_CURSOR, INGRESS_CURSOR]
                .into_iter()
                .flat_map(find_oldest)
                .flatten()
                .min(),
            retained: self.count_waiting(RETENTION_CURSOR),
            duplicates: dedup_counters.duplicates,
            keyless: dedup_counters.keyless,
            dedup_key_count: self.appender.dedup_window().key_count() as u64,
            evicted_keys: dedup_counters.evicted_keys,
            dropped: self.counters.dropped,
            published: self.counters.published,
            published_bytes: self.counters.published_bytes,
            received: self.counters.received,
            handed_off: self.sender.acked_count(),
            handoff_rejections: self.sender.rejection_count(),
            log_bytes: self.log.storage().used_bytes(),
            is_paused: self.is_paused,
            channels: self
                .cursors
                .iter_channels_by_name()
                .map(|channel| self.collect_channel_stats(channel))
                .collect(),
        }
    }

    fn collect_channel_stats(&self, channel: &Channel) -> ChannelStats {
        let (id, mut stats) = (channel.cursor().id(), channel.collect_stats());
        stats.depth += self.sender.count_unacked(id);
        let oldest_unacked = self.find_oldest_unacked(id);
        stats.oldest_timestamp = stats.oldest_timestamp.into_iter().chain(oldest_unacked).min();
        stats.due_since = stats.due_since.into_iter().chain(oldest_unacked).min();
        stats
    }

    /// Counts the messages of the cursor `id`, including those in unacknowledged handoffs.
    pub(in crate::topic) fn count_waiting(&self, id: CursorId) -> u64 {
        self.cursors[id].cursor().waiting_count() + self.sender.count_unacked(id)
    }

    /// Returns the timestamp of the oldest due message of the cursor `id` in an unacknowledged handoff.
    fn find_oldest_unacked(&self, id: CursorId) -> Option<Nanos> {
        let delay_queue = self.cursors[id].cursor().delay_queue();
        let due =
            self.sender.iter_unacked_of(id).filter(|messages| delay_queue.is_due(messages.due));
        due.map(|messages| messages.range.timestamp()).min()
    }
}
