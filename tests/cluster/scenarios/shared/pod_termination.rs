//! Producer pods terminate under load, in each way that Kubernetes allows. Each scenario then
//! scales them to zero. With `defaultAcks: Local`, the messages depend on the sidecar's own log and
//! on its handoff at SIGTERM.

use nsq_cluster_tests::{Consumer, HUB_SELECTOR, Scenario, wait_until};

use crate::load::{CHANNELS, Load};

#[test]
#[ignore = "needs a cluster"]
fn long_rollout_and_scale_to_zero_lose_no_messages() {
    let scenario = Scenario::new().start("{defaultAcks: Local}", CHANNELS);
    let load = Load::start(&scenario);
    scenario.run("rollout restart deployment/producer");
    scenario.wait_for_rollout("deployment/producer");
    scenario.verifier.wait_for_more_acks(300, 3);
    load.assert_no_message_loss();
}

#[test]
#[ignore = "needs a cluster"]
fn long_forced_deletion_loses_no_messages() {
    let scenario = Scenario::new().start("{defaultAcks: Local}", CHANNELS);
    let load = Load::start(&scenario);
    scenario.run("delete pods -l app=producer --force --grace-period=0");
    scenario.wait_for_pods("app=producer", 3);
    load.assert_no_message_loss();
}

#[test]
#[ignore = "needs a cluster"]
fn app_that_ignores_sigterm_loses_no_messages() {
    let scenario = Scenario::new().start("{defaultAcks: Local}", CHANNELS);
    let shorten_grace_period =
        |spec: &mut serde_json::Value| spec["terminationGracePeriodSeconds"] = 5.into();
    Load::start_with(&scenario, "--ignore-sigterm", shorten_grace_period).assert_no_message_loss();
}

#[test]
#[ignore = "needs a cluster"]
fn killed_sidecar_loses_no_messages() {
    let scenario = Scenario::new().start("{defaultAcks: Local}", CHANNELS);
    let load = Load::start(&scenario);
    scenario.kill_broker(&load.producers[0]);
    scenario.verifier.wait_for_more_acks(300, 3);
    assert!(
        !scenario.verifier.list_failures().is_empty(),
        "no publish failed while the sidecar was down"
    );
    load.assert_no_message_loss();
}

#[test]
#[ignore = "needs a cluster"]
fn long_pod_that_ends_without_a_running_sidecar_loses_no_messages() {
    let scenario = Scenario::new().start("{}", CHANNELS);
    let load = Load::start(&scenario);
    // The sidecar stays frozen until SIGKILL, so it hands nothing off before its volume is deleted.
    scenario.send_signal(&load.producers[0], "STOP");
    scenario.run(&format!("delete pod {} --grace-period=1", load.producers[0].name));
    scenario.wait_for_pods("app=producer", 3);
    load.assert_no_message_loss();
}

#[test]
#[ignore = "needs a cluster"]
fn long_deliveries_interrupted_by_pod_deletion_are_not_dead_lettered() {
    let scenario = Scenario::new().start("{}", &[]);
    scenario.apply_resource("Channel", "billing", "{topic: orders, deadLetter: {maxAttempts: 1}}");
    scenario.wait_until_ready();
    scenario.verifier.pause_producers();
    scenario.deploy_producers(1, "--count 20 --keep-running");
    let producer = scenario.wait_for_pods("app=producer", 1).remove(0);
    let flags = format!("--channel billing --nsqd {} --max-in-flight 20", producer.address(4150));
    let holding_consumer = Consumer::start(&format!("{flags} --hold"));
    wait_until("the consumer is connected to the sidecar", || {
        producer.count_ready_consumers("billing") == 1
    });
    scenario.verifier.resume_producers();
    wait_until("the consumer holds 20 messages", || holding_consumer.count_held() == 20);

    scenario.stop_producers();
    let deliveries = scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier);
    assert_eq!(Vec::from_iter(deliveries.iter().map(|delivery| delivery.attempts)), [1; 20]);
    for hub in scenario.wait_for_pods(HUB_SELECTOR, 2) {
        assert_eq!(
            hub.get_topic_stats("orders.billing.dead")["message_count"].as_u64().unwrap_or(0),
            0
        );
    }
}
