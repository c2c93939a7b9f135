//! Loading, validating and reloading `--manifests`.

use std::path::Path;

use super::*;

const HANDWRITTEN_MANIFESTS: &str = "\
# The shop's queues, café included.
---
apiVersion: v1
kind: ConfigMap
metadata: {name: other}
---
---
apiVersion: kube-nsq.dev/v1alpha1
kind: Channel  # before its Topic
metadata:
  name: orders-paid
  namespace: shop
spec:
  topic: orders
  channelName: c
  paused: no
  ordering:
  deadLetter:
    maxAttempts:
  filter:
  - key: /key
    equals: '1'
---
apiVersion: v1
kind: List
items:
- {apiVersion: kube-nsq.dev/v1alpha1, kind: NsqCluster, metadata: {name: main}, spec: {}}
- apiVersion: kube-nsq.dev/v1alpha1
  kind: Topic
  metadata: {name: orders}
  spec: {cluster: main, topicName: t, homeHub: 1}
  status: {depth: 3}
";

#[test]
fn manifests_load_in_every_encoding_that_kubectl_accepts() {
    let bom_and_crlf = format!("\u{feff}{}", HANDWRITTEN_MANIFESTS.replace('\n', "\r\n"));
    let utf16 = bom_and_crlf.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [HANDWRITTEN_MANIFESTS.into(), bom_and_crlf.into_bytes(), utf16] {
        let broker = ManifestBroker::start(file);
        broker.publish(&generate_keyed_bodies(0..2, 2));
        assert_delivers(&broker, "t", "c", &generate_keyed_bodies(1..2, 2));
    }
}

/// Otherwise its filters would compare against wrongly decoded text, and drop every message.
#[test]
fn manifests_in_a_legacy_encoding_are_rejected() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("latin-1.yaml");
    std::fs::write(
        &file,
        Vec::from_iter(HANDWRITTEN_MANIFESTS.chars().map(|character| character as u8)),
    )
    .unwrap();
    let log = create_nsqd()
        .with_flag(format!("--manifests={}", file.display()))
        .expect_startup_failure(directory.path());
    assert!(log.contains("latin-1.yaml: it is not valid UTF-8"), "{log}");
}

#[test]
fn example_manifests_load() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/examples");
    let format_flag = |directory: &Path| format!("--manifests={}", directory.display());
    let broker = create_standalone_nsqd()
        .with_flag(format_flag(&examples))
        .with_flag(format_flag(&examples.join("settings")))
        .start();
    for (topic, channel) in [("orders", "billing"), ("transfers", "ledger"), ("positions", "map")] {
        assert_eq!(broker.count_unfinished(topic, channel), 0);
    }
}

