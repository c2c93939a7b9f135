//! A client in a sidecar's pod that pipelines numbered messages, batched or deferred.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use nsq_net::SocketAddrs;
use nsqd::Broker;
use serde_json::json;
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::process::get_elapsed_time;
use crate::shared_state::{ORDERED_TOPIC, SharedState};
use crate::wire::{RESPONSE_FRAME, add_length_prefix, build_padding, read_frame};

/// Publishes to one topic, and records the replies in its verifier.
pub struct Producer {
    topic: &'static str,
    shared: Arc<SharedState>,
    /// Whether the sidecar has received SIGTERM, after which it rejects publishes by design.
    is_terminating: watch::Receiver<bool>,
    rng: Rng,
}

/// One command.
struct Publish {
    command: Vec<u8>,
    numbers: Range<u64>,
    due_time: Duration,
    is_duplicate: bool,
}

impl Producer {
    pub fn new(
        topic: &'static str,
        shared: Arc<SharedState>,
        is_terminating: watch::Receiver<bool>,
        rng: Rng,
    ) -> Self {
        Self { topic, shared, is_terminating, rng }
    }

    /// Publishes to `broker` until the producers are stopped, and reconnects after each error.
    pub async fn run(mut self, broker: Arc<Broker>) {
        while self.shared.is_producing() {
            let (client_stream, broker_stream) = tokio::io::duplex(1 << 16);
            tokio::spawn(nsqd::tcp::serve(
                broker.clone(),
                Box::new(broker_stream),
                SocketAddrs::LOOPBACK,
            ));
            if let Err(error) = self.publish_until_error(client_stream).await
                && !*self.is_terminating.borrow()
            {
                tracing::info!(self.topic, %error, "a publish has failed");
                self.shared.lock_verifier(self.topic).publish_errors.push(error.to_string());
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn publish_until_error(&mut self, mut stream: DuplexStream) -> io::Result<()> {
        stream.write_all(b"  V2").await?;
        let first_key = self.rng.u64(..1 << 40);
        let mut remaining_burst_count = 0u8;
        while self.shared.is_producing() {
            let publish_count = if remaining_burst_count > 0 { 1 } else { self.rng.u8(1..4) };
            let publishes =
                Vec::from_iter((0..publish_count).map(|_| self.build_publish(first_key)));
            let send_time = get_elapsed_time();
            for publish in &publishes {
                stream.write_all(&publish.command).await?;
            }
            for Publish { numbers, due_time, is_duplicate, .. } in publishes {
                read_ok(&mut stream).await?;
                let mut verifier = self.shared.lock_verifier(self.topic);
                verifier.max_publish_latency =
                    verifier.max_publish_latency.max(get_elapsed_time() - send_time);
                match is_duplicate {
                    true => verifier.duplicates.extend(numbers),
                    false => verifier.acknowledged.extend(numbers.map(|number| (number, due_time))),
                }
            }
            // A burst makes logs preallocate, and handoffs overlap.
            remaining_burst_count = match remaining_burst_count {
                0 if self.rng.u8(..60) == 0 => self.rng.u8(20..30),
                count => count.saturating_sub(1),
            };
            let max_pause_ms = if remaining_burst_count > 0 { 5 } else { 800 };
            sleep(Duration::from_millis(self.rng.u64(..max_pause_ms))).await;
        }
        Ok(())
    }

    fn build_publish(&mut self, first_key: u64) -> Publish {
        let (topic, rng, mut verifier) =
            (self.topic, &mut self.rng, self.shared.lock_verifier(self.topic));
        let delay_ms = if rng.u8(..10) == 0 { rng.u64(1..3000) } else { 0 };
        let count = if delay_ms == 0 { rng.u64(1..5) } else { 1 };
        let numbers = verifier.next_number..verifier.next_number + count;
        verifier.next_number = numbers.end;
        // A duplicate may come from another producer, long after the original was delivered.
        let original_number = (topic == ORDERED_TOPIC && rng.u8(..5) == 0)
            .then(|| rng.choice(verifier.deliveries.keys()).map(|(_, number)| *number))
            .flatten();
        let encode_body = |number: u64| {
            let (key, padding) =
                (json!((delay_ms == 0).then_some(first_key + number % 3)), build_padding(number));
            let id_field = if topic == ORDERED_TOPIC { "once" } else { "id" };
            let id = original_number.unwrap_or(number);
            let body =
                format!(r#"{{"{id_field}":{id},"n":{number},"key":{key},"pad":"{padding}"}}"#);
            add_length_prefix(body.as_bytes())
        };
        let bodies: Vec<_> = numbers.clone().flat_map(encode_body).collect();
        let command = match delay_ms {
            0 => [
                format!("MPUB {topic}\n").into(),
                add_length_prefix(&[&(count as u32).to_be_bytes(), &*bodies].concat()),
            ],
            _ => [format!("DPUB {topic} {delay_ms}\n").into(), bodies],
        };
        let due_time = get_elapsed_time() + Duration::from_millis(delay_ms);
        Publish {
            command: command.concat(),
            numbers,
            due_time,
            is_duplicate: original_number.is_some(),
        }
    }
}

async fn read_ok(stream: &mut DuplexStream) -> io::Result<()> {
    loop {
        match read_frame(stream).await? {
            (RESPONSE_FRAME, reply) if reply == b"OK" => return Ok(()),
            (RESPONSE_FRAME, _heartbeat) => {}
            (_, error) => return Err(io::Error::other(String::from_utf8_lossy(&error))),
        }
    }
}
