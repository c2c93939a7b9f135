//! Opens and closes the brokers of the shards that a hub leads.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use nsq_catalog::{Catalog, UpdateScope};
use nsq_log::{Directory, Store};
use tokio::sync::watch;

use super::{Host, LedShards};
use crate::broker::{Broker, Leadership};
use crate::disk_io::run_disk_io;

/// About this many catalog entries are merged into an opening shard before other tasks run.
const ENTRIES_PER_MERGE: usize = 256;

/// Closes a broker whose opening is cancelled, since its tasks would keep it alive.
struct CloseGuard(Option<Arc<Broker>>);

impl Drop for CloseGuard {
    fn drop(&mut self) {
        self.0.iter().for_each(|broker| broker.close());
    }
}

impl Host {
    /// Opens a shard's broker in `directory` with the local broker's revision, and then makes it
    /// visible. It does not wait for a newer revision that is being applied. It is cancel safe.
    pub(crate) async fn open_shard(
        &self,
        leadership: Leadership,
        directory: Directory,
    ) -> anyhow::Result<Arc<Broker>> {
        let shard = leadership.shard;
        anyhow::ensure!(self.get_shard(shard).is_none(), "shard {shard} is already open");
        let (shared, local) = (self.shared.clone(), self.local.clone());
        let inherited_sequence = local.catalog().read(Catalog::sequence);
        let desired_state = self.find_desired_state();
        let mut guard = run_disk_io(directory, move |directory| {
            let store = Store::open_shard(directory.clone())?;
            let catalog = local.catalog().copy_in_parts();
            let broker = Broker::open(shared, store, Some(leadership), catalog);
            let broker = broker.map_err(io::Error::other)?;
            // Only this deletes what the shard's catalog declares and the local one has never had.
            if let Some(state) = desired_state {
                broker.catalog().edit_catalog(|catalog| {
                    catalog
                        .apply_desired_topics(&state, &catalog.list_topics_with_removals(&state));
                });
            }
            Ok(CloseGuard(Some(broker)))
        })
        .await?;
        let broker = guard.0.clone().expect("the guard has a broker");
        self.insert_shard(shard, &broker, inherited_sequence).await;
        guard.0 = None;

        // After the insertion, so that the shard misses no revision that arrives meanwhile.
        if let Some(state) = self.find_desired_state() {
            let shard_broker = broker.clone();
            let revision = async move { shard_broker.catalog().apply_desired_state(&state).await };
            broker.lifecycle().spawn(revision);
        }
        let port = self.replication().expect("a hub has a replication port");
        broker.lifecycle().spawn(wait_for_history(
            broker.clone(),
            shard,
            port.watch_started_shards(),
        ));

        let (mut changes, notifier) =
            (broker.watch_changes(), self.local.topics().changes().clone());
        broker.lifecycle().spawn(async move {
            notifier.notify();
            while changes.changed().await.is_ok() {
                notifier.notify();
            }
        });
        Ok(broker)
    }

    /// Makes the `broker` of `shard` visible once it has the local catalog's changes since
    /// `sequence`, up to that catalog's revision.
    async fn insert_shard(&self, shard: u32, broker: &Arc<Broker>, mut sequence: u64) {
        loop {
            let revision;
            (sequence, revision) = self.merge_local_changes(broker, sequence).await;
            // Under the local catalog's lock, so that the hub reports no revision that the shard lacks.
            let is_inserted = self.local.catalog().read(|catalog| {
                self.shards.send_if_modified(|shards| {
                    let is_current = catalog.revision() == revision;
                    shards.extend(is_current.then(|| (shard, broker.clone())));
                    is_current
                })
            });
            if is_inserted {
                return;
            }
        }
    }

    /// Merges the local catalog's changes since `sequence` into `broker`, and returns the sequence
    /// number and the revision that it then has. The changes can be a whole revision, so they are
    /// merged in parts of whole topics, and the revision comes last.
    async fn merge_local_changes(&self, broker: &Broker, sequence: u64) -> (u64, u64) {
        let (local, scope) = (self.local.catalog(), UpdateScope::All);
        let (end_sequence, header) = local.read(|catalog| {
            (catalog.sequence(), catalog.collect_changes_since(catalog.sequence(), scope))
        });
        let mut next_topic = Some(String::new());
        while let Some(first_topic) = next_topic {
            if !first_topic.is_empty() {
                tokio::task::yield_now().await;
            }
            let part;
            (part, next_topic) = local.read(|catalog| {
                catalog.collect_part(sequence, scope, &first_topic, ENTRIES_PER_MERGE)
            });
            broker.catalog().merge(part);
        }
        let revision = header.revision;
        broker.catalog().merge(header);
        (end_sequence, revision)
    }

    /// Closes the broker of `shard` at once, if it is open.
    pub(crate) fn close_shard(&self, shard: u32) {
        let Some(broker) = self.get_shard(shard) else { return };
        self.remove_shard(shard, &broker);
        broker.close();
        self.local.topics().changes().notify();
    }

    /// Returns the broker of `shard`, if it is open.
    pub(crate) fn get_shard(&self, shard: u32) -> Option<Arc<Broker>> {
        self.shards.borrow().get(&shard).cloned()
    }

    /// Returns a receiver of the open shards.
    pub(crate) fn watch_shards(&self) -> watch::Receiver<LedShards> {
        self.shards.subscribe()
    }
}

/// Marks the history of the `broker` of `shard` as complete once it has merged the catalog of each
/// other shard in `started_shards`. That matters only while none has a history, as in a new cluster.
async fn wait_for_history(
    broker: Arc<Broker>,
    shard: u32,
    mut started_shards: watch::Receiver<Option<BTreeSet<u32>>>,
) {
    let mut links = broker.peers().watch_hub_links();
    loop {
        let merged_shards: BTreeSet<u32> =
            links.borrow_and_update().values().copied().chain([shard]).collect();
        let is_complete = (started_shards.borrow_and_update().as_ref())
            .is_some_and(|shards| shards.is_subset(&merged_shards));
        if is_complete {
            return broker.catalog().edit_catalog(Catalog::mark_history_complete);
        }
        let result = tokio::select! {
            biased;
            result = links.changed() => result,
            result = started_shards.changed() => result,
        };
        if result.is_err() {
            return;
        }
    }
}
