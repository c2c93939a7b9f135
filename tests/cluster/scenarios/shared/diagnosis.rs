//! The findings of `doctor` and `status`, and their Events.

use std::time::Duration;

use nsq_broker_tests::{Client, Frame, wire};
use nsq_cluster_tests::{HUB_SELECTOR, Scenario, get_busybox_image, wait_for};

use super::nsqctl::start_kubectl_plugin;

/// Waits until the output of `doctor` contains each of `fragments`, and returns it.
fn wait_for_report(scenario: &Scenario, fragments: &[&str]) -> String {
    wait_for(|| {
        let report = start_kubectl_plugin(scenario, "doctor").assert_exit_code(5).read_stdout();
        if fragments.iter().all(|fragment| report.contains(fragment)) {
            Ok(report)
        } else {
            Err(report)
        }
    })
}

#[test]
#[ignore = "needs a cluster"]
fn doctor_quotes_the_quota_and_finds_misplaced_labels() {
    let scenario = Scenario::new();
    for (name, flag) in [
        ("typo", "--labels=kube-nsq.dev/clsuter=main"),
        ("note", "--annotations=kube-nsq.dev/cluster=main"),
    ] {
        let image = get_busybox_image();
        scenario.run(&format!("run {name} {flag} --image={image} -- timeout 300 sleep 300"));
    }
    scenario.run("create quota team --hard=pods=0");
    scenario.apply_resource("NsqCluster", "main", "{hubs: {replicas: 1}}");
    let report = wait_for_report(
        &scenario,
        &[
            "0 of 1 hub pods",
            "discovery pods exist",
            "exceeded quota: team",
            "LabelMisspelled",
            "LabelAsAnnotation",
        ],
    );
    assert!(!report.contains("StorageClass"), "{report}");
}

#[test]
#[ignore = "needs a cluster"]
fn full_disk_and_blocked_key_reach_doctor_status_and_events() {
    let scenario =
        Scenario::new().start("{hubs: {replicationFactor: 1, diskLimit: 16Mi}}", &["audit"]);
    scenario.apply_resource("Topic", "accounts", "{cluster: main, homeHub: 1}");
    scenario.apply_resource("Channel", "ledger", "{topic: accounts, ordering: {key: /id}}");
    scenario.wait_until_ready();
    let hubs = scenario.wait_for_pods(HUB_SELECTOR, 2);
    let connect = |name: &str| {
        Client::connect(hubs.iter().find(|hub| hub.name == name).unwrap().address(4150))
    };

    connect("main-hub-1").publish_batch("accounts", &[r#"{"id":"secret-key"}"#; 301]);
    let mut consumer = connect("main-hub-1").subscribe("accounts", "ledger", 10);
    let message = consumer.read_message();
    consumer.requeue(&message, Duration::from_mins(30));
    let (mut producer, body) = (connect("main-hub-0"), "x".repeat(200_000));
    while producer.call(wire::encode_command("PUB orders", &body)) == Frame::Response("OK".into()) {
    }

    let disk = "the disk of the hub main-hub-0 is full";
    wait_for_report(
        &scenario,
        &[disk, "largest topics: orders", "secret-key", &message.id, "300 messages behind"],
    );
    let run = |line| start_kubectl_plugin(&scenario, line);
    let status = run("status").wait_for_output();
    assert!(status.contains("1 of 2 brokers are healthy") && status.contains(disk), "{status}");
    let log = run("publish --topic orders").write_stdin(&body).assert_exit_code(0).read_stderr();
    assert!(log.contains("disk full"), "{log}");
    assert_eq!(scenario.create_lookup_client().get("/findings").status, 403);

    for (reason, kind) in
        [("DiskFull", "NsqCluster"), ("KeyBlocked", "Channel"), ("NoConsumer", "Channel")]
    {
        let events = wait_for(|| {
            let events = scenario.list(&format!("events --field-selector reason={reason}"));
            if events.is_empty() {
                Err(format!("no Event has the reason {reason}"))
            } else {
                Ok(events)
            }
        });
        assert_eq!(events[0]["involvedObject"]["kind"], kind);
        assert!(!events[0].to_string().contains("secret-key"), "{}", events[0]);
    }
}
