use nsq_peer::Nanos;

use crate::{LEADER_TIMEOUT, LEASE_DURATION, MAX_TIMER_STEP};

/// A follower's timers: how long its leader has been silent, and the lease that it has granted.
#[derive(Debug)]
pub struct LeaderDetector {
    silence: Nanos,
    last_check_time: Nanos,
    lease_expiry_time: Nanos,
}

impl LeaderDetector {
    /// Starts the timers. With `was_follower`, the previous process may just have granted a lease.
    pub fn new(was_follower: bool, now: Nanos) -> Self {
        let lease_expiry_time = if was_follower { now + LEASE_DURATION } else { 0 };
        Self { silence: 0, last_check_time: now, lease_expiry_time }
    }

    /// The time before which this replica must not open the shard, as its old leader may deliver.
    pub fn lease_expiry_time(&self) -> Nanos {
        self.lease_expiry_time
    }

    /// Whether the leader was silent for the whole timeout, as of the last [`Self::advance_time`].
    pub fn is_timed_out(&self) -> bool {
        self.silence >= LEADER_TIMEOUT
    }

    /// Counts the time since the last call as silence. Call it every [`crate::HEARTBEAT_INTERVAL`].
    pub fn advance_time(&mut self, now: Nanos) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_check_time, now));
        self.silence += elapsed.min(MAX_TIMER_STEP);
    }

    /// Restarts the timeout.
    pub fn reset(&mut self, now: Nanos) {
        (self.silence, self.last_check_time) = (0, now);
    }

    /// Records a heartbeat, whose response grants a lease.
    pub fn grant_lease(&mut self, now: Nanos) {
        self.reset(now);
        self.lease_expiry_time = now + LEASE_DURATION;
    }

    /// Records that the leader has stopped delivering for the rest of its term.
    pub fn release_lease(&mut self) {
        self.lease_expiry_time = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::HEARTBEAT_INTERVAL;

    #[test]
    fn timeout_follows_the_end_of_the_lease() {
        let mut detector = LeaderDetector::new(false, 0);
        detector.grant_lease(0);
        let timeout_time = (1..).map(|step| step * HEARTBEAT_INTERVAL).find(|now| {
            detector.advance_time(*now);
            detector.is_timed_out()
        });
        assert_eq!(timeout_time, Some(LEADER_TIMEOUT));
        assert!(timeout_time > Some(detector.lease_expiry_time()));
    }

    #[test]
    fn pause_of_the_follower_is_not_silence() {
        let mut detector = LeaderDetector::new(true, 0);
        detector.advance_time(10 * LEADER_TIMEOUT);
        assert!(!detector.is_timed_out());
    }
}
