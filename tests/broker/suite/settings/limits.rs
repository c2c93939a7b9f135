//! The size and age limits of a topic.

use super::*;

fn format_manifests(limits: &str) -> String {
    format_topic_manifests(&format!("limits: {{{limits}}}"), &[("c", "")])
}

#[test]
fn full_topic_rejects_publishes_across_sigkill_until_it_is_consumed() {
    let mut broker = ManifestBroker::start(format_manifests("maxSize: 50k"));
    let bodies = generate_large_bodies(100);
    let accepted = publish_until_rejected(&mut broker.connect(), "t", &bodies);
    assert!((45..=50).contains(&accepted.len()), "{}", accepted.len());
    broker.restart();
    let rejection = broker.http().post("/pub?topic=t", "more");
    assert_eq!(rejection.status, 503);
    assert!(rejection.body.contains("channel c is at its limits.maxSize"), "{rejection:?}");
    assert_delivers(&broker, "t", "c", accepted);
    broker.publish(&["more"]);
}

#[test]
fn message_older_than_max_age_makes_the_topic_reject_publishes() {
    let broker = ManifestBroker::start(format_manifests("maxAge: 50ms"));
    broker.publish(&["old"]);
    std::thread::sleep(SECOND / 10);
    assert!(broker.http().post("/pub?topic=t", "new").body.contains("limits.maxAge"));
    broker.apply_manifests(&format_manifests("maxAge: 1h"));
    broker.publish(&["new"]);
    assert_delivers(&broker, "t", "c", &["old", "new"]);
}

#[test]
fn drop_oldest_keeps_the_newest_messages_across_sigkill() {
    let mut broker = ManifestBroker::start(format_manifests("maxSize: 50k, whenFull: DropOldest"));
    let bodies = generate_large_bodies(200);
    publish_each(&broker, "t", &bodies[..100]);
    broker.wait_for_metric(
        "nsq_channel_dropped_total",
        100 - broker.count_unfinished("t", "c") as u32,
    );
    broker.restart();
    publish_each(&broker, "t", &bodies[100..]);
    let remaining_count = broker.count_unfinished("t", "c") as usize;
    assert!((45..=50).contains(&remaining_count), "{remaining_count}");
    assert_delivers(&broker, "t", "c", &bodies[200 - remaining_count..]);
}

#[test]
fn drop_oldest_by_age_skips_in_flight_and_deferred_messages() {
    let broker = ManifestBroker::start(format_topic_manifests("", &[("c", "")]));
    broker.publish(&["in flight", "queued"]);
    broker.connect().publish_deferred("t", HOUR, "deferred");
    let mut consumer = broker.subscribe("c", 1);
    assert_eq!(consumer.read_message().text(), "in flight");
    broker.apply_manifests(&format_manifests("maxAge: 50ms, whenFull: DropOldest"));
    broker.wait_for_metric("nsq_channel_dropped_total", 1);
    assert_eq!(broker.browse_bodies("topic=t"), ["in flight", "deferred"]);
}
