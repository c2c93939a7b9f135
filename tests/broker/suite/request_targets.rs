//! Request targets that Go's HTTP server accepts and that HTTP libraries would not send.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use nsq_broker_tests::WAIT_TIMEOUT;
use serde_json::Value;

use crate::support::*;

/// Sends `requests`, each a method with its target and a body, on one connection.
fn send_pipelined(address: SocketAddr, requests: &[(&str, &str)]) -> String {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    for (line, body) in requests {
        let headers = format!("Host: localhost\r\nContent-Length: {}", body.len());
        socket.write_all(format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n{body}").as_bytes()).unwrap();
    }
    socket.shutdown(Shutdown::Write).unwrap();
    let mut responses = String::new();
    socket.read_to_string(&mut responses).unwrap();
    responses
}

#[test]
fn unescaped_hash_is_part_of_the_name() {
    let broker = create_nsqd().start();
    broker.create_channel("durable", "c");
    broker.create_channel("durable", "c#ephemeral");
    let body = "POST /pub?topic=t#ephemeral HTTP/1.1\r\n\r\n";
    let responses = send_pipelined(
        broker.address("HTTP"),
        &[
            ("POST /pub?topic=t#ephemeral", body),
            ("POST /mpub?topic=t#ephemeral&binary=false", "#1\n#2"),
            ("POST /channel/delete?topic=durable&channel=c#ephemeral", ""),
        ],
    );
    assert_eq!(responses.matches("HTTP/1.1 200").count(), 3, "{responses}");
    assert_eq!(broker.fetch_topic_stats("t"), Value::Null);
    assert_eq!(broker.fetch_channel_stats("durable", "c#ephemeral"), Value::Null);
    assert_eq!(broker.fetch_channel_stats("durable", "c")["channel_name"], "c");
    assert_delivers(&broker, "t#ephemeral", "c", &[body, "#1", "#2"]);
}

#[test]
fn lookup_and_ui_ports_preserve_an_unescaped_hash() {
    let flags = ["--standalone", "--lookup-address=127.0.0.1:0", "--ui-address=127.0.0.1:0"];
    let broker = flags.into_iter().fold(create_nsqd(), |nsqd, flag| nsqd.with_flag(flag)).start();
    for (port, line, topic) in
        [("LOOKUP", "POST /topic/create?", "a"), ("UI", "POST /api/change?action=create&", "b")]
    {
        send_pipelined(broker.address(port), &[(&format!("{line}topic={topic}#ephemeral"), "")]);
        assert!(broker.fetch_topic_stats(&format!("{topic}#ephemeral")).is_object(), "{port}");
        assert_eq!(broker.fetch_topic_stats(topic), Value::Null);
    }
}

#[test]
fn extra_slashes_and_uppercase_paths_redirect_to_the_route() {
    let broker = create_nsqd().start();
    for (line, status, location) in [
        ("GET /ping/", 301, Some("/ping")),
        ("GET //Stats?topic=T", 301, Some("/stats?topic=T")),
        ("POST //pub?topic=t", 307, Some("/pub?topic=t")),
        ("GET //example.test/", 404, None),
        ("GET /unknown", 404, None),
    ] {
        let response = send_pipelined(broker.address("HTTP"), &[(line, "")]);
        assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{line}: {response}");
        assert_eq!(response.lines().find_map(|line| line.strip_prefix("location: ")), location);
    }
}
