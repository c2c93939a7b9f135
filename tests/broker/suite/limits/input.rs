//! Memory limits on commands and requests that the broker is still reading.

use std::io::{Read, Write};
use std::time::Duration;

use nsq_broker_tests::wait_until;
use serde_json::{Value, json};

use super::*;

/// Sends all but the last byte of `request` on every client, and asserts that the broker rejects
/// some and stays within its limit. Returns the clients.
fn send_incomplete_requests(broker: &Broker, clients: Vec<Client>, request: &[u8]) -> Vec<Client> {
    let mut control_clients = ControlClients::new(broker);
    let clients = thread::scope(|scope| {
        let sender = scope.spawn(|| {
            // The write can fail if the broker rejects the client.
            run_concurrently(clients, |mut client| {
                (client.try_send(&request[..request.len() - 1]), client).1
            })
        });
        while !sender.is_finished() {
            control_clients.assert_served(1000);
            thread::sleep(SECOND / 50);
        }
        sender.join().unwrap()
    });
    let large_body = "x".repeat(MIB);
    wait_until("a rejection", || broker.read_log().contains(MEMORY_ERROR));
    wait_until("a large publish to be accepted", || {
        broker.http().post("/pub?topic=control", &large_body).status == 200
    });
    assert_peak_memory_within_limit(broker);
    clients
}

fn find_first_error(clients: &mut [Client]) -> Frame {
    let read_response =
        |client: &mut Client| client.read_frame_with_timeout(Duration::ZERO).ok().flatten();
    clients.iter_mut().find_map(read_response).expect("no client received an error")
}

#[test]
fn incomplete_commands_are_rejected_under_memory_pressure() {
    let cluster = Cluster::start(
        create_nsqd_with_memory_limit(SIDECAR_LIMIT_MIB),
        1,
        "control",
        &["c"],
        Acks::Local,
    );
    let broker = cluster.start_linked_sidecar("sidecar");
    let clients = Vec::from_iter((0..200).map(|_| broker.connect()));
    let mut clients =
        send_incomplete_requests(&broker, clients, &wire::encode_command("PUB t", vec![b'x'; MIB]));
    assert_eq!(
        find_first_error(&mut clients),
        Frame::Error(format!("E_PUB_FAILED {MEMORY_ERROR} 128 MiB"))
    );
}

#[test]
fn incomplete_compressed_commands_are_rejected_under_memory_pressure() {
    let broker = create_nsqd_with_memory_limit(SIDECAR_LIMIT_MIB).start();
    let connect = |_| broker.connect().upgrade(json!({ "snappy": true }), None).unwrap();
    let request = wire::encode_command("MPUB t", wire::encode_batch(&vec![vec![0; MIB]; 4]));
    let mut clients = send_incomplete_requests(&broker, (0..40).map(connect).collect(), &request);
    assert_eq!(
        find_first_error(&mut clients),
        Frame::Error(format!("E_MPUB_FAILED {MEMORY_ERROR} 128 MiB"))
    );
}

fn assert_incomplete_http_requests_rejected(client_count: usize, request: String) {
    let broker = create_nsqd_with_memory_limit(SIDECAR_LIMIT_MIB).start();
    let clients = (0..client_count).map(|_| Client::connect_without_magic(broker.address("HTTP")));
    let clients = send_incomplete_requests(&broker, clients.collect(), request.as_bytes());
    let read_response = |client: Client| {
        let (mut socket, mut response) = (client.into_socket(), String::new());
        socket.set_nonblocking(true).unwrap();
        let _ = socket.read_to_string(&mut response);
        Some(response).filter(|response| !response.is_empty())
    };
    let response =
        clients.into_iter().find_map(read_response).expect("no client received an error");
    assert!(response.starts_with("HTTP/1.1 503 ") && response.contains(MEMORY_ERROR), "{response}");
    assert!(count_memory_rejections(&broker) > 0.0);
}

#[test]
fn incomplete_http_bodies_are_rejected_under_memory_pressure() {
    let head = format!("POST /pub?topic=t HTTP/1.1\r\nContent-Length: {MIB}\r\n\r\n");
    assert_incomplete_http_requests_rejected(200, head + &"x".repeat(MIB));
}

#[test]
fn incomplete_http_headers_are_rejected_under_memory_pressure() {
    assert_incomplete_http_requests_rejected(
        500,
        format!("GET /ping HTTP/1.1\r\nPad: {}", "x".repeat(300_000)),
    );
}

