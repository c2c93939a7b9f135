//! Limits on the link port and its frames, and on the lookup and UI ports.

use std::io::Write;
use std::net::TcpStream;

use nsq_broker_tests::{HttpClient, WAIT_TIMEOUT, wait_until};
use nsq_link::SecureLink;
use nsq_net::Role;
use tokio::io::AsyncWriteExt;

use super::*;

/// Opens connections to `port`, and sends `bytes` on each.
fn open_connections(broker: &Broker, port: &str, count: usize, bytes: &[u8]) -> Vec<TcpStream> {
    let address = broker.address(port);
    let connect = |_| {
        let mut socket = TcpStream::connect(address).unwrap();
        // The broker may have closed it already.
        let _ = socket.write_all(bytes);
        socket
    };
    (0..count).map(connect).collect()
}

#[test]
fn unauthenticated_link_connections_displace_no_client_and_no_peer() {
    // The header and 8 KiB of a TLS handshake record of 16 KiB.
    let partial_record = [&[22, 3, 1, 64, 0][..], &[1; 8 << 10]].concat();
    let cluster =
        Cluster::start(create_nsqd_with_memory_limit(SMALL_LIMIT_MIB), 1, "t", &["c"], Acks::Hub);
    let (hub, sidecar) = (&cluster.hubs[0], cluster.start_linked_sidecar("pod"));
    for bytes in [&[][..], &partial_record] {
        let _sockets = [hub, &sidecar].map(|broker| open_connections(broker, "LINK", 1500, bytes));
        cluster.wait_for_report(&sidecar, Role::Sidecar, |_| true);
        sidecar.http().get("/info").assert_ok();
        sidecar.http().post("/pub?topic=t", "x").assert_ok();
        cluster.start_linked_sidecar("new").http().post("/pub?topic=t", "x").assert_ok();
    }
    assert_eq!(sidecar.read_log().matches("linked to a hub").count(), 1);
    assert_peak_memory_within_limit(&sidecar);
    assert_peak_memory_within_limit(hub);
}

/// Authenticates `count` links to the first hub as `role`, and sends the start of a frame on each.
/// Runs `check` while they are open.
fn send_partial_frames(
    cluster: &Cluster,
    role: Role,
    count: usize,
    (frame_len, sent_len): (usize, usize),
    check: impl FnOnce(),
) {
    let (address, credentials) = (cluster.hubs[0].address("LINK"), cluster.load_credentials(role));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let bytes = [&(frame_len as u32).to_be_bytes()[..], &vec![0; sent_len]].concat();
    let mut streams = Vec::new();
    for _ in 0..count {
        runtime.block_on(async {
            let link = SecureLink::connect(address, Role::Hub, &credentials, "peer").await;
            let (mut stream, _) = link.unwrap().into_parts();
            let send = async { stream.write_all(&bytes).await.and(stream.flush().await) };
            // The hub may close the link instead of reading.
            let _ = tokio::time::timeout(WAIT_TIMEOUT, send).await.unwrap();
            streams.push(stream);
        });
    }
    check();
}

#[test]
fn oversized_frames_are_rejected_at_their_header() {
    let cluster =
        Cluster::start(create_nsqd_with_memory_limit(SMALL_LIMIT_MIB), 1, "t", &["c"], Acks::Local);
    for (role, expected_error) in [
        (Role::Sidecar, "invalid peer frame: length 1073741824 exceeds the 8388608 bytes"),
        (Role::Discovery, "invalid control frame: length exceeds 2097152 bytes"),
    ] {
        send_partial_frames(&cluster, role, 1, (1024 * MIB, 0), || {
            wait_until(expected_error, || cluster.hubs[0].read_log().contains(expected_error));
        });
    }
}

#[test]
fn partial_frames_of_many_links_stay_within_the_memory_limit() {
    let cluster =
        Cluster::start(create_nsqd_with_memory_limit(SMALL_LIMIT_MIB), 1, "t", &["c"], Acks::Hub);
    let hub = &cluster.hubs[0];
    send_partial_frames(&cluster, Role::Sidecar, 24, (4 * MIB, 2 * MIB), || {
        wait_until("a link to be closed", || hub.read_log().contains(MEMORY_ERROR));
    });
    assert_peak_memory_within_limit(hub);
    publish_each(&cluster.start_linked_sidecar("pod"), "t", &[vec![b'x'; MIB]]);
}

#[test]
fn lookup_and_ui_ports_limit_their_connections() {
    for port in ["LOOKUP", "UI"] {
        let flags = ["--standalone", "--lookup-address=127.0.0.1:0", "--ui-address=127.0.0.1:0"];
        let broker = flags
            .into_iter()
            .fold(create_nsqd_with_memory_limit(SMALL_LIMIT_MIB), Nsqd::with_flag)
            .start();
        broker.create_channel("t", "c");
        let _sockets = open_connections(&broker, port, 1024, b"GET /");
        assert_eq!(HttpClient::new(broker.address(port)).get("/").status, 503);
        broker.http().post("/pub?topic=t", "x").assert_ok();
        assert_peak_memory_within_limit(&broker);
    }
}
