//! Lookup results while discovery pods and brokers fail or are replaced.

use std::time::{Duration, Instant};

use nsq_broker_tests::HttpClient;
use nsq_cluster_tests::{DISCOVERY_SELECTOR, Scenario, wait_until};
use serde_json::json;

#[test]
#[ignore = "needs a cluster"]
fn lookup_results_stay_complete_during_a_discovery_rollout() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    scenario.deploy_producers(1, "--count 1 --keep-running");
    scenario.wait_until_listed(3);
    let (lookup, kubectl) = (scenario.create_lookup_client(), (*scenario).clone());
    let rollout = std::thread::spawn(move || {
        kubectl.run("rollout restart deployment/main-discovery");
        kubectl.wait_for_rollout("deployment/main-discovery");
        kubectl.wait_for_pods(DISCOVERY_SELECTOR, 2);
    });
    wait_until("the rollout is complete", || {
        let response = lookup.get("/lookup?topic=orders").assert_ok().json();
        assert_eq!(response["channels"], json!(["billing"]));
        assert_eq!(response["producers"].as_array().unwrap().len(), 3);
        rollout.is_finished()
    });
    rollout.join().unwrap();

    assert_eq!(lookup.get("/topics").json(), json!({ "topics": ["orders"] }));
    assert_eq!(lookup.get("/channels?topic=orders").json(), json!({ "channels": ["billing"] }));
    assert_eq!(lookup.get("/lookup?topic=other").json()["message"], "TOPIC_NOT_FOUND");
    for node in lookup.get("/nodes").json()["producers"].as_array().unwrap() {
        let address =
            format!("{}:{}", node["broadcast_address"].as_str().unwrap(), node["http_port"]);
        HttpClient::new(address.parse().unwrap()).get("/ping").assert_ok();
    }
}

#[test]
#[ignore = "needs a cluster"]
fn unresponsive_broker_is_unlisted_and_delays_channel_readiness() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    scenario.deploy_producers(1, "--count 1 --keep-running");
    scenario.wait_until_listed(3);
    let (producer, discovery) = (
        scenario.wait_for_pods("app=producer", 1).remove(0),
        scenario.wait_for_pods(DISCOVERY_SELECTOR, 2),
    );

    scenario.send_signal(&producer, "STOP");
    let stop_time = Instant::now();
    wait_until("lookup omits the stopped sidecar", || {
        discovery.iter().all(|pod| pod.list_brokers("orders").len() == 2)
    });
    assert!(stop_time.elapsed() < Duration::from_secs(8), "{:?}", stop_time.elapsed());

    scenario.apply_resource("Channel", "audit", "{topic: orders}");
    wait_until("the Synced condition names the pod", || {
        scenario
            .wait_for_reason("nsqcluster/main", "Synced", "Propagating")
            .contains(&format!("waiting for pod {}", producer.name))
    });
    scenario.wait_for_reason("channel/audit", "Ready", "Propagating");
    scenario.wait_for_reason("channel/billing", "Ready", "Synced");

    scenario.send_signal(&producer, "CONT");
    scenario.wait("channel/audit", "condition=Ready");
    assert!(producer.get_channel_stats("audit").is_object());
    scenario.wait_until_listed(3);
}
