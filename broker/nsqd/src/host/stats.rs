//! Collects the statistics of all brokers in a process.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use nsq_protocol::name;
use tokio::sync::OwnedMutexGuard;

use super::{CombinedTopic, Host};
use crate::broker::Broker;
use crate::disk_io::run_disk_io;

/// Excludes other queries of all topics until its last clone is dropped.
#[derive(Clone)]
pub(crate) struct BulkQueryGuard {
    _guard: Arc<OwnedMutexGuard<()>>,
}

impl Host {
    /// Waits until no other query of all topics is running.
    pub(crate) async fn lock_bulk_queries(&self) -> BulkQueryGuard {
        BulkQueryGuard { _guard: Arc::new(self.bulk_query_lock.clone().lock_owned().await) }
    }

    /// Runs a `query` of all topics on a thread that serves no clients. That thread holds `guard`,
    /// because it continues if the caller is cancelled.
    pub(crate) async fn run_bulk_query<R: Send + 'static>(
        self: &Arc<Self>,
        guard: BulkQueryGuard,
        query: impl FnOnce(&Self) -> R + Send + 'static,
    ) -> io::Result<R> {
        let host = self.clone();
        let directory = self.local.topics().storage().store().root().clone();
        run_disk_io(directory, move |_| {
            let _guard = guard;
            Ok(query(&host))
        })
        .await
    }

    /// Yields the statistics of the topic `filter`, or else of every topic in the order of names.
    pub(crate) fn iter_topic_stats(
        &self,
        filter: Option<&str>,
        includes_latency: bool,
    ) -> impl Iterator<Item = CombinedTopic> {
        let names: BTreeSet<_> = match filter {
            Some(name) => [name.to_owned()].into(),
            None => self
                .list_brokers()
                .iter()
                .flat_map(|broker| broker.catalog().list_topic_names())
                .collect(),
        };
        names.into_iter().filter_map(move |name| {
            // Locked first, so that a closing shard is counted exactly once.
            let closed_topics = self.closed_topics.lock();
            let mut topic = (self.list_brokers().iter())
                .filter_map(|broker| CombinedTopic::collect(broker, &name, includes_latency))
                .reduce(CombinedTopic::merge)?;
            if let Some(closed) = closed_topics.get(&name) {
                topic.add_closed(closed);
            }
            Some(topic)
        })
    }

    /// Describes the first disk error that makes a broker unhealthy, if there is one.
    pub(crate) fn find_disk_error(&self) -> Option<String> {
        self.list_brokers().iter().find_map(|broker| broker.topics().find_disk_error())
    }

    /// Removes `shard`, and keeps the counters of its `broker`. Otherwise the sums would decrease,
    /// which Prometheus and statsd take for a reset, and so count the remainder a second time.
    pub(super) fn remove_shard(&self, shard: u32, broker: &Broker) {
        let mut closed_topics = self.closed_topics.lock();
        // A shard has every topic, so this drops the counters of the deleted ones.
        let open_names = broker.topics().list().into_iter().map(|topic| topic.name().to_owned());
        let names = BTreeSet::from_iter(open_names.chain(closed_topics.keys().cloned()));
        let topics = names.into_iter().filter(|name| !name::is_ephemeral(name));
        let topics = topics.filter_map(|name| {
            let mut topic = CombinedTopic::collect(broker, &name, false)?;
            if let Some(closed) = closed_topics.get(&name) {
                topic.add_closed(closed);
            }
            Some((name, topic))
        });
        *closed_topics = topics.collect();
        self.shards.send_modify(|shards| _ = shards.remove(&shard));
    }
}
