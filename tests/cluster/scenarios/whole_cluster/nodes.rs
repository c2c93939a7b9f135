//! Node drains, crashes and partitions.

use std::time::Duration;

use nsq_cluster_tests::{
    CleanupGuard, Consumer, HUB_SELECTOR, Scenario, assert_holds_for, inject_node_fault, wait_until,
};
use serde_json::{Value, json};

use crate::load::{CHANNELS, Load};

fn build_node_selector(name: &str) -> Value {
    json!({ "kubernetes.io/hostname": name })
}

fn find_node_without_hub(scenario: &Scenario) -> String {
    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    let nodes = scenario.list("nodes");
    let mut names = nodes.iter().map(|node| node["metadata"]["name"].as_str().unwrap());
    names
        .find(|name| hubs.iter().all(|hub| hub.node != *name))
        .expect("every node has a hub; the cluster needs three nodes")
        .to_owned()
}

#[test]
#[ignore = "needs a cluster"]
fn long_node_drain_under_load_loses_no_messages() {
    let scenario = Scenario::exclusive().start("{}", CHANNELS);
    let load = Load::start(&scenario);
    let name = load.producers[0].node.clone();
    let cordon = CleanupGuard(|| drop(scenario.run(&format!("uncordon {name}"))));
    scenario.run(&format!(
        "drain {name} --delete-emptydir-data --ignore-daemonsets --force --timeout=150s"
    ));
    assert!(scenario.wait_for_pods("app=producer", 3).iter().all(|pod| pod.node != name));
    scenario.verifier.wait_for_more_acks(300, 3);
    drop(cordon);
    load.assert_no_message_loss();
}

#[test]
#[ignore = "needs a cluster"]
fn long_producer_node_loss_with_local_acks_loses_at_most_the_last_second() {
    let scenario = Scenario::exclusive().start("{defaultAcks: Local}", CHANNELS);
    scenario.apply_resource("Topic", "payments", "{cluster: main, acks: Hub}");
    scenario.apply_resource("Channel", "books", "{topic: payments}");
    scenario.wait_until_ready();
    let failing_node = find_node_without_hub(&scenario);
    for topic in ["orders", "payments"] {
        let mut template =
            scenario.build_producer_template(topic, &format!("--topic {topic} --interval 2ms"));
        template["spec"]["nodeSelector"] = build_node_selector(&failing_node);
        scenario.deploy(1, template);
    }
    let producer = scenario.wait_for_pods("app=orders", 1).remove(0);
    let billing = scenario.start_consumer("billing", "");
    wait_until("the consumer is connected to the sidecar", || {
        producer.count_ready_consumers("billing") == 1
    });
    scenario.verifier.wait_for_more_acks(2000, 2);

    let _stopped = inject_node_fault("stop", "start", &failing_node);
    let (orders, payments): (Vec<_>, Vec<_>) = scenario
        .verifier
        .list_acknowledged()
        .into_iter()
        .partition(|body| body.producer.starts_with("orders"));
    let cutoff_time = orders.last().unwrap().publish_time - Duration::from_secs(1);
    let guaranteed: Vec<_> =
        orders.iter().filter(|body| body.publish_time < cutoff_time).cloned().collect();

    let hub = scenario.wait_for_pods(HUB_SELECTOR, 2)[0].address(4150);
    let start_hub_consumer =
        |flags| Consumer::start(&format!("--nsqd {hub} --max-in-flight 200 {flags}"));
    start_hub_consumer("--topic payments --channel books").wait_for_messages(&payments);
    let audit = start_hub_consumer("--channel audit");
    audit.wait_for_messages(&guaranteed);
    billing.wait_for_messages(&guaranteed);
    scenario.run("delete deployments orders payments --wait=false");
    let lost = [audit, billing]
        .map(|consumer| orders.len().saturating_sub(consumer.list_finished().len()));
    println!(
        "lost none of {} with acks Hub, and {lost:?} of {} without",
        payments.len(),
        orders.len()
    );
}

#[test]
#[ignore = "needs a cluster"]
fn long_node_partition_with_local_acks_loses_no_messages() {
    let scenario = Scenario::exclusive().start("{defaultAcks: Local}", CHANNELS);
    let name = scenario.wait_for_pods(HUB_SELECTOR, 2).remove(0).node;
    let load = Load::start_with(&scenario, "", |spec| {
        spec["tolerations"] = json!([{ "operator": "Exists" }]);
        spec["topologySpreadConstraints"] = json!([{
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": { "matchLabels": { "app": "producer" } },
        }]);
    });
    assert!(load.producers.iter().any(|pod| pod.node == name));

    let partition = inject_node_fault("cut", "heal", &name);
    scenario.wait(&format!("node/{name}"), "condition=Ready=Unknown");
    assert_holds_for(5, "no publish fails", || scenario.verifier.list_failures().is_empty());
    drop(partition);
    scenario.verifier.wait_for_more_acks(300, 3);
    assert_eq!(scenario.verifier.list_failures(), [""; 0]);
    load.assert_no_message_loss();
}
