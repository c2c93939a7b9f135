//! Measures a broker that holds many messages with scattered delays.

use std::time::{Duration, Instant, SystemTime};

use nsq_broker_tests::{Broker, Client, wire};
use nsq_load::{MAX_RDY_COUNT, format_channel_name, format_topic_name};

use super::time::{measure_median_millis, restart_until_delivery};
use super::{measure_servers, time_in_process};
use crate::fixture::Fixture;
use crate::measurement::{Measurements, Metric};

/// The number of DPUBs that are sent before their replies are read.
const PIPELINE_LEN: u64 = 500;

/// How long deliveries are timed.
const TIMED_DURATION: Duration = Duration::from_secs(10);

/// One fresh message is published for this many timed deliveries.
const DELIVERIES_PER_FRESH_MESSAGE: u64 = 10;

/// Publishes `count` messages, of which a thousand become due each second. Then it times their
/// delivery and that of fresh messages, and `runs` restarts.
pub fn measure_scattered(fixture: &mut Fixture, count: u64, runs: u16) -> Measurements {
    let (broker, body_len) = (fixture.broker(), fixture.load().workload.body_len);
    broker.create_channel(&format_topic_name(0), &format_channel_name(0));
    let publish_all = || publish_scattered(broker, count, body_len);
    let mut measurements = measure_servers(&fixture.pids(), || time_in_process(publish_all));

    let (max_lateness, finished_count) = measure_max_lateness(broker, body_len);
    measurements.insert(Metric::MaxLateness, max_lateness.as_secs_f64() * 1e3);
    let peak_bytes = broker.measure_usage().peak_resident_bytes;
    measurements.insert(Metric::Peak, peak_bytes as f64 / super::MIB);

    let restart_time =
        measure_median_millis(runs, || restart_until_delivery(fixture, Broker::kill).1);
    measurements.insert(Metric::AfterKill, restart_time);
    let unfinished_count = fixture.count_unfinished().unwrap_or(0);
    assert!(unfinished_count >= count - finished_count, "only {unfinished_count} messages remain");
    measurements
}

/// The body is the delay, so that a message's due time follows from its timestamp.
fn encode_publish(delay_ms: u64, body_len: usize) -> Vec<u8> {
    let line = format!("DPUB {} {delay_ms}", format_topic_name(0));
    wire::encode_command(&line, format!("{delay_ms:0body_len$}"))
}

fn publish_scattered(broker: &Broker, count: u64, body_len: usize) -> u64 {
    let (mut producer, mut rng) = (broker.connect(), fastrand::Rng::with_seed(1));
    for _ in 0..count / PIPELINE_LEN {
        let commands = (0..PIPELINE_LEN).map(|_| encode_publish(rng.u64(1..=count), body_len));
        producer.send(Vec::from_iter(commands).concat());
        (0..PIPELINE_LEN).for_each(|_| assert_eq!(producer.read_frame().unwrap().summary(), "OK"));
    }
    count
}

/// Consumes the overdue messages, and then returns the longest time from a due time to its
/// delivery. Also returns the number of delayed messages that it finished.
fn measure_max_lateness(broker: &Broker, body_len: usize) -> (Duration, u64) {
    let mut producer = broker.connect();
    let mut consumer =
        broker.connect().subscribe(&format_topic_name(0), &format_channel_name(0), MAX_RDY_COUNT);
    let mut finished_count = 0;
    let mut finish_next = |consumer: &mut Client| {
        let message = consumer.read_message();
        let delay = Duration::from_millis(message.text().parse().unwrap());
        let due_time = SystemTime::UNIX_EPOCH + Duration::from_nanos(message.timestamp_ns) + delay;
        consumer.finish(&message);
        finished_count += u64::from(!delay.is_zero());
        due_time.elapsed().unwrap_or_default()
    };
    // Delayed messages arrive in due order, so the first loop ends once none is overdue.
    while finish_next(&mut consumer) > Duration::from_millis(10) {}

    let (start, mut max_lateness) = (Instant::now(), Duration::ZERO);
    while start.elapsed() < TIMED_DURATION {
        producer.call_ok(encode_publish(0, body_len));
        for _ in 0..DELIVERIES_PER_FRESH_MESSAGE {
            max_lateness = max_lateness.max(finish_next(&mut consumer));
        }
    }
    (max_lateness, finished_count)
}
