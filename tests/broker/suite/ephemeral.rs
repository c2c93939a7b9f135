//! Topics and channels whose names end in `#ephemeral`.

use nsq_broker_tests::{Cluster, wait_until};
use nsq_settings::Acks;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn ephemeral_topic_is_never_written_to_disk() {
    let mut broker = create_nsqd().start();
    let mut consumer = broker.connect().subscribe("transient#ephemeral", "c", 1);
    publish_each(&broker, "transient#ephemeral", &["transient 1", "transient 2"]);
    assert_eq!(consumer.read_message().text(), "transient 1");
    // Makes the broker write its catalog.
    broker.create_channel("durable", "c");
    broker.terminate();

    assert_eq!(find_stored_text(&broker, "transient"), None);
    let files = list_files(&broker.data_directory());
    assert!(!files.iter().any(|file| file.to_string_lossy().contains("transient")), "{files:?}");
    broker.restart();
    assert_eq!(broker.fetch_topic_stats("transient#ephemeral"), Value::Null);
}

#[test]
fn ephemeral_channel_is_deleted_when_its_last_client_disconnects() {
    let broker = create_nsqd().start();
    broker.create_channel("t", "durable");
    let [first_consumer, mut last_consumer] =
        [(); 2].map(|()| broker.connect().subscribe("t", "c#ephemeral", 0));
    drop(first_consumer);
    wait_for_fields(json!({ "client_count": 1 }), || {
        broker.fetch_channel_stats("t", "c#ephemeral")
    });
    publish_each(&broker, "t", &["in flight", "queued"]);
    last_consumer.send_ready(1);
    last_consumer.read_message();

    drop(last_consumer);
    wait_until("the channel to be deleted", || {
        broker.fetch_channel_stats("t", "c#ephemeral").is_null()
    });
    assert_delivers(&broker, "t", "durable", &["in flight", "queued"]);
    assert_delivers(&broker, "t", "c#ephemeral", EMPTY_LIST);
}

#[test]
fn ephemeral_topic_is_deleted_with_its_last_channel() {
    let broker = create_nsqd().start();
    drop(broker.connect().subscribe("t#ephemeral", "c#ephemeral", 1));
    wait_until("the topic to be deleted", || broker.fetch_topic_stats("t#ephemeral").is_null());
}

#[test]
fn ephemeral_channel_does_not_survive_a_restart() {
    let mut broker = create_nsqd().start();
    let _consumer = broker.connect().subscribe("t", "c#ephemeral", 0);
    broker.create_channel("t", "durable");
    publish_each(&broker, "t", &["x"]);
    broker.restart();
    assert_eq!(broker.fetch_channel_stats("t", "c#ephemeral"), Value::Null);
    assert_delivers(&broker, "t", "durable", &["x"]);
}

#[test]
fn admin_request_for_an_ephemeral_channel_applies_on_every_broker() {
    // Prevents a handoff by timeout when the test runs slowly.
    let cluster =
        Cluster::start(create_nsqd().with_flag("--handoff-after=1m"), 2, "t", &[], Acks::Local);
    let (sidecar, [hub, other_hub]) = (cluster.start_linked_sidecar("pod"), &cluster.hubs[..])
    else {
        unreachable!()
    };
    for (topic, channel) in [("t", "c#ephemeral"), ("t#ephemeral", "c")] {
        let send_action = |action| {
            hub.post_admin_request(
                &format!("/channel/{action}?topic={topic}&channel={channel}").replace('#', "%23"),
            )
        };
        let wait_on_all_brokers = |fields: Value| {
            for broker in [hub, other_hub, &sidecar] {
                wait_for_fields(fields.clone(), || broker.fetch_channel_stats(topic, channel));
            }
        };
        let mut consumers =
            [other_hub, &sidecar].map(|broker| broker.connect().subscribe(topic, channel, 0));
        wait_on_all_brokers(json!({ "paused": false }));

        send_action("pause");
        wait_on_all_brokers(json!({ "paused": true }));
        let late_sidecar = cluster.start_linked_sidecar("late");
        publish_each(&late_sidecar, topic, &["x"]);
        wait_for_fields(json!({ "paused": true }), || {
            late_sidecar.fetch_channel_stats(topic, channel)
        });
        publish_each(other_hub, topic, &["y"]);

        send_action("empty");
        wait_on_all_brokers(json!({ "depth": 0 }));
        send_action("delete");
        consumers
            .iter_mut()
            .for_each(|consumer| assert_eq!(consumer.read_until_closed(), EMPTY_LIST));
        for broker in [hub, other_hub, &sidecar] {
            wait_until("the channel to be deleted", || {
                broker.fetch_channel_stats(topic, channel).is_null()
            });
        }

        let mut consumer = sidecar.connect().subscribe(topic, channel, 1);
        wait_on_all_brokers(json!({ "paused": false }));
        publish_each(other_hub, topic, &["after recreation"]);
        assert_eq!(consumer.read_message().text(), "after recreation");
    }
}
