//! `to_nsq` and `nsq_to_nsq`.

use std::collections::BTreeSet;

use crate::support::*;

fn format_relay_command(from: &Broker, to: &Broker, flags: &str) -> String {
    let destination = format!("-destination-nsqd-tcp-address {}", to.address("TCP"));
    format!("nsq_to_nsq -topic t -channel c {} {destination} {flags}", format_tcp_flag(from))
}

fn start_destination(nsqd: Nsqd) -> Broker {
    let broker = nsqd.start();
    broker.create_channel("t", "c");
    broker
}

#[test]
fn publish_with_a_delay_defers_every_line() {
    let broker = start_destination(create_nsqd());
    let line = format!("to_nsq -topic t -delay 72h {}", format_tcp_flag(&broker));
    assert_eq!(start_command(&line).write_stdin("a\nb\n").wait_for_output(), "");
    assert_eq!(broker.fetch_channel_stats("t", "c")["deferred_count"], 2);
}

#[test]
fn to_nsq_publishes_every_line_to_every_broker() {
    let brokers = [start_destination(create_nsqd()), start_destination(create_nsqd())];
    let lines =
        [make_bodies(0..30_000), vec!["x".repeat(600_000), "y\r".into(), "z-last".into()]].concat();
    let line = format!(
        "to_nsq -topic t -delimiter ; {} {}",
        format_tcp_flag(&brokers[0]),
        format_tcp_flag(&brokers[1])
    );
    assert_eq!(
        start_command(&line).write_stdin(format!(";;{}", lines.join(";"))).wait_for_output(),
        ""
    );
    brokers.iter().for_each(|broker| assert!(drain_channel(broker, "t") == lines));
}

#[test]
fn publish_sends_each_message_argument() {
    let broker = start_destination(create_nsqd());
    let line =
        format!("nsqctl publish --topic t --message a --message b {}", format_tcp_flag(&broker));
    assert_eq!(start_command(&line).wait_for_output(), "");
    assert_eq!(drain_channel(&broker, "t"), ["a", "b"]);
}

#[test]
fn to_nsq_stops_at_a_rejected_line_and_reports_its_position() {
    let broker = start_destination(create_nsqd().with_flag("--max-msg-size=5"));
    let tool = start_command(&format!("to_nsq -topic t -rate 1000 {}", format_tcp_flag(&broker)));
    let output = tool.write_stdin("a\nb\ntoo long\nc\n").assert_exit_code(1).read_stderr();
    assert!(output.contains("after 2 messages") && output.contains("E_BAD_MESSAGE"), "{output}");
    assert_eq!(drain_channel(&broker, "t"), ["a", "b"]);
}

#[test]
fn relay_loses_no_messages_when_killed() {
    let to = start_destination(create_nsqd());
    let published = consume_with_kills(|from| format_relay_command(from, &to, ""));
    assert!(published == BTreeSet::from_iter(drain_channel(&to, "t")));
}

#[test]
fn relay_finishes_only_acknowledged_messages() {
    let (from, to) = (
        start_broker_with(&["a", "too long", "b"]),
        start_destination(create_nsqd().with_flag("--max-msg-size=5")),
    );
    let _tool =
        start_command(&format_relay_command(&from, &to, "-consumer-opt max_backoff_duration,0"));
    wait_until("the requeue", || {
        from.count_unfinished("t", "c") == 1
            && from.fetch_channel_stats("t", "c")["deferred_count"] == 1
    });
    assert_eq!(drain_channel(&to, "t"), ["a", "b"]);
}

#[test]
fn json_filter_preserves_large_numbers() {
    let from = start_broker_with(&[
        r#"{"id":9007199254740993,"z":"<é>","big":123456789012345678901234567890,"secret":1}"#,
        r#"{"id":"9007199254740993"}"#,
        r#"{"id":9007199254740992}"#,
        r#"{"other":1}"#,
        "not json",
    ]);
    let flags = "-destination-topic u -require-json-field id -require-json-value 9007199254740993 \
                 -whitelist-json-field z -whitelist-json-field big";
    let to = create_nsqd().start();
    to.create_channel("u", "c");
    let _tool = start_command(&format_relay_command(&from, &to, flags));
    from.wait_until_finished("t", "c");
    assert_eq!(
        drain_channel(&to, "u"),
        [r#"{"big":123456789012345678901234567890,"z":"<é>"}"#, "{}"]
    );
}

#[test]
fn relay_fails_over_without_requeueing_when_a_destination_is_down() {
    let (_socket, closed) = reserve_closed_port();
    for mode in BALANCING_MODES {
        let (from, to) =
            (start_broker_with(&make_bodies(0..200)), start_destination(create_nsqd()));
        let flags = format!("-mode {mode} -destination-nsqd-tcp-address {closed}");
        let _tool = start_command(&format_relay_command(&from, &to, &flags));
        from.wait_until_finished("t", "c");
        assert_eq!(from.fetch_channel_stats("t", "c")["requeue_count"], 0, "{mode}");
        assert_eq!(drain_channel(&to, "t"), make_bodies(0..200), "{mode}");
    }
}

#[test]
fn relay_in_mode_all_requeues_when_a_destination_is_down() {
    let (_socket, closed) = reserve_closed_port();
    let (from, to) = (start_broker_with(&["a"]), start_destination(create_nsqd()));
    let flags = format!("-mode all -destination-nsqd-tcp-address {closed}");
    let _tool = start_command(&format_relay_command(&from, &to, &flags));
    wait_until("the requeue", || from.fetch_channel_stats("t", "c")["deferred_count"] == 1);
    assert_eq!(drain_channel(&to, "t"), ["a"]);
}

#[test]
fn to_nsq_fails_and_names_a_destination_that_is_down() {
    let ((_socket, closed), broker) = (reserve_closed_port(), start_destination(create_nsqd()));
    let line = format!("to_nsq -topic t {} -nsqd-tcp-address {closed}", format_tcp_flag(&broker));
    let stderr = start_command(&line).assert_exit_code(1).read_stderr();
    assert!(stderr.contains(&format!("cannot connect to {closed}")), "{stderr}");
}

#[test]
fn publish_reads_text_files_and_to_nsq_preserves_bytes() {
    let text = "\u{feff}a\r\n\r\n \t\r\n b \r\n\u{feff}é\r\n";
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let raw_lines = collect_sorted(text.split_terminator('\n'));
    let broker = start_destination(create_nsqd());
    for (command, input, expected) in [
        ("nsqctl publish", text.as_bytes(), collect_sorted(["a", " b ", "é"])),
        ("nsqctl publish", &utf16, collect_sorted(["a", " b ", "é"])),
        ("nsqctl publish --delimiter ;", text.as_bytes(), collect_sorted([text])),
        ("nsqctl to_nsq", text.as_bytes(), raw_lines.clone()),
        ("to_nsq", text.as_bytes(), raw_lines),
    ] {
        start_command(&format!("{command} --topic t {}", format_tcp_flag(&broker)))
            .write_stdin(input)
            .assert_exit_code(0);
        assert_eq!(drain_channel(&broker, "t"), expected, "{command}");
        broker.wait_until_finished("t", "c");
    }
}
