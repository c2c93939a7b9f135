//! One scenario, as a lone broker and a hub of each format stored it before SIGKILL.
//!
//! The topic `payments` deduplicates messages 0 to 7. Its paused channel `audit` has all of them,
//! and `ledger` has them in these states:
//!
//! | Message | State |
//! | --- | --- |
//! | 0 | Finished |
//! | 1 | A dead letter |
//! | 2 | Requeued with a delay of 100 years |
//! | 3 | In flight |
//! | 4 | Published with a delay of 100 years |
//! | 5, 6 | Backlog |
//! | 7 | Backlog, written after the last checkpoint |

use std::fs;
use std::path::Path;
use std::time::Duration;

use nsq_broker_tests::{Broker, Cluster, Message, Nsqd, wait_until};
use nsq_catalog::DeclaredTopic;
use serde_json::json;

use super::{browse_messages, consume_exactly, copy_files, get_fixture_path};
use crate::support::*;

const TOPIC: &str = "payments";
const LONG_DELAY: Duration = Duration::from_hours(100 * 365 * 24);

fn create_base_nsqd() -> Nsqd {
    create_nsqd().with_flag(format!("--max-req-timeout={}s", LONG_DELAY.as_secs()))
}

fn create_lone_nsqd() -> Nsqd {
    let manifests = get_fixture_path("payments.yaml");
    create_base_nsqd().with_flag(format!("--manifests={}", manifests.display()))
}

/// Returns what `payments.yaml` declares.
fn declare_topic() -> DeclaredTopic {
    let settings = json!({ "acks": "Local", "deduplicate": { "key": "/id", "window": "36500d" } });
    let channels = json!({ "ledger": { "deadLetter": { "maxAttempts": 2 } } });
    DeclaredTopic {
        settings: serde_json::from_value(settings).unwrap(),
        channels: serde_json::from_value(channels).unwrap(),
        ..Default::default()
    }
}

fn format_body(id: u32) -> String {
    json!({ "id": id }).to_string()
}

/// Runs the scenario, kills `broker`, and copies its data directory to `$FIXTURE_DIRECTORY`.
fn write_fixture(broker: &mut Broker) {
    broker.create_channel(TOPIC, "audit");
    broker.post_admin_request("/channel/pause?topic=payments&channel=audit");
    let (mut producer, mut consumer) =
        (broker.connect(), broker.connect().subscribe(TOPIC, "ledger", 1));
    for id in 0..4 {
        producer.publish(TOPIC, format_body(id));
        let message = consumer.read_message();
        match id {
            0 => consumer.finish(&message),
            1 => {
                consumer.requeue(&message, Duration::ZERO);
                consumer.read_message();
                consumer.requeue(&message, Duration::ZERO);
            }
            2 => consumer.requeue(&message, LONG_DELAY),
            _ => {}
        }
    }
    producer.publish_deferred(TOPIC, LONG_DELAY, format_body(4));
    producer.publish_batch(TOPIC, &[5, 6].map(format_body));
    wait_until("a dead letter", || !broker.fetch_topic_stats("payments.ledger.dead").is_null());
    // Several checkpoint intervals.
    std::thread::sleep(2 * SECOND);
    producer.publish(TOPIC, format_body(7));
    broker.kill();

    let destination = std::env::var("FIXTURE_DIRECTORY").expect("FIXTURE_DIRECTORY");
    fs::create_dir(&destination).expect("a fixture is never regenerated");
    copy_files(&broker.data_directory(), destination.as_ref());
}

#[test]
#[ignore = "writes a new fixture"]
fn write_lone_broker_fixture() {
    write_fixture(&mut create_lone_nsqd().start());
}

#[test]
#[ignore = "writes a new fixture"]
fn write_hub_fixture() {
    write_fixture(
        &mut Cluster::start_with_topic(create_base_nsqd(), 1, TOPIC, declare_topic()).hubs[0],
    );
}

