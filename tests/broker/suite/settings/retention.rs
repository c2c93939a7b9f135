//! Retention, rewind and `startFrom`.

use nsq_catalog::Home;
use nsq_net::Role;

use super::*;

const RETAIN_ONE_HOUR: &str = "retention: {maxAge: 1h}";

fn rewind(broker: &Broker, to: impl std::fmt::Display) -> Response {
    broker.http().post(&format!("/channel/rewind?topic=t&channel=c&to={to}"), "")
}

#[test]
fn rewind_redelivers_messages_with_their_ids_across_sigkill() {
    let mut broker =
        ManifestBroker::start(format_topic_manifests(RETAIN_ONE_HOUR, &[("c", ""), ("other", "")]));
    let bodies = generate_bodies(10);
    publish_each(&broker, "t", &bodies);
    broker.restart();
    let first_deliveries = assert_delivers(&broker, "t", "c", &bodies);
    assert_delivers(&broker, "t", "other", &bodies);

    rewind(&broker, first_deliveries[6].timestamp_ns).assert_ok();
    assert_eq!(assert_delivers(&broker, "t", "c", &bodies[6..]), first_deliveries[6..]);
    assert_eq!(broker.count_unfinished("t", "other"), 0);
    rewind(&broker, "Beginning").assert_ok();
    broker.restart();
    assert_eq!(assert_delivers(&broker, "t", "c", &bodies), first_deliveries);
}

#[test]
fn rewind_preview_counts_only_what_the_rewind_adds() {
    let broker = ManifestBroker::start(format_topic_manifests(RETAIN_ONE_HOUR, &[("c", "")]));
    let preview = |to: &str| {
        broker.http().get(&format!("/channel/rewind?topic=t&channel=c&to={to}")).assert_ok().json()
    };
    assert_eq!(preview("Beginning"), json!({ "count": 0, "retained": 0, "oldest": null }));
    let bodies = generate_bodies(5);
    publish_each(&broker, "t", &bodies);
    let finished = assert_delivers(&broker, "t", "c", &bodies);
    publish_each(&broker, "t", &["queued"]);

    let expected = json!({ "count": 5, "retained": 6, "oldest": finished[0].timestamp_ns });
    assert_eq!(preview("Beginning"), expected);
    assert_eq!(preview(&finished[3].timestamp_ns.to_string())["count"], 2);
    assert_eq!(preview("2500-01-01T00:00:00Z")["count"], 0);
    assert_eq!(broker.count_unfinished("t", "c"), 1);
    rewind(&broker, "Beginning").assert_ok();
    assert_eq!(broker.count_unfinished("t", "c"), 6);
    assert_eq!(preview("Beginning")["count"], 0);
}

#[test]
fn rewind_skips_nothing_and_does_not_duplicate_queued_messages() {
    let broker = ManifestBroker::start(format_topic_manifests(RETAIN_ONE_HOUR, &[("c", "")]));
    publish_each(&broker, "t", &["in flight", "queued"]);
    let mut consumer = broker.subscribe("c", 1);
    let in_flight = consumer.read_message();
    rewind(&broker, "2500-01-01T00:00:00Z").assert_ok();
    assert_eq!(broker.count_unfinished("t", "c"), 2);
    rewind(&broker, "Beginning").assert_ok();
    consumer.finish(&in_flight);
    assert_eq!(collect_bodies(&consumer.consume(2)), ["in flight", "queued"]);
    broker.wait_until_finished("t", "c");
}

#[test]
fn rewind_redelivers_in_flight_messages_to_a_ready_consumer() {
    let broker = ManifestBroker::start(format_topic_manifests(RETAIN_ONE_HOUR, &[("c", "")]));
    let bodies = generate_bodies(3);
    broker.publish(&bodies);
    let mut consumer = broker.subscribe("c", 100);
    let in_flight = [(); 3].map(|()| consumer.read_message());
    rewind(&broker, "Beginning").assert_ok();
    in_flight.iter().for_each(|message| consumer.finish(message));
    assert_eq!(collect_sorted_bodies(&consumer.consume(3)), bodies);
    assert_eq!(consumer.round_trip(), []);
    broker.wait_until_finished("t", "c");
}

#[test]
fn rewind_preserves_ordering_and_filter() {
    let settings = "ordering: {key: /key}, filter: [{key: /key, equals: '0'}]";
    let broker = ManifestBroker::start(format_topic_manifests(RETAIN_ONE_HOUR, &[("c", settings)]));
    let bodies = generate_keyed_bodies(0..1000, 2);
    let expected: Vec<_> = bodies.iter().step_by(2).cloned().collect();
    broker.publish(&bodies);
    let mut consumer = broker.subscribe("c", 100);
    for _ in 0..2 {
        assert!(collect_bodies(&consumer.consume(500)) == expected);
        broker.wait_until_finished("t", "c");
        rewind(&broker, "Beginning").assert_ok();
    }
}

