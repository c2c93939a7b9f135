//! The health that a hub reports while its disk fails, and after the repair.

use std::time::Duration;

use nsq_settings::Acks;
use nsq_storage_tests::{DiskOperation, FaultyDisk};

use crate::cluster::Cluster;
use crate::node::Node;
use crate::runner::for_each_seed;
use crate::shared_state::{Config, PLAIN_TOPIC};

const HUB: Node = Node::Hub(0);
const SIDECAR: Node = Node::Sidecar(0);

/// Runs a hub that receives only handoffs on a disk modified by `inject_fault`. Asserts that it
/// reports `expected_error` throughout, and recovers after a repair without further traffic.
fn assert_health_follows_disk(inject_fault: impl Fn(&FaultyDisk), expected_error: Option<&str>) {
    for_each_seed(2, |seed| {
        let config =
            Config { hub_count: 1, sidecar_count: 1, acks: Acks::Local, ..Config::default() };
        let mut cluster = Cluster::start(seed, config);
        cluster.run_for(Duration::from_secs(3));
        let disk = cluster.get_disk(HUB);
        inject_fault(&disk);
        for has_traffic in [true, false] {
            if !has_traffic {
                cluster.kill(SIDECAR);
            }
            cluster.run_for(Duration::from_secs(2));
            for _ in 0..10 {
                cluster.run_for(Duration::from_millis(100));
                let error = cluster.create_report(HUB).unwrap().disk_error;
                assert_eq!(
                    error.as_deref().and_then(|text| text.split(':').next()),
                    expected_error
                );
            }
        }
        assert!(!disk.take_failures().is_empty() || expected_error.is_none());
        disk.clear_faults();
        cluster.run_for(Duration::from_secs(1));
        assert_eq!(cluster.create_report(HUB).unwrap().disk_error, None);

        cluster.restart_broker(SIDECAR);
        cluster.add_consumers(&[HUB]);
        cluster.drain();
        cluster.shared.lock_verifier(PLAIN_TOPIC).assert_nothing_lost_or_altered();
    });
}

#[test]
fn health_follows_failed_flushes() {
    let expected = format!("cannot flush topic {PLAIN_TOPIC}");
    assert_health_follows_disk(
        |disk| disk.set_failure_rate(DiskOperation::Sync, 1.0),
        Some(&expected),
    );
}

#[test]
fn health_follows_failed_writes() {
    let expected = format!("cannot write to topic {PLAIN_TOPIC}");
    assert_health_follows_disk(
        |disk| disk.set_failure_rate(DiskOperation::Write, 1.0),
        Some(&expected),
    );
}

#[test]
fn full_disk_is_healthy() {
    assert_health_follows_disk(|disk| disk.limit_free_space(0), None);
}
