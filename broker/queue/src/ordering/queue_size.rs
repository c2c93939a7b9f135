use serde::{Deserialize, Serialize};

use crate::range::StoredRange;

/// The number and the estimated size of some messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct QueueSize {
    pub count: u64,
    pub bytes: u64,
}

impl From<&StoredRange> for QueueSize {
    fn from(range: &StoredRange) -> Self {
        Self { count: range.count(), bytes: range.bytes() }
    }
}

impl QueueSize {
    pub(super) fn add(&mut self, other: impl Into<Self>) {
        let other = other.into();
        self.count += other.count;
        self.bytes += other.bytes;
    }

    /// `bytes` saturates, because a message's estimated size changes when it is relocated.
    pub(super) fn subtract(&mut self, other: impl Into<Self>) {
        let other = other.into();
        self.count -= other.count;
        self.bytes = if self.count == 0 { 0 } else { self.bytes.saturating_sub(other.bytes) };
    }
}
