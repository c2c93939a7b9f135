//! Fixtures for the tests of `nsqctl`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub use nsq_broker_tests::{Broker, NsqctlProcess, Nsqd, wait_until};

/// The path of the program under test.
pub const NSQCTL: &str = env!("CARGO_BIN_EXE_nsqctl");

/// The path of nsqd, built on demand, because Cargo builds another package's binary only when
/// testing that package.
static NSQD: LazyLock<PathBuf> = LazyLock::new(|| {
    let sibling_path = Path::new(NSQCTL).with_file_name("nsqd");
    let path = std::env::var_os("NSQD").map_or(sibling_path, PathBuf::from);
    if !path.exists() {
        Command::new(env!("CARGO")).args(["build", "-p", "nsqd"]).status().unwrap();
    }
    path
});

/// Returns a builder for a broker with default flags.
pub fn create_nsqd() -> Nsqd {
    Nsqd::new(&*NSQD)
}

/// Returns a builder for a broker that also serves the lookup API.
pub fn create_standalone_nsqd() -> Nsqd {
    let flags = ["--standalone", "--lookup-address=127.0.0.1:0", "--ui-address=127.0.0.1:0"];
    flags.into_iter().fold(create_nsqd(), Nsqd::with_flag)
}

/// Starts `nsqctl` under the name in the first word of `line`.
pub fn start_command(line: &str) -> NsqctlProcess {
    NsqctlProcess::start(Path::new(NSQCTL), line)
}

/// Formats the flag that selects the TCP port of `broker`.
pub fn format_tcp_flag(broker: &Broker) -> String {
    format!("-nsqd-tcp-address {}", broker.address("TCP"))
}

/// Formats the flag that selects the lookup port of `broker`.
pub fn format_lookup_flag(broker: &Broker) -> String {
    format!("--lookupd-http-address={}", broker.address("LOOKUP"))
}

/// Returns one distinct body per number, in sorted order.
pub fn make_bodies(numbers: std::ops::Range<usize>) -> Vec<String> {
    numbers.map(|number| format!("body-{number:06}")).collect()
}

/// Publishes to the topic `t`.
pub fn publish(broker: &Broker, bodies: &[impl AsRef<[u8]>]) {
    broker.connect().publish_batch("t", bodies);
}

/// Starts a broker with `bodies` queued in the channel `c` of the topic `t`.
pub fn start_broker_with(bodies: &[impl AsRef<[u8]>]) -> Broker {
    let broker = create_nsqd().start();
    broker.create_channel("t", "c");
    publish(&broker, bodies);
    broker
}

/// Waits until exactly `count` consumers of `channel` have a RDY count above 0.
pub fn wait_for_ready_consumers(broker: &Broker, channel: &str, count: usize) {
    wait_until("consumers to be ready", || {
        let stats = broker.fetch_channel_stats("t", channel);
        let clients = stats["clients"].as_array().into_iter().flatten();
        clients.filter(|client| client["ready_count"] != 0).count() == count
    });
}

/// Consumes every message in the channel `c` of `topic`, and returns the sorted bodies.
pub fn drain_channel(broker: &Broker, topic: &str) -> Vec<String> {
    consume_all(broker, topic, "c")
}

/// Consumes every message in `channel` of `topic`, and returns the sorted bodies.
pub fn consume_all(broker: &Broker, topic: &str, channel: &str) -> Vec<String> {
    let mut consumer = broker.connect().subscribe(topic, channel, 2500);
    let messages = consumer.consume(broker.count_unfinished(topic, channel) as usize);
    collect_sorted(messages.iter().map(|message| message.text()))
}

/// Collects `texts` in sorted order.
pub fn collect_sorted(texts: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    let mut texts: Vec<_> = texts.into_iter().map(|text| text.to_string()).collect();
    texts.sort();
    texts
}

/// Kills three consumers of the channel `c` while they work, then lets a fourth finish. Returns the
/// published bodies.
pub fn consume_with_kills(line: impl Fn(&Broker) -> String) -> BTreeSet<String> {
    let all = make_bodies(0..20_000);
    let broker = start_broker_with(&all);
    for _ in 0..3 {
        let before = broker.count_unfinished("t", "c");
        let _killed_when_dropped = start_command(&line(&broker));
        wait_until("progress", || broker.count_unfinished("t", "c") < before.max(1));
    }
    let _last = start_command(&line(&broker));
    broker.wait_until_finished("t", "c");
    all.into_iter().collect()
}

/// Reserves a loopback port without listening on it, so that connections to it are refused.
pub fn reserve_closed_port() -> (tokio::net::TcpSocket, std::net::SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

/// The values of `--mode` that send each message to one destination.
pub const BALANCING_MODES: [&str; 3] = ["round-robin", "hostpool", "epsilon-greedy"];