#[test]
fn oversized_http_header_is_rejected() {
    let broker = create_nsqd_with_memory_limit(SIDECAR_LIMIT_MIB).start();
    let mut socket = Client::connect_without_magic(broker.address("HTTP")).into_socket();
    let _ = write!(socket, "GET /ping HTTP/1.1\r\nPad: {}", "x".repeat(MIB));
    let mut status = [0; 12];
    socket.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 431");
}

#[test]
fn burst_of_large_publishes_is_throttled_and_accepted() {
    let broker = create_nsqd_with_memory_limit(SIDECAR_LIMIT_MIB).start();
    let mut control_clients = ControlClients::new(&broker);
    publish_each(&broker, "t", &["first"]);
    let command = wire::encode_command("PUB t", vec![b'x'; MIB]);
    let (prefix, remainder) = command.split_at(1000);
    let mut producers = Vec::from_iter((0..200).map(|_| broker.connect()));
    producers.iter_mut().for_each(|producer| producer.send(prefix));
    let _idle = run_concurrently(producers, |mut producer| (producer.call_ok(remainder), producer));
    assert_eq!(broker.fetch_topic_stats("t")["depth"], 201);
    control_clients.assert_served(MIB);
    assert_peak_memory_within_limit(&broker);
}

#[test]
fn slow_producer_is_accepted_under_memory_pressure() {
    let broker = create_nsqd_with_memory_limit(SMALL_LIMIT_MIB).start();
    broker.create_channel("t", "c");
    create_memory_pressure(&broker);
    let mut slow_producer = broker.connect();
    for chunk in wire::encode_command("PUB t", vec![b'x'; MIB]).chunks(MIB / 32) {
        slow_producer.send(chunk);
        thread::sleep(SECOND / 8);
    }
    assert_eq!(slow_producer.read_frame(), Some(Frame::Response("OK".into())));
    assert_memory_pressure(&broker);
}

#[test]
fn command_larger_than_the_memory_limit_is_rejected() {
    let broker =
        create_nsqd_with_memory_limit(SIDECAR_LIMIT_MIB).with_flag("--max-msg-size=200MiB").start();
    let mut producer = broker.connect();
    let _ = producer.try_send(wire::encode_command("PUB t", vec![0; 150 * MIB]));
    assert_eq!(
        producer.read_frame(),
        Some(Frame::Error(format!("E_PUB_FAILED {MEMORY_ERROR} 128 MiB")))
    );
    assert_eq!(count_memory_rejections(&broker), 1.0);
    assert_peak_memory_within_limit(&broker);
}

#[test]
fn text_mpub_is_rejected_if_its_length_prefixes_exceed_the_memory_limit() {
    let broker = create_nsqd_with_memory_limit(SMALL_LIMIT_MIB).start();
    let rejection = broker.http().post("/mpub?topic=t", "x\n".repeat(2 * MIB));
    assert!(rejection.status == 503 && rejection.body.contains(MEMORY_ERROR), "{rejection:?}");
    assert_eq!(count_memory_rejections(&broker), 1.0);
    assert_peak_memory_within_limit(&broker);
}

#[test]
fn compression_is_declined_beyond_a_third_of_the_memory_limit() {
    let broker = create_nsqd_with_memory_limit(SIDECAR_LIMIT_MIB).start();
    let negotiate_deflate = || {
        let mut client = broker.connect();
        let requested = json!({ "feature_negotiation": true, "deflate": true });
        client.send(wire::encode_command("IDENTIFY", requested.to_string()));
        let negotiated: Value =
            serde_json::from_str(client.read_frame_unbuffered().unwrap().summary()).unwrap();
        (negotiated["deflate"] == true, client)
    };
    let (compressed, mut uncompressed): (Vec<_>, Vec<_>) =
        (0..1000).map(|_| negotiate_deflate()).partition(|(is_compressed, _)| *is_compressed);
    assert_eq!(compressed.len(), 72);
    uncompressed[0].1.publish("t", "uncompressed");
    assert_peak_memory_within_limit(&broker);
    drop(compressed);
    wait_until("compression to be available", || negotiate_deflate().0);
}

#[test]
fn message_search_rejects_an_oversized_regex() {
    let broker = create_nsqd_with_memory_limit(SIDECAR_LIMIT_MIB).start();
    publish_each(&broker, "t", &["x"]);
    for (pattern, expected_error) in
        [("%5Cw".repeat(15_000), "1000 characters"), ("%5Cw%7B900%7D".into(), "size limit")]
    {
        let rejection = broker.http().get(&format!("/messages?topic=t&matches={pattern}"));
        assert!(
            rejection.status == 400 && rejection.body.contains(expected_error),
            "{rejection:?}"
        );
    }
    assert_peak_memory_within_limit(&broker);
}
