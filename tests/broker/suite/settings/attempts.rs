//! Which deliveries count as failed attempts.

use std::collections::BTreeSet;
use std::time::Duration;

use nsq_broker_tests::{Frame, wait_for};
use nsq_catalog::Home;
use nsq_net::Role;

use super::*;

const SINGLE_ATTEMPT: &str = "deadLetter: {maxAttempts: 1}";

fn start_cluster_with_max_attempts(hub_count: u32, max_attempts: u16) -> Cluster {
    start_cluster(hub_count, json!({}), json!({ "deadLetter": { "maxAttempts": max_attempts } }))
}

/// Returns a consumer on `broker` with `count` messages in flight.
fn receive_without_finishing(broker: &Broker, count: u32) -> Client {
    let mut consumer = broker.connect().subscribe("t", "c", count);
    (0..count).for_each(|_| assert_eq!(consumer.read_message().attempts, 1));
    consumer
}

#[track_caller]
fn assert_delivers_first_attempts(broker: &Broker, bodies: &[String]) {
    let messages = assert_delivers(broker, "t", "c", bodies);
    assert!(messages.iter().all(|message| message.attempts == 1), "{messages:?}");
}

/// Runs a consumer on `broker` that crashes and restarts on `poison`, until it has finished all
/// other `bodies` and the channel is empty on `owners`. Returns the number of crashes.
fn run_crashing_consumer(
    broker: &Broker,
    owners: &[&Broker],
    bodies: &[String],
    poison: &str,
) -> usize {
    let mut remaining: BTreeSet<_> = bodies.iter().filter(|body| *body != poison).collect();
    let (mut consumer, mut crash_count) = (broker.connect().subscribe("t", "c", 50), 0);
    wait_for("the channel to be empty", || {
        while let Ok(Some(Frame::Message(message))) =
            consumer.read_frame_with_timeout(Duration::from_millis(20))
        {
            if message.text() == poison {
                // Closing with unread input resets the connection, which may discard earlier FINs.
                consumer.send_ready(0);
                consumer.round_trip();
                consumer = broker.connect().subscribe("t", "c", 50);
                crash_count += 1;
                assert!(crash_count < 20, "{message:?} is never dead-lettered");
            } else {
                consumer.finish(&message);
                remaining.remove(&message.text());
            }
        }
        owners.iter().all(|owner| owner.count_unfinished("t", "c") == 0).then_some(())
    });
    assert!(remaining.is_empty(), "never finished: {remaining:?}");
    crash_count
}

#[test]
fn standalone_broker_exit_does_not_increment_attempts() {
    for stop_broker in [Broker::terminate, Broker::kill] {
        let mut broker =
            ManifestBroker::start(format_topic_manifests("", &[("c", SINGLE_ATTEMPT)]));
        let bodies = generate_bodies(20);
        broker.publish(&bodies);
        let _consumer = receive_without_finishing(&broker, 20);
        // Creating a channel writes a checkpoint, which lists the messages in flight.
        broker.create_channel("t", "other");
        stop_broker(&mut broker);
        broker.restart();
        assert_delivers_first_attempts(&broker, &bodies);
    }
}

#[test]
fn sidecar_exit_does_not_increment_attempts_of_local_or_prefetched_messages() {
    let cluster = start_cluster_with_max_attempts(1, 1);
    let (hub, mut sidecar) = (&cluster.hubs[0], cluster.start_linked_sidecar("pod"));
    let bodies = generate_bodies(20);
    let mut consumer = sidecar.connect().subscribe("t", "c", 20);
    assert_eq!(consumer.round_trip(), []);
    publish_each(hub, "t", &bodies[..10]);
    publish_each(&sidecar, "t", &bodies[10..]);
    assert_eq!(collect_sorted_bodies(&[(); 20].map(|()| consumer.read_message())), bodies);
    terminate_with_consumer(&cluster, &mut sidecar, consumer);
    assert_delivers_first_attempts(hub, &bodies);
}

