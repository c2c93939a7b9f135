//! In-place upgrade and complete reinstallation of the release.

use nsq_broker_tests::Client;
use nsq_cluster_tests::release::{get_chart_path, get_current_values, install};
use nsq_cluster_tests::{
    Body, CleanupGuard, DISCOVERY_SELECTOR, HUB_SELECTOR, Pod, Scenario, assert_in_order,
    assert_no_duplicates, read_env_var, run_helm, wait_until,
};
use serde_json::json;

use crate::failover_load::declare_ordered_topic;
use crate::load::{CHANNELS, Load};

fn is_older(pod: &Pod) -> bool {
    let image = json!(read_env_var("NSQ_TEST_OLDER_IMAGE"));
    pod.object["spec"].to_string().contains(&image.to_string())
}

fn install_older_release() {
    let image = read_env_var("NSQ_TEST_OLDER_IMAGE");
    let (repository, tag) = image.rsplit_once(':').unwrap();
    let values = json!({ "image": { "repository": repository, "tag": tag } });
    install(&read_env_var("NSQ_TEST_OLDER_CHART"), &values.to_string());
}

fn wait_until_upgraded(scenario: &Scenario) {
    wait_until("hubs and discovery are replaced", || {
        ![HUB_SELECTOR, DISCOVERY_SELECTOR]
            .iter()
            .flat_map(|selector| scenario.wait_for_pods(selector, 2))
            .any(|pod| is_older(&pod))
    });
}

#[test]
#[ignore = "needs a cluster"]
fn upgrade_under_load_with_older_sidecars_loses_no_messages() {
    let (scenario, values) = (Scenario::exclusive(), get_current_values());
    let upgrade = CleanupGuard(|| install(&get_chart_path(), &values));
    install_older_release();
    let scenario = scenario.start("{}", CHANNELS);
    declare_ordered_topic(&scenario);
    let (load, hubs) = (Load::start(&scenario), scenario.wait_for_pods(HUB_SELECTOR, 2));
    assert!(hubs.iter().chain(&load.producers).all(is_older));
    scenario.verifier.publish(hubs[0].address(4150), "backlog", 2000);
    let transfers: Vec<_> =
        (0..2000).map(|index| Body::new(&format!("account-{}", index % 10), index / 10)).collect();
    let texts: Vec<_> = transfers.iter().map(Body::to_json).collect();
    Client::connect(hubs[0].address(4150)).publish_batch("transfers", &texts);

    drop(upgrade);
    wait_until_upgraded(&scenario);
    scenario.apply_resource("Channel", "later", "{topic: orders}");
    scenario.wait_until_ready();
    scenario.wait_until_listed(5);
    let channel_ready_time = std::time::SystemTime::now();
    scenario.verifier.wait_for_more_acks(150, 3);
    for (before, after) in load.producers.iter().zip(scenario.wait_for_pods("app=producer", 3)) {
        assert_eq!(before.container_status(), after.container_status(), "the sidecar restarted");
    }
    assert_eq!(scenario.verifier.list_failures(), [""; 0]);

    load.assert_no_message_loss();
    let mut guaranteed = scenario.verifier.list_acknowledged();
    guaranteed.retain(|body| body.publish_time > channel_ready_time);
    scenario.start_consumer("later", "").wait_for_messages(&guaranteed);

    // The ordered backlog was only on hub 0, and must have been replicated since the upgrade.
    scenario.wait_until_in_sync();
    let hub = scenario.wait_for_pods(HUB_SELECTOR, 2).remove(0);
    scenario.send_signal(&hub, "STOP");
    scenario.wait_for_failover(0);
    let ledger = scenario.start_consumer("ledger", "--topic transfers");
    let deliveries = ledger.wait_for_messages(&transfers);
    scenario.delete_hub_and_volume(&hub);
    assert_in_order(&deliveries, 0);
    assert_no_duplicates("ledger", &deliveries);
}

#[test]
#[ignore = "needs a cluster"]
fn long_older_sidecar_serves_a_declared_or_retained_restricted_topic_to_no_other_pod() {
    let (scenario, values) = (Scenario::exclusive(), get_current_values());
    let upgrade = CleanupGuard(|| install(&get_chart_path(), &values));
    install_older_release();
    let scenario = scenario.start("{}", &["billing"]);
    scenario.deploy_producers(1, "--interval 1s");
    let sidecar = scenario.wait_for_pods("app=producer", 1).remove(0);
    drop(upgrade);
    wait_until_upgraded(&scenario);
    let subscribe = || {
        let mut client = Client::connect(sidecar.address(4150));
        client.call("SUB orders billing\n").summary().to_owned()
    };
    assert_eq!(subscribe(), "OK");

    scenario.patch("topic/orders", "spec: {access: {consumers: [{serviceAccount: billing}]}}");
    scenario.wait_until_ready();
    wait_until("the sidecar rejects other pods", || subscribe() == "E_UNAUTHORIZED");

    scenario.run("delete channel/billing topic/orders");
    wait_until("the topic is only retained", || {
        !scenario.run("get configmap/main-declarations -o json").contains("orders")
    });
    scenario.run(&format!("delete pods --selector={DISCOVERY_SELECTOR}"));
    scenario.wait_for_rollout("deployment/main-discovery");
    assert_eq!(subscribe(), "E_UNAUTHORIZED");
}

#[test]
#[ignore = "needs a cluster"]
fn long_reinstall_leaves_no_stuck_objects_and_recovers_messages_from_volumes() {
    let (scenario, values) =
        (Scenario::exclusive().start("{}", &["billing"]), get_current_values());
    for hub in scenario.wait_for_pods(HUB_SELECTOR, 2) {
        scenario.verifier.publish(hub.address(4150), &hub.name, 100);
    }
    let other = scenario.add_namespace();
    other.apply(&Scenario::build_manifest("NsqCluster", "main", "{}"));
    other.apply(&Scenario::build_manifest("Topic", "orders", "{cluster: main}"));
    other.wait("persistentvolumeclaim/nsq-data-main-hub-0", "create");

    let reinstall = CleanupGuard(|| install(&get_chart_path(), &values));
    run_helm(&["uninstall", "kube-nsq", "--wait"], "");
    other.run(&format!("delete namespace {} --timeout=150s", other.namespace));
    scenario.run("delete crd --timeout=150s nsqclusters.kube-nsq.dev topics.kube-nsq.dev channels.kube-nsq.dev accesstickets.kube-nsq.dev");
    wait_until("only the volumes remain", || {
        !scenario.exists("services,secrets,statefulsets,deployments")
    });
    scenario.wait_for_pods(HUB_SELECTOR, 0);

    drop(reinstall);
    let scenario = scenario.start("{}", &["billing"]);
    assert_eq!(scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier).len(), 200);
}
