//! Measures latencies and the duration of single operations.

use std::fs;
use std::ops::Add;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nsq_broker_tests::{Broker, Message, WAIT_TIMEOUT};
use nsq_load::{
    MAX_RDY_COUNT, body, compute_percentile, format_channel_name, format_topic_name,
    measure_latencies,
};
use serde_json::json;

use super::{MIB, throughput, wait_for_message_count};
use crate::fixture::Fixture;
use crate::measurement::{Measurements, Metric};
use crate::server::Server;

/// Measures the latency from publish to delivery.
pub fn measure_latency(
    fixture: &Fixture,
    client_buffering: bool,
    duration: Duration,
) -> Measurements {
    let (broker, topic) = (fixture.broker(), format_topic_name(0));
    let settings = if client_buffering { json!({}) } else { json!({ "output_buffer_size": -1 }) };
    let consumer = broker.connect().identify(settings).subscribe(
        &topic,
        &format_channel_name(0),
        MAX_RDY_COUNT,
    );
    let sockets = (broker.connect().into_socket(), consumer.into_socket());
    let body_len = fixture.load().workload.body_len;
    summarize_latencies(measure_latencies(sockets, &topic, body_len, duration).unwrap())
}

/// Returns the percentiles of `latencies`, which are in microseconds.
pub fn summarize_latencies(mut latencies: Vec<f64>) -> Measurements {
    [(Metric::P50, 50), (Metric::P99, 99)]
        .map(|(metric, percent)| (metric, compute_percentile(&mut latencies, percent)))
        .into()
}

/// Sends `rate` PUBs a second for `duration`, and returns their number.
pub fn publish_at_rate(fixture: &Fixture, rate: u32, duration: Duration) -> u32 {
    let (topic, body) = (format_topic_name(0), body::build_template(&fixture.load().workload));
    let (mut producer, interval) = (fixture.broker().connect(), Duration::from_secs(1) / rate);
    let (start, count) = (Instant::now(), duration.div_duration_f64(interval).ceil() as u32);
    for number in 1..=count {
        producer.publish(&topic, &body);
        sleep((interval * number).saturating_sub(start.elapsed()));
    }
    count
}

/// Measures the CPU usage of the producer's broker at `rate` PUBs a second.
pub fn measure_low_rate_cpu(fixture: &Fixture, rate: u32, duration: Duration) -> Measurements {
    let warm_up_count = publish_at_rate(fixture, rate, duration / 10);
    let read_cpu_times = || Vec::from_iter(fixture.list_brokers().map(read_thread_cpu_time));
    let times_before = read_cpu_times();
    let count = publish_at_rate(fixture, rate, duration);
    // Scaled to the nominal rate, so that a broker gains nothing by falling behind it.
    let scale = f64::from(rate) / f64::from(count) * 1e3;
    let mut millicores = (read_cpu_times().into_iter().zip(times_before))
        .map(|(after, before)| (after - before).as_secs_f64() * scale);
    wait_for_message_count(fixture, (warm_up_count + count).into());
    let mut measurements = Measurements::from([(Metric::Millicores, millicores.next().unwrap())]);
    measurements.extend(millicores.reduce(f64::add).map(|sum| (Metric::HubMillicores, sum)));
    measurements
}

/// Returns the CPU time of the live threads. The process's total has a resolution of only 10 ms.
fn read_thread_cpu_time(broker: &Broker) -> Duration {
    let threads = fs::read_dir(format!("/proc/{}/task", broker.pid().as_raw_pid())).unwrap();
    let nanoseconds = threads.filter_map(|thread| {
        let statistics = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        statistics.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(nanoseconds.sum())
}

/// Measures the time from a restart to the first delivery. Publishes `backlog` messages once, then
/// restarts `runs` times per signal.
pub fn measure_restart(fixture: &mut Fixture, backlog: u64, runs: u16) -> Measurements {
    drop(throughput::fill_backlog(fixture, backlog));
    let template = body::build_template(&fixture.load().workload);
    let mut median_after = |stop_broker: fn(&mut Broker)| {
        measure_median_millis(runs, || {
            let (first, time) = restart_until_delivery(fixture, stop_broker);
            assert_eq!(first.body[8..], template[8..]);
            // Go nsqd loses its in-memory messages on SIGKILL.
            if fixture.server() == Server::Ours {
                wait_for_message_count(fixture, backlog);
            }
            time
        })
    };
    let after_kill = median_after(Broker::kill);
    [(Metric::AfterKill, after_kill), (Metric::AfterTerm, median_after(Broker::terminate))].into()
}

/// Stops the broker with `stop_broker`, and starts it again. Returns its first message, and the time
/// from the start until that arrived.
pub fn restart_until_delivery(
    fixture: &mut Fixture,
    stop_broker: fn(&mut Broker),
) -> (Message, Duration) {
    let broker = fixture.broker_mut();
    stop_broker(broker);
    let start = Instant::now();
    broker.respawn();
    while !broker.read_log().contains("TCP: listening on ") && start.elapsed() < WAIT_TIMEOUT {
        sleep(Duration::from_micros(200));
    }
    let first = broker
        .connect()
        .subscribe(&format_topic_name(0), &format_channel_name(0), 1)
        .read_message();
    (first, start.elapsed())
}

/// Measures the response time of a GET for `target`.
pub fn measure_scrape(fixture: &Fixture, target: &str) -> Measurements {
    let (broker, workload) = (fixture.broker(), fixture.load().workload);
    let time = measure_median_millis(5, || {
        let (http, start) = (broker.http(), Instant::now());
        let response = http.get(target).assert_ok().body;
        let time = start.elapsed();
        let mentions = response.matches(&format_channel_name(workload.channels - 1)).count();
        assert!(mentions > 0 && mentions % fixture.load().topics == 0, "every channel is listed");
        time
    });
    let peak = broker.measure_usage().peak_resident_bytes as f64 / MIB;
    [(Metric::ResponseTime, time), (Metric::Peak, peak)].into()
}

/// Measures the time to create topics by publishing one message to each.
pub fn measure_new_topics(fixture: &Fixture) -> Measurements {
    let (mut generator, start) = (fixture.create_generator(), Instant::now());
    generator.run_to_completion(1).unwrap();
    let time = start.elapsed().as_secs_f64() * 1e3;
    wait_for_message_count(fixture, fixture.load().topics as u64);
    [(Metric::ResponseTime, time)].into()
}

/// Returns the median of `runs` results of `run`, in milliseconds.
pub fn measure_median_millis(runs: u16, mut run: impl FnMut() -> Duration) -> f64 {
    compute_percentile(&mut Vec::from_iter((0..runs).map(|_| run().as_secs_f64() * 1e3)), 50)
}
