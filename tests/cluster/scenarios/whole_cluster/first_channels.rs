//! A topic's first Channels must be created within two seconds of each other. This runs exclusively,
//! since other scenarios would delay the API server.

use nsq_cluster_tests::{HUB_SELECTOR, Scenario};

use crate::load::CHANNELS;

#[test]
#[ignore = "needs a cluster"]
fn first_channels_of_one_apply_all_get_the_waiting_messages() {
    let scenario = Scenario::exclusive().start("{hubs: {replicas: 1}}", &[]);
    let hub = scenario.wait_for_pods(HUB_SELECTOR, 1).remove(0);
    scenario.verifier.publish(hub.address(4150), "early", 10);
    scenario.wait_for_field("topic/orders", "/status/depth", 10);
    // Other objects separate the two Channels, as in a rendered chart.
    let config_maps = (0..2).map(|index| {
        format!("---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: filler-{index}}}}}\n")
    });
    let [first, second] = [CHANNELS[0], CHANNELS[1]]
        .map(|name| Scenario::build_manifest("Channel", name, "{topic: orders}"));
    // Unlike `apply`, this makes one request for each object, so a loaded machine adds no long gap.
    let manifests = first + &config_maps.collect::<String>() + &second;
    scenario.run_with_input("create --validate=false -f -", &manifests);
    scenario.wait_until_ready();
    for channel in CHANNELS {
        assert_eq!(hub.get_channel_stats(channel)["depth"], 10, "{channel}");
    }
}
