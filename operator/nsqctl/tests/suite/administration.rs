//! The administrative commands, and `nsq_stat`.

use std::time::Duration;

use nsq_broker_tests::Cluster;
use nsq_settings::Acks;
use serde_json::Value;

use crate::support::*;

fn run_nsqctl(broker: &Broker, line: &str) -> NsqctlProcess {
    start_command(&format!("nsqctl {line} --nsqd-http-address {}", broker.address("HTTP")))
}

fn parse_json(text: String) -> Value {
    serde_json::from_str(&text).unwrap()
}

#[test]
fn status_prints_the_depth_of_each_priority() {
    let example =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/examples/settings/priority.yaml");
    let broker = create_nsqd().with_flag(format!("--manifests={example}")).start();
    broker.connect().publish_batch("texts", &["{}", r#"{"priority":9}"#, "{}"]);
    let output = run_nsqctl(&broker, "status").wait_for_output();
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.ends_with("PRIORITY DEPTH texts sender 9 1 texts sender 0 2"), "{output}");
}

#[test]
fn status_top_and_stat_print_channel_stats() {
    let broker = start_broker_with(&make_bodies(0..7));
    let words = |text: String| text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words(run_nsqctl(&broker, "status").wait_for_output()).ends_with("t c 7 0 0 0 active"));
    assert!(
        words(run_nsqctl(&broker, "top --count 1").wait_for_output())
            .ends_with("t c 0 0 7 0 0 0 active")
    );
    let flags = format!("-count 1 -interval 1ms -nsqd-http-address {}", broker.address("HTTP"));
    assert_eq!(
        start_command(&format!("nsq_stat -topic t -channel c {flags}"))
            .wait_for_output()
            .lines()
            .nth(2),
        Some(
            "      0       0 |       7       0       7     0     0 |       0       0            7       0"
        )
    );
    run_nsqctl(&broker, "status other").assert_exit_code(3);
}

#[test]
fn status_counts_a_handed_off_message_once() {
    let cluster = Cluster::start(create_nsqd(), 1, "t", &["c"], Acks::Local);
    let (sidecar, hub) = (cluster.start_linked_sidecar("app"), &cluster.hubs[0]);
    publish(&sidecar, &make_bodies(0..5));
    wait_until("the handoff", || {
        hub.count_unfinished("t", "c") == 5 && sidecar.count_unfinished("t", "c") == 0
    });
    let line = format!("status -o json --nsqd-http-address {}", sidecar.address("HTTP"));
    let channel =
        &parse_json(run_nsqctl(hub, &line).wait_for_output())["topics"]["t"]["channels"]["c"];
    assert_eq!([&channel["depth"], &channel["message_count"]], [5, 5]);
}

#[test]
fn destructive_commands_report_message_count_and_require_confirmation() {
    let broker = start_broker_with(&make_bodies(0..7));
    for line in ["empty t c", "delete t c", "delete t"] {
        assert!(
            run_nsqctl(&broker, line)
                .assert_exit_code(4)
                .read_stderr()
                .contains("discards 7 messages")
        );
    }
    assert_eq!(broker.count_unfinished("t", "c"), 7);
    run_nsqctl(&broker, "empty t c --yes").assert_exit_code(0);
    assert_eq!(broker.count_unfinished("t", "c"), 0);
    run_nsqctl(&broker, "delete t -y").assert_exit_code(0);
    run_nsqctl(&broker, "pause t").assert_exit_code(3);
}

#[test]
fn can_i_on_a_standalone_broker_says_that_it_needs_a_cluster() {
    let broker = create_standalone_nsqd().start();
    let line = format!("nsqctl can-i publish t {}", format_lookup_flag(&broker));
    let error = start_command(&line).assert_exit_code(1).read_stderr();
    assert!(error.contains("can-i requires the discovery of a kube-nsq cluster"), "{error}");
}

#[test]
fn doctor_reports_each_problem_until_it_is_fixed() {
    let broker = create_standalone_nsqd().start();
    let run = |line: &str| start_command(&format!("nsqctl {line} {}", format_lookup_flag(&broker)));
    let finding = || {
        parse_json(run("doctor -o json").assert_exit_code(5).read_stdout())["findings"][0]["code"]
            .take()
    };
    publish(&broker, &["a"]);
    assert_eq!(finding(), "NoChannel");
    broker.create_channel("t", "c");
    assert_eq!(finding(), "NoConsumer");
    let mut consumer = broker.connect().subscribe("t", "c", 0);
    assert_eq!(finding(), "ConsumersNotReady");
    consumer.send_ready(1);
    consumer.consume(1);
    for (subject, code) in [("t", "TopicPaused"), ("t c", "ChannelPaused")] {
        run(&format!("pause {subject}")).assert_exit_code(0);
        assert_eq!(finding(), code);
        run(&format!("unpause {subject}")).assert_exit_code(0);
    }
    run("doctor").assert_exit_code(0);
}

