//! Listening on Unix domain sockets, and disabling a listener.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use nsq_broker_tests::wire::{self, Delivery};

use crate::support::*;

#[test]
fn tcp_and_http_are_served_on_unix_sockets_that_shutdown_removes() {
    let directory = tempfile::tempdir().unwrap();
    let [tcp_path, http_path] = ["tcp", "http"].map(|name| directory.path().join(name));
    let nsqd = create_nsqd()
        .with_flag(format!("--tcp-address={}", tcp_path.display()))
        .with_flag(format!("--http-address={}", http_path.display()));
    let mut broker = nsqd.clone().start();
    broker.restart();
    assert!(
        nsqd.expect_startup_failure(&directory.path().join("second-broker"))
            .contains("--tcp-address")
    );

    let send_http_request = |request: &str| {
        let (mut socket, mut response) = (UnixStream::connect(&http_path).unwrap(), String::new());
        write!(socket, "{request} HTTP/1.0\r\nContent-Length: 1\r\n\r\nx").unwrap();
        socket.read_to_string(&mut response).unwrap();
        assert!(response.starts_with("HTTP/1.0 200"), "{response}");
        response
    };
    send_http_request("POST /pub?topic=t");
    send_http_request("POST /topic/unpause?topic=t");
    assert!(send_http_request("GET /info").contains(r#""tcp_port":-1"#));
    let mut socket = UnixStream::connect(&tcp_path).unwrap();
    socket.write_all(b"  V2SUB t c\nRDY 1\n").unwrap();
    assert_eq!(wire::read_frame(&mut socket).unwrap().1, b"OK");
    assert_eq!(Delivery::parse(&wire::read_frame(&mut socket).unwrap().1).body, b"x");

    broker.terminate();
    assert!(!tcp_path.exists() && !http_path.exists());
}

#[test]
fn empty_http_address_disables_http() {
    let broker = create_nsqd().with_flag("--http-address=").start();
    broker.connect().publish("t", "x");
    assert!(!broker.read_log().contains("HTTP"));
}
