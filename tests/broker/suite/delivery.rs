//! Message delivery: fan-out to channels, distribution among consumers, and RDY.

use std::time::SystemTime;

use nsq_broker_tests::{Broker, Client, Cluster, wait_until, wire};
use nsq_settings::Acks;
use serde_json::json;

use crate::support::*;

#[test]
fn first_delivery_has_body_id_timestamp_and_one_attempt() {
    let broker = create_nsqd().start();
    let get_time_ns = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let body: Vec<u8> = (0..=255).collect();
    let before = get_time_ns();
    broker.connect().publish("t", &body);
    let after = get_time_ns();

    let message = broker.connect().subscribe("t", "c", 1).read_message();
    assert_eq!((&message.body, message.attempts), (&body, 1));
    assert!(message.id.bytes().all(|digit| digit.is_ascii_hexdigit()), "{message:?}");
    let clock_tolerance_ns = 10_000_000;
    assert!(
        (before - clock_tolerance_ns..after + clock_tolerance_ns).contains(&message.timestamp_ns)
    );
}

#[test]
fn every_publish_method_delivers() {
    let broker = create_nsqd().start();
    let mut producer = broker.connect();
    producer.publish("t", "pub");
    producer.publish_batch("t", &["mpub 1", "mpub 2"]);
    broker.http().post("/pub?topic=t", "http\n").assert_ok();
    broker.http().post("/mpub?topic=t", "line 1\n\nline 2\r\n").assert_ok();
    broker
        .http()
        .post("/mpub?topic=t&binary=true", wire::encode_batch(&["binary\n1", "\n"]))
        .assert_ok();
    let bodies = ["pub", "mpub 1", "mpub 2", "http\n", "line 1", "line 2\r", "binary\n1", "\n"];
    assert_delivers(&broker, "t", "c", &bodies);
}

#[test]
fn maximum_size_messages_and_batches_are_delivered_intact() {
    let broker = create_nsqd().start();
    let bodies = ["a", "b", "c", "d"].map(|letter| letter.repeat(1 << 20));
    broker.connect().publish("t", &bodies[0]);
    broker.connect().publish_batch("t", &bodies);
    broker.http().post("/pub?topic=t", &bodies[0]).assert_ok();
    broker.http().post("/mpub?topic=t", bodies.join("\n")).assert_ok();
    assert_delivers(&broker, "t", "c", &[&bodies[..1], &bodies, &bodies[..1], &bodies].concat());
}

#[test]
fn pipelined_publishes_reach_their_own_topics() {
    let broker = create_nsqd().start();
    let bodies = generate_bodies(3000);
    let mut producer = broker.connect();
    let encode_publish = |(index, body)| wire::encode_command(&format!("PUB t{}", index % 2), body);
    producer.send(bodies.iter().enumerate().flat_map(encode_publish).collect::<Vec<_>>());
    bodies.iter().for_each(|_| assert_eq!(producer.read_frame().unwrap().summary(), "OK"));
    for index in 0..2 {
        let topic_bodies: Vec<_> = bodies.iter().skip(index).step_by(2).collect();
        assert_delivers(&broker, &format!("t{index}"), "c", &topic_bodies);
    }
}

#[test]
fn every_channel_receives_every_message() {
    let broker = create_nsqd().start();
    let channels = ["a", "b", "c"];
    channels.iter().for_each(|channel| broker.create_channel("t", channel));
    let bodies = generate_bodies(500);
    broker.connect().publish_batch("t", &bodies);
    for channel in channels {
        assert_delivers(&broker, "t", channel, &bodies);
    }
}

#[test]
fn topic_backlog_goes_only_to_the_first_channel() {
    let broker = create_nsqd().start();
    publish_each(&broker, "t", &["early"]);
    broker.create_channel("t", "first");
    wait_for_fields(json!({ "depth": 1 }), || broker.fetch_channel_stats("t", "first"));
    broker.create_channel("t", "second");
    publish_each(&broker, "t", &["late"]);
    assert_delivers(&broker, "t", "second", &["late"]);
    assert_delivers(&broker, "t", "first", &["early", "late"]);
}

fn assert_round_robin_among_three_consumers(publish: impl Fn(&Broker, &[String])) {
    let broker = create_nsqd().start();
    let mut consumers = [(); 3].map(|()| broker.connect().subscribe("t", "c", 100));
    consumers.iter_mut().for_each(|consumer| assert_eq!(consumer.round_trip(), []));
    let bodies = generate_bodies(6);
    publish(&broker, &bodies);

    wait_for_fields(json!({ "in_flight_count": 6 }), || broker.fetch_channel_stats("t", "c"));
    for client in broker.fetch_channel_stats("t", "c")["clients"].as_array().unwrap() {
        assert_eq!(client["in_flight_count"], 2);
    }
    assert_eq!(
        collect_sorted_bodies(&consumers.each_mut().map(|consumer| consumer.consume(2)).concat()),
        bodies
    );
}

#[test]
fn single_publishes_are_distributed_round_robin() {
    assert_round_robin_among_three_consumers(|broker, bodies| publish_each(broker, "t", bodies));
}

