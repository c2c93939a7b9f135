//! The tasks that save the catalog, and retry what has failed on the disk.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::CatalogService;
use crate::disk_io::run_disk_io;

/// Coalesces a burst of changes into one write, and limits the rate of retries.
const SAVE_INTERVAL: Duration = Duration::from_millis(500);

/// Opening a topic may replay its log, so requests never retry it.
const REOPEN_INTERVAL: Duration = Duration::from_millis(500);

impl CatalogService {
    /// After each change, retries failed reconciliations and, in a cluster, saves the catalog.
    pub(super) async fn run_save_loop(self: Arc<Self>) {
        let mut changes = self.changes.subscribe();
        loop {
            sleep(SAVE_INTERVAL).await;
            changes.mark_unchanged();
            self.edit(|_| ());
            if self.node.is_clustered()
                && let Err(error) = self.save().await
            {
                tracing::error!(%error, "cannot save the catalog; retrying");
            } else if changes.changed().await.is_err() {
                return;
            }
        }
    }

    /// Saves the catalog without a delay while topics wait for that. [`Self::run_save_loop`] logs
    /// and retries a failure.
    pub(super) async fn run_home_save_loop(self: Arc<Self>) {
        loop {
            self.save_request.notified().await;
            if self.save().await.is_err() {
                sleep(SAVE_INTERVAL).await;
            }
        }
    }

    /// Retries the topics that failed to open.
    pub(super) async fn run_reopen_loop(self: Arc<Self>) {
        let mut changes = self.changes.subscribe();
        loop {
            if !self.topics.list_failed_names().is_empty() {
                sleep(REOPEN_INTERVAL).await;
                let (service, root) = (self.clone(), self.topics.storage().store().root().clone());
                _ = run_disk_io(root, move |_| {
                    service.reopen_failed_topics();
                    Ok(())
                })
                .await;
            } else if changes.changed().await.is_err() {
                return;
            }
        }
    }

    fn reopen_failed_topics(&self) {
        for name in self.topics.list_failed_names() {
            if let Ok(Some(_)) = self.open_topic(&name) {
                tracing::info!(topic = name, "opened a topic after an earlier failure");
            }
        }
    }
}
