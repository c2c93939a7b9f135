//! A Job publishes and exits immediately. Its pod terminates before any consumer starts.

use nsq_cluster_tests::{
    DISCOVERY_SELECTOR, HUB_SELECTOR, Pod, Scenario, assert_holds_for, get_busybox_image,
    wait_until,
};
use serde_json::json;

use crate::load::CHANNELS;

/// Each publish waits for a commit, which can take over 100 ms in unoptimized, concurrent scenarios.
const MESSAGE_COUNT: usize = 100;

fn run_job(scenario: &Scenario) {
    scenario.run_job("job", &format!("--count {MESSAGE_COUNT}"));
    assert_eq!(scenario.verifier.count_acknowledged(), MESSAGE_COUNT);
}

#[test]
#[ignore = "needs a cluster"]
fn job_messages_reach_every_channel_and_the_cluster_metrics() {
    let scenario = Scenario::new().start("{}", CHANNELS);
    run_job(&scenario);
    for channel in CHANNELS {
        assert_eq!(
            scenario.start_default_consumer(channel, "").wait_for_all(&scenario.verifier).len(),
            MESSAGE_COUNT
        );
    }

    let series = r#"nsq_cluster_topic_messages_total{topic="orders"}"#;
    let get_message_count = |hub: &Pod| hub.get_metric(4151, series).unwrap_or(0);
    assert_eq!(
        scenario.wait_for_pods(HUB_SELECTOR, 2).iter().map(get_message_count).sum::<u64>(),
        MESSAGE_COUNT as u64
    );
}

#[test]
#[ignore = "needs a cluster"]
fn long_job_messages_are_delivered_after_a_discovery_outage() {
    let scenario = Scenario::new().start("{}", CHANNELS);
    scenario.patch("nsqcluster/main", "spec: {discovery: {nodeSelector: {no-such: node}}}");
    // The old pods would stay until the new ones are ready, which they never are.
    scenario.wait_for_reason("nsqcluster/main", "Ready", "RollingOut");
    scenario.run(&format!("delete replicasets -l {DISCOVERY_SELECTOR}"));
    wait_until("no discovery pod runs", || {
        !scenario
            .exists(&format!("pods -l {DISCOVERY_SELECTOR} --field-selector status.phase=Running"))
    });
    scenario.wait_for_reason("nsqcluster/main", "Ready", "DiscoveryNotReady");
    run_job(&scenario);

    scenario.patch("nsqcluster/main", "spec: {discovery: {nodeSelector: null}}");
    scenario.wait_until_ready();
    for channel in CHANNELS {
        scenario.start_consumer(channel, "").wait_for_all(&scenario.verifier);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn long_job_waits_for_hubs_that_have_not_started_or_are_down() {
    let scenario = Scenario::new();
    let verifier = &scenario.verifier;
    let run_job_during_outage = |name| {
        let count_responses = || verifier.count_acknowledged() + verifier.list_failures().len();
        let (ack_count, response_count) = (verifier.count_acknowledged(), count_responses());
        scenario.wait_for_reason("nsqcluster/main", "Ready", "HubsNotReady");
        scenario.start_job(scenario.build_producer_template(name, "--count 200"));
        verifier.wait_for_producers(1);
        assert_holds_for(3, "the publish waits for a hub", || count_responses() == response_count);

        scenario.patch("nsqcluster/main", "spec: {hubs: {nodeSelector: null}}");
        scenario.finish_job(name);
        verifier.wait_for_producers(0);
        assert_eq!(count_responses(), response_count + 200);
        assert!(verifier.count_acknowledged() > ack_count, "{:?}", verifier.list_failures());
        scenario.wait_until_in_sync();
    };
    scenario.apply_resource("Topic", "orders", "{cluster: main}");
    scenario.apply_resource("Channel", "billing", "{topic: orders}");
    scenario.apply_resource("NsqCluster", "main", "{hubs: {nodeSelector: {no-such: node}}}");
    run_job_during_outage("before-first-start");

    scenario.patch("nsqcluster/main", "spec: {hubs: {nodeSelector: {no-such: node}}}");
    // The rollout alone would keep one hub running.
    wait_until("both hubs are unschedulable", || {
        scenario.run(&format!("delete pods -l {HUB_SELECTOR} --field-selector spec.nodeName!="));
        let hubs = scenario.list(&format!("pods -l {HUB_SELECTOR}"));
        hubs.iter().filter(|hub| hub["spec"]["nodeSelector"]["no-such"] == "node").count() == 2
    });
    run_job_during_outage("during-outage");
    scenario.start_consumer("billing", "").wait_for_all(verifier);
}

#[test]
#[ignore = "needs a cluster"]
fn paused_channel_retains_job_messages() {
    let scenario = Scenario::new().start("{}", CHANNELS);
    scenario.patch("channel/audit", "spec: {paused: true}");
    scenario.wait_until_ready();
    run_job(&scenario);

    let paused = scenario.start_consumer("audit", "");
    scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier);
    assert_holds_for(2, "the paused channel delivers nothing", || {
        paused.list_finished().is_empty()
    });
    scenario.patch("channel/audit", "spec: {paused: false}");
    paused.wait_for_all(&scenario.verifier);
}

#[test]
#[ignore = "needs a cluster"]
fn long_topic_without_channels_retains_job_messages() {
    let scenario = Scenario::new().start("{}", &[]);
    run_job(&scenario);
    scenario.wait_for_field("topic/orders", "/status/depth", MESSAGE_COUNT);
    scenario.apply_resource("Channel", "billing", "{topic: orders}");
    scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier);
}

