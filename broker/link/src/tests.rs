use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, duplex};

use super::*;

/// Runs a handshake with a peer that sends `peer_hello`. Returns the negotiated version, and the
/// `Hello` that the peer received.
async fn run_handshake(peer_hello: Value) -> (io::Result<u32>, Value) {
    let (local_stream, peer_stream) = duplex(1024);
    let mut peer = Framed::new(peer_stream, LengthDelimitedCodec::new());
    peer.send(Bytes::from(peer_hello.to_string())).await.unwrap();
    let link = Link::handshake(local_stream, "local").await;
    let local_hello = serde_json::from_slice(&peer.next().await.unwrap().unwrap()).unwrap();
    (link.map(|link| link.version()), local_hello)
}

#[tokio::test]
async fn handshake_selects_the_newest_common_version() {
    let (version, local_hello) =
        run_handshake(json!({ "version": 1, "newest": 2, "name": "old" })).await;
    assert_eq!(version.unwrap(), 2);
    assert_eq!(local_hello["version"], 2, "released peers support no later version");
    let (version, _) = run_handshake(json!({ "version": 2, "newest": 99, "name": "new" })).await;
    assert_eq!(local_hello["newest"], version.unwrap());
}

#[tokio::test]
async fn handshake_fails_without_a_common_version() {
    let (version, _) = run_handshake(json!({ "version": 98, "newest": 99, "name": "hub-0" })).await;
    let error = version.unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::Unsupported);
    let expected =
        "no common link version: peer \"hub-0\" supports 98 to 99, and this process 2 to";
    assert!(error.to_string().starts_with(expected), "{error}");
}

#[tokio::test]
async fn oversized_hello_is_rejected_at_its_header() {
    let (local_stream, mut peer_stream) = duplex(1024);
    peer_stream.write_u32(4097).await.unwrap();
    let error = Link::handshake(local_stream, "local").await.unwrap_err();
    assert_eq!(error.to_string(), "invalid control frame: length exceeds 4096 bytes");
}

#[tokio::test]
async fn receive_limit_applies_only_to_incoming_frames() {
    let (local_stream, peer_stream) = duplex(1024);
    let (mut link, mut peer) = tokio::try_join!(
        Link::handshake(local_stream, "local"),
        Link::handshake(peer_stream, "peer")
    )
    .unwrap();
    link.set_max_receive_len(10);
    peer.send(&"12345678").await.unwrap();
    assert_eq!(link.receive::<String>().await.unwrap(), "12345678");
    link.send(&"123456789").await.unwrap();
    assert_eq!(peer.receive::<String>().await.unwrap(), "123456789");
    peer.send(&"123456789").await.unwrap();
    let error = link.receive::<String>().await.unwrap_err();
    assert_eq!(error.to_string(), "invalid control frame: length exceeds 10 bytes");
}
