//! Channel filters.

use super::*;

#[test]
fn only_messages_matching_every_condition_are_delivered_across_sigkill() {
    let mut broker = ManifestBroker::start(format_topic_manifests(
        "",
        &[
            ("c", "filter: [{key: /key, oneOf: ['1', '2']}, {key: /n, matches: '^1'}]"),
            ("equal", "filter: [{key: /n, equals: '7'}]"),
            ("body", "filter: [{matches: '(?i)^PLAIN'}]"),
            ("all", ""),
        ],
    ));
    let mut bodies = generate_keyed_bodies(0..12, 3);
    broker.publish(&bodies[..6]);
    broker.wait_for_metric("nsq_channel_filtered_total", 5);
    broker.restart();
    bodies.push("plain text".to_owned());
    broker.publish(&bodies[6..]);

    assert_delivers(&broker, "t", "c", &[&bodies[1], &bodies[10], &bodies[11]]);
    assert_delivers(&broker, "t", "equal", &[&bodies[7]]);
    assert_delivers(&broker, "t", "body", &["plain text"]);
    assert_delivers(&broker, "t", "all", &bodies);
}

#[test]
fn changed_filter_applies_only_to_later_messages() {
    let format_manifests_for_key = |key| {
        format_topic_manifests("", &[("c", &format!("filter: [{{key: /key, equals: '{key}'}}]"))])
    };
    let broker = ManifestBroker::start(format_manifests_for_key(0));
    let bodies = generate_keyed_bodies(0..6, 2);
    broker.publish(&bodies[..2]);
    broker.apply_manifests(&format_manifests_for_key(1));
    broker.publish(&bodies[2..4]);
    broker.apply_manifests(&format_topic_manifests("", &[("c", "")]));
    broker.publish(&bodies[4..]);
    assert_delivers(&broker, "t", "c", &[0, 3, 4, 5].map(|index| &bodies[index]));
    broker.wait_for_metric("nsq_channel_filtered_total", 2);
}

#[test]
fn filter_of_the_first_channel_applies_to_the_topic_backlog() {
    let broker = ManifestBroker::start(format_topic_manifests("", &[]));
    let bodies = generate_keyed_bodies(0..4, 2);
    broker.publish(&bodies);
    broker.apply_manifests(&format_topic_manifests(
        "",
        &[("c", "filter: [{key: /key, equals: '1'}]")],
    ));
    assert_delivers(&broker, "t", "c", &[&bodies[1], &bodies[3]]);
    broker.wait_for_metric("nsq_channel_filtered_total", 2);
}