#[test]
#[ignore = "needs a cluster"]
fn long_messages_in_flight_when_a_job_exits_are_redelivered() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    scenario.verifier.pause_producers();
    let mut template = scenario.build_producer_template("job", "--count 200");
    // The sidecar waits for the consumer's FINs for as long as the grace period allows.
    template["spec"]["terminationGracePeriodSeconds"] = json!(6);
    scenario.start_job(template);
    let job = scenario.wait_for_pods("app=job", 1).remove(0);
    let consumer = scenario.start_consumer("billing", "--hold");
    wait_until("the consumer is connected to the sidecar", || {
        job.count_ready_consumers("billing") == 1
    });

    scenario.verifier.resume_producers();
    scenario.finish_job("job");
    assert!(consumer.count_held() > 10);
    assert_eq!((scenario.verifier.count_acknowledged(), consumer.list_finished().len()), (200, 0));
    consumer.stop_delaying();
    consumer.wait_for_all(&scenario.verifier);
}

#[test]
#[ignore = "needs a cluster"]
fn finished_pods_do_not_block_a_revision() {
    // With open access, discovery needs no pod addresses, but it still needs the pod phases.
    let scenario = Scenario::new().start("{access: Open}", &[]);
    scenario
        .start_job(scenario.build_producer_template("succeeded", "--count 10 --interval 200ms"));
    scenario.start_job(scenario.build_producer_template("failed", "--no-such-flag"));
    let mut expired = scenario.build_producer_template("expired", "");
    expired["spec"] = json!({
        "terminationGracePeriodSeconds": 2,
        "activeDeadlineSeconds": 10,
        "containers": [{ "name": "app", "image": get_busybox_image(), "command": ["sleep", "3600"] }],
    });
    scenario.start_job(expired);
    scenario.wait("job/succeeded", "condition=Complete");
    scenario.wait("job/failed job/expired", "condition=Failed");

    scenario.apply_resource("Topic", "later", "{cluster: main}");
    scenario.wait_until_ready();
    assert_eq!(scenario.list("pods -l kube-nsq.dev/cluster").len(), 3);
    for discovery in scenario.wait_for_pods(DISCOVERY_SELECTOR, 2) {
        wait_until("discovery counts no sidecar", || {
            ["live", "not_running", "unreachable"].iter().all(|state| {
                let series = format!(r#"nsq_discovery_brokers{{role="sidecar",state="{state}"}}"#);
                discovery.get_metric(4161, &series) == Some(0)
            })
        });
    }
}
