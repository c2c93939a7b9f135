use nsq_api::names::LINK_PORT;

use super::*;
use crate::container::build_field_env;
use crate::decisions::upgrade::HubTemplate;

#[test]
fn service_target_ports_are_numeric() {
    assert_eq!(build_service_ports(&[LINK_PORT])[0]["targetPort"], 4153);
}

#[test]
fn pods_set_no_user_or_group_if_the_platform_assigns_them() {
    let cluster = serde_yaml::from_str("{metadata: {name: main}, spec: {}}").unwrap();
    for (platform_assigns_user, expected_count) in [(false, 5), (true, 0)] {
        let installation = &Installation::from_flags(
            if platform_assigns_user { &["--platform-assigns-user"] } else { &[] },
            "svc",
        );
        let builder = ManifestBuilder {
            installation,
            cluster: &cluster,
            id: &ClusterId::from_cluster(&cluster),
        };
        let text =
            json!([builder.build_hub_stateful_set(2), builder.build_discovery_deployment().1])
                .to_string();
        assert_eq!(text.matches("65532").count(), expected_count);
    }
}

/// Calls `build` with the builder of a cluster `shop/main` with the default spec.
fn build_default<T>(build: impl FnOnce(&ManifestBuilder) -> T) -> T {
    let yaml = "{metadata: {name: main, namespace: shop}, spec: {}}";
    let cluster = serde_yaml::from_str(yaml).unwrap();
    build(&ManifestBuilder::new(
        &Installation::example(),
        &cluster,
        &ClusterId::from_cluster(&cluster),
    ))
}

#[test]
fn hubs_are_linkable_and_not_restarted_while_they_catch_up() {
    let stateful_set = build_default(|builder| builder.build_hub_stateful_set(2));
    let container = &stateful_set["spec"]["template"]["spec"]["containers"][0];
    let paths = ["startupProbe", "livenessProbe", "readinessProbe"]
        .map(|probe| container[probe]["httpGet"]["path"].clone());
    assert_eq!(paths, ["/info", "/info", "/ready"]);
    assert_eq!(stateful_set["spec"]["podManagementPolicy"], "Parallel");
    let (_, service) = &build_default(|builder| builder.build_supporting_objects())[1];
    assert_eq!(service["spec"]["publishNotReadyAddresses"], true);
}

#[test]
fn stateful_set_is_recognized_by_the_upgrade_and_names_the_expected_claims() {
    let stateful_set = build_default(|builder| builder.build_hub_stateful_set(2));
    let claim_name = stateful_set["spec"]["volumeClaimTemplates"][0]["metadata"]["name"].as_str();
    assert_eq!(
        format!("{}-main-hub-1", claim_name.unwrap()),
        build_default(|builder| builder.id.hub_claim_name(1))
    );
    let object = serde_json::from_value(stateful_set).unwrap();
    assert_eq!(HubTemplate::from_stateful_set(Some(&object)), HubTemplate::WithReplication);
}

#[test]
fn discovery_may_write_only_events_tickets_and_the_shards_config_map() {
    let list_writable = |namespace| {
        let [_, (_, role), _] = build_default(|builder| builder.build_member_objects(namespace));
        let rules = role["rules"].as_array().unwrap().iter();
        let is_read = |verb: &Value| ["get", "list", "watch"].iter().any(|read| verb == read);
        let rules = rules.filter(|rule| !rule["verbs"].as_array().unwrap().iter().all(is_read));
        rules.map(|rule| json!([rule["resources"], rule["resourceNames"]])).collect::<Value>()
    };
    assert_eq!(
        list_writable("shop"),
        json!([[["events"], null], [["configmaps"], ["main-shards"]]])
    );
    assert_eq!(list_writable("checkout"), json!([[["events"], null], [["accesstickets"], null]]));
}

#[test]
fn discovery_is_spread_within_each_revision() {
    let (_, deployment) = build_default(|builder| builder.build_discovery_deployment());
    let constraint = &deployment["spec"]["template"]["spec"]["topologySpreadConstraints"][0];
    assert_eq!(constraint["topologyKey"], "kubernetes.io/hostname");
    assert_eq!(constraint["matchLabelKeys"], json!(["pod-template-hash"]));
}

#[test]
fn hub_gets_the_uid_of_its_pod() {
    let stateful_set = build_default(|builder| builder.build_hub_stateful_set(2));
    let container = &stateful_set["spec"]["template"]["spec"]["containers"][0];
    let contains = |field: &str, item| container[field].as_array().unwrap().contains(&item);
    assert!(contains("args", json!("--pod-uid=$(POD_UID)")));
    assert!(contains("env", build_field_env("POD_UID", "metadata.uid")));
}

#[test]
fn disruption_budget_enforces_the_eviction_limit() {
    for (limit, expected) in [
        (EvictionLimit::OneReadyPod, json!([1, "AlwaysAllow"])),
        (EvictionLimit::UnreadyPods, json!([0, "AlwaysAllow"])),
        (EvictionLimit::NoPod, json!([0, "IfHealthyBudget"])),
    ] {
        let spec = &build_default(|builder| builder.build_hub_disruption_budget(limit)).1["spec"];
        assert_eq!(json!([spec["maxUnavailable"], spec["unhealthyPodEvictionPolicy"]]), expected);
    }
}
