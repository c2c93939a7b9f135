//! Decides who leads a shard and when a write is committed. No I/O.
//!
//! A leader streams its writes to followers. A write commits once every replica that may be in the
//! in-sync set has fsynced it, so any member of that set can take over. The set and the leader are
//! in a [`nsq_peer::ShardRecord`], which an arbiter changes by compare-and-swap.
//!
//! [`Replica`] holds all that safety depends on, and has no clock. The timers only tell it when to
//! suspect a peer, and keep two leaders from delivering at once.

mod lag_detector;
mod leader;
mod leader_detector;
mod lease;
mod record_planner;
mod replica;
mod rollback_detector;
mod stored_state;

pub use lag_detector::LagDetector;
pub use leader::{Progress, Watermarks};
pub use leader_detector::LeaderDetector;
pub use lease::Lease;
pub use replica::Replica;
pub use rollback_detector::RollbackDetector;
pub use stored_state::{Member, StoredState};

use nsq_peer::Nanos;

const MILLISECOND: Nanos = 1_000_000;

/// The interval between a leader's heartbeats, and between two checks of each timer.
pub const HEARTBEAT_INTERVAL: Nanos = 200 * MILLISECOND;
/// A follower that is this far behind, or silent for this long, is removed from the in-sync set.
pub const LAG_TIMEOUT: Nanos = 2000 * MILLISECOND;
/// A follower that answers a heartbeat does not open the shard itself for this long.
const LEASE_DURATION: Nanos = 2000 * MILLISECOND;
/// An in-sync follower promotes itself after its leader has been silent for this long.
const LEADER_TIMEOUT: Nanos = 3000 * MILLISECOND;
/// The most time that one check adds to a timeout, so that a process that was paused does not
/// count the pause as its peers' silence.
const MAX_TIMER_STEP: Nanos = 3 * HEARTBEAT_INTERVAL;
