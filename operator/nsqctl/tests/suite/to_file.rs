//! `nsq_to_file`.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;

use rustix::process::Signal;

use crate::support::*;

const TO_FILE: &str = "nsq_to_file -topic t -channel c -output-dir out";

#[test]
fn first_channel_receives_the_backlog_and_all_receive_new_messages() {
    let broker = create_standalone_nsqd().start();
    publish(&broker, &make_bodies(0..3));
    let tools = ["a", "b", "c"].map(|channel| {
        let flags = format!(
            "--topic=t --channel={channel} --output-dir=out {}",
            format_lookup_flag(&broker)
        );
        let tool = start_command(&format!("nsq_to_file {flags}"));
        wait_for_ready_consumers(&broker, channel, 1);
        tool
    });
    publish(&broker, &make_bodies(3..9));
    ["a", "b", "c"].iter().for_each(|channel| broker.wait_until_finished("t", channel));
    let written = tools.map(|tool| tool.interrupt().read_lines("out"));
    assert_eq!(written, [make_bodies(0..9), make_bodies(3..9), make_bodies(3..9)]);
}

#[test]
fn loses_no_messages_when_killed() {
    let directory = tempfile::tempdir().unwrap();
    let flags = format!("-output-dir {} -filename-format all", directory.path().display());
    // A partial line, as left by a kill during a write.
    fs::write(directory.path().join("all"), "torn").unwrap();
    let published =
        consume_with_kills(|broker| format!("{TO_FILE} {flags} {}", format_tcp_flag(broker)));
    let text = fs::read_to_string(directory.path().join("all")).unwrap();
    assert!(published.is_subset(&BTreeSet::from_iter(text.lines().map(String::from))));
}

#[test]
fn messages_stay_in_flight_until_the_fsync_at_shutdown() {
    let broker = start_broker_with(&make_bodies(0..5));
    let tool = start_command(&format!("{TO_FILE} -sync-interval 1h {}", format_tcp_flag(&broker)));
    wait_until("the write", || tool.read_lines("out") == make_bodies(0..5));
    assert_eq!(broker.fetch_channel_stats("t", "c")["in_flight_count"], 5);
    tool.interrupt();
    assert_eq!(broker.count_unfinished("t", "c"), 0);
}

#[test]
fn write_error_finishes_no_messages() {
    let broker = start_broker_with(&make_bodies(0..5));
    let flags = format!("-output-dir . -filename-format stdout/log {}", format_tcp_flag(&broker));
    assert!(
        start_command(&format!("{TO_FILE} {flags}"))
            .assert_exit_code(1)
            .read_stderr()
            .contains("stdout/log")
    );
    assert_eq!(broker.count_unfinished("t", "c"), 5);
}

#[test]
fn compressed_files_rotate_by_size_and_move_when_complete() {
    let broker = start_broker_with(&make_bodies(0..25));
    let flags = "-gzip -rotate-size 119 -work-dir work -host-identifier h -datetime-format v1%%";
    let tool = start_command(&format!("{TO_FILE} {flags} {}", format_tcp_flag(&broker)));
    broker.wait_until_finished("t", "c");
    assert_eq!((tool.read_files("out").len(), tool.read_files("work").len()), (2, 1));
    let tool = tool.interrupt();
    let mut text = String::new();
    for (revision, (name, bytes)) in tool.read_files("out").into_iter().enumerate() {
        assert_eq!(name, format!("t.h-00000{revision}.v1%.log.gz"));
        flate2::read::MultiGzDecoder::new(&bytes[..]).read_to_string(&mut text).unwrap();
    }
    assert_eq!(
        (collect_sorted(text.lines()), tool.read_files("work").len()),
        (make_bodies(0..25), 0)
    );
}

#[test]
fn rotates_on_interval_and_on_sighup() {
    for interval in ["50ms", "1h"] {
        let broker = start_broker_with(&["a"]);
        let flags = format!("-work-dir work -skip-empty-files -rotate-interval {interval}");
        let tool = start_command(&format!("{TO_FILE} {flags} {}", format_tcp_flag(&broker)));
        broker.wait_until_finished("t", "c");
        if interval == "1h" {
            tool.send_signal(Signal::HUP);
        }
        wait_until("the file to move", || tool.read_lines("out") == ["a"]);
    }
}

#[test]
fn pattern_discovers_topics_and_paths_stay_in_the_output_directory() {
    let broker = create_standalone_nsqd().start();
    let flags = r"-topic-pattern ^(t|\.\.)$ -topic-refresh 50ms -filename-format <TOPIC>/log";
    let tool = start_command(&format!(
        "nsq_to_file -output-dir out {flags} {}",
        format_lookup_flag(&broker)
    ));
    ["other", "t", ".."].iter().for_each(|topic| broker.connect().publish(topic, topic));
    wait_until("both", || {
        tool.read_lines("out/t") == ["t"] && tool.read_lines("out/%2E%2E") == [".."]
    });
    assert!(!tool.path("out/other").exists());
}
