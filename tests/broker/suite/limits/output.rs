//! Memory limits on deliveries to consumers.

use std::io::Read;

use nsq_broker_tests::wait_until;

use super::*;

fn subscribe_to_channels(broker: &Broker, channel_count: usize) -> Vec<Client> {
    (0..channel_count)
        .map(|index| broker.connect().subscribe("t", &format!("c{index}"), 2500))
        .collect()
}

#[test]
fn stalled_consumers_are_closed_without_message_loss() {
    let broker = create_nsqd_with_memory_limit(SMALL_LIMIT_MIB).start();
    let mut control_clients = ControlClients::new(&broker);
    let stalled = subscribe_to_channels(&broker, 30);
    publish_each(&broker, "t", &vec![vec![b'x'; MIB]; 2]);
    control_clients.assert_served(100);
    wait_until("a stalled consumer to be closed", || {
        broker.read_log().contains(&format!("not reading, and {MEMORY_ERROR}"))
    });
    drop(stalled);
    control_clients.assert_served(MIB);
    assert_peak_memory_within_limit(&broker);
    (0..30).for_each(|index| assert_eq!(broker.count_unfinished("t", &format!("c{index}")), 2));
}

#[test]
fn slow_consumer_stays_connected_under_memory_pressure() {
    let broker = create_nsqd_with_memory_limit(SMALL_LIMIT_MIB).start();
    broker.create_channel("t", "c");
    // Before the publish, whose buffers would otherwise count towards the threshold.
    create_memory_pressure(&broker);
    publish_each(&broker, "t", &[vec![b'x'; MIB]]);
    let mut slow_consumer = broker.connect().subscribe("t", "c", 1).into_socket();
    for _ in 0..64 {
        slow_consumer.read_exact(&mut [0; MIB / 64]).unwrap();
        thread::sleep(SECOND / 16);
    }
    assert_eq!(broker.fetch_channel_stats("t", "c")["in_flight_count"], 1);
    assert_memory_pressure(&broker);
}

#[test]
fn wide_fan_out_of_large_messages_stays_within_the_memory_limit() {
    let broker = create_nsqd_with_memory_limit(SMALL_LIMIT_MIB).start();
    let consumers = subscribe_to_channels(&broker, 60);
    let body = vec![b'x'; MIB];
    thread::scope(|scope| {
        scope.spawn(|| publish_each(&broker, "t", &[&body]));
        run_concurrently(consumers, |mut consumer| {
            (assert!(consumer.consume(1)[0].body == body), consumer)
        })
    });
    assert_peak_memory_within_limit(&broker);
}

#[test]
fn prefetch_stays_within_the_memory_limits_of_hub_and_sidecar() {
    let cluster =
        Cluster::start(create_nsqd_with_memory_limit(SMALL_LIMIT_MIB), 1, "t", &[], Acks::Local);
    let (hub, sidecar) = (&cluster.hubs[0], cluster.start_linked_sidecar("sidecar"));
    let consumers = subscribe_to_channels(&sidecar, 50);
    wait_until("the sidecar to subscribe at the hub", || {
        fetch_metric(hub, "nsq_channel_borrowers", &[("channel", "c49")]) == Some(1.0)
    });
    publish_each(hub, "t", &[vec![b'x'; MIB]]);
    run_concurrently(consumers, |mut consumer| {
        (assert_eq!(consumer.consume(1)[0].attempts, 1), consumer)
    });
    assert_peak_memory_within_limit(hub);
    assert_peak_memory_within_limit(&sidecar);
}

/// Each message is published separately, because a batch in flight is tracked as one range.
#[test]
fn delivery_stops_at_the_limit_on_in_flight_ranges() {
    // With an fsync for each publish, the first messages could time out on a slow disk.
    let nsqd = create_nsqd_with_memory_limit(SMALL_LIMIT_MIB).with_flag("--default-acks=Local");
    let broker = nsqd.start();
    let mut control_clients = ControlClients::new(&broker);
    let _consumers = subscribe_to_channels(&broker, 16);
    publish_each(&broker, "t", &["x"; 1200]);
    control_clients.assert_served(100);
    let stats = broker.fetch_channel_stats("t", "c0");
    // Together, the consumers hold one message range per 2 KiB of the memory limit.
    assert_eq!((&stats["in_flight_count"], &stats["depth"]), (&1024.into(), &176.into()));
    assert_peak_memory_within_limit(&broker);
}
