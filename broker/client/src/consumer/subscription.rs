//! One connection of a consumer.

use std::sync::Arc;
use std::time::Duration;

use nsq_protocol::frame;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::{BatchSender, ConsumerState, Message};
use crate::Connection;
use crate::frame_reader::{FrameReader, MessageData, OwnedFrame};

/// The time allowed for a clean close after CLS. A pod's default grace period is 30 s.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(25);

/// A subscribed connection: it receives messages, and sends FIN, REQ, RDY and CLS.
pub struct Subscription {
    shared: Arc<ConsumerState>,
    max_ready: u32,
    state: Mutex<State>,
    writer_wakeup: Notify,
}

#[derive(Default)]
struct State {
    commands: Vec<u8>,
    ready: u32,
    /// The number of messages received and not yet finished or requeued.
    in_flight_count: usize,
    has_sent_cls: bool,
    /// Whether the broker has confirmed CLS.
    is_close_confirmed: bool,
}

impl Subscription {
    /// Serves `connection` until it fails, or closes cleanly after the consumer stops.
    pub async fn run(
        shared: &Arc<ConsumerState>,
        connection: Connection,
        deliveries: &mut Option<BatchSender>,
    ) -> anyhow::Result<()> {
        let subscription = Arc::new(Self {
            shared: shared.clone(),
            max_ready: connection.max_rdy_count,
            state: Mutex::default(),
            writer_wakeup: Notify::new(),
        });
        shared.subscriptions.lock().push(subscription.clone());
        shared.rdy_wakeup.notify_one();
        let (input, output) = tokio::io::split(connection.stream);
        let stop = async {
            shared.shutdown.cancelled().await;
            subscription.stop();
            sleep(CLOSE_TIMEOUT).await;
        };
        let result = tokio::select! {
            Err(error) = subscription.run_read_loop(input, deliveries) => Err(error),
            Err(error) = subscription.run_write_loop(output) => Err(error.into()),
            () = stop => Err(anyhow::anyhow!("messages were still in flight {CLOSE_TIMEOUT:?} after CLS")),
        };
        shared.subscriptions.lock().retain(|other| !Arc::ptr_eq(other, &subscription));
        shared.rdy_wakeup.notify_one();
        let state = subscription.state.lock();
        if state.is_close_confirmed && state.in_flight_count == 0 { Ok(()) } else { result }
    }

    /// Returns the state of the consumer that owns this connection.
    pub fn shared(&self) -> &ConsumerState {
        &self.shared
    }

    async fn run_read_loop(
        self: &Arc<Self>,
        mut input: impl AsyncRead + Unpin,
        deliveries: &mut Option<BatchSender>,
    ) -> anyhow::Result<()> {
        let config = &self.shared.client.config;
        let read_timeout =
            config.read_timeout.max(2 * config.heartbeat_interval.unwrap_or_default());
        let mut frames = FrameReader::new(config.max_msg_size);
        loop {
            frames.fill_buffer(&mut input, read_timeout).await?;
            let (mut batch, mut is_close_confirmed) = (Vec::new(), false);
            while let Some(frame) = frames.next_frame()? {
                match frame {
                    OwnedFrame::Message(data) => batch.extend(self.accept_message(data)),
                    OwnedFrame::Response(text) if text == frame::CLOSE_WAIT => {
                        is_close_confirmed = true
                    }
                    OwnedFrame::Response(_) => {
                        self.update_state(|state| state.commands.extend(b"NOP\n"))
                    }
                    // After a fatal error, the broker closes the connection.
                    OwnedFrame::Error(error) => {
                        tracing::warn!("{}: {error}", self.shared.topic)
                    }
                }
            }
            if let Some(deliveries) = deliveries.as_ref().filter(|_| !batch.is_empty()) {
                // If the receiver is gone, dropping the batch requeues its messages.
                let _ = deliveries.send(batch);
            }
            if is_close_confirmed {
                *deliveries = None;
                self.update_state(|state| state.is_close_confirmed = true);
            }
        }
    }

    fn accept_message(self: &Arc<Self>, data: MessageData) -> Option<Message> {
        self.state.lock().in_flight_count += 1;
        let message = Message::new(data, self.clone());
        let max_attempts = self.shared.client.config.max_attempts;
        let Some(limit) = max_attempts.filter(|limit| message.attempts() > limit.get()) else {
            return Some(message);
        };
        tracing::warn!("discarding message {} after {limit} attempts", message.id().escape_ascii());
        message.discard();
        None
    }

    /// Writes queued commands, and shuts down the write side after the last FIN or REQ. The broker
    /// closes its side once it has read them.
    async fn run_write_loop(&self, mut output: impl AsyncWrite + Unpin) -> std::io::Result<()> {
        let mut commands = Vec::new();
        loop {
            self.writer_wakeup.notified().await;
            let is_last = {
                let mut state = self.state.lock();
                std::mem::swap(&mut commands, &mut state.commands);
                state.is_close_confirmed && state.in_flight_count == 0
            };
            output.write_all(&commands).await?;
            output.flush().await?;
            commands.clear();
            if is_last {
                return output.shutdown().await;
            }
        }
    }

    fn update_state(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        // If commands are queued, the writer has already been notified.
        if state.commands.is_empty() {
            self.writer_wakeup.notify_one();
        }
        change(&mut state);
    }

    /// Queues a REQ with `requeue_delay` for the message `id`, or a FIN if there is no delay.
    pub fn send_response(&self, id: &[u8; 16], requeue_delay: Option<Duration>) {
        self.update_state(|State { commands, in_flight_count, .. }| {
            *in_flight_count -= 1;
            commands.extend_from_slice(if requeue_delay.is_some() { b"REQ " } else { b"FIN " });
            commands.extend_from_slice(id);
            if let Some(delay) = requeue_delay {
                commands.extend(format!(" {}", delay.as_millis()).bytes());
            }
            commands.push(b'\n');
        });
    }

    /// Queues a RDY command if the count has changed.
    pub fn set_ready(&self, rdy_count: u32) {
        let max_in_flight = self.shared.client.config.max_in_flight as usize;
        self.update_state(|state| {
            // Timed-out messages are redelivered, so a stalled reader's memory would grow without
            // this limit.
            let ready = if state.in_flight_count > max_in_flight {
                0
            } else {
                rdy_count.min(self.max_ready)
            };
            if std::mem::replace(&mut state.ready, ready) != ready {
                state.commands.extend(format!("RDY {ready}\n").bytes());
            }
        });
    }

    /// Queues CLS, unless it was already sent.
    pub fn stop(&self) {
        self.update_state(|state| {
            if !std::mem::replace(&mut state.has_sent_cls, true) {
                state.commands.extend(b"CLS\n");
            }
        });
    }

    /// Returns whether the messages in flight have reached the RDY count.
    pub fn is_starved(&self) -> bool {
        let state = self.state.lock();
        state.in_flight_count > 0 && state.in_flight_count >= state.ready as usize
    }
}