#[test]
fn doctor_of_a_topic_notes_its_empty_channel_and_ignores_other_topics() {
    let broker = start_broker_with(&["a"]);
    broker.create_channel("idle", "c");
    let output = run_nsqctl(&broker, "doctor idle").wait_for_output();
    assert!(
        output.contains("Note: NoConsumer: the channel idle/c") && !output.contains(" t/c"),
        "{output}"
    );
    assert!(
        run_nsqctl(&broker, "doctor absent")
            .assert_exit_code(5)
            .read_stdout()
            .starts_with("NoTopic")
    );
}

#[test]
fn status_shows_a_paused_topic_with_a_command_that_unpauses_it() {
    let broker = create_nsqd().start();
    broker.create_channel("-t", "c");
    broker.post_admin_request("/topic/pause?topic=-t");
    broker.connect().publish_batch("-t", &make_bodies(0..7));
    let output = run_nsqctl(&broker, "status").wait_for_output();
    assert!(
        output.contains("paused, and holds 7 messages") && output.ends_with("topic-paused\n"),
        "{output}"
    );
    let command = output.lines().find_map(|line| line.strip_prefix("  Command: ")).unwrap();
    start_command(command).assert_exit_code(0);
    assert_eq!(broker.count_unfinished("-t", "c"), 7);
}

#[test]
fn doctor_falls_back_to_the_statistics_of_a_cluster_without_discovery() {
    let cluster = Cluster::start(create_nsqd(), 1, "t", &["c"], Acks::Local);
    let hub = &cluster.hubs[0];
    publish(hub, &["a"]);
    let _consumer = hub.connect().subscribe("t", "c", 0);
    let output = run_nsqctl(hub, "doctor").assert_exit_code(5).read_stdout();
    assert!(output.starts_with("ConsumersNotReady: the channel t/c"), "{output}");
}

#[test]
fn doctor_names_each_of_several_lone_brokers() {
    let (broker, other) = (start_broker_with(&["a"]), create_nsqd().start());
    let line = format!("doctor t --nsqd-http-address {}", other.address("HTTP"));
    let output = run_nsqctl(&broker, &line).assert_exit_code(5).read_stdout();
    let expected = format!("NoConsumer: at {}, the channel t/c", broker.address("HTTP"));
    assert!(output.starts_with(&expected) && !output.contains("NoTopic"), "{output}");
}

#[test]
fn limit_and_delay_are_notes_and_not_problems() {
    let manifests = tempfile::NamedTempFile::new().unwrap();
    let header = "---\napiVersion: kube-nsq.dev/v1alpha1";
    let text = format!(
        "{header}\nkind: Topic\nmetadata: {{name: t}}\nspec: {{cluster: main}}\n\
         {header}\nkind: Channel\nmetadata: {{name: c}}\nspec: {{topic: t, maxInFlight: 1}}\n"
    );
    std::fs::write(&manifests, text).unwrap();
    let broker =
        create_nsqd().with_flag(format!("--manifests={}", manifests.path().display())).start();
    publish(&broker, &["a", "b"]);
    broker.connect().publish_deferred("t", Duration::from_mins(30), "c");
    let mut consumer = broker.connect().subscribe("t", "c", 10);
    consumer.read_message();

    assert!(run_nsqctl(&broker, "status").wait_for_output().contains("in-flight-limited"));
    let output = parse_json(run_nsqctl(&broker, "doctor -o json").wait_for_output());
    let codes = [0, 1].map(|index| output["notes"][index]["code"].clone());
    assert_eq!(codes, ["InFlightLimited", "MessagesDeferred"]);
}

