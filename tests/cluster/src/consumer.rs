//! Runs `consumer.py` and records its deliveries.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use crate::{Body, DeliveryVerifier, get_repository_path, wait_for};

/// One delivery of a message to a consumer.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub body: Body,
    pub attempts: u16,
    pub received: SystemTime,
    is_finished: bool,
}

impl Delivery {
    /// Returns the time from publish to delivery.
    pub fn latency(&self) -> Duration {
        self.received.duration_since(self.body.publish_time).unwrap_or_default()
    }
}

/// A `consumer.py` process, which is killed on drop.
pub struct Consumer {
    process: Child,
    deliveries: Arc<Mutex<Vec<Delivery>>>,
}

impl Consumer {
    /// Starts `consumer.py` with the space-separated `flags`.
    pub fn start(flags: &str) -> Self {
        let mut process = Command::new("python3")
            .arg(get_repository_path("tests/cluster/consumer.py"))
            .args(flags.split_whitespace())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("cannot start python3");
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let consumer = Self { process, deliveries: Arc::default() };
        let deliveries = consumer.deliveries.clone();
        thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                let words: Vec<_> = line.splitn(3, ' ').collect();
                deliveries.lock().push(Delivery {
                    is_finished: words[0] == "finished",
                    attempts: words[1].parse().unwrap(),
                    body: Body::parse(words[2]),
                    received: SystemTime::now(),
                });
            }
        });
        consumer
    }

    /// Makes the consumer requeue its held messages and finish all later ones without delay.
    pub fn stop_delaying(&self) {
        self.process.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }

    /// Returns the deliveries that the consumer has finished.
    pub fn list_finished(&self) -> Vec<Delivery> {
        self.deliveries.lock().iter().filter(|delivery| delivery.is_finished).cloned().collect()
    }

    /// Counts the deliveries that the consumer held in flight because of `--hold`.
    pub fn count_held(&self) -> usize {
        self.deliveries.lock().iter().filter(|delivery| !delivery.is_finished).count()
    }

    /// Waits until every message acknowledged so far is finished. Returns all finished deliveries.
    #[track_caller]
    pub fn wait_for_all(&self, verifier: &DeliveryVerifier) -> Vec<Delivery> {
        self.wait_for_messages(&verifier.list_acknowledged())
    }

    /// Waits until every message in `expected` is finished. Returns all finished deliveries.
    #[track_caller]
    pub fn wait_for_messages(&self, expected: &[Body]) -> Vec<Delivery> {
        assert!(!expected.is_empty(), "the list of expected messages is empty");
        wait_for(|| {
            let finished = self.list_finished();
            let finished_bodies: HashSet<_> =
                finished.iter().map(|delivery| &delivery.body).collect();
            let mut missing = BTreeMap::<_, Vec<_>>::new();
            for body in expected.iter().filter(|body| !finished_bodies.contains(body)) {
                missing.entry(&body.producer).or_default().push(body.number);
            }
            let gaps = missing.iter().map(|(producer, numbers)| {
                let (first, last) = (&numbers[..numbers.len().min(20)], numbers[numbers.len() - 1]);
                format!("{} of {producer}, from {first:?} to {last}", numbers.len())
            });
            match gaps.collect::<Vec<_>>().join("; ") {
                gaps if gaps.is_empty() => Ok(finished),
                gaps => Err(format!("of {} messages, these are missing: {gaps}", expected.len())),
            }
        })
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
