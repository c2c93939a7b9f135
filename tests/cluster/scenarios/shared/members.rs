//! Namespaces that join a cluster through `spec.members`.

use nsq_cluster_tests::{Kubectl, Scenario, assert_holds_for, wait_until};
use serde_json::{Value, json};

const MEMBER_OBJECTS: &str = "secrets,services,roles,rolebindings -l kube-nsq.dev/owner=main";

fn build_member_producer(scenario: &Scenario, flags: &str) -> Value {
    let mut template = scenario.build_producer_template("guest", flags);
    template["metadata"]["labels"]["kube-nsq.dev/cluster-namespace"] = json!(scenario.namespace);
    template
}

fn get_admission_error(scenario: &Scenario, member: &Kubectl) -> String {
    let mut pod = build_member_producer(scenario, "");
    (pod["apiVersion"], pod["kind"], pod["metadata"]["name"]) =
        (json!("v1"), json!("Pod"), json!("guest"));
    member.try_run("create --dry-run=server -f -", &pod.to_string()).unwrap_err()
}

#[test]
#[ignore = "needs a cluster"]
fn namespace_has_access_only_while_it_is_a_member() {
    let scenario = Scenario::new().start("{}", &["billing"]);
    let member = scenario.add_namespace();
    assert!(get_admission_error(&scenario, &member).contains("add that to its spec.members"));

    scenario.patch(
        "nsqcluster/main",
        &format!("spec: {{members: {{namespaces: [{}]}}}}", member.namespace),
    );
    scenario.verifier.pause_producers();
    member.start_job(build_member_producer(&scenario, "--count 100"));
    scenario.wait_until_listed(3);
    assert_eq!(member.list(MEMBER_OBJECTS).len(), 4);
    scenario.verifier.resume_producers();
    member.finish_job("guest");
    assert_eq!(scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier).len(), 100);

    // A running sidecar keeps its certificate, but its links are closed.
    member.deploy(1, build_member_producer(&scenario, "--count 1 --keep-running"));
    let sidecar = member.wait_for_pods("app=guest", 1).remove(0).create_http_client();
    let has_links =
        |count| sidecar.get("/metrics").body.contains(&format!("\nnsq_hub_links {count}\n"));
    wait_until("the sidecar has links to both hubs", || has_links(2));
    scenario.patch("nsqcluster/main", "spec: {members: null}");
    wait_until("the sidecar has no links", || has_links(0));
    assert_holds_for(2, "the sidecar does not reconnect", || has_links(0));
    wait_until("the namespace is cleaned up", || !member.exists(MEMBER_OBJECTS));
    assert!(get_admission_error(&scenario, &member).contains("does not admit"));
}

#[test]
#[ignore = "needs a cluster"]
fn member_that_rejects_the_operators_objects_affects_only_itself() {
    let scenario = Scenario::new();
    let member = scenario.add_namespace();
    member.run("create quota none --hard=secrets=0,count/roles.rbac.authorization.k8s.io=0");
    member.wait_for_field("quota/none", "/status/hard/secrets", "0");
    let spec =
        format!("{{hubs: {{replicas: 1}}, members: {{namespaces: [{}]}}}}", member.namespace);
    let scenario = scenario.start(&spec, &["billing"]);
    let message = scenario.wait_for_reason("nsqcluster/main", "MembersReady", "MemberBlocked");
    assert!(message.contains(&member.namespace) && message.contains("quota"), "{message}");
    assert!(member.exists("events --field-selector reason=MemberBlocked"));
    scenario.run_job("job", "--count 10");
    scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier);

    member.run("delete quota/none");
    scenario.wait_for_reason("nsqcluster/main", "MembersReady", "MembersReady");
    // As the manual finds the Secret with the CA.
    let selector =
        format!("kube-nsq.dev/owner=main,kube-nsq.dev/owner-namespace={}", scenario.namespace);
    let name =
        member.run(&format!("get service -l {selector} -o jsonpath={{.items[0].metadata.name}}"));
    assert_eq!(member.read_secret(&name, "ca.crt"), scenario.read_secret("main-hub", "ca.crt"));
}

