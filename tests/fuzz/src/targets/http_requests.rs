//! The input is a stream of HTTP/1 requests. The server escapes `#` in request targets, which
//! must not change any request body that hyper finds in the original stream.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use nsq_net::SocketAddrs;
use tokio::io::{join, sink};

use crate::input::{PacketReader, split_packets};

/// Serves `input` with and without the escaping, and compares the request bodies.
pub fn check(input: &[u8]) {
    let create_stream = || join(PacketReader(split_packets(input).into()), sink());
    let actual = collect_bodies(async |router| {
        nsq_http::serve_connection(create_stream(), SocketAddrs::LOOPBACK, router).await;
    });
    let expected = collect_bodies(async |router| {
        let (stream, service) = (TokioIo::new(create_stream()), TowerToHyperService::new(router));
        let _ = http1::Builder::new().half_close(true).serve_connection(stream, service).await;
    });
    // Escaping can make a target valid or invalid, so either server may stop first.
    let count = actual.len().min(expected.len());
    assert_eq!(actual[..count], expected[..count]);
    assert!(input.contains(&b'#') || actual.len() == expected.len());
}

/// Runs `serve` with a router that accepts every request, and returns the bodies in order.
fn collect_bodies(serve: impl AsyncFnOnce(Router)) -> Vec<Bytes> {
    let bodies = Arc::new(Mutex::new(Vec::new()));
    let recorded = bodies.clone();
    let router = Router::new().fallback(async move |body| recorded.lock().unwrap().push(body));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(serve(router));
    bodies.lock().unwrap().clone()
}
