//! Data files that were truncated, modified or deleted while the broker was stopped.

use std::fs;
use std::path::Path;

use nsq_broker_tests::{Broker, wait_until};

use crate::support::*;

/// Returns a stopped broker and the bodies in its channel. They span several segments, with one
/// record each.
fn create_stopped_broker() -> (Broker, Vec<String>) {
    let mut broker = create_nsqd().with_flag(SMALL_SEGMENTS).start();
    broker.create_channel("t", "c");
    let bodies = generate_large_bodies(300);
    publish_each(&broker, "t", &bodies);
    broker.terminate();
    (broker, bodies)
}

fn modify_file(file: &Path, modify: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    modify(&mut bytes);
    fs::write(file, bytes).unwrap();
}

/// Modifies the file that contains `body`. `modify` receives the contents and the offset of `body`.
fn modify_file_at_body(broker: &Broker, body: &str, modify: impl FnOnce(&mut Vec<u8>, usize)) {
    let (file, offset) = find_stored_text(broker, body).unwrap();
    modify_file(&file, |bytes| modify(bytes, offset));
}

/// Restarts the broker, and asserts that it delivers all `bodies` except the `lost` ones, which it
/// must count and log.
fn assert_delivers_all_except(broker: &mut Broker, bodies: &[String], lost: &[String]) {
    broker.restart();
    let mut expected: Vec<_> = bodies.iter().filter(|body| !lost.contains(body)).cloned().collect();
    expected.push("new".into());
    publish_each(broker, "t", &["new"]);
    assert_delivers(broker, "t", "c", &expected);
    let lost_count =
        fetch_metric(broker, "nsq_channel_lost_total", &[("topic", "t"), ("channel", "c")]);
    assert_eq!(lost_count, Some(lost.len() as f64));
    let log = broker.read_log();
    assert!(
        log.contains("WARN") || log.contains("ERROR"),
        "no warning or error was logged:\n{log}"
    );
}

/// Asserts that the segment containing `adjacent_body` is renamed to `*.damaged`. That happens only
/// after its messages are finished.
fn assert_segment_quarantined(broker: &Broker, adjacent_body: &str) {
    wait_until("the corrupt segment to be quarantined", || {
        !list_files_with_extension(broker, "damaged").is_empty()
    });
    let (file, _) = find_stored_text(broker, adjacent_body)
        .expect("the quarantined segment lost its valid records");
    assert_eq!(list_files_with_extension(broker, "damaged"), [file]);
}

#[test]
fn corrupt_body_loses_only_its_record() {
    let (mut broker, bodies) = create_stopped_broker();
    modify_file_at_body(&broker, &bodies[100], |bytes, offset| bytes[offset + 500] ^= 1);
    assert_delivers_all_except(&mut broker, &bodies, &bodies[100..101]);
    assert_segment_quarantined(&broker, &bodies[101]);
}

#[test]
fn corrupt_header_loses_only_its_record() {
    for fill_byte in [0x00, 0x7f, 0xff] {
        let (mut broker, bodies) = create_stopped_broker();
        // The bytes between two bodies are the headers of the second.
        let (_, previous_offset) = find_stored_text(&broker, &bodies[9]).unwrap();
        modify_file_at_body(&broker, &bodies[10], |bytes, offset| {
            bytes[previous_offset + bodies[9].len()..offset].fill(fill_byte)
        });
        assert_delivers_all_except(&mut broker, &bodies, &bodies[10..11]);
        assert_segment_quarantined(&broker, &bodies[11]);
    }
}

#[test]
fn corruption_in_the_last_segment_preserves_later_records() {
    let (mut broker, bodies) = create_stopped_broker();
    modify_file_at_body(&broker, &bodies[297], |bytes, offset| bytes[offset + 500] ^= 1);
    assert_delivers_all_except(&mut broker, &bodies, &bodies[297..298]);
}

fn assert_recovers_from_segment_loss(corrupt_segment: impl Fn(&Path)) {
    let (mut broker, bodies) = create_stopped_broker();
    corrupt_segment(&find_stored_text(&broker, &bodies[100]).unwrap().0);
    let lost: Vec<_> =
        bodies.iter().filter(|body| find_stored_text(&broker, body).is_none()).cloned().collect();
    assert!((1..100).contains(&lost.len()));
    assert_delivers_all_except(&mut broker, &bodies, &lost);
}

#[test]
fn missing_segment_loses_only_its_records() {
    assert_recovers_from_segment_loss(|segment| fs::remove_file(segment).unwrap());
}

#[test]
fn truncated_segment_loses_only_its_tail() {
    assert_recovers_from_segment_loss(|segment| {
        modify_file(segment, |bytes| bytes.truncate(20_000))
    });
}

#[test]
fn torn_write_at_the_end_of_the_log_is_repaired() {
    // Truncates in the last record's header, at the start of its body, and one byte before its end.
    for body_offset in [-20, 0, 999] {
        let mut broker = create_nsqd().start();
        broker.create_channel("t", "c");
        let mut bodies = generate_large_bodies(10);
        publish_each(&broker, "t", &bodies);
        broker.kill();
        modify_file_at_body(&broker, &bodies[9], |bytes, offset| {
            bytes.truncate(offset.strict_add_signed(body_offset))
        });

        // A message written after the repair must also survive SIGKILL.
        broker.restart();
        bodies[9] = "new".into();
        publish_each(&broker, "t", &bodies[9..]);
        broker.restart();
        assert_delivers(&broker, "t", "c", &bodies);
    }
}

#[test]
fn garbage_after_the_last_record_is_ignored() {
    for fill_byte in [0x00, 0xff] {
        let (mut broker, mut bodies) = create_stopped_broker();
        modify_file_at_body(&broker, &bodies[299], |bytes, _| bytes.extend([fill_byte; 4096]));
        broker.restart();
        bodies.push("new".into());
        publish_each(&broker, "t", &["new"]);
        broker.restart();
        assert_delivers(&broker, "t", "c", &bodies);
    }
}

#[test]
fn corrupt_checkpoints_lose_no_message() {
    let (mut broker, bodies) = create_stopped_broker();
    let checkpoints = list_files_with_extension(&broker, "state");
    assert!(!checkpoints.is_empty());
    checkpoints.iter().for_each(|file| modify_file(file, |bytes| bytes.fill(0x55)));
    broker.restart();
    assert_delivers(&broker, "t", "c", &bodies);
}
