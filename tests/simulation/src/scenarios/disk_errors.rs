//! Shards survive a hub whose disk fails, and that hub's replicas recover with its disk.

use std::time::Duration;

use nsq_storage_tests::DiskOperation;

use crate::cluster::Cluster;
use crate::node::Node;
use crate::runner::for_each_seed;
use crate::shared_state::Config;

#[test]
fn leader_with_a_failing_disk_steps_down_and_returns() {
    for operation in [DiskOperation::Read, DiskOperation::Write, DiskOperation::Sync] {
        for_each_seed(1, |seed| {
            let mut cluster = Cluster::start(seed, Config { hub_count: 3, ..Config::default() });
            cluster.add_consumers(&cluster.list_sidecars());
            cluster.run_until("all shards to be healthy", Cluster::are_shards_healthy);
            cluster.run_for(Duration::from_secs(2));
            let shard = find_largest_shard(&cluster);
            let disk = cluster.get_disk(Node::Hub(shard));
            disk.set_failure_rate(operation, 1.0);
            cluster.run_until("another leader", |cluster| {
                cluster.shared.api.borrow().records[&shard].leader != shard
            });
            disk.clear_faults();
            cluster.run_until("all shards to be healthy", Cluster::are_shards_healthy);
            cluster.drain();
            cluster
                .shared
                .iter_verifiers()
                .for_each(|verifier| verifier.assert_nothing_lost_or_altered());
            cluster.run_until("identical replicas", |cluster| {
                cluster.find_differing_files().is_empty()
            });
        });
    }
}

/// Returns the shard with the most data, which producers are writing to.
fn find_largest_shard(cluster: &Cluster) -> u32 {
    let replicas = cluster.create_report(Node::Hub(0)).unwrap().replicas;
    replicas.iter().max_by_key(|replica| replica.stored_bytes).unwrap().shard
}
