//! Paused, orphaned and blocked queues, missing consumers and dead letters.

use nsq_peer::BlockedKey;

use crate::fixture::*;

fn create_blocked_cluster(since: u64, due_time: u64) -> Cluster {
    let blocked_key = BlockedKey {
        key: Some("customer\n42".to_owned()),
        message_id: 0xabc,
        timestamp: START - 200 * SECOND,
        since,
        attempts: 1,
        due_time: Some(due_time),
        waiting_count: 300,
        other_key_count: 0,
    };
    let (blocked_key, due_since) = (Some(Box::new(blocked_key)), Some(since));
    Cluster::with_channel(ChannelReport {
        blocked_key,
        due_since,
        ..create_channel("billing", 300)
    })
}

#[test]
fn blocked_key_is_named_with_its_message_and_age() {
    let mut cluster = create_blocked_cluster(START - 180 * SECOND, START + 60 * SECOND);
    let finding = get_only(&cluster.list_findings());
    assert_eq!(
        finding.problem,
        "the key \"customer\\n42\" of the channel orders/billing is blocked by the message \
         0000000000000abc, which is 3m 20s old and has had 1 failed attempt, with 300 messages \
         behind it; its next attempt is at 2030-01-01T00:01:00Z"
    );
    assert_eq!((finding.severity, finding.since), (Severity::Warning, Some(START - 180 * SECOND)));
    assert_eq!(
        finding.command.unwrap(),
        "nsqctl message delete orders billing --id 0000000000000abc"
    );

    cluster.declare_channel("orders", "billing", json!({ "deadLetter": {} }));
    let finding = get_only(cluster.diagnose_within(Scope::default()).findings());
    assert!(finding.problem.starts_with("a key of the channel"), "{finding:?}");
    assert!(finding.command.unwrap().starts_with("nsqctl message dead-letter "));
}

#[test]
fn short_retry_of_a_key_is_a_note() {
    let finding = get_only(&create_blocked_cluster(START - SECOND, START + SECOND).list_findings());
    assert_eq!((finding.code, finding.severity), (KeyBlocked, Severity::Note));
}

#[test]
fn paused_topic_is_reported_with_its_count_over_all_brokers() {
    let create_paused = |depth| {
        let topic = create_topic("orders", vec![create_channel("billing", 0)]);
        vec![TopicReport { paused: true, depth, ..topic }]
    };
    let mut cluster = Cluster::new(create_paused(3000));
    cluster.reports.push(create_hub(1, create_paused(2000)));
    cluster.record_sample();
    let finding = get_only(&cluster.list_findings());
    assert!(finding.problem.starts_with("the topic orders is paused, and holds 5000 messages"));
    assert_eq!((finding.severity, finding.since), (Severity::Warning, Some(START)));
    assert_eq!(finding.command.unwrap(), "nsqctl unpause orders");

    let declared = json!({ "settings": { "paused": true } });
    cluster.desired_state.topics.insert("orders".into(), serde_json::from_value(declared).unwrap());
    let finding = get_only(&cluster.list_findings());
    assert!(finding.fix.contains("spec.paused") && finding.command.is_none(), "{finding:?}");
}

#[test]
fn topic_backlog_is_explained_by_a_missing_channel_or_a_stalled_handoff() {
    for (channel, age_seconds, expected) in [
        (None, 1, Some(NoChannel)),
        (Some("tail#ephemeral"), 1, Some(NoChannel)),
        (Some("billing"), 1, None),
        (Some("billing"), 61, Some(HandoffStalled)),
    ] {
        let topic =
            create_topic("orders", Vec::from_iter(channel.map(|name| create_channel(name, 0))));
        let oldest = Some(START - age_seconds * SECOND);
        let cluster = Cluster::new(vec![TopicReport { depth: 5000, oldest, ..topic }]);
        assert_eq!(cluster.list_codes(), Vec::from_iter(expected));
        for finding in cluster.list_findings() {
            assert!(
                finding.is_problem() && finding.problem.contains("5000 messages"),
                "{finding:?}"
            );
            assert_eq!(finding.since, oldest);
        }
    }
}

#[test]
fn channel_without_a_consumer_is_a_note_while_it_is_empty() {
    for (depth, expected) in [(0, Severity::Note), (1, Severity::Error)] {
        let channel = ChannelReport { consumers: 0, ..create_channel("billing", depth) };
        let finding = get_only(&Cluster::with_channel(channel).list_findings());
        assert_eq!((finding.code, finding.severity), (NoConsumer, expected));
    }
}

#[test]
fn orphaned_or_paused_channel_has_no_finding_on_its_consumers() {
    for (orphaned, expected) in [(true, ChannelOrphaned), (false, ChannelPaused)] {
        let channel =
            ChannelReport { consumers: 0, orphaned, paused: true, ..create_channel("c", 9) };
        assert_eq!(Cluster::with_channel(channel).list_codes(), [expected]);
    }
}

#[test]
fn channels_that_share_a_dead_letter_topic_count_their_own() {
    let channels = [("audit", 2), ("billing", 5), ("mail", 0)];
    let reports = channels
        .map(|(name, dead_letters)| ChannelReport { dead_letters, ..create_channel(name, 0) });
    let target = TopicReport { depth: 7, ..create_topic("dead", Vec::new()) };
    let mut cluster = Cluster::new(vec![target, create_topic("orders", reports.into())]);
    for (name, _) in channels {
        cluster.declare_channel("orders", name, json!({ "deadLetter": { "topic": "dead" } }));
    }
    let findings = cluster.list_findings();
    assert_eq!(
        Vec::from_iter(findings.iter().map(|finding| &finding.problem)),
        [
            "the channel orders/audit has 2 dead letters in dead",
            "the channel orders/billing has 5 dead letters in dead"
        ]
    );
    assert_eq!(findings[0].command.as_deref(), Some("nsqctl redrive orders audit"));
}

#[test]
fn commands_keep_names_and_flags_as_single_words() {
    let channel = ChannelReport { paused: true, ..create_channel("c#ephemeral", 0) };
    let cluster = Cluster::new(vec![create_topic("--yes", vec![channel])]);
    let flags = ["--context".to_owned(), "$(reboot) 'x'".to_owned()];
    let diagnosis = cluster.diagnose_within(Scope::default()).with_nsqctl_flags(&flags);
    let command = get_only(diagnosis.findings()).command.unwrap();
    assert_eq!(
        shlex::split(&command).unwrap(),
        ["nsqctl", "unpause", "--context", "$(reboot) 'x'", "--", "--yes", "c#ephemeral"]
    );
}