#[test]
fn manifest_error_names_the_file_field_and_cause() {
    let long_filter = format!("filter: [{}]", "{equals: a},".repeat(17));
    let with_topic_setting = |setting| format_topic_manifests(setting, &[]);
    let with_channel_setting = |setting| format_topic_manifests("", &[("c", setting)]);
    let same_name = format_manifest("Topic", "u", "cluster: main, topicName: t");
    for (manifests, expected_error) in [
        (with_topic_setting("retension: {}"), "Topic t: spec.retension: unknown field"),
        (with_topic_setting("retention: {}"), "spec.retention: set maxAge, maxSize or both"),
        (with_topic_setting("retention: {maxAge: 7}"), "spec.retention.maxAge: invalid type"),
        (
            with_topic_setting("limits: {maxSize: big}"),
            "spec.limits.maxSize: \"big\" is not a size",
        ),
        (
            with_topic_setting("limits: {maxSize: 1 GB}"),
            "spec.limits.maxSize: \"1 GB\" is not a size such as 1000000, 512Mi or 10G; did you mean 1G?",
        ),
        (
            with_topic_setting("retention: {maxAge: 1 week}"),
            "spec.retention.maxAge: \"1 week\" is not a duration such as 500ms, 1h30m or 7d; did you mean 7d?",
        ),
        (
            with_topic_setting("deduplicate: {key: /id, window: 1M}"),
            "spec.deduplicate.window: \"1M\" is not",
        ),
        (
            with_channel_setting("startFrom: '1560262051'"),
            "spec.startFrom: \"1560262051\" is not Beginning",
        ),
        (with_channel_setting(&long_filter), "spec.filter: it has more than 16 conditions"),
        (with_topic_setting("deduplicate: {key: /id}"), "spec.deduplicate: missing field `window`"),
        (with_topic_setting("") + &same_name, "Topic u: another Topic already declares the name t"),
        (
            with_channel_setting("ordering: {key: id}"),
            "Channel c: spec.ordering.key: \"id\" is not a JSON pointer such as /customer/id; did you mean /id?",
        ),
        (
            with_channel_setting("ordering: {sortBy: /a}"),
            "spec.ordering: sortBy and window go together",
        ),
        (
            with_channel_setting("filter: [{matches: '('}]"),
            "spec.filter[0].matches: regex parse error",
        ),
        (with_channel_setting("filter: [{equal: a}]"), "spec.filter[0].equal: unknown field"),
        (
            with_channel_setting("deadLetter: {topic: t}"),
            "spec.deadLetter.topic: the channel would get",
        ),
        (with_channel_setting("startFrom: soon"), "spec.startFrom: \"soon\" is not Beginning"),
        (format_manifest("Channel", "c", "topic: t"), "spec.topic: no manifest has a Topic t"),
        (format_manifest("Topik", "t", "cluster: main"), "kind: Topik is unknown"),
        ("# Nothing yet.\n".to_owned(), "no manifest found"),
        ("kind: Topic\n\tspec: {}".to_owned(), "line 2"),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("queues.yaml");
        fs::write(&file, manifests).unwrap();
        let log = create_standalone_nsqd()
            .with_flag(format!("--manifests={}", file.display()))
            .expect_startup_failure(directory.path());
        assert!(
            log.contains("queues.yaml: ") && log.contains(expected_error),
            "{expected_error}: {log}"
        );
    }
}

#[test]
fn invalid_reload_changes_nothing_and_a_removed_channel_keeps_its_messages() {
    let broker = ManifestBroker::start(format_topic_manifests("", &[("c", ""), ("other", "")]));
    broker.reload_manifests(
        &format_topic_manifests("acks: Never", &[]),
        "the manifests were not applied",
    );
    broker.publish(&["before"]);
    broker.apply_manifests(&format_topic_manifests("", &[("other", "")]));
    broker.wait_for_metric("nsq_channel_orphaned", 1);
    broker.publish(&["while it was gone"]);
    broker.apply_manifests(&format_topic_manifests("", &[("c", ""), ("other", "")]));
    assert_delivers(&broker, "t", "c", &["before"]);
}

#[test]
fn changing_settings_under_traffic_loses_no_message() {
    let broker = ManifestBroker::start(format_topic_manifests("", &[("c", "")]));
    let mut consumer = broker.subscribe("c", 10);
    let (bodies, mut delivered) = (generate_keyed_bodies(0..500, 5), Vec::new());
    let changes = [
        ("retention: {maxAge: 1h}", "ordering: {key: /key}"),
        ("deduplicate: {key: /n, window: 1h}", "ordering: {sortBy: /n, window: 10ms}"),
        ("limits: {maxSize: 1Gi}", "ordering: {}, deadLetter: {}"),
        ("retention: {maxSize: 1}", "filter: [{matches: key}]"),
        ("", ""),
    ];
    for (batch, (topic_settings, channel_settings)) in bodies.chunks(100).zip(changes) {
        broker.publish(batch);
        broker.apply_manifests(&format_topic_manifests(topic_settings, &[("c", channel_settings)]));
        delivered.extend(consumer.consume(50));
    }
    delivered.extend(consumer.consume(250));
    delivered.sort_by_key(parse_sequence_number);
    assert_eq!(collect_bodies(&delivered), bodies);
    broker.wait_until_finished("t", "c");
}