/// Asserts that `channel` delivers the messages `due_ids`, and keeps `deferred_ids`. Returns the
/// attempt counts, in the order of `due_ids`.
#[track_caller]
fn assert_channel_contains(
    broker: &Broker,
    channel: &str,
    due_ids: &[u32],
    deferred_ids: &[u32],
) -> Vec<u16> {
    let format_bodies = |ids: &[u32]| ids.iter().copied().map(format_body).collect::<Vec<_>>();
    let mut messages = consume_exactly(broker, TOPIC, channel, due_ids.len());
    messages.sort_by_key(Message::text);
    assert_eq!(collect_sorted_bodies(&messages), format_bodies(due_ids));

    let counts = json!({ "depth": 0, "in_flight_count": 0, "deferred_count": deferred_ids.len() });
    wait_for_fields(counts, || broker.fetch_channel_stats(TOPIC, channel));
    let deferred = browse_messages(broker, &format!("topic=payments&channel={channel}"));
    let mut bodies: Vec<_> = deferred.iter().map(|entry| entry["body"].as_str().unwrap()).collect();
    bodies.sort_unstable();
    assert_eq!(bodies, format_bodies(deferred_ids));
    messages.iter().map(|message| message.attempts).collect()
}

/// `in_flight_attempts` is the next attempt count of the message that was in flight. The release of
/// format 1 stored that delivery as an attempt.
fn assert_contains_scenario(broker: &Broker, in_flight_attempts: u16) {
    assert_eq!(broker.fetch_channel_stats(TOPIC, "audit")["paused"], true);
    broker.post_admin_request("/channel/unpause?topic=payments&channel=audit");
    // Only the last is no duplicate.
    publish_each(broker, TOPIC, &Vec::from_iter((0..=8).map(format_body)));
    let attempts = assert_channel_contains(broker, "ledger", &[3, 5, 6, 7, 8], &[2, 4]);
    assert_eq!(attempts, [in_flight_attempts, 1, 1, 1, 1]);
    assert_channel_contains(broker, "audit", &[0, 1, 2, 3, 5, 6, 7, 8], &[4]);

    let [dead_letter] = browse_messages(broker, "topic=payments.ledger.dead").try_into().unwrap();
    assert_eq!(dead_letter["body"], format_body(1));
    assert_eq!(dead_letter["origin"]["attempts"], 2);
    assert_no_quarantined_files(broker);
}

fn read_format(broker: &Broker) -> String {
    fs::read_to_string(broker.data_directory().join("FORMAT")).unwrap()
}

#[test]
fn lone_broker_opens_format_1_and_raises_it_to_format_3() {
    let fixture = get_fixture_path("1/lone");
    let broker = create_lone_nsqd().start_with_data(|directory| copy_files(&fixture, directory));
    assert_contains_scenario(&broker, 2);
    assert_eq!(read_format(&broker), "kube-nsq 3\n");
}

/// Starts `hub_count` hubs that replicate every shard. Hub 0 has a copy of `fixture`.
fn start_hubs(fixture: &str, hub_count: u32) -> Cluster {
    let populate = |ordinal, directory: &Path| {
        if ordinal == 0 {
            copy_files(&get_fixture_path(fixture), directory);
        }
    };
    let (nsqd, topic) = (create_base_nsqd(), declare_topic());
    Cluster::start_with_data(nsqd, hub_count, hub_count, TOPIC, topic, populate)
}

#[test]
fn hub_migrates_format_1_without_loss() {
    let cluster = start_hubs("1/hub", 1);
    assert_contains_scenario(&cluster.hubs[0], 2);
    assert_eq!(read_format(&cluster.hubs[0]), "kube-nsq 2\n");
}

#[test]
fn migrated_state_survives_the_loss_of_its_volume() {
    let mut cluster = start_hubs("1/hub", 2);
    cluster.wait_until_replicated();
    cluster.hubs[0].wipe();
    cluster.discovery.wait_for_record(0, |record| record.leader == 1);
    cluster.hubs[0].restart();
    cluster.wait_until_replicated();
    assert_contains_scenario(&cluster.hubs[0], 2);
}

#[test]
fn lone_broker_rejects_a_migrated_directory_and_does_not_modify_it() {
    let mut cluster = start_hubs("1/hub", 1);
    cluster.hubs[0].kill();
    let directory = cluster.hubs[0].data_directory();
    let read_files = || -> Vec<_> {
        list_files(&directory).into_iter().map(|file| (fs::read(&file).unwrap(), file)).collect()
    };
    let old_files = read_files();
    let log = create_nsqd().expect_startup_failure(&directory);
    assert!(log.contains("belongs to a hub") && log.contains("kube-nsq 2"), "{log}");
    assert!(read_files() == old_files, "the data directory was modified");
}

#[test]
fn hub_opens_format_2() {
    let cluster = start_hubs("2/hub", 1);
    assert_contains_scenario(&cluster.hubs[0], 1);
    // A replica that had lost its stored state would have proposed a new record.
    assert!(cluster.discovery.get_records().is_empty());
}
