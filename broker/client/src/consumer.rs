//! A subscription to one channel, on every broker that has its topic.

mod connections;
mod flow_control;
mod message;
mod subscription;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Client;
pub use connections::Source;
use flow_control::FlowControl;
pub use message::Message;
use subscription::Subscription;

type BatchSender = mpsc::UnboundedSender<Vec<Message>>;

/// Receives a channel's messages from a set of brokers, and reconnects when a connection fails.
pub struct Consumer {
    shared: Arc<ConsumerState>,
    /// Bounded in effect by the connections' RDY counts.
    deliveries: mpsc::UnboundedReceiver<Vec<Message>>,
}

/// The state shared by a consumer, its connections and its messages.
struct ConsumerState {
    client: Client,
    topic: String,
    channel: String,
    flow_control: Mutex<FlowControl>,
    /// Mirrors `flow`, so that a success needs no lock while there is no backoff.
    is_backing_off: AtomicBool,
    subscriptions: Mutex<Vec<Arc<Subscription>>>,
    rdy_wakeup: Notify,
    shutdown: CancellationToken,
    tasks: TaskTracker,
}

impl Consumer {
    /// Subscribes to `channel` of `topic`. Fails if `source` lists brokers and every subscription
    /// fails. After `shutdown` is cancelled, no more messages are requested.
    pub async fn start(
        client: Client,
        source: Source,
        (topic, channel): (&str, &str),
        shutdown: &CancellationToken,
    ) -> anyhow::Result<Self> {
        let (sender, deliveries) = mpsc::unbounded_channel();
        let shared = Arc::new(ConsumerState {
            flow_control: Mutex::new(FlowControl::new(client.config.clone())),
            client,
            topic: topic.to_owned(),
            channel: channel.to_owned(),
            is_backing_off: AtomicBool::new(false),
            subscriptions: Mutex::default(),
            rdy_wakeup: Notify::new(),
            shutdown: shutdown.child_token(),
            tasks: TaskTracker::new(),
        });
        let consumer = Self { shared: shared.clone(), deliveries };
        if let Some(result) =
            shutdown.run_until_cancelled(source.start_connections(&shared, sender)).await
        {
            result?;
        }
        tokio::spawn(async move {
            shared.shutdown.run_until_cancelled(shared.run_flow_control_loop()).await
        });
        Ok(consumer)
    }

    /// Waits for messages, and returns all that have arrived. Returns `None` once the consumer has
    /// stopped and the last message has been returned.
    pub async fn next(&mut self) -> Option<Vec<Message>> {
        let mut batch = self.deliveries.recv().await?;
        while let Ok(more) = self.deliveries.try_recv() {
            batch.extend(more);
        }
        Some(batch)
    }

    /// Returns whether some connection is at its RDY count, and so receives nothing until a message
    /// is finished or requeued.
    pub fn is_starved(&self) -> bool {
        self.shared.subscriptions.lock().iter().any(|subscription| subscription.is_starved())
    }

    /// Sends CLS on every connection, so that the brokers deliver no more messages.
    pub fn stop(&self) {
        self.shared.shutdown.cancel();
        self.shared.subscriptions.lock().iter().for_each(|subscription| subscription.stop());
    }

    /// Requeues the messages not yet returned, and waits until the brokers have received every FIN
    /// and REQ. The caller must finish or drop its messages first.
    pub async fn close(self) {
        let tasks = self.shared.tasks.clone();
        drop(self);
        tasks.close();
        tasks.wait().await;
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.stop();
    }
}

impl ConsumerState {
    /// Sets each connection's RDY count whenever the distribution may have changed.
    async fn run_flow_control_loop(&self) {
        loop {
            let deadline = {
                let (mut flow_control, subscriptions) =
                    (self.flow_control.lock(), self.subscriptions.lock());
                let now = Instant::now();
                subscriptions
                    .iter()
                    .zip(flow_control.distribute_rdy(subscriptions.len(), now))
                    .for_each(|(subscription, rdy_count)| {
                        subscription.set_ready(rdy_count);
                    });
                flow_control.next_deadline(now)
            };
            let _ = tokio::time::timeout_at(deadline.into(), self.rdy_wakeup.notified()).await;
        }
    }

    fn record_result(&self, is_success: bool) {
        if is_success && !self.is_backing_off.load(Relaxed) {
            return;
        }
        let mut flow_control = self.flow_control.lock();
        flow_control.record_result(is_success, Instant::now());
        self.is_backing_off.store(flow_control.is_backing_off(), Relaxed);
        self.rdy_wakeup.notify_one();
    }
}
