//! A desired state that exceeds one ConfigMap.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use nsq_cluster_tests::{DISCOVERY_SELECTOR, HUB_SELECTOR, Scenario, wait_until};
use serde_json::Value;

/// Builds a Channel with a filter of 100 KB, which compresses to about half.
fn build_large_channel(index: u32) -> String {
    let hash = |input: (u32, u32)| BuildHasherDefault::<DefaultHasher>::new().hash_one(input);
    let value: String = (0..6250).map(|word| format!("{:016x}", hash((index, word)))).collect();
    let spec = format!("{{topic: orders, filter: [{{equals: '{value}'}}]}}");
    Scenario::build_manifest("Channel", &format!("large-{index}"), &spec)
}

#[test]
#[ignore = "needs a cluster"]
fn long_declarations_are_split_among_config_maps_and_survive_the_loss_of_one() {
    let scenario = Scenario::new().start("{hubs: {replicas: 1}}", &["billing"]);
    let hub = scenario.wait_for_pods(HUB_SELECTOR, 1).remove(0);
    scenario.verifier.publish(hub.address(4150), "before", 10);
    let get_text = |key: &str| {
        let config_map = scenario.get("configmap/main-declarations");
        config_map["data"][key].as_str().unwrap().to_owned()
    };
    let get_index = || serde_json::from_str::<Value>(&get_text("declarations-parts.json")).unwrap();

    scenario.apply(&String::from_iter((0..24).map(build_large_channel)));
    scenario.wait_until_ready();
    let index = get_index();
    assert_eq!((index["count"].as_u64(), get_text("declarations.json").len()), (Some(2), 0));

    // The operator compiles a lost state again, and new discovery pods read it from the parts.
    scenario
        .run(&format!("delete configmap/main-declarations-{}1", index["slot"].as_str().unwrap()));
    wait_until("the operator commits new parts", || get_index() != index);
    scenario.run(&format!("delete pods --selector={DISCOVERY_SELECTOR}"));
    scenario.wait_for_rollout("deployment/main-discovery");
    scenario.apply_resource("Channel", "audit", "{topic: orders}");
    scenario.wait_until_ready();
    scenario.wait_for_field("channel/billing", "/status/depth", 10);

    let names = Vec::from_iter((0..20).map(|index| format!("channel/large-{index}")));
    scenario.run(&format!("delete {}", names.join(" ")));
    wait_until("the state is readable again", || get_text("declarations.json").contains("billing"));
    assert_eq!(get_text("declarations-parts.json"), "");
}
