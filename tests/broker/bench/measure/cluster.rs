//! Measures failover, catch-up, and delivery past a slow consumer.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use nsq_broker_tests::{Client, Frame, WAIT_TIMEOUT, wait_until, wire};
use nsq_load::{format_channel_name, format_topic_name};

use super::time::{publish_at_rate, summarize_latencies};
use crate::fixture::Fixture;
use crate::measurement::{Measurements, Metric};

const SLOW_HANDLER_DURATION: Duration = Duration::from_millis(500);
const SLOW_CONSUMER_PUBLISH_RATE: u32 = 100;
/// The time allowed for new subscriptions to reach the hubs.
const SUBSCRIPTION_DELAY: Duration = Duration::from_millis(200);
const BUSY_DURATION: Duration = Duration::from_secs(10);
const BACKLOG_PER_TOPIC: usize = 10;

/// Kills the hub that has every topic's backlog. Measures the time until a sidecar acknowledges a
/// publish, and until each topic has delivered there. Until the kill, that hub also receives
/// publishes to `busy_topic_count` other topics, so its replicas differ.
pub fn measure_failover(fixture: &mut Fixture, busy_topic_count: usize) -> Measurements {
    let (load, channel) = (*fixture.load(), format_channel_name(0));
    let bodies = vec![vec![b'x'; load.workload.body_len]; BACKLOG_PER_TOPIC];
    let topics = Vec::from_iter((0..load.topics).map(format_topic_name));
    let (hub, sidecar) =
        (fixture.cluster_mut().hubs[0].address("TCP"), fixture.broker().address("TCP"));
    call_concurrently(hub, &topics, |topic| {
        wire::encode_command(&format!("MPUB {topic}"), wire::encode_batch(&bodies))
    });
    let mut consumers =
        call_concurrently(sidecar, &topics, |topic| format!("SUB {topic} {channel}\n").into());
    let mut producer = fixture.broker().connect();
    producer.publish("probe", "before");
    sleep(SUBSCRIPTION_DELAY);
    if busy_topic_count > 0 {
        let batch = wire::encode_batch(&bodies);
        let publisher = thread::spawn(move || publish_until_closed(hub, busy_topic_count, &batch));
        sleep(BUSY_DURATION);
        assert!(!publisher.is_finished(), "a publish failed before the kill");
    }

    let start = Instant::now();
    fixture.cluster_mut().hubs[0].kill();
    consumers.iter_mut().for_each(|consumer| consumer.send_ready(BACKLOG_PER_TOPIC as u32));
    producer.publish("probe", "after");
    let publish_time = start.elapsed();
    for consumer in &mut consumers {
        let messages = consumer.consume(BACKLOG_PER_TOPIC);
        assert!(messages.iter().map(|message| &message.body).eq(&bodies), "a body was altered");
    }
    [(Metric::FirstOk, publish_time), (Metric::AfterKill, start.elapsed())]
        .map(|(metric, time)| (metric, time.as_secs_f64() * 1e3))
        .into()
}

/// Keeps an MPUB of `batch` outstanding on each of `topic_count` topics, until one gets no `OK`.
fn publish_until_closed(
    address: SocketAddr,
    topic_count: usize,
    batch: &[u8],
) -> Option<Infallible> {
    let encode_command = |index| wire::encode_command(&format!("MPUB busy-{index}"), batch);
    let mut publishers = Vec::from_iter(
        (0..topic_count).map(|index| (Client::connect(address), encode_command(index))),
    );
    publishers.iter_mut().for_each(|(client, command)| client.send(command));
    loop {
        for (client, command) in &mut publishers {
            client
                .read_frame_with_timeout(WAIT_TIMEOUT)
                .ok()?
                .filter(|frame| frame.summary() == "OK")?;
            client.try_send(command).ok()?;
        }
    }
}

/// Sends a command for each topic on a connection of its own, and then waits for every `OK`.
fn call_concurrently(
    address: SocketAddr,
    topics: &[String],
    encode_command: impl Fn(&str) -> Vec<u8>,
) -> Vec<Client> {
    let mut clients = Vec::from_iter(topics.iter().map(|_| Client::connect(address)));
    clients.iter_mut().zip(topics).for_each(|(client, topic)| client.send(encode_command(topic)));
    clients.iter_mut().for_each(|client| assert_eq!(client.read_frame().unwrap().summary(), "OK"));
    clients
}

/// Measures the time from the start of a hub with an empty volume until it is in sync with a shard
/// that holds `backlog` messages.
pub fn measure_catch_up(fixture: &mut Fixture, backlog: u64) -> Measurements {
    let (topic, channel) = (format_topic_name(0), format_channel_name(0));
    fixture.create_generator().run_to_completion(backlog).unwrap();
    let cluster = fixture.cluster_mut();
    cluster.hubs[1].wipe();
    for shard in 0..2 {
        cluster.discovery.wait_for_record(shard, |record| record.in_sync.keys().eq(&[0]));
    }

    let start = Instant::now();
    cluster.hubs[1].restart();
    cluster.discovery.wait_for_record(0, |record| record.in_sync.contains_key(&1));
    let seconds = start.elapsed().as_secs_f64();

    cluster.wait_until_replicated();
    cluster.hubs[0].kill();
    wait_until("the new replica to serve the backlog", || {
        cluster.hubs[1].fetch_channel_stats(&topic, &channel)["depth"] == backlog
    });
    [(Metric::Rate, backlog as f64 / seconds), (Metric::ResponseTime, seconds * 1e3)].into()
}

/// Measures the latency of every delivery, with a slow consumer on the producer's sidecar and an
/// idle one on another.
pub fn measure_slow_consumer(fixture: &Fixture, duration: Duration) -> Measurements {
    let slow_consumer =
        fixture.broker().connect().subscribe(&format_topic_name(0), &format_channel_name(0), 1);
    let idle_consumer = Client::from_socket(fixture.subscribe(0, 0, fixture.load().ready));
    sleep(SUBSCRIPTION_DELAY);
    let (sender, latencies) = mpsc::channel();
    for (consumer, handler_duration) in
        [(slow_consumer, SLOW_HANDLER_DURATION), (idle_consumer, Duration::ZERO)]
    {
        let sender = sender.clone();
        thread::spawn(move || run_consumer_loop(consumer, handler_duration, &sender));
    }
    let count = publish_at_rate(fixture, SLOW_CONSUMER_PUBLISH_RATE, duration);
    let receive = |_| latencies.recv_timeout(WAIT_TIMEOUT).expect("a message was not delivered");
    let measurements = summarize_latencies(Vec::from_iter((0..count).map(receive)));
    super::wait_for_message_count(fixture, 0);
    assert_eq!(latencies.try_recv(), Err(TryRecvError::Empty), "a message was delivered twice");
    measurements
}

/// Sends each message's latency in microseconds to `latencies`, until the connection closes.
fn run_consumer_loop(mut consumer: Client, handler_duration: Duration, latencies: &Sender<f64>) {
    while let Ok(Some(Frame::Message(message))) = consumer.read_frame_with_timeout(WAIT_TIMEOUT) {
        let publish_time = SystemTime::UNIX_EPOCH + Duration::from_nanos(message.timestamp_ns);
        latencies.send(publish_time.elapsed().unwrap_or_default().as_secs_f64() * 1e6).ok();
        sleep(handler_duration);
        consumer.finish(&message);
    }
}
