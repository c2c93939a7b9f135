//! Loads a replica, and decides whether it may keep its id.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use nsq_mirror::ReplicaFiles;
use nsq_peer::{ReplicaId, ReplicaState, ReplicaStatus, ShardDirectory};
use nsq_replication::{RollbackDetector, StoredState};
use tokio::sync::watch;
use tokio::time::sleep;

use super::replica_task::{Inputs, ReplicaTask, TaskStatus};
use super::shared_replica::SharedReplica;
use super::state_file::StateFile;
use crate::Hub;
use crate::disk_io::run_disk_io;

/// The delay between two attempts to load a replica.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Loads the replica of `shard`, retrying after disk errors, and runs it until the hub shuts down.
pub async fn run_replica(
    hub: Arc<Hub>,
    shard: u32,
    mut inputs: Inputs,
    status: watch::Sender<TaskStatus>,
) {
    let load = async {
        loop {
            match load_replica(&hub, shard, &mut inputs.directory).await {
                Ok(shared) => return Arc::new(shared),
                Err(error) => tracing::error!(shard, %error, "cannot load a replica; retrying"),
            }
            sleep(RETRY_DELAY).await;
        }
    };
    let shared = tokio::select! {
        biased;
        _ = inputs.is_shutting_down.wait_for(|is_set| *is_set) => return,
        shared = load => shared,
    };
    let files = shared.files().clone();
    tokio::select! {
        biased;
        () = ReplicaTask::new(shared, inputs, status).run() => {}
        _ = files.run_scrubber() => {}
    }
}

async fn load_replica(
    hub: &Arc<Hub>,
    shard: u32,
    shard_directory: &mut watch::Receiver<Option<Arc<ShardDirectory>>>,
) -> io::Result<SharedReplica> {
    let directory = hub.store().shard_directory(shard);
    let stored_file = StateFile::read(&directory)?;
    let quota = hub.disk_quota().clone();
    let files = run_disk_io(directory.clone(), move |directory| {
        directory.create()?;
        directory.sync_parent()?;
        ReplicaFiles::open(directory.clone(), quota)
    })
    .await?;
    let pod_uid = hub.options().cluster.pod_uid.clone().unwrap_or_default();
    let (file, is_stored) = match stored_file {
        Some(file) if file.pod_uid == pod_uid => (file, true),
        // It is stored together with discovery's record, since its own may be rolled back.
        stored_file => {
            let volume_uid = wait_for_volume_uid(hub.ordinal(), &pod_uid, shard_directory).await;
            (bind_to_volume(stored_file, pod_uid, volume_uid, ReplicaId(fastrand::u64(..))), false)
        }
    };
    Ok(SharedReplica::new(hub.clone(), shard, directory, files, file, is_stored))
}

/// Describes a replica before it has loaded. Lost records are rebuilt from the hubs' first reports.
pub fn read_initial_status(hub: &Hub, shard: u32) -> TaskStatus {
    let file = StateFile::read(&hub.store().shard_directory(shard)).ok().flatten();
    let replica = file.map(|file| ReplicaStatus {
        shard,
        id: file.state.id,
        state: ReplicaState::OutOfSync,
        record: file.state.record,
        stored_bytes: 0,
        last_in_sync_time: file.last_in_sync_time,
        follower_lag_bytes: Default::default(),
        error: None,
    });
    TaskStatus { replica, is_settled: false }
}

/// Waits until discovery has sent the UID of the claim that the pod `pod_uid` mounts.
async fn wait_for_volume_uid(
    ordinal: u32,
    pod_uid: &str,
    directory: &mut watch::Receiver<Option<Arc<ShardDirectory>>>,
) -> String {
    loop {
        let location = directory
            .borrow_and_update()
            .as_ref()
            .and_then(|directory| directory.hubs.get(&ordinal).cloned());
        if let Some(location) = location.filter(|location| location.pod_uid == pod_uid) {
            return location.volume_uid;
        }
        if directory.changed().await.is_err() {
            // The task is being aborted.
            std::future::pending::<()>().await;
        }
    }
}

/// Returns the state for a new pod. The replica takes `new_id` unless it is on its own claim.
fn bind_to_volume(
    stored_file: Option<StateFile>,
    pod_uid: String,
    volume_uid: String,
    new_id: ReplicaId,
) -> StateFile {
    let Some(mut file) = stored_file else {
        return StateFile {
            state: StoredState::new(new_id),
            volume_uid,
            pod_uid,
            last_in_sync_time: None,
            rollback_detector: RollbackDetector::default(),
        };
    };
    if file.volume_uid != volume_uid {
        tracing::warn!(
            old = file.volume_uid,
            new = volume_uid,
            "the volume claim has changed; continuing as a new replica"
        );
        file.state.replace_id(new_id);
    }
    file.rollback_detector.handle_new_pod();
    StateFile { volume_uid, pod_uid, ..file }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn id_survives_a_new_pod_but_not_a_restore() {
        let bind = |file, pod: &str, volume: &str, id| {
            bind_to_volume(file, pod.into(), volume.into(), ReplicaId(id))
        };
        let first = bind(None, "pod-1", "claim-1", 1);
        let new_pod = bind(Some(first), "pod-2", "claim-1", 2);
        assert_eq!((new_pod.state.id, &*new_pod.pod_uid), (ReplicaId(1), "pod-2"));
        let restored = bind(Some(new_pod), "pod-3", "claim-2", 3);
        assert_eq!((restored.state.id, &*restored.volume_uid), (ReplicaId(3), "claim-2"));
    }
}
