//! The guarantees of handoff, prefetch and home migration under delays, partitions and crashes.

use std::time::Duration;

use nsq_catalog::Home;
use nsq_settings::Acks;

use crate::cluster::Cluster;
use crate::node::Node;
use crate::runner::for_each_seed;
use crate::shared_state::{CHANNELS, Config, ORDERED_TOPIC, PLAIN_TOPIC};

const SEED_COUNT: u64 = 2;

fn start_cluster(seed: u64, hub_count: u32, sidecar_count: u32, acks: Acks) -> Cluster {
    Cluster::start(seed, Config { hub_count, sidecar_count, acks, ..Config::default() })
}

/// Blocks the traffic between a random broker and a hub for a random duration.
fn inject_link_fault(cluster: &mut Cluster) {
    let (hub, peer) =
        (cluster.choose_node(Cluster::list_hubs), cluster.choose_node(Cluster::list_brokers));
    cluster.partition(hub, &[peer]);
    (0..cluster.rng.u8(1..12)).for_each(|_| cluster.run_for_random_duration());
    cluster.repair_faults();
}

fn restart_random_hub(cluster: &mut Cluster) {
    let hub = cluster.choose_node(Cluster::list_hubs);
    if cluster.rng.bool() {
        cluster.kill(hub)
    } else {
        cluster.cut_power(hub)
    }
    cluster.run_for_random_duration();
    cluster.restart_broker(hub);
}

fn replace_random_sidecar(cluster: &mut Cluster, stop_sidecar: fn(&mut Cluster, Node)) {
    let sidecar = cluster.choose_node(Cluster::list_sidecars);
    stop_sidecar(cluster, sidecar);
    cluster.run_for_random_duration();
    cluster.restart_broker(sidecar);
}

/// Injects ten link, hub and sidecar faults. A sidecar is stopped by one of `stop_methods`.
fn inject_faults(cluster: &mut Cluster, stop_methods: [fn(&mut Cluster, Node); 2]) {
    for _ in 0..10 {
        cluster.run_for_random_duration();
        match cluster.rng.u8(..4) {
            0 => inject_link_fault(cluster),
            1 => restart_random_hub(cluster),
            2 => replace_random_sidecar(cluster, stop_methods[0]),
            _ => replace_random_sidecar(cluster, stop_methods[1]),
        }
    }
}

#[test]
fn any_broker_delivers_every_message_once_without_faults() {
    for_each_seed(SEED_COUNT, |seed| {
        let acks = if seed % 2 == 0 { Acks::Hub } else { Acks::Local };
        let mut cluster = start_cluster(seed, 2, 3, acks);
        let brokers = cluster.list_brokers();
        for _ in 0..cluster.rng.u8(1..4) {
            cluster.run_for_random_duration();
            cluster.add_consumers(&brokers);
        }
        cluster.run_for(Duration::from_secs(6));
        cluster.drain();
        let verifier = cluster.shared.lock_verifier(PLAIN_TOPIC);
        verifier.assert_nothing_lost_or_altered();
        verifier.assert_no_duplicates();
    });
}

#[test]
fn handoff_retry_to_the_same_hub_creates_no_duplicates() {
    for_each_seed(SEED_COUNT, |seed| {
        let mut cluster = start_cluster(seed, 1, 2, Acks::Local);
        for _ in 0..6 {
            cluster.run_for_random_duration();
            if cluster.rng.bool() {
                inject_link_fault(&mut cluster)
            } else {
                restart_random_hub(&mut cluster)
            }
        }
        // Waits for broken links to reconnect before any message is prefetched.
        cluster.run_for(Duration::from_secs(12));
        let brokers = cluster.list_brokers();
        cluster.add_consumers(&brokers);
        cluster.drain();
        let verifier = cluster.shared.lock_verifier(PLAIN_TOPIC);
        verifier.assert_nothing_lost_or_altered();
        verifier.assert_no_duplicates();
    });
}

#[test]
fn crashes_partitions_and_pod_deletions_lose_no_messages() {
    for_each_seed(SEED_COUNT, |seed| {
        let mut cluster = start_cluster(seed, 2, 3, Acks::Local);
        let brokers = cluster.list_brokers();
        cluster.add_consumers(&brokers);
        cluster.add_consumers(&brokers);
        inject_faults(&mut cluster, [Cluster::kill, Cluster::delete_pod]);
        cluster.drain();
        cluster.shared.lock_verifier(PLAIN_TOPIC).assert_nothing_lost_or_altered();
    });
}

