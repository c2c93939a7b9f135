//! The shards' records as discovery knows them, and the directory that it sends to hubs.

use std::collections::BTreeMap;

use nsq_peer::{HubLocation, Placement, ShardDirectory, ShardRecord, ShardRecords};

use super::ClusterState;

/// The existing hub pods by ordinal. A location is `None` until the pod is scheduled and its claim
/// has been read.
pub type HubPods = BTreeMap<u32, Option<HubLocation>>;

/// The state of the shards' ConfigMap at its last read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RecordStatus {
    /// It is absent or invalid, or has replaced a deleted one.
    #[default]
    Lost,
    /// A hub has a newer record, as after a restore from a backup.
    Outdated,
    Current,
}

impl ClusterState {
    /// The newest record of each shard that was read or reported. An arbiter has accepted each.
    pub fn records(&self) -> &ShardRecords {
        &self.records
    }

    /// Records the result of a read or a write of the ConfigMap.
    pub fn set_stored_records(&mut self, records: ShardRecords, status: RecordStatus) {
        self.record_status = Some(status);
        self.merge_records(records.iter().map(|(shard, record)| (*shard, record)));
        self.stored_records = records;
    }

    /// Replaces the existing hub pods.
    pub fn set_hub_pods(&mut self, hub_pods: HubPods) {
        self.hub_pods = Some(hub_pods);
    }

    /// Whether the last read of the ConfigMap found every record that is known by now.
    pub fn are_records_current(&self) -> bool {
        let is_stored = |(shard, record): (&u32, &ShardRecord)| {
            self.stored_records.get(shard).is_some_and(|stored| stored.version == record.version)
        };
        self.record_status == Some(RecordStatus::Current) && self.records.iter().all(is_stored)
    }

    /// Whether every desired hub and every existing hub pod is reachable, so that no hub has a
    /// newer record than [`Self::records`].
    pub fn have_all_hubs_reported(&self) -> bool {
        let Some(hub_pods) = self.hub_pods.as_ref().filter(|_| self.has_desired_state()) else {
            return false;
        };
        let mut hubs = (0..self.desired_state.hubs).chain(hub_pods.keys().copied());
        hubs.all(|hub| self.find_live_hub(hub).is_some())
    }

    /// Returns the directory, once the records, the desired state and the hub pods have been read.
    pub fn build_directory(&self) -> Option<ShardDirectory> {
        let (status, hub_pods) = self.record_status.zip(self.hub_pods.as_ref())?;
        let locations = hub_pods.iter().filter_map(|(hub, pod)| Some((*hub, pod.clone()?)));
        self.has_desired_state().then(|| ShardDirectory {
            placement: Placement::from(&*self.desired_state),
            records: (status != RecordStatus::Lost).then(|| self.records.clone()),
            hubs: locations.collect(),
        })
    }

    /// Keeps the newer of each record in `records` and the known one.
    pub(super) fn merge_records<'a>(
        &mut self,
        records: impl Iterator<Item = (u32, &'a ShardRecord)>,
    ) {
        let mut has_changed = false;
        for (shard, record) in records {
            if self.records.get(&shard).is_none_or(|known| known.version < record.version) {
                self.records.insert(shard, record.clone());
                has_changed = true;
            }
        }
        if has_changed {
            self.update_pod_reports();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{create_hub_report, create_record, create_state};
    use super::*;

    #[test]
    fn directory_needs_the_records_the_desired_state_and_the_pods() {
        let mut state = create_state([]);
        assert_eq!(state.build_directory(), None);
        state.set_stored_records(ShardRecords::new(), RecordStatus::Current);
        state.hub_pods = None;
        assert_eq!(state.build_directory(), None);
        state.set_hub_pods([(0, Some(HubLocation::default())), (1, None)].into());
        let expected = ShardDirectory {
            placement: Placement { revision: 7, hub_count: 2, replication_factor: 2 },
            records: Some(ShardRecords::new()),
            hubs: [(0, HubLocation::default())].into(),
        };
        assert_eq!(state.build_directory(), Some(expected));
        state.desired_state = Default::default();
        assert_eq!(state.build_directory(), None);
    }

    #[test]
    fn reported_record_that_is_not_stored_requires_another_read() {
        let mut state = create_state([create_hub_report(0, &[], &[(0, &create_record(2, &[0]))])]);
        for (version, expected) in [(1, false), (2, true)] {
            let stored = [(0, create_record(version, &[0]))].into();
            state.set_stored_records(stored, RecordStatus::Current);
            assert_eq!((state.are_records_current(), state.records[&0].version), (expected, 2));
        }
    }

    #[test]
    fn decommissioning_hub_must_also_report_before_a_rebuild() {
        let mut state = create_state([0, 1].map(|hub| create_hub_report(hub, &[], &[])));
        assert!(state.have_all_hubs_reported());
        state.set_hub_pods([(2, None)].into());
        assert!(!state.have_all_hubs_reported());
    }
}
