//! Inspects and corrupts the replicas on the hubs' volumes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use nsq_peer::{ReplicaId, ReplicaState, ShardRecord};
use nsq_storage_tests::FaultyDisk;

use super::{Cluster, Volume};
use crate::broker::DATA_PATH;
use crate::node::Node;

impl Cluster {
    /// Whether each desired shard is open on its own hub with exactly its desired replicas in sync,
    /// and every other shard is retired.
    pub fn are_shards_healthy(&self) -> bool {
        let api = self.shared.api.borrow();
        let placement = api.get_placement();
        let is_healthy = |shard: u32, record: &ShardRecord| {
            let is_current = |(hub, id): (&u32, &ReplicaId)| {
                let Some(report) = self.create_report(Node::Hub(*hub)) else { return false };
                let expected_state =
                    if *hub == shard { ReplicaState::Leading } else { ReplicaState::InSync };
                let mut replicas = report.replicas.iter();
                report.shard == Some(*hub)
                    && replicas.any(|replica| {
                        (replica.shard, replica.id, replica.state) == (shard, *id, expected_state)
                    })
            };
            record.leader == shard
                && record
                    .in_sync
                    .keys()
                    .copied()
                    .eq(BTreeSet::from_iter(placement.iter_replica_hubs(shard)))
                && record.in_sync.iter().all(is_current)
        };
        api.records.range(placement.hub_count..).all(|(_, record)| record.is_retired())
            && (0..placement.hub_count).all(|shard| {
                api.records.get(&shard).is_some_and(|record| is_healthy(shard, record))
            })
    }

    /// Returns the paths of the files that differ between a leader and one of its in-sync followers.
    pub fn find_differing_files(&self) -> BTreeSet<PathBuf> {
        let mut paths = BTreeSet::new();
        for (shard, record) in &self.shared.api.borrow().records {
            let read_replica = |hub: u32| {
                let directory = get_shard_path(*shard).join("data");
                BTreeSet::from_iter(read_files(&self.volumes[&Node::Hub(hub)].disk, &directory))
            };
            for hub in record.in_sync.keys() {
                let (leader_files, files) = (read_replica(record.leader), read_replica(*hub));
                for (path, bytes) in leader_files.symmetric_difference(&files) {
                    tracing::debug!(hub, ?path, len = bytes.len(), "differs from the leader's");
                    paths.insert(path.clone());
                }
            }
        }
        // A freed segment that is kept for diagnosis has no live data, and is not scrubbed.
        paths.retain(|path| path.extension().is_none_or(|extension| extension != "damaged"));
        paths
    }

    /// Marks the replicas of `hub` as faulty, unless a shard would have no intact replica in sync.
    pub fn try_mark_faulty(&mut self, hub: Node) -> bool {
        let (api, mut faults) = (self.shared.api.borrow(), self.shared.arbiter_faults.lock());
        let has_other_replica = |record: &ShardRecord| {
            let mut members = record.in_sync.iter();
            members.any(|(ordinal, id)| {
                Node::Hub(*ordinal) != hub && !faults.faulty_replicas.contains(id)
            })
        };
        // A shard without a live record may be about to get one with this hub alone.
        let is_safe = api.desired_state.replication_factor > 1
            && api.hubs.keys().all(|shard| api.records.get(shard).is_some_and(has_other_replica));
        let Some(report) = self.create_report(hub).filter(|_| is_safe) else { return false };
        faults.faulty_replicas.extend(report.replicas.iter().map(|replica| replica.id));
        faults.repair_deadline = None;
        true
    }

    /// Replaces the volume of `hub` with a new claim that has the contents of `snapshot`.
    pub fn restore_snapshot(&mut self, hub: Node, snapshot: &FaultyDisk) {
        self.destroy(hub);
        tracing::info!(%hub, "restoring a snapshot");
        self.volumes
            .insert(hub, Volume { disk: snapshot.create_snapshot(), claim_uid: self.rng.u64(..) });
        self.create_pod(hub);
    }

    /// Resets the volume of `hub` to `snapshot`, under the same claim.
    pub fn roll_back_volume(&mut self, hub: Node, snapshot: &FaultyDisk) {
        self.cut_power(hub);
        tracing::info!(%hub, "rolling a volume back");
        self.get_or_create_volume(hub).disk = snapshot.create_snapshot();
        self.create_pod(hub);
    }

    /// Returns the path of the newest segment of `topic` in the replica of `shard` on `hub`, and its
    /// length.
    pub fn find_log_end(&mut self, hub: Node, shard: u32, topic: &str) -> (PathBuf, usize) {
        let directory = get_shard_path(shard).join("data/topics").join(topic);
        let mut files = read_files(&self.get_disk(hub), &directory).into_iter();
        let (path, bytes) = files.rfind(|(path, _)| is_segment(path)).unwrap();
        (path, bytes.len())
    }

    /// Flips a random bit in a file of the replicas on `hub`, most often in a segment.
    pub fn flip_bit(&mut self, hub: Node) {
        let disk = self.get_disk(hub);
        let mut files = read_files(&disk, &Path::new(DATA_PATH).join("shards"));
        if self.rng.bool() {
            files.retain(|path, _| is_segment(path));
        }
        let Some((path, bytes)) = self.rng.choice(files) else { return };
        let offset = self.rng.usize(..bytes.len());
        tracing::info!(%hub, path = %path.display(), offset, len = bytes.len(), "flipping a bit");
        disk.corrupt(&path, offset, &[bytes[offset] ^ 1 << self.rng.u8(..8)]);
    }
}

fn is_segment(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "log")
}

fn get_shard_path(shard: u32) -> PathBuf {
    Path::new(DATA_PATH).join("shards").join(shard.to_string())
}

/// Returns the contents of the files under `directory` that are not empty.
fn read_files(disk: &FaultyDisk, directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let read_entry = |(name, size): (String, u64)| {
        let path = directory.join(name);
        if size == 0 {
            read_files(disk, &path)
        } else {
            [(path.clone(), disk.read_file(&path))].into()
        }
    };
    disk.list_file_sizes(directory).into_iter().flat_map(read_entry).collect()
}
