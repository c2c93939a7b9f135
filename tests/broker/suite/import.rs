//! Importing a data directory of Go nsqd.
//!
//! Go nsqd wrote `import/nsqd-data.tar.gz`. Its topic `orders` received `order-0` to `order-499`;
//! the channel `billing` has finished 200 of them, and the channel `audit` is paused. The topic
//! `lonely` has no channel, and contains `lonely-0` to `lonely-9`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

use nsq_broker_tests::{Broker, Cluster, wait_until, wire};
use nsq_settings::Acks;
use serde_json::json;

use crate::support::*;

const SAMPLE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/broker/suite/import/nsqd-data.tar.gz");

/// Writes the data of Go nsqd to `directory`.
pub fn unpack_sample(directory: &Path) {
    let tar_status = Command::new("tar").args(["xzf", SAMPLE, "-C"]).arg(directory).status();
    assert!(tar_status.unwrap().success());
}

fn format_bodies(prefix: &str, numbers: Range<u64>) -> Vec<String> {
    numbers.map(|number| format!("{prefix}-{number}")).collect()
}

fn read_go_files(directory: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let mut paths = list_files(directory);
    paths.retain(|file| file.extension().is_some_and(|extension| extension == "dat"));
    paths.into_iter().map(|file| (file.clone(), fs::read(file).unwrap())).collect()
}

/// Appends messages to the first file of a disk queue. Each message's id and timestamp equal its
/// number.
fn append_to_disk_queue(directory: &Path, queue: &str, numbers: Range<u64>) {
    let encode_message = |number: u64| {
        let after_timestamp = format!("\0\x02{number:016x}m-{number}");
        wire::encode_length_prefixed(&[&number.to_be_bytes(), after_timestamp.as_bytes()].concat())
    };
    let path = directory.join(format!("{queue}.diskqueue.000000.dat"));
    let mut file = File::options().create(true).append(true).open(path).unwrap();
    file.write_all(&numbers.flat_map(encode_message).collect::<Vec<_>>()).unwrap();
}

/// Writes an `nsqd.dat` that lists the topic `t` with the channels `a` and `b`.
fn write_metadata(directory: &Path, is_paused: bool) {
    let channels = json!([{ "name": "a" }, { "name": "b" }]);
    let topics = json!({ "topics": [{ "name": "t", "paused": is_paused, "channels": channels }] });
    fs::write(directory.join("nsqd.dat"), topics.to_string()).unwrap();
}

fn fetch_depth(broker: &Broker, topic: &str, channel: &str) -> Option<u64> {
    broker.fetch_channel_stats(topic, channel)["depth"].as_u64()
}

#[test]
fn topics_channels_pause_states_and_messages_are_imported_once() {
    let mut originals = Vec::new();
    let mut broker = create_nsqd().start_with_data(|directory| {
        unpack_sample(directory);
        originals = read_go_files(directory);
    });
    broker.restart();
    wait_for_fields(json!({ "depth": 500, "paused": true }), || {
        broker.fetch_channel_stats("orders", "audit")
    });
    wait_for_fields(json!({ "depth": 10, "channels": [] }), || broker.fetch_topic_stats("lonely"));
    broker.post_admin_request("/channel/unpause?topic=orders&channel=audit");
    let audited = assert_delivers(&broker, "orders", "audit", &format_bodies("order", 0..500));
    let billed = broker.connect().subscribe("orders", "billing", 100).consume(300);
    assert!(billed.iter().all(|message| audited.iter().any(|copy| copy.id == message.id)));
    assert_eq!(BTreeSet::from_iter(collect_sorted_bodies(&billed)).len(), 300);
    broker.wait_until_finished("orders", "billing");
    assert_delivers(&broker, "lonely", "c", &format_bodies("lonely", 0..10));

    broker.post_admin_request("/topic/delete?topic=lonely");
    broker.terminate();
    broker.restart();
    wait_for_fields(json!({ "depth": 0, "paused": false }), || {
        broker.fetch_channel_stats("orders", "audit")
    });
    assert_eq!(fetch_depth(&broker, "orders", "billing"), Some(0));
    assert!(broker.fetch_topic_stats("lonely").is_null());
    assert!(read_go_files(&broker.data_directory()) == originals, "Go nsqd's files have changed");
}

#[test]
fn import_preserves_id_timestamp_and_attempts() {
    let broker = create_nsqd().start_with_data(|directory| {
        write_metadata(directory, false);
        append_to_disk_queue(directory, "t:a", 77..78);
    });
    let message = &assert_delivers(&broker, "t", "a", &["m-77"])[0];
    assert_eq!((&*message.id, message.timestamp_ns, message.attempts), ("000000000000004d", 77, 3));
    assert_eq!(fetch_depth(&broker, "t", "b"), Some(0));
}

