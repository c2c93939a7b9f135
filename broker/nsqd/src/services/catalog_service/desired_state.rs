//! Applies a revision of the desired state without stalling the broker's clients and links.

use std::sync::Arc;

use nsq_catalog::DesiredState;

use super::CatalogService;

/// Other tasks run after this many topics, or after those that make this many changes to entries.
const TOPICS_PER_EDIT: usize = 64;
const CHANGES_PER_EDIT: u64 = 512;

impl CatalogService {
    /// Applies the topics that differ from the previous desired state or that have changed since,
    /// and then the revision. If it is cancelled, the next call completes its work.
    pub async fn apply_desired_state(&self, desired_state: &Arc<DesiredState>) {
        let previous = self.applied_state.lock().clone();
        let (sequence, names) = self.read(|catalog| {
            let previous = previous.as_ref().map(|(state, sequence)| (&**state, *sequence));
            (catalog.sequence(), catalog.list_outdated_topics(desired_state, previous))
        });
        let mut names = names.chunks(1);
        while names.len() > 0 {
            self.edit_catalog(|catalog| {
                let max_sequence = catalog.sequence() + CHANGES_PER_EDIT;
                for name in names.by_ref().take(TOPICS_PER_EDIT) {
                    catalog.apply_desired_topics(desired_state, name);
                    if catalog.sequence() >= max_sequence {
                        break;
                    }
                }
            });
            if names.len() > 0 {
                tokio::task::yield_now().await;
            }
        }
        if self.edit_catalog(|catalog| catalog.complete_revision(desired_state)) {
            *self.applied_state.lock() = Some((desired_state.clone(), sequence));
        }
    }
}
