//! The guarantees of replicated hubs under the default `acks`.

use std::time::Duration;

use fastrand::Rng;
use nsq_storage_tests::{DiskBug, FaultyDisk};

use crate::cluster::Cluster;
use crate::discovery::MAX_HUB_COUNT;
use crate::node::Node;
use crate::runner::{for_each_seed, run_seed};
use crate::shared_state::{CHANNELS, Config, ORDERED_TOPIC, PLAIN_TOPIC};

/// After the loss of a hub, publishing and ordered delivery resume within this time.
const MAX_FAILOVER_DURATION: Duration = Duration::from_secs(5);

/// Returns a configuration with two or three hubs, and both kinds of topic.
fn choose_config(seed: u64) -> Config {
    let hub_count = Rng::with_seed(!seed).u32(2..=3);
    Config { hub_count, topics: &[PLAIN_TOPIC, ORDERED_TOPIC], ..Config::default() }
}

/// Drains the cluster, and asserts what holds after any fault.
pub fn assert_guarantees(cluster: &mut Cluster) {
    cluster.drain();
    cluster.shared.iter_verifiers().for_each(|verifier| verifier.assert_nothing_lost_or_altered());
    cluster.shared.lock_verifier(ORDERED_TOPIC).assert_in_order(CHANNELS[0]);
    cluster.shared.lock_verifier(ORDERED_TOPIC).assert_deduplicated();
    cluster.shared.delivery_monitor.lock().assert_single_deliverer();
    cluster.run_until("identical replicas", |cluster| {
        let paths = cluster.find_differing_files();
        tracing::debug!(?paths, "compared the replicas");
        paths.is_empty()
    });
}

fn assert_no_errors_or_duplicates(cluster: &Cluster) {
    for verifier in cluster.shared.iter_verifiers() {
        assert_eq!(verifier.publish_errors, [""; 0]);
        verifier.assert_no_duplicates();
    }
}

/// Starts one fault, which lasts until `repair_faults`. `snapshot` is of a hub's volume.
fn inject_fault(cluster: &mut Cluster, snapshot: &mut Option<(Node, FaultyDisk)>) {
    let (hub, sidecar) =
        (cluster.choose_node(Cluster::list_hubs), cluster.choose_node(Cluster::list_sidecars));
    match cluster.rng.u8(..18) {
        0 => cluster.kill(hub),
        1 | 2 => cluster.cut_power(hub),
        3 | 4 => cluster.pause(hub),
        5 => {
            let peers = [cluster.list_brokers(), vec![Node::Discovery(0), Node::Discovery(1)]];
            cluster.partition(hub, &peers.concat());
        }
        6 => cluster.partition(hub, &cluster.list_hubs()),
        7 => {
            let peer = cluster.choose_node(Cluster::list_brokers);
            cluster.partition(hub, &[peer, Node::Discovery(0)]);
        }
        8 | 15 if cluster.try_mark_faulty(hub) => cluster.destroy(hub),
        9 => match snapshot.take() {
            Some((hub, disk)) if cluster.try_mark_faulty(hub) => match cluster.rng.bool() {
                true => cluster.restore_snapshot(hub, &disk),
                false => cluster.roll_back_volume(hub, &disk),
            },
            _ => {}
        },
        10 | 16 if cluster.try_mark_faulty(hub) => {
            (0..cluster.rng.u8(1..4)).for_each(|_| cluster.flip_bit(hub));
            cluster.rng.bool().then(|| cluster.kill(hub));
        }
        11 => cluster.destroy(sidecar),
        12 => cluster.delete_pod(hub),
        13 => cluster.list_hubs().into_iter().for_each(|hub| cluster.cut_power(hub)),
        14 => {
            // With one replica, a faulty one could be the last.
            let has_faulty_replica =
                !cluster.shared.arbiter_faults.lock().faulty_replicas.is_empty();
            let hub_count = cluster.rng.u32(2..=MAX_HUB_COUNT);
            let replication_factor =
                cluster.rng.u32(1 + u32::from(has_faulty_replica)..=hub_count.min(3));
            cluster.scale_hubs(hub_count, replication_factor);
        }
        _ => inject_arbiter_fault(cluster),
    }
    snapshot.get_or_insert_with(|| (hub, cluster.get_disk(hub).create_snapshot()));
}

fn inject_arbiter_fault(cluster: &mut Cluster) {
    let mut faults = cluster.shared.arbiter_faults.lock();
    match cluster.rng.u8(..4) {
        0 => faults.proposal_loss_rate = 1.0,
        1 => faults.proposal_loss_rate = 0.5,
        2 => faults.reply_loss_rate = 0.7,
        _ => faults.max_delay = Duration::from_secs(3),
    }
    tracing::info!(?faults, "disrupting the arbiter");
}

