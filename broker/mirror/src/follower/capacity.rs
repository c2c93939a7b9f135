//! Decides whether a replica fits on this hub's volume.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::replica::Replica;

/// A new replica leaves the rest of the quota to the shards that this hub leads.
const MAX_USAGE_PERCENT: u64 = 80;

/// A replica that lacks less than this share of the quota may exceed [`MAX_USAGE_PERCENT`], since
/// its shard may need it to commit the checkpoints that free space.
const MAX_REJOIN_PERCENT: u64 = 5;

/// A rejoining replica may exceed the limit by this much, since checkpoints do. It is a quarter of
/// the space that a volume reserves for them.
const MAX_REJOIN_EXCESS_BYTES: u64 = 16 << 20;

const MEASUREMENT_INTERVAL: Duration = Duration::from_secs(1);

/// Exceeds any append, so that a quota with this much available and no usage rejects none.
const MIN_IDLE_AVAILABLE_BYTES: u64 = 64 << 20;

/// Keeps the limit that acks report current. While the usage is constant, it measures the volume
/// only if the limit may be rejecting appends.
pub(super) async fn run_measurement_loop(replica: &Arc<Replica>) -> io::Result<Infallible> {
    let (quota, mut previous_used_bytes) = (replica.quota(), None);
    loop {
        let used_bytes = quota.used();
        if previous_used_bytes.replace(used_bytes) != Some(used_bytes)
            || quota.available_bytes() < used_bytes.max(MIN_IDLE_AVAILABLE_BYTES)
        {
            replica.run_blocking(|replica| update_limit(replica)).await?;
        }
        tokio::time::sleep(MEASUREMENT_INTERVAL).await;
    }
}

fn update_limit(replica: &Replica) -> io::Result<()> {
    replica.quota().update_limit(replica.data().read_available_bytes()?, u64::MAX);
    Ok(())
}

/// Fails with `StorageFull` if `replica` may not grow to `required_bytes`.
pub(super) fn check_capacity(replica: &Replica, required_bytes: u64) -> io::Result<()> {
    let added_bytes = required_bytes.saturating_sub(replica.lock_state().tree.total_bytes());
    let quota = replica.quota();
    update_limit(replica)?;
    let (limit_bytes, total_bytes) = (quota.limit(), quota.used().saturating_add(added_bytes));
    let get_share = |percent: u64| limit_bytes / 100 * percent;
    let max_rejoin_bytes = quota.available_bytes().saturating_add(MAX_REJOIN_EXCESS_BYTES);
    let is_rejoining = added_bytes <= get_share(MAX_REJOIN_PERCENT).min(max_rejoin_bytes);
    if is_rejoining || total_bytes <= get_share(MAX_USAGE_PERCENT) {
        return Ok(());
    }
    let message = format!(
        "with its {required_bytes} bytes, the hub would store {total_bytes} bytes, which is more than {MAX_USAGE_PERCENT}% of its limit of {limit_bytes}"
    );
    Err(io::Error::new(io::ErrorKind::StorageFull, message))
}

/// Adds the fix to an error that means that the volume is full.
pub(super) fn describe_error(error: &io::Error) -> String {
    format!(
        "the replica does not fit: {error}; grow the hubs' volumes or lower hubs.replicationFactor"
    )
}
