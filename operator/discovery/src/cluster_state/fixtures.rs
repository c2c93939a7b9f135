//! Example clusters for unit tests.

use std::sync::Arc;

use nsq_api::names::ClusterId;
use nsq_catalog::DesiredState;
use nsq_peer::{ReplicaId, ReplicaState, ReplicaStatus, Report, ShardRecord, TopicReport};

use super::{ClusterState, ConnectionState};
use crate::endpoints::{Endpoint, PodState};

pub fn create_id() -> ClusterId {
    ClusterId { namespace: "shop".to_owned(), name: "main".to_owned() }
}

/// Creates a record whose leader is the first of `hubs`. A replica's id is its hub's ordinal.
pub fn create_record(version: u64, hubs: &[u32]) -> ShardRecord {
    let in_sync = hubs.iter().map(|hub| (*hub, ReplicaId(u64::from(*hub)))).collect();
    let leader = hubs.first().copied().unwrap_or(0);
    ShardRecord { version, epoch: version, leader, in_sync, min_in_sync: 1 }
}

/// Creates the report of a hub at revision 7. `led_shards` has each shard with its depth of topic
/// `t`, and `replicas` each shard with its record.
pub fn create_hub_report(
    hub: u32,
    led_shards: &[(u32, u64)],
    replicas: &[(u32, &ShardRecord)],
) -> Report {
    let local = Report { name: create_id().hub_pod_name(hub), revision: 7, ..Report::default() };
    let mut brokers = led_shards.iter().map(|&(shard, depth)| Report {
        shard: Some(shard),
        unfinished: depth,
        topics: vec![TopicReport { name: "t".into(), depth, ..TopicReport::default() }],
        ..local.clone()
    });
    let replicas = replicas.iter().map(|&(shard, record)| ReplicaStatus {
        shard,
        id: ReplicaId(hub.into()),
        state: if record.leader == hub { ReplicaState::Leading } else { ReplicaState::InSync },
        record: Some(record.clone()),
        stored_bytes: 1,
        last_in_sync_time: None,
        follower_lag_bytes: Default::default(),
        error: None,
    });
    let front = brokers.next().unwrap_or(local.clone());
    Report { hosted: brokers.collect(), replicas: replicas.collect(), ..front }
}

pub fn create_connection(report: Report, supports_replication: bool) -> ConnectionState {
    let requests = tokio::sync::mpsc::channel(1).0;
    ConnectionState::Live { report: Arc::new(report), requests, supports_replication }
}

/// Creates a cluster of live `hubs`, whose desired state has revision 7, two hubs and two replicas.
pub fn create_state<const N: usize>(hubs: [Report; N]) -> ClusterState {
    let mut state = ClusterState::new(create_id());
    let desired_state =
        DesiredState { revision: 7, hubs: 2, replication_factor: 2, ..Default::default() };
    let get_endpoint = |hub: &Report| Endpoint::example(&hub.name, "10.0.0.1");
    let endpoints = hubs.iter().map(|hub| (get_endpoint(hub), PodState::Active)).collect();
    state.update_from_kubernetes(Arc::new(desired_state), &endpoints, Vec::new());
    state.set_hub_pods(Default::default());
    for hub in hubs {
        state.record_connection(&get_endpoint(&hub), create_connection(hub, true));
    }
    state
}
