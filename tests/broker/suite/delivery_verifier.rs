//! Generates random traffic on topic `t`, and verifies deliveries against acknowledged publishes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use nsq_broker_tests::{Broker, Client, Frame, Message, wait_until, wire};

const POLL_TIMEOUT: Duration = Duration::from_millis(20);

/// Keeps the backlog small on a fast machine.
const MAX_COMMANDS_PER_RUN: usize = 300;

/// Records published, acknowledged and finished messages by their sequence numbers.
#[derive(Default)]
pub struct DeliveryVerifier {
    published_count: u64,
    acknowledged: BTreeSet<u64>,
    /// For each channel, the messages for which a FIN was sent.
    finished: HashMap<&'static str, BTreeSet<u64>>,
    /// The id and timestamp of each message at its first delivery.
    identities: HashMap<u64, (String, u64)>,
    numbers_by_id: HashMap<String, u64>,
}

impl DeliveryVerifier {
    /// Checks a delivery against all earlier ones, and returns the message's sequence number.
    fn check_delivery(&mut self, message: &Message) -> u64 {
        let number = u64::from_be_bytes(*message.body.first_chunk().unwrap());
        assert!(
            number < self.published_count && message.body == generate_body(number),
            "modified body: {message:?}"
        );
        let identity = (message.id.clone(), message.timestamp_ns);
        assert_eq!(*self.identities.entry(number).or_insert(identity.clone()), identity);
        assert_eq!(*self.numbers_by_id.entry(identity.0).or_insert(number), number, "{message:?}");
        number
    }

    /// Records `message` as finished on `channel`, and returns the FIN command to send.
    fn record_finish(&mut self, channel: &'static str, message: &Message) -> String {
        let number = self.check_delivery(message);
        self.finished.entry(channel).or_default().insert(number);
        format!("FIN {}\n", message.id)
    }

    /// Consumes `channel` from `consumer_broker` until it is empty on all `brokers`, and asserts
    /// that every acknowledged message was finished.
    pub fn drain_and_verify(
        &mut self,
        channel: &'static str,
        consumer_broker: &Broker,
        brokers: &[&Broker],
    ) {
        let mut consumer = consumer_broker.connect().subscribe("t", channel, 2500);
        wait_until("the channel to drain", || {
            while let Ok(frame) = consumer.read_frame_with_timeout(POLL_TIMEOUT) {
                let Some(Frame::Message(message)) = frame else { panic!("unexpected {frame:?}") };
                consumer.send(self.record_finish(channel, &message));
            }
            brokers.iter().all(|broker| broker.count_unfinished("t", channel) == 0)
        });
        let lost: Vec<_> = self.acknowledged.difference(&self.finished[channel]).collect();
        let total = self.acknowledged.len();
        assert!(
            lost.is_empty(),
            "{channel} lost {} of {total} messages, starting at {}",
            lost.len(),
            lost[0]
        );
        println!("{channel} received all {total} acknowledged messages");
    }
}

/// Generates a body: the sequence number, then pseudorandom bytes seeded by it. One body in 1000 is
/// larger than a segment.
fn generate_body(number: u64) -> Vec<u8> {
    let mut random = Rng::with_seed(number);
    let len = if random.u16(..1000) == 0 { 70_000 } else { random.usize(1..40) * 8 };
    let mut body = random.u64(..).to_be_bytes().repeat(len / 8);
    body[..8].copy_from_slice(&number.to_be_bytes());
    body
}

fn run_producer(mut producer: Client, verifier: &Mutex<DeliveryVerifier>, mut random: Rng) {
    for _ in 0..MAX_COMMANDS_PER_RUN {
        let count = if random.u8(..4) == 0 { random.u64(2..20) } else { 1 };
        let numbers = {
            let mut verifier = verifier.lock().unwrap();
            verifier.published_count += count;
            verifier.published_count - count..verifier.published_count
        };
        let bodies: Vec<_> = numbers.clone().map(generate_body).collect();
        let command = match &bodies[..] {
            [body] if random.bool() => wire::encode_command("PUB t", body),
            [body] => wire::encode_command(&format!("DPUB t {}", random.u32(..200)), body),
            _ => wire::encode_command("MPUB t", wire::encode_batch(&bodies)),
        };
        let Some(response) = producer.try_send(command).ok().and_then(|()| producer.read_frame())
        else {
            return;
        };
        if response != Frame::Response("OK".into()) {
            // A broker that is shutting down can reject a publish.
            return assert!(response.summary().ends_with("PUB_FAILED"), "{response:?}");
        }
        verifier.lock().unwrap().acknowledged.extend(numbers);
    }
}

/// Finishes most messages, requeues some, and leaves a few in flight until no more arrive.
fn run_consumer(
    mut consumer: Client,
    verifier: &Mutex<DeliveryVerifier>,
    mut random: Rng,
    should_stop: &AtomicBool,
) {
    let mut postponed_commands = String::new();
    while !should_stop.load(Relaxed) {
        let message = match consumer.read_frame_with_timeout(POLL_TIMEOUT) {
            Ok(Some(Frame::Message(message))) => message,
            Ok(None) => return,
            // A prefetched message is released when its link closes, so FIN or REQ can fail.
            Ok(Some(frame)) if matches!(frame.summary(), "E_FIN_FAILED" | "E_REQ_FAILED") => {
                continue;
            }
            Ok(Some(frame)) => panic!("unexpected {frame:?}"),
            // A sidecar that is shutting down waits for these.
            Err(_) => {
                let _ = consumer.try_send(std::mem::take(&mut postponed_commands));
                continue;
            }
        };
        let mut verifier = verifier.lock().unwrap();
        verifier.check_delivery(&message);
        let command = match random.u8(..20) {
            0 => {
                postponed_commands += &format!("REQ {} 0\n", message.id);
                continue;
            }
            1 => format!("REQ {} 0\n", message.id),
            2 => format!("REQ {} {}\n", message.id, random.u32(..200)),
            _ => verifier.record_finish("busy", &message),
        };
        drop(verifier);
        // If the broker has exited, the next read reports it.
        let _ = consumer.try_send(command);
    }
}

/// Stops the consumers even if the test panics.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Publishes to each of `brokers` and consumes the channel `busy` from each, and calls
/// `inject_fault` after a random delay.
pub fn inject_fault_under_load(
    verifier: &Mutex<DeliveryVerifier>,
    random: &mut Rng,
    brokers: &mut [&mut Broker],
    inject_fault: impl FnOnce(&mut [&mut Broker]),
) {
    let count_acknowledged = || verifier.lock().unwrap().acknowledged.len();
    let (count_before, should_stop) = (count_acknowledged(), AtomicBool::new(false));
    // One run in five can last long enough for checkpoints, and for segments to be freed.
    let max_duration_us = if random.u8(..5) == 0 { 1_200_000 } else { 50_000 };
    thread::scope(|scope| {
        let _stop = StopOnDrop(&should_stop);
        for broker in brokers.iter().flat_map(|broker| [broker; 2]) {
            let (consumer, client_random) =
                (broker.connect().subscribe("t", "busy", 200), random.fork());
            scope.spawn(|| run_consumer(consumer, verifier, client_random, &should_stop));
            let (producer, client_random) = (broker.connect(), random.fork());
            scope.spawn(|| run_producer(producer, verifier, client_random));
        }
        wait_until("a publish to be acknowledged", || count_acknowledged() > count_before);
        thread::sleep(Duration::from_micros(random.u64(..max_duration_us)));
        inject_fault(brokers);
    });
}
