//! Records the result of every publish, for comparison with the deliveries.

use std::collections::HashSet;
use std::fmt;
use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nsq_broker_tests::Client;
use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};

use crate::wait_until;

/// A numbered message.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Body {
    pub producer: String,
    pub number: u64,
    /// The publish time, or the Unix epoch if the body has none.
    pub publish_time: SystemTime,
}

impl Body {
    /// Creates a body with the current time as its publish time.
    pub fn new(producer: &str, number: u64) -> Self {
        Self { producer: producer.to_owned(), number, publish_time: SystemTime::now() }
    }

    /// Encodes the body as JSON, for topics whose settings read message fields.
    pub fn to_json(&self) -> String {
        json!({ "producer": self.producer, "id": self.to_string() }).to_string()
    }

    /// Parses the text or JSON encoding of a body.
    pub fn parse(text: &str) -> Self {
        if let Ok(Value::Object(fields)) = serde_json::from_str(text) {
            return Self::parse(fields["id"].as_str().expect("the JSON body has no id"));
        }
        let mut words = text.split(' ');
        let producer = words.next().unwrap().to_owned();
        let mut parse_number = || {
            words.next().map_or(0, |word| word.parse().expect("the body has a non-numeric field"))
        };
        Self {
            producer,
            number: parse_number(),
            publish_time: UNIX_EPOCH + Duration::from_nanos(parse_number()),
        }
    }
}

impl fmt::Display for Body {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let publish_time = self.publish_time.duration_since(UNIX_EPOCH).unwrap().as_nanos();
        write!(formatter, "{} {} {publish_time}", self.producer, self.number)
    }
}

/// Records the broker's response to each publish of a scenario. Producers report to it over TCP.
pub struct DeliveryVerifier {
    pub address: SocketAddr,
    shared: Arc<SharedState>,
}

#[derive(Default)]
struct SharedState {
    log: Mutex<PublishLog>,
    resumed: Condvar,
}

#[derive(Default)]
struct PublishLog {
    acknowledged: Vec<Body>,
    failures: Vec<(String, Body)>,
    producer_count: usize,
    is_paused: bool,
}

impl DeliveryVerifier {
    /// Accepts producer connections on a free port of `ip`.
    pub(crate) fn listen(ip: IpAddr) -> Self {
        let listener = TcpListener::bind((ip, 0)).unwrap();
        let verifier = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = verifier.shared.clone();
        thread::spawn(move || {
            for producer in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || shared.record_reports(&producer));
            }
        });
        verifier
    }

    /// Makes new producers wait after their first publish, which creates the topic on their
    /// sidecar.
    pub fn pause_producers(&self) {
        self.shared.log.lock().is_paused = true;
    }

    /// Releases the producers that [`Self::pause_producers`] blocked.
    pub fn resume_producers(&self) {
        self.shared.log.lock().is_paused = false;
        self.shared.resumed.notify_all();
    }

    /// Returns all acknowledged messages, in the order reported.
    pub fn list_acknowledged(&self) -> Vec<Body> {
        self.shared.log.lock().acknowledged.clone()
    }

    /// Returns the number of acknowledged messages.
    pub fn count_acknowledged(&self) -> usize {
        self.shared.log.lock().acknowledged.len()
    }

    /// Returns the error code of each failed publish.
    pub fn list_failures(&self) -> Vec<String> {
        self.list_failed_publishes().into_iter().map(|(code, _)| code).collect()
    }

    /// Returns the error code and the message of each failed publish.
    pub fn list_failed_publishes(&self) -> Vec<(String, Body)> {
        self.shared.log.lock().failures.clone()
    }

    /// Publishes `count` messages directly to `hub` and records them as acknowledged.
    pub fn publish(&self, hub: SocketAddr, producer: &str, count: u64) -> Vec<Body> {
        let bodies: Vec<_> = (0..count).map(|number| Body::new(producer, number)).collect();
        let texts: Vec<_> = bodies.iter().map(Body::to_string).collect();
        Client::connect(hub).publish_batch("orders", &texts);
        self.shared.log.lock().acknowledged.extend_from_slice(&bodies);
        bodies
    }

    /// Waits for `message_count` more acknowledgments, from at least `producer_count` producers.
    #[track_caller]
    pub fn wait_for_more_acks(&self, message_count: usize, producer_count: usize) {
        let initial_count = self.count_acknowledged();
        wait_until("more messages are acknowledged", || {
            let new_bodies = &self.shared.log.lock().acknowledged[initial_count..];
            let senders: HashSet<_> = new_bodies.iter().map(|body| &body.producer).collect();
            new_bodies.len() >= message_count && senders.len() >= producer_count
        });
    }

    /// Waits until exactly `count` messages are acknowledged.
    #[track_caller]
    pub fn wait_for_ack_count(&self, count: usize) {
        wait_until(&format!("{count} messages are acknowledged"), || {
            self.count_acknowledged() == count
        });
    }

    /// Waits until exactly `count` producers are connected. At 0, all reports have been recorded.
    #[track_caller]
    pub fn wait_for_producers(&self, count: usize) {
        wait_until(&format!("{count} producers are connected"), || {
            self.shared.log.lock().producer_count == count
        });
    }
}

impl SharedState {
    fn record_reports(&self, producer: &TcpStream) {
        self.log.lock().producer_count += 1;
        for (index, line) in BufReader::new(producer).lines().map_while(Result::ok).enumerate() {
            let mut log = self.log.lock();
            match line.split_once(' ').expect("expected a response and a body") {
                ("OK", body) => log.acknowledged.push(Body::parse(body)),
                (code, body) => log.failures.push((code.to_owned(), Body::parse(body))),
            }
            if index == 0 {
                self.resumed.wait_while(&mut log, |log| log.is_paused);
                (&mut &*producer).write_all(b"\n").ok();
            }
        }
        self.log.lock().producer_count -= 1;
    }
}
