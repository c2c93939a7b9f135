//! The exit code and `--termination-log` of a broker that must hand off its messages.

use std::fs;

use nsq_broker_tests::{Broker, Cluster, wait_until};
use nsq_settings::Acks;
use rustix::process::Signal;
use tempfile::NamedTempFile;

use crate::support::*;

const EXPECTED_LINE: &str = "unsent messages: 3 (no hub is connected)\n";

/// Returns a sidecar that holds three messages while its only hub is down.
fn start_isolated_sidecar(drain_flag: &str) -> (Cluster, Broker, NamedTempFile) {
    let log_file = NamedTempFile::new().unwrap();
    let log_flag = format!("--termination-log={}", log_file.path().display());
    let nsqd = create_nsqd().with_flag(drain_flag).with_flag(log_flag).with_flag("--acks=t=Local");
    let mut cluster = Cluster::start(nsqd, 1, "t", &["c"], Acks::Local);
    cluster.hubs[0].kill();
    let sidecar = cluster.start_sidecar("pod");
    publish_each(&sidecar, "t", &generate_bodies(3));
    (cluster, sidecar, log_file)
}

#[test]
fn drain_timeout_exits_with_code_3_and_reports_the_count() {
    let (_cluster, mut sidecar, log_file) = start_isolated_sidecar("--drain-timeout=50ms");
    sidecar.send_signal(Signal::TERM);
    assert_eq!(sidecar.wait_for_exit().code(), Some(3));
    assert_eq!(fs::read_to_string(&log_file).unwrap(), EXPECTED_LINE);
    assert!(sidecar.read_log().ends_with(EXPECTED_LINE), "{}", sidecar.read_log());
}

#[test]
fn termination_log_is_written_before_the_timeout_and_emptied_after_handoff() {
    let (mut cluster, mut sidecar, log_file) = start_isolated_sidecar("--drain-timeout=1h");
    sidecar.send_signal(Signal::TERM);
    wait_until("the termination log", || fs::read_to_string(&log_file).unwrap() == EXPECTED_LINE);
    cluster.hubs[0].restart();
    assert_eq!(sidecar.wait_for_exit().code(), Some(0));
    assert_eq!(fs::read_to_string(&log_file).unwrap(), "");
    assert_delivers(&cluster.hubs[0], "t", "c", &generate_bodies(3));
}

#[test]
fn hub_reports_its_empty_unreplicated_store() {
    let log_file = NamedTempFile::new().unwrap();
    let nsqd = create_nsqd().with_flag(format!("--termination-log={}", log_file.path().display()));
    let mut cluster = Cluster::start(nsqd, 1, "t", &["c"], Acks::Hub);
    publish_each(&cluster.hubs[0], "t", &generate_bodies(3));
    cluster.hubs[0].send_signal(Signal::TERM);
    assert!(cluster.hubs[0].wait_for_exit().success());
    assert_eq!(fs::read_to_string(&log_file).unwrap(), "unreplicated messages: 0\n");
}

#[test]
fn missing_termination_log_is_not_created() {
    let (_cluster, mut sidecar, log_file) = start_isolated_sidecar("--drain-timeout=50ms");
    fs::remove_file(&log_file).unwrap();
    sidecar.send_signal(Signal::TERM);
    assert_eq!(sidecar.wait_for_exit().code(), Some(3));
    assert!(!log_file.path().exists());
}

#[test]
fn hub_that_keeps_its_volume_reports_no_unsent_messages() {
    let (mut cluster, sidecar, log_file) = start_isolated_sidecar("--drain-timeout=50ms");
    drop(sidecar);
    cluster.hubs[0].restart();
    wait_until("the hub to lead its shard", || cluster.hubs[0].http().get("/ready").status == 200);
    publish_each(&cluster.hubs[0], "t", &generate_bodies(3));
    cluster.hubs[0].terminate();
    assert_eq!(fs::read_to_string(&log_file).unwrap(), "unreplicated messages: 0\n");
}
