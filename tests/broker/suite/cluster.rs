//! Handoff, prefetch and acks between brokers on loopback.

use std::time::{Duration, Instant};

use nsq_broker_tests::{Broker, Cluster, Message};
use nsq_net::Role;
use nsq_settings::Acks;
use rustix::process::Signal;

use crate::support::*;

fn start_cluster(hub_count: u32, channels: &[&str], acks: Acks) -> Cluster {
    Cluster::start(create_nsqd().with_flag(LONG_DRAIN_TIMEOUT), hub_count, "t", channels, acks)
}

#[test]
fn short_lived_sidecar_hands_off_all_messages() {
    let cluster = start_cluster(1, &["a", "b"], Acks::Local);
    let mut sidecar = cluster.start_sidecar("job");
    let bodies = generate_bodies(1000);
    sidecar.connect().publish_batch("t", &bodies);
    sidecar.connect().publish_batch("undeclared", &bodies);
    sidecar.terminate();
    for (topic, channel) in [("t", "a"), ("t", "b"), ("undeclared", "c")] {
        let messages = assert_delivers(&cluster.hubs[0], topic, channel, &bodies);
        assert!(messages.iter().all(|message| message.attempts == 1));
    }
}

#[test]
fn channel_consumed_on_the_sidecar_gets_no_duplicate_from_the_hub() {
    // Prevents a handoff by timeout when the test runs slowly.
    let nsqd = create_nsqd().with_flag("--handoff-after=1m");
    let cluster = Cluster::start(nsqd, 1, "t", &["local", "remote"], Acks::Local);
    let sidecar = cluster.start_linked_sidecar("pod");
    let mut consumer = sidecar.connect().subscribe("t", "local", 100);
    assert_eq!(consumer.round_trip(), []);
    let bodies = generate_bodies(500);
    publish_each(&sidecar, "t", &bodies);
    assert_eq!(collect_sorted_bodies(&consumer.consume(bodies.len())), bodies);
    assert_delivers(&cluster.hubs[0], "t", "remote", &bodies);
    assert_eq!(consumer.round_trip(), []);
    assert_eq!(cluster.hubs[0].count_unfinished("t", "local"), 0);
}

#[test]
fn stats_count_a_handed_off_message_once() {
    let cluster = start_cluster(1, &["c"], Acks::Local);
    let (hub, sidecar) = (&cluster.hubs[0], cluster.start_linked_sidecar("pod"));
    publish_each(&sidecar, "t", &generate_bodies(20));
    assert_delivers(hub, "t", "c", &generate_bodies(20));
    let counts = [hub, &sidecar].map(|broker| {
        let stats = [broker.fetch_topic_stats("t"), broker.fetch_channel_stats("t", "c")];
        stats.map(|stats| stats["message_count"].as_u64().unwrap())
    });
    assert_eq!(counts, [[0, 0], [20, 20]]);
}

#[test]
fn in_flight_and_deferred_messages_survive_sidecar_shutdown() {
    let cluster = start_cluster(1, &["c"], Acks::Local);
    let mut sidecar = cluster.start_linked_sidecar("pod");
    let mut slow_consumer = sidecar.connect().subscribe("t", "c", 1);
    publish_each(&sidecar, "t", &["in flight"]);
    let in_flight = slow_consumer.read_message();
    sidecar.connect().publish_deferred("t", HOUR, "much later");
    terminate_with_consumer(&cluster, &mut sidecar, slow_consumer);

    let hub = &cluster.hubs[0];
    assert_eq!(hub.connect().subscribe("t", "c", 10).read_message(), in_flight);
    assert_eq!(hub.fetch_channel_stats("t", "c")["deferred_count"], 1);
}

#[test]
fn handoff_preserves_the_delay_of_a_deferred_message() {
    let cluster = start_cluster(1, &["c"], Acks::Local);
    let sidecar = cluster.start_linked_sidecar("pod");
    let start = Instant::now();
    sidecar.connect().publish_deferred("t", SECOND, "x");
    assert_delivers(&cluster.hubs[0], "t", "c", &["x"]);
    assert_min_elapsed(start, SECOND);
}

