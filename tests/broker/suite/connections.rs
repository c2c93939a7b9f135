//! The connection lifecycle: IDENTIFY, heartbeats and CLS.

use std::time::Instant;

use nsq_broker_tests::{Client, Frame, WAIT_TIMEOUT, wire};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn identify_reports_every_setting() {
    let broker = create_nsqd().with_flag("--max-rdy-count=77").start();
    let request = json!({ "feature_negotiation": true, "msg_timeout": 5000 });
    let response = broker.connect().call(wire::encode_command("IDENTIFY", request.to_string()));
    let response: Value = serde_json::from_str(response.summary()).unwrap();
    let expected = json!({
        "max_rdy_count": 77, "msg_timeout": 5000, "max_msg_timeout": 900_000, "sample_rate": 0,
        "tls_v1": false, "snappy": false, "deflate": false, "deflate_level": 6,
        "max_deflate_level": 6, "auth_required": false, "output_buffer_size": 16_384,
        "output_buffer_timeout": 250,
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(response[field], *value, "{field}");
    }
    assert!(response["version"].as_str().unwrap().starts_with("1."), "{response}");
    assert_eq!(broker.connect().subscribe("t", "c", 78).read_until_closed(), ["E_INVALID"]);
}

#[test]
fn client_that_replies_to_heartbeats_stays_connected() {
    let broker = create_nsqd().start();
    let start = Instant::now();
    let mut client = broker.connect().identify(json!({ "heartbeat_interval": 3000 }));
    for _ in 0..3 {
        assert_eq!(client.read_raw_frame(), Some(Frame::Response(wire::HEARTBEAT.into())));
        client.send("NOP\n");
    }
    assert_min_elapsed(start, 8 * SECOND);
    client.publish("t", "still here");
}

#[test]
fn unresponsive_client_is_closed_and_its_message_is_redelivered() {
    let broker = create_nsqd().start();
    publish_each(&broker, "t", &["x"]);
    let start = Instant::now();
    let mut idle_client = broker.connect();
    let identify = wire::encode_command("IDENTIFY", r#"{"heartbeat_interval": 1000}"#);
    idle_client.send([&identify[..], b"SUB t c\nRDY 1\n"].concat());

    let frames: Vec<_> = std::iter::from_fn(|| idle_client.read_raw_frame()).take(20).collect();
    assert!(frames.len() < 20, "the connection is still open after 20 frames");
    assert!(frames.iter().any(|frame| matches!(frame, Frame::Message(_))), "{frames:?}");
    assert_min_elapsed(start, 2 * SECOND);
    assert_delivers(&broker, "t", "c", &["x"]);
}

#[test]
fn connection_with_incomplete_magic_times_out() {
    let broker = create_nsqd().start();
    let mut clients = [(); 2].map(|()| Client::connect_without_magic(broker.address("TCP")));
    clients[1].send(&wire::MAGIC[..3]);
    for mut client in clients {
        assert_eq!(client.read_raw_frame(), None);
    }
}

#[test]
fn cls_stops_delivery_and_still_accepts_fin() {
    let broker = create_nsqd().start();
    publish_each(&broker, "t", &["before"]);
    let mut consumer = broker.connect().subscribe("t", "c", 10);
    let in_flight = consumer.read_message();
    assert_eq!(consumer.call("CLS\n").summary(), "CLOSE_WAIT");
    consumer.send_ready(10);
    consumer.finish(&in_flight);
    publish_each(&broker, "t", &["after"]);
    assert_eq!(consumer.round_trip(), []);
    assert_delivers(&broker, "t", "c", &["after"]);
}

#[test]
fn commands_can_arrive_byte_by_byte() {
    let broker = create_nsqd().start();
    let mut client = Client::connect_without_magic(broker.address("TCP"));
    let (single, batch) = (
        wire::encode_command("PUB t", "a"),
        wire::encode_command("MPUB t", wire::encode_batch(&["b", "c"])),
    );
    for byte in [wire::MAGIC, &single, &batch].concat() {
        client.send([byte]);
        // Gives the broker time to read each byte separately.
        std::thread::sleep(SECOND / 500);
    }
    (0..2).for_each(|_| assert_eq!(client.read_frame().unwrap().summary(), "OK"));
    assert_delivers(&broker, "t", "c", &["a", "b", "c"]);
}

#[test]
fn single_message_is_flushed_before_the_output_buffer_timeout() {
    let broker = create_nsqd().start();
    let mut consumer = broker
        .connect()
        .identify(json!({ "output_buffer_timeout": 30_000 }))
        .subscribe("t", "c", 100);
    // Five output buffer timeouts would far exceed `WAIT_TIMEOUT`.
    let start = Instant::now();
    for body in generate_bodies(5) {
        publish_each(&broker, "t", &[&body]);
        assert_eq!(consumer.read_message().text(), body);
        assert!(start.elapsed() < WAIT_TIMEOUT);
    }
}

#[test]
fn sample_rate_delivers_a_fraction_and_leaves_no_backlog() {
    let broker = create_nsqd().start();
    let mut consumer =
        broker.connect().identify(json!({ "sample_rate": 25 })).subscribe("t", "c", 2500);
    broker.connect().publish_batch("t", &generate_bodies(4000));
    wait_for_fields(json!({ "depth": 0 }), || broker.fetch_channel_stats("t", "c"));
    let in_flight = broker.fetch_channel_stats("t", "c")["in_flight_count"].as_u64().unwrap();
    // The range is nine standard deviations on each side of the mean.
    assert!((750..1250).contains(&in_flight), "{in_flight}");
    consumer.consume(in_flight as usize);
    broker.wait_until_finished("t", "c");
}
