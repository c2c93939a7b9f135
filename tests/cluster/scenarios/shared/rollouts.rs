//! Rollouts of the hubs' StatefulSet.

use nsq_cluster_tests::{
    HUB_SELECTOR, Pod, Scenario, assert_holds_for, get_busybox_image, wait_until,
};
use serde_json::Value;

/// Returns the hub pods that are ready and not terminating.
fn list_live_hubs(scenario: &Scenario) -> Vec<Value> {
    let mut hubs = scenario.list(&format!("pods -l {HUB_SELECTOR}"));
    hubs.retain(|hub| {
        hub["status"]["containerStatuses"][0]["ready"] == true
            && hub["metadata"]["deletionTimestamp"].is_null()
    });
    hubs
}

fn get_uid(pod: &Pod) -> &Value {
    &pod.object["metadata"]["uid"]
}

#[test]
#[ignore = "needs a cluster"]
fn long_last_live_hub_is_kept_until_the_broken_one_is_repaired() {
    let scenario = Scenario::new().start("{}", &[]);
    let live_hub = scenario.wait_for_pods(HUB_SELECTOR, 2).remove(1);
    // This image has no nsqd, so the container cannot start.
    scenario.run(&format!("set image pod/main-hub-0 nsqd={}", get_busybox_image()));
    scenario.wait_for_reason("nsqcluster/main", "Ready", "HubsNotReady");
    let assert_hub_is_live = || {
        assert_holds_for(3, "hub 1 is live", || {
            list_live_hubs(&scenario)
                .iter()
                .any(|hub| hub["metadata"]["uid"] == *get_uid(&live_hub))
        });
    };

    scenario.patch("nsqcluster/main", "spec: {hubs: {nodeSelector: {no-such: node}}}");
    scenario.wait_for_field("pod/main-hub-0", "/spec/nodeSelector/no-such", "node");
    assert_hub_is_live();
    scenario.run("rollout restart statefulset/main-hub");
    assert_hub_is_live();
    let status = scenario.run("rollout status statefulset/main-hub --watch=false");
    assert!(status.starts_with("Waiting for"), "{status}");

    scenario.patch("nsqcluster/main", "spec: {hubs: {nodeSelector: null}}");
    wait_until("both hubs are replaced", || {
        let hubs = list_live_hubs(&scenario);
        assert!(!hubs.is_empty(), "both hubs are down");
        hubs.iter().filter(|hub| hub["metadata"]["uid"] != *get_uid(&live_hub)).count() == 2
    });
    scenario.wait_until_ready();
}

/// The rollout is shorter than the DNS cache's 30 s, so DNS returns only the old hubs' addresses.
#[test]
#[ignore = "needs a cluster"]
fn long_restart_rejects_no_publish_despite_the_dns_cache() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    scenario.deploy_producers(1, "--interval 20ms");
    scenario.verifier.wait_for_more_acks(20, 1);
    let old_hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);

    scenario.run("rollout restart statefulset/main-hub");
    scenario.wait_for_rollout("statefulset/main-hub");
    let new_hubs = list_live_hubs(&scenario);
    assert_eq!(new_hubs.len(), 2);
    for (old_hub, new_hub) in old_hubs.iter().zip(new_hubs) {
        assert_ne!(new_hub["metadata"]["uid"], *get_uid(old_hub));
    }
    scenario.verifier.wait_for_more_acks(20, 1);
    assert_eq!(scenario.verifier.list_failures(), [""; 0]);
    scenario.stop_producers();
    scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier);
}
