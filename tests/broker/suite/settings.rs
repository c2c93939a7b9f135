//! The settings of topics and channels, on a standalone broker that reads them from manifests.

mod attempts;
mod browsing;
mod dead_letters;
mod deduplication;
mod edits;
mod filters;
mod findings;
mod flow_limits;
mod limits;
mod manifests;
mod ordering;
mod priority;
mod retention;
mod retry;

use std::fs;
use std::ops::{Deref, DerefMut};

use nsq_broker_tests::{Broker, Client, Cluster, Message, Nsqd, Response, wait_until};
use nsq_catalog::DeclaredTopic;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::*;

/// Formats one YAML document of `kind`, with `spec` as the contents of a flow mapping.
fn format_manifest(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: kube-nsq.dev/v1alpha1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n"
    )
}

/// Formats the manifests of the topic `t` with `settings`, and of its `channels`, given as (name,
/// settings).
fn format_topic_manifests(settings: &str, channels: &[(&str, &str)]) -> String {
    let channel = |(name, spec): &(&str, &str)| {
        format_manifest("Channel", name, &format!("topic: t, {spec}"))
    };
    format_manifest("Topic", "t", &format!("cluster: main, {settings}"))
        + &channels.iter().map(channel).collect::<String>()
}

fn create_standalone_nsqd() -> Nsqd {
    create_nsqd()
        .with_flag("--standalone")
        .with_flag("--lookup-address=127.0.0.1:0")
        .with_flag("--ui-address=127.0.0.1:0")
}

/// Starts hubs with the topic `t` and its channel `c`.
fn start_cluster(hub_count: u32, topic_settings: Value, channel_settings: Value) -> Cluster {
    let declared_topic = DeclaredTopic {
        settings: serde_json::from_value(topic_settings).unwrap(),
        channels: serde_json::from_value(json!({ "c": channel_settings })).unwrap(),
        ..Default::default()
    };
    Cluster::start_with_topic(
        create_nsqd().with_flag(LONG_DRAIN_TIMEOUT),
        hub_count,
        "t",
        declared_topic,
    )
}

/// Generates a JSON body for each `n` in `numbers`, whose `key` is `n` modulo `key_count`.
fn generate_keyed_bodies(numbers: std::ops::Range<u64>, key_count: u64) -> Vec<String> {
    numbers.map(|n| json!({ "key": n % key_count, "n": n }).to_string()).collect()
}

fn parse_sequence_number(message: &Message) -> u64 {
    serde_json::from_slice::<Value>(&message.body).unwrap()["n"].as_u64().unwrap()
}

fn collect_bodies(messages: &[Message]) -> Vec<String> {
    messages.iter().map(Message::text).collect()
}

/// A standalone broker and the file that its `--manifests` flag names.
struct ManifestBroker {
    broker: Broker,
    file: NamedTempFile,
}

impl ManifestBroker {
    fn start(manifests: impl AsRef<[u8]>) -> Self {
        Self::start_with(create_standalone_nsqd(), manifests)
    }

    fn start_with(nsqd: Nsqd, manifests: impl AsRef<[u8]>) -> Self {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, manifests).unwrap();
        Self {
            broker: nsqd.with_flag(format!("--manifests={}", file.path().display())).start(),
            file,
        }
    }

    #[track_caller]
    fn apply_manifests(&self, manifests: &str) {
        self.reload_manifests(manifests, "applied the manifests");
    }

    /// Replaces the manifests, sends SIGHUP, and waits for a new `expected_log_line`.
    #[track_caller]
    fn reload_manifests(&self, manifests: &str, expected_log_line: &str) {
        let count_before = self.read_log().matches(expected_log_line).count();
        fs::write(&self.file, manifests).unwrap();
        self.send_signal(Signal::HUP);
        wait_until(expected_log_line, || {
            self.read_log().matches(expected_log_line).count() > count_before
        });
    }

    fn publish(&self, bodies: &[impl AsRef<[u8]>]) {
        self.connect().publish_batch("t", bodies);
    }

    fn subscribe(&self, channel: &str, ready_count: u32) -> Client {
        self.connect().subscribe("t", channel, ready_count)
    }

    /// Waits until the metric `name` of the topic `t`, or of its channel `c`, equals `value`.
    #[track_caller]
    fn wait_for_metric(&self, name: &str, value: u32) {
        let labels = [("topic", "t"), ("channel", "c")];
        let labels = &labels[..if name.starts_with("nsq_channel") { 2 } else { 1 }];
        wait_for_fields(
            json!({ name: f64::from(value) }),
            || json!({ name: fetch_metric(self, name, labels) }),
        );
    }

    fn fetch_page(&self, query: &str) -> Response {
        self.http().get(&format!("/messages?{query}"))
    }

    /// Returns the results of `/messages` for `query`, from all pages.
    #[track_caller]
    fn browse(&self, query: &str) -> Vec<Value> {
        let (mut messages, mut cursor) = (Vec::new(), String::new());
        loop {
            let page = self.fetch_page(&format!("{query}{cursor}")).assert_ok().json();
            messages.extend_from_slice(page["messages"].as_array().unwrap());
            let Some(next) = page["next"].as_str() else { return messages };
            cursor = format!("&cursor={next}");
        }
    }

    #[track_caller]
    fn browse_bodies(&self, query: &str) -> Vec<String> {
        self.browse(query)
            .iter()
            .map(|message| message["body"].as_str().unwrap().to_owned())
            .collect()
    }
}

impl Deref for ManifestBroker {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

impl DerefMut for ManifestBroker {
    fn deref_mut(&mut self) -> &mut Broker {
        &mut self.broker
    }
}