#[test]
fn batch_is_distributed_round_robin() {
    assert_round_robin_among_three_consumers(|broker, bodies| {
        broker.connect().publish_batch("t", bodies)
    });
}

#[test]
fn rdy_bounds_the_messages_in_flight() {
    let broker = create_nsqd().start();
    publish_each(&broker, "t", &generate_bodies(10));
    let assert_counts = |consumer: &mut Client, in_flight: u64, depth: u64| {
        assert_eq!(consumer.round_trip(), []);
        let expected = json!({ "in_flight_count": in_flight, "depth": depth });
        wait_for_fields(expected, || broker.fetch_channel_stats("t", "c"));
    };
    let mut consumer = broker.connect().subscribe("t", "c", 0);
    assert_counts(&mut consumer, 0, 10);

    consumer.send_ready(3);
    let messages = [(); 3].map(|()| consumer.read_message());
    assert_counts(&mut consumer, 3, 7);

    consumer.finish(&messages[1]);
    consumer.read_message();
    assert_counts(&mut consumer, 3, 6);

    consumer.send_ready(1);
    consumer.finish(&messages[0]);
    consumer.finish(&messages[2]);
    assert_counts(&mut consumer, 1, 6);
}

#[test]
fn message_can_be_settled_only_once_and_only_by_its_consumer() {
    let broker = create_nsqd().start();
    publish_each(&broker, "t", &["x"]);
    let mut owner = broker.connect().subscribe("t", "c", 1);
    let message = owner.read_message();
    let id = &message.id;
    let assert_rejected = |client: &mut Client| {
        assert_eq!(client.call(format!("FIN {id}\n")).summary(), "E_FIN_FAILED");
        assert_eq!(client.call(format!("REQ {id} 0\n")).summary(), "E_REQ_FAILED");
        assert_eq!(client.call(format!("TOUCH {id}\n")).summary(), "E_TOUCH_FAILED");
    };
    assert_rejected(&mut broker.connect().subscribe("t", "c", 1));
    owner.finish(&message);
    assert_eq!(owner.round_trip(), []);
    assert_rejected(&mut owner);
}

/// The message timeout of one minute exceeds `WAIT_TIMEOUT`, so only the disconnect can cause the
/// redelivery.
#[test]
fn disconnect_redelivers_in_flight_messages_to_other_consumers() {
    let broker = create_nsqd().start();
    publish_each(&broker, "t", &generate_bodies(5));
    let mut first_consumer = broker.connect().subscribe("t", "c", 5);
    let messages = [(); 5].map(|()| first_consumer.read_message());
    let mut second_consumer = broker.connect().subscribe("t", "c", 5);
    first_consumer.finish(&messages[2]);
    drop(first_consumer);

    let redelivered = second_consumer.consume(4);
    assert_eq!(
        collect_sorted_bodies(&redelivered),
        collect_sorted_bodies(&[&messages[..2], &messages[3..]].concat())
    );
    assert!(redelivered.iter().all(|message| message.attempts == 1), "{redelivered:?}");
    broker.wait_until_finished("t", "c");
}

#[test]
fn stalled_consumer_does_not_block_other_clients() {
    let broker = create_nsqd().start();
    let _stalled = broker.connect().subscribe("t", "stalled", 2500);
    broker.create_channel("t", "c");
    // The total size exceeds the socket buffers.
    let bodies: Vec<_> = generate_bodies(200).iter().map(|body| body.repeat(7000)).collect();
    publish_each(&broker, "t", &bodies);
    assert_delivers(&broker, "t", "c", &bodies);
}

#[test]
fn timed_out_message_is_retried_after_the_backlog() {
    let broker = create_nsqd().start();
    let bodies = generate_bodies(20);
    publish_each(&broker, "t", &["stuck"]);
    publish_each(&broker, "t", &bodies);
    let mut consumer =
        broker.connect().identify(json!({ "msg_timeout": 1000 })).subscribe("t", "c", 1);
    assert_eq!(consumer.read_message().text(), "stuck");
    assert_eq!(collect_sorted_bodies(&consumer.consume(bodies.len())), bodies);
    let retry = consumer.read_message();
    assert_eq!((retry.text().as_str(), retry.attempts), ("stuck", 2));
}

#[test]
fn max_channel_consumers_excludes_prefetching_brokers() {
    let nsqd = create_nsqd().with_flag("--max-channel-consumers=1");
    let cluster = Cluster::start(nsqd, 1, "t", &["c"], Acks::Local);
    let (hub, sidecar) = (&cluster.hubs[0], cluster.start_linked_sidecar("pod"));
    let _sidecar_client = sidecar.connect().subscribe("t", "c", 1);
    wait_until("the sidecar to subscribe at the hub", || {
        fetch_metric(hub, "nsq_channel_borrowers", &[("channel", "c")]) == Some(1.0)
    });
    let _hub_client = hub.connect().subscribe("t", "c", 1);
    assert_eq!(hub.fetch_channel_stats("t", "c")["client_count"], 1);
    assert_eq!(hub.connect().call("SUB t c\n").summary(), "E_SUB_FAILED");
}
