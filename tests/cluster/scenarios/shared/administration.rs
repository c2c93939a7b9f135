//! HTTP API calls and channels created by clients take effect on the whole cluster.

use nsq_cluster_tests::{
    Consumer, DISCOVERY_SELECTOR, HUB_SELECTOR, Pod, Scenario, assert_holds_for, wait_until,
};
use serde_json::json;

/// Deploys one producer and returns both hubs and its sidecar.
fn start_producer_and_list_brokers(scenario: &Scenario, producer_flags: &str) -> Vec<Pod> {
    scenario.deploy_producers(1, producer_flags);
    scenario.verifier.wait_for_ack_count(1);
    [scenario.wait_for_pods(HUB_SELECTOR, 2), scenario.wait_for_pods("app=producer", 1)].concat()
}

#[test]
#[ignore = "needs a cluster"]
fn pause_empty_and_delete_reach_every_broker() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    let brokers = start_producer_and_list_brokers(&scenario, "--count 1 --keep-running");
    let wait_on_all_brokers = |description, condition: &dyn Fn(serde_json::Value) -> bool| {
        wait_until(description, || {
            brokers.iter().all(|broker| condition(broker.get_channel_stats("extra")))
        });
    };
    let admin = scenario.create_admin_client(brokers[0].address(4151));
    let post_action = |action| {
        drop(admin.post(&format!("/channel/{action}?topic=orders&channel=extra"), "").assert_ok())
    };

    post_action("create");
    post_action("pause");
    wait_on_all_brokers("the channel is paused", &|channel| channel["paused"] == true);
    for hub in &brokers[..2] {
        scenario.verifier.publish(hub.address(4150), &hub.name, 100);
    }
    let consumer = scenario.start_consumer("extra", "");
    wait_until("the consumer is connected to every broker", || {
        brokers.iter().all(|broker| broker.count_ready_consumers("extra") == 1)
    });
    post_action("empty");
    wait_on_all_brokers("the channel is empty", &|channel| channel["depth"] == 0);
    post_action("unpause");
    let later = scenario.verifier.publish(brokers[1].address(4150), "later", 5);
    assert_eq!(consumer.wait_for_messages(&later).len(), 5);

    drop(consumer);
    post_action("delete");
    wait_on_all_brokers("the channel is deleted", &|channel| channel.is_null());
    scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier);
}

#[test]
#[ignore = "needs a cluster"]
fn admin_calls_require_the_token_and_cannot_override_resources() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    let brokers = start_producer_and_list_brokers(&scenario, "--count 1 --keep-running");
    let delete = "/channel/delete?topic=orders&channel=billing";
    for (anonymous, admin) in [
        (brokers[0].create_http_client(), scenario.create_admin_client(brokers[0].address(4151))),
        (
            scenario.create_lookup_client(),
            scenario.create_admin_client(scenario.get_service_address("main-lookup", 4161)),
        ),
    ] {
        assert_eq!(anonymous.post(delete, "").status, 403);
        assert_eq!(admin.post(delete, "").json()["message"], "DECLARED");
    }
    assert_eq!(scenario.create_admin_client(brokers[2].address(4151)).post(delete, "").status, 403);
    assert_eq!(
        brokers[2].create_http_client().post("/pub?topic=orders", "from another pod").status,
        403
    );
}

#[test]
#[ignore = "needs a cluster"]
fn consumer_created_channels_receive_messages_from_all_brokers() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    scenario.verifier.pause_producers();
    let brokers =
        start_producer_and_list_brokers(&scenario, "--count 20 --interval 10ms --keep-running");
    let subscribe = |channel| {
        let flags =
            format!("--channel {channel} --nsqd {} --max-in-flight 10", brokers[0].address(4150));
        Consumer::start(&flags)
    };
    let consumers = ["own", "peek#ephemeral"].map(subscribe);
    let count_brokers_with = |channel| {
        brokers.iter().filter(|broker| broker.get_channel_stats(channel).is_object()).count()
    };
    wait_until("every broker has both channels", || {
        count_brokers_with("own") + count_brokers_with("peek#ephemeral") == 6
    });

    scenario.verifier.publish(brokers[1].address(4150), "other-hub", 20);
    scenario.verifier.resume_producers();
    scenario.verifier.wait_for_ack_count(40);
    let expected = &scenario.verifier.list_acknowledged()[1..];
    consumers.iter().for_each(|consumer| drop(consumer.wait_for_messages(expected)));

    drop(consumers);
    wait_until("the ephemeral channel is deleted", || count_brokers_with("peek#ephemeral") == 0);
    assert_eq!(count_brokers_with("own"), 3);
}

#[test]
#[ignore = "needs a cluster"]
fn lookup_api_creates_tombstones_and_deletes() {
    let scenario = Scenario::new().start("{}", &[]);
    let (hubs, discovery) =
        (scenario.wait_for_pods(HUB_SELECTOR, 2), scenario.wait_for_pods(DISCOVERY_SELECTOR, 2));
    let admin = scenario.create_admin_client(scenario.get_service_address("main-lookup", 4161));
    let is_listed_exactly =
        |names: &[&str]| discovery.iter().all(|pod| pod.list_brokers("events") == names);
    let list_channels = || admin.get("/channels?topic=events").json()["channels"].take();

    admin.post("/topic/create?topic=events", "").assert_ok();
    admin.post("/channel/create?topic=events&channel=index", "").assert_ok();
    wait_until("both hubs have the topic and the channel", || {
        is_listed_exactly(&["main-hub-0", "main-hub-1"]) && list_channels() == json!(["index"])
    });

    admin
        .post(&format!("/topic/tombstone?topic=events&node={}", hubs[1].address(4151)), "")
        .assert_ok();
    wait_until("lookup omits the tombstoned hub", || is_listed_exactly(&["main-hub-0"]));
    assert_holds_for(2, "lookup still omits the tombstoned hub", || {
        is_listed_exactly(&["main-hub-0"])
    });

    // Follows nsqadmin's order: lookup first, which deletes no data, and then a broker.
    let hub = scenario.create_admin_client(hubs[0].address(4151));
    admin.post("/channel/delete?topic=events&channel=index", "").assert_ok();
    hub.post("/channel/delete?topic=events&channel=index", "").assert_ok();
    wait_until("the channel is deleted", || list_channels() == json!([]));
    admin.post("/topic/delete?topic=events", "").assert_ok();
    wait_until("no hub is listed", || is_listed_exactly(&[]));
    assert!(hubs.iter().all(|hub| hub.get_topic_stats("events").is_object()));
    hub.post("/topic/delete?topic=events", "").assert_ok();
    wait_until("the topic is deleted", || admin.get("/lookup?topic=events").status == 404);
    assert!(hubs.iter().all(|hub| hub.get_topic_stats("events").is_null()));
}
