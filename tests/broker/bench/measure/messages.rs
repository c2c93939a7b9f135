//! Measures the deletion of one message, and the path of dead letters.

use std::time::{Duration, Instant};

use nsq_load::{MAX_RDY_COUNT, format_channel_name, format_topic_name};

use super::{measure_servers, throughput, time_in_process, wait_for_message_count};
use crate::fixture::Fixture;
use crate::measurement::{Measurements, Metric};

/// Measures the time to delete, by its id, a message behind `backlog` others.
pub fn measure_delete(fixture: &Fixture, backlog: u64) -> Measurements {
    drop(throughput::fill_backlog(fixture, backlog));
    let (broker, topic) = (fixture.broker(), format_topic_name(0));
    let mut consumer = broker.connect().subscribe(&topic, "id#ephemeral", 1);
    broker.connect().publish(&topic, "last");
    let (channel, id) = (format_channel_name(0), consumer.read_message().id);
    drop(consumer);

    let start = Instant::now();
    let target = format!("/messages/delete?topic={topic}&channel={channel}&id={id}");
    assert_eq!(broker.http().post(&target, "").assert_ok().json()["deleted"], 1);
    let time = start.elapsed().as_secs_f64() * 1e3;
    wait_for_message_count(fixture, backlog);
    [(Metric::ResponseTime, time)].into()
}

/// Measures the rate at which `count` messages fail, are read as dead letters, and are redriven.
pub fn measure_redrive(fixture: &Fixture, count: u64) -> Measurements {
    drop(throughput::fill_backlog(fixture, count));
    let (broker, topic, channel) = (fixture.broker(), format_topic_name(0), format_channel_name(0));
    let run = || {
        let mut consumer = broker.connect().subscribe(&topic, &channel, MAX_RDY_COUNT);
        for _ in 0..count {
            let message = consumer.read_message();
            consumer.requeue(&message, Duration::ZERO);
        }
        consumer.send_ready(0);
        let dead_letter_topic = format!("{topic}.{channel}.dead");
        let mut archiver = broker.connect().subscribe(&dead_letter_topic, "archive", MAX_RDY_COUNT);
        archiver.consume(count as usize);
        wait_for_message_count(fixture, 0);
        let target = format!("/channel/redrive?topic={topic}&channel={channel}");
        assert_eq!(broker.http().post(&target, "").assert_ok().json()["redriven"], count);
        count
    };
    let measurements = measure_servers(&fixture.pids(), || time_in_process(run));
    wait_for_message_count(fixture, count);
    measurements
}
