//! Traffic for the scenarios in which hubs fail over. All settings are the defaults.

use std::time::{Duration, SystemTime};

use nsq_cluster_tests::{
    Body, Consumer, Pod, Scenario, assert_in_order, assert_max_pause, assert_no_duplicates,
    wait_for, wait_until,
};
use serde_json::json;

/// The producers' Deployments, each named after its topic.
const TOPICS: [&str; 2] = ["orders", "transfers"];

/// Declares the topic `transfers`, whose home is shard 0, and its ordered channel `ledger`.
pub fn declare_ordered_topic(scenario: &Scenario) {
    scenario.apply_resource("Topic", "transfers", "{cluster: main, homeHub: 0}");
    scenario.apply_resource("Channel", "ledger", "{topic: transfers, ordering: {key: /producer}}");
    scenario.wait_until_ready();
}

/// One synchronous producer per topic. `billing` has a fast consumer, and `audit` a backlog on
/// every shard. The consumer of `ledger` is slower than its producer, so that a deposed leader of
/// shard 0 always has messages that it could deliver.
pub struct FailoverLoad<'a> {
    scenario: &'a Scenario,
    billing: Consumer,
    ledger: Consumer,
}

impl<'a> FailoverLoad<'a> {
    /// Starts the traffic once all replicas are in sync. The producers run on the last hub's node.
    pub fn start(scenario: &'a Scenario, hubs: &[Pod]) -> Self {
        declare_ordered_topic(scenario);
        scenario.wait_until_in_sync();
        for hub in hubs {
            scenario.verifier.publish(hub.address(4150), &hub.name, 1000);
        }
        for topic in TOPICS {
            let flags = format!("--topic {topic} --json --interval 40ms");
            let mut template = scenario.build_producer_template(topic, &flags);
            template["spec"]["nodeSelector"] =
                json!({ "kubernetes.io/hostname": hubs[hubs.len() - 1].node });
            scenario.deploy(1, template);
        }
        scenario.verifier.wait_for_more_acks(50, 2);
        let load = Self {
            scenario,
            billing: scenario.start_consumer("billing", ""),
            ledger: scenario.start_consumer("ledger", "--topic transfers --delay-seconds 0.06"),
        };
        load.wait_until_connected(hubs);
        load.wait_for_progress();
        load
    }

    /// Waits until both consumers are connected to each of `hubs`.
    #[track_caller]
    pub fn wait_until_connected(&self, hubs: &[Pod]) {
        for hub in hubs {
            wait_until(&format!("both consumers are connected to {}", hub.name), || {
                hub.count_ready_consumers("billing") > 0
                    && hub.count_ready_topic_consumers("transfers", "ledger") > 0
            });
        }
    }

    /// Waits for further acknowledgments and deliveries on both topics.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let collect_counts = || {
            let [orders, transfers] = TOPICS.map(|topic| self.list_acknowledged(topic).len());
            let [billing, ledger] =
                [&self.billing, &self.ledger].map(|consumer| consumer.list_finished().len());
            [orders, transfers, billing, ledger]
        };
        let initial_counts = collect_counts();
        wait_for(|| {
            let counts = collect_counts();
            let has_progress = counts.iter().zip(initial_counts).all(|(new, old)| *new >= old + 25);
            has_progress.then_some(()).ok_or(format!(
                "the counts of orders, transfers, billing and ledger went only from \
                 {initial_counts:?} to {counts:?}"
            ))
        });
    }

    /// Asserts that since `start_time`, no producer or consumer has paused for over `max_pause`.
    #[track_caller]
    pub fn assert_max_pause(&self, start_time: SystemTime, max_pause: Duration) {
        for (channel, consumer) in [("billing", &self.billing), ("ledger", &self.ledger)] {
            let times = consumer.list_finished().into_iter().map(|delivery| delivery.received);
            assert_max_pause(&format!("deliveries on {channel}"), times, start_time, max_pause);
        }
        for topic in TOPICS {
            let times = self.list_acknowledged(topic).into_iter().map(|body| body.publish_time);
            assert_max_pause(&format!("publishes to {topic}"), times, start_time, max_pause);
        }
    }

    /// Asserts that neither consumer has received a message twice.
    #[track_caller]
    pub fn assert_no_duplicates(&self) {
        assert_no_duplicates("billing", &self.billing.list_finished());
        assert_no_duplicates("ledger", &self.ledger.list_finished());
    }

    /// Asserts that no publish of this load has failed, that every channel delivers all messages
    /// acknowledged so far, and that `ledger` is in order. [`assert_in_order`] describes
    /// `max_stale_count`. It makes no request to Kubernetes.
    #[track_caller]
    pub fn assert_no_error_or_loss(&self, max_stale_count: usize) {
        let mut failures = self.scenario.verifier.list_failed_publishes();
        failures.retain(|(_, body)| TOPICS.iter().any(|topic| body.producer.starts_with(topic)));
        assert!(failures.is_empty(), "these publishes failed: {failures:?}");

        let (transfers, orders): (Vec<_>, Vec<_>) = (self.scenario.verifier.list_acknowledged())
            .into_iter()
            .partition(|body| body.producer.starts_with("transfers"));
        self.ledger.stop_delaying();
        let audit = self.scenario.start_consumer("audit", "");
        println!("verifying billing");
        self.billing.wait_for_messages(&orders);
        println!("verifying ledger");
        assert_in_order(&self.ledger.wait_for_messages(&transfers), max_stale_count);
        println!("verifying audit");
        audit.wait_for_messages(&orders);
    }

    /// Returns the acknowledged messages of the Deployment `topic`.
    fn list_acknowledged(&self, topic: &str) -> Vec<Body> {
        let mut bodies = self.scenario.verifier.list_acknowledged();
        bodies.retain(|body| body.producer.starts_with(topic));
        bodies
    }
}