#[test]
fn consumer_on_one_broker_receives_messages_from_all_brokers() {
    let cluster = start_cluster(2, &["c"], Acks::Local);
    let sidecars = ["local", "remote"].map(|name| cluster.start_linked_sidecar(name));
    let brokers: Vec<_> = sidecars.iter().chain(&cluster.hubs).collect();
    let bodies = generate_bodies(40);
    for consumer_broker in [&sidecars[0], &cluster.hubs[0]] {
        for (broker, chunk) in brokers.iter().zip(bodies.chunks(10)) {
            publish_each(broker, "t", chunk);
        }
        let mut consumer = consumer_broker.connect().subscribe("t", "c", 1);
        let messages = consumer.consume(bodies.len());
        assert_eq!(collect_sorted_bodies(&messages), bodies);
        assert!(messages.iter().all(|message| message.attempts == 1), "{messages:?}");
        cluster.hubs.iter().for_each(|hub| hub.wait_until_finished("t", "c"));
    }
}

#[test]
fn prefetched_message_remains_owned_by_the_hub() {
    let cluster = start_cluster(1, &["c"], Acks::Local);
    let (hub, mut sidecar) = (&cluster.hubs[0], cluster.start_linked_sidecar("pod"));
    publish_each(hub, "t", &["x"]);
    let mut consumer = sidecar.connect().subscribe("t", "c", 1);
    let first = consumer.read_message();
    consumer.requeue(&first, Duration::ZERO);
    assert_eq!(consumer.read_message(), Message { attempts: 2, ..first.clone() });

    sidecar.kill();
    assert_eq!(assert_delivers(hub, "t", "c", &["x"])[0].id, first.id);
}

#[test]
fn sidecar_accepts_publishes_while_its_hub_is_down() {
    let mut cluster = start_cluster(1, &["c"], Acks::Local);
    let mut sidecar = cluster.start_linked_sidecar("pod");
    cluster.hubs[0].kill();
    let bodies = generate_bodies(100);
    publish_each(&sidecar, "t", &bodies);
    sidecar.restart();
    cluster.hubs[0].restart();
    assert_delivers(&cluster.hubs[0], "t", "c", &bodies);
}

#[test]
fn draining_sidecar_is_tombstoned_while_it_waits_for_a_hub() {
    let mut cluster = start_cluster(1, &["c"], Acks::Local);
    let sidecar = cluster.start_linked_sidecar("pod");
    cluster.hubs[0].kill();
    publish_each(&sidecar, "t", &["x"]);
    cluster.wait_for_report(&sidecar, Role::Sidecar, |report| !report.topics[0].tombstoned);
    sidecar.send_signal(Signal::TERM);
    cluster.wait_for_report(&sidecar, Role::Sidecar, |report| report.topics[0].tombstoned);
}

#[test]
fn acks_fsync_messages_are_handed_off_normally() {
    let cluster = start_cluster(1, &["c"], Acks::Fsync);
    let sidecar = cluster.start_linked_sidecar("pod");
    publish_each(&sidecar, "t", &generate_bodies(20));
    assert_delivers(&cluster.hubs[0], "t", "c", &generate_bodies(20));
}

#[test]
fn acks_hub_acknowledges_only_after_a_hub_stores_the_message() {
    let mut cluster = start_cluster(1, &["c"], Acks::Hub);
    let sidecar = cluster.start_linked_sidecar("pod");
    publish_each(&sidecar, "t", &generate_bodies(20));
    drop(sidecar);
    cluster.hubs[0].restart();
    assert_delivers(&cluster.hubs[0], "t", "c", &generate_bodies(20));
}

#[test]
fn sidecar_rejects_admin_requests() {
    let cluster = start_cluster(1, &["c"], Acks::Local);
    let sidecar = cluster.start_linked_sidecar("pod");
    for path in ["/topic/delete", "/topic/empty", "/topic/pause", "/channel/delete"] {
        assert_eq!(sidecar.http().post(&format!("{path}?topic=t&channel=c"), "").status, 403);
    }
}

#[test]
fn brokers_reach_a_moved_hub_at_the_address_that_discovery_sends() {
    let mut cluster = start_cluster(2, &["c"], Acks::Local);
    let sidecar = cluster.start_linked_sidecar("pod");
    cluster.move_hub(0);
    cluster.move_hub(1);
    publish_each(&sidecar, "t", &["handed off"]);
    publish_each(&cluster.hubs[1], "t", &["prefetched"]);
    let has_both_links = |broker: &Broker| {
        broker.http().get("/metrics").assert_ok().body.contains("\nnsq_hub_links 2\n")
    };
    // Hubs on new volumes serve a sidecar only once they have reached each other.
    for (broker, role) in [(&cluster.hubs[0], Role::Hub), (&sidecar, Role::Sidecar)] {
        cluster.send_hub_addresses(broker, role, || has_both_links(broker));
    }
    assert_delivers(&cluster.hubs[0], "t", "c", &["handed off", "prefetched"]);
}
