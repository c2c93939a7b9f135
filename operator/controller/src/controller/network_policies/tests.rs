use super::*;
use crate::pod_spec::iter_array;

/// Returns the policies of `messaging/main`, whose members are `shop`, `web` and the terminating
/// `old`. Only `shop` and `other` are isolated.
fn build_policies(settings: &str, operator_namespace: Option<&str>) -> Vec<(ObjectKey, Value)> {
    let builder = PolicyBuilder {
        id: &ClusterId { namespace: "messaging".to_owned(), name: "main".to_owned() },
        settings: &serde_yaml::from_str(settings).unwrap(),
        membership: &Membership {
            namespaces: ["messaging", "shop", "web"].map(str::to_owned).into(),
            terminating_namespaces: ["old".to_owned()].into(),
            ..Membership::default()
        },
        operator_namespace,
    };
    builder.build_policies(&["shop", "other"].into())
}

/// Evaluates `policy` as a network plugin does, for a pod with `labels` in `namespace`.
fn list_open_ports(policy: &Value, namespace: &str, labels: &Value) -> Vec<u64> {
    let matches = |selector: &Value, labels: &Value| {
        let mut required = selector["matchLabels"].as_object().into_iter().flatten();
        required.all(|(key, value)| labels[key] == *value)
            && iter_array(&selector["matchExpressions"]).all(|term| {
                assert_eq!(term["operator"], "In");
                let label = &labels[term["key"].as_str().unwrap()];
                iter_array(&term["values"]).any(|value| value == label)
            })
    };
    let matches_peer = |peer: &Value| {
        matches(peer.get("namespaceSelector").unwrap(), &json!({ NAMESPACE_NAME_LABEL: namespace }))
            && matches(&peer["podSelector"], labels)
    };
    let rules = iter_array(&policy["spec"]["ingress"]).filter(|rule| {
        iter_array(&rule["from"]).next().is_none() || iter_array(&rule["from"]).any(matches_peer)
    });
    let ports = rules.flat_map(|rule| iter_array(&rule["ports"]));
    Vec::from_iter(BTreeSet::from_iter(ports.map(|port| port["port"].as_u64().unwrap())))
}

#[test]
fn each_peer_reaches_only_the_ports_that_it_needs() {
    let policies = build_policies(
        "monitoringPeers: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: metrics}}}]\n\
         clientPeers: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: guest}}}]",
        Some("kube-nsq"),
    );
    let id = ClusterId { namespace: "messaging".to_owned(), name: "main".to_owned() };
    let sidecar = id.build_joined_pod_selector();
    let operator = json!({ "app.kubernetes.io/name": "kube-nsq", COMPONENT_LABEL: "operator" });
    let [hub, discovery] =
        [Component::Hub, Component::Discovery].map(|component| id.build_labels(component));
    let client_ports = json!([[4150, 4151, 4152], [4161, 4162], [4150, 4151]]);
    let broker_ports = json!([[4150, 4151, 4152, 4153], [4161, 4162], [4150, 4151]]);
    // The open ports of hubs, discovery and sidecars.
    for (namespace, labels, expected) in [
        ("web", &json!({}), &client_ports),
        ("guest", &json!({}), &client_ports),
        ("web", &discovery, &client_ports),
        ("web", &sidecar, &broker_ports),
        ("old", &sidecar, &broker_ports),
        ("messaging", &hub, &broker_ports),
        ("messaging", &discovery, &json!([broker_ports[0], [4161, 4162], [4150, 4151, 4153]])),
        ("metrics", &json!({}), &json!([[4151], [4161, 4162], [4151]])),
        ("kube-nsq", &operator, &json!([[], [4161, 4162], []])),
        ("other", &operator, &json!([[], [4162], []])),
        ("other", &sidecar, &json!([[], [4162], []])),
    ] {
        let ports = policies.iter().map(|(_, policy)| list_open_ports(policy, namespace, labels));
        assert_eq!(ports.collect::<Value>(), *expected, "{namespace} {labels}");
    }
}

#[test]
fn unset_peers_admit_nothing_and_a_host_network_operator_opens_lookup() {
    for (operator_namespace, expected) in
        [(Some("kube-nsq"), json!([[], [4162], []])), (None, json!([[], [4161, 4162], []]))]
    {
        let policies = build_policies("{}", operator_namespace);
        let ports = policies.iter().map(|(_, policy)| list_open_ports(policy, "other", &json!({})));
        assert_eq!(ports.collect::<Value>(), expected);
    }
}

#[test]
fn sidecars_get_a_policy_only_in_isolated_member_namespaces() {
    let policies = build_policies("{}", None);
    let id = ClusterId { namespace: "messaging".to_owned(), name: "main".to_owned() };
    assert_eq!(
        Vec::from_iter(policies.iter().map(|(key, _)| key.to_string())),
        [
            "NetworkPolicy messaging/main-hub",
            "NetworkPolicy messaging/main-discovery",
            &format!("NetworkPolicy shop/{}", id.sidecars_name("shop")),
        ]
    );
    for (spec, expected) in [
        ("{podSelector: {}, policyTypes: [Ingress, Egress]}", true),
        ("{podSelector: {}, policyTypes: [Egress]}", false),
        ("{podSelector: {matchLabels: {app: web}}, policyTypes: [Ingress]}", false),
    ] {
        let policy = serde_yaml::from_str(&format!("spec: {spec}")).unwrap();
        assert_eq!(is_default_deny(&policy), expected, "{spec}");
    }
}

#[test]
fn table_in_the_manual_lists_the_same_connections() {
    let rows = CONNECTIONS.map(|(source, target, ports)| {
        let source = match source {
            Source::Clients => "Clients",
            Source::Monitoring => "Monitoring",
            Source::Sidecars => "Sidecars",
            Source::Hubs => "Hubs",
            Source::Discovery => "Discovery",
            Source::Operator => "The operator",
            Source::ApiServer => "The API server",
        };
        let ports = Vec::from_iter(ports.iter().map(|port| port.number.to_string()));
        format!("| {source} | {target:?} | {} |\n", ports.join(", "))
    });
    let expected = format!("| From | To | TCP ports |\n| --- | --- | --- |\n{}\n", rows.concat());
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/security.md");
    let page = std::fs::read_to_string(path).unwrap();
    assert!(page.contains(&expected), "docs/security.md must contain this table:\n{expected}");
}
