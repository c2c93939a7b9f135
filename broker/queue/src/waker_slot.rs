use std::task::Waker;

/// Stores the waker of the one task that polls for some output.
#[derive(Debug, Default)]
pub(crate) struct WakerSlot(Option<Waker>);

impl WakerSlot {
    /// Replaces the stored waker, unless it wakes the same task.
    pub fn register(&mut self, waker: &Waker) {
        if !self.0.as_ref().is_some_and(|stored| stored.will_wake(waker)) {
            self.0 = Some(waker.clone());
        }
    }

    /// Wakes the registered task, if any, and clears the slot.
    pub fn wake(&mut self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }
}

/// Wakes the task, so that its next poll finds that the channel or topic was deleted.
impl Drop for WakerSlot {
    fn drop(&mut self) {
        self.wake();
    }
}
