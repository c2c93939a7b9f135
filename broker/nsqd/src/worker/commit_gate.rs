use std::fmt::Debug;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, ok};
use nsq_queue::{Lease, NEVER, Nanos};

/// The connection between a shard's topics and the replication of their files.
///
/// Each request covers every write to the shard's directory that has returned before the call.
pub trait CommitGate: Debug + Send + Sync {
    /// Makes the followers fsync, without waiting for them. The future completes once every in-sync
    /// follower has done so. It has no timeout, but fails when the shard is closed. The caller fsyncs
    /// the leader's own files.
    fn request_commit(&self) -> BoxFuture<'static, Result<(), LeadershipLost>>;

    /// Completes once every in-sync follower has written the data, if one of them is on another
    /// node. Returns `None` if there is no such follower, and the caller must commit instead. So it must
    /// if the future fails, which it also does once the last such follower has left.
    fn request_replication(&self) -> Option<BoxFuture<'static, Result<(), LeadershipLost>>>;

    /// Whether enough in-sync replicas are reachable for a commit to complete.
    fn has_quorum(&self) -> bool;

    /// The monotonic time until which no other hub can lead the shard. It does not lock.
    fn lease_expiry_time(&self) -> Nanos;
}

/// The lease of a gate's shard.
#[derive(Debug)]
pub(super) struct ShardLease(pub Arc<dyn CommitGate>);

impl Lease for ShardLease {
    fn expiry_time(&self) -> Nanos {
        self.0.lease_expiry_time()
    }
}

/// The error of a wait that ended because this hub no longer leads the shard.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("this hub no longer leads the shard")]
pub struct LeadershipLost;

/// The gate of a shard without followers.
#[derive(Debug)]
pub struct SingleReplicaGate;

impl CommitGate for SingleReplicaGate {
    fn request_commit(&self) -> BoxFuture<'static, Result<(), LeadershipLost>> {
        ok(()).boxed()
    }

    fn request_replication(&self) -> Option<BoxFuture<'static, Result<(), LeadershipLost>>> {
        None
    }

    fn has_quorum(&self) -> bool {
        true
    }

    fn lease_expiry_time(&self) -> Nanos {
        NEVER
    }
}
