//! Validation and reconciliation of the custom resources.

use std::collections::HashSet;

use nsq_cluster_tests::{HUB_SELECTOR, Pod, RUNNER_POD, Scenario, assert_holds_for, wait_until};

use crate::load::CHANNELS;

#[test]
#[ignore = "needs a cluster"]
fn invalid_spec_is_rejected_on_apply() {
    let scenario = Scenario::new();
    scenario.apply_resource(
        "NsqCluster",
        "main",
        "{hubs: {nodeSelector: {no-such: node}, storage: {size: 10737418240}}}",
    );
    scenario.apply_resource("Topic", "orders", "{cluster: main}");
    scenario.apply_resource("Channel", "billing", "{topic: orders, channelName: Billing_1}");
    let overlong_name = &"n".repeat(65);
    for (kind, name, spec, expected_error) in [
        ("NsqCluster", "a.b", "{}", "the name is used for Services"),
        ("NsqCluster", "new", "{hubs: {replicas: 0}}", "spec.hubs.replicas"),
        ("NsqCluster", "new", "{hubs: {replica: 3}}", "unknown field"),
        ("NsqCluster", "new", "{hubs: {storage: {size: 10GB}}}", "did you mean 10G?"),
        ("NsqCluster", "new", "{hubs: {diskLimit: 11Gi}}", "11Gi exceeds the volume"),
        ("NsqCluster", "new", "{hubs: {resources: {limits: {memory: 512m}}}}", "mean 512Mi?"),
        ("NsqCluster", "new", "{hubs: {storage: {size: 10}}}", "size must be between"),
        ("NsqCluster", "new", "{hubs: {service: {type: Public}}}", "\"NodePort\""),
        ("NsqCluster", "new", "{sidecar: {resources: {limits: {cpu: -1}}}}", "limits.cpu"),
        (
            "NsqCluster",
            "new",
            "{sidecar: {resources: {requests: {cpu: 2}, limits: {cpu: 500m}}}}",
            "must not exceed its limit",
        ),
        ("NsqCluster", "new", "{handoffAfter: soon}", "spec.handoffAfter"),
        ("NsqCluster", "new", "{maxDelay: 367d}", "maxDelay must be at most 366d"),
        ("NsqCluster", "new", "{maxRequeueDelay: soon}", "spec.maxRequeueDelay"),
        ("NsqCluster", "new", "{messageTimeout: 1h}", "must not exceed maxMessageTimeout"),
        ("NsqCluster", "new", "{maxMessageSize: 6Mi}", "must not exceed maxBodySize"),
        ("NsqCluster", "new", "{members: {namespaces: ['*']}}", "spec.members.namespaces[0]"),
        (
            "NsqCluster",
            "new",
            "{members: {namespaceSelector: {matchExpressions: [{key: a, operator: Is}]}}}",
            "operator must be",
        ),
        ("NsqCluster", "main", "{hubs: {storage: {size: 5Gi}}}", "a volume cannot shrink"),
        ("NsqCluster", "main", "{maxMessageSize: 1Ki}", "cannot be lowered"),
        ("Topic", "new", "{}", "spec.cluster: Required"),
        ("Topic", "new", "{cluster: main, acks: All}", "\"Fsync\""),
        ("Topic", "new", "{cluster: main, topicName: 'a#ephemeral'}", "spec.topicName"),
        ("Topic", overlong_name, "{cluster: main}", "at most 64 characters"),
        ("Topic", "orders", "{cluster: other}", "cluster cannot be changed"),
        ("Topic", "orders", "{cluster: main, topicName: other}", "topicName cannot be changed"),
        ("Channel", "new", "{topic: orders, channelName: a b}", "spec.channelName"),
        ("Channel", "new", "{topic: orders, deadLetter: {topic: orders}}", "own dead letters"),
        ("Channel", "billing", "{topic: orders}", "channelName cannot be changed"),
    ] {
        let rejection = scenario
            .try_run("apply -f -", &Scenario::build_manifest(kind, name, spec))
            .expect_err(spec);
        assert!(rejection.contains(expected_error), "{spec}: {rejection}");
        assert!(!rejection.contains("should match"), "{spec}: {rejection}");
    }
    assert!(scenario.run("explain topic.spec.acks").contains("When a publish is acknowledged"));
}

