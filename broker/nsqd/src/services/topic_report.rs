//! Summarizes a topic for discovery and the lookup API.

use nsq_peer::{ChannelReport, TopicReport};
use nsq_queue::ChannelStats;

use super::NodeInfo;
use crate::worker::TopicHandle;

/// Returns the report of `topic`, without its channels' dead letters, or `None` if it is deleted.
pub fn create_topic_report(
    topic: &TopicHandle,
    node: &NodeInfo,
    is_restricted: bool,
) -> Option<TopicReport> {
    let (stats, unmigrated_count, storage_limit, blockers) = topic.with_topic(|topic, now| {
        let stats = topic.collect_stats();
        let blockers =
            Vec::from_iter(stats.channels.iter().map(|ChannelStats { name, .. }| {
                (
                    topic.find_hung_consumers(name, now),
                    topic.find_blocked_key(name, now).map(Box::new),
                )
            }));
        (stats, topic.count_unmigrated(), topic.find_storage_limit(now), blockers)
    })?;
    // A sidecar's counts are included in those of the hubs.
    let is_sidecar = node.is_sidecar();
    let create_channel_report =
        |(stats, (hung_consumers, blocked_key)): (ChannelStats, _)| ChannelReport {
            depth: stats.depth,
            in_flight: stats.in_flight,
            deferred: stats.deferred,
            consumers: stats.consumers.len() as u32,
            orphaned: stats.is_orphaned,
            paused: stats.is_paused,
            oldest: stats.oldest_timestamp,
            due_since: stats.due_since,
            next_due_time: stats.next_due_time,
            limited_by: stats.limited_by,
            finished: if is_sidecar { 0 } else { topic.sum_finished(&stats) },
            requeued: stats.counters.requeued,
            timed_out: stats.counters.timed_out,
            priority_depths: stats.priority_depths,
            unready_consumers: stats
                .consumers
                .iter()
                .filter(|consumer| consumer.ready_count == 0)
                .count() as u32,
            hung_consumers,
            blocked_key,
            dead_letters: 0,
            name: stats.name,
        };
    Some(TopicReport {
        name: topic.name().to_owned(),
        tombstoned: topic.is_tombstoned(),
        depth: stats.depth,
        unmigrated_count,
        paused: stats.is_paused,
        oldest: stats.oldest_timestamp,
        published: if is_sidecar { 0 } else { topic.sum_published(&stats) },
        retained: stats.retained,
        is_restricted,
        log_bytes: stats.log_bytes,
        storage_limit,
        channels: stats.channels.into_iter().zip(blockers).map(create_channel_report).collect(),
    })
}
