//! Writes the statuses of each namespace in a task of its own, so that slow or failing writes delay
//! neither the desired state nor the statuses of another namespace.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::status_writer::{StatusUpdate, StatusWriter};
use super::triggers::{Trigger, TriggerSender};
use super::{RECONCILE_TIMEOUT, log_errors};
use crate::metrics::METRICS;

/// Keeps a batch short while thousands of statuses change; its writes trigger the next one. A large
/// batch, whose reconcile costs more, keeps an eighth of its updates, up to what is written well
/// within [`RECONCILE_TIMEOUT`].
const BATCH_LEN_RANGE: (usize, usize) = (256, 4096);
const MAX_CONCURRENT_WRITES: usize = 8;
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// The namespace whose reconcile computed a batch, and the namespace of its resources.
type BatchKey = (String, String);

/// The batches that are being written. Dropping it stops them.
pub struct StatusBatches {
    writer: StatusWriter,
    triggers: TriggerSender,
    /// For each running batch, whether a later one was dropped.
    running: Arc<Mutex<HashMap<BatchKey, bool>>>,
    tasks: Mutex<JoinSet<()>>,
}

impl StatusBatches {
    pub fn new(writer: StatusWriter, triggers: TriggerSender) -> Self {
        Self { writer, triggers, running: Arc::default(), tasks: Mutex::default() }
    }

    /// Starts writing `updates` in `namespace`, which a reconcile of `source` has computed. If the
    /// previous batch is still running, `source` is reconciled again after it instead.
    pub fn start_batch(&self, source: &str, namespace: String, mut updates: Vec<StatusUpdate>) {
        let key = (source.to_owned(), namespace);
        if *self
            .running
            .lock()
            .entry(key.clone())
            .and_modify(|is_dropped| *is_dropped = true)
            .or_default()
        {
            return;
        }
        // A Propagating status that waits is usually superseded, which saves its write.
        updates
            .sort_by_cached_key(|update| (!update.changes_conditions(), update.is_propagating()));
        updates.truncate((updates.len() / 8).clamp(BATCH_LEN_RANGE.0, BATCH_LEN_RANGE.1));
        let (writer, triggers, running) =
            (self.writer.clone(), self.triggers.clone(), self.running.clone());
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async move {
            let start_time = Instant::now();
            let errors = write_statuses(&writer, updates).await;
            if log_errors(&key.1, &errors) {
                METRICS.record_reconcile(start_time.elapsed(), true);
                tokio::time::sleep(RETRY_DELAY).await;
            }
            if running.lock().remove(&key) == Some(true) || !errors.is_empty() {
                triggers.send(Trigger::Namespace(key.0));
            }
        });
    }
}

async fn write_statuses(writer: &StatusWriter, updates: Vec<StatusUpdate>) -> Vec<anyhow::Error> {
    let writes: Vec<_> = updates.into_iter().map(|update| writer.write_status(update)).collect();
    let results = stream::iter(writes).buffer_unordered(MAX_CONCURRENT_WRITES).collect::<Vec<_>>();
    match tokio::time::timeout(RECONCILE_TIMEOUT, results).await {
        Ok(results) => results.into_iter().filter_map(Result::err).collect(),
        Err(_) => vec![anyhow::anyhow!("timed out after {RECONCILE_TIMEOUT:?} writing statuses")],
    }
}
