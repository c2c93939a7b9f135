//! Combines the reports of the brokers in one hub's process.

use nsq_settings::PriorityDepths;

use super::{ChannelReport, Report, TopicReport};

impl Report {
    /// Iterates over this broker and those that it hosts.
    pub fn iter_brokers(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.hosted)
    }

    /// Returns one report for the whole process. It has the lowest revision of all brokers, and the
    /// messages of those that satisfy `is_counted`. The brokers share a volume and its quota.
    pub fn merge_hosted(&self, is_counted: impl Fn(&Self) -> bool) -> Self {
        let counted = || self.iter_brokers().filter(|broker| is_counted(broker));
        let topics = counted().flat_map(|broker| broker.topics.iter().cloned());
        Self {
            name: self.name.clone(),
            revision: self.iter_brokers().map(|broker| broker.revision).fold(u64::MAX, u64::min),
            unfinished: counted().map(|broker| broker.unfinished).fold(0, u64::saturating_add),
            disk_error: self.iter_brokers().find_map(|broker| broker.disk_error.clone()),
            topics: merge_by_name(topics.collect(), |topic| &topic.name, TopicReport::merge),
            hosted: Vec::new(),
            replicas: self.replicas.clone(),
            retained_owners: self.retained_owners.clone(),
            ..*self
        }
    }
}

impl TopicReport {
    fn merge(&mut self, other: &mut Self) {
        self.tombstoned |= other.tombstoned;
        self.is_restricted |= other.is_restricted;
        self.depth += other.depth;
        self.unmigrated_count += other.unmigrated_count;
        self.paused |= other.paused;
        self.oldest = self.oldest.into_iter().chain(other.oldest).min();
        self.published += other.published;
        self.retained += other.retained;
        self.log_bytes += other.log_bytes;
        self.storage_limit = self.storage_limit.take().or(other.storage_limit.take());
        let channels = self.channels.drain(..).chain(other.channels.drain(..)).collect();
        self.channels = merge_by_name(channels, |channel| &channel.name, ChannelReport::merge);
    }
}

impl ChannelReport {
    fn merge(&mut self, other: &mut Self) {
        self.depth += other.depth;
        self.in_flight += other.in_flight;
        self.deferred += other.deferred;
        // A client's connection to a hub ends at only one of its brokers.
        self.consumers += other.consumers;
        self.orphaned |= other.orphaned;
        self.paused |= other.paused;
        self.oldest = self.oldest.into_iter().chain(other.oldest).min();
        self.due_since = self.due_since.into_iter().chain(other.due_since).min();
        self.next_due_time = self.next_due_time.into_iter().chain(other.next_due_time).min();
        self.limited_by = self.limited_by.or(other.limited_by);
        self.finished += other.finished;
        self.requeued += other.requeued;
        self.timed_out += other.timed_out;
        PriorityDepths::accumulate(&mut self.priority_depths, other.priority_depths);
        self.unready_consumers += other.unready_consumers;
        self.hung_consumers.append(&mut other.hung_consumers);
        self.blocked_key = self.blocked_key.take().or(other.blocked_key.take());
        self.dead_letters += other.dead_letters;
    }
}

/// Sorts `items` by name, and merges each into the first one of the same name.
fn merge_by_name<T>(
    mut items: Vec<T>,
    get_name: impl Fn(&T) -> &String,
    merge: impl Fn(&mut T, &mut T),
) -> Vec<T> {
    items.sort_by(|left, right| get_name(left).cmp(get_name(right)));
    items.dedup_by(|item, first| {
        let is_duplicate = get_name(item) == get_name(first);
        if is_duplicate {
            merge(first, item);
        }
        is_duplicate
    });
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_topic(name: &str, channels: &[(&str, u64)]) -> TopicReport {
        let channels = channels.iter().map(|(name, depth)| ChannelReport {
            name: name.to_string(),
            depth: *depth,
            ..ChannelReport::default()
        });
        TopicReport { name: name.into(), channels: channels.collect(), ..TopicReport::default() }
    }

    #[test]
    fn merged_report_counts_each_selected_broker_once() {
        let create_broker = |shard, revision, topics| Report {
            shard,
            revision,
            topics,
            unfinished: 5,
            disk_used: 100,
            ..Report::default()
        };
        let mut report = create_broker(Some(0), 7, vec![create_topic("b", &[("x", 1)])]);
        let topics = vec![create_topic("a", &[]), create_topic("b", &[("x", 2), ("y", 4)])];
        report.hosted = vec![
            create_broker(None, 6, topics),
            create_broker(Some(1), 7, vec![create_topic("b", &[("x", 8)])]),
        ];
        let topics = vec![create_topic("a", &[]), create_topic("b", &[("x", 3), ("y", 4)])];
        let expected = Report { unfinished: 10, ..create_broker(Some(0), 6, topics) };
        assert_eq!(report.merge_hosted(|broker| broker.shard != Some(1)), expected);
    }
}
