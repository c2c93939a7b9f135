//! Deduplication by key.

use super::*;

fn format_manifests(setting: &str) -> String {
    format_topic_manifests(&format!("deduplicate: {{{setting}}}"), &[("c", "")])
}

#[test]
fn key_is_delivered_once_across_sigkill() {
    let nsqd = create_standalone_nsqd().with_flag(SMALL_SEGMENTS);
    let mut broker = ManifestBroker::start_with(nsqd, format_manifests("key: /n, window: 1h"));
    let bodies = generate_keyed_bodies(0..6000, 1);
    bodies[..4000].chunks(500).for_each(|batch| broker.publish(batch));
    broker.restart();
    bodies[..5000].chunks(500).for_each(|batch| broker.publish(batch));
    assert_delivers(&broker, "t", "c", &bodies[..5000]);

    // The keys must persist after the segments that contained their messages are freed.
    wait_until("the log to shrink", || find_stored_text(&broker, &bodies[0]).is_none());
    broker.terminate();
    broker.restart();
    broker.publish(&[&bodies[..], &bodies[5990..]].concat());
    assert_delivers(&broker, "t", "c", &bodies[5000..]);
    broker.wait_for_metric("nsq_topic_duplicates_total", 5010);
    broker.wait_for_metric("nsq_topic_keys", 6000);
}

#[test]
fn bodies_without_the_key_are_delivered_and_counted() {
    let broker = ManifestBroker::start(format_manifests("key: /n, window: 1h"));
    let bodies = ["plain", "plain", "{}", "{}", r#"{"n":null}"#, r#"{"n":1"#, r#"{"n":1}"#];
    broker.publish(&bodies);
    broker.http().post("/pub?topic=t", r#"{ "n": "1", "other": true }"#).assert_ok();
    assert_delivers(&broker, "t", "c", &bodies);
    broker.wait_for_metric("nsq_topic_keyless_total", 6);
    broker.wait_for_metric("nsq_topic_duplicates_total", 1);
}

#[test]
fn key_is_evicted_after_its_window_or_beyond_max_keys() {
    let broker = ManifestBroker::start(format_manifests("key: /n, window: 1h, maxKeys: 2"));
    let bodies = generate_keyed_bodies(0..3, 1);
    publish_each(&broker, "t", &[0, 1, 2, 2, 0].map(|index| &bodies[index]));
    assert_delivers(&broker, "t", "c", &[0, 1, 2, 0].map(|index| &bodies[index]));
    broker.wait_for_metric("nsq_topic_keys_forgotten_total", 2);

    broker.apply_manifests(&format_manifests("key: /n, window: 50ms"));
    broker.wait_for_metric("nsq_topic_keys", 0);
    broker.publish(&bodies);
    assert_delivers(&broker, "t", "c", &bodies);
}

#[test]
fn changing_the_key_pointer_causes_no_false_duplicates() {
    let broker = ManifestBroker::start(format_manifests("key: /a, window: 1h"));
    broker.publish(&[r#"{"a":1}"#]);
    broker.apply_manifests(&format_manifests("key: /b, window: 1h"));
    broker.publish(&[r#"{"b":1}"#; 2]);
    assert_delivers(&broker, "t", "c", &[r#"{"a":1}"#, r#"{"b":1}"#]);
}

#[test]
fn retry_of_a_rejected_publish_is_not_a_duplicate() {
    let settings = "deduplicate: {key: /n, window: 1h}, limits: {maxSize: 1}";
    let broker = ManifestBroker::start(format_topic_manifests(settings, &[("c", "")]));
    let bodies = generate_keyed_bodies(0..2, 1);
    assert_eq!(publish_until_rejected(&mut broker.connect(), "t", &bodies), &bodies[..1]);
    assert_delivers(&broker, "t", "c", &bodies[..1]);
    broker.publish(&bodies);
    assert_delivers(&broker, "t", "c", &bodies[1..]);
}

#[test]
fn memory_limit_rejects_new_keys_instead_of_evicting_old_ones() {
    let nsqd = create_standalone_nsqd().with_flag("--max-memory=32MiB");
    let broker = ManifestBroker::start_with(nsqd, format_manifests("key: /n, window: 1h"));
    let mut accepted_count = 0;
    let rejection = loop {
        let lines = String::from_iter(
            (accepted_count..accepted_count + 5000).map(|n| format!("{{\"n\":{n}}}\n")),
        );
        match broker.http().post("/mpub?topic=t", lines) {
            reply if reply.status == 200 => accepted_count += 5000,
            reply => break reply,
        }
        assert!(accepted_count < 1_000_000, "no publish was rejected");
    };
    assert_eq!(rejection.status, 503);
    assert_eq!(rejection.json()["detail"], "the broker is near its memory limit of 32 MiB");
    broker.wait_for_metric("nsq_topic_keys", accepted_count);
    assert!(accepted_count > 100_000, "only {accepted_count} keys were accepted");
    // `measure_usage` reads /proc.
    if cfg!(target_os = "linux") {
        let usage = broker.measure_usage();
        assert!(usage.peak_resident_bytes - usage.code_bytes < 32 << 20, "{usage:?}");
    }
}
