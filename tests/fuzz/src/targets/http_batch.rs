//! The input is an `/mpub` body, in text and in binary format. Either the channel receives exactly
//! what a reference parser finds, or the request is rejected and it receives nothing.

use std::sync::LazyLock;

use nsq_net::SocketAddrs;
use nsqd::Options;

use crate::broker::{
    MAX_BODY_SIZE, MAX_MSG_SIZE, Peer, consume_messages, parse_options, with_host,
};
use crate::input::take_length_prefixed;

static OPTIONS: LazyLock<Options> = LazyLock::new(|| parse_options(""));

/// Publishes `input` in both formats and checks the responses and deliveries.
pub fn check(input: &[u8]) {
    let lines = input.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
    check_publish("binary=false", input, Some(lines.collect()));
    check_publish("binary=true", input, parse_binary_batch(input));
}

fn parse_binary_batch(input: &[u8]) -> Option<Vec<&[u8]>> {
    let (count, mut rest) = input.split_first_chunk()?;
    let bodies = (0..u32::from_be_bytes(*count)).map(|_| take_length_prefixed(&mut rest));
    bodies.collect::<Option<Vec<_>>>().filter(|bodies| !bodies.is_empty())
}

fn check_publish(query: &str, body: &[u8], expected: Option<Vec<&[u8]>>) {
    let has_valid_size = |body: &&[u8]| (1..=MAX_MSG_SIZE).contains(&body.len());
    let expected =
        expected.filter(|bodies| bodies.iter().all(has_valid_size) && body.len() <= MAX_BODY_SIZE);
    with_host(&OPTIONS, async |host| {
        let broker = host.front();
        let ((mut peer, stream), router) = (Peer::new(), nsqd::http::create_router(host));
        tokio::spawn(nsq_http::serve_connection(stream, SocketAddrs::LOOPBACK, router));
        let len = body.len();
        let request_head = format!(
            "POST /mpub?topic=t&{query} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len}\r\n\r\n"
        );
        let response = peer.exchange(&[request_head.as_bytes(), body].concat()).await;
        let status = if expected.is_some() { "HTTP/1.1 200" } else { "HTTP/1.1 413" };
        assert!(response.starts_with(status.as_bytes()), "{}", response.escape_ascii());
        let messages = consume_messages(&broker).await;
        let bodies: Vec<_> = messages.iter().map(|message| &message[26..]).collect();
        assert_eq!(bodies, expected.unwrap_or_default());
    });
}
