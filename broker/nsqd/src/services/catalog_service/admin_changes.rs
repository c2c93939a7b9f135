//! Applies the requests that create, delete, empty, pause and rewind topics and channels.

use nsq_catalog::{Action, AdminError, Change};
use nsq_queue::{Nanos, SECOND, Topic};

use super::CatalogService;

/// Bounds the effect on the catalog of a message's timestamp, which a tenant's sidecar chooses.
const MAX_CLOCK_STEP: Nanos = 7 * 24 * 3600 * SECOND;

impl CatalogService {
    /// Like [`Self::apply_change`], but a creation must pass [`Self::admit_creation`].
    pub async fn apply_client_change(
        &self,
        change: &Change,
        namespace: Option<&str>,
    ) -> Result<(), AdminError> {
        let key = change.to_key();
        // Admitting a channel would create its topic, which this request must not.
        if change.action == Action::Create
            && (key.is_topic() || self.read(|catalog| catalog.has_topic(&key.topic)))
        {
            self.admit_creation(&key, namespace)
                .map_err(|error| AdminError::Unavailable(error.to_string()))?;
        }
        self.apply_change(change).await
    }

    /// Applies an admin change and stores it. In a cluster, links then send it to other brokers.
    pub async fn apply_change(&self, change: &Change) -> Result<(), AdminError> {
        let (name, now) = (&change.topic, self.compute_change_time(&change.topic));
        self.edit(|reconciler| {
            reconciler.check_open().map_err(|error| AdminError::Unavailable(error.to_string()))?;
            reconciler.catalog_mut().apply_change(change, now)
        })?;
        let mut is_unsaved = false;
        if change.action == Action::Create && !self.node.is_sidecar() {
            // Another thread's edit may have taken this one's error.
            is_unsaved = self.open_unless_failed(name).map_or(true, |topic| {
                topic.and_then(|topic| topic.with_topic(Topic::save_changes)).transpose().is_err()
            });
        }
        if is_unsaved
            || self.reconciler.lock().is_pending(name)
            || self.topics.get_open_error(name).is_some()
        {
            return Err(AdminError::Unavailable(format!(
                "cannot apply the change to topic {name} due to a disk error; see the broker's log"
            )));
        }
        // A topic stores its own creation and channels, which startup restores to the catalog.
        if change.action != Action::Create {
            self.save().await.map_err(|error| {
                AdminError::Unavailable(format!("cannot save the catalog: {error}"))
            })?;
        }
        Ok(())
    }

    /// Returns the time of a change to the topic `name`. Emptying compares it with timestamps, which
    /// are in the future after the clock steps back.
    fn compute_change_time(&self, name: &str) -> Nanos {
        let newest_timestamp = (self.topics.get(name))
            .and_then(|topic| topic.with_topic(|topic, _| topic.newest_timestamp()));
        let wall_time = self.node.clock().now().wall;
        (newest_timestamp.unwrap_or(0).saturating_add(1))
            .clamp(wall_time, wall_time.saturating_add(MAX_CLOCK_STEP))
    }
}
