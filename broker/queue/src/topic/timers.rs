use crate::{MILLISECOND, NEVER, Nanos};

/// How soon a change is checkpointed and flushed. It bounds what a crash delivers again and what a
/// power failure loses.
const MAINTENANCE_INTERVAL: Nanos = 250 * MILLISECOND;

/// A topic's two timers. Scheduling can only make them earlier.
#[derive(Debug)]
pub(super) struct Timers {
    next_dispatch_time: Nanos,
    next_maintenance_time: Nanos,
}

impl Timers {
    /// Creates timers that are not set.
    pub fn new() -> Self {
        Self { next_dispatch_time: NEVER, next_maintenance_time: NEVER }
    }

    /// The earlier of the two times.
    pub fn deadline(&self) -> Nanos {
        self.next_dispatch_time.min(self.next_maintenance_time)
    }

    /// Whether maintenance should run at `now`.
    pub fn is_maintenance_due(&self, now: Nanos) -> bool {
        self.next_maintenance_time <= now
    }

    /// Requests a dispatch of all cursors at `due_time` or earlier.
    pub fn schedule_dispatch(&mut self, due_time: Nanos) {
        self.next_dispatch_time = self.next_dispatch_time.min(due_time);
    }

    /// Requests maintenance at `due_time` or earlier.
    pub fn schedule_maintenance(&mut self, due_time: Nanos) {
        self.next_maintenance_time = self.next_maintenance_time.min(due_time);
    }

    /// Requests maintenance within [`MAINTENANCE_INTERVAL`] of `now`.
    pub fn schedule_periodic_maintenance(&mut self, now: Nanos) {
        self.schedule_maintenance(now + MAINTENANCE_INTERVAL);
    }

    /// Returns whether the deadline has passed. If so, it clears the dispatch timer, which the
    /// dispatch that must follow sets again.
    pub fn clear_dispatch_if_due(&mut self, now: Nanos) -> bool {
        let is_due = self.deadline() <= now;
        if is_due {
            self.next_dispatch_time = NEVER;
        }
        is_due
    }

    /// Records that maintenance has run, and schedules the next run after `delay`, but not within
    /// [`MAINTENANCE_INTERVAL`].
    pub fn restart_maintenance(&mut self, delay: Nanos, now: Nanos) {
        self.next_maintenance_time = now.saturating_add(delay.max(MAINTENANCE_INTERVAL));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dispatch_does_not_clear_the_maintenance_timer() {
        let mut timers = Timers::new();
        timers.schedule_periodic_maintenance(0);
        timers.schedule_dispatch(10);
        timers.schedule_dispatch(20);
        assert!(!timers.clear_dispatch_if_due(9));
        assert!(timers.clear_dispatch_if_due(10) && !timers.is_maintenance_due(10));
        assert_eq!(timers.deadline(), MAINTENANCE_INTERVAL);
    }

    #[test]
    fn maintenance_restarts_no_sooner_than_its_interval() {
        let mut timers = Timers::new();
        timers.restart_maintenance(0, 5);
        assert_eq!(timers.deadline(), 5 + MAINTENANCE_INTERVAL);
        timers.restart_maintenance(NEVER, 5);
        assert_eq!(timers.deadline(), NEVER);
    }
}
