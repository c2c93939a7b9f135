//! Declares the first Channels of a topic together.
//!
//! As in NSQ, the first channel takes the messages that a topic has queued. One `kubectl apply`
//! creates Channels one after another, so all but the first would otherwise miss those messages.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use nsq_discovery::overview::Stats;

use super::resource_set::{BoundChannel, ResourceSet};

/// A creation time is rounded down to a second, so the real delay is from 2 s to this.
const QUIET_PERIOD: SignedDuration = SignedDuration::from_secs(3);
/// Bounds the delay while further Channels of the topic keep arriving.
const MAX_DELAY: SignedDuration = SignedDuration::from_secs(10);
const RECHECK_DELAY: Duration = Duration::from_millis(250);

/// Removes from `resources` the new Channels of each topic that brokers have without any channel,
/// until none has been created for [`QUIET_PERIOD`]. Returns when to check again, if it
/// removed any.
pub fn defer_first_channels(
    resources: &mut ResourceSet,
    stats: &Stats,
    now: Timestamp,
) -> Option<Duration> {
    let has_no_channel =
        |topic| stats.topics.get(topic).is_some_and(|stats| stats.channels.is_empty());
    let mut channels_by_topic = HashMap::<_, Vec<_>>::new();
    for (topic, channel) in resources.iter_channels().filter(|(topic, _)| has_no_channel(*topic)) {
        channels_by_topic.entry(topic).or_default().push(channel);
    }
    // The absolute value bounds the effect of a clock that differs from the API server's.
    let is_newer_than = |channel: &BoundChannel, max_age| {
        let creation_time = channel.resource.metadata.creation_timestamp.as_ref();
        creation_time.is_some_and(|time| now.duration_since(time.0).abs() < max_age)
    };
    let is_undeclared = |channel: &BoundChannel| {
        channel.resource.status.as_ref().is_none_or(|status| status.sync.revision.is_none())
    };
    let deferred_topics: HashSet<_> = (channels_by_topic.into_iter())
        .filter(|(_, channels)| {
            channels
                .iter()
                .all(|channel| is_undeclared(channel) && is_newer_than(channel, MAX_DELAY))
                && channels.iter().any(|channel| is_newer_than(channel, QUIET_PERIOD))
        })
        .map(|(topic, _)| topic.to_owned())
        .collect();
    if deferred_topics.is_empty() {
        return None;
    }
    resources.channels.retain(|channel| {
        channel.find_topic_key().is_none_or(|key| !deferred_topics.contains(key.topic))
    });
    Some(RECHECK_DELAY)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::decisions::parse_yaml;

    /// Returns how many Channels of `orders` remain. Each has its age in seconds and its status.
    fn count_remaining(stats_yaml: &str, channels: &[(i64, &str)]) -> usize {
        let topic = "{metadata: {name: orders}, spec: {cluster: main}}";
        let create_channel = |(age, status): &(i64, &str)| BoundChannel {
            resource: Arc::new(parse_yaml(&format!(
                "{{metadata: {{creationTimestamp: '{}'}}, spec: {{topic: orders}}, status: {status}}}",
                Timestamp::from_second(100 - age).unwrap()
            ))),
            topic: Some(Arc::new(parse_yaml(topic))),
        };
        let mut resources = ResourceSet {
            channels: channels.iter().map(create_channel).collect(),
            ..ResourceSet::default()
        };
        let stats = Stats { topics: parse_yaml(stats_yaml), ..Stats::default() };
        let delay =
            defer_first_channels(&mut resources, &stats, Timestamp::from_second(100).unwrap());
        assert_eq!(delay.is_some(), resources.channels.len() < channels.len());
        resources.channels.len()
    }

    #[test]
    fn first_channels_wait_for_their_siblings() {
        let stats = "orders: {figures: {}, channels: {}}";
        assert_eq!(count_remaining(stats, &[(0, "{}")]), 0);
        assert_eq!(count_remaining(stats, &[(5, "{}"), (2, "{}")]), 0);
        assert_eq!(count_remaining(stats, &[(5, "{}"), (3, "{}")]), 2);
        assert_eq!(count_remaining(stats, &[(10, "{}"), (0, "{}")]), 2);
        assert_eq!(count_remaining(stats, &[(1, "{revision: 7}"), (0, "{}")]), 2);
    }

    #[test]
    fn channel_does_not_wait_if_its_topic_is_unused_or_has_a_channel() {
        assert_eq!(count_remaining("{}", &[(0, "{}")]), 1);
        assert_eq!(count_remaining("orders: {figures: {}, channels: {a: {}}}", &[(0, "{}")]), 1);
    }
}
