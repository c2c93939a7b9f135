//! Topics and Channels in member namespaces.

use nsq_cluster_tests::{HUB_SELECTOR, Kubectl, Scenario, wait_until};

/// Asserts that `object` gets a condition with `reason` and `expected_text`, and an Event.
#[track_caller]
fn assert_warning(namespace: &Kubectl, object: &str, reason: &str, expected_text: &str) {
    let message = namespace.wait_for_reason(object, "Ready", reason);
    assert!(message.contains(expected_text), "{message}");
    wait_until("there is an Event", || {
        namespace.exists(&format!("events --field-selector type=Warning,reason={reason}"))
    });
}

#[test]
#[ignore = "needs a cluster"]
fn members_own_their_names_and_get_their_status() {
    let scenario = Scenario::new();
    let (shop, finance) = (scenario.add_namespace(), scenario.add_namespace());
    let set_members = |members: String| {
        scenario.patch("nsqcluster/main", &format!("spec: {{members: {{{members}}}}}"));
    };
    scenario.start_cluster("{hubs: {replicas: 1}}", &["billing"]);
    let hub = scenario.wait_for_pods(HUB_SELECTOR, 1).remove(0);
    scenario.verifier.publish(hub.address(4150), "before", 10);

    let topic_spec = format!("{{cluster: main, clusterNamespace: {}}}", scenario.namespace);
    let build_topic = |name| Scenario::build_manifest("Topic", name, &topic_spec);
    let build_channel = |name| {
        let spec = format!("{{topic: orders, topicNamespace: {}}}", shop.namespace);
        Scenario::build_manifest("Channel", name, &spec)
    };
    shop.apply(&[build_topic("orders"), build_topic("carts"), build_channel("billing")].concat());
    assert_warning(&shop, "topic/carts", "NotMember", "add it to spec.members");
    set_members(format!("namespaces: [{}, {}]", shop.namespace, finance.namespace));
    shop.wait("topic/carts", "condition=Ready");
    assert_warning(&shop, "topic/orders", "NameTaken", "spec.members.topicOwners");

    // Only the hub's catalog has the owner of a retained topic.
    shop.run("delete topic/carts");
    finance.apply(&build_topic("carts"));
    assert_warning(&finance, "topic/carts", "NameTaken", &shop.namespace);

    set_members(format!("topicOwners: {{orders: {}}}", shop.namespace));
    shop.wait("nsq --all", "condition=Ready");
    scenario.wait_for_reason("topic/orders", "Ready", "NameTaken");
    scenario.run("delete topic/orders channel/billing");
    shop.wait_for_field("channel/billing", "/status/depth", 10);

    finance.apply(&build_channel("audit"));
    assert_warning(&finance, "channel/audit", "NotConsumer", "spec.access.consumers");
    let consumers = format!("[{{namespace: {}}}]", finance.namespace);
    shop.patch("topic/orders", &format!("spec: {{access: {{consumers: {consumers}}}}}"));
    finance.wait("channel/audit", "condition=Ready");

    // The retained topic `carts` counts too.
    set_members("defaultQuota: {topics: 2, disk: 1Gi}".to_owned());
    shop.apply(&build_topic("returns"));
    assert_warning(&shop, "topic/returns", "QuotaExceeded", "quota of 2 topics");
    set_members(format!("quotas: {{{}: {{topics: 3}}}}", shop.namespace));
    shop.wait("topic/returns", "condition=Ready");

    scenario.run("delete nsqcluster/main");
    finance.wait_for_reason("channel/audit", "Ready", "ClusterNotFound");
}
