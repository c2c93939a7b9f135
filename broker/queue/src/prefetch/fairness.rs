use super::{PREFETCH_TIMEOUT, STALL_TIMEOUT};
use crate::{NEVER, Nanos};

/// Keeps other sources from starving a hub. When a slow client becomes ready, local messages and
/// those of a nearer hub arrive first, and this hub's are returned. So it then gets *priority*: the
/// next delivery is reserved for it. A delivery from the hub resets this state.
#[derive(Debug, Default)]
pub(super) struct Fairness {
    return_count: u64,
    /// The time of the return that gave the hub its priority, while it has one.
    start_time: Option<Nanos>,
    /// When the priority expires. It is set once a client waits for the hub.
    deadline: Option<Nanos>,
}

impl Fairness {
    /// Since when the hub has had priority.
    pub fn start_time(&self) -> Option<Nanos> {
        self.start_time
    }

    /// When [`Self::expire`] is next needed.
    pub fn deadline(&self) -> Nanos {
        self.deadline.unwrap_or(NEVER)
    }

    /// Records that messages were returned because no client was ready.
    pub fn record_return(&mut self, now: Nanos) {
        self.return_count += 1;
        self.start_time.get_or_insert(now);
        self.deadline = None;
    }

    /// Starts the timeout of the priority, unless it is running. It is short at first, since another
    /// consumer may have emptied the hub, and grows with each return, since the link may be slow.
    pub fn start_timeout(&mut self, now: Nanos) {
        let timeout = (self.return_count * STALL_TIMEOUT).min(PREFETCH_TIMEOUT);
        self.deadline.get_or_insert(now + timeout);
    }

    /// Ends the priority if its timeout has expired.
    pub fn expire(&mut self, now: Nanos) {
        if self.deadline() <= now {
            (self.start_time, self.deadline) = (None, None);
        }
    }
}
