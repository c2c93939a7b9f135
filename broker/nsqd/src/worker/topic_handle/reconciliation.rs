//! A topic is given its desired state under the catalog's lock, and applies it under its own, before
//! any other access. So whoever has seen an edit of the catalog finds the topic changed, although
//! the catalog's lock does not wait for the topic's checkpoint.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use nsq_queue::DesiredTopic;
use parking_lot::Mutex;

use super::{TopicHandle, TopicState};

/// The newest desired state that the topic has not applied.
#[derive(Debug, Default)]
pub(super) struct PendingDesired {
    desired: Mutex<Option<Box<DesiredTopic>>>,
    /// Whether `desired` is set, so that an access to the topic need not lock it.
    is_set: AtomicBool,
}

impl TopicHandle {
    /// Sets the settings, channels and routing that the next access applies. It does not lock the
    /// topic.
    pub fn set_desired(&self, desired: DesiredTopic) {
        self.set_acks(desired.settings.acks);
        let mut pending = self.pending_desired.desired.lock();
        *pending = Some(Box::new(desired));
        self.pending_desired.is_set.store(true, Ordering::Release);
    }

    /// Applies the desired state, unless an access has done so. After an error, set it again.
    pub fn complete_reconciliation(&self) -> io::Result<()> {
        self.with_state(|state, _| state.reconcile_error.take()).flatten().map_or(Ok(()), Err)
    }

    #[inline]
    pub(super) fn apply_pending_desired(&self, state: &mut TopicState) {
        if self.pending_desired.is_set.load(Ordering::Acquire) {
            self.reconcile(state);
        }
    }

    #[cold]
    fn reconcile(&self, state: &mut TopicState) {
        self.pending_desired.is_set.swap(false, Ordering::AcqRel);
        let desired = self.pending_desired.desired.lock().take();
        if let Some(desired) = desired {
            state.reconcile_error = state.topic.reconcile(&desired, self.clock.now()).err();
        }
    }
}