#[test]
#[ignore = "needs a cluster"]
fn missing_reference_or_name_conflict_is_reported_as_a_condition() {
    let scenario = Scenario::new();
    let assert_condition = |object, reason, expected_text| {
        let message = scenario.wait_for_reason(object, "Ready", reason);
        assert!(message.contains(expected_text), "{message}");
        wait_until("there is an Event", || {
            scenario.exists(&format!("events --field-selector type=Warning,reason={reason}"))
        });
    };
    let max_length_name = "n".repeat(253);
    scenario.apply_resource("Channel", &max_length_name, "{topic: absent, channelName: c}");
    wait_until("the longest name has its Event", || {
        scenario.exists(&format!("events --field-selector involvedObject.name={max_length_name}"))
    });
    scenario.run(&format!("delete channel/{max_length_name}"));
    scenario.run("delete events --all");

    scenario.apply_resource("Channel", "billing", "{topic: orders}");
    assert_condition(
        "channel/billing",
        "TopicNotFound",
        "Topic orders does not exist in this namespace; create it",
    );
    scenario.apply_resource("Topic", "orders", "{cluster: main}");
    assert_condition(
        "topic/orders",
        "ClusterNotFound",
        "NsqCluster main does not exist in this namespace; create it",
    );

    scenario.run("create service clusterip main --tcp=80");
    scenario.apply_resource("NsqCluster", "main", "{}");
    assert_condition("nsqcluster/main", "ApplyFailed", "main exists and is not owned");
    assert_eq!(scenario.get("service/main")["spec"]["ports"][0]["port"], 80);
    scenario.run("delete service/main");
    scenario.wait_until_ready();

    scenario.apply_resource(
        "Channel",
        "another",
        "{topic: orders, channelName: billing, paused: true}",
    );
    assert_condition("channel/another", "NameConflict", "Channel billing already declares");
    let hub = scenario.wait_for_pods(HUB_SELECTOR, 2).remove(0);
    assert_eq!(hub.get_channel_stats("billing")["paused"], false);
    scenario.run("delete channel/billing");
    scenario.wait("channel/another", "condition=Ready");
    assert_eq!(hub.get_channel_stats("billing")["paused"], true);
}

#[test]
#[ignore = "needs a cluster"]
fn drift_is_repaired() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    let get_data = |object: &str| scenario.get(object)["data"].take();
    let original_data = get_data("configmap/main-declarations");

    scenario.run("scale deployment/main-discovery --replicas=1");
    scenario.wait_for_field("deployment/main-discovery", "/spec/replicas", 2);
    scenario.patch("service/main", "spec: {selector: {kube-nsq.dev/owner: other}}");
    scenario.wait_for_field("service/main", "/spec/selector/kube-nsq.dev~1owner", "main");
    scenario.run("label service/main-hubs app.kubernetes.io/managed-by- kube-nsq.dev/owner-");
    scenario.wait_for_field("service/main-hubs", "/metadata/labels/kube-nsq.dev~1owner", "main");
    scenario.patch("configmap/main-declarations", "data: {declarations.json: junk}");
    wait_until("the ConfigMap is restored", || {
        let current_data = get_data("configmap/main-declarations");
        current_data != original_data
            && current_data["declarations.json"].as_str().unwrap().contains("billing")
    });
    let deleted =
        "service/main-lookup rolebinding/main-sidecars secret/main-sidecars secret/main-hub";
    scenario.run(&format!("delete {deleted} --wait=false"));
    wait_until("the deleted objects are recreated", || {
        scenario.try_run(&format!("get {deleted}"), "").is_ok()
    });

    // The new sidecar's certificate and the running hubs' old certificate have the same CA.
    scenario.apply_resource("Channel", "audit", "{topic: orders}");
    scenario.wait_until_ready();
    scenario.run_job("job", "--count 10");
    scenario.start_consumer("audit", "").wait_for_all(&scenario.verifier);
}

