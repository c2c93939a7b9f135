//! A cluster whose reports and clock a test controls.

use nsq_catalog::DesiredState;
pub use nsq_diagnosis::FindingCode::*;
use nsq_diagnosis::{
    BrokerState, ClusterState, Diagnosis, FindingCode, History, SAMPLE_INTERVAL, UnreachableBroker,
    diagnose,
};
pub use nsq_diagnosis::{Finding, Scope, Severity};
use nsq_peer::ShardSummary;
pub use nsq_peer::{ChannelReport, Report, TopicReport};
use serde_json::Value;
pub use serde_json::json;

pub const SECOND: u64 = 1_000_000_000;
pub const MIB: u64 = 1 << 20;

/// 2030-01-01T00:00:00Z.
pub const START: u64 = 1_893_456_000 * SECOND;

/// Hubs are in the namespace `nsq`, and sidecars in `shop`.
#[derive(Default)]
pub struct Cluster {
    pub now: u64,
    pub reports: Vec<Report>,
    pub unreachable_brokers: Vec<UnreachableBroker>,
    pub desired_state: DesiredState,
    pub shards: Vec<ShardSummary>,
    history: History,
}

impl Cluster {
    /// Creates a cluster of one hub with `topics`.
    pub fn new(topics: Vec<TopicReport>) -> Self {
        Self { now: START, reports: vec![create_hub(0, topics)], ..Self::default() }
    }

    /// Creates a cluster of one hub, whose topic `orders` has `channel`.
    pub fn with_channel(channel: ChannelReport) -> Self {
        Self::new(vec![create_topic("orders", vec![channel])])
    }

    /// Declares the channel `name` of `topic`.
    pub fn declare_channel(&mut self, topic: &str, name: &str, settings: Value) {
        let topic = self.desired_state.topics.entry(topic.to_owned()).or_default();
        topic.channels.insert(name.to_owned(), serde_json::from_value(settings).unwrap());
    }

    /// The first channel of the first hub.
    pub fn channel_mut(&mut self) -> &mut ChannelReport {
        &mut self.reports[0].topics[0].channels[0]
    }

    /// Records the state in the history, and advances the clock to the next sample.
    pub fn record_sample(&mut self) {
        let mut history = std::mem::take(&mut self.history);
        history.record(&self.build_state());
        self.history = history;
        self.now += SAMPLE_INTERVAL.as_nanos() as u64;
    }

    pub fn diagnose_within(&self, scope: Scope) -> Diagnosis {
        diagnose(&self.build_state(), &self.history, scope)
    }

    /// Returns the findings that an administrator gets.
    pub fn list_findings(&self) -> Vec<Finding> {
        self.diagnose_within(Scope { includes_keys: true, ..Scope::default() }).findings().to_vec()
    }

    pub fn list_codes(&self) -> Vec<FindingCode> {
        self.list_findings().iter().map(|finding| finding.code).collect()
    }

    fn build_state(&self) -> ClusterState<'_> {
        let brokers = self.reports.iter().map(|report| BrokerState {
            namespace: Some(if report.is_hub { "nsq" } else { "shop" }),
            report,
        });
        ClusterState {
            now: self.now,
            brokers: brokers.collect(),
            unreachable_brokers: &self.unreachable_brokers,
            desired_state: &self.desired_state,
            shards: &self.shards,
            are_records_lost: false,
        }
    }
}

pub fn create_hub(ordinal: u32, topics: Vec<TopicReport>) -> Report {
    Report { name: format!("main-hub-{ordinal}"), is_hub: true, topics, ..Report::default() }
}

pub fn create_sidecar(name: &str, topics: Vec<TopicReport>) -> Report {
    Report { name: name.to_owned(), topics, ..Report::default() }
}

pub fn create_topic(name: &str, channels: Vec<ChannelReport>) -> TopicReport {
    TopicReport { name: name.to_owned(), channels, ..TopicReport::default() }
}

/// Creates a channel with one ready consumer.
pub fn create_channel(name: &str, depth: u64) -> ChannelReport {
    ChannelReport { name: name.to_owned(), depth, consumers: 1, ..ChannelReport::default() }
}

/// Returns the only one of `findings`.
#[track_caller]
pub fn get_only(findings: &[Finding]) -> Finding {
    assert_eq!(findings.len(), 1, "{findings:#?}");
    findings[0].clone()
}
