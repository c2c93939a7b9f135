//! Sidecars exit while no hub is running.

use nsq_cluster_tests::{Kubectl, OPERATOR_SELECTOR, Scenario, assert_holds_for, wait_until};
use serde_json::json;

/// Returns the messages of the Warning Events about unsent messages for objects of `kind`.
fn list_warnings(kubectl: &Kubectl, kind: &str) -> Vec<String> {
    let selector = format!("type=Warning,reason=UnsentMessages,involvedObject.kind={kind}");
    let events = kubectl.list(&format!("events --field-selector {selector}"));
    events.iter().map(|event| event["message"].to_string()).collect()
}

#[test]
#[ignore = "needs a cluster"]
fn finished_job_and_deleted_pod_are_each_reported_once() {
    let scenario = Scenario::new();
    let member = scenario.add_namespace();
    let spec = json!({
        "defaultAcks": "Local",
        "hubs": { "nodeSelector": { "no-such": "node" } },
        "members": { "namespaces": [member.namespace] },
    });
    scenario.apply_resource("NsqCluster", "main", &spec.to_string());
    scenario.wait_for_reason("nsqcluster/main", "Ready", "HubsNotReady");
    let build_template = |name, flags| {
        let mut template = scenario.build_producer_template(name, flags);
        template["metadata"]["labels"]["kube-nsq.dev/cluster-namespace"] =
            json!(scenario.namespace);
        template["spec"]["terminationGracePeriodSeconds"] = json!(4);
        template
    };
    member.start_job(build_template("job", "--count 30"));
    scenario.deploy(1, build_template("producer", "--count 20 --keep-running"));
    scenario.verifier.wait_for_ack_count(50);
    scenario.stop_producers();
    member.wait("job/job", "condition=Complete");
    member.wait(
        "pods -l app=job",
        "jsonpath={..initContainerStatuses[0].state.terminated.exitCode}=3",
    );

    let operators = Kubectl::for_operator().wait_for_pods(OPERATOR_SELECTOR, 2);
    let sum_metric = |kubectl: &Kubectl| {
        let namespace = &kubectl.namespace;
        let series =
            format!(r#"nsq_operator_unsent_messages_total{{pod_namespace="{namespace}"}}"#);
        operators.iter().filter_map(|pod| pod.get_metric(8080, &series)).sum::<u64>()
    };
    let is_counted_once = || (sum_metric(&member), sum_metric(&scenario)) == (30, 20);
    wait_until("the operator has counted 30 and 20 messages", is_counted_once);
    member.run("label pods -l app=job changed=true");
    member.run("delete job/job --cascade=foreground");
    assert_holds_for(2, "later changes of the pod are not counted", is_counted_once);

    assert_eq!(list_warnings(&scenario, "NsqCluster").len(), 2);
    for (kubectl, expected) in [(&member, " 30 messages"), (&*scenario, " 20 messages")] {
        let warnings = list_warnings(kubectl, "Pod");
        assert!(warnings.len() == 1 && warnings[0].contains(expected), "{warnings:?}");
    }
}
