//! Memory, CPU and file descriptors, measured and limited through Linux interfaces.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use nsq_broker_tests::{Broker, Client, wait_until, wire};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use crate::support::*;

const MIB: u64 = 1 << 20;

/// Sets a soft limit of a running broker. `None` restores the limit of the test process.
fn set_soft_limit(broker: &Broker, resource: Resource, value: Option<u64>) {
    let own_limit = getrlimit(resource);
    prlimit(
        Some(broker.pid()),
        resource,
        Rlimit { current: value.or(own_limit.current), ..own_limit },
    )
    .unwrap();
}

/// Whether the receive queues of the broker's IPv4 client sockets are all empty.
fn are_receive_queues_empty(broker: &Broker) -> bool {
    let ports = ["TCP", "HTTP"].map(|name| format!(":{:04X}", broker.address(name).port()));
    fs::read_to_string("/proc/net/tcp").unwrap().lines().all(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (local_address, queue_sizes) = (fields[1], fields[4]);
        !ports.iter().any(|port| local_address.ends_with(port))
            || queue_sizes.ends_with(":00000000")
    })
}

#[test]
fn declared_body_sizes_are_not_preallocated() {
    let size: u32 = 100 << 20;
    let broker = create_nsqd()
        .with_flag(format!("--max-msg-size={size}"))
        .with_flag(format!("--max-body-size={size}"))
        .start();
    let create_tcp_request = |line: &str, numbers: &[u32]| {
        let numbers: Vec<_> = numbers.iter().flat_map(|number| number.to_be_bytes()).collect();
        ("TCP", [wire::MAGIC, line.as_bytes(), &numbers, b"x"].concat())
    };
    let create_http_request = |target| {
        let request =
            format!("POST {target} HTTP/1.1\r\nHost: x\r\nContent-Length: {size}\r\n\r\nx");
        ("HTTP", request.into_bytes())
    };
    let requests = [
        create_tcp_request("PUB t\n", &[size]),
        create_tcp_request("DPUB t 1\n", &[size]),
        create_tcp_request("IDENTIFY\n", &[size]),
        create_tcp_request("MPUB t\n", &[size, size / 10]),
        create_tcp_request("MPUB t\n", &[size, 1, size - 8]),
        create_http_request("/pub?topic=t"),
        create_http_request("/mpub?topic=t"),
        create_http_request("/mpub?topic=t&binary=true"),
    ];
    publish_each(&broker, "t", &["warm-up"]);
    let before = broker.measure_usage();
    let mut clients = Vec::new();
    for (port, request) in requests.iter().cycle().take(5 * requests.len()) {
        let mut client = Client::connect_without_magic(broker.address(port));
        client.send(request);
        clients.push(client);
    }
    wait_until("the broker to read the requests", || are_receive_queues_empty(&broker));
    publish_each(&broker, "t", &["still served"]);

    let after = broker.measure_usage();
    assert!(
        after.allocated_bytes < before.allocated_bytes + u64::from(size),
        "{before:?} {after:?}"
    );
    assert!(after.resident_bytes < before.resident_bytes + 16 * MIB, "{before:?} {after:?}");
}

#[test]
fn backlog_with_a_stalled_consumer_uses_bounded_memory() {
    let broker = create_nsqd().start();
    let _stalled = broker.connect().subscribe("t", "c", 2500);
    let before = broker.measure_usage().resident_bytes;
    let batch = wire::encode_command("MPUB t", wire::encode_batch(&vec![[b'x'; 16 * 1024]; 10]));
    let mut producer = broker.connect();
    (0..640).for_each(|_| producer.call_ok(&batch));
    let growth = broker.measure_usage().peak_resident_bytes - before;
    assert!(growth < 32 * MIB, "100 MiB of messages used {} MiB of memory", growth / MIB);
}

#[test]
fn idle_topics_use_no_cpu() {
    let broker = create_nsqd().start();
    let mut producer = broker.connect();
    (0..2000).for_each(|number| producer.publish(&format!("t{number}"), "x"));
    wait_until("one second without CPU usage", || {
        let before = broker.measure_usage().cpu;
        sleep(SECOND);
        broker.measure_usage().cpu - before <= Duration::from_millis(10)
    });
    producer.publish_deferred("t0", SECOND / 10, "timers still run");
    assert_delivers(&broker, "t0", "c", &["x", "timers still run"]);
}

#[test]
fn descriptor_exhaustion_corrupts_no_file() {
    let mut broker = create_nsqd().with_flag(SMALL_SEGMENTS).start();
    let bodies = generate_large_bodies(1000);
    let (old, new) = bodies.split_at(500);
    publish_each(&broker, "t", old);
    // After a restart, reading the backlog requires opening files.
    broker.restart();
    let mut consumer = broker.connect().subscribe("t", "c", 0);
    let mut producer = broker.connect();
    producer.publish("t", &new[0]);

    set_soft_limit(&broker, Resource::Nofile, Some(4));
    let mut late_producer = broker.connect();
    consumer.send_ready(2500);
    let accepted = publish_until_rejected(&mut producer, "t", &new[1..]).len();
    // Gives background maintenance time to fail too.
    sleep(2 * SECOND);
    set_soft_limit(&broker, Resource::Nofile, None);

    let expected = &bodies[..old.len() + 1 + accepted];
    assert!(
        collect_sorted_bodies(&consumer.consume(expected.len())) == expected,
        "unexpected bodies were delivered"
    );
    broker.wait_until_finished("t", "c");
    drop(consumer);
    late_producer.publish("t", "recovered");
    broker.terminate();
    broker.restart();
    assert_delivers(&broker, "t", "c", &["recovered"]);
    assert_no_quarantined_files(&broker);
}

/// A file size limit simulates a full disk: a write is partial, and the next one fails.
#[test]
fn failed_write_is_rejected_and_rolled_back() {
    let mut broker = create_nsqd().with_shell_setup("trap '' XFSZ").start();
    broker.create_channel("t", "live");
    broker.create_channel("t", "later");
    let bodies = generate_large_bodies(1000);
    set_soft_limit(&broker, Resource::Fsize, Some(200_000));
    let mut accepted = publish_until_rejected(&mut broker.connect(), "t", &bodies).to_vec();
    assert!((1..200).contains(&accepted.len()), "accepted {} messages", accepted.len());
    assert_eq!(broker.fetch_topic_stats("t")["message_count"], accepted.len());
    assert_delivers(&broker, "t", "live", &accepted);

    set_soft_limit(&broker, Resource::Fsize, None);
    wait_until("a publish to be accepted", || {
        broker.http().post("/pub?topic=t", "new").status == 200
    });
    accepted.push("new".into());
    broker.restart();
    assert_delivers(&broker, "t", "later", &accepted);
    assert_no_quarantined_files(&broker);
}
