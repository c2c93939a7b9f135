//! Distributes `max_in_flight` among connections, and backs off after failures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Config;

/// Computes RDY counts. Each failure doubles a backoff delay, after which one message is allowed.
/// Each success halves the delay, and the backoff ends when every failure has been offset.
pub struct FlowControl {
    config: Arc<Config>,
    backoff_level: u32,
    paused_until: Option<Instant>,
    /// When there is less RDY than connections, the index of the first connection that gets some.
    rotation_offset: usize,
    next_rotation_time: Option<Instant>,
}

impl FlowControl {
    /// Creates the state for a consumer that is not backing off.
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            config,
            backoff_level: 0,
            paused_until: None,
            rotation_offset: 0,
            next_rotation_time: None,
        }
    }

    /// Returns whether failures currently limit the total RDY count to 0 or 1.
    pub fn is_backing_off(&self) -> bool {
        self.backoff_level > 0
    }

    fn is_paused(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|end| now < end)
    }

    /// Updates the backoff with the result of processing one message.
    pub fn record_result(&mut self, is_success: bool, now: Instant) {
        // A message that completes during the delay was delivered before it, so ignore its result.
        if self.is_paused(now) || self.backoff_delay().is_zero() {
            return;
        }
        if is_success {
            self.backoff_level = self.backoff_level.saturating_sub(1);
        } else if self.backoff_level == 0 || self.backoff_delay() < self.config.max_backoff_duration
        {
            self.backoff_level += 1;
        }
        let jitter = if self.config.backoff_jitter { fastrand::f64() } else { 1.0 };
        self.paused_until =
            self.is_backing_off().then(|| now + self.backoff_delay().mul_f64(jitter));
    }

    fn backoff_delay(&self) -> Duration {
        let delay =
            self.config.backoff_multiplier.saturating_mul(2u32.saturating_pow(self.backoff_level));
        delay.min(self.config.max_backoff_duration)
    }

    /// Returns the RDY count of each connection, and advances the rotation if it is due.
    pub fn distribute_rdy(&mut self, connection_count: usize, now: Instant) -> Vec<u32> {
        let total = match self.backoff_level {
            0 => self.config.max_in_flight as usize,
            _ => usize::from(!self.is_paused(now)),
        };
        if self.next_rotation_time.is_none_or(|end| now >= end) {
            self.rotation_offset = (self.rotation_offset + total) % connection_count.max(1);
            self.next_rotation_time = Some(now + self.config.rdy_redistribute_interval);
        }
        let is_selected = |index| {
            (index + connection_count - self.rotation_offset % connection_count) % connection_count
                < total
        };
        let rdy_count = |index| (total / connection_count).max(is_selected(index).into()) as u32;
        (0..connection_count).map(rdy_count).collect()
    }

    /// Returns the next time at which the RDY counts may change without a new result.
    pub fn next_deadline(&self, now: Instant) -> Instant {
        let pause_end = self.paused_until.filter(|_| self.is_paused(now));
        pause_end.or(self.next_rotation_time).unwrap_or(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_flow_control(options: &[&str]) -> FlowControl {
        let mut config = Config::default();
        options.iter().for_each(|option| config.set(option).unwrap());
        FlowControl::new(Arc::new(config))
    }

    #[test]
    fn rdy_rotates_when_connections_exceed_max_in_flight() {
        let (mut flow_control, mut now, mut totals) =
            (create_flow_control(&["max_in_flight,2"]), Instant::now(), [0; 5]);
        for _ in 0..5 {
            let rdy_counts = flow_control.distribute_rdy(5, now);
            assert_eq!(rdy_counts.iter().sum::<u32>(), 2);
            totals.iter_mut().zip(rdy_counts).for_each(|(totals, rdy_count)| *totals += rdy_count);
            now = flow_control.next_deadline(now);
        }
        assert_eq!(totals, [2; 5]);
    }

    #[test]
    fn backoff_grows_to_its_limit_and_shrinks_after_successes() {
        let (mut flow_control, mut now) =
            (create_flow_control(&["max_backoff_duration,7s"]), Instant::now());
        assert_eq!(flow_control.distribute_rdy(2, now), [100, 100]);
        let steps = [(false, 2), (false, 4), (false, 7), (false, 7), (true, 4), (true, 2)];
        for (is_success, seconds) in steps {
            flow_control.record_result(is_success, now);
            flow_control.record_result(false, now);
            assert_eq!(flow_control.distribute_rdy(2, now), [0, 0]);
            assert_eq!(flow_control.next_deadline(now) - now, Duration::from_secs(seconds));
            now = flow_control.next_deadline(now);
            assert_eq!(flow_control.distribute_rdy(2, now).iter().sum::<u32>(), 1);
        }
        flow_control.record_result(true, now);
        assert_eq!(flow_control.distribute_rdy(2, now), [100, 100]);
    }

    #[test]
    fn zero_max_backoff_disables_backoff() {
        let (mut flow_control, now) =
            (create_flow_control(&["max_backoff_duration,0"]), Instant::now());
        flow_control.record_result(false, now);
        assert_eq!(flow_control.distribute_rdy(1, now), [200]);
    }
}
