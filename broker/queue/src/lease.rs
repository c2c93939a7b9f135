use std::fmt::Debug;

use crate::Nanos;

/// A leader's exclusive right to deliver the messages of a replicated topic.
pub trait Lease: Debug + Send + Sync {
    /// The monotonic time from which another broker may lead. Each dispatch reads it, so it must
    /// not lock. A renewal needs no notification.
    fn expiry_time(&self) -> Nanos;
}
