//! Malformed, truncated and oversized requests.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use fastrand::Rng;
use nsq_broker_tests::{Client, WAIT_TIMEOUT, wire};

use crate::support::*;

/// Sends `request`, shuts down the write side, and returns everything that the broker sends.
fn send_raw_request(address: SocketAddr, request: &[u8]) -> Vec<u8> {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    // The broker may close the connection at any point.
    let _ = socket.write_all(request).and_then(|()| socket.shutdown(Shutdown::Write));
    let mut response = Vec::new();
    if let Err(error) = socket.read_to_end(&mut response) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "{}", request.escape_ascii());
    }
    response
}

fn mutate_bytes(mut bytes: Vec<u8>, random: &mut Rng) -> Vec<u8> {
    for _ in 0..random.usize(1..4) {
        let index = random.usize(..bytes.len());
        match random.u8(..4) {
            0 => bytes[index] = random.u8(..),
            1 => bytes[index] = random.choice(*b" \n\r\0\xff9-").unwrap(),
            2 => bytes.insert(index, bytes[index]),
            _ => bytes.truncate(index + 1),
        }
    }
    bytes
}

#[test]
fn malformed_requests_do_not_affect_other_connections() {
    let broker = create_nsqd().start();
    let mut producer = broker.connect();
    let mut consumer = broker.connect().subscribe("control", "c", 1);
    let batch = wire::encode_batch(&["a", "bb"]);
    let commands = [
        wire::encode_command("IDENTIFY", r#"{"feature_negotiation":true,"msg_timeout":1000}"#),
        wire::encode_command("PUB t", "a"),
        wire::encode_command("MPUB t", &batch),
        wire::encode_command("DPUB t 10", "a"),
        "SUB t c\nRDY 5\nTOUCH 0123456789abcdef\nREQ 0123456789abcdef 5\nFIN 0123456789abcdef\nCLS\n".into(),
    ];
    let head = format!(
        "POST /mpub?topic=t&binary=true HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n",
        batch.len()
    );
    let (tcp, http) = (broker.address("TCP"), broker.address("HTTP"));

    let mut random = Rng::with_seed(1);
    for body in generate_bodies(500) {
        let session = commands[random.usize(..commands.len())..].concat();
        send_raw_request(tcp, &[wire::MAGIC, &mutate_bytes(session, &mut random)].concat());
        send_raw_request(http, &mutate_bytes([head.as_bytes(), &batch].concat(), &mut random));
        producer.publish("control", &body);
        assert_eq!(collect_sorted_bodies(&consumer.consume(1)), [body]);
    }
}

#[test]
fn truncated_publish_queues_nothing() {
    let broker = create_nsqd().start();
    for command in [
        wire::encode_command("PUB t", "abc"),
        wire::encode_command("MPUB t", wire::encode_batch(&["a", "b"])),
    ] {
        for len in 0..command.len() {
            send_raw_request(broker.address("TCP"), &[wire::MAGIC, &command[..len]].concat());
        }
    }
    for path in ["/pub", "/mpub"] {
        let request =
            format!("POST {path}?topic=t HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\na\nb\n");
        assert!(
            !send_raw_request(broker.address("HTTP"), request.as_bytes())
                .starts_with(b"HTTP/1.1 200")
        );
    }
    publish_each(&broker, "t", &["valid"]);
    assert_delivers(&broker, "t", "c", &["valid"]);
}

#[test]
fn batch_with_one_invalid_message_queues_nothing() {
    let broker = create_nsqd().with_flag("--max-msg-size=10").start();
    let batch = wire::encode_batch(&["good", "far too long"]);
    assert_eq!(
        broker.connect().call(wire::encode_command("MPUB t", &batch)).summary(),
        "E_BAD_MESSAGE"
    );
    assert_eq!(broker.http().post("/mpub?topic=t", "good\nfar too long").status, 413);
    for invalid_batch in [&batch[..], &batch[..14], b"\x7f\xff\xff\xff\0\0\0\x01x", b"one\ntwo\n"] {
        assert_eq!(broker.http().post("/mpub?topic=t&binary=true", invalid_batch).status, 413);
    }
    publish_each(&broker, "t", &["valid"]);
    assert_delivers(&broker, "t", "c", &["valid"]);
}

#[test]
fn unterminated_command_line_closes_the_connection() {
    let broker = create_nsqd().start();
    let mut client = broker.connect();
    let _ = client.try_send(vec![b'x'; 1 << 20]);
    assert!(client.read_until_closed().iter().all(|code| code == "E_INVALID"));
    publish_each(&broker, "t", &["x"]);
}

#[test]
fn max_msg_size_applies_to_chunked_bodies() {
    let broker = create_nsqd().with_flag("--max-msg-size=10").start();
    let post_chunks = |chunk_count: usize| {
        let head = "POST /pub?topic=t HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n";
        let mut socket = Client::connect_without_magic(broker.address("HTTP")).into_socket();
        socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        socket
            .write_all(
                format!("{head}{}0\r\n\r\n", "5\r\nchunk\r\n".repeat(chunk_count)).as_bytes(),
            )
            .unwrap();
        let mut status_line = [0; 12];
        socket.read_exact(&mut status_line).unwrap();
        String::from_utf8_lossy(&status_line).into_owned()
    };
    assert_eq!(post_chunks(3), "HTTP/1.1 413");
    assert_eq!(post_chunks(2), "HTTP/1.1 200");
    assert_delivers(&broker, "t", "c", &["chunkchunk"]);
}

#[test]
fn oversized_body_gets_413_while_the_client_is_still_sending() {
    let broker = create_nsqd().start();
    let len = 16 << 20;
    let mut client = Client::connect_without_magic(broker.address("HTTP"));
    client.send(format!("POST /pub?topic=t HTTP/1.1\r\nContent-Length: {len}\r\n\r\n"));
    client.send(vec![b'x'; len]);
    let mut response = String::new();
    client.into_socket().read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 413") && response.contains("MSG_TOO_BIG"), "{response}");
}
