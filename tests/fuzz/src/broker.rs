//! An in-memory broker whose clock advances automatically whenever it is idle.

use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use nsq_log::Directory;
use nsq_memory::MemoryBudget;
use nsq_net::SocketAddrs;
use nsq_protocol::{MAGIC, frame};
use nsqd::{Broker, Clock, Host, Options};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::timeout;

use crate::input::take_length_prefixed;

pub const MAX_MSG_SIZE: usize = 100;
pub const MAX_BODY_SIZE: usize = 1000;

/// Parses `flags`. This takes longer than most fuzz iterations, so callers cache the result.
pub fn parse_options(flags: &str) -> Options {
    let command_line =
        format!("nsqd --max-msg-size={MAX_MSG_SIZE} --max-body-size={MAX_BODY_SIZE} {flags}");
    Options::parse_from(command_line.split_whitespace())
}

/// Runs `scenario` against a new broker on a paused clock.
pub fn with_broker<T>(options: &Options, scenario: impl AsyncFnOnce(Arc<Broker>) -> T) -> T {
    with_host(options, async |host| scenario(host.front()).await)
}

/// Runs `scenario` against a new process on a paused clock.
pub fn with_host<T>(options: &Options, scenario: impl AsyncFnOnce(Arc<Host>) -> T) -> T {
    fastrand::seed(0);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let clock = Clock::new(|| Duration::from_secs(1_800_000_000));
        let memory = Arc::new(MemoryBudget::unlimited());
        scenario(Host::open(options.clone(), Directory::in_memory(), clock, memory, 0).unwrap())
            .await
    })
}

/// The remote end of an in-memory connection to the broker.
pub struct Peer(pub DuplexStream);

impl Peer {
    /// Creates a connection and returns the peer and the broker's stream.
    pub fn new() -> (Self, DuplexStream) {
        let (peer_stream, broker_stream) = tokio::io::duplex(1 << 20);
        (Self(peer_stream), broker_stream)
    }

    /// Connects to `broker` as an NSQ client and sends the protocol magic.
    pub async fn connect_client(broker: &Arc<Broker>) -> Self {
        let (mut peer, stream) = Self::new();
        tokio::spawn(nsqd::tcp::serve(broker.clone(), Box::new(stream), SocketAddrs::LOOPBACK));
        peer.exchange(MAGIC).await;
        peer
    }

    /// Sends `bytes` and returns everything that the broker writes in response.
    pub async fn exchange(&mut self, bytes: &[u8]) -> Vec<u8> {
        // The broker may have closed the connection.
        let _ = self.0.write_all(bytes).await;
        let mut response = Vec::new();
        let _ = timeout(Duration::from_millis(1), self.0.read_to_end(&mut response)).await;
        response
    }
}

/// Returns the type and data of each frame. Panics on trailing bytes.
pub fn parse_frames(mut bytes: &[u8]) -> Vec<(u32, &[u8])> {
    let frames = std::iter::from_fn(|| take_length_prefixed(&mut bytes)?.split_first_chunk());
    let frames = frames.map(|(frame_type, data)| (u32::from_be_bytes(*frame_type), data)).collect();
    assert_eq!(bytes, [0; 0], "the broker sent an incomplete frame");
    frames
}

/// Consumes channel `c` of topic `t`. Each message holds its timestamp, attempts, id and body.
pub async fn consume_messages(broker: &Arc<Broker>) -> Vec<Vec<u8>> {
    let response = Peer::connect_client(broker).await.exchange(b"SUB t c\nRDY 2500\n").await;
    let frames = parse_frames(&response);
    assert_eq!(frames[0], (frame::RESPONSE, frame::OK));
    frames[1..].iter().map(|(_, data)| data.to_vec()).collect()
}
