//! Helpers that several test modules share.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nsq_broker_tests::{Broker, Client, Cluster, Frame, Message, Nsqd, wait_until, wire};
use nsq_catalog::{DeclaredTopic, Home};
use nsq_net::Role;
use nsq_settings::TopicSettings;
use rustix::process::Signal;
use serde_json::Value;

pub const SECOND: Duration = Duration::from_secs(1);
pub const HOUR: Duration = Duration::from_hours(1);

/// A 64 KiB segment size, so that a small backlog spans many segments.
pub const SMALL_SEGMENTS: &str = "--max-bytes-per-file=65536";

/// On a slow machine, handoff can take longer than the default drain timeout.
pub const LONG_DRAIN_TIMEOUT: &str = "--drain-timeout=25s";

/// Creates a command line for the binary under test: `$NSQD`, or else the one that Cargo built.
pub fn create_nsqd() -> Nsqd {
    Nsqd::new(std::env::var_os("NSQD").unwrap_or_else(|| env!("CARGO_BIN_EXE_nsqd").into()))
        // On a machine with two cores, the default would leave hubs' concurrency untested.
        .with_hub_flag("--threads=2")
}

/// Starts hubs that all replicate every shard, and waits until they are in sync. The topic `t` has
/// the channel `c`, and its home in shard 0.
pub fn start_cluster_with_home(
    nsqd: Nsqd,
    hub_count: u32,
    topic_settings: Option<TopicSettings>,
    channel_settings: Value,
) -> Cluster {
    let topic = DeclaredTopic {
        settings: topic_settings,
        channels: serde_json::from_value(serde_json::json!({ "c": channel_settings })).unwrap(),
        home: Some(Home { hub: 0, moving_from: None }),
        ..Default::default()
    };
    let cluster = Cluster::start_replicated(nsqd, hub_count, hub_count, "t", topic);
    cluster.wait_until_replicated();
    cluster
}

/// Generates `count` distinct bodies in sorted order. None is a substring of another.
pub fn generate_bodies(count: usize) -> Vec<String> {
    (0..count).map(|index| format!("message-{index:06}")).collect()
}

/// Like [`generate_bodies`], but pads each body to 1000 bytes.
pub fn generate_large_bodies(count: usize) -> Vec<String> {
    generate_bodies(count).into_iter().map(|body| format!("{body:.<1000}")).collect()
}

/// Publishes each body with its own PUB, on one new connection.
pub fn publish_each(broker: &Broker, topic: &str, bodies: &[impl AsRef<[u8]>]) {
    let mut producer = broker.connect();
    bodies.iter().for_each(|body| producer.publish(topic, body));
}

/// Publishes `bodies` until one is rejected, which must be with `E_PUB_FAILED`. Returns the
/// accepted bodies.
pub fn publish_until_rejected<'a>(
    producer: &mut Client,
    topic: &str,
    bodies: &'a [String],
) -> &'a [String] {
    for (accepted_count, body) in bodies.iter().enumerate() {
        let response = producer.call(wire::encode_command(&format!("PUB {topic}"), body));
        if response != Frame::Response("OK".into()) {
            assert_eq!(response.summary(), "E_PUB_FAILED");
            return &bodies[..accepted_count];
        }
    }
    bodies
}

/// Returns the bodies as text, sorted because NSQ guarantees no order.
pub fn collect_sorted_bodies(messages: &[Message]) -> Vec<String> {
    let mut bodies: Vec<_> = messages.iter().map(Message::text).collect();
    bodies.sort();
    bodies
}

