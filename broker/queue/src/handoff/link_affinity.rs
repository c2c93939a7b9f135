use super::POLL_TIMEOUT;
use crate::{MILLISECOND, NEVER, Nanos};

/// Short enough that a busy topic still spreads its messages over all shards.
const AFFINITY_DURATION: Nanos = 250 * MILLISECOND;

/// Keeps a topic's handoffs on one link for a while, so that they share that shard's commits, and
/// the other links need not be woken.
#[derive(Debug, Default)]
pub(super) struct LinkAffinity {
    hub: u32,
    expiry_time: Nanos,
    poll_deadline: Nanos,
}

impl LinkAffinity {
    /// Returns the hub whose link alone is to be woken, if any, and expects it to poll.
    pub fn select_hub(&mut self, now: Nanos) -> Option<u32> {
        self.poll_deadline = self.poll_deadline.min(now + POLL_TIMEOUT);
        self.is_active(now).then_some(self.hub)
    }

    /// Records that the link to `hub` has sent a frame.
    pub fn record_frame(&mut self, hub: u32, now: Nanos) {
        if hub != self.hub || !self.is_active(now) {
            (self.hub, self.expiry_time) = (hub, now + AFFINITY_DURATION);
        }
        self.poll_deadline = NEVER;
    }

    /// Records that the link to `hub` has polled and sent nothing. Returns whether the other links
    /// must be woken, because they were not and it `has_left_messages`.
    pub fn record_empty_poll(&mut self, hub: u32, has_left_messages: impl Fn() -> bool) -> bool {
        if hub != self.hub || self.expiry_time == 0 {
            return false;
        }
        self.poll_deadline = NEVER;
        let is_released = has_left_messages();
        if is_released {
            self.expiry_time = 0;
        }
        is_released
    }

    fn is_active(&self, now: Nanos) -> bool {
        now < self.expiry_time.min(self.poll_deadline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_affinity(hub: u32) -> LinkAffinity {
        let mut affinity = LinkAffinity::default();
        assert_eq!(affinity.select_hub(0), None);
        affinity.record_frame(hub, 0);
        affinity
    }

    #[test]
    fn affinity_expires_although_frames_continue() {
        let mut affinity = create_affinity(1);
        for now in [1, AFFINITY_DURATION - 1] {
            assert_eq!(affinity.select_hub(now), Some(1));
            affinity.record_frame(1, now);
        }
        assert_eq!(affinity.select_hub(AFFINITY_DURATION), None);
    }

    #[test]
    fn affinity_ends_if_the_link_does_not_poll() {
        let mut affinity = create_affinity(1);
        let hubs = [0, POLL_TIMEOUT - 1, POLL_TIMEOUT].map(|now| affinity.select_hub(now));
        assert_eq!(hubs, [Some(1), Some(1), None]);
    }

    #[test]
    fn affinity_ends_once_if_the_link_leaves_messages() {
        let mut affinity = create_affinity(1);
        assert!(!affinity.record_empty_poll(0, || true));
        assert!(!affinity.record_empty_poll(1, || false));
        assert_eq!(affinity.select_hub(1), Some(1));
        assert!(affinity.record_empty_poll(1, || true));
        assert!(!affinity.record_empty_poll(1, || true));
        assert_eq!(affinity.select_hub(1), None);
    }
}
