//! statsd, and the latency percentiles that it shares with `/stats`.

use std::net::UdpSocket;
use std::time::Instant;

use nsq_broker_tests::WAIT_TIMEOUT;
use serde_json::json;

use crate::support::*;

#[test]
fn statsd_receives_gauges_and_counter_deltas() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    server.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let broker = create_nsqd()
        .with_flag(format!("--statsd-address={}", server.local_addr().unwrap()))
        .with_flag("--statsd-interval=200ms")
        .with_flag("--statsd-udp-packet-size=300")
        .with_flag("--statsd-exclude-ephemeral")
        .with_flag("--broadcast-address=fd00::1")
        .with_flag("--broadcast-http-port=80")
        .with_flag("--e2e-processing-latency-percentile=0.99")
        .start();
    let _tail = broker.connect().subscribe("t", "tail#ephemeral", 0);
    broker.create_channel("t", "c");
    let (mut counter_sum, mut names) = (0, Vec::new());
    let mut packet = [0; 2000];
    for total in [3, 6] {
        publish_each(&broker, "t", &["a", "b", "c"]);
        let mut has_received_depth = false;
        while !has_received_depth {
            let len = server.recv(&mut packet).unwrap();
            assert!(len <= 300 && packet[len - 1] == b'\n');
            for line in str::from_utf8(&packet[..len]).unwrap().lines() {
                let line = line.strip_prefix("nsq.[fd00__1]_80.").expect(line);
                let (name, value) = line.split_once(':').unwrap();
                if name == "topic.t.message_count" {
                    counter_sum += value.strip_suffix("|c").unwrap().parse::<u64>().unwrap();
                }
                has_received_depth |= line == format!("topic.t.channel.c.depth:{total}|g");
                names.push(name.to_owned());
            }
        }
        assert_eq!(counter_sum, total);
    }
    assert!(!names.iter().any(|name| name.contains("ephemeral")));
    for name in ["topic.t.channel.c.e2e_processing_latency_99", "mem.heap_in_use_bytes"] {
        assert!(names.iter().any(|received| received == name), "{name}");
    }
}

#[test]
fn latency_is_measured_from_publish_to_fin() {
    let broker = create_nsqd().with_flag("--e2e-processing-latency-percentile=0.5,1.0").start();
    broker.create_channel("t", "idle");
    let start = Instant::now();
    let mut consumer = broker.connect().subscribe("t", "c", 10);
    broker.connect().publish_deferred("t", SECOND / 2, "slow");
    broker.connect().publish_batch("t", &generate_bodies(3));
    consumer.consume(4);
    broker.wait_until_finished("t", "c");

    for entry in [broker.fetch_channel_stats("t", "c"), broker.fetch_topic_stats("t")] {
        let latency = &entry["e2e_processing_latency"];
        assert_eq!(
            (&latency["count"], &latency["percentiles"][1]["quantile"]),
            (&json!(4), &json!(1.0))
        );
        let get_seconds =
            |index: usize| latency["percentiles"][index]["value"].as_f64().unwrap() / 1e9;
        assert!(0.0 < get_seconds(0) && get_seconds(0) <= get_seconds(1), "{latency}");
        assert!(
            (0.48..start.elapsed().as_secs_f64() * 1.01).contains(&get_seconds(1)),
            "{latency}"
        );
    }
    assert_eq!(broker.fetch_channel_stats("t", "idle")["e2e_processing_latency"]["count"], 0);
    assert!(broker.http().get("/stats").body.contains("e2e%: 0.0ns, 0.0ns\n"));
}
