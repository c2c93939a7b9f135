//! Hub crashes, scaling, rollouts and full disks.

use nsq_cluster_tests::{Consumer, HUB_SELECTOR, Pod, Scenario, assert_holds_for, wait_until};

use crate::load::{CHANNELS, Load};

#[test]
#[ignore = "needs a cluster"]
fn killing_each_hub_during_handoff_loses_no_messages() {
    let scenario = Scenario::new().start("{}", CHANNELS);
    let load = Load::start(&scenario);
    for hub in scenario.wait_for_pods(HUB_SELECTOR, 2) {
        scenario.wait_until_in_sync();
        // SIGSTOP comes first, so that the hub is killed with unacknowledged handoffs.
        scenario.send_signal(&hub, "STOP");
        scenario.verifier.wait_for_more_acks(30, 3);
        scenario.kill_broker(&hub);
        scenario.verifier.wait_for_more_acks(150, 3);
    }
    assert_eq!(scenario.verifier.list_failures(), [""; 0]);
    load.assert_no_message_loss();
}

#[test]
#[ignore = "needs a cluster"]
fn long_scale_down_from_three_hubs_to_one_preserves_the_backlog() {
    let scenario = Scenario::new().start("{hubs: {replicas: 3}, deletionPolicy: Delete}", CHANNELS);
    for hub in scenario.wait_for_pods(HUB_SELECTOR, 3) {
        scenario.verifier.publish(hub.address(4150), &hub.name, 2000);
    }
    let load = Load::start(&scenario);
    scenario.run("scale nsqcluster/main --replicas=1");
    scenario.wait_for_pods(HUB_SELECTOR, 1);
    scenario.wait_for_reason("nsqcluster/main", "ScalingDown", "Scaled");
    assert_eq!(scenario.wait_until_in_sync().len(), 1, "shards 1 and 2 must be retired");
    load.assert_no_message_loss();

    assert_eq!(scenario.list("persistentvolumeclaims").len(), 3);
    scenario.run("delete nsqcluster/main");
    wait_until("the policy has deleted the volumes", || !scenario.exists("persistentvolumeclaims"));
}

#[test]
#[ignore = "needs a cluster"]
fn long_hubs_spread_across_nodes_and_restart_one_at_a_time() {
    let scenario = Scenario::new().start("{}", CHANNELS);
    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    assert_ne!(hubs[0].node, hubs[1].node);
    scenario.wait_for_field("poddisruptionbudget/main-hub", "/status/disruptionsAllowed", 1);
    let load = Load::start(&scenario);

    scenario.patch("nsqcluster/main", "spec: {hubs: {podAnnotations: {round: two}}}");
    wait_until("both hubs are replaced", || {
        let mut hubs = scenario.list(&format!("pods -l {HUB_SELECTOR}"));
        hubs.retain(|hub| {
            hub["status"]["containerStatuses"][0]["ready"] == true
                && hub["metadata"]["deletionTimestamp"].is_null()
        });
        assert!(!hubs.is_empty(), "both hubs are down");
        hubs.iter().filter(|hub| hub["metadata"]["annotations"]["round"] == "two").count() == 2
    });
    load.assert_no_message_loss();
}

/// Publishes to `topic` until the hub rejects even a small message.
fn fill_disk(hub: &Pod, topic: &str) {
    let mut accepted_bytes = 0;
    for size in [512 << 10, 8 << 10, 64] {
        let body = format!("filler 0 0 {}", "x".repeat(size));
        while hub.create_http_client().post(&format!("/pub?topic={topic}"), &body).status == 200 {
            accepted_bytes += size;
            assert!(
                accepted_bytes < 17 << 20,
                "the hub accepted {accepted_bytes} bytes, above its disk limit"
            );
        }
    }
    assert!(accepted_bytes > 1 << 20, "the hub accepted only {accepted_bytes} bytes");
}

