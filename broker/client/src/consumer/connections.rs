//! Discovers a consumer's brokers, and maintains a connection to each.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::{BatchSender, ConsumerState, Subscription};
use crate::{Connection, Lookup, Node};

const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

/// Where a consumer finds brokers.
#[derive(Clone)]
pub enum Source {
    /// A fixed list of TCP addresses.
    Brokers(Vec<String>),
    /// The brokers that lookup lists for the topic, polled periodically.
    Lookup(Box<Lookup>),
}

impl Source {
    /// Spawns the tasks that connect to the brokers. For a fixed list, it first connects to each,
    /// and fails if every attempt fails.
    pub(super) async fn start_connections(
        self,
        shared: &Arc<ConsumerState>,
        deliveries: BatchSender,
    ) -> anyhow::Result<()> {
        let addresses = match self {
            Self::Brokers(addresses) => BTreeSet::from_iter(addresses),
            Self::Lookup(lookup) => {
                let shared = shared.clone();
                tokio::spawn(async move {
                    shared
                        .shutdown
                        .run_until_cancelled(run_lookup_loop(&shared, *lookup, deliveries))
                        .await
                });
                return Ok(());
            }
        };
        let mut attempts = join_all(addresses.iter().map(|address| shared.connect(address))).await;
        if attempts.iter().all(Result::is_err) {
            return attempts.pop().transpose().map(drop);
        }
        for (address, attempt) in addresses.into_iter().zip(attempts) {
            let connection_loop = shared.clone().run_connection_loop(
                address,
                Some(attempt),
                deliveries.clone(),
                |_| true,
            );
            shared.tasks.spawn(connection_loop);
        }
        Ok(())
    }
}

async fn run_lookup_loop(shared: &Arc<ConsumerState>, lookup: Lookup, deliveries: BatchSender) {
    let config = &shared.client.config;
    let listed_addresses = watch::Sender::new(BTreeSet::new());
    let mut connection_tasks = HashMap::<String, JoinHandle<()>>::new();
    let mut startup_delay = MIN_RETRY_DELAY;
    loop {
        match lookup.find_brokers(&shared.topic).await {
            Ok(nodes) => {
                _ = listed_addresses.send_replace(nodes.iter().map(Node::tcp_address).collect())
            }
            Err(error) => tracing::warn!("{error:#}"),
        }
        connection_tasks.retain(|_, task| !task.is_finished());
        for address in listed_addresses.borrow().iter() {
            connection_tasks.entry(address.clone()).or_insert_with(|| {
                let listed_addresses = listed_addresses.subscribe();
                let is_listed = move |address: &str| listed_addresses.borrow().contains(address);
                let (address, deliveries) = (address.clone(), deliveries.clone());
                shared
                    .tasks
                    .spawn(shared.clone().run_connection_loop(address, None, deliveries, is_listed))
            });
        }
        // Poll sooner while no broker is listed, because a topic is often created just after its
        // consumer starts.
        startup_delay = if connection_tasks.is_empty() {
            startup_delay.saturating_mul(2)
        } else {
            Duration::MAX
        };
        let jitter = 1.0 + config.lookupd_poll_jitter * fastrand::f64();
        sleep(config.lookupd_poll_interval.min(startup_delay).mul_f64(jitter)).await;
    }
}

impl ConsumerState {
    async fn connect(&self, address: &str) -> anyhow::Result<Connection> {
        self.client.subscribe(address, &self.topic, &self.channel).await
    }

    /// Connects and reconnects to one broker, until the consumer stops or the broker is both
    /// disconnected and no longer listed.
    async fn run_connection_loop(
        self: Arc<Self>,
        address: String,
        mut attempt: Option<anyhow::Result<Connection>>,
        deliveries: BatchSender,
        is_listed: impl Fn(&str) -> bool,
    ) {
        let (mut deliveries, mut retry_delay) = (Some(deliveries), Duration::ZERO);
        let name = format!("{}/{}", self.topic, self.channel);
        loop {
            if attempt.is_none() {
                let retry = async {
                    sleep(retry_delay.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                    if is_listed(&address) { Some(self.connect(&address).await) } else { None }
                };
                attempt = self.shutdown.run_until_cancelled(retry).await.flatten();
            }
            match attempt.take() {
                None => return,
                Some(Err(error)) => tracing::warn!("{name}: {error:#}"),
                Some(Ok(connection)) => {
                    tracing::info!("{name}: subscribed at {address}");
                    let start_time = Instant::now();
                    if let Err(error) = Subscription::run(&self, connection, &mut deliveries).await
                    {
                        tracing::warn!("{name}: lost the connection to {address}: {error:#}");
                    }
                    if start_time.elapsed() > MAX_RETRY_DELAY {
                        retry_delay = Duration::ZERO;
                    }
                }
            }
            retry_delay = (retry_delay * 2).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        }
    }
}