#[test]
#[ignore = "needs a cluster"]
fn deleted_member_namespace_hands_off_its_messages() {
    let scenario = Scenario::new();
    let member = scenario.add_namespace();
    let spec = format!(
        "{{defaultAcks: Local, hubs: {{replicas: 1}}, members: {{namespaces: [{}]}}}}",
        member.namespace
    );
    let scenario = scenario.start(&spec, &["billing"]);
    let mut template = build_member_producer(&scenario, "--interval 20ms --ignore-sigterm");
    template["spec"]["terminationGracePeriodSeconds"] = json!(4);
    member.deploy(1, template);
    scenario.verifier.wait_for_more_acks(1, 1);
    member.run(&format!("delete namespace {} --wait=false", member.namespace));
    scenario.verifier.wait_for_producers(0);
    scenario.start_consumer("billing", "").wait_for_all(&scenario.verifier);
}

#[test]
#[ignore = "needs a cluster"]
fn namespaces_join_by_label_and_are_cleaned_up_on_cluster_deletion() {
    let scenario = Scenario::new();
    let cluster_namespace = scenario.namespace.clone();
    let scenario = scenario.start(
        &format!(
            "{{members: {{namespaceSelector: {{matchLabels: {{joins: {cluster_namespace}}}}}}}}}"
        ),
        &[],
    );
    let member = scenario.add_namespace();
    member.run(&format!("label namespace {} joins={cluster_namespace}", member.namespace));
    wait_until("the namespace is prepared", || member.list(MEMBER_OBJECTS).len() == 4);

    scenario.run(&format!("delete namespace {cluster_namespace}"));
    wait_until("the namespace is cleaned up", || !member.exists(MEMBER_OBJECTS));
}

#[test]
#[ignore = "needs a cluster"]
fn topics_clusters_and_members_require_separate_permissions() {
    let scenario = Scenario::new();
    scenario.run("create rolebinding owner --clusterrole=admin --user=owner");
    let is_allowed =
        |action: &str| scenario.try_run(&format!("auth can-i {action} --as=owner"), "").is_ok();
    wait_until("the role is in effect", || {
        is_allowed("create topics") && is_allowed("list nsqclusters")
    });
    assert!(is_allowed("delete channels") && !is_allowed("create nsqclusters"));

    scenario.run("create role clusters --verb=* --resource=nsqclusters");
    scenario.run("create rolebinding clusters --role=clusters --user=owner");
    wait_until("the role is in effect", || is_allowed("create nsqclusters"));
    let build_cluster = |members: &str| {
        let unschedulable = "{nodeSelector: {no-such: node}}";
        let spec = format!(
            "{{hubs: {unschedulable}, discovery: {unschedulable}, members: {{{members}}}}}"
        );
        Scenario::build_manifest("NsqCluster", "main", &spec)
    };
    let apply_as_owner =
        |members| scenario.try_run("apply --as=owner -f -", &build_cluster(members));
    let assert_rejected =
        |members| assert!(apply_as_owner(members).unwrap_err().contains("the verb admit"));
    assert_rejected("namespaces: [absent]");
    assert_rejected("namespaceSelector: {matchLabels: {absent: a}}");
    apply_as_owner("").unwrap();
    assert_rejected("namespaces: [absent]");

    scenario.apply(&build_cluster(
        "namespaces: [absent, gone], namespaceSelector: {matchLabels: {absent: a}}",
    ));
    assert_rejected("namespaces: [absent, other]");
    assert_rejected("namespaceSelector: {matchLabels: {absent: b}}");
    apply_as_owner("namespaces: [absent], namespaceSelector: {matchLabels: {absent: a}}").unwrap();
    apply_as_owner("").unwrap();
}