#[test]
#[ignore = "needs a cluster"]
fn long_full_hub_is_skipped_by_handoff_and_blocks_scale_down() {
    let scenario =
        Scenario::new().start("{hubs: {diskLimit: 16Mi, replicationFactor: 1}}", &["billing"]);
    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    fill_disk(&hubs[0], "orders");
    let full_depth = hubs[0].get_channel_stats("billing")["depth"].clone();
    // A sidecar may try either hub first.
    for name in ["first", "second", "third"] {
        scenario.run_job(name, "--count 100 --padding 1000");
    }
    assert_eq!(
        (
            &hubs[0].get_channel_stats("billing")["depth"],
            &hubs[1].get_channel_stats("billing")["depth"]
        ),
        (&full_depth, &300.into())
    );

    scenario.run("scale nsqcluster/main --replicas=1");
    assert!(
        scenario
            .wait_for_reason("nsqcluster/main", "ScalingDown", "Draining")
            .contains("main-hub-1")
    );
    assert_holds_for(5, "the decommissioning hub is not removed", || {
        scenario.get("statefulset/main-hub")["spec"]["replicas"] == 2
    });
    let consumer = scenario.start_consumer("billing", "");
    scenario.wait_for_pods(HUB_SELECTOR, 1);
    consumer.wait_for_all(&scenario.verifier);
}

#[test]
#[ignore = "needs a cluster"]
fn hub_service_can_be_exposed_as_a_node_port() {
    let scenario = Scenario::new().start(
        "{access: Open, hubs: {service: {type: NodePort, annotations: {a: b}}}}",
        &["billing"],
    );
    let service = scenario.get("service/main");
    assert_eq!(service["metadata"]["annotations"]["a"], "b");
    let node = scenario.wait_for_pods(HUB_SELECTOR, 2)[0].object["status"]["hostIP"].clone();
    let address = format!("{}:{}", node.as_str().unwrap(), service["spec"]["ports"][0]["nodePort"]);
    wait_until("the node's port is open", || std::net::TcpStream::connect(&address).is_ok());
    scenario.verifier.publish(address.parse().unwrap(), "outsider", 10);
    Consumer::start(&format!("--channel billing --nsqd {address}"))
        .wait_for_all(&scenario.verifier);

    scenario.patch("nsqcluster/main", "spec: {hubs: {service: null}}");
    scenario.wait_for_field("service/main", "/spec/type", "ClusterIP");
}

#[test]
#[ignore = "needs a cluster"]
fn long_without_reachable_hubs_only_publishes_with_hub_acks_are_rejected() {
    let scenario = Scenario::new();
    scenario.apply_resource("Topic", "orders", "{cluster: main, acks: Fsync}");
    scenario.apply_resource("Topic", "payments", "{cluster: main, acks: Hub}");
    scenario.apply_resource("Channel", "billing", "{topic: orders}");
    scenario.apply_resource("NsqCluster", "main", "{hubs: {nodeSelector: {no-such: node}}}");
    scenario.wait_for_reason("nsqcluster/main", "Ready", "HubsNotReady");
    assert!(
        scenario
            .wait_for_reason("nsqcluster/main", "Synced", "Propagating")
            .contains("hub 0, hub 1")
    );

    // The publish is rejected only after the ack timeout.
    scenario.run_job("rejected", "--topic payments --count 1");
    assert_eq!(
        (scenario.verifier.count_acknowledged(), scenario.verifier.list_failures()),
        (0, vec!["E_PUB_FAILED".to_owned()])
    );
    scenario.deploy_producers(1, "--count 100 --keep-running");
    scenario.verifier.wait_for_ack_count(100);

    scenario.patch("nsqcluster/main", "spec: {hubs: {nodeSelector: null}}");
    scenario.wait_until_ready();
    scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier);
    scenario.run_job("accepted", "--topic payments --count 3");
    assert_eq!(scenario.verifier.count_acknowledged(), 103);
}