#[test]
fn peek_searches_across_pages_and_consumes_nothing() {
    let broker = start_broker_with(&make_bodies(0..2500));
    publish(&broker, &[r#"{"k":"a&b"}"#, "bell\x07"]);
    let peek = |flags: &str| run_nsqctl(&broker, &format!("peek t c {flags}")).wait_for_output();
    assert_eq!(
        collect_sorted(peek("--matches ^body --limit 0 --bodies").lines()),
        make_bodies(0..2500)
    );
    assert_eq!(
        parse_json(peek("--key /k --equals a&b --from 1h -o json"))["body"],
        r#"{"k":"a&b"}"#
    );
    assert!(peek("--matches bell").ends_with("Z  bell\\u{7}\n"));
    assert_eq!(broker.fetch_channel_stats("t", "c")["depth"], 2502);
    run_nsqctl(&broker, "peek t --matches (").assert_exit_code(2);
}

#[test]
fn peek_lists_the_newest_messages_first() {
    let broker = create_standalone_nsqd().start();
    publish(&broker, &["a", "b", "c"]);
    let output = run_nsqctl(&broker, "peek t --newest-first --limit 2 --bodies").wait_for_output();
    assert_eq!(output, "c\nb\n");
}

#[test]
fn redrive_and_rewind_redeliver_messages() {
    let manifests = tempfile::NamedTempFile::new().unwrap();
    let head = "---\napiVersion: kube-nsq.dev/v1alpha1\nkind:";
    let resources = format!(
        "{head} Topic\nmetadata: {{name: t}}\nspec: {{cluster: main, retention: {{maxAge: 1h}}}}\n\
         {head} Channel\nmetadata: {{name: c}}\nspec: {{topic: t, deadLetter: {{maxAttempts: 1}}}}\n"
    );
    std::fs::write(&manifests, resources).unwrap();
    let broker = create_standalone_nsqd()
        .with_flag(format!("--manifests={}", manifests.path().display()))
        .start();
    publish(&broker, &["a"]);
    let mut consumer = broker.connect().subscribe("t", "c", 1);
    let message = consumer.read_message();
    consumer.requeue(&message, Duration::ZERO);
    broker.wait_until_finished("t", "c");

    let output =
        run_nsqctl(&broker, &format!("peek t.c.dead --id {}", message.id)).wait_for_output();
    assert!(output.ends_with("(from t/c after 1 attempts) a\n"), "{output}");
    assert!(
        output.contains(&format!("(was {}: requeued, client 127.0.0.1", message.id)),
        "{output}"
    );
    for (origin, expected) in [("t/c", "a\n"), ("t/other", "")] {
        let line = format!("peek t.c.dead --origin {origin} --bodies");
        assert_eq!(run_nsqctl(&broker, &line).wait_for_output(), expected);
    }
    assert_eq!(
        parse_json(run_nsqctl(&broker, "redrive t c -o json").wait_for_output())["redriven"],
        1
    );
    assert_eq!(consumer.consume(1)[0].text(), "a");
    broker.wait_until_finished("t", "c");
    let output =
        run_nsqctl(&broker, "rewind t c --to 2500-01-01T00:00:00Z --yes").wait_for_output();
    assert_eq!(output, "the channel t/c has no message to replay since 2500-01-01T00:00:00Z\n");
    let output = run_nsqctl(&broker, "rewind t c --to 1h --yes").assert_exit_code(0).read_stderr();
    assert!(
        output.contains("delivers 1 message again. The topic retains 1 message, since"),
        "{output}"
    );
    let warning = run_nsqctl(&broker, "empty t").assert_exit_code(4).read_stderr();
    assert!(warning.contains("redrives: 1 retained message."), "{warning}");
    assert_eq!(consumer.consume(1)[0].text(), "a");
}

#[test]
fn message_commands_edit_the_selected_messages() {
    let broker = create_standalone_nsqd().start();
    broker.create_channel("t", "c");
    publish(&broker, &["a", "b"]);
    broker.connect().publish_deferred("t", Duration::from_secs(3600), "later");
    let output = run_nsqctl(&broker, "peek t c --state deferred").wait_for_output();
    assert!(output.contains("(deferred until 20") && output.ends_with("Z) later\n"), "{output}");

    for (command, exit_code, expected) in [
        ("message delete t c --yes", 2, "select the messages"),
        ("message delete t c --equals a", 4, "This will delete 1 message of t/c"),
        ("message delete t --id 0000000000000000", 3, "t has no such message"),
        ("message dead-letter t --equals a --yes", 2, "<CHANNEL>"),
        ("message dead-letter t c --equals a --yes", 2, "no deadLetter setting"),
    ] {
        let output = run_nsqctl(&broker, command).assert_exit_code(exit_code).read_stderr();
        assert!(output.contains(expected), "{command}: {output}");
    }
    let output = run_nsqctl(&broker, "message delete t c --equals a --yes").wait_for_output();
    assert_eq!(output, "deleted 1 message of t/c\n");
    let output =
        run_nsqctl(&broker, "message retry t --state deferred -y -o json").wait_for_output();
    assert_eq!(parse_json(output), serde_json::json!({ "retried": 1, "skipped": 0 }));
    let messages = broker.connect().subscribe("t", "c", 1).consume(2);
    assert_eq!([messages[0].text(), messages[1].text()], ["later", "b"]);
}

#[test]
fn bench_verifies_deliveries_and_deletes_its_topic() {
    let broker = create_nsqd().start();
    let bench = |flags| {
        parse_json(
            run_nsqctl(&broker, &format!("bench --duration 50ms -o json {flags}"))
                .wait_for_output(),
        )
    };
    for flags in
        ["--channels 2", "--channels 2 --batch 1 --size 300000 --pipeline 2 --client-opt snappy"]
    {
        let results = bench(flags);
        let published = results["published"].as_u64().unwrap();
        assert!(published > 0 && results["delivered"] == 2 * published, "{results}");
    }
    assert_eq!(bench("--latency")["messages"], 50);
    assert_eq!(
        parse_json(run_nsqctl(&broker, "status -o json").wait_for_output())["topics"],
        serde_json::json!({})
    );
}
