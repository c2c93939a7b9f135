//! The statistics of a topic, summed over the brokers of a process.

use nsq_queue::{ChannelStats, LatencyHistogram, Nanos, TopicStats};
use nsq_settings::PriorityDepths;

use crate::broker::Broker;

/// A topic's statistics in one or more brokers.
#[derive(Debug)]
pub struct CombinedTopic {
    pub name: String,
    /// Its `channels` are empty.
    pub stats: TopicStats,
    pub discarded_count: u64,
    /// Includes the messages published to sidecars that report here.
    pub cluster_published_count: u64,
    /// Sorted by name.
    pub channels: Vec<CombinedChannel>,
}

/// A channel's statistics in one or more brokers.
#[derive(Debug)]
pub struct CombinedChannel {
    pub stats: ChannelStats,
    /// Includes the messages finished at sidecars that report here.
    pub cluster_finished_count: u64,
    /// Over the sliding window. It is empty unless it was requested.
    pub latency: LatencyHistogram,
}

impl CombinedTopic {
    /// Returns the statistics of the topic `name` in `broker`, if it has that topic.
    pub(super) fn collect(broker: &Broker, name: &str, includes_latency: bool) -> Option<Self> {
        let handle = match broker.topics().get(name) {
            Some(handle) => handle,
            None => match broker.catalog().collect_unopened_stats(name) {
                Some(stats) => return Some(Self::from_unopened(name, stats)),
                // Another thread may have just opened it.
                None => broker.topics().get(name)?,
            },
        };
        let mut stats = handle.collect_stats()?;
        // A hub's local broker reports its counts to the shards, as a sidecar does.
        let is_sidecar = broker.node().is_sidecar();
        let channels = std::mem::take(&mut stats.channels).into_iter().map(|stats| {
            let collect_latency =
                || handle.with_topic(|topic, now| topic.collect_latency(&stats.name, now));
            CombinedChannel {
                cluster_finished_count: if is_sidecar { 0 } else { handle.sum_finished(&stats) },
                latency: includes_latency.then(collect_latency).flatten().unwrap_or_default(),
                stats,
            }
        });
        Some(Self {
            name: name.to_owned(),
            channels: channels.collect(),
            discarded_count: handle.discarded_count(),
            cluster_published_count: if is_sidecar { 0 } else { handle.sum_published(&stats) },
            stats,
        })
    }

    fn from_unopened(name: &str, mut stats: TopicStats) -> Self {
        let channels = std::mem::take(&mut stats.channels).into_iter().map(|stats| {
            CombinedChannel { stats, cluster_finished_count: 0, latency: Default::default() }
        });
        Self {
            name: name.to_owned(),
            channels: channels.collect(),
            discarded_count: 0,
            cluster_published_count: 0,
            stats,
        }
    }

    /// Returns the sum with the same topic in another broker.
    pub(super) fn merge(mut self, other: Self) -> Self {
        self.add_counters(&other);
        let (stats, added) = (&mut self.stats, other.stats);
        stats.depth += added.depth;
        stats.retained += added.retained;
        stats.dedup_key_count += added.dedup_key_count;
        stats.log_bytes += added.log_bytes;
        stats.is_paused |= added.is_paused;
        stats.oldest_timestamp = find_oldest(stats.oldest_timestamp, added.oldest_timestamp);
        for channel in other.channels {
            match self.find_channel_index(&channel.stats.name) {
                Ok(index) => self.channels[index].merge(channel),
                Err(index) => self.channels.insert(index, channel),
            }
        }
        self
    }

    /// Adds the counters of the same topic in a broker that has closed, except those of a topic or
    /// channel that has since been deleted.
    pub(super) fn add_closed(&mut self, closed: &Self) {
        if closed.stats.creation_time < self.stats.creation_time {
            return;
        }
        self.add_counters(closed);
        for channel in &closed.channels {
            if let Ok(index) = self.find_channel_index(&channel.stats.name)
                && channel.stats.creation_time >= self.channels[index].stats.creation_time
            {
                self.channels[index].add_counters(channel);
            }
        }
    }

    fn add_counters(&mut self, other: &Self) {
        self.discarded_count += other.discarded_count;
        self.cluster_published_count += other.cluster_published_count;
        let (stats, added) = (&mut self.stats, &other.stats);
        stats.duplicates += added.duplicates;
        stats.keyless += added.keyless;
        stats.evicted_keys += added.evicted_keys;
        stats.dropped += added.dropped;
        stats.published += added.published;
        stats.published_bytes += added.published_bytes;
        stats.received += added.received;
        stats.handed_off += added.handed_off;
        stats.handoff_rejections += added.handoff_rejections;
    }

    fn find_channel_index(&self, name: &str) -> Result<usize, usize> {
        self.channels.binary_search_by(|channel| channel.stats.name.as_str().cmp(name))
    }
}

impl CombinedChannel {
    fn merge(&mut self, other: Self) {
        self.add_counters(&other);
        self.latency.merge(&other.latency);
        let (stats, added) = (&mut self.stats, other.stats);
        stats.depth += added.depth;
        stats.in_flight += added.in_flight;
        stats.deferred += added.deferred;
        PriorityDepths::accumulate(&mut stats.priority_depths, added.priority_depths);
        stats.downstream_count += added.downstream_count;
        stats.is_paused |= added.is_paused;
        stats.is_orphaned |= added.is_orphaned;
        stats.oldest_timestamp = find_oldest(stats.oldest_timestamp, added.oldest_timestamp);
        stats.due_since = find_oldest(stats.due_since, added.due_since);
        stats.next_due_time = find_oldest(stats.next_due_time, added.next_due_time);
        stats.limited_by = stats.limited_by.or(added.limited_by);
        stats.consumers.extend(added.consumers);
    }

    fn add_counters(&mut self, other: &Self) {
        self.cluster_finished_count += other.cluster_finished_count;
        self.stats.finish_latencies.merge(&other.stats.finish_latencies);
        let (counters, added) = (&mut self.stats.counters, other.stats.counters);
        counters.messages += added.messages;
        counters.prefetched += added.prefetched;
        counters.finished += added.finished;
        counters.requeued += added.requeued;
        counters.timed_out += added.timed_out;
        counters.backed_off += added.backed_off;
        counters.discarded += added.discarded;
        counters.lost += added.lost;
        counters.filtered += added.filtered;
        counters.dropped += added.dropped;
        counters.dead_lettered += added.dead_lettered;
        counters.redriven += added.redriven;
        counters.deleted += added.deleted;
        counters.retried += added.retried;
        counters.keyless += added.keyless;
        counters.late += added.late;
        counters.invalid_priority += added.invalid_priority;
    }
}

fn find_oldest(left: Option<Nanos>, right: Option<Nanos>) -> Option<Nanos> {
    left.into_iter().chain(right).min()
}