#[test]
fn start_from_applies_only_at_channel_creation() {
    let mut broker = ManifestBroker::start(format_topic_manifests(RETAIN_ONE_HOUR, &[("c", "")]));
    let bodies = generate_bodies(4);
    publish_each(&broker, "t", &bodies);
    let third = assert_delivers(&broker, "t", "c", &bodies).remove(2);
    let time = std::time::UNIX_EPOCH + std::time::Duration::from_nanos(third.timestamp_ns);
    let start_from = format!("startFrom: '{}'", humantime::format_rfc3339_nanos(time));
    let channels =
        [("c", ""), ("all", "startFrom: Beginning"), ("some", &start_from), ("none", "")];
    broker.apply_manifests(&format_topic_manifests(RETAIN_ONE_HOUR, &channels));
    broker.restart();
    assert_delivers(&broker, "t", "all", &bodies);
    assert_delivers(&broker, "t", "some", &bodies[2..]);
    broker.terminate();
    broker.restart();
    channels.iter().for_each(|(channel, _)| assert_eq!(broker.count_unfinished("t", channel), 0));
}

#[test]
fn first_channel_with_start_from_beginning_receives_each_message_once() {
    let broker = ManifestBroker::start(format_topic_manifests(RETAIN_ONE_HOUR, &[]));
    broker.publish(&generate_bodies(3));
    broker.apply_manifests(&format_topic_manifests(
        RETAIN_ONE_HOUR,
        &[("c", "startFrom: Beginning")],
    ));
    assert_delivers(&broker, "t", "c", &generate_bodies(3));
}

#[test]
fn retention_limits_do_not_drop_unfinished_messages() {
    let format_manifests = |limit| {
        format_topic_manifests(&format!("retention: {{{limit}}}"), &[("c", ""), ("slow", "")])
    };
    let broker = ManifestBroker::start(format_manifests("maxSize: 50k"));
    let bodies = generate_large_bodies(200);
    publish_each(&broker, "t", &bodies);
    assert_delivers(&broker, "t", "c", &bodies);
    rewind(&broker, "Beginning").assert_ok();
    let retained_count = broker.count_unfinished("t", "c") as usize;
    assert!((45..=50).contains(&retained_count), "{retained_count}");
    assert_delivers(&broker, "t", "c", &bodies[200 - retained_count..]);

    broker.apply_manifests(&format_manifests("maxAge: 50ms"));
    broker.wait_for_metric("nsq_topic_retained", 0);
    assert_delivers(&broker, "t", "slow", &bodies);
}

#[test]
fn retained_messages_are_dropped_near_the_disk_quota() {
    let nsqd =
        create_standalone_nsqd().with_flag(SMALL_SEGMENTS).with_flag("--max-disk-bytes=2097152");
    let broker =
        ManifestBroker::start_with(nsqd, format_topic_manifests(RETAIN_ONE_HOUR, &[("c", "")]));
    let mut consumer = broker.subscribe("c", 100);
    for batch in generate_large_bodies(5000).chunks(50) {
        wait_until("a publish to be accepted", || {
            broker.http().post("/mpub?topic=t", batch.join("\n")).status == 200
        });
        consumer.consume(batch.len());
    }
    assert!((100..2000).contains(&broker.browse("topic=t&limit=1000").len()));
}

#[test]
fn rewind_requires_retention_and_a_valid_time() {
    let broker = ManifestBroker::start(format_topic_manifests("", &[("c", "")]));
    for (to, expected_error) in
        [("Beginning", "with retention"), ("1560262051000", "to: "), ("soon", "to: ")]
    {
        let rejection = rewind(&broker, to);
        assert!(
            rejection.status == 400 && rejection.body.contains(expected_error),
            "{rejection:?}"
        );
    }
}

#[test]
fn retained_messages_and_keys_add_no_depth_but_are_handed_off() {
    let settings = json!({
        "retention": { "maxAge": "1h" },
        "deduplicate": { "key": "/n", "window": "1h" },
    });
    let mut cluster = start_cluster(2, settings, json!({}));
    cluster.set_home("t", Home { hub: 0, moving_from: None });
    let wait_for_counts = |cluster: &Cluster, ordinal: usize, expected: (u64, u64)| {
        cluster.wait_for_report(&cluster.hubs[ordinal], Role::Hub, |report| {
            (report.count_unfinished_messages(), report.unfinished) == expected
        })
    };
    let bodies = generate_keyed_bodies(0..1000, 1);
    cluster.hubs[0].connect().publish_batch("t", &bodies);
    wait_for_counts(&cluster, 0, (1000, 3000));
    assert_delivers(&cluster.hubs[0], "t", "c", &bodies);
    wait_for_counts(&cluster, 0, (0, 2000));

    cluster.set_home("t", Home { hub: 1, moving_from: Some(0) });
    wait_for_counts(&cluster, 0, (0, 0));
    wait_for_counts(&cluster, 1, (0, 2000));
}
