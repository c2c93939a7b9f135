use std::collections::BTreeMap;

use nsq_peer::Nanos;

use crate::{LEASE_DURATION, MILLISECOND, Member};

/// The lease ends this much earlier at the leader, whose clock may run slower than a follower's.
const CLOCK_MARGIN: Nanos = 100 * MILLISECOND;

/// The followers' promises not to open the shard themselves, during one term.
#[derive(Debug, Default)]
pub struct Lease {
    expiry_times: BTreeMap<Member, Nanos>,
}

impl Lease {
    /// Records that `member` has accepted a heartbeat that the leader sent at `send_time`.
    pub fn renew(&mut self, member: Member, send_time: Nanos) {
        self.expiry_times.insert(member, send_time + LEASE_DURATION - CLOCK_MARGIN);
    }

    /// Returns the time until which no member of `wait_set`, and so no replica, opens the shard.
    pub fn compute_expiry_time(&self, wait_set: impl Iterator<Item = Member>) -> Nanos {
        let times = wait_set.map(|member| self.expiry_times.get(&member).copied().unwrap_or(0));
        times.min().unwrap_or(Nanos::MAX)
    }
}

#[cfg(test)]
mod tests {
    use nsq_peer::ReplicaId;

    use super::*;

    #[test]
    fn lease_needs_every_member_of_the_wait_set() {
        let (mut lease, members) = (Lease::default(), [(1, ReplicaId(7)), (2, ReplicaId(8))]);
        assert_eq!(lease.compute_expiry_time([].into_iter()), Nanos::MAX);
        lease.renew(members[0], 500);
        assert_eq!(lease.compute_expiry_time(members.into_iter()), 0);
        lease.renew(members[1], 900);
        let expected = 500 + LEASE_DURATION - CLOCK_MARGIN;
        assert_eq!(lease.compute_expiry_time(members.into_iter()), expected);
    }
}
