//! What one reconcile observed about an NsqCluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kube::api::DynamicObject;
use nsq_catalog::DesiredState;
use nsq_discovery::overview::{Convergence, ShardSummary, Stats};

use super::declarations::ResourceOutcomes;
use super::spread::Topology;
use super::volumes::VolumeStatus;

/// The results of reconciling one cluster's objects. A field is `None` if its step failed.
#[derive(Default)]
pub struct ObservedState {
    /// The errors of the failed steps.
    pub errors: Vec<anyhow::Error>,
    /// The desired state that the cluster's ConfigMap now contains.
    pub desired_state: Option<DesiredState>,
    pub outcomes: ResourceOutcomes,
    pub discovery_report: DiscoveryReport,
    pub hub_workload: Option<WorkloadStatus>,
    pub discovery_workload: Option<WorkloadStatus>,
    pub topology: Topology,
    /// The surplus hubs that have never had a volume.
    pub hubs_without_volume: BTreeSet<u32>,
    /// Whether the hubs' StatefulSet was left as it is, until discovery supports replication.
    pub is_hub_upgrade_deferred: bool,
    /// Also `None` if the stored status is certain to hold.
    pub volumes: Option<VolumeStatus>,
    /// Why an object could not be applied, by member namespace.
    pub member_errors: BTreeMap<String, String>,
    /// The delays after which to look again at something that no watch reports.
    pub requeue_delays: Vec<Duration>,
}

impl ObservedState {
    /// Returns the value of `result`, or records its error, so that independent steps still run.
    pub fn record_result<T>(&mut self, result: anyhow::Result<T>) -> Option<T> {
        result.map_err(|error| self.errors.push(error)).ok()
    }

    /// The brokers' convergence, if discovery is reachable.
    pub fn convergence(&self) -> Option<&Convergence> {
        self.discovery_report.convergence()
    }

    /// The shards, if discovery is reachable and has their records.
    pub fn shards(&self) -> Option<&[ShardSummary]> {
        let convergence = self.convergence()?;
        (!convergence.shards.is_empty() && !convergence.are_records_lost)
            .then_some(&convergence.shards[..])
    }
}

/// The latest results of polling a cluster's discovery.
#[derive(Clone, Default)]
pub struct DiscoveryReport {
    pub status: DiscoveryStatus,
    /// `None` until a poll has succeeded.
    pub stats: Option<Arc<Stats>>,
}

impl DiscoveryReport {
    /// The brokers' convergence, if discovery is reachable.
    pub fn convergence(&self) -> Option<&Convergence> {
        match &self.status {
            DiscoveryStatus::Reachable(convergence) => Some(convergence),
            DiscoveryStatus::Unknown | DiscoveryStatus::Unreachable { .. } => None,
        }
    }
}

/// Whether the operator can reach discovery.
#[derive(Clone, Default)]
pub enum DiscoveryStatus {
    /// No poll has succeeded yet, and polls have not failed for long.
    #[default]
    Unknown,
    Reachable(Convergence),
    Unreachable {
        cause: String,
    },
}

/// The pod counts of a StatefulSet or Deployment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WorkloadStatus {
    pub replica_count: u32,
    pub ready_count: u32,
    /// The number of pods with the current template. `None` while the status is out of date.
    pub updated_count: Option<u32>,
}

impl WorkloadStatus {
    /// Reads the counts of `workload`. Kubernetes omits a count of 0.
    pub fn from_object(workload: &DynamicObject) -> Self {
        let get_count = |pointer| {
            workload.data.pointer(pointer).and_then(|count| count.as_u64()).unwrap_or(0) as u32
        };
        Self {
            replica_count: get_count("/spec/replicas"),
            ready_count: get_count("/status/readyReplicas"),
            updated_count: is_status_current(workload)
                .then(|| get_count("/status/updatedReplicas")),
        }
    }
}

/// Whether the status of `workload` describes its latest generation.
pub fn is_status_current(workload: &DynamicObject) -> bool {
    workload.data["status"]["observedGeneration"].as_i64() >= workload.metadata.generation
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decisions::in_sync_replicas::create_shards;
    use crate::decisions::parse_yaml;

    impl ObservedState {
        /// A healthy cluster `main` with two hubs, whose brokers have applied revision 7.
        pub fn example() -> Self {
            let workload =
                WorkloadStatus { replica_count: 2, ready_count: 2, updated_count: Some(2) };
            let convergence = Convergence {
                desired_revision: 7,
                applied_revision: 7,
                serving_hubs: ["main-hub-0", "main-hub-1"].map(str::to_owned).into(),
                shards: create_shards(&["LS", "SL"]),
                ..Convergence::default()
            };
            Self {
                desired_state: Some(DesiredState { revision: 7, hubs: 2, ..Default::default() }),
                discovery_report: DiscoveryReport {
                    status: DiscoveryStatus::Reachable(convergence),
                    stats: None,
                },
                hub_workload: Some(workload),
                discovery_workload: Some(workload),
                ..Self::default()
            }
        }

        pub fn convergence_mut(&mut self) -> &mut Convergence {
            match &mut self.discovery_report.status {
                DiscoveryStatus::Reachable(convergence) => convergence,
                _ => panic!("discovery is not reachable"),
            }
        }
    }

    #[test]
    fn updated_count_is_unknown_while_the_status_is_out_of_date() {
        for (observed_generation, updated_count) in [(1, None), (2, Some(1))] {
            let workload = parse_yaml(&format!(
                "{{metadata: {{generation: 2}}, spec: {{replicas: 3}}, \
                 status: {{observedGeneration: {observed_generation}, updatedReplicas: 1}}}}"
            ));
            let expected = WorkloadStatus { replica_count: 3, ready_count: 0, updated_count };
            assert_eq!(WorkloadStatus::from_object(&workload), expected);
        }
    }
}
