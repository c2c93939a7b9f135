//! A leader whose volume is corrupt or rolled back loses nothing while its follower is intact.

use std::time::Duration;

use super::replication::assert_guarantees;
use crate::cluster::Cluster;
use crate::node::Node;
use crate::runner::for_each_seed;
use crate::shared_state::{Config, ORDERED_TOPIC};

/// The leader of the ordered topic's home shard.
const LEADER: Node = Node::Hub(0);
const FOLLOWER: Node = Node::Hub(1);

/// Starts two hubs, and lets them accumulate a backlog.
fn start_cluster(seed: u64) -> Cluster {
    let config = Config { topics: &[ORDERED_TOPIC], has_delays: false, ..Config::default() };
    let mut cluster = Cluster::start(seed, config);
    cluster.run_until("all shards to be healthy", Cluster::are_shards_healthy);
    cluster.run_for(Duration::from_secs(2));
    cluster
}

fn consume_and_verify(mut cluster: Cluster) {
    cluster.repair_faults();
    cluster.run_for(Duration::from_secs(5));
    cluster.add_consumers(&cluster.list_sidecars());
    assert_guarantees(&mut cluster);
}

#[test]
fn write_that_is_corrupted_before_its_replication_is_resent() {
    for_each_seed(2, |seed| {
        let mut cluster = start_cluster(seed);
        cluster.kill(FOLLOWER);
        let (path, offset) = cluster.find_log_end(LEADER, 0, ORDERED_TOPIC);
        // Each producer publishes within this time, and the follower is still in sync after it.
        cluster.run_for(Duration::from_secs(1));
        let (new_path, new_offset) = cluster.find_log_end(LEADER, 0, ORDERED_TOPIC);
        assert!((&new_path, new_offset) > (&path, offset), "nothing was written to {path:?}");
        let offset = if new_path == path { offset } else { 0 };
        cluster.get_disk(LEADER).corrupt(&new_path, offset, &[0xff; 8]);
        consume_and_verify(cluster);
    });
}

#[test]
fn leader_that_is_rolled_back_in_place_steps_down() {
    for (is_snapshot_without_follower, stops_follower) in
        [(false, false), (false, true), (true, false)]
    {
        for_each_seed(1, |seed| {
            let mut cluster = start_cluster(seed);
            if is_snapshot_without_follower {
                cluster.kill(FOLLOWER);
                cluster.run_for(Duration::from_secs(3));
            }
            let snapshot = cluster.get_disk(LEADER).create_snapshot();
            // In another term, the follower's records cannot be merged into the snapshot.
            cluster.kill(LEADER);
            [LEADER, FOLLOWER].into_iter().for_each(|hub| cluster.start_process(hub));
            cluster.run_for(Duration::from_secs(6));
            stops_follower.then(|| cluster.cut_power(FOLLOWER));
            cluster.roll_back_volume(LEADER, &snapshot);
            consume_and_verify(cluster);
        });
    }
}