/// Runs three rounds of overlapping faults. A round may start before the last has been recovered from.
fn run_random_faults(seed: u64, config: Config) {
    let mut cluster = Cluster::start(seed, config);
    // The first two hubs are never removed.
    let brokers = [cluster.list_sidecars(), vec![Node::Hub(0), Node::Hub(1)]].concat();
    // Late consumers leave a backlog for the faults to corrupt.
    let (consumer_round, mut snapshot) = (cluster.rng.u8(..3), None);
    for round in 0..3 {
        if round == consumer_round {
            (0..cluster.rng.u8(1..3)).for_each(|_| cluster.add_consumers(&brokers));
        }
        (0..2).for_each(|_| cluster.run_for_random_duration());
        (cluster.rng.u8(..4) == 0).then(|| inject_arbiter_fault(&mut cluster));
        for _ in 0..cluster.rng.u8(1..4) {
            inject_fault(&mut cluster, &mut snapshot);
            // A third of these exceed a timeout of the replication protocol.
            let duration = Duration::from_secs(5).mul_f32(cluster.rng.f32().powi(2));
            cluster.run_for(duration);
        }
        cluster.repair_faults();
    }
    cluster.remove_surplus_hubs();
    let count_acknowledged = |cluster: &Cluster| {
        Vec::from_iter(cluster.shared.iter_verifiers().map(|verifier| verifier.acknowledged.len()))
    };
    let old_counts = count_acknowledged(&cluster);
    cluster.run_until("publishing to resume", |cluster| {
        count_acknowledged(cluster).iter().zip(&old_counts).all(|(new, old)| new > old)
    });
    assert_guarantees(&mut cluster);
    // For the comparison of two traces.
    for verifier in cluster.shared.iter_verifiers() {
        let times = verifier.deliveries.values().flatten().map(|delivery| delivery.time);
        tracing::info!(verifier.next_number, delivery_time_sum = ?times.sum::<Duration>(), "finished");
    }
}

#[test]
fn random_faults_lose_no_messages() {
    for_each_seed(6, |seed| run_random_faults(seed, choose_config(seed)));
}

#[test]
#[cfg_attr(not(tokio_unstable), ignore = "requires RUSTFLAGS=\"--cfg tokio_unstable\"")]
fn seed_replays_exactly() {
    for seed in 0..20 {
        let [first, second] = [seed; 2]
            .map(|seed| run_seed(seed, |seed| run_random_faults(seed, choose_config(seed))));
        let mut line_pairs = first.trace.lines().zip(second.trace.lines());
        assert_eq!(line_pairs.find(|(first, second)| first != second), None, "SEED={seed}");
        assert_eq!(first, second);
    }
}

#[test]
fn omitted_fsync_is_detected() {
    let is_loss_detected = |seed| {
        let config = Config { disk_bug: Some(DiskBug::NoSync(".log")), ..choose_config(seed) };
        run_seed(seed, |seed| run_random_faults(seed, config))
            .trace
            .contains("messages are missing")
    };
    assert!((0..100).any(is_loss_detected));
}

#[test]
fn fault_free_run_has_no_errors_or_duplicates() {
    for_each_seed(2, |seed| {
        let mut cluster = Cluster::start(seed, choose_config(seed));
        for _ in 0..2 {
            cluster.run_for_random_duration();
            cluster.add_consumers(&cluster.list_brokers());
        }
        cluster.run_for(Duration::from_secs(5));
        assert_guarantees(&mut cluster);
        assert_no_errors_or_duplicates(&cluster);
    });
}

#[test]
fn rollout_has_no_errors_or_duplicates() {
    for_each_seed(2, |seed| {
        let mut cluster = Cluster::start(seed, Config { has_delays: false, ..choose_config(seed) });
        (0..2).for_each(|_| cluster.add_consumers(&cluster.list_brokers()));
        for broker in cluster.list_brokers().into_iter().rev() {
            cluster.run_until("all shards to be healthy", Cluster::are_shards_healthy);
            cluster.run_for_random_duration();
            cluster.replace_pod(broker);
        }
        assert_guarantees(&mut cluster);
        assert_no_errors_or_duplicates(&cluster);
    });
}

#[test]
fn publishing_and_ordered_delivery_resume_after_the_loss_of_a_hub() {
    for_each_seed(2, |seed| {
        let mut cluster = Cluster::start(seed, Config { has_delays: false, ..choose_config(seed) });
        cluster.add_consumers(&cluster.list_sidecars());
        cluster.run_until("all shards to be healthy", Cluster::are_shards_healthy);
        (0..2).for_each(|_| cluster.run_for_random_duration());
        let hub = cluster.choose_node(Cluster::list_hubs);
        let stop_hub =
            cluster.rng.choice([Cluster::kill, Cluster::destroy, Cluster::pause]).unwrap();
        stop_hub(&mut cluster, hub);
        cluster.run_for(MAX_FAILOVER_DURATION + Duration::from_secs(2));
        cluster.repair_faults();
        assert_guarantees(&mut cluster);
        for verifier in cluster.shared.iter_verifiers() {
            assert_eq!(verifier.publish_errors, [""; 0]);
            let latency = verifier.max_publish_latency;
            assert!(latency <= MAX_FAILOVER_DURATION, "a publish took {latency:?}");
        }
        assert!(cluster.shared.delivery_monitor.lock().has_deliveries());
        let gap = cluster.shared.lock_verifier(ORDERED_TOPIC).find_max_delivery_gap(CHANNELS[0]);
        assert!(gap <= MAX_FAILOVER_DURATION, "ordered delivery paused for {gap:?}");
    });
}