#[test]
fn link_failure_does_not_increment_attempts() {
    let cluster = start_cluster_with_max_attempts(1, 1);
    let (hub, mut sidecar) = (&cluster.hubs[0], cluster.start_linked_sidecar("pod"));
    let bodies = generate_bodies(20);
    publish_each(hub, "t", &bodies);
    let _consumer = receive_without_finishing(&sidecar, 20);
    sidecar.kill();
    assert_delivers_first_attempts(hub, &bodies);
}

#[test]
fn hub_exit_does_not_increment_attempts_of_direct_or_prefetched_messages() {
    let mut cluster = start_cluster_with_max_attempts(1, 1);
    let sidecar = cluster.start_linked_sidecar("pod");
    let (hub, bodies) = (&mut cluster.hubs[0], generate_bodies(20));
    publish_each(hub, "t", &bodies);
    let consumers = [receive_without_finishing(hub, 10), receive_without_finishing(&sidecar, 10)];
    hub.terminate();
    drop(consumers);
    hub.restart();
    assert_delivers_first_attempts(hub, &bodies);
}

#[test]
fn home_hub_migration_does_not_increment_attempts() {
    let mut cluster = start_cluster_with_max_attempts(2, 1);
    cluster.set_home("t", Home { hub: 0, moving_from: None });
    let (mut sidecar, bodies) = (cluster.start_linked_sidecar("pod"), generate_bodies(30));
    publish_each(&cluster.hubs[0], "t", &bodies);
    let consumer = receive_without_finishing(&sidecar, 10);

    cluster.set_home("t", Home { hub: 1, moving_from: Some(0) });
    terminate_with_consumer(&cluster, &mut sidecar, consumer);
    cluster.wait_for_report(&cluster.hubs[0], Role::Hub, |report| {
        report.topics[0].unmigrated_count == 0
    });
    cluster.set_home("t", Home { hub: 1, moving_from: None });
    assert_delivers_first_attempts(&cluster.hubs[1], &bodies);
}

#[test]
fn only_the_message_that_crashes_the_consumer_is_dead_lettered() {
    let broker =
        ManifestBroker::start(format_topic_manifests("", &[("c", "deadLetter: {maxAttempts: 3}")]));
    let bodies = generate_bodies(200);
    broker.publish(&bodies);
    // Two shared disconnects and the first lone one count no attempt.
    assert_eq!(run_crashing_consumer(&broker, &[&broker], &bodies, &bodies[10]), 6);
    assert_eq!(broker.browse_bodies("topic=t.c.dead"), bodies[10..=10]);
}

#[test]
fn only_the_prefetched_message_that_crashes_the_consumer_is_dead_lettered() {
    for (hub_count, max_attempts) in [(1, 3), (2, 3), (2, 1)] {
        let cluster = start_cluster_with_max_attempts(hub_count, max_attempts);
        let (sidecar, bodies) = (cluster.start_linked_sidecar("pod"), generate_bodies(200));
        let hubs: Vec<_> = cluster.hubs.iter().collect();
        for (hub, chunk) in hubs.iter().zip(bodies.chunks(bodies.len() / hubs.len())) {
            hub.connect().publish_batch("t", chunk);
        }
        let crash_count = run_crashing_consumer(&sidecar, &hubs, &bodies, &bodies[10]);
        assert!(crash_count >= max_attempts.into(), "{crash_count} crashes");
        assert_delivers(hubs[0], "t.c.dead", "reader", &bodies[10..=10]);
    }
}

#[test]
fn wire_attempts_stop_at_five_while_the_true_count_reaches_max_attempts() {
    let broker =
        ManifestBroker::start(format_topic_manifests("", &[("c", "deadLetter: {maxAttempts: 8}")]));
    broker.publish(&["x"]);
    let mut consumer = broker.subscribe("c", 1);
    for attempts in 1..=8 {
        let message = consumer.read_message();
        assert_eq!(message.attempts, attempts.min(5));
        assert_eq!(broker.browse("topic=t&channel=c")[0]["attempts"], attempts);
        consumer.requeue(&message, Duration::ZERO);
    }
    broker.wait_for_metric("nsq_channel_dead_lettered_total", 1);
    assert_eq!(broker.browse("topic=t.c.dead")[0]["origin"]["attempts"], 8);
}
