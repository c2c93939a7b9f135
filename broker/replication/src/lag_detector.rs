use nsq_peer::Nanos;

use crate::{HEARTBEAT_INTERVAL, LAG_TIMEOUT, MAX_TIMER_STEP};

/// A follower must be this quick to count as responsive again, so that a slow one does not
/// alternate between stalling commits and being removed.
const RECOVERY_LAG: Nanos = 3 * HEARTBEAT_INTERVAL;

/// Decides whether one follower keeps up, by timing how long it takes to fsync a recent write.
#[derive(Debug)]
pub struct LagDetector {
    /// The sequence number that is being timed.
    target_sequence: u64,
    lag: Nanos,
    last_check_time: Nanos,
    is_responsive: bool,
}

impl LagDetector {
    /// Starts to time a follower. One that is in sync has [`LAG_TIMEOUT`] to connect.
    pub fn new(is_in_sync: bool, now: Nanos) -> Self {
        Self { target_sequence: 0, lag: 0, last_check_time: now, is_responsive: is_in_sync }
    }

    /// Returns whether the follower is responsive. It has been asked to fsync up to
    /// `requested_sequence`, and has done so up to `durable_sequence`, which is `None` while it is
    /// silent or has no stream. Call this every [`HEARTBEAT_INTERVAL`].
    pub fn check(
        &mut self,
        durable_sequence: Option<u64>,
        requested_sequence: u64,
        now: Nanos,
    ) -> bool {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_check_time, now));
        self.lag += elapsed.min(MAX_TIMER_STEP);
        if durable_sequence >= Some(self.target_sequence) {
            // After a catch-up the target is old, and only the next one measures the present lag.
            self.is_responsive |= self.lag <= RECOVERY_LAG && self.target_sequence > 0
                || durable_sequence >= Some(requested_sequence);
            (self.target_sequence, self.lag) = (requested_sequence, 0);
        } else if self.lag >= LAG_TIMEOUT {
            self.is_responsive = false;
        }
        self.is_responsive
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a check at each interval while the leader writes, with a follower `lag_count` behind.
    fn run_checks(detector: &mut LagDetector, steps: std::ops::Range<u64>, lag_count: u64) -> bool {
        let check = |step: u64| {
            detector.check(step.checked_sub(lag_count), step, step * HEARTBEAT_INTERVAL)
        };
        steps.map(check).fold(false, |_, is_responsive| is_responsive)
    }

    #[test]
    fn silent_follower_times_out() {
        let mut detector = LagDetector::new(true, 0);
        assert!(run_checks(&mut detector, 1..10, u64::MAX));
        assert!(!run_checks(&mut detector, 10..11, u64::MAX));
    }

    #[test]
    fn moderate_lag_keeps_a_follower_but_does_not_add_one() {
        assert!(run_checks(&mut LagDetector::new(true, 0), 1..100, 6));
        let mut detector = LagDetector::new(false, 0);
        assert!(!run_checks(&mut detector, 1..100, 6));
        assert!(run_checks(&mut detector, 100..103, 1));
    }

    #[test]
    fn pause_of_the_leader_is_not_lag() {
        assert!(LagDetector::new(true, 0).check(None, 1, 10 * LAG_TIMEOUT));
    }
}
