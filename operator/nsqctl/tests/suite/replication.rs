//! The shards in `status` and `doctor`, and `promote`, against a mock of discovery.

use nsq_broker_tests::mock::HttpServer;
use nsq_peer::{ReplicaState, ReplicaSummary, ShardSummary};
use serde_json::{Value, json};

use crate::support::*;

/// 2030-01-01T00:00:00Z in Unix seconds.
const LAST_IN_SYNC_SECONDS: u64 = 1_893_456_000;

fn create_replica(hub: u32, is_in_sync: bool) -> ReplicaSummary {
    let last_in_sync_time = (LAST_IN_SYNC_SECONDS + u64::from(hub)) * 1_000_000_000;
    ReplicaSummary {
        hub,
        state: if is_in_sync { ReplicaState::InSync } else { ReplicaState::OutOfSync },
        is_in_sync,
        stored_bytes: 2048,
        lag_bytes: is_in_sync.then_some(u64::from(hub) * 100),
        last_in_sync_time: (!is_in_sync).then_some(last_in_sync_time),
        error: None,
    }
}

/// Returns a shard that hub 0 leads, with in-sync replicas on the first `in_sync_count` of 3 hubs.
fn create_shard(shard: u32, in_sync_count: u32) -> ShardSummary {
    ShardSummary {
        shard,
        version: 7,
        epoch: 2,
        leader: Some(0),
        in_sync_hubs: (0..in_sync_count).collect(),
        min_in_sync: 2,
        is_retired: false,
        desired_hubs: vec![0, 1, 2],
        live_leader: Some(0),
        has_quorum: in_sync_count >= 2,
        replicas: (0..3).map(|hub| create_replica(hub, hub < in_sync_count)).collect(),
    }
}

/// Returns a shard whose only in-sync replica, on hub 0, is unreachable.
fn create_leaderless_shard(shard: u32) -> ShardSummary {
    let replicas = vec![create_replica(1, false), create_replica(2, false)];
    ShardSummary { live_leader: None, replicas, ..create_shard(shard, 1) }
}

fn create_shards_in_each_state() -> Vec<ShardSummary> {
    let mut degraded = create_shard(1, 2);
    degraded.replicas[2].error = Some("no space\x1b[2J".to_owned());
    vec![
        create_shard(0, 3),
        degraded,
        create_shard(2, 1),
        create_leaderless_shard(3),
        ShardSummary { live_leader: None, ..create_shard(4, 3) },
        ShardSummary { shard: 5, is_retired: true, ..Default::default() },
    ]
}

fn format_response(shards: &[ShardSummary], are_records_lost: bool) -> (u16, String) {
    (200, json!({ "shards": shards, "are_records_lost": are_records_lost }).to_string())
}

/// Starts a discovery that lists no broker, and accepts a promotion to any hub except hub 2.
fn start_discovery(shards_response: (u16, String)) -> HttpServer {
    HttpServer::start(None, move |request| match request {
        _ if request.starts_with("GET /shards ") => shards_response.clone(),
        _ if request.contains("hub=2") => {
            (400, json!({ "message": "INVALID_REQUEST", "detail": "stale version" }).to_string())
        }
        _ => (200, json!({ "producers": [] }).to_string()),
    })
}

fn run_nsqctl(discovery: &HttpServer, line: &str) -> NsqctlProcess {
    start_command(&format!("nsqctl {line} --lookupd-http-address {}", discovery.address))
}

fn list_posts(discovery: &HttpServer) -> Vec<String> {
    let requests = discovery.requests();
    let targets = requests.iter().filter_map(|request| request.strip_prefix("POST "));
    targets.map(|text| text.split(' ').next().unwrap().to_owned()).collect()
}