#[test]
fn destroyed_sidecar_loses_no_messages_with_hub_acks() {
    for_each_seed(SEED_COUNT, |seed| {
        let mut cluster = start_cluster(seed, 2, 3, Acks::Hub);
        let brokers = cluster.list_brokers();
        cluster.add_consumers(&brokers);
        inject_faults(&mut cluster, [Cluster::destroy; 2]);
        cluster.drain();
        cluster.shared.lock_verifier(PLAIN_TOPIC).assert_nothing_lost_or_altered();
    });
}

#[test]
fn decommissioned_hubs_hand_off_their_backlog() {
    for_each_seed(SEED_COUNT, |seed| {
        let mut cluster = start_cluster(seed, 3, 2, Acks::Local);
        cluster.run_for(Duration::from_secs(4));
        cluster.scale_hubs(1, 1);
        inject_link_fault(&mut cluster);
        cluster.run_for_random_duration();
        restart_random_hub(&mut cluster);
        cluster.remove_surplus_hubs();
        let brokers = cluster.list_brokers();
        cluster.add_consumers(&brokers);
        cluster.drain();
        cluster.shared.lock_verifier(PLAIN_TOPIC).assert_nothing_lost_or_altered();
    });
}

fn start_with_home_hub(seed: u64) -> Cluster {
    let config =
        Config { hub_count: 3, acks: Acks::Local, topics: &[ORDERED_TOPIC], ..Config::default() };
    let mut cluster = Cluster::start(seed, config);
    let brokers = cluster.list_brokers();
    cluster.add_consumers(&brokers);
    cluster.add_consumers(&brokers);
    cluster
}

fn begin_home_migration(cluster: &mut Cluster) {
    let previous_hub = cluster.get_home().hub;
    let hub = (previous_hub + cluster.rng.u32(1..3)) % 3;
    cluster.set_home(Home { hub, moving_from: Some(previous_hub) });
}

#[test]
fn home_migration_preserves_ordering_and_deduplication() {
    for_each_seed(SEED_COUNT, |seed| {
        let mut cluster = start_with_home_hub(seed);
        for _ in 0..3 {
            cluster.run_for(Duration::from_secs(2));
            begin_home_migration(&mut cluster);
            cluster.finish_home_migration();
        }
        cluster.drain();
        let verifier = cluster.shared.lock_verifier(ORDERED_TOPIC);
        verifier.assert_nothing_lost_or_altered();
        verifier.assert_no_duplicates();
        verifier.assert_in_order(CHANNELS[0]);
        assert!(!verifier.duplicates.is_empty());
        verifier.assert_deduplicated();
    });
}

#[test]
fn home_hub_restarted_during_migration_does_not_reclaim_the_topic() {
    for_each_seed(SEED_COUNT, |seed| {
        let mut cluster = start_with_home_hub(seed);
        for _ in 0..4 {
            cluster.run_for(Duration::from_secs(3));
            let previous_hub = Node::Hub(cluster.get_home().hub);
            begin_home_migration(&mut cluster);
            let duration = Duration::from_millis(cluster.rng.u64(100..500));
            cluster.run_for(duration);
            cluster.kill(previous_hub);
            cluster.restart_broker(previous_hub);
            cluster.finish_home_migration();
        }
        cluster.drain();
        let verifier = cluster.shared.lock_verifier(ORDERED_TOPIC);
        verifier.assert_nothing_lost_or_altered();
        verifier.assert_in_order(CHANNELS[0]);
    });
}

#[test]
fn ordering_and_deduplication_survive_faults_and_migrations() {
    for_each_seed(SEED_COUNT, |seed| {
        let mut cluster = start_with_home_hub(seed);
        for _ in 0..8 {
            cluster.run_for_random_duration();
            if cluster.rng.u8(..3) == 0 {
                begin_home_migration(&mut cluster);
                let duration = Duration::from_millis(cluster.rng.u64(..400));
                cluster.run_for(duration);
            }
            match cluster.rng.u8(..4) {
                0 => inject_link_fault(&mut cluster),
                1 => restart_random_hub(&mut cluster),
                2 => replace_random_sidecar(&mut cluster, Cluster::kill),
                _ => replace_random_sidecar(&mut cluster, Cluster::delete_pod),
            }
            cluster.finish_home_migration();
        }
        cluster.drain();
        let verifier = cluster.shared.lock_verifier(ORDERED_TOPIC);
        verifier.assert_nothing_lost_or_altered();
        verifier.assert_in_order(CHANNELS[0]);
        assert!(!verifier.duplicates.is_empty());
        verifier.assert_deduplicated();
    });
}
