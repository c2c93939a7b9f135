//! Traffic for the scenarios that inject a fault and must lose no messages.

use nsq_cluster_tests::{Consumer, Pod, Scenario, wait_until};

/// The channels that [`Load`] verifies.
pub const CHANNELS: &[&str] = &["billing", "audit"];

/// Three producers publish faster than the one consumer of `billing` consumes, so their sidecars
/// always hold queued and in-flight messages. `audit` has no consumer until the end.
pub struct Load<'a> {
    scenario: &'a Scenario,
    slow_consumer: Consumer,
    pub producers: Vec<Pod>,
}

impl<'a> Load<'a> {
    /// Starts the producers and the consumer, and waits for the first 300 acknowledgments.
    pub fn start(scenario: &'a Scenario) -> Self {
        Self::start_with(scenario, "", |_| {})
    }

    /// Like [`Self::start`], with additional producer `flags` and a change to the pod spec.
    pub fn start_with(
        scenario: &'a Scenario,
        flags: &str,
        adjust_spec: impl Fn(&mut serde_json::Value),
    ) -> Self {
        let mut template =
            scenario.build_producer_template("producer", &format!("--interval 20ms {flags}"));
        adjust_spec(&mut template["spec"]);
        scenario.deploy(3, template);
        let producers = scenario.wait_for_pods("app=producer", 3);
        let slow_consumer =
            scenario.start_consumer("billing", "--max-in-flight 30 --delay-seconds 0.5");
        wait_until("the consumer is connected to every sidecar", || {
            producers.iter().all(|pod| pod.count_ready_consumers("billing") == 1)
        });
        scenario.verifier.wait_for_more_acks(300, 3);
        Self { scenario, slow_consumer, producers }
    }

    /// Stops the producers and asserts that both channels deliver every acknowledged message.
    #[track_caller]
    pub fn assert_no_message_loss(self) {
        let Self { scenario, slow_consumer, .. } = self;
        scenario.stop_producers();
        slow_consumer.stop_delaying();
        let audit = scenario.start_consumer("audit", "");
        let (billing, audit) = (
            slow_consumer.wait_for_all(&scenario.verifier),
            audit.wait_for_all(&scenario.verifier),
        );
        let acknowledged = scenario.verifier.count_acknowledged();
        println!("{acknowledged} acknowledged; {} and {} delivered", billing.len(), audit.len());
    }
}
