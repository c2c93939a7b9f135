//! HTTP publishes that wait for a shard.

use nsq_memory::MemoryPressure;
use nsq_net::SocketAddrs;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::*;
use crate::http;

#[tokio::test(start_paused = true)]
async fn large_publish_that_awaits_its_ack_is_no_stall_under_memory_pressure() {
    let (network, [hub, _]) = Network::start_hubs(Acks::Hub, None);
    let gate = open_shard(&hub, 0, 1, &Directory::in_memory()).await;
    let heap_bytes = Arc::new(parking_lot::Mutex::new(0));
    let measured_bytes = heap_bytes.clone();
    let sidecar = network
        .start_sidecar_with_memory(MemoryBudget::new(32 << 20, move || *measured_bytes.lock()));
    sleep(LINK_DELAY).await;
    sidecar.local().catalog().get_or_create_topic("t").unwrap();
    *heap_bytes.lock() = 16 << 20;
    let memory = sidecar.local().memory();
    assert!(
        memory.has_reached(MemoryPressure::Moderate) && !memory.has_reached(MemoryPressure::High)
    );

    let ((mut client, stream), router) = (duplex(1 << 20), http::create_router(sidecar.clone()));
    tokio::spawn(http::serve(sidecar.front(), Box::new(stream), SocketAddrs::LOOPBACK, router));
    let body = "x".repeat(100_000);
    for content in [
        format!("Content-Length: 5000\r\n\r\n{}", &body[..5000]),
        format!("Content-Length: {}\r\n\r\n{body}", body.len()),
        format!("Transfer-Encoding: chunked\r\n\r\n{:x}\r\n{body}\r\n0\r\n\r\n", body.len()),
    ] {
        gate.0.send_replace(GateState::Stalled);
        let request = format!("POST /pub?topic=t HTTP/1.1\r\nHost: localhost\r\n{content}");
        client.write_all(request.as_bytes()).await.unwrap();
        let mut response = Vec::with_capacity(4096);
        let early_read = timeout(Duration::from_secs(10), client.read_buf(&mut response)).await;
        assert!(early_read.is_err(), "{}", String::from_utf8_lossy(&response));
        gate.0.send_replace(GateState::Committing);
        client.read_buf(&mut response).await.unwrap();
        assert!(response.starts_with(b"HTTP/1.1 200"), "{}", String::from_utf8_lossy(&response));
    }
}
