//! Loss of volumes and of the shards' records, and the conditions that report replication.

use nsq_cluster_tests::{HUB_SELECTOR, Scenario, assert_holds_for, wait_for};
use nsq_peer::ShardSummary;
use serde_json::json;

use crate::failover_load::FailoverLoad;
use crate::load::CHANNELS;

#[test]
#[ignore = "needs a cluster"]
fn long_deleting_the_records_and_then_each_volume_loses_no_messages() {
    let scenario = Scenario::new().start("{}", CHANNELS);
    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    let load = FailoverLoad::start(&scenario, &hubs);
    scenario.wait_for_reason("nsqcluster/main", "Replicated", "InSync");

    let old_shards = scenario.wait_until_in_sync();
    scenario.run("delete configmap/main-shards");
    wait_for(|| {
        let data = scenario.try_run("get configmap/main-shards -o jsonpath={.data}", "")?;
        let has_records = data.contains("shard-0.json") && data.contains("shard-1.json");
        (has_records && !data.contains("records-lost"))
            .then_some(())
            .ok_or(format!("the records are not rebuilt: {data}"))
    });
    for (old, new) in old_shards.iter().zip(scenario.wait_until_in_sync()) {
        assert!(new.version >= old.version && new.epoch >= old.epoch, "{old:?} became {new:?}");
    }

    for (ordinal, hub) in (0..).zip(&hubs) {
        println!("deleting the volume of {}", hub.name);
        scenario.send_signal(hub, "STOP");
        scenario.wait_for_failover(ordinal);
        let message = scenario.wait_for_reason("nsqcluster/main", "Replicated", "Degraded");
        assert!(message.contains(&hub.name), "{message}");
        scenario.delete_hub_and_volume(hub);
        scenario.wait_until_in_sync();
        scenario.wait_for_reason("nsqcluster/main", "Replicated", "InSync");
        load.wait_for_progress();
    }
    scenario.wait_for_field("nsqcluster/main", "/status/shards/1/leader", 1);
    scenario.wait_for_field("nsqcluster/main", "/status/shards/1/inSyncHubs", json!([0, 1]));
    load.assert_no_error_or_loss(0);
}

/// Both hubs run on one node, which also tests that such a cluster works.
#[test]
#[ignore = "needs a cluster"]
fn out_of_sync_replica_leads_only_after_a_forced_promotion() {
    let scenario = Scenario::new();
    let node = scenario.list("nodes")[0]["metadata"]["name"].take();
    let spec = json!({ "hubs": { "nodeSelector": { "kubernetes.io/hostname": node } } });
    let scenario = scenario.start(&spec.to_string(), &["billing"]);
    let message = scenario.wait_for_reason("nsqcluster/main", "Spread", "SharedNode");
    assert!(message.contains(node.as_str().unwrap()), "{message}");
    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    let admin = scenario.create_admin_client(scenario.get_service_address("main-lookup", 4161));
    let promote_hub_1 = |ShardSummary { shard, version, .. }: &ShardSummary| {
        admin.post(&format!("/shard/promote?shard={shard}&hub=1&version={version}"), "")
    };

    let rejection = promote_hub_1(&scenario.wait_until_in_sync()[0]);
    assert_eq!(rejection.status, 400, "an in-sync replica is reachable: {}", rejection.body);
    for hub in &hubs {
        scenario.verifier.publish(hub.address(4150), &hub.name, 100);
    }
    let mut expected = scenario.verifier.list_acknowledged();

    scenario.send_signal(&hubs[1], "STOP");
    scenario.wait_for_failover(1);
    scenario.verifier.publish(hubs[0].address(4150), "only-on-hub-0", 100);
    scenario.send_signal(&hubs[0], "STOP");
    scenario.send_signal(&hubs[1], "CONT");
    scenario.delete_hub_and_volume(&hubs[0]);
    // The command is named once hub 1 has reported its replica.
    wait_for(|| {
        let message = scenario.wait_for_reason("nsqcluster/main", "Replicated", "NoLeader");
        message.contains("promote").then_some(()).ok_or(message)
    });
    let read_records = || scenario.get("configmap/main-shards")["data"].take();
    let records = read_records();
    assert_holds_for(5, "no replica promotes itself", || read_records() == records);

    for index in 0..2 {
        // The discovery pod that responds may still have a link to the frozen hub.
        wait_for(|| {
            let shards = scenario.wait_for_shards("there are 2 shards", |shards| shards.len() == 2);
            let response = promote_hub_1(&shards[index]);
            (response.status == 200).then_some(()).ok_or(format!("{response:?}, for {shards:#?}"))
        });
    }
    scenario.wait_until_in_sync();
    scenario.wait_for_reason("nsqcluster/main", "Replicated", "InSync");
    for hub in scenario.wait_for_pods(HUB_SELECTOR, 2) {
        expected.extend(scenario.verifier.publish(hub.address(4150), &hub.name, 10));
    }
    scenario.start_consumer("billing", "").wait_for_messages(&expected);
}