#[test]
#[ignore = "needs a cluster"]
fn pause_applies_to_existing_and_new_brokers() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    scenario.deploy_producers(1, "--count 10 --keep-running");
    let old_sidecars = scenario.wait_for_pods("app=producer", 1);
    scenario.wait_until_listed(3);
    scenario.patch("topic/orders", "spec: {paused: true}");
    scenario.patch("channel/billing", "spec: {paused: true}");
    scenario.wait_until_ready();
    let is_paused = |pod: &Pod| {
        pod.get_topic_stats("orders")["paused"] == true
            && pod.get_channel_stats("billing")["paused"] == true
    };
    assert!(scenario.wait_for_pods(HUB_SELECTOR, 2).iter().chain(&old_sidecars).all(is_paused));

    scenario.run("scale deployment/producer --replicas=2");
    scenario.run("scale nsqcluster/main --replicas=3");
    let brokers =
        [scenario.wait_for_pods(HUB_SELECTOR, 3), scenario.wait_for_pods("app=producer", 2)]
            .concat();
    wait_until("the new brokers are paused", || brokers.iter().all(is_paused));
}

#[test]
#[ignore = "needs a cluster"]
fn deletion_policy_determines_whether_messages_are_deleted() {
    let scenario = Scenario::new().start("{}", &["billing", "audit", "scratch"]);
    scenario.patch("channel/scratch", "spec: {deletionPolicy: Delete}");
    scenario.patch("channel/billing", "spec: {deletionPolicy: Delete}");
    scenario.wait_until_ready();
    let hub = scenario.wait_for_pods(HUB_SELECTOR, 2).remove(0);
    let before = scenario.verifier.publish(hub.address(4150), "before", 10);

    scenario.run("delete topic/orders channel/audit channel/scratch");
    assert!(
        scenario
            .wait_for_reason("channel/billing", "Ready", "TopicNotFound")
            .contains("still receives messages")
    );
    wait_until("the hub has deleted one channel", || hub.get_channel_stats("scratch").is_null());
    scenario.verifier.publish(hub.address(4150), "after", 10);
    assert_eq!(
        (&hub.get_channel_stats("billing")["depth"], &hub.get_channel_stats("audit")["depth"]),
        (&20.into(), &10.into())
    );

    scenario.run("delete nsqcluster/main");
    scenario.wait_for_reason("channel/billing", "Ready", "ClusterNotFound");
    wait_until("only the volumes remain", || {
        let exclude_runner = format!("--field-selector metadata.name!={RUNNER_POD}");
        !scenario.exists(&format!("pods,services,secrets,statefulsets {exclude_runner}"))
    });
    let scenario = scenario.start("{}", CHANNELS);
    scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier);
    scenario.start_consumer("audit", "").wait_for_messages(&before);
}

#[test]
#[ignore = "needs a cluster"]
fn long_status_reports_statistics_with_rate_limited_writes() {
    let scenario = Scenario::new().start("{}", CHANNELS);
    scenario.deploy_producers(2, "--interval 10ms");
    let _consumer = scenario.start_consumer("billing", "");
    scenario.wait_for_field("nsqcluster/main", "/status/sidecars", 2);
    scenario.wait_for_field("topic/orders", "/status/brokers", 4);
    scenario.wait_for_field("channel/billing", "/status/consumers", 1);

    let mut versions = HashSet::new();
    assert_holds_for(15, "a growing channel is written at most every ten seconds", || {
        versions.insert(scenario.get("channel/audit")["metadata"]["resourceVersion"].to_string());
        versions.len() <= 3
    });
    scenario.stop_producers();
    wait_until("the status shows the depth", || {
        scenario.get("channel/audit")["status"]["depth"].as_u64().unwrap() as usize
            >= scenario.verifier.count_acknowledged()
    });
}