fn normalize_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Returns the `field` of each element of the array `key` in the JSON `text`.
fn extract_fields(text: &str, key: &str, field: &str) -> Vec<Value> {
    let document: Value = serde_json::from_str(text).unwrap();
    document[key].as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[test]
fn status_prints_leader_in_sync_hubs_lag_and_state() {
    let discovery = start_discovery(format_response(&create_shards_in_each_state(), false));
    let text = normalize_whitespace(&run_nsqctl(&discovery, "status").wait_for_output());
    let expected = "SHARD LEADER IN SYNC LAG STATE \
                    0 hub 0 hubs 0, 1, 2 200 B InSync \
                    1 hub 0 hubs 0, 1 100 B Degraded \
                    2 hub 0 hub 0 0 B NoQuorum \
                    3 - no hub - NoLeader \
                    4 - hubs 0, 1, 2 200 B LeaderPending TOPIC";
    assert!(text.contains(expected), "{text}");
    let json = run_nsqctl(&discovery, "status -o json").wait_for_output();
    assert_eq!(
        extract_fields(&json, "shards", "state"),
        ["InSync", "Degraded", "NoQuorum", "NoLeader", "LeaderPending"]
    );
    assert_eq!(extract_fields(&json, "shards", "in_sync_hubs")[1], json!([0, 1]));
}

#[test]
fn status_omits_shards_that_lookup_does_not_list() {
    let standalone = create_standalone_nsqd().start();
    let process = start_command(&format!("nsqctl status {}", format_lookup_flag(&standalone)));
    let released = start_discovery((404, json!({ "message": "NOT_FOUND" }).to_string()));
    let failing = start_discovery((500, String::new()));
    for (process, expects_warning) in [
        (process, false),
        (run_nsqctl(&released, "status"), false),
        (run_nsqctl(&failing, "status"), true),
    ] {
        let process = process.assert_exit_code(0);
        assert!(!process.read_stdout().contains("SHARD"));
        assert_eq!(process.read_stderr().contains("cannot list the shards"), expects_warning);
    }
}

#[test]
fn doctor_reports_each_replication_problem() {
    let list_codes = |response| {
        let process = run_nsqctl(&start_discovery(response), "doctor -o json").assert_exit_code(5);
        let mut codes = extract_fields(&process.read_stdout(), "findings", "code");
        codes.retain(|code| code != "NoBroker");
        codes
    };
    let shards = create_shards_in_each_state();
    assert_eq!(
        list_codes(format_response(&shards, false)),
        ["NoQuorum", "NoLeader", "UnderReplicated", "ReplicaFailed", "LeaderPending"]
    );
    assert_eq!(list_codes(format_response(&shards, true)), ["RecordsLost", "ReplicaFailed"]);
    assert_eq!(list_codes((500, String::new())), ["ShardsUnknown"]);
    assert!(list_codes((404, String::new())).is_empty());

    let discovery = start_discovery(format_response(&shards, false));
    let text = run_nsqctl(&discovery, "doctor").assert_exit_code(5).read_stdout();
    assert!(!text.contains('\x1b'), "{text}");
    let command = text.lines().find_map(|line| line.split_once("Command: ")).unwrap().1;
    assert!(command.starts_with("nsqctl promote --shard 3 --hub 2 "), "{command}");
    // Exit code 4 shows that the printed command reaches the confirmation.
    start_command(command).assert_exit_code(4);
}

#[test]
fn promote_requires_confirmation_and_sends_the_displayed_version() {
    let discovery = start_discovery(format_response(&[create_leaderless_shard(0)], false));
    let process = run_nsqctl(&discovery, "promote --shard 0 --hub 1").assert_exit_code(4);
    let warning = normalize_whitespace(&process.read_stderr());
    for expected in [
        "1 OutOfSync 2.0 KiB 2030-01-01T00:00:01.000Z",
        "loses everything committed to shard 0 after 2030-01-01T00:00:01.000Z",
        "may be redelivered",
        "last in sync on hub 0. If that data returns, it is overwritten",
        "Hub 2 has a more recent replica",
    ] {
        assert!(warning.contains(expected), "{expected:?} is not in {warning:?}");
    }
    assert!(list_posts(&discovery).is_empty());

    let output = run_nsqctl(&discovery, "promote --shard 0 --hub 1 --yes").wait_for_output();
    assert_eq!(output, "promoted hub 1 to lead shard 0\n");
    assert_eq!(list_posts(&discovery), ["/shard/promote?shard=0&hub=1&version=7"]);
    let rejected = run_nsqctl(&discovery, "promote --shard 0 --hub 2 --yes").assert_exit_code(2);
    assert!(rejected.read_stderr().contains("stale version"));
}

#[test]
fn promote_reports_an_unknown_loss_for_empty_and_incomplete_replicas() {
    let mut shard = create_leaderless_shard(0);
    (shard.replicas[0].stored_bytes, shard.replicas[1].last_in_sync_time) = (0, None);
    let discovery = start_discovery(format_response(&[shard], false));
    for (hub, expected) in [(1, "the replica is empty"), (2, "its catch-up was interrupted")] {
        let process = run_nsqctl(&discovery, &format!("promote --shard 0 --hub {hub}"));
        let warning = process.assert_exit_code(4).read_stderr();
        assert!(warning.contains("an unknown amount") && warning.contains(expected), "{warning}");
    }
}

#[test]
fn promote_rejects_an_invalid_target_before_the_prompt() {
    let discovery = start_discovery(format_response(&create_shards_in_each_state(), false));
    for (flags, expected) in [
        ("--shard 1 --hub 2", "needs no forced promotion"),
        ("--shard 4 --hub 1", "needs no forced promotion"),
        ("--shard 3 --hub 0", "hub 0 is unreachable or has no replica"),
        ("--shard 5 --hub 0", "has no shard 5"),
    ] {
        let process = run_nsqctl(&discovery, &format!("promote --yes {flags}")).assert_exit_code(2);
        let error = process.read_stderr();
        assert!(error.contains(expected) && !error.contains("loses"), "{error}");
    }
    assert!(list_posts(&discovery).is_empty());
}