#[test]
fn topic_backlog_fans_out_to_every_channel_when_unpaused() {
    for is_paused in [false, true] {
        let broker = create_nsqd().start_with_data(|directory| {
            write_metadata(directory, is_paused);
            append_to_disk_queue(directory, "t:a", 0..5);
            append_to_disk_queue(directory, "t", 5..10);
        });
        assert_eq!(fetch_depth(&broker, "t", "a"), Some(if is_paused { 5 } else { 10 }));
        broker.post_admin_request("/topic/unpause?topic=t");
        assert_delivers(&broker, "t", "a", &format_bodies("m", 0..10));
        assert_delivers(&broker, "t", "b", &format_bodies("m", 5..10));
    }
}

#[test]
fn repeatedly_killed_import_stores_each_message_once() {
    const MESSAGE_COUNT: u64 = 30_000;
    let mut broker = create_nsqd().spawn_with_data(|directory| {
        write_metadata(directory, false);
        append_to_disk_queue(directory, "t:a", 0..MESSAGE_COUNT);
        append_to_disk_queue(directory, "t:b", 0..MESSAGE_COUNT);
    });
    let measure_log_bytes = |broker: &Broker| -> u64 {
        let topics = list_files(&broker.data_directory().join("topics"));
        topics.iter().flat_map(fs::metadata).map(|file| file.len()).sum()
    };
    for step in 1..=5 {
        wait_until("the import to make progress", || {
            measure_log_bytes(&broker) > step * 10 * MESSAGE_COUNT
        });
        broker.respawn();
    }
    broker.restart();
    assert_delivers(&broker, "t", "a", &format_bodies("m", 0..MESSAGE_COUNT));
    assert_delivers(&broker, "t", "b", &format_bodies("m", 0..MESSAGE_COUNT));
}

#[test]
fn messages_appended_after_an_import_are_imported_at_restart() {
    let mut broker = create_nsqd().start_with_data(|directory| {
        write_metadata(directory, false);
        append_to_disk_queue(directory, "t:a", 0..5);
        append_to_disk_queue(directory, "t:b", 0..5);
    });
    broker.terminate();
    append_to_disk_queue(&broker.data_directory(), "t:a", 5..10);
    fs::remove_file(broker.data_directory().join("t:b.diskqueue.000000.dat")).unwrap();
    append_to_disk_queue(&broker.data_directory(), "t:b", 10..20);
    append_to_disk_queue(&broker.data_directory(), "unlisted", 20..21);
    broker.restart();
    assert_delivers(&broker, "t", "a", &format_bodies("m", 0..10));
    assert_delivers(
        &broker,
        "t",
        "b",
        &[format_bodies("m", 0..5), format_bodies("m", 10..20)].concat(),
    );
    assert_delivers(&broker, "unlisted", "c", &["m-20"]);
}

#[test]
fn corruption_is_logged_and_loses_only_the_rest_of_its_file() {
    let broker = create_nsqd().start_with_data(|directory| {
        write_metadata(directory, false);
        let get_path = |number| directory.join(format!("t:a.diskqueue.00000{number}.dat"));
        append_to_disk_queue(directory, "t:a", 5..10);
        fs::rename(get_path(0), get_path(2)).unwrap();
        append_to_disk_queue(directory, "t:a", 0..5);
        File::options().append(true).open(get_path(0)).unwrap().write_all(&[0x7f; 100]).unwrap();
    });
    assert_delivers(&broker, "t", "a", &format_bodies("m", 0..10));
    assert!(
        broker.read_log().contains("t:a.diskqueue.000000.dat is corrupt"),
        "{}",
        broker.read_log()
    );
}

#[test]
fn failed_import_aborts_startup_and_reports_the_cause() {
    let directory = tempfile::tempdir().unwrap();
    write_metadata(directory.path(), false);
    append_to_disk_queue(directory.path(), "t:a", 0..100_000);
    let go_nsqd_lock = File::open(directory.path()).unwrap();
    go_nsqd_lock.lock().unwrap();
    assert!(
        create_nsqd()
            .expect_startup_failure(directory.path())
            .contains("the directory is locked by a running Go nsqd")
    );
    go_nsqd_lock.unlock().unwrap();
    let log =
        create_nsqd().with_flag("--max-disk-bytes=1MiB").expect_startup_failure(directory.path());
    assert!(log.contains("t:a: disk full"), "{log}");
    fs::write(directory.path().join("nsqd.dat"), "{").unwrap();
    assert!(create_nsqd().expect_startup_failure(directory.path()).contains("nsqd.dat is corrupt"));
}

#[test]
fn hub_passes_imported_messages_on_to_its_shard() {
    let mut cluster = Cluster::start(create_nsqd(), 1, "t", &["c"], Acks::Hub);
    let hub = &mut cluster.hubs[0];
    hub.terminate();
    unpack_sample(&hub.data_directory());
    hub.restart();
    wait_until("the hub to be ready", || hub.http().get("/ready").status == 200);
    wait_for_fields(json!({ "depth": 500, "paused": true }), || {
        hub.fetch_channel_stats("orders", "audit")
    });
    hub.post_admin_request("/channel/unpause?topic=orders&channel=audit");
    assert_delivers(hub, "orders", "audit", &format_bodies("order", 0..500));
}
