//! The source of time for everything that `nsq-queue` does.

use std::time::{Duration, SystemTime};

use nsq_queue::{Nanos, Now};
use tokio::time::Instant;

/// Reads the wall clock, and a monotonic clock that equals it at startup.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    read_wall_clock: fn() -> Duration,
    start_instant: Instant,
    start_time: Nanos,
}

impl Clock {
    /// Creates a clock that reads the system time.
    pub fn system() -> Self {
        Self::new(|| SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    /// Creates a clock whose `read_wall_clock` returns the time since the Unix epoch.
    pub fn new(read_wall_clock: fn() -> Duration) -> Self {
        Self {
            read_wall_clock,
            start_instant: Instant::now(),
            start_time: to_nanos(read_wall_clock()),
        }
    }

    /// Reads both clocks.
    pub fn now(&self) -> Now {
        Now {
            wall: to_nanos((self.read_wall_clock)()),
            monotonic: self.start_time + to_nanos(self.start_instant.elapsed()),
        }
    }

    /// The time at which this clock was created, on both clocks.
    pub fn start_time(&self) -> Nanos {
        self.start_time
    }

    /// Converts a [`Now::monotonic`] time to an instant for Tokio's timers.
    pub fn to_instant(self, time: Nanos) -> Instant {
        self.start_instant + Duration::from_nanos(time.saturating_sub(self.start_time))
    }
}

/// Converts `duration` to nanoseconds, saturating at [`Nanos::MAX`].
pub fn to_nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}
