//! A client with one connection, which finishes or requeues messages and records them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::time::{sleep, timeout};

use crate::broker::CLIENT_PORT;
use crate::node::Node;
use crate::process::get_elapsed_time;
use crate::shared_state::SharedState;
use crate::verifier::Delivery;
use crate::wire::{MESSAGE_FRAME, add_length_prefix, build_padding, read_frame};

/// Twice the heartbeat interval.
const READ_TIMEOUT: Duration = Duration::from_secs(4);
const RECONNECT_DELAY: Duration = Duration::from_millis(300);

/// What a consumer reads, and from where.
#[derive(Clone, Copy, Debug)]
pub struct Subscription {
    pub broker: Node,
    pub topic: &'static str,
    pub channel: &'static str,
}

/// Consumes forever, and reconnects after each failure.
pub async fn run_consumer(subscription: Subscription, shared: Arc<SharedState>, mut rng: Rng) {
    loop {
        let Err(_) = consume(subscription, &shared, &mut rng).await;
        sleep(RECONNECT_DELAY).await;
    }
}

async fn consume(subscription: Subscription, shared: &SharedState, rng: &mut Rng) -> io::Result<!> {
    let Subscription { broker, topic, channel } = subscription;
    let mut stream = BufReader::new(shared.network.connect(Node::Consumers, broker, CLIENT_PORT));
    let identify_body = add_length_prefix(br#"{"heartbeat_interval": 2000}"#);
    let commands = format!("SUB {topic} {channel}\nRDY {}\n", rng.choice([1, 3, 50]).unwrap());
    stream.write_all(&[b"  V2IDENTIFY\n", &*identify_body, commands.as_bytes()].concat()).await?;
    loop {
        let (frame_type, data) = timeout(READ_TIMEOUT, read_frame(&mut stream)).await??;
        if frame_type != MESSAGE_FRAME {
            stream.write_all(b"NOP\n").await?;
            continue;
        }
        let (header, body) = data.split_at(26);
        let body: Value = serde_json::from_slice(body).unwrap();
        let number = body["n"].as_u64().unwrap();
        assert_eq!(body["pad"], build_padding(number));
        let delivery = Delivery {
            time: get_elapsed_time(),
            broker,
            key: body["key"].as_u64(),
            timestamp: u64::from_be_bytes(header[..8].try_into().unwrap()),
            attempts: u16::from_be_bytes(header[8..10].try_into().unwrap()),
            id: str::from_utf8(&header[10..]).unwrap().to_owned(),
            is_finished: rng.u8(..20) > 0,
        };
        let has_delays = shared.config.has_delays;
        let command = match delivery.is_finished {
            true => format!("FIN {}\n", delivery.id),
            false => format!(
                "REQ {} {}\n",
                delivery.id,
                if has_delays && rng.u8(..3) == 0 { 1500 } else { 0 }
            ),
        };
        tracing::debug!(topic, channel, number, ?delivery, "received a message");
        shared.lock_verifier(topic).deliveries.entry((channel, number)).or_default().push(delivery);
        if has_delays && rng.u8(..100) == 0 {
            sleep(Duration::from_millis(rng.u64(..400))).await;
        }
        stream.write_all(command.as_bytes()).await?;
    }
}
