//! Sums the brokers' reports by topic and channel. A sidecar's report is untrusted, so sums saturate.

use std::collections::BTreeMap;
use std::num::Saturating;

use nsq_peer::{BlockedKey, ChannelReport, HungConsumer, Nanos, TopicReport};
use nsq_protocol::name;
use nsq_settings::FlowLimit;

use crate::{BrokerState, ClusterState};

/// The reports of one topic, each with its broker.
pub type TopicReports<'a> = Vec<(BrokerState<'a>, &'a TopicReport)>;

/// One topic in all brokers.
#[derive(Default)]
pub struct TopicSummary<'a> {
    pub is_paused: bool,
    pub depth: u64,
    pub oldest: Option<Nanos>,
    pub channels: BTreeMap<&'a str, ChannelSummary<'a>>,
}

/// One channel in all brokers. The fields are described at [`ChannelReport`].
#[derive(Default)]
pub struct ChannelSummary<'a> {
    pub is_paused: bool,
    pub is_orphaned: bool,
    pub depth: u64,
    pub in_flight: u64,
    pub deferred: u64,
    pub dead_letters: u64,
    pub oldest: Option<Nanos>,
    pub due_since: Option<Nanos>,
    pub next_due_time: Option<Nanos>,
    pub limited_by: Option<FlowLimit>,
    pub has_consumer: bool,
    pub has_ready_consumer: bool,
    pub hung_consumers: Vec<&'a HungConsumer>,
    pub blocked_key: Option<&'a BlockedKey>,
    pub counters: Counters,
}

/// A channel's counters, without those of sidecars, whose pods are replaced often.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Two sums are comparable only if this is equal.
    pub broker_count: u32,
    pub finished: u64,
    pub requeued: u64,
    pub timed_out: u64,
}

/// Groups the reports of the topics that satisfy `is_included` by name.
pub fn group_reports<'a>(
    state: &ClusterState<'a>,
    is_included: impl Fn(&str) -> bool,
) -> BTreeMap<&'a str, TopicReports<'a>> {
    let mut groups = BTreeMap::<_, TopicReports>::new();
    for broker in &state.brokers {
        for topic in &broker.report.topics {
            groups.entry(topic.name.as_str()).or_default().push((*broker, topic));
        }
    }
    groups.retain(|topic, _| name::is_valid(topic) && is_included(topic));
    groups
}

impl<'a> TopicSummary<'a> {
    /// Sums `reports`.
    pub fn new(reports: &TopicReports<'a>) -> Self {
        let mut summary = Self::default();
        for &(broker, report) in reports {
            summary.is_paused |= report.paused;
            summary.depth = summary.depth.saturating_add(report.depth);
            summary.oldest = find_earliest(summary.oldest, report.oldest);
            for channel in &report.channels {
                summary.channels.entry(&channel.name).or_default().add_report(channel, &broker);
            }
        }
        summary.channels.retain(|channel, _| name::is_valid(channel));
        summary
    }
}

impl<'a> ChannelSummary<'a> {
    /// Counts the messages that are queued, in flight or deferred.
    pub fn count_unfinished(&self) -> u64 {
        (Saturating(self.depth) + Saturating(self.in_flight) + Saturating(self.deferred)).0
    }

    fn add_report(&mut self, report: &'a ChannelReport, broker: &BrokerState) {
        self.is_paused |= report.paused;
        self.is_orphaned |= report.orphaned;
        self.depth = self.depth.saturating_add(report.depth);
        self.in_flight = self.in_flight.saturating_add(report.in_flight);
        self.deferred = self.deferred.saturating_add(report.deferred);
        self.oldest = find_earliest(self.oldest, report.oldest);
        // Release 0.1.0 reports only `oldest`.
        let due_since = report.due_since.or(report.oldest.filter(|_| report.depth > 0));
        self.due_since = find_earliest(self.due_since, due_since);
        self.next_due_time = find_earliest(self.next_due_time, report.next_due_time);
        self.limited_by = self.limited_by.or(report.limited_by);
        self.has_consumer |= report.consumers > 0;
        self.has_ready_consumer |= report.consumers > report.unready_consumers;
        self.hung_consumers.extend(&report.hung_consumers);
        if !broker.is_sidecar() {
            self.dead_letters += report.dead_letters;
            self.blocked_key = self.blocked_key.or(report.blocked_key.as_deref());
            self.counters.broker_count += 1;
            self.counters.finished = self.counters.finished.saturating_add(report.finished);
            self.counters.requeued += report.requeued;
            self.counters.timed_out += report.timed_out;
        }
    }
}

fn find_earliest(left: Option<Nanos>, right: Option<Nanos>) -> Option<Nanos> {
    left.into_iter().chain(right).min()
}
