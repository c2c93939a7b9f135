//! Failovers and handovers under default settings. These run exclusively, since they disrupt a node
//! or the API server, or have a time limit.

use std::time::{Duration, SystemTime};

use nsq_cluster_tests::{
    HUB_SELECTOR, Scenario, assert_holds_for, inject_node_fault, stop_api_server,
};
use serde_json::json;

use crate::failover_load::FailoverLoad;
use crate::load::CHANNELS;

const MAX_FAILOVER_PAUSE: Duration = Duration::from_secs(5);
const MAX_ROLLOUT_PAUSE: Duration = Duration::from_secs(1);

/// Destroys the node of hub 0, with that hub's volume and a producer's sidecar.
fn destroy_leader_node(spec: &str, hub_count: usize) {
    let scenario = Scenario::exclusive().start(spec, CHANNELS);
    scenario.wait_for_reason("nsqcluster/main", "Spread", "Spread");
    let hubs = scenario.wait_for_pods(HUB_SELECTOR, hub_count);
    let load = FailoverLoad::start(&scenario, &hubs);
    let mut template = scenario.build_producer_template("destroyed", "--interval 5ms");
    template["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": hubs[0].node });
    scenario.deploy(1, template);
    scenario.verifier.wait_for_more_acks(1, 3);
    scenario.verifier.wait_for_more_acks(300, 3);

    let fault_time = SystemTime::now();
    let destroyed = inject_node_fault("destroy", "start", &hubs[0].node);
    scenario.run("delete deployment/destroyed --wait=false");
    scenario.wait_for_failover(0);
    load.wait_for_progress();
    load.assert_max_pause(fault_time, MAX_FAILOVER_PAUSE);
    load.assert_no_error_or_loss(0);

    // The node returns with an empty volume under the same claim.
    drop(destroyed);
    scenario.wait_until_in_sync();
    load.wait_for_progress();
    assert_eq!(scenario.wait_for_pods(HUB_SELECTOR, hub_count)[0].node, hubs[0].node);
}

#[test]
#[ignore = "needs a cluster"]
fn two_hubs_survive_a_destroyed_node_within_five_seconds() {
    destroy_leader_node("{}", 2);
}

#[test]
#[ignore = "needs a cluster"]
fn long_three_hubs_survive_a_destroyed_node_within_five_seconds() {
    destroy_leader_node("{hubs: {replicas: 3}}", 3);
}

#[test]
#[ignore = "needs a cluster"]
fn long_frozen_leader_partitioned_leader_and_api_outage_keep_order_and_lose_no_messages() {
    let scenario = Scenario::exclusive().start("{}", CHANNELS);
    scenario.wait_for_reason("nsqcluster/main", "Spread", "Spread");
    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    let load = FailoverLoad::start(&scenario, &hubs);

    println!("freezing hub 0");
    scenario.send_signal(&hubs[0], "STOP");
    scenario.wait_for_failover(0);
    load.wait_for_progress();
    scenario.send_signal(&hubs[0], "CONT");
    scenario.wait_until_in_sync();
    load.wait_until_connected(&hubs);
    load.wait_for_progress();

    println!("partitioning {}", hubs[0].node);
    let partition = inject_node_fault("cut", "heal", &hubs[0].node);
    scenario.wait_for_failover(0);
    load.wait_for_progress();
    drop(partition);
    scenario.wait_until_in_sync();
    load.wait_for_progress();

    println!("stopping the API server");
    let (outage, outage_time) = (stop_api_server(), SystemTime::now());
    // This is several times as long as a leader's lease and a follower's promotion timeout.
    assert_holds_for(8, "the API server is down", || {
        load.wait_for_progress();
        scenario.try_run("get --raw /readyz --request-timeout=1s", "").is_err()
    });
    load.assert_max_pause(outage_time, MAX_FAILOVER_PAUSE);
    drop(outage);

    scenario.wait_until_in_sync();
    // Hub 0 was deposed twice.
    load.assert_no_error_or_loss(2);
}

#[test]
#[ignore = "needs a cluster"]
fn rollout_of_hubs_and_producers_causes_no_error_duplicate_or_pause() {
    let scenario = Scenario::exclusive().start("{}", CHANNELS);
    let old_hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    let load = FailoverLoad::start(&scenario, &old_hubs);

    let start_time = SystemTime::now();
    scenario.run("rollout restart statefulset/main-hub");
    scenario.wait_for_rollout("statefulset/main-hub");
    scenario.wait_until_in_sync();
    let new_hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    for (old_hub, new_hub) in old_hubs.iter().zip(&new_hubs) {
        assert_ne!(old_hub.object["metadata"]["uid"], new_hub.object["metadata"]["uid"]);
    }
    load.wait_until_connected(&new_hubs);

    scenario.run("rollout restart deployment/orders deployment/transfers");
    for name in ["orders", "transfers"] {
        scenario.wait_for_rollout(&format!("deployment/{name}"));
        scenario.wait_for_pods(&format!("app={name}"), 1);
    }
    load.wait_for_progress();
    load.assert_max_pause(start_time, MAX_ROLLOUT_PAUSE);
    load.assert_no_error_or_loss(0);
    load.assert_no_duplicates();
}