/// Consumes a channel until it is empty, asserts that it contained exactly `bodies`, and returns
/// the messages.
#[track_caller]
pub fn assert_delivers(
    broker: &Broker,
    topic: &str,
    channel: &str,
    bodies: &[impl AsRef<str>],
) -> Vec<Message> {
    let mut expected: Vec<_> = bodies.iter().map(AsRef::as_ref).collect();
    expected.sort();
    let mut consumer = broker.connect().subscribe(topic, channel, 100);
    let messages = consumer.consume(expected.len());
    for (actual, expected) in collect_sorted_bodies(&messages).iter().zip(expected) {
        assert_eq!(actual, expected);
    }
    assert_eq!(consumer.round_trip(), []);
    broker.wait_until_finished(topic, channel);
    messages
}

/// Terminates `sidecar`, and disconnects its `consumer`, whose FINs it would wait for.
pub fn terminate_with_consumer(cluster: &Cluster, sidecar: &mut Broker, consumer: Client) {
    sidecar.send_signal(Signal::TERM);
    cluster.wait_for_report(sidecar, Role::Sidecar, |report| report.is_draining);
    drop(consumer);
    assert_eq!(sidecar.wait_for_exit().code(), Some(0));
}

/// An empty list of bodies, frames or names.
pub const EMPTY_LIST: &[&str] = &[];

/// Asserts that at least `delay` has elapsed since `start`. The tolerance of 10 ms covers timer
/// resolution and conversion between clocks.
#[track_caller]
pub fn assert_min_elapsed(start: Instant, delay: Duration) {
    let elapsed = start.elapsed();
    assert!(
        elapsed + Duration::from_millis(10) >= delay,
        "a delay of {delay:?} expired after {elapsed:?}"
    );
}

/// Waits until the JSON object from `fetch_stats` has every field of `expected`, with its value.
#[track_caller]
pub fn wait_for_fields(expected: Value, fetch_stats: impl Fn() -> Value) {
    let mut previous = Value::Null;
    wait_until(&expected.to_string(), || {
        let actual = fetch_stats();
        let is_match =
            expected.as_object().unwrap().iter().all(|(name, value)| actual[name] == *value);
        if !is_match && actual != previous {
            eprintln!("current value: {actual}");
        }
        previous = actual;
        is_match
    });
}

/// Returns the value of the first series in `/metrics` that has `name` and all of `labels`.
pub fn fetch_metric(broker: &Broker, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    let has_labels = |line: &&str| {
        labels.iter().all(|(key, value)| line.contains(&format!("{key}=\"{value}\"")))
    };
    let page = broker.http().get("/metrics").assert_ok().body;
    let line =
        page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name)).find(has_labels)?;
    Some(line.rsplit_once(' ')?.1.parse().unwrap())
}

/// Lists the files under `directory` recursively, sorted. Tolerates a running broker deleting some.
pub fn list_files(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = entries
        .flat_map(|path| if path.is_dir() { list_files(&path) } else { vec![path] })
        .collect();
    paths.sort();
    paths
}

/// Lists the files with `extension` in the broker's data directory.
pub fn list_files_with_extension(broker: &Broker, extension: &str) -> Vec<PathBuf> {
    let mut paths = list_files(&broker.data_directory());
    paths.retain(|file| file.extension().is_some_and(|actual| actual == extension));
    paths
}

/// Returns the total size of the files in the broker's data directory.
pub fn measure_stored_bytes(broker: &Broker) -> u64 {
    list_files(&broker.data_directory()).iter().flat_map(fs::metadata).map(|file| file.len()).sum()
}

/// Returns the first data file that contains `text`, and its offset in that file.
pub fn find_stored_text(broker: &Broker, text: &str) -> Option<(PathBuf, usize)> {
    list_files(&broker.data_directory()).into_iter().find_map(|file| {
        let offset = memchr::memmem::find(&fs::read(&file).ok()?, text.as_bytes())?;
        Some((file, offset))
    })
}

/// Asserts that the broker has not renamed any corrupt segment to `*.damaged`.
#[track_caller]
pub fn assert_no_quarantined_files(broker: &Broker) {
    assert_eq!(list_files_with_extension(broker, "damaged"), [] as [PathBuf; 0]);
}
